//! The control thread's part in groups: one epoll set, with an entry for each publisher or subscriber.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags};
use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};
use spinwire_dataplane::link::group::{Membership, Role};
use spinwire_dataplane::link::shm::{Mailbox, Waker};
use spinwire_dataplane::multicast::GroupKeys;

use super::acceptor::ShmAcceptor;
use super::connector::ShmDiscovery;
use super::neighbours::{Call, Neighbours};
use super::socket::{Advert, FEEDS, Registration};
use crate::key::{self, Keyring};

/// How often rings get a heartbeat, and what has failed is tried again.
const TEND_EVERY: Nanos = 20 * MILLISECOND;
/// Adverts that come closer together than this share a connection.
const ADVERTISE_EVERY: Nanos = 2 * MILLISECOND;
/// The entry of the node's own socket.
const NODE: u32 = 0;

pub enum Handler {
    ShmAcceptor(ShmAcceptor),
    ShmDiscovery(ShmDiscovery),
}

impl Handler {
    fn advert(&self, entry: u32) -> Advert {
        let (group, is_publisher) = match self {
            Self::ShmAcceptor(acceptor) => (acceptor.publisher.group, true),
            Self::ShmDiscovery(discovery) => (discovery.subscriber.group, false),
        };
        Advert { group: group.to_string(), entry, is_publisher }
    }
}

/// Which of the node's keys a publisher or subscriber needs, and where it hears of them.
pub struct KeyUser {
    pub groups: [SocketAddr; 2],
    pub role: Role,
    pub changes: Mailbox<GroupKeys>,
}

struct Entry {
    waker: Waker,
    feeds: Vec<Weak<dyn Membership>>,
    /// None where shared memory is not used.
    handler: Option<Handler>,
    key_user: Option<KeyUser>,
}

impl Entry {
    fn set_keys(&mut self, keyring: &Keyring) {
        let Some(user) = &self.key_user else { return };
        let keys = keyring.group_secrets(&user.groups, user.role);
        let for_worker = key::for_worker(&keys);
        match &mut self.handler {
            Some(Handler::ShmAcceptor(acceptor)) => acceptor.set_keys(keys),
            Some(Handler::ShmDiscovery(discovery)) => discovery.set_keys(keys),
            None => {}
        }
        // This also rings for those that the handler has refused.
        user.changes.post(for_worker);
    }
}

pub struct GroupReactor {
    pub epoll: Arc<OwnedFd>,
    entries: BTreeMap<u32, Entry>,
    /// From the first entry that shares memory on.
    neighbours: Option<Neighbours>,
    /// The entries that have a handler, by group and by whether they publish.
    by_group: BTreeSet<(String, bool, u32)>,
    /// Those that need tending.
    busy: BTreeSet<u32>,
    tend_at: Nanos,
    /// When adverts are next sent, and the earliest that they may be.
    advertise_at: Nanos,
    advertise_from: Nanos,
    keyring: Option<Keyring>,
}

