//! Engines on a seeded network and a made-up clock. Every failure replays from its seed.

mod goodbyes;
mod handshake;
mod keys;
mod liveness;
mod strangers;
mod waiting;

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{Cause, Counters, Failure, MILLISECOND, NEVER, Nanos, Peer};
use spinwire_dataplane::worker::{Command, Protection, Route, Vitals};

use super::message::{Endpoint, LinkCode, VERSIONS};
use super::{
    Delivery, Directory, Enclosure, Engine, File, Host, Job, Key, Medium, Offers, Path, Prepared,
    Profile,
};
use crate::Address;
use crate::address::{Identity, Locator, NodeId, WorkerId};
use crate::key::{KeyLog, Keyring, Secret};
use crate::sync::lock;

const SECOND: Nanos = 1000 * MILLISECOND;
const PORT: u16 = 7000;

/// Records what an engine asks for.
#[derive(Default)]
struct Recorder {
    sent: Vec<(SocketAddr, Vec<u8>)>,
    jobs: Vec<Job>,
    commands: Vec<Command>,
    notices: Vec<String>,
}

impl Host for Recorder {
    fn send(&mut self, path: Path, datagram: &[u8], _: &[File]) -> Delivery {
        let Path::Ip(to) = path else { return Delivery::Absent };
        self.sent.push((to, datagram.to_vec()));
        Delivery::Sent
    }

    fn is_present(&mut self, _: NodeId) -> bool {
        false
    }

    fn offers(&mut self, _: WorkerId, _: Path, _: bool) -> Offers {
        let endpoints = [LinkCode::UDP, LinkCode::VERBS, LinkCode(200)];
        let endpoints = endpoints.map(|link| Endpoint { link, address: Vec::new() }).into();
        Offers { endpoints, files: Vec::new() }
    }

    fn prepare(&mut self, job: Job) {
        self.jobs.push(job);
    }

    fn post(&mut self, _: WorkerId, command: Command) {
        self.commands.push(command);
    }

    fn notice(&mut self, text: String) {
        self.notices.push(text);
    }
}

/// All that a worker has been told of one handle.
#[derive(Default)]
struct Handle {
    /// Ours, and the peer's.
    ids: Option<(u64, u64)>,
    key: Option<[u8; 16]>,
    vitals: Arc<Vitals>,
    /// When, and whether it stalled or resumed.
    stalls: Vec<(Nanos, bool)>,
    end: Option<(Nanos, Failure, Option<u64>)>,
    is_released: bool,
}

impl Handle {
    fn is_up(&self) -> bool {
        self.ids.is_some() && self.end.is_none() && !self.is_released
    }
}

/// A node with one worker, and an address on each of two networks.
struct Machine {
    engine: Engine<Recorder>,
    directory: Arc<Mutex<Directory>>,
    address: Address,
    handles: BTreeMap<Peer, Handle>,
    born: Nanos,
    alarm: Nanos,
    stopped_until: Nanos,
    has_broken_verbs: bool,
    encryption: bool,
    /// On which networks its host answers with "port unreachable".
    closed_ports: [bool; 2],
}

#[derive(Clone)]
struct Datagram {
    from: SocketAddr,
    to: SocketAddr,
    bytes: Vec<u8>,
}

enum Event {
    Arrival(Datagram),
    PortUnreachable(Datagram),
    Prepared(Key, LinkCode),
}

#[derive(Clone, Copy, Default)]
struct Weather {
    loss: f64,
    duplication: f64,
    /// The longest extra delay of a datagram, which reorders them.
    jitter: Nanos,
    /// The longest that preparing a link takes.
    resolving: Nanos,
    /// Which of the two networks carry nothing.
    cut: [bool; 2],
}

struct Simulation {
    now: Nanos,
    random: fastrand::Rng,
    timeout: Nanos,
    weather: Weather,
    machines: Vec<Machine>,
    /// By time and order of scheduling, each for one machine.
    events: BTreeMap<(Nanos, u64), (usize, Event)>,
    scheduled: u64,
    /// Every datagram that was sent, as an eavesdropper has it.
    tape: Vec<Datagram>,
}

fn endpoint(network: u8, machine: usize) -> SocketAddr {
    SocketAddr::from(([10, network, 0, machine as u8], PORT))
}

fn network_and_machine(endpoint: SocketAddr) -> (u8, usize) {
    let IpAddr::V4(ip) = endpoint.ip() else { unreachable!() };
    (ip.octets()[1], ip.octets()[3].into())
}

const SHARED_KEY: &str = "the-key-that-every-machine-has-at-first";

fn keyring(lines: &[&str]) -> Keyring {
    Keyring::parse(&lines.join("\n"), "the test's file").unwrap()
}

