//! The side of the link that may block: opening ports, resolving destinations, and events.

use std::io::ErrorKind;
use std::net::Ipv6Addr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, Weak};
use std::time::Instant;

use super::address::{GROUP_QUEUE_PAIR, Route};
use super::cache::{Cache, Move};
use super::error::CallError;
use super::local::Local;
use super::recovery::{AdapterState, PairStatus};
use super::sys::{
    AdapterClock, AddressHandle, AsyncEvent, Attachment, Channel, Device, Domain, ReceiveQueue,
    is_mlx5,
};
use super::{
    DataPath, Destination, Endpoint, Error, Gid, GidChoice, Network, Options, Path, PortInfo,
    Receiver, Transmitter,
};
use crate::base::{Counters, MemoryError, Pool, Region};
use crate::link::{self, Capabilities, LinkKind, Port};

/// One port of a device, shared by a node's workers. Its descriptor is readable while there are
/// [`events`](Self::events).
pub struct Adapter {
    name: String,
    number: u8,
    options: Options,
    domain: Arc<Domain>,
    state: Arc<AdapterState>,
    local: Mutex<Local>,
    /// The GID that it was opened with, and the table at the last event.
    first_gid: Gid,
    gids: Mutex<Vec<Gid>>,
    cache: Mutex<Cache>,
    attachments: Mutex<Vec<Weak<Attachment>>>,
    destinations_made: AtomicUsize,
    renewals: AtomicUsize,
    data_path: OnceLock<DataPath>,
}

/// What has happened to an adapter. After any of these, each of its ports should be polled once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Down,
    Up,
    /// The LID, GID, P_Key or MTU is another now, so connections made before may stop working.
    Readdressed,
    /// On InfiniBand: paths may differ now, and the subnet manager may have forgotten the groups.
    SubnetChanged,
    /// A queue pair has failed. Its worker restarts it.
    QueueFailed,
    /// The device, or a completion queue, is beyond repair.
    Lost,
}

/// The control thread's view of a worker's port. Once the port is armed, its descriptor becomes
/// readable when a datagram arrives.
pub struct Handle {
    adapter: Arc<Adapter>,
    channel: Arc<Channel>,
    /// Of the queue pair that receives.
    status: Arc<PairStatus>,
    mtu: u16,
    /// Whether reserved huge pages back the receive buffers.
    pub has_huge_pages: bool,
    pub data_path: DataPath,
}

impl Handle {
    pub fn adapter(&self) -> &Arc<Adapter> {
        &self.adapter
    }

    /// What to tell a peer. A queue pair that has been made anew has another number.
    pub fn endpoint(&self) -> Endpoint {
        let now = self.adapter.endpoint();
        Endpoint { queue_pair: self.status.number(), mtu: now.mtu.min(self.mtu), ..now }
    }
}

