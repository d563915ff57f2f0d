//! One process's presence: its control thread, and the workers that attach to it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;

use spinwire_dataplane::base::{Clock, Counters, Nanos, Pool};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::worker::{Mailbox, Parts};

use crate::address::{Identity, Locator, NodeId, WorkerId};
use crate::groups::Sharing;
use crate::key::{self, KeyLog, KeyStore, Keyring, Secret};
use crate::limits::LONGEST_NAME;
use crate::notices::Notices;
use crate::ports::xdp::Queues;
use crate::ports::{Context, Ports, Rdma, SharedPort, interfaces, udp};
use crate::protocol::message::VERSIONS;
use crate::protocol::{Directory, Engine, Profile};
use crate::record::{Recorder, has_dead_record};
use crate::settings::{Origin, Values, format_size};
use crate::text::printable;
use crate::thread::{
    ControlThread, Devices, Inbox, LocalSocket, Requests, Sockets, SystemHost, WorkerShared,
};
use crate::{Address, Error, Inventory, Opener, Settings, names};

/// A node runs until its last clone, [`WorkerLink`](crate::WorkerLink) and [`CoreClaim`] are dropped. That last drop
/// waits until every peer has heard its goodbye: for a third of a second at most, or ten seconds
/// while socket buffers are full. So does `exit`.
#[derive(Clone)]
pub struct Node(Arc<Inner>);

struct Inner {
    settings: Settings,
    /// The settings, with what follows from listening filled in.
    values: Values,
    id: NodeId,
    name: String,
    secret: [u8; 16],
    local_address: SocketAddr,
    locator: Locator,
    has_local_socket: bool,
    clock: Clock,
    counters: Counters,
    notices: Notices,
    keys: Arc<KeyStore>,
    key_log: KeyLog,
    rdma: Rdma,
    shared_port: Option<Arc<SharedPort>>,
    next_worker: AtomicU32,
    publishers: AtomicU32,
    inbox: Arc<Inbox>,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct OpenedWorker {
    pub parts: Parts,
    pub address: Address,
    pub directory: Arc<Mutex<Directory>>,
    pub devices: Vec<Option<String>>,
    pub queues: Queues,
}

impl Node {
    /// Starts a node whose workers are reached by their addresses.
    pub fn start(settings: Settings) -> Result<Self, Error> {
        Self::launch(settings, None)
    }

    /// Starts a node that also accepts whoever dials `address` and proves the key.
    pub fn listen_on(settings: Settings, address: SocketAddr) -> Result<Self, Error> {
        Self::launch(settings, Some(address))
    }