impl Simulation {
    fn new(seed: u64, machines: usize, timeout: Nanos) -> Self {
        let (weather, events, tape) = Default::default();
        let random = fastrand::Rng::with_seed(seed);
        let mut this = Self {
            now: 0,
            random,
            timeout,
            weather,
            machines: Vec::new(),
            events,
            scheduled: 0,
            tape,
        };
        this.machines = (0..machines).map(|index| this.boot(index)).collect();
        this
    }

    fn boot(&mut self, index: usize) -> Machine {
        let node = NodeId(self.random.u64(1..));
        let secret = self.random.u128(..).to_le_bytes();
        let locator = Locator::new([0, 1].map(|network| endpoint(network, index).ip()), PORT);
        let profile = Profile {
            node,
            name: format!("machine{index}"),
            locator,
            secret: Secret::new(&secret),
            listens: true,
            key_log: KeyLog::default(),
            versions: VERSIONS,
            peer_timeout: self.timeout,
            fail_on_timeout: true,
            is_timeout_chosen: true,
        };
        let seed = self.random.u128(..).to_le_bytes();
        let mut engine = Engine::new(profile, Recorder::default(), Counters::default(), &seed);
        let directory = Arc::new(Mutex::new(Directory::new(2000)));
        engine.attach(0, directory.clone());
        engine.set_keys(keyring(&[SHARED_KEY]));
        Machine {
            engine,
            directory,
            address: Address::new(Identity { node, worker: 0 }, locator, secret),
            handles: BTreeMap::new(),
            born: self.now,
            alarm: NEVER,
            stopped_until: 0,
            has_broken_verbs: false,
            encryption: true,
            closed_ports: [false; 2],
        }
    }

    fn restart(&mut self, index: usize) {
        self.machines[index] = self.boot(index);
    }

    fn schedule(&mut self, delay: Nanos, machine: usize, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now + delay, self.scheduled), (machine, event));
    }

    fn inject(&mut self, datagram: Datagram) {
        let (network, machine) = network_and_machine(datagram.to);
        let Weather { loss, duplication, jitter, cut, .. } = self.weather;
        for _ in 0..1 + u8::from(self.random.f64() < duplication) {
            if self.random.f64() >= loss
                && !cut[usize::from(network)]
                && machine < self.machines.len()
            {
                let delay = 20_000 + self.random.u64(..=jitter);
                if self.machines[machine].closed_ports[usize::from(network)] {
                    let (_, sender) = network_and_machine(datagram.from);
                    self.schedule(delay, sender, Event::PortUnreachable(datagram.clone()));
                } else {
                    self.schedule(delay, machine, Event::Arrival(datagram.clone()));
                }
            }
        }
    }

    /// One round of a machine's control thread.
    fn act<T>(&mut self, index: usize, action: impl FnOnce(&mut Engine<Recorder>) -> T) -> T {
        let (now, machine) = (self.now, &mut self.machines[index]);
        machine.engine.wake(now - machine.born);
        let outcome = action(&mut machine.engine);
        machine.engine.expire();
        machine.alarm = machine.engine.rest(NEVER).map_or(NEVER, |sleep| now + sleep);

        let host = &mut machine.engine.cx.host;
        let (sent, jobs) = (std::mem::take(&mut host.sent), std::mem::take(&mut host.jobs));
        for command in std::mem::take(&mut host.commands) {
            machine.obey(now, command);
        }
        for (to, bytes) in sent {
            let datagram = Datagram { from: endpoint(network_and_machine(to).0, index), to, bytes };
            self.tape.push(datagram.clone());
            self.inject(datagram);
        }
        for job in jobs {
            let delay = self.random.u64(..=self.weather.resolving);
            self.schedule(delay, index, Event::Prepared(job.key, job.link));
        }
        outcome
    }

    fn run(&mut self, span: Nanos) {
        let end = self.now + span;
        loop {
            let alarms = self.machines.iter().map(|it| it.alarm.max(it.stopped_until));
            let (alarm, sleeper) = alarms.zip(0..).min().unwrap();
            let arrival = self.events.first_key_value().map_or(NEVER, |((time, _), _)| *time);
            self.now = alarm.min(arrival).min(end);
            if arrival == self.now {
                let (_, (index, event)) = self.events.pop_first().unwrap();
                self.deliver(index, event);
            } else if alarm == self.now {
                self.act(sleeper, |_| ());
            } else {
                return;
            }
        }
    }

    fn deliver(&mut self, index: usize, event: Event) {
        let Machine { stopped_until, has_broken_verbs, encryption, .. } = self.machines[index];
        if stopped_until > self.now {
            return self.schedule(stopped_until - self.now, index, event);
        }
        self.act(index, |engine| match event {
            Event::Arrival(Datagram { from, bytes, .. }) => {
                engine.receive(Some(from), &bytes, Enclosure::default())
            }
            // Linux quotes at most this much.
            Event::PortUnreachable(Datagram { to, bytes, .. }) => {
                engine.port_unreachable(to, &bytes[..bytes.len().min(520)])
            }
            Event::Prepared(key, LinkCode::VERBS) if has_broken_verbs => {
                engine.prepared(key, Err("its cable is out".into()))
            }
            Event::Prepared(key, link) => {
                let medium =
                    Medium::Network { mtu: 1000, checksum: false, encryption, rails: Vec::new() };
                let description = format!("{link} from here to there");
                engine.prepared(
                    key,
                    Ok(Prepared { medium, description, rails: Vec::new(), files: Vec::new() }),
                );
            }
        });
    }

    /// Stops a machine's process, and continues it after `span`.
    fn stop(&mut self, index: usize, span: Nanos) {
        self.machines[index].stopped_until = self.now + span;
    }

    /// Does what a worker does at its first send.
    fn contact(&mut self, from: usize, to: usize) -> Peer {
        let peer = lock(&self.machines[from].directory).know(&self.machines[to].address).unwrap();
        self.machines[from].handles.entry(peer).or_default();
        self.act(from, |engine| engine.contact(0, peer));
        peer
    }

    fn dial(&mut self, from: usize, to: usize) -> Peer {
        let peer = lock(&self.machines[from].directory).admit(None, "a listener").unwrap();
        self.machines[from].handles.entry(peer).or_default();
        let keys = self.machines[from].engine.cx.keys.0.clone().unwrap();
        let name = keys.dialling_name().unwrap();
        let key = keys.dials(name).remove(0);
        self.act(from, |engine| engine.dial(0, peer, vec![endpoint(0, to)], (name, key)));
        peer
    }

    fn release(&mut self, index: usize, peer: Peer, cause: Cause, handled: u64) {
        self.machines[index].handles.get_mut(&peer).unwrap().is_released = true;
        self.act(index, |engine| engine.release(0, peer, cause, handled));
    }

    fn handle(&self, index: usize, peer: Peer) -> &Handle {
        &self.machines[index].handles[&peer]
    }

    /// The only handle that a machine has ever had.
    #[track_caller]
    fn only(&self, index: usize) -> &Handle {
        let handles = &self.machines[index].handles;
        assert_eq!(handles.len(), 1);
        handles.values().next().unwrap()
    }

    /// When a machine's only handle ended, which it must have, for `cause` and with `words`.
    #[track_caller]
    fn ended(&self, index: usize, cause: Cause, words: &str) -> Nanos {
        let (time, failure, _) = self.only(index).end.as_ref().expect("it has not ended");
        assert!(failure.cause() == cause && failure.to_string().contains(words), "{failure:?}");
        *time
    }
}

