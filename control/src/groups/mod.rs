//! Opening a publisher or a subscriber: its feeds, and its Unix sockets to others on this host.

mod handle;
mod options;
mod udp;

use std::net::SocketAddr;
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use handle::GroupHandle;
use options::Feeds;
pub use options::{Group, PublisherOptions, SubscriberOptions};
use rustix::io::Errno;
use spinwire_dataplane::base::{Clock, Counters, MemoryOptions, Nanos, Pool};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::group::{Feed, Role};
use spinwire_dataplane::link::shm::{Doorbell, Mailbox};
use spinwire_dataplane::multicast::{
    History, Publication, PublisherConfig, Resources, Subscription, first_wanted,
};
use spinwire_dataplane::protocol::TimeSource;
use spinwire_dataplane::wire::Key;
use spinwire_dataplane::wire::group::LONGEST_NAME;

use crate::Error;
use crate::address::WorkerId;
use crate::discovery::{
    Handler, JoinRequest, KeyUser, MOST_PUBLISHERS, OldSocket, PublisherInfo, Registration,
    ShmAcceptor, ShmDiscovery, SocketNames, SubscriberInfo,
};
use crate::key::{self, GroupSecrets, KeyLog, Keyring, Secret};
use crate::notices::Notices;
use crate::ports::{Context, Obstacle, Rdma, interfaces};
use crate::protocol::File;
use crate::settings::{Settings, Values};
use crate::text::{list, printable};
use crate::thread::{self, Requests};

/// The buffers that a publisher's feeds send from, and a subscriber's.
const PUBLISHER_BUFFERS: usize = 512;
const SUBSCRIBER_BUFFERS: usize = 128;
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
    pub(crate) clock: &'a Clock,
    pub(crate) worker: WorkerId,
    pub(crate) counters: Counters,
    pub(crate) doorbell: Doorbell,
    pub(crate) doorbell_file: File,
}

