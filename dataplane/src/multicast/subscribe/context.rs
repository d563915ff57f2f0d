//! What a subscriber's dealings with all of its publishers have in common.

use std::net::SocketAddr;
use std::sync::Arc;

use zerocopy::FromZeros;

use super::Prepared;
use crate::base::{Clock, Nanos, Request};
use crate::link::shm::Mailbox;
use crate::multicast::feeds::{FeedReceiver, FeedSender, charge, split};
use crate::multicast::keys::SealingKey;
use crate::multicast::liveness::Liveness;
use crate::multicast::{GroupControl, GroupKey, GroupKeys, Resources};
use crate::wire::group::{Beacon, CALL_LEN, Header, Kind, OVERHEAD, Report, write_key_list};

pub struct Context {
    pub feeds: FeedSender,
    pub id: u64,
    pub name: Arc<str>,
    pub group: SocketAddr,
    pub keys: GroupKeys,
    pub key_changes: Mailbox<GroupKeys>,
    /// The body of a call.
    call: Vec<u8>,
    pub wants_encryption: bool,
    pub is_observer: bool,
    pub place: u64,
    pub inbox: Mailbox<Prepared>,
    pub control: Box<dyn GroupControl>,
    pub clock: Clock,
    pub liveness: Liveness,
    pub now: Nanos,
    pub born_at: Nanos,
    /// What is added to the wait for an answer to a join.
    pub join_slack: Nanos,
    /// When the ports were last found empty.
    pub drained_at: Nanos,
    /// Of the last report.
    pub count: u64,
    /// Reports that have asked for repair.
    pub requests: u64,
    /// The publishers that share the ports' queues.
    pub remotes: u32,
    pub rng: fastrand::Rng,
}

impl Context {
    pub fn new(with: Resources<Prepared>, is_observer: bool) -> (Self, FeedReceiver) {
        let Resources {
            id,
            name,
            group,
            key_changes,
            wants_encryption,
            place,
            inbox,
            control,
            clock,
            ..
        } = with;
        let (receiver, feeds) = split(with.feeds, with.pool, &with.seed, with.counters);
        let now = clock.now();
        let mut context = Self {
            feeds,
            id,
            name,
            group,
            keys: Vec::new(),
            key_changes,
            call: Vec::new(),
            is_observer,
            wants_encryption,
            place,
            inbox,
            control,
            clock,
            liveness: Liveness::new(with.timeout, now),
            now,
            born_at: now,
            count: 0,
            requests: 0,
            drained_at: now,
            join_slack: 0,
            remotes: 0,
            rng: fastrand::Rng::with_seed(id),
        };
        context.set_keys(with.keys);
        (context, receiver)
    }

    pub fn key(&self, id: u32) -> Option<&dyn GroupKey> {
        self.keys.iter().map(|key| &**key).find(|key| key.id() == id)
    }

    /// Says whether some key has been dropped.
    pub fn set_keys(&mut self, keys: GroupKeys) -> bool {
        if self.feeds.ports.iter().any(|port| port.to.is_some()) {
            self.call = write_key_list(keys.iter().map(|key| key.id()));
            self.call.resize(CALL_LEN - OVERHEAD, 0);
        }
        let earlier = std::mem::replace(&mut self.keys, keys);
        earlier.iter().any(|key| self.key(key.id()).is_none())
    }

    /// Asks whoever listens at the address of `feed` for a beacon.
    pub fn call(&mut self, feed: usize) {
        for key in self.keys.iter().map(|key| SealingKey::of_epoch(&**key, 0)) {
            let header = Header::new(Kind::CALL | Kind::CLEAR, 0, 0);
            self.feeds.send_on([feed], &key, header, &[&self.call], |_| None);
        }
    }

    /// Each publisher's share of what the ports can queue.
    pub fn room(&self) -> u64 {
        (self.feeds.room / self.remotes.max(1)).into()
    }

    /// What a full datagram of the publisher of `beacon` takes of that.
    pub fn unit(&self, beacon: &Beacon) -> u64 {
        charge(self.feeds.is_socket, self.feeds.mtu.min(beacon.mtu.into())).into()
    }

    /// The fields that are the same for every publisher.
    pub fn next_report(&mut self) -> Report {
        self.count += 1;
        Report {
            subscriber: self.id.into(),
            count: self.count.into(),
            timeout: self.liveness.timeout.into(),
            name_len: self.name.len() as u8,
            ..Report::new_zeroed()
        }
    }

    /// Has a helper thread make something.
    pub fn prepare(&self, make: impl FnOnce() -> Prepared + Send + 'static) {
        let inbox = self.inbox.clone();
        self.control.request(Request::Run(Box::new(move || inbox.post(make()))));
    }

    pub fn discard(&self, value: impl Send + 'static) {
        self.control.request(Request::Discard(Box::new(value)));
    }

    pub fn notice(&self, text: impl std::fmt::Display) {
        self.control.request(Request::Notice(format!("in group {}, {text}", self.group)));
    }
}