impl GroupReactor {
    pub fn new() -> rustix::io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self {
            epoll,
            entries: BTreeMap::new(),
            neighbours: None,
            by_group: BTreeSet::new(),
            busy: BTreeSet::new(),
            tend_at: NEVER,
            advertise_at: NEVER,
            advertise_from: 0,
            keyring: None,
        })
    }

    /// Opens the node's Unix socket, unless that is open.
    pub fn listen(&mut self) -> rustix::io::Result<()> {
        if self.neighbours.is_none() {
            let registration = Registration { epoll: self.epoll.clone(), entry: NODE };
            self.neighbours = Some(Neighbours::listen(registration)?);
        }
        Ok(())
    }

    pub fn register(&mut self, entry: u32, waker: Waker, feeds: Vec<Weak<dyn Membership>>) {
        self.entries.insert(entry, Entry { waker, feeds, handler: None, key_user: None });
    }

    pub fn set_handler(&mut self, id: u32, handler: Handler) {
        if let Some((entry, neighbours)) = self.entries.get_mut(&id).zip(self.neighbours.as_mut()) {
            let Advert { group, is_publisher, .. } = handler.advert(id);
            self.by_group.insert((group, is_publisher, id));
            neighbours.tell_all(id);
            (entry.handler, self.advertise_at) = (Some(handler), self.advertise_from);
        }
    }

    /// The node's keys may have changed since the entry was opened with `used`.
    pub fn follow_keys(&mut self, entry: u32, user: KeyUser, used: &Keyring) {
        let Some(entry) = self.entries.get_mut(&entry) else { return };
        entry.key_user = Some(user);
        self.keyring.iter().filter(|&keyring| keyring != used).for_each(|it| entry.set_keys(it));
    }

    pub fn set_keys(&mut self, keyring: Keyring) {
        self.entries.values_mut().for_each(|entry| entry.set_keys(&keyring));
        self.keyring = Some(keyring);
        self.busy.extend(self.entries.keys());
        self.tend_at = 0;
    }

    pub fn deregister(&mut self, entry: u32) {
        if let Some(handler) = self.entries.remove(&entry).and_then(|it| it.handler) {
            let Advert { group, is_publisher, .. } = handler.advert(entry);
            self.by_group.remove(&(group, is_publisher, entry));
            self.neighbours.iter_mut().for_each(|neighbours| neighbours.forget(entry));
        }
    }

    /// Its descriptor is readable.
    pub fn serve(&mut self, now: Nanos) {
        let mut space = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return;
        };
        for token in events.iter().map(|event| event.data.u64()) {
            let (entry, id) = ((token >> 32) as u32, token as u32);
            match self.entries.get_mut(&entry).map(|it| (&it.waker, &mut it.handler)) {
                Some((waker, _)) if id == FEEDS => {
                    waker.wake();
                    continue;
                }
                Some((_, Some(Handler::ShmAcceptor(acceptor)))) => acceptor.serve(id),
                Some((_, Some(Handler::ShmDiscovery(discovery)))) => discovery.serve(id),
                _ if entry == NODE => self.serve_caller(id, now),
                _ => {}
            }
            self.busy.insert(entry);
            self.tend_at = self.tend_at.min(next_tending(now));
        }
    }

    fn serve_caller(&mut self, id: u32, now: Nanos) {
        let Some(neighbours) = &mut self.neighbours else { return };
        match neighbours.serve(id, now) {
            Some(Call::Open(group, entry, socket)) => {
                if let Some(Entry { handler: Some(Handler::ShmAcceptor(acceptor)), .. }) =
                    self.entries.get_mut(&entry)
                    && self.by_group.contains(&(group, true, entry))
                {
                    acceptor.adopt(socket, neighbours.index, now);
                    self.busy.insert(entry);
                }
            }
            Some(Call::Adverts(node, adverts)) => {
                for Advert { group, entry, is_publisher } in adverts {
                    let ours = (group.clone(), !is_publisher, 0)..=(group, !is_publisher, u32::MAX);
                    for &(_, _, ours) in self.by_group.range(ours) {
                        match self.entries.get_mut(&ours).and_then(|it| it.handler.as_mut()) {
                            Some(Handler::ShmDiscovery(discovery)) => {
                                discovery.connect(node, entry);
                                self.busy.insert(ours);
                            }
                            _ => {
                                neighbours.tell(node, ours);
                                self.advertise_at = self.advertise_from;
                            }
                        }
                    }
                }
            }
            None => {}
        }
    }

    pub fn tidy(&self) {
        let feeds = self.entries.values().flat_map(|entry| &entry.feeds);
        feeds.filter_map(Weak::upgrade).for_each(|feed| feed.tidy());
    }

    pub fn next_scan(&self) -> Nanos {
        self.tend_at.min(self.advertise_at)
    }

    pub fn scan(&mut self, now: Nanos) {
        let Some(neighbours) = &mut self.neighbours else { return self.tend_at = NEVER };
        if now >= self.tend_at {
            self.busy.retain(|&id| {
                match self.entries.get_mut(&id).and_then(|it| it.handler.as_mut()) {
                    Some(Handler::ShmAcceptor(acceptor)) => acceptor.tend(now),
                    Some(Handler::ShmDiscovery(discovery)) => discovery.tend(|node| {
                        neighbours.tell(node, id);
                        self.advertise_at = now;
                    }),
                    None => id == NODE && neighbours.accept(now),
                }
            });
            self.tend_at = if self.busy.is_empty() { NEVER } else { next_tending(now) };
        }
        if now >= self.advertise_at {
            let advert = |id| Some(self.entries.get(&id)?.handler.as_ref()?.advert(id));
            self.advertise_at = if neighbours.send(advert) { next_tending(now) } else { NEVER };
            self.advertise_from = now + ADVERTISE_EVERY;
        }
    }
}

fn next_tending(now: Nanos) -> Nanos {
    (now + 1).next_multiple_of(TEND_EVERY)
}

impl AsFd for GroupReactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