impl Opener<'_> {
    pub fn publication(&self, options: &PublisherOptions) -> Result<Publication, Error> {
        options.check()?;
        let (keys, values) = (self.secrets(&options.feeds, Role::Publisher)?, self.values);
        let (history, files) =
            History::create(options.history, values.lock_memory).map_err(Error::memory)?;
        let (mut resources, registration, listening) =
            self.resources(&options.feeds, Role::Publisher, &keys)?;
        resources.id = (resources.id >> 16).max(1);
        resources.name = options.name.clone().unwrap_or_else(|| self.default_name()).into();
        if resources.place != 0 {
            let publisher = PublisherInfo {
                names: SocketNames(resources.group),
                keys,
                epoch: resources.id,
                name: resources.name.to_string(),
                timeout: resources.timeout,
                since: TimeSource::Monotonic.now_ns(),
                files,
                inbox: resources.inbox.clone(),
                requests: Box::new(self.requests()),
                key_source: self.keys.source().into(),
            };
            match ShmAcceptor::new(publisher, registration.clone()) {
                Ok(acceptor) => self.set_handler(&registration, Handler::ShmAcceptor(acceptor))?,
                Err(error) => {
                    resources.place = 0;
                    self.do_without_ring(error, options.feeds.a, resources.feeds.is_empty())?;
                }
            }
        }
        self.follow_keys(&registration, &options.feeds, Role::Publisher, &resources)?;
        let PublisherOptions { policy, repair_percent, repair_rate, max_rate, .. } = *options;
        Ok(Publication::new(
            resources,
            history,
            PublisherConfig { policy, repair_percent, repair_rate, max_rate, listening },
        ))
    }

    pub fn subscription(&self, options: &SubscriberOptions) -> Result<Subscription, Error> {
        options.feeds.check()?;
        let keys = self.secrets(&options.feeds, Role::Subscriber)?;
        let (resources, registration, _) =
            self.resources(&options.feeds, Role::Subscriber, &keys)?;
        if resources.place != 0 {
            let subscriber = SubscriberInfo {
                names: SocketNames(resources.group),
                keys,
                request: JoinRequest {
                    id: resources.id,
                    name: resources.name.to_string(),
                    timeout: resources.timeout,
                    wanted: first_wanted(options.start),
                    since: TimeSource::Monotonic.now_ns(),
                },
                doorbell: self.doorbell_file.clone(),
                lock_memory: self.values.lock_memory,
                inbox: resources.inbox.clone(),
                requests: Box::new(self.requests()),
                notices: self.notices.clone(),
                key_source: self.keys.source().into(),
            };
            self.set_handler(
                &registration,
                Handler::ShmDiscovery(ShmDiscovery::new(subscriber, registration.clone())),
            )?;
        }
        self.follow_keys(&registration, &options.feeds, Role::Subscriber, &resources)?;
        Ok(Subscription::new(resources, options.start))
    }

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

    fn do_without_ring(&self, error: Errno, group: Group, is_fatal: bool) -> Result<(), Error> {
        let reason = match error {
            Errno::ADDRINUSE => {
                format!("this host has {MOST_PUBLISHERS} publishers of {group} already")
            }
            error => format!("a Unix socket cannot be opened: {error}"),
        };
        if is_fatal {
            return Err(Error::LinkUnavailable { link: LinkKind::Shm, reason });
        }
        self.notices.add(format!("a publisher shares no ring, as {reason}"));
        Ok(())
    }

    /// Also gives the addresses that a publisher listens on.
    fn resources<Mail>(
        &self,
        feeds: &Feeds,
        role: Role,
        keys: &GroupSecrets,
    ) -> Result<(Resources<Mail>, Registration, Vec<SocketAddr>), Error> {
        let Self { values, notices, rdma, counters, .. } = self;
        let buffers = match role {
            _ if values.link == Some(LinkKind::Shm) => 1,
            Role::Publisher => PUBLISHER_BUFFERS,
            Role::Subscriber => SUBSCRIBER_BUFFERS + BUFFERS_PER_QUEUE * (values.send_queues - 1),
        };
        let memory = MemoryOptions { huge_pages: false, ..values.memory() };
        let pool = Pool::new(buffers, memory).map_err(Error::memory)?;
        let context = Context { values, counters, notices, pool: &pool, rdma };
        let (mut opened, listening) = match feeds.unicast[..] {
            [] => (join(feeds, role, &context)?, Vec::new()),
            _ => open_unicast(&feeds.unicast, role, &context)?,
        };
        opened
            .iter_mut()
            .for_each(|feed| feed.mtu = feed.mtu.min(values.mtu.unwrap_or(usize::MAX)));

        let random = key::random().and_then(|id| Ok((id, key::random()?)));
        let (id, seed) = random.map_err(Error::system("draw random numbers"))?;
        let doorbell = self.doorbell.clone();
        let memberships: Vec<_> = opened.iter().map(|feed| feed.membership.clone()).collect();
        let tended = memberships.iter().map(Arc::downgrade).collect();
        let registration = self.inbox.call(|thread| thread.groups.register(doorbell, tended))?;
        let resources = Resources {
            id: u64::from_le_bytes(id).max(1),
            name: Arc::from(self.name),
            group: feeds.a.into(),
            keys: key::for_worker(keys),
            key_changes: Mailbox::new(self.doorbell.clone()),
            seed: Key(seed),
            wants_encryption: values.encryption != Some(false),
            timeout: values.peer_timeout.as_nanos() as Nanos,
            place: if values.allows(LinkKind::Shm) { place() } else { 0 },
            feeds: opened,
            pool,
            inbox: Mailbox::new(self.doorbell.clone()),
            control: Box::new(GroupHandle {
                registration: registration.clone(),
                memberships,
                requests: self.requests(),
                key_log: self.key_log.clone(),
                key_source: self.keys.source().into(),
                _old_socket: self.look_for_old_version(feeds.a, role)?,
            }),
            clock: self.clock.clone(),
            counters: counters.clone(),
        };
        Ok((resources, registration, listening))
    }
}

