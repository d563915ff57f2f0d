//! All of a worker's publishers and subscribers, and their place in its poll loop.

use std::net::SocketAddr;
use std::sync::Arc;

use super::liveness::{LIVELY, TICK};
use super::slots::Slots;
use super::{
    Keepalives, Publication, Subscriber, SubscriberEvent, SubscriberInfo, Subscription, Taken,
};
use crate::base::{Control, NEVER, Nanos, Request};
use crate::link::group::Role;
use crate::link::group::SharedPorts;

/// A worker's handle for one of its publishers. Once that is closed the handle only gives errors.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Publisher(u64);

impl Publisher {
    /// The handle as a number, which is never zero, for foreign interfaces.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`]. A number that is no handle gives one that is closed.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// A publisher or a subscriber, for operators.
pub struct FeedState {
    pub group: SocketAddr,
    pub role: Role,
    /// Of its data on the network. Nothing if it has none there.
    pub is_encrypted: Option<bool>,
    /// A publisher's own, or that of a subscriber's first publisher. The next two are that one's too.
    pub name: Option<Arc<str>>,
    pub term: u32,
    /// The next message to publish or to take.
    pub next: u64,
    /// The most messages that a subscriber is known to be behind.
    pub lag: u64,
    /// Datagrams of repair that it has sent, or requests for repair that it has made.
    pub repairs: u64,
    /// Messages that it, or its present subscribers, have had from a journal.
    pub replayed: u64,
    /// For how long a publisher has had no room.
    pub blocked: Nanos,
    /// The last message that its journal has on disk.
    pub synced: Option<u64>,
}

#[derive(Default)]
pub struct Groups {
    pub keepalives: Keepalives,
    publications: Slots<Publication>,
    subscriptions: Slots<Subscription>,
    shared: Option<Arc<dyn SharedPorts>>,
    /// The subscribers that are joining a publisher.
    joining: u64,
    /// When the shared ports last brought work.
    traffic_at: Nanos,
    /// Whether some port is worth reading on every poll. The others are read when the doorbell rings.
    is_hot: bool,
    is_used: bool,
}

impl Groups {
    #[inline(always)]
    pub fn is_hot(&self) -> bool {
        self.is_hot
    }

    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    pub fn add_publication(&mut self, publication: Publication) -> Publisher {
        (self.is_hot, self.is_used) = (true, true);
        self.keepalives.add(&publication.targets);
        self.shared = self.shared.take().or(publication.shared.clone());
        Publisher(self.publications.add(publication.id(), publication))
    }

    pub fn add_subscription(&mut self, mut subscription: Subscription) -> Subscriber {
        (self.is_hot, self.is_used) = (true, true);
        self.keepalives.add(&subscription.targets);
        let mut subscriber = subscription.subscriber();
        self.shared = self.shared.take().or(subscription.shared.clone());
        subscriber.handle = self.subscriptions.add(subscription.id(), subscription);
        subscriber
    }

    #[inline(always)]
    pub fn publication(&mut self, publisher: Publisher) -> Option<&mut Publication> {
        self.publications.wake(publisher.0)
    }

    pub fn subscription(&mut self, subscriber: &Subscriber) -> Option<&mut Subscription> {
        self.subscriptions.wake(subscriber.handle)
    }

    /// Sends what a batch has left in packets that are not full.
    pub fn uncork(&mut self) {
        self.publications.each_awake(Publication::uncork);
    }

    /// Tells the subscribers, and gives the publisher to be dropped where that may block.
    pub fn close(&mut self, publisher: Publisher) -> Option<Box<Publication>> {
        let mut publication = self.publications.remove(publisher.0)?;
        publication.close();
        Some(publication)
    }

    #[inline(always)]
    pub fn take(&mut self, subscriber: &mut Subscriber) -> Taken {
        let taken = self.subscriptions.with(
            subscriber.handle,
            #[inline(always)]
            |subscription| {
                let taken = subscription.take(subscriber);
                (taken, taken != Taken::Nothing)
            },
        );
        taken.unwrap_or_else(|| Taken::disowning(subscriber))
    }

    pub fn acknowledge(&mut self, subscriber: &Subscriber) {
        self.subscription(subscriber).into_iter().for_each(Subscription::acknowledge);
    }