    fn launch(settings: Settings, listen: Option<SocketAddr>) -> Result<Self, Error> {
        settings.validate()?;
        let mut values = settings.values().clone();
        crate::job::label(&mut values);
        let listen_ip = listen.map(|address| address.ip());
        let notices = Notices::default();
        let keys = Arc::new(settings.key_store(notices.clone()));
        if listen.is_some() {
            keys.load()?.shared_key("listen")?;
        }
        listen.iter().for_each(|it| names::note_if_own_name(it.ip(), &notices));
        let key_log = KeyLog::open(values.key_log.as_deref(), &notices)?;
        let socket = match (listen.filter(|address| address.port() != 0), &values.port_range) {
            (Some(address), Some(range)) if !range.contains(&address.port()) => {
                let (port, first, last) = (address.port(), *range.start(), *range.end());
                return Err(Error::OutsidePortRange { port, first, last });
            }
            (Some(address), _) => udp::bind_exactly(address)?,
            (None, _) => udp::bind(&values, listen_ip.or(values.bind))?,
        };
        values.bind = values.bind.or(listen_ip);
        let local_address =
            socket.local_addr().map_err(Error::system("open the control socket"))?;
        let mut ips = interfaces::advertised(&values, local_address.ip())?;
        let is_shared = listen.is_some() && values.allows(LinkKind::Udp);
        // Without a timeout, only an ICMP error tells of a peer's death.
        let hears_icmp = !values.fail_on_timeout;
        let shared_port = is_shared.then(|| SharedPort::new(&socket, hears_icmp)).and_then(|shared| {
            let text =
                "callers need each worker's port open too, as the listening one cannot be shared";
            shared.inspect_err(|error| notices.add(format!("{text}: {error}"))).ok().map(Arc::new)
        });
        let mut udp = vec![socket];
        if let Some(ip) = interfaces::second_rail(&values, local_address.ip())? {
            match udp::bind_exactly(interfaces::scoped(ip, local_address.port())) {
                Ok(second) => {
                    udp.push(second);
                    ips.push(ip);
                }
                Err(error) => notices.add(format!("peers can connect on one rail only: {error}")),
            }
        }
        let locator = Locator::new(ips, local_address.port());

        let draw = || io::Result::Ok((key::random()?, key::random()?, key::random::<32>()?));
        let (id, secret, seed) = draw().map_err(Error::system("draw random numbers"))?;
        let id = NodeId(u64::from_le_bytes(id).max(1));
        let name = printable(&values.name.clone().unwrap_or_else(default_name), LONGEST_NAME);
        let rdma = Rdma::open(&values, &notices)?;
        let local = LocalSocket::bind(id).inspect_err(|error| {
            notices.add(format!("shm cannot be used, as a Unix socket cannot be bound: {error}"));
        });
        let has_local_socket = local.is_ok();
        let sockets = Sockets::new(udp, local.ok(), values.traffic_class.unwrap_or(0), hears_icmp)
            .and_then(|sockets| shared_port.iter().try_fold(sockets, Sockets::listening))
            .map_err(Error::system("set up the control socket"))?;

        let profile = Profile {
            node: id,
            name: name.clone(),
            locator,
            secret: Secret::new(&secret),
            listens: listen.is_some(),
            key_log: key_log.clone(),
            versions: VERSIONS,
            peer_timeout: values.peer_timeout.as_nanos() as Nanos,
            fail_on_timeout: values.fail_on_timeout,
            is_timeout_chosen: settings.entries().any(|it| {
                matches!(it.name, "peer_timeout" | "fail_on_timeout")
                    && it.origin != Origin::Default
            }),
        };
        let (inbox, counters) = (Arc::new(Inbox::new()?), Counters::default());
        let clock = Clock::monotonic();
        let recorder = values.stat.then(|| {
            Recorder::start(&profile, &values, clock.clone(), counters.clone(), notices.clone())
        });
        let host = SystemHost::new(sockets, inbox.clone(), notices.clone(), recorder);
        let engine = Engine::new(profile, host, counters.clone(), &seed);
        let devices = Devices::new(rdma.devices(), notices.clone(), counters.clone());
        let thread = ControlThread::spawn(engine, devices, keys.clone())?;
        Ok(Self(Arc::new(Inner {
            settings,
            values,
            id,
            name,
            secret,
            local_address,
            locator,
            has_local_socket,
            clock,
            counters,
            notices,
            keys,
            key_log,
            rdma,
            shared_port,
            next_worker: AtomicU32::new(0),
            publishers: AtomicU32::new(0),
            inbox,
            thread: Some(thread),
        })))
    }

    pub(crate) fn open_worker(&self) -> Result<OpenedWorker, Error> {
        let Inner { values, notices, rdma, .. } = &*self.0;
        let pool = Pool::new(values.send_buffers, values.memory()).map_err(Error::memory)?;
        if values.huge_pages == Some(true) && !pool.region().is_huge() {
            notices.add(format!(
                "there are too few huge pages for {} of buffers, so ordinary pages are used; \
                 raise vm.nr_hugepages",
                format_size(pool.region().bytes().len().next_multiple_of(2 << 20)),
            ));
        }
        let (counters, queues) = (Counters::default(), Queues::default());
        let context =
            Context { values, counters: &counters, notices, pool: &pool, rdma, queues: &queues };
        let (view, ports) = Ports::open(&context, self.0.shared_port.as_deref())?;

        let devices = view.network().iter().map(|port| port.info(0).device).collect();
        let worker = self.0.next_worker.fetch_add(1, Relaxed);
        let mailbox = Mailbox::new(view.doorbell().clone());
        let directory = Arc::new(Mutex::new(Directory::new(values.max_peers)));
        let (surveys, clock) = (Arc::default(), self.0.clock.clone());
        let shared = WorkerShared {
            mailbox: mailbox.clone(),
            surveys: Arc::clone(&surveys),
            directory: directory.clone(),
            counters: counters.clone(),
            clock: clock.clone(),
        };
        self.0.inbox.call(move |thread| thread.attach(worker, view, shared))?;

        let address =
            Address::new(Identity { node: self.0.id, worker }, self.0.locator, self.0.secret);
        let control = Box::new(Requests { worker, inbox: self.0.inbox.clone() });
        let limits = values.limits();
        let parts = Parts { limits, clock, counters, ports, pool, mailbox, surveys, control };
        Ok(OpenedWorker { parts, address, directory, devices, queues })
    }

