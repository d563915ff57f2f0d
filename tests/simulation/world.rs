//! The event loop, and a stand-in for the control threads.

use std::collections::BTreeMap;
use std::sync::Arc;

use fastrand::Rng;
use spinwire_dataplane::base::{
    Cause, Clock, Failure, MILLISECOND, NEVER, Nanos, Peer, Request, new_failure, new_peer,
};
use spinwire_dataplane::link::shm::{Attachment, RING_SIZES, Segment, Side};
use spinwire_dataplane::link::{Destination, sim};
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::worker::{Command, NetworkRoute, Protection, RailRoute, Route, Vitals};

use crate::host::{Host, Setup};
use crate::network::{Network, Path, Weather};

/// What a handshake would settle.
#[derive(Clone, Copy, Debug)]
pub struct Terms {
    pub mtu: usize,
    pub protection: Protection,
    /// Where the packet numbers of each direction start.
    pub first: [u32; 2],
    /// How long each end takes to hear that it is connected.
    pub handshake: [Nanos; 2],
}

impl Terms {
    /// Each connection gets a key of its own in place of this one.
    pub const ENCRYPTION: Protection = Protection::Encryption(Key([7; 16]));
}

impl Default for Terms {
    fn default() -> Self {
        Self { mtu: 4096, protection: Protection::None, first: [0; 2], handshake: [0; 2] }
    }
}

/// One host's end of a connection, until it releases it.
struct End {
    peer: Peer,
    vitals: Arc<Vitals>,
    /// The progress that the worker has been blocked at, and since when.
    stuck: Option<(u64, Nanos)>,
}

pub struct World {
    pub now: Nanos,
    pub hosts: Vec<Host>,
    pub network: Network,
    pub rng: Rng,
    /// How long a worker may be blocked before its peer is unreachable.
    pub timeout: Nanos,
    clock: Clock,
    hand: Arc<quanta::Mock>,
    /// By own host and the other. Both ends of a connection have one generation, new each time.
    ends: BTreeMap<(usize, usize), End>,
    generation: u32,
    /// Commands for hosts, each with its time.
    mail: Vec<(Nanos, usize, Command)>,
    next_look: Nanos,
}

impl World {
    pub fn new(seed: u64, setups: &[Setup], weather: Weather) -> Self {
        let mut rng = Rng::with_seed(seed);
        let (clock, hand) = Clock::simulated();
        Self {
            now: 0,
            hosts: setups.iter().map(|&setup| Host::new(setup, setups.len(), &clock)).collect(),
            network: Network::new(rng.fork(), weather),
            rng,
            timeout: 10_000 * MILLISECOND,
            clock,
            hand,
            ends: BTreeMap::new(),
            generation: 0,
            mail: Vec::new(),
            next_look: 0,
        }
    }

    /// Whether either host still has an end of a connection with the other.
    pub fn are_joined(&self, first: usize, second: usize) -> bool {
        self.ends.contains_key(&(first, second)) || self.ends.contains_key(&(second, first))
    }

    /// Joins two hosts over all the rails that both have.
    pub fn connect(&mut self, hosts: [usize; 2], terms: Terms) {
        let ids = [0, 1].map(|own| {
            let incarnation = u64::from(self.generation % 127 + 1) << 56 | (own as u64) << 63;
            incarnation | u64::from(terms.first[own]) << 24 | hosts[1 - own] as u64
        });
        let rails = self.hosts[hosts[0]].setup.rails.min(self.hosts[hosts[1]].setup.rails);
        let mut protection = terms.protection;
        if let Protection::Encryption(key) = &mut protection {
            key.0[..4].copy_from_slice(&self.generation.to_le_bytes());
            self.network.nonces.watch(ids, *key);
        }
        let route = |own: usize| {
            let to = sim::Destination(hosts[1 - own]);
            let rail = |port| RailRoute { port, destination: Destination::Sim(to) };
            Route::Network(NetworkRoute {
                local_id: ids[own],
                remote_id: ids[1 - own],
                mtu: terms.mtu,
                protection,
                rails: (0..rails).map(rail).collect(),
            })
        };
        self.join(hosts, [route(0), route(1)], terms.handshake);
    }

    /// Joins two hosts by rings, and returns the file that holds them. Without a `pid` direct
    /// copies fail.
    pub fn connect_shm(&mut self, hosts: [usize; 2], pid: Option<i32>) -> std::os::fd::OwnedFd {
        let (created, file) = Segment::create(*RING_SIZES.start(), false).expect("a segment");
        let opened = Segment::open(&file, false).expect("our own segment");
        let route = |own: usize, segment, side| {
            let doorbell = self.hosts[hosts[1 - own]].mailbox.doorbell().clone();
            Route::Shm(Attachment { segment, side, doorbell, remote_index: hosts[own] as u32, pid })
        };
        let routes = [route(0, created, Side::Creator), route(1, opened, Side::Opener)];
        self.join(hosts, routes, [0; 2]);
        file
    }

    fn join(&mut self, hosts: [usize; 2], routes: [Route; 2], delays: [Nanos; 2]) {
        self.generation += 1;
        for (side, route) in routes.into_iter().enumerate() {
            let (own, other) = (hosts[side], hosts[1 - side]);
            let (peer, vitals) = (new_peer(other as u32, self.generation), Arc::default());
            self.hosts[own].core(|core| core.peers.know(peer));
            self.hosts[own].peers[other] = Some(peer);
            self.ends.insert((own, other), End { peer, vitals: Arc::clone(&vitals), stuck: None });
            let command = Command::Connected { peer, route, vitals };
            self.mail.push((self.now + delays[side], own, command));
        }
    }

