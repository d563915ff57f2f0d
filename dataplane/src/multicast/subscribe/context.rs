//! What a subscriber's dealings with all of its publishers have in common.

use std::net::SocketAddrV4;
use std::sync::Arc;

use zerocopy::FromZeros;

use super::Prepared;
use crate::base::{Clock, Nanos, Request};
use crate::link::shm::Mailbox;
use crate::multicast::feeds::{FeedReceiver, FeedSender, split};
use crate::multicast::liveness::Liveness;
use crate::multicast::{GroupControl, Resources};
use crate::wire::group::Report;

pub struct Context {
    pub feeds: FeedSender,
    pub id: u64,
    pub name: Arc<str>,
    pub groups: [SocketAddrV4; 2],
    pub place: u64,
    pub inbox: Mailbox<Prepared>,
    pub control: Box<dyn GroupControl>,
    pub clock: Clock,
    pub liveness: Liveness,
    pub now: Nanos,
    pub born_at: Nanos,
    /// Of the last report.
    pub count: u64,
    /// The publishers that share the ports' queues.
    pub remotes: u32,
    pub rng: fastrand::Rng,
}

impl Context {
    pub fn new(with: Resources<Prepared>) -> (Self, FeedReceiver) {
        let Resources { id, name, groups, place, inbox, control, clock, .. } = with;
        let (receiver, feeds) = split(with.feeds, with.pool, with.key, with.counters);
        let now = clock.now();
        let context = Self {
            feeds,
            id,
            name,
            groups,
            place,
            inbox,
            control,
            clock,
            liveness: Liveness::new(with.timeout, now),
            now,
            born_at: now,
            count: 0,
            remotes: 0,
            rng: fastrand::Rng::with_seed(id),
        };
        (context, receiver)
    }

    /// Each publisher's share of what the ports can queue.
    pub fn room(&self) -> u32 {
        self.feeds.room / self.remotes.max(1)
    }

    /// The fields that are the same for every publisher.
    pub fn next_report(&mut self) -> Report {
        self.count += 1;
        Report {
            subscriber: self.id.into(),
            count: self.count.into(),
            timeout: self.liveness.timeout.into(),
            room: self.room().into(),
            mtu: (self.feeds.mtu as u16).into(),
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
        self.control.request(Request::Notice(format!("in group {}, {text}", self.groups[0])));
    }
}
