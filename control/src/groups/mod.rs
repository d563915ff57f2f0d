//! Opening a publisher or a subscriber: its feeds, and its Unix sockets to others on this host.

mod ends;
mod handle;
mod join;
mod lookup;
mod options;
mod rails;
mod shared;
mod udp;

use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use handle::GroupHandle;
use join::{join, open_unicast};
use options::Feeds;
pub use options::{Group, PublisherOptions, SubscriberOptions};
pub use rails::interface_advice;
use rustix::io::Errno;
use shared::SharedSockets;
pub use shared::Sharing;
use spinwire_dataplane::base::{Clock, Counters, MemoryOptions, Nanos, Pool};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::group::{Membership, Role};
use spinwire_dataplane::link::shm::{Doorbell, Mailbox, Waker};
use spinwire_dataplane::multicast::Resources;
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::LONGEST_NAME;

use crate::Error;
use crate::address::WorkerId;
use crate::discovery::{Handler, KeyUser, MOST_NODES, OldSocket, Registration};
use crate::key::{self, GroupSecrets, KeyLog, Keyring, Secret};
use crate::notices::Notices;
use crate::ports::xdp::Queues;
use crate::ports::{Context, Rdma};
use crate::protocol::File;
use crate::settings::Values;
use crate::text::printable;
use crate::thread::{self, Requests};

/// The buffers that a publisher's feeds send from, and a subscriber's.
const PUBLISHER_BUFFERS: usize = 512;
const SUBSCRIBER_BUFFERS: usize = 128;
/// A multicast socket is done with each at once, and an end that shares it must be small.
const MULTICAST_SOCKET_BUFFERS: usize = 128;
const SHARING_BUFFERS: usize = 4;
/// What one more queue pair on each of two feeds can keep of those while it is idle.
const BUFFERS_PER_QUEUE: usize = 2 * 16;

/// What a worker and its node lend to a new publisher or subscriber.
pub struct Opener<'a> {
    pub(crate) keys: Keyring,
    pub(crate) key_log: &'a KeyLog,
    pub(crate) inbox: &'a Arc<thread::Inbox>,
    /// How many publishers have taken their name from the node.
    pub(crate) publishers: &'a AtomicU32,
    pub(crate) name: &'a str,
    pub(crate) values: &'a Values,
    pub(crate) notices: &'a Notices,
    pub(crate) rdma: &'a Rdma,
    pub(crate) queues: &'a Queues,
    pub(crate) clock: &'a Clock,
    pub(crate) worker: WorkerId,
    pub(crate) counters: Counters,
    pub(crate) doorbell: Doorbell,
    pub(crate) doorbell_file: File,
    pub(crate) epoll: Arc<OwnedFd>,
    pub(crate) sharing: &'a Sharing,
}