    /// Tells `own` that the datagrams of `other` seem to come from host `to`.
    pub fn report_move(&mut self, [own, other]: [usize; 2], to: usize) {
        let (peer, destination) =
            (self.hosts[own].peer(other), Destination::Sim(sim::Destination(to)));
        self.mail.push((self.now, own, Command::Moved { peer, destination, is_new: true }));
    }

    /// Keeps a host's program from running for `span`.
    pub fn pause(&mut self, index: usize, span: Nanos, is_rescued: bool) {
        let host = &mut self.hosts[index];
        (host.paused_until, host.is_rescued) = (self.now + span, is_rescued);
        host.free_at = self.now;
        host.wake_by(self.now);
    }

    /// Moves the time on at a stroke, as when all the hosts are suspended together.
    pub fn jump(&mut self, span: Nanos) {
        self.hand.increment(span);
        self.now += span;
        self.ends.values_mut().for_each(|end| end.stuck = None);
    }

    /// Replaces a host by a new process, which gets the datagrams that are on their way.
    pub fn restart(&mut self, index: usize) {
        self.hosts[index] = Host::new(self.hosts[index].setup, self.hosts.len(), &self.clock);
        self.mail.retain(|&(_, to, _)| to != index);
        for other in 0..self.hosts.len() {
            self.ends.remove(&(index, other));
            self.tell_of_end(other, index, new_failure(Cause::Restarted, "restarted"), None);
        }
    }

    fn tell_of_end(&mut self, own: usize, other: usize, failure: Failure, handled: Option<u64>) {
        if let Some(&End { peer, .. }) = self.ends.get(&(own, other)) {
            let time = self.now + crate::spread(&mut self.rng, 0, MILLISECOND);
            self.mail.push((time, own, Command::Ended { peer, failure, handled }));
        }
    }

    /// Moves to the next event, or to `limit` if that is sooner. Runs `program` on each host that
    /// is due.
    pub fn step(&mut self, limit: Nanos, mut program: impl FnMut(usize, &mut Host)) {
        let wakes = self.hosts.iter().map(|host| host.wake_at);
        let times = wakes.chain(self.mail.iter().map(|&(time, ..)| time));
        let soonest =
            times.fold(limit.min(self.next_look).min(self.network.next_event()), Nanos::min);
        let now = soonest.max(self.now);
        self.hand.increment(now - self.now);
        self.now = now;

        while let Some((path, datagram)) = self.network.arrival(now) {
            let host = &mut self.hosts[path.to];
            // A full port drops it.
            let _ = host.cables[path.rail].incoming.push(datagram);
            host.mailbox.doorbell().ring_for_port(path.rail);
            host.wake_by(now);
        }
        for (_, to, command) in self.mail.extract_if(.., |&mut (time, ..)| time <= now) {
            self.hosts[to].mailbox.post(command);
            self.hosts[to].wake_by(now);
        }
        if now >= self.next_look {
            self.look();
        }
        for index in 0..self.hosts.len() {
            let host = &mut self.hosts[index];
            if host.wake_at <= now {
                let pace = self.rng.u64(host.setup.pace / 2..=host.setup.pace);
                host.take_turn(now, pace, |host| program(index, host));
                self.collect(index);
            }
        }
    }

    /// Takes what a host has sent, and what it has asked of its control thread.
    pub fn collect(&mut self, from: usize) {
        for (rail, cable) in self.hosts[from].cables.iter().enumerate() {
            while let Some((sim::Destination(to), datagram)) = cable.outgoing.pop() {
                self.network.send(self.now, Path { from, to, rail }, datagram);
            }
        }
        while let Ok(request) = self.hosts[from].requests.try_recv() {
            if let Request::Awake { peer, vitals, .. } = request {
                self.ends.get_mut(&(from, peer.index())).expect("it was connected").vitals = vitals;
            } else if let Request::Release { peer, failure, handled } = request {
                let end = self.ends.remove(&(from, peer.index()));
                assert_eq!(end.map(|end| end.peer), Some(peer), "each peer is released once");
                let cause =
                    if failure.cause() == Cause::Closed { Cause::Closed } else { Cause::Dropped };
                self.tell_of_end(
                    peer.index(),
                    from,
                    new_failure(cause, failure.to_string()),
                    Some(handled),
                );
            }
        }
    }

    /// Judges every connection by its vitals, as the control thread does. Heartbeats always pass.
    fn look(&mut self) {
        let (now, timeout) = (self.now, self.timeout);
        self.next_look = now.saturating_add(timeout / 10);
        for host in &mut self.hosts {
            host.rescue.ring();
            host.wake_by(now);
        }
        for (&(own, other), end) in &mut self.ends {
            let is_occupied = |host: &Host| now < host.paused_until && !host.is_rescued;
            let excused = is_occupied(&self.hosts[own]) || is_occupied(&self.hosts[other]);
            let (blockage, progress) = (end.vitals.blockage(), end.vitals.progress());
            end.stuck.take_if(|&mut (at, _)| at != progress || excused || blockage.is_none());
            if let Some(blockage) = blockage.filter(|_| !excused)
                && now - end.stuck.get_or_insert((progress, now)).1 >= timeout / 10 * 7
            {
                let failure = new_failure(Cause::Unreachable, format!("{blockage:?}"));
                let command = Command::Ended { peer: end.peer, failure, handled: None };
                self.mail.push((now, own, command));
            }
        }
    }

    /// Ends all faults and all judging, so that a connection which is stuck stays so.
    pub fn heal(&mut self) {
        self.network.weather = self.network.weather.healed();
        self.network.cuts.clear();
        self.next_look = NEVER;
        (0..self.hosts.len()).for_each(|index| self.pause(index, 0, false));
    }

    /// Whether no command is on its way to a host.
    pub fn is_calm(&self) -> bool {
        self.mail.is_empty()
    }
}