impl Machine {
    /// Checks what every worker may rely on.
    fn obey(&mut self, now: Nanos, command: Command) {
        let (Command::Connected { peer, .. }
        | Command::Ended { peer, .. }
        | Command::Stalled { peer }
        | Command::Resumed { peer }
        | Command::Moved { peer, .. }) = command
        else {
            unreachable!("the engine knows of no dial")
        };
        let mut same_slot = self.handles.iter().filter(|(it, _)| it.index() == peer.index());
        assert!(
            same_slot.all(|(it, handle)| *it == peer || handle.is_released),
            "slot reused early"
        );
        let known_ids: Vec<_> = self.handles.values().filter_map(|it| it.ids).collect();
        let handle = self.handles.entry(peer).or_default();
        assert!(handle.end.is_none() && !handle.is_released, "news of {peer} after its end");
        match command {
            Command::Connected { route: Route::Network(route), vitals, .. } => {
                assert!(handle.ids.is_none(), "{peer} connected twice");
                let is_replay = known_ids.iter().any(|(_, theirs)| *theirs == route.remote_id);
                assert!(!is_replay, "one proposal made two connections");
                (handle.ids, handle.vitals) = (Some((route.local_id, route.remote_id)), vitals);
                if let Protection::Encryption(key) = route.protection {
                    handle.key = Some(key.0);
                }
            }
            Command::Connected { .. } => unreachable!("no shm is offered"),
            Command::Ended { failure, handled, .. } => handle.end = Some((now, failure, handled)),
            Command::Stalled { .. } => handle.stalls.push((now, true)),
            Command::Resumed { .. } => handle.stalls.push((now, false)),
            _ => unreachable!("there are no rails"),
        }
    }
}

/// Runs `case` for seeds from 0, or for as many as `SPINWIRE_TEST_SEEDS` asks.
fn for_each_seed(seeds: u64, case: impl Fn(u64) + std::panic::RefUnwindSafe) {
    let seeds = std::env::var("SPINWIRE_TEST_SEEDS").map_or(seeds, |text| text.parse().unwrap());
    for seed in 0..seeds {
        assert!(std::panic::catch_unwind(|| case(seed)).is_ok(), "seed {seed} fails");
    }
}
