//! The control thread: it sleeps in `epoll` and feeds the engine.

mod alarm;
mod blocking;
mod devices;
mod dials;
mod exit;
mod gaps;
mod host;
mod inbox;
pub mod listening;
mod monitor;
mod sockets;
mod sys;

use std::convert::Infallible;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::affinity::Affinity;
pub use devices::Devices;
use dials::Dials;
pub use host::SystemHost;
use inbox::Message;
pub use inbox::{Inbox, Requests};
use monitor::WorkerMonitor;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use sockets::Icmp;
pub use sockets::{LocalSocket, Sockets, canonical};
use spinwire_dataplane::base::{Clock, Counters, MILLISECOND, NEVER, Nanos};
use spinwire_dataplane::worker::{Alarm, Mailbox, Request, Rescue, Surveys};

use crate::address::WorkerId;
use crate::discovery::{GroupReactor, OldVersion};
use crate::key::{KeyStore, KeyWatcher};
use crate::ports::Ports;
use crate::protocol::message::LONGEST_MESSAGE;
use crate::protocol::{Directory, Enclosure, Engine, Host};
use crate::record::Recorder;
use crate::sync::without_signals;
use crate::{Error, PortInfo};

const LOOK_INTERVAL: Nanos = 10 * MILLISECOND;
/// Datagrams or messages taken from one source before timers get their turn.
const BATCH: usize = 1024;

/// What an epoll event is about.
#[derive(Clone, Copy)]
enum Source {
    Inbox,
    Udp,
    Local,
    Groups,
    Device(usize),
    Alarm(WorkerId),
    Port(WorkerId, usize),
}

impl Source {
    fn code(self) -> u64 {
        match self {
            Self::Inbox => 0,
            Self::Udp => 1,
            Self::Local => 2,
            Self::Groups => 3,
            Self::Device(index) => 4 + index as u64,
            Self::Alarm(worker) => 1 << 32 | u64::from(worker),
            Self::Port(worker, port) => (port as u64 + 2) << 32 | u64::from(worker),
        }
    }

    fn from_code(code: u64) -> Self {
        match code {
            0 => Self::Inbox,
            1 => Self::Udp,
            2 => Self::Local,
            3 => Self::Groups,
            4..=0xffff_ffff => Self::Device(code as usize - 4),
            _ if code >> 32 == 1 => Self::Alarm(code as u32),
            _ => Self::Port(code as u32, (code >> 32) as usize - 2),
        }
    }
}

/// What a worker and the control thread both hold.
pub struct WorkerShared {
    pub mailbox: Mailbox,
    pub surveys: Arc<Surveys>,
    pub directory: Arc<Mutex<Directory>>,
    pub counters: Counters,
    pub clock: Clock,
}

pub struct ControlThread {
    pub engine: Engine<SystemHost>,
    pub affinity: Affinity,
    is_stopping: bool,
    pub groups: GroupReactor,
    pub old_version: OldVersion,
    /// Dropped once no goodbye is being repeated.
    goodbye_waiters: Vec<mpsc::Sender<Infallible>>,
    devices: Devices,
    dials: Dials,
    keys: Arc<KeyStore>,
    key_watcher: Option<KeyWatcher>,
    epoll: OwnedFd,
}

impl ControlThread {
    pub fn spawn(
        engine: Engine<SystemHost>,
        devices: Devices,
        keys: Arc<KeyStore>,
    ) -> Result<JoinHandle<()>, Error> {
        let groups = GroupReactor::new().map_err(Error::system("make an epoll set"))?;
        let watch_all = || {
            let (epoll, host) = (epoll::create(CreateFlags::CLOEXEC)?, &engine.cx.host);
            let local = host.sockets.local.as_ref().map(|local| (local.as_fd(), Source::Local));
            let udp = host.sockets.udp.iter().map(|udp| (udp.as_fd(), Source::Udp));
            let shared = host.sockets.shared.upgrade();
            let udp = udp.chain(shared.iter().filter_map(|it| Some((it.errors()?, Source::Udp))));
            let always =
                udp.chain([(host.inbox.as_fd(), Source::Inbox), (groups.as_fd(), Source::Groups)]);
            for (descriptor, source) in always.chain(local).chain(devices.sources()) {
                epoll::add(&epoll, descriptor, EventData::new_u64(source.code()), EventFlags::IN)?;
            }
            rustix::io::Result::Ok(epoll)
        };
        let epoll = watch_all().map_err(Error::system("make an epoll set"))?;
        exit::register(&engine.cx.host.inbox);
        let thread = Self {
            engine,
            affinity: Affinity::of_process(),
            is_stopping: false,
            groups,
            old_version: OldVersion::default(),
            goodbye_waiters: Vec::new(),
            devices,
            dials: Dials::default(),
            keys,
            key_watcher: None,
            epoll,
        };
        let builder = thread::Builder::new().name("spinwire-ctl".into());
        without_signals(|| builder.spawn(|| thread.run()))
            .map_err(Error::system("start the control thread"))
    }