/// The interfaces that IP multicast of `group` would take, for people.
pub fn multicast_interfaces(settings: &Settings, group: Group) -> Option<String> {
    let values = Some(settings.values()).filter(|it| it.allows(LinkKind::Udp))?;
    let (rails, usable) = (udp::rails(values, group.into()).ok()?, interfaces::usable().ok()?);
    let taken = usable.iter().filter(|it| rails.iter().any(|rail| it.ip == rail.ip));
    Some(list(taken.map(|it| format!("{} ({})", it.name, it.ip)))).filter(|it| !it.is_empty())
}

/// The same for all who are under one running kernel and in one network namespace, and never zero.
fn place() -> u64 {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let namespace = std::fs::metadata("/proc/thread-self/ns/net").map_or(0, |it| it.ino());
    let whereabouts = format!("spinwire place {} {namespace}", boot.trim());
    u64::from_le_bytes(Secret::new(&[]).short_tag(whereabouts.as_bytes())).max(1)
}

/// Joins by verbs, or else by IP multicast. A link that was asked for is used or refused, and any
/// other gives way to the next with a notice. Verbs does so only on a host that can join no group
/// at all, since the ends that have joined would not be heard.
fn join(feeds: &Feeds, role: Role, context: &Context<'_>) -> Result<Vec<Feed>, Error> {
    let (values, devices, groups) = (context.values, context.rdma.for_groups(), feeds.groups());
    // Feed B takes the second rail, or shares the first.
    let assign = |rails: usize| {
        let has_b = feeds.b.is_some() || rails > 1 && !values.device.is_empty();
        groups.into_iter().zip([0, 1 % rails]).take(1 + usize::from(has_b))
    };
    // Only routers heed a hop limit, so UD multicast cannot be kept on the host.
    if role == Role::Publisher && values.multicast_ttl == 0 {
        if values.link == Some(LinkKind::Verbs) {
            let reason = "multicast_ttl is 0, but UD multicast always reaches the subnet; raise it, \
                          or leave link unset to keep the group on this host";
            return Err(Error::LinkUnavailable { link: LinkKind::Verbs, reason: reason.into() });
        }
    } else if !devices.is_empty() {
        let join = |(group, rail): (_, usize)| {
            devices[rail].join(group, role, context).map_err(|Obstacle { reason, is_mistake }| {
                (Error::Join { group, on: devices[rail].name().into(), reason }, is_mistake)
            })
        };
        match assign(devices.len()).map(join).collect::<Result<_, _>>() {
            Err((error, false)) if !context.rdma.is_demanded() => context.notices.add(format!(
                "{error}; it goes by IP multicast instead, and meets only the ends that do too"
            )),
            joined => return joined.map_err(|(error, _)| error),
        }
    }
    if !values.allows(LinkKind::Udp) {
        return Ok(Vec::new());
    }
    let joined = udp::rails(values, groups[0]).and_then(|rails| {
        let join = |(group, rail): (_, usize)| udp::join(group, &rails[rail], role, context);
        assign(rails.len()).map(join).collect()
    });
    match joined {
        Err(error) if values.link.is_none() && interfaces::named(values)?.is_empty() => {
            context.notices.add(format!("group {} stays on this host: {error}", feeds.a));
            Ok(Vec::new())
        }
        joined => joined,
    }
}

fn open_unicast(
    addresses: &[SocketAddr],
    role: Role,
    context: &Context<'_>,
) -> Result<(Vec<Feed>, Vec<SocketAddr>), Error> {
    let each = addresses.iter().copied();
    match (context.values.link, role) {
        (Some(LinkKind::Shm), _) => Ok(Default::default()),
        (Some(LinkKind::Verbs), _) => Err(Error::LinkUnavailable {
            link: LinkKind::Verbs,
            reason: "a group goes by unicast only over UDP; use multicast, or another link".into(),
        }),
        (_, Role::Publisher) => each.map(|address| udp::listen(address, context)).collect(),
        (_, Role::Subscriber) => {
            let feeds = each.map(|address| udp::connect(address, context));
            Ok((feeds.collect::<Result<_, _>>()?, Vec::new()))
        }
    }
}