    /// Keeps the control thread off `core`, while there is another, until the claim is dropped.
    pub fn keep_off_core(&self, core: usize) -> Result<CoreClaim, Error> {
        self.0.inbox.run(move |thread| thread.affinity.claim(core))?;
        Ok(CoreClaim { node: self.clone(), core })
    }

    /// The RDMA port or network interface of every worker's first rail, if that is tied to one.
    pub fn first_device(&self) -> Option<&str> {
        let rdma = self.0.rdma.devices().first().map(|device| device.name());
        rdma.or(self.0.values.device.first().map(String::as_str))
    }

    /// Whether the node of `address` ran on this host, and has left the record of one that died.
    pub fn knows_dead(&self, address: &Address) -> bool {
        has_dead_record(&self.0.values.stat_dir, &address.identity().node.to_string())
    }

    /// Where the control socket is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_address
    }

    pub fn settings(&self) -> &Settings {
        &self.0.settings
    }

    pub fn notice(&self, text: String) {
        self.0.notices.add(text);
    }

    pub(crate) fn note_error(&self, error: &Error) {
        self.0.notices.add_error(error.to_string());
    }

    /// Every notice so far, oldest first. Each stands once, and there are at most 64.
    pub fn notices(&self) -> Vec<String> {
        self.0.inbox.check_not_forked().map(|()| self.0.notices.all()).unwrap_or_default()
    }

    /// The control thread's counters. Each worker has its own.
    pub fn counters(&self) -> &Counters {
        &self.0.counters
    }

    pub fn inventory(&self) -> Result<Inventory, Error> {
        Ok(Inventory {
            name: self.0.name.clone(),
            control: self.0.local_address,
            advertised: self.0.locator.endpoints().collect(),
            local_socket: self.0.has_local_socket.then(|| LocalSocket::name(self.0.id)),
            ports: self.0.inbox.call(|thread| thread.ports())?,
        })
    }

    /// `counters` are the worker's.
    pub(crate) fn opener<'a>(
        &'a self,
        worker: WorkerId,
        (sharing, queues): (&'a Sharing, &'a Queues),
        counters: Counters,
    ) -> Result<Opener<'a>, Error> {
        self.0.inbox.check_not_forked()?;
        let (doorbell, doorbell_file, epoll) = match sharing.lent.get() {
            Some(lent) => lent.clone(),
            None => {
                let (ports, epoll) =
                    self.0.inbox.call(move |it| (it.ports_of(worker), it.groups.epoll.clone()))?;
                let ports = ports.ok_or(Error::Stopped)?;
                let lent = (ports.doorbell().clone(), ports.doorbell_file().clone(), epoll);
                sharing.lent.get_or_init(|| lent).clone()
            }
        };
        let Inner { inbox, key_log, publishers, name, values, notices, rdma, clock, .. } = &*self.0;
        Ok(Opener {
            keys: self.keys()?,
            key_log,
            inbox,
            publishers,
            name,
            values,
            notices,
            rdma,
            queues,
            clock,
            worker,
            counters,
            doorbell,
            doorbell_file,
            epoll,
            sharing,
        })
    }

    /// The keys as they are now, which the control thread has before any later request.
    pub(crate) fn keys(&self) -> Result<Keyring, Error> {
        let keys = self.0.keys.load()?;
        self.0.inbox.run(ControlThread::take_up_keys).map(|()| keys)
    }

    pub(crate) fn inbox(&self) -> &Inbox {
        &self.0.inbox
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.inbox.check_not_forked().is_err() {
            // The thread is the parent's, and so is all that it holds.
            return std::mem::forget(self.thread.take());
        }
        // From here on, ICMP errors reach the control socket.
        self.shared_port = None;
        let _ = self.inbox.run(ControlThread::stop);
        if !self.inbox.is_on_control_thread() {
            self.thread.take().map(JoinHandle::join);
        }
    }
}

fn default_name() -> String {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    format!("{}:{}", printable(&host, LONGEST_NAME - 12), std::process::id())
}

/// A poller's claim to have a core without the control thread.
#[must_use = "dropping the claim gives the core back"]
pub struct CoreClaim {
    node: Node,
    core: usize,
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        let core = self.core;
        let _ = self.node.inbox().run(move |thread| thread.affinity.release(core));
    }
}