    /// Does a bounded amount of work and returns how much. `is_rung` says that the doorbell rang.
    pub fn serve(
        &mut self,
        now: Nanos,
        is_rung: bool,
        control: &dyn Control,
        mut tell: impl FnMut(Publisher, SubscriberEvent),
    ) -> usize {
        let Self { publications, subscriptions, shared, .. } = self;
        while let Some(id) = shared.as_ref().filter(|_| is_rung).and_then(|it| it.next_woken()) {
            publications.wake_by_id(id);
            subscriptions.wake_by_id(id);
        }
        let (mut work, crowd, mut abandoned) = (0, publications.count(), Vec::new());
        publications.serve(now, |handle, publication| {
            if shared.is_some() {
                publication.rest_if_idle(now, crowd);
            }
            work += publication.serve(now, is_rung);
            while let Some(event) = publication.next_event() {
                tell(Publisher(handle), event);
                work += 1;
            }
            (publication.wants_polls(), publication.shared.as_ref().map(|_| publication.deadline()))
        });
        let others = std::mem::take(&mut self.joining).saturating_sub(1);
        subscriptions.serve(now, |handle, subscription| {
            subscription.set_others_joining(others);
            abandoned.extend((is_rung && subscription.is_abandoned()).then_some(handle));
            work += subscription.serve(now, is_rung);
            self.joining += u64::from(subscription.is_joining());
            let sleeps = subscription.shared.is_some() && !subscription.is_joining();
            (subscription.wants_polls(), sleeps.then(|| subscription.deadline()))
        });
        for mut subscription in abandoned.into_iter().filter_map(|it| subscriptions.remove(it)) {
            subscription.leave();
            control.request(Request::Discard(subscription));
        }
        // Last, so that no message waits for the report that it brings on.
        let arrived = shared.as_ref().map_or(0, |shared| {
            shared.receive(&mut |id, received| {
                let is_work = match subscriptions.wake_by_id(id) {
                    Some(subscription) => subscription.on_datagram(now, received),
                    None => publications
                        .wake_by_id(id)
                        .is_some_and(|it| it.on_datagram(now, received.datagram)),
                };
                if is_work {
                    (work, self.traffic_at) = (work + 1, now);
                }
            })
        });
        self.is_hot = publications.hot + subscriptions.hot + arrived != 0
            || now >= publications.next_due.min(subscriptions.next_due);
        self.is_used = publications.count() + subscriptions.count() != 0;
        work
    }

    /// The [`Publication::laggard`] that is furthest behind.
    pub fn laggard(&mut self) -> Option<(SubscriberInfo, u64)> {
        self.publications.iter().filter_map(|it| it.laggard()).max_by_key(|(it, _)| it.lag)
    }

    pub fn feeds(&mut self) -> impl Iterator<Item = FeedState> {
        let publications = self.publications.iter().map(|it| it.state());
        publications.chain(self.subscriptions.iter().map(|it| it.state()))
    }

    /// Lists the subscribers of the first `rows` publishers, or the `rows` that lag most.
    pub fn list_subscribers(&mut self, rows: usize, list: &mut Vec<(usize, SubscriberInfo)>) {
        for (place, publication) in self.publications.iter().take(rows).enumerate() {
            for info in publication.each_subscriber() {
                if list.len() < rows {
                    list.push((place, info));
                } else if let Some(least) = list.iter_mut().min_by_key(|it| it.1.lag)
                    && least.1.lag < info.lag
                {
                    *least = (place, info);
                }
            }
        }
    }

    /// When a timer is next due.
    pub fn deadline(&mut self) -> Nanos {
        let mut earliest = self.publications.next_due.min(self.subscriptions.next_due);
        self.publications.each_awake(|it| earliest = earliest.min(it.deadline()));
        self.subscriptions.each_awake(|it| earliest = earliest.min(it.deadline()));
        earliest
    }

    /// When a rescue should come back. Nobody watches the ports for it, so soon after traffic.
    pub fn next_rescue(&mut self, now: Nanos) -> Nanos {
        let mut latest = self.traffic_at;
        self.publications.each_awake(|it| latest = latest.max(it.traffic_at()));
        self.subscriptions.each_awake(|it| latest = latest.max(it.traffic_at()));
        let is_lively = now < latest + LIVELY;
        self.deadline().min(if is_lively && self.is_hot { now + TICK } else { NEVER })
    }

    /// Has all that brings work ring the doorbell. Says whether that holds from now on.
    pub fn prepare_to_sleep(&mut self, now: Nanos) -> bool {
        let mut is_ready = true;
        self.subscriptions.iter().for_each(|it| is_ready &= it.request_wakeup(now));
        if is_ready {
            self.shared.iter().for_each(|shared| shared.watch());
            self.publications.each_awake(Publication::watch);
            self.subscriptions.each_awake(Subscription::watch);
            // The poll that follows must look for what came just before.
            self.is_hot = self.is_used;
        }
        is_ready
    }

    /// For a worker that is dropped, which polls until this says true. It leaves the groups that it
    /// subscribes to, so that nobody waits for it, and [winds up](Publication::wind_up) its publishers.
    pub fn wind_up(&mut self) -> bool {
        // At an exit nobody drops the subscriber, which would sync its journal.
        if !self
            .subscriptions
            .iter()
            .filter_map(|it| it.recorder.as_ref())
            .all(|it| it.is_settled())
        {
            return false;
        }
        std::mem::take(&mut self.subscriptions).iter().for_each(Subscription::leave);
        self.publications.wake_all();
        self.publications.iter().map(Publication::wind_up).filter(|is_done| !is_done).count() == 0
    }

    /// Closes every publisher and leaves every group, for a worker that is dropped.
    pub fn close_all(&mut self) {
        self.publications.iter().for_each(Publication::close);
        self.subscriptions.iter().for_each(Subscription::leave);
    }
}