impl Opener<'_> {
    fn secrets(&self, feeds: &Feeds, role: Role) -> Result<GroupSecrets, Error> {
        match (self.keys.group_secrets(&feeds.groups(), role), role) {
            (secrets, _) if !secrets.is_empty() => Ok(secrets),
            (_, Role::Publisher) => Err(self.keys.lacks("publish")),
            (_, Role::Subscriber) => Err(self.keys.lacks(&format!("subscribe to {}", feeds.a))),
        }
    }

    fn follow_keys<Mail>(
        &self,
        registration: &Registration,
        feeds: &Feeds,
        role: Role,
        resources: &Resources<Mail>,
    ) -> Result<(), Error> {
        let user = KeyUser { groups: feeds.groups(), role, changes: resources.key_changes.clone() };
        let (entry, keys) = (registration.entry, self.keys.clone());
        self.inbox.run(move |thread| thread.groups.follow_keys(entry, user, &keys))
    }

    fn look_for_old_version(
        &self,
        group: Group,
        role: Role,
    ) -> Result<Option<Arc<OldSocket>>, Error> {
        let key = self.keys.first_text().filter(|_| self.values.allows(LinkKind::Shm));
        let Some(key) = key else { return Ok(None) };
        let socket = Arc::new(OldSocket::new(key, group.to_string(), role, self.notices.clone()));
        let watched = Arc::downgrade(&socket);
        self.inbox.run(|thread| thread.old_version.add(watched)).map(|()| Some(socket))
    }

    /// Two publishers of one node must not pass for a restart.
    fn default_name(&self) -> String {
        match self.publishers.fetch_add(1, Relaxed) {
            0 => self.name.into(),
            earlier => format!("{}/{}", printable(self.name, LONGEST_NAME - 11), earlier + 1),
        }
    }

    fn requests(&self) -> Requests {
        Requests { worker: self.worker, inbox: self.inbox.clone() }
    }

    fn set_handler(&self, registration: &Registration, handler: Handler) -> Result<(), Error> {
        let entry = registration.entry;
        self.inbox.run(move |thread| thread.groups.set_handler(entry, handler))
    }

    fn do_without_rings(&self, error: Errno, is_fatal: bool) -> Result<(), Error> {
        let reason = match error {
            Errno::ADDRINUSE => format!("{MOST_NODES} nodes on this host use groups already"),
            error => format!("a Unix socket cannot be opened: {error}"),
        };
        if is_fatal {
            return Err(Error::LinkUnavailable { link: LinkKind::Shm, reason });
        }
        self.notices.add(format!("groups share no rings, as {reason}"));
        Ok(())
    }

    /// Makes an entry at the control thread, which wakes `waker` for it.
    fn register(
        &self,
        waker: Waker,
        memberships: Vec<Arc<dyn Membership>>,
    ) -> Result<GroupHandle, Error> {
        let tended = memberships.iter().filter(|it| it.descriptor().is_some());
        let tended = tended.map(Arc::downgrade).collect();
        let registration = Registration::new(self.epoll.clone());
        let entry = registration.entry;
        self.inbox.run(move |thread| thread.groups.register(entry, waker, tended))?;
        Ok(GroupHandle {
            registration,
            memberships,
            requests: self.requests(),
            key_log: self.key_log.clone(),
            key_source: self.keys.source().into(),
            _old_socket: None,
            interfaces: Vec::new(),
            _seat: None,
        })
    }

    fn shared_sockets(&self) -> Result<&Arc<SharedSockets>, Error> {
        if let Some(sockets) = self.sharing.sockets.get() {
            return Ok(sockets);
        }
        let waker = Waker { doorbell: self.doorbell.clone(), addressee: None };
        let sockets = SharedSockets::new(self.register(waker, Vec::new())?);
        let sockets = sockets.map_err(Error::system("make an epoll set"))?;
        Ok(self.sharing.sockets.get_or_init(|| sockets.into()))
    }

    /// Also gives the addresses that a publisher listens on.
    fn resources<Mail>(
        &self,
        feeds: &Feeds,
        role: Role,
        keys: &GroupSecrets,
    ) -> Result<(Resources<Mail>, Registration, Vec<SocketAddr>), Error> {
        let Self { values, notices, rdma, queues, counters, .. } = self;
        let random = key::random().and_then(|id| Ok((id, key::random()?)));
        let (id, seed) = random.map_err(Error::system("draw random numbers"))?;
        let id = (u64::from_le_bytes(id) >> if role == Role::Publisher { 16 } else { 0 }).max(1);
        let is_shm = values.link == Some(LinkKind::Shm);
        let can_share = is_shm || feeds.unicast.is_empty() && rdma.for_groups().is_empty();
        let seat = self.sharing.seat(role).filter(|_| can_share);
        let shared = (can_share && seat.is_none()).then(|| self.shared_sockets()).transpose()?;
        let buffers = match role {
            _ if is_shm => 1,
            _ if shared.is_some() => SHARING_BUFFERS,
            _ if can_share => MULTICAST_SOCKET_BUFFERS,
            Role::Publisher => PUBLISHER_BUFFERS,
            Role::Subscriber => SUBSCRIBER_BUFFERS + BUFFERS_PER_QUEUE * (values.send_queues - 1),
        };
        let memory = MemoryOptions { huge_pages: false, ..values.memory() };
        let pool = Pool::new(buffers, memory).map_err(Error::memory)?;
        let context = Context { values, counters, notices, pool: &pool, rdma, queues };
        let ((mut opened, interfaces), listening) = match feeds.unicast[..] {
            [] => (join(feeds, role, shared.map(|it| (it, id)), &context)?, Vec::new()),
            _ => {
                let (opened, listening) = open_unicast(&feeds.unicast, &context)?;
                ((opened, Vec::new()), listening)
            }
        };
        opened
            .iter_mut()
            .for_each(|feed| feed.mtu = feed.mtu.min(values.mtu.unwrap_or(usize::MAX)));

        let mut place = if values.allows(LinkKind::Shm) { place() } else { 0 };
        if place != 0 && !self.sharing.is_listening.load(Relaxed) {
            match self.inbox.call(|thread| thread.groups.listen())? {
                Ok(()) => self.sharing.is_listening.store(true, Relaxed),
                Err(error) => {
                    place = self.do_without_rings(error, opened.is_empty()).map(|()| 0)?
                }
            }
        }
        let addressee = shared.map(|it| (it.woken.clone(), id));
        let waker = Waker { doorbell: self.doorbell.clone(), addressee };
        let memberships = opened.iter().map(|feed| feed.membership.clone()).collect();
        let mut handle = self.register(waker.clone(), memberships)?;
        (handle.interfaces, handle._seat) = (interfaces, seat);
        handle._old_socket = self.look_for_old_version(feeds.a, role)?;
        let registration = handle.registration.clone();
        let resources = Resources {
            id,
            name: Arc::from(self.name),
            group: feeds.a.into(),
            keys: key::for_worker(keys),
            key_changes: Mailbox::waking(waker.clone()),
            seed: Key(seed),
            wants_encryption: values.encryption != Some(false),
            timeout: values.peer_timeout.as_nanos() as Nanos,
            place,
            shared: shared.map(|it| it.clone() as _),
            feeds: opened,
            pool,
            inbox: Mailbox::waking(waker),
            control: Box::new(handle),
            clock: self.clock.clone(),
            counters: counters.clone(),
        };
        Ok((resources, registration, listening))
    }
}

/// The same for all who are under one running kernel and in one network namespace, and never zero.
fn place() -> u64 {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
    let whereabouts = format!("spinwire place {} {namespace}", boot.trim());
    u64::from_le_bytes(Secret::new(&[]).short_tag(whereabouts.as_bytes())).max(1)
}