    fn run(mut self) {
        self.engine.cx.host.inbox.claim();
        self.affinity.apply();
        self.take_up_keys();
        let started = Instant::now();
        let mut space = [MaybeUninit::uninit(); 32];
        let mut has_backlog = false;
        while !(self.is_stopping && self.engine.is_quiet()) {
            let looks = self.engine.cx.host.monitors.values().map(|monitor| monitor.next_look);
            let looks =
                looks.chain(self.engine.cx.host.recorder.as_ref().map(Recorder::next_writing));
            let looks = looks.chain([
                self.groups.next_scan(),
                self.old_version.next_probe(),
                self.dials.next_due,
            ]);
            let sleep =
                self.engine.rest(if has_backlog { 0 } else { looks.min().unwrap_or(NEVER) });
            let sleep = sleep.and_then(|nanos| Duration::from_nanos(nanos).try_into().ok());
            // It fails when the process is stopped and continued. Nothing may be judged before we
            // have seen what came meanwhile.
            let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, sleep.as_ref()) else {
                self.engine.wake(started.elapsed().as_nanos() as Nanos);
                continue;
            };
            self.engine.wake(started.elapsed().as_nanos() as Nanos);
            events.iter().for_each(|event| self.serve(Source::from_code(event.data.u64())));
            has_backlog = self.drain_inbox();
            self.look_at_workers();
            if self.devices.tidy(self.engine.now(), &mut self.engine.cx.host) {
                let monitors = self.engine.cx.host.monitors.values();
                monitors.flat_map(|it| it.ports.network()).for_each(|port| port.tidy());
                self.groups.tidy();
            }
            self.groups.scan(self.engine.now());
            self.old_version.probe(self.engine.now());
            self.engine.expire();
            self.finish_jobs();
            self.advance_dials();
            if !self.engine.is_saying_goodbye() {
                self.goodbye_waiters.clear();
            }
            let now = self.engine.now();
            self.engine.cx.host.recorder.iter_mut().for_each(|recorder| recorder.tend(now));
        }
    }

    fn serve(&mut self, source: Source) {
        // One byte more, so that a datagram that is too long does not pass for one that fits.
        let mut buffer = [0; LONGEST_MESSAGE + 1];
        match source {
            Source::Inbox => self.engine.cx.host.inbox.silence(),
            Source::Udp => {
                for _ in 0..BATCH {
                    let Some((len, source)) = self.engine.cx.host.sockets.receive_udp(&mut buffer)
                    else {
                        break;
                    };
                    self.engine.receive(Some(source), &buffer[..len], Enclosure::default());
                    self.finish_jobs();
                }
                // After the datagrams, as a peer's goodbye comes before its port closes.
                for _ in 0..BATCH {
                    match self.engine.cx.host.sockets.receive_icmp(&mut buffer) {
                        Some(Icmp::PortUnreachable(to, len)) => {
                            self.engine.port_unreachable(to, &buffer[..len]);
                        }
                        Some(Icmp::Other) => {}
                        None => break,
                    }
                }
            }
            Source::Local => {
                for _ in 0..BATCH {
                    let local = self.engine.cx.host.sockets.local.as_ref();
                    let Some((len, enclosure)) = local.and_then(|it| it.receive(&mut buffer))
                    else {
                        break;
                    };
                    self.engine.receive(None, &buffer[..len], enclosure);
                    self.finish_jobs();
                }
            }
            Source::Groups => self.groups.serve(self.engine.now()),
            Source::Device(index) => {
                if self.devices.take_events(index, self.epoll.as_fd()) {
                    self.engine
                        .cx
                        .host
                        .monitors
                        .values_mut()
                        .for_each(WorkerMonitor::ring_for_verbs);
                }
            }
            Source::Alarm(worker) => {
                self.engine
                    .cx
                    .host
                    .monitors
                    .get_mut(&worker)
                    .into_iter()
                    .for_each(|it| it.on_alarm());
            }
            Source::Port(worker, port) => {
                if let Some(monitor) = self.engine.cx.host.monitors.get_mut(&worker) {
                    monitor.port_is_readable(port, self.epoll.as_fd());
                }
            }
        }
    }

    pub fn take_up_keys(&mut self) {
        if let Some(keys) = self.keys.current()
            && self.engine.set_keys(keys.clone())
        {
            self.groups.set_keys(keys);
        }
        if self.key_watcher.is_none() && self.keys.has_file() {
            let inbox = self.engine.cx.host.inbox.clone();
            match KeyWatcher::start(self.keys.clone(), move || _ = inbox.run(Self::take_up_keys)) {
                Ok(watcher) => self.key_watcher = Some(watcher),
                Err(error) => self.engine.cx.host.notice(format!(
                    "changes to the key file are not taken up, as no thread can be started: {error}"
                )),
            }
        }
    }

    fn finish_jobs(&mut self) {
        while let Some((key, outcome)) = self.engine.cx.host.finished.pop_front() {
            self.engine.prepared(key, outcome);
        }
    }

    /// Returns whether more may be waiting.
    fn drain_inbox(&mut self) -> bool {
        for _ in 0..BATCH {
            match self.engine.cx.host.inbox.take() {
                Some(Message::Request(worker, request)) => self.handle_request(worker, request),
                Some(Message::Run(task)) => task(self),
                None => return false,
            }
        }
        true
    }

    fn handle_request(&mut self, worker: WorkerId, request: Request) {
        match request {
            Request::Contact { peer } => self.engine.contact(worker, peer),
            Request::Release { peer, failure, handled } => {
                if let Some(recorder) = &mut self.engine.cx.host.recorder {
                    recorder.released(worker, peer, &failure);
                }
                self.engine.release(worker, peer, failure.cause(), handled)
            }
            Request::Redial { dial, failure } => self.engine.cx.host.attempts.redial(dial, failure),
            Request::StopDial { dial } => self.stop_dial(dial),
            Request::Dormant { peer } => self.engine.dormant(worker, peer),
            Request::Awake { peer, vitals, port } => {
                if let Some(monitor) = self.engine.cx.host.monitors.get(&worker) {
                    let link = monitor.ports.describe_link(port);
                    self.engine.awake(worker, peer, vitals, link);
                }
            }
            Request::Discard(thing) => drop(thing),
            Request::Run(task) => self.engine.cx.host.blocking.run(task),
            Request::Register(task) => self.engine.cx.host.registering.run(task),
            Request::Watch { port } => {
                if let Some(monitor) = self.engine.cx.host.monitors.get_mut(&worker) {
                    monitor.watch(port, self.epoll.as_fd());
                }
            }
            Request::Rail { port, is_up } => {
                if let Some(monitor) = self.engine.cx.host.monitors.get(&worker) {
                    let text = monitor.ports.rail_notice(port, is_up);
                    self.engine.cx.host.notice(text);
                }
            }
            Request::Notice(text) => self.engine.cx.host.notice(text),
        }
    }

    fn look_at_workers(&mut self) {
        let (now, interval) =
            (self.engine.now(), LOOK_INTERVAL.min(self.engine.shortest_timeout() / 5));
        let mut changes = Vec::new();
        for (&worker, monitor) in
            self.engine.cx.host.monitors.iter_mut().filter(|(_, it)| it.next_look <= now)
        {
            let before = monitor.attention;
            monitor.look(now, interval, self.epoll.as_fd());
            if let Some(recorder) = &mut self.engine.cx.host.recorder {
                recorder.looked_at(worker, monitor.attention, monitor.gaps.take_longest());
            }
            changes.extend((monitor.attention != before).then_some((worker, monitor.attention)));
        }
        changes
            .into_iter()
            .for_each(|(worker, attention)| self.engine.set_attention(worker, attention));
    }

    pub fn attach(&mut self, worker: WorkerId, ports: Ports, shared: WorkerShared) {
        let WorkerShared { mailbox, surveys, directory, counters, clock } = shared;
        if let Some(recorder) = &mut self.engine.cx.host.recorder {
            recorder.attach(worker, counters, surveys, directory.clone());
        }
        let monitor =
            WorkerMonitor::new(worker, Arc::new(ports), mailbox, clock, self.engine.now());
        self.engine.cx.host.monitors.insert(worker, monitor);
        self.engine.attach(worker, directory);
    }

    pub fn set_rescue(&mut self, worker: WorkerId, rescue: Option<Box<dyn Rescue>>) {
        if let Some(monitor) = self.engine.cx.host.monitors.get_mut(&worker) {
            monitor.rescue = rescue;
        }
    }

    pub fn alarm(&mut self, worker: WorkerId) -> Result<Box<dyn Alarm>, Error> {
        let monitor = self.engine.cx.host.monitors.get_mut(&worker).ok_or(Error::Stopped)?;
        Ok(Box::new(monitor.alarm(self.epoll.as_fd()).map_err(Error::system("make a timer"))?))
    }

    pub fn detach(&mut self, worker: WorkerId) {
        self.stop_dials_of(worker);
        self.engine.detach(worker);
        self.engine.cx.host.recorder.iter_mut().for_each(|recorder| recorder.detach(worker));
        if let Some(mut monitor) = self.engine.cx.host.monitors.remove(&worker) {
            monitor.unwatch(self.epoll.as_fd());
        }
    }

    /// Has the thread end once its goodbyes are said.
    pub fn stop(&mut self) {
        self.is_stopping = true;
        self.detect_closed_ports();
    }

    /// An ICMP error tells a peer that has gone from one whose socket buffer is full.
    fn detect_closed_ports(&self) {
        let _ = self.engine.cx.host.sockets.hear_icmp();
    }

    pub fn ports_of(&self, worker: WorkerId) -> Option<Arc<Ports>> {
        self.engine.cx.host.monitors.get(&worker).map(|monitor| monitor.ports.clone())
    }

    pub fn ports(&self) -> Vec<PortInfo> {
        let monitors = self.engine.cx.host.monitors.iter();
        monitors
            .flat_map(|(&id, monitor)| {
                monitor.ports.network().iter().map(move |port| port.info(id))
            })
            .collect()
    }
}
