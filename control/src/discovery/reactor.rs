//! The control thread's part in groups: one epoll set, with an entry for each publisher or subscriber.

use std::collections::BTreeMap;
use std::mem::MaybeUninit;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Weak};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags};
use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};
use spinwire_dataplane::link::group::{Membership, Role};
use spinwire_dataplane::link::shm::{Doorbell, Mailbox};
use spinwire_dataplane::multicast::GroupKeys;

use super::acceptor::ShmAcceptor;
use super::connector::ShmDiscovery;
use super::socket::{FEEDS, Registration};
use crate::key::{self, Keyring};

/// How often subscribers look for new publishers on this host.
const SCAN_INTERVAL: Nanos = 20 * MILLISECOND;

pub enum Handler {
    ShmAcceptor(ShmAcceptor),
    ShmDiscovery(ShmDiscovery),
}

/// Which of the node's keys a publisher or subscriber needs, and where it hears of them.
pub struct KeyUser {
    pub groups: [SocketAddrV4; 2],
    pub role: Role,
    pub changes: Mailbox<GroupKeys>,
}

struct Entry {
    doorbell: Doorbell,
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
    epoll: Arc<OwnedFd>,
    entries: BTreeMap<u32, Entry>,
    last_entry: u32,
    next_scan: Nanos,
    keyring: Option<Keyring>,
}

impl GroupReactor {
    pub fn new() -> rustix::io::Result<Self> {
        let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
        Ok(Self { epoll, entries: BTreeMap::new(), last_entry: 0, next_scan: NEVER, keyring: None })
    }

    /// `doorbell` is the worker's.
    pub fn register(
        &mut self,
        doorbell: Doorbell,
        feeds: Vec<Weak<dyn Membership>>,
    ) -> Registration {
        self.last_entry = self.last_entry.wrapping_add(1);
        self.entries
            .insert(self.last_entry, Entry { doorbell, feeds, handler: None, key_user: None });
        Registration { epoll: self.epoll.clone(), entry: self.last_entry }
    }

    pub fn set_handler(&mut self, entry: u32, handler: Handler) {
        if let Some(entry) = self.entries.get_mut(&entry) {
            (entry.handler, self.next_scan) = (Some(handler), 0);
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
    }

    pub fn deregister(&mut self, entry: u32) {
        self.entries.remove(&entry);
    }

    /// Its descriptor is readable.
    pub fn serve(&mut self, now: Nanos) {
        let mut space = [MaybeUninit::uninit(); 32];
        let Ok((events, _)) = epoll::wait(&self.epoll, &mut space, Some(&Timespec::default()))
        else {
            return;
        };
        for token in events.iter().map(|event| event.data.u64()) {
            let Some(entry) = self.entries.get_mut(&((token >> 32) as u32)) else { continue };
            match (token as u32, &mut entry.handler) {
                (FEEDS, _) | (_, None) => entry.doorbell.ring_for_mail(),
                (id, Some(Handler::ShmAcceptor(acceptor))) => acceptor.serve(id, now),
                (id, Some(Handler::ShmDiscovery(discovery))) => discovery.serve(id),
            }
        }
    }

    pub fn tidy(&self) {
        let feeds = self.entries.values().flat_map(|entry| &entry.feeds);
        feeds.filter_map(Weak::upgrade).for_each(|feed| feed.tidy());
    }

    pub fn next_scan(&self) -> Nanos {
        self.next_scan
    }

    pub fn scan(&mut self, now: Nanos) {
        if now < self.next_scan {
            return;
        }
        self.next_scan = NEVER;
        for handler in self.entries.values_mut().filter_map(|entry| entry.handler.as_mut()) {
            match handler {
                Handler::ShmAcceptor(acceptor) => acceptor.accept(now),
                Handler::ShmDiscovery(discovery) => _ = discovery.scan(),
            }
            self.next_scan = (now + 1).next_multiple_of(SCAN_INTERVAL);
        }
    }
}

impl AsFd for GroupReactor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.epoll.as_fd()
    }
}