impl AsFd for Handle {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

pub(super) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Adapter {
    pub fn open(port: &PortInfo, options: &Options) -> Result<Arc<Self>, Error> {
        let name = port.to_string();
        let device = Device::open(&port.device)?;
        options.check(&name, device.max_depth())?;
        // Read again, now that any later change will come as an event.
        let local = Local::new(&device.port(port.number).map_err(|e| e.at(port))?, options)?;
        let adapter = Arc::new(Self {
            name,
            number: port.number,
            options: options.clone(),
            domain: Domain::new(device, options.extensions).map_err(|error| error.at(port))?,
            state: Arc::new(AdapterState::new(port.number, local.pkey_index, options.qkey)),
            local: Mutex::new(local),
            first_gid: local.gid.gid,
            gids: Mutex::default(),
            cache: Mutex::default(),
            attachments: Mutex::default(),
            destinations_made: AtomicUsize::new(0),
            renewals: AtomicUsize::new(0),
            data_path: OnceLock::new(),
        });
        adapter.data_path.get_or_init(|| match is_mlx5(&adapter.domain) {
            true => DataPath::choose(&adapter, options),
            false => DataPath::Libibverbs(None),
        });
        Ok(adapter)
    }

    /// `device:port`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// With no queue pair.
    pub fn endpoint(&self) -> Endpoint {
        locked(&self.local).endpoint
    }

    pub fn gid(&self) -> GidChoice {
        locked(&self.local).gid
    }

    /// Makes the queue pairs of a worker that sends from `pool`, with every receive posted.
    pub fn open_port(
        self: &Arc<Self>,
        pool: &Pool,
        counters: Counters,
    ) -> Result<(Port, Handle), Error> {
        let direct = self.data_path.get() == Some(&DataPath::Mlx5);
        self.open_port_with(&Options { direct, ..self.options.clone() }, pool, counters)
    }

    /// The sending half of a port alone.
    pub fn open_transmitter(&self, pool: &Pool) -> Result<link::Transmitter, Error> {
        let (options, mtu) =
            (Options { direct: false, ..self.options.clone() }, self.endpoint().mtu);
        Transmitter::new(&self.domain, &self.state, &options, mtu.into(), pool, Counters::default())
            .map(link::Transmitter::Verbs)
            .map_err(|error| error.at(&self.name))
    }

    pub(super) fn open_port_with(
        self: &Arc<Self>,
        options: &Options,
        pool: &Pool,
        counters: Counters,
    ) -> Result<(Port, Handle), Error> {
        let Self { domain, state, .. } = &**self;
        let buffers = Region::new(ReceiveQueue::bytes_for(options.receive_depth), options.memory)?;
        let has_huge_pages = buffers.is_huge();
        let pinned = buffers.bytes().len() + pool.region().bytes().len();
        let explain = |error: CallError| match error.source.kind() {
            // The kernel's two answers to a limit on locked memory: one too low, and one of zero.
            ErrorKind::OutOfMemory | ErrorKind::PermissionDenied => {
                MemoryError::lock(pinned, error.source).into()
            }
            _ => error.at(&self.name),
        };
        let mtu = locked(&self.local).endpoint.mtu;
        let channel = Channel::new(domain).map_err(|error| error.at(&self.name))?;
        let clock = options.timestamps.then(|| AdapterClock::new(domain)).flatten();
        let (depth, has_timestamps) = (options.receive_depth, clock.is_some());
        let queue =
            ReceiveQueue::new(domain, &channel, buffers, depth, options.direct, has_timestamps)
                .map_err(explain)?;
        let capacity = queue.capacity();
        let receiver = Receiver::new(queue, state, clock, counters.clone()).map_err(explain)?;
        let transmitter = Transmitter::new(domain, state, options, mtu.into(), pool, counters)
            .map_err(explain)?;
        let is_direct = [receiver.queue.is_direct(), transmitter.is_direct()];
        let data_path = DataPath::of_port(self.data_path.get(), is_direct);
        let status = receiver.recovery.status.clone();
        let port = Port {
            transmitter: link::Transmitter::Verbs(transmitter),
            receiver: link::Receiver::Verbs(receiver),
            capabilities: Capabilities {
                kind: LinkKind::Verbs,
                capacity,
                polls_by_system_call: false,
                reads_remote_memory: true,
                has_timestamps,
            },
        };
        Ok((
            port,
            Handle { adapter: self.clone(), channel, status, mtu, has_huge_pages, data_path },
        ))
    }

    /// Whether this port can send along `path`.
    pub fn check(&self, path: Path) -> Result<(), Error> {
        let local = *locked(&self.local);
        let refuse = |problem| Error::Setting(format!("{}: {problem}", self.name));
        path.check(local.endpoint.network, local.lmc).map_err(refuse)
    }

    /// A destination for any port of this adapter. On RoCE this waits for the neighbour's answer,
    /// for about a second if there is none.
    pub fn resolve(&self, remote: &Endpoint, path: Path) -> Result<Destination, Error> {
        self.resolve_route(self.route(remote, path)?, remote)
    }

    /// A destination that stands for all ports attached to a group. They must have our Q_Key.
    pub fn resolve_group(
        &self,
        gid: Ipv6Addr,
        lid: u16,
        path: Path,
        hop_limit: u8,
    ) -> Result<Destination, Error> {
        self.check(path)?;
        let Local { endpoint: local, gid: source, .. } = *locked(&self.local);
        let group = Endpoint { gid, lid, needs_grh: true, queue_pair: GROUP_QUEUE_PAIR, ..local };
        let route = Route::new(self.number, source.gid.index, &local, &group, path);
        self.resolve_route(route.within(hop_limit), &group)
    }

    /// Has `port`, which this adapter opened, receive a group until it is dropped.
    pub fn attach(&self, port: &mut Port, gid: Ipv6Addr, lid: u16) -> Result<(), Error> {
        let link::Receiver::Verbs(receiver) = &mut port.receiver else {
            unreachable!("a port of another link");
        };
        let mut attachments = locked(&self.attachments);
        attachments.retain(|attachment| attachment.strong_count() > 0);
        attachments.push(
            receiver.queue.pair_mut().attach(gid, lid).map_err(|error| error.at(&self.name))?,
        );
        Ok(())
    }

    fn resolve_route(&self, route: Route, remote: &Endpoint) -> Result<Destination, Error> {
        if let Some(known) = locked(&self.cache).get(&route) {
            return Ok(self.destination(known, remote));
        }
        let made = AddressHandle::new(&self.domain, route.attributes()).map_err(|error| {
            Error::Unreachable(format!(
                "{} finds no way to {remote}: {}; check that the two are on one network",
                self.name, error.source
            ))
        })?;
        Ok(self.destination(locked(&self.cache).share(route, made), remote))
    }

    /// Moves all destinations at the InfiniBand port or group `gid`, and all ports attached to that
    /// group, to another LID or path.
    pub fn redirect(&self, gid: Ipv6Addr, lid: u16, path: Path) -> Result<(), Error> {
        let mut cache = locked(&self.cache);
        for it in cache.moves(|route| (route.gid == gid).then(|| route.by(lid, path))) {
            let made = AddressHandle::new(&self.domain, it.to.attributes());
            cache.complete(it, made.map_err(|error| error.at(&self.name))?);
        }
        drop(cache);
        let attachments = locked(&self.attachments);
        let mut attached = attachments.iter().filter_map(Weak::upgrade).filter(|it| it.gid == gid);
        attached.try_for_each(|it| it.move_to(Some(lid))).map_err(|error| error.at(&self.name))
    }

    /// A handle holds the index of its source GID, and an address that is removed and added again,
    /// as when the network restarts, gets another index.
    fn stale_handles(&self) -> Vec<Move> {
        let table = locked(&self.gids).clone();
        locked(&self.cache).moves(|route| route.moved_in(&table))
    }

    pub fn has_stale_destinations(&self) -> bool {
        !self.stale_handles().is_empty()
    }

    /// Gives those new handles, and stops at the first neighbour that does not answer, which takes
    /// about a second. Each call starts further on, so that one that is gone holds up no other.
    pub fn renew_destinations(&self) {
        let mut stale = self.stale_handles();
        let first = self.renewals.fetch_add(1, Relaxed) % stale.len().max(1);
        stale.rotate_left(first);
        for it in stale {
            let Ok(made) = AddressHandle::new(&self.domain, it.to.attributes()) else { return };
            locked(&self.cache).complete(it, made);
        }
    }

    /// Whether a queue pair waits for its worker to poll, as after a repair that has failed.
    pub fn awaits_repair(&self) -> bool {
        self.state.awaits_repair()
    }

    /// Whether a queue pair has been made anew since the last call.
    pub fn take_replaced(&self) -> bool {
        self.state.has_replaced.swap(false, Relaxed)
    }

    fn route(&self, remote: &Endpoint, path: Path) -> Result<Route, Error> {
        self.check(path)?;
        let local = *locked(&self.local);
        local.endpoint.reach(remote).map_err(Error::Unreachable)?;
        Ok(Route::new(self.number, local.gid.gid.index, &local.endpoint, remote, path))
    }

    fn destination(&self, handle: Arc<AddressHandle>, remote: &Endpoint) -> Destination {
        let queue = self.destinations_made.fetch_add(1, Relaxed) % self.options.send_queues;
        Destination::new(handle, remote, queue)
    }

    /// Destroys address handles that have been unused for a while, and returns how many are left.
    pub fn sweep(&self, now: Instant) -> usize {
        locked(&self.cache).sweep(now)
    }

    /// Takes the device's events, without waiting.
    pub fn events(&self) -> Vec<Event> {
        let mut events = Vec::new();
        while let Some(event) = self.domain.device().next_event() {
            match event {
                AsyncEvent::PortDown(port) if port == self.number => events.push(Event::Down),
                AsyncEvent::PortUp(port) if port == self.number => {
                    events.push(Event::Up);
                    events.extend(self.refresh().into_iter().chain(self.subnet_change()));
                }
                AsyncEvent::PortChanged(port) if port == self.number => {
                    events.extend(self.refresh().into_iter().chain(self.subnet_change()));
                }
                AsyncEvent::QueueFailed(number) => {
                    self.state.suspect(Some(number));
                    events.push(Event::QueueFailed);
                }
                AsyncEvent::Fatal => {
                    events.push(Event::Lost);
                    break;
                }
                _ => {}
            }
        }
        // Soft-RoCE stops the queue pairs of a port that goes down, with no event of their own.
        if events.contains(&Event::Down) || events.contains(&Event::Up) {
            self.state.suspect(None);
        }
        events
    }

    fn subnet_change(&self) -> Option<Event> {
        (self.endpoint().network == Network::InfiniBand).then_some(Event::SubnetChanged)
    }

    /// Reads the port's tables again. While they offer nothing usable, the old choice stands.
    fn refresh(&self) -> Option<Event> {
        let mut port = self.domain.device().port(self.number).ok()?;
        let before = *locked(&self.local);
        locked(&self.gids).clone_from(&port.gids);
        let mut options = self.options.clone();
        if let Some(gid) = self.first_gid.to_keep(before.gid.gid, &port.gids) {
            (port.gids, options.gid_index) = (vec![gid], options.gid_index.and(Some(gid.index)));
        }
        // Peers know the present partition, too.
        if port.pkeys.contains(&before.endpoint.pkey) {
            options.pkey = Some(before.endpoint.pkey);
        }
        let now = Local::new(&port, &options).ok()?;
        *locked(&self.local) = now;
        self.state.set_pkey_index(now.pkey_index);
        if now.endpoint == before.endpoint {
            return None;
        }
        locked(&self.cache).retire_all();
        Some(Event::Readdressed)
    }
}

impl AsFd for Adapter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.domain.device().as_fd()
    }
}
