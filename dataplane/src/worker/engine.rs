//! One turn of the poll loop.

use std::sync::Arc;

use super::inlets::Inlets;
use super::ports::Ports;
use super::rescue::Attendance;
use super::{Command, Mailbox, Parts, Route};
use crate::base::{MILLISECOND, Nanos, Peer, Request};
use crate::messaging::{Event, Handler, Message, Messenger, Sender, Survey};
use crate::transport::Network;

/// The most frequent upkeep. A worker that reads only rings has no clock to go by, and does it
/// when the control thread rings.
const UPKEEP_EVERY: Nanos = MILLISECOND;
const TRIM_EVERY: Nanos = 1000 * MILLISECOND;
/// Peers examined in one upkeep, and commands obeyed in one poll.
const SWEEP: usize = 256;
const COMMANDS: usize = 16;

pub struct Engine {
    pub inlets: Inlets,
    // Declared before the messenger, whose pool the devices have registered.
    pub ports: Ports,
    pub messenger: Messenger,
    pub mailbox: Mailbox,
    pub attendance: Arc<Attendance>,
    /// Set by each answer to the doorbell, which undoes the preparations for a sleep.
    pub(super) was_called: bool,
    sweep_at: usize,
    next_upkeep: Nanos,
    next_trim: Nanos,
    /// One that is partly filled in.
    pub(super) survey: Option<Box<Survey>>,
}

impl Engine {
    pub fn new(parts: Parts) -> Self {
        let Parts { limits, clock, counters, ports, pool, mailbox, control } = parts;
        let halves = ports.into_iter().map(|port| {
            ((port.transmitter, port.capabilities), (port.receiver, port.capabilities))
        });
        let (transmitters, receivers) = halves.unzip();
        let network = Network::new(transmitters, pool, limits.held_packets, clock, counters);
        Self {
            inlets: Inlets::default(),
            ports: Ports::new(receivers),
            messenger: Messenger::new(limits, network, control),
            mailbox,
            attendance: Arc::default(),
            was_called: false,
            sweep_at: 0,
            next_upkeep: 0,
            next_trim: 0,
            survey: None,
        }
    }

    /// Does a bounded amount of work and returns how much.
    #[inline(always)]
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Sender<'_>, Message<'_>)) -> usize {
        let mut work = 0;
        for inlet in self.inlets.hot() {
            work += inlet.read(&mut self.messenger, &mut handler);
        }
        if self.ports.any_hot() | self.messenger.has_chores() | self.mailbox.doorbell().has_rung() {
            work += self.poll_the_rest(&mut handler);
        }
        work
    }

    #[inline(never)]
    fn poll_the_rest(&mut self, handler: &mut Handler) -> usize {
        let now = self.messenger.network.read_clock();
        let mut work = 0;
        let is_rung = self.mailbox.doorbell().has_rung();
        if is_rung {
            work += self.answer_doorbell();
        }
        work += self.ports.poll(&mut self.messenger, handler);
        work += self.messenger.advance(handler);
        self.messenger.service_urgent();
        self.messenger.run_timers(work > 0);
        if self.messenger.groups.is_used() {
            work += self.messenger.serve_groups(is_rung);
        }
        if !self.messenger.ending.is_empty() {
            work += self.finish_endings();
        }
        if now >= self.next_upkeep {
            self.upkeep(handler);
        }
        work
    }

    #[cold]
    fn answer_doorbell(&mut self) -> usize {
        let calls = self.mailbox.doorbell().answer();
        self.was_called = true;
        let now = self.messenger.network.now;
        let mut work = 0;
        if calls.mail() {
            self.attendance.answered(now);
            while work < COMMANDS
                && let Some(command) = self.mailbox.take()
            {
                self.obey(command);
                work += 1;
            }
            if work == COMMANDS {
                self.mailbox.doorbell().ring_for_mail();
            }
        }
        for port in (0..self.ports.len()).filter(|&port| calls.port(port)) {
            self.ports.on_readable(port, now);
        }
        work + self.inlets.answer(calls, now)
    }

    fn obey(&mut self, command: Command) {
        let now = self.messenger.network.now;
        match command {
            Command::Connected { peer, route, vitals } => {
                let ports = match route {
                    Route::Network(route) => self.messenger.connect_network(peer, route),
                    Route::Shm(attachment) => {
                        self.messenger.connect_shm(peer, attachment).map(|ring| {
                            self.inlets.add(peer, ring, now);
                            0
                        })
                    }
                };
                if let Some(ports) = ports {
                    self.ports.count_peer(ports, 1);
                    self.messenger.report_to(peer, vitals);
                    self.examine(peer);
                }
            }
            Command::Ended { peer, failure, handled } => {
                // Its last packets may be in a port's queue, and would be refused after this.
                self.ports.warm_all_with_peers();
                self.ports.poll(&mut self.messenger, &mut |_, message| message.put_back());
                self.messenger.end(peer, failure, handled, false);
            }
            Command::Stalled { peer } => self.messenger.tell(peer, Event::Stalled { peer }),
            Command::Resumed { peer } => self.messenger.tell(peer, Event::Resumed { peer }),
        }
    }

    /// Lets go of the peers that have ended and have nothing left to deliver.
    #[cold]
    pub fn finish_endings(&mut self) -> usize {
        let mut ending = std::mem::take(&mut self.messenger.ending);
        let before = ending.len();
        ending.retain(|&peer| !self.finish(peer));
        let finished = before - ending.len();
        self.messenger.ending = ending;
        finished
    }

    fn finish(&mut self, peer: Peer) -> bool {
        let ports = self.messenger.ports_of(peer);
        if !self.messenger.finish(peer, self.inlets.is_spent(peer.index())) {
            self.inlets.warm(peer.index(), self.messenger.network.now);
            return false;
        }
        if let Some(ring) = self.inlets.remove(peer) {
            self.messenger.control.request(Request::Discard(Box::new(ring)));
        }
        self.ports.count_peer(ports, -1);
        true
    }

    #[cold]
    fn upkeep(&mut self, handler: &mut Handler) {
        let now = self.messenger.network.now;
        self.next_upkeep = now + UPKEEP_EVERY;
        self.inlets.cool_silent(now);
        self.ports.cool_silent(&mut self.messenger, !self.inlets.is_empty(), handler);
        self.messenger.review_quarantine();
        self.messenger.discard_dropped_claims();
        self.sweep();
        self.answer_survey();
        if now >= self.next_trim {
            self.next_trim = now + TRIM_EVERY;
            self.messenger.trim();
            self.messenger.review_names();
        }
    }

    /// Brings the counters and the vitals of every peer up to date.
    pub fn examine_all(&mut self) {
        self.messenger.update_gauges();
        (0..self.messenger.awake().len()).for_each(|at| self.examine(self.messenger.awake()[at]));
    }

    /// Examines the next few peers. It goes backwards, as those that doze off leave the list.
    fn sweep(&mut self) {
        self.messenger.update_gauges();
        for _ in 0..SWEEP.min(self.messenger.awake().len()) {
            let awake = self.messenger.awake();
            self.sweep_at = self.sweep_at.wrapping_sub(1).min(awake.len() - 1);
            let peer = awake[self.sweep_at];
            self.examine(peer);
            self.messenger.doze_if_idle(peer);
        }
    }

    fn examine(&mut self, peer: Peer) {
        self.messenger.examine(peer);
        // A peer can clear our doorbell, so no message may depend on that alone.
        if self.inlets.has_records(peer.index()) {
            self.inlets.warm(peer.index(), self.messenger.network.now);
        }
    }
}
