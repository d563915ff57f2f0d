//! All of a worker's publishers and subscribers, and their place in its poll loop.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::liveness::TICK;
use super::{Publication, Subscriber, SubscriberEvent, SubscriberInfo, Subscription, Taken};
use crate::base::{Control, MILLISECOND, NEVER, Nanos, Request};
use crate::link::group::Role;

/// For this long after traffic, a rescue comes back at every tick.
const LIVELY: Nanos = 100 * MILLISECOND;
/// The low bits of a handle are its slot.
const SLOT_BITS: u32 = 20;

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
}

/// Values under handles that no other in the process has had.
struct Slots<T>(Vec<Option<(u64, Box<T>)>>);

impl<T> Default for Slots<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> Slots<T> {
    fn add(&mut self, value: T) -> u64 {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let slot = self.0.iter().position(Option::is_none).unwrap_or_else(|| {
            self.0.push(None);
            self.0.len() - 1
        });
        let handle = SERIAL.fetch_add(1, Relaxed) << SLOT_BITS | slot as u64;
        self.0[slot] = Some((handle, Box::new(value)));
        handle
    }

    #[inline(always)]
    fn slot(&mut self, handle: u64) -> Option<&mut Option<(u64, Box<T>)>> {
        self.0.get_mut(handle as usize % (1 << SLOT_BITS))
    }

    #[inline(always)]
    fn get(&mut self, handle: u64) -> Option<&mut T> {
        match self.slot(handle)? {
            Some((known, value)) if *known == handle => Some(value),
            _ => None,
        }
    }

    fn iter(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.0.iter_mut().flatten().map(|(handle, value)| (*handle, &mut **value))
    }
}

#[derive(Default)]
pub struct Groups {
    publications: Slots<Publication>,
    subscriptions: Slots<Subscription>,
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
        Publisher(self.publications.add(publication))
    }

    pub fn add_subscription(&mut self, mut subscription: Subscription) -> Subscriber {
        (self.is_hot, self.is_used) = (true, true);
        let mut subscriber = subscription.subscriber();
        subscriber.handle = self.subscriptions.add(subscription);
        subscriber
    }

    #[inline(always)]
    pub fn publication(&mut self, publisher: Publisher) -> Option<&mut Publication> {
        self.publications.get(publisher.0)
    }

    /// Sends what a batch has left in packets that are not full.
    pub fn uncork(&mut self) {
        self.publications.iter().for_each(|(_, publication)| publication.uncork());
    }

    /// Tells the subscribers, and gives the publisher to be dropped where that may block.
    pub fn close(&mut self, publisher: Publisher) -> Option<Box<Publication>> {
        let slot = self.publications.slot(publisher.0)?;
        let (_, mut publication) = slot.take_if(|(known, _)| *known == publisher.0)?;
        publication.close();
        Some(publication)
    }

    #[inline(always)]
    pub fn take(&mut self, subscriber: &mut Subscriber) -> Taken {
        match self.subscriptions.get(subscriber.handle) {
            Some(subscription) => subscription.take(subscriber),
            None => Taken::disowning(subscriber),
        }
    }

    pub fn acknowledge(&mut self, subscriber: &Subscriber) {
        self.subscriptions.get(subscriber.handle).into_iter().for_each(Subscription::acknowledge);
    }

    /// Does a bounded amount of work and returns how much. `is_rung` says that the doorbell rang.
    pub fn serve(
        &mut self,
        now: Nanos,
        is_rung: bool,
        control: &dyn Control,
        mut tell: impl FnMut(Publisher, SubscriberEvent),
    ) -> usize {
        let (mut work, mut is_hot, mut is_used) = (0, false, false);
        for (handle, publication) in self.publications.iter() {
            work += publication.serve(now, is_rung);
            while let Some(event) = publication.next_event() {
                tell(Publisher(handle), event);
                work += 1;
            }
            (is_hot, is_used) = (is_hot | publication.wants_polls(), true);
        }
        for slot in &mut self.subscriptions.0 {
            if let Some((_, mut abandoned)) = slot.take_if(|(_, it)| is_rung && it.is_abandoned()) {
                abandoned.leave();
                control.request(Request::Discard(abandoned));
            } else if let Some((_, subscription)) = slot {
                work += subscription.serve(now, is_rung);
                (is_hot, is_used) = (is_hot | subscription.wants_polls(), true);
            }
        }
        (self.is_hot, self.is_used) = (is_hot, is_used);
        work
    }

    /// The [`Publication::laggard`] that is furthest behind.
    pub fn laggard(&mut self) -> Option<(SubscriberInfo, u64)> {
        self.publications.iter().filter_map(|(_, it)| it.laggard()).max_by_key(|(it, _)| it.lag)
    }

    pub fn feeds(&mut self) -> impl Iterator<Item = FeedState> {
        let publications = self.publications.iter().map(|(_, it)| it.state());
        publications.chain(self.subscriptions.iter().map(|(_, it)| it.state()))
    }

    /// When a timer is next due.
    pub fn deadline(&mut self) -> Nanos {
        let publications = self.publications.iter().map(|(_, it)| it.deadline());
        let subscriptions = self.subscriptions.iter().map(|(_, it)| it.deadline());
        publications.chain(subscriptions).fold(NEVER, Nanos::min)
    }

    /// When a rescue should come back. Nobody watches the ports for it, so soon after traffic.
    pub fn next_rescue(&mut self, now: Nanos) -> Nanos {
        let is_lively = |traffic_at: Nanos| now < traffic_at + LIVELY;
        let is_lively = self.publications.iter().any(|(_, it)| is_lively(it.traffic_at()))
            || self.subscriptions.iter().any(|(_, it)| is_lively(it.traffic_at()));
        self.deadline().min(if is_lively && self.is_hot { now + TICK } else { NEVER })
    }

    /// Has all that brings work ring the doorbell. Says whether that holds from now on.
    pub fn prepare_to_sleep(&mut self, now: Nanos) -> bool {
        let mut is_ready = true;
        self.subscriptions.iter().for_each(|(_, it)| is_ready &= it.request_wakeup(now));
        if is_ready {
            self.publications.iter().for_each(|(_, it)| it.watch());
            self.subscriptions.iter().for_each(|(_, it)| it.watch());
            // The poll that follows must look for what came just before.
            self.is_hot = self.is_used;
        }
        is_ready
    }

    /// For a worker that is dropped, which polls until this says true. It leaves the groups that it
    /// subscribes to, so that nobody waits for it, and [winds up](Publication::wind_up) its publishers.
    pub fn wind_up(&mut self) -> bool {
        self.subscriptions.0.drain(..).flatten().for_each(|(_, mut it)| it.leave());
        self.publications.iter().fold(true, |is_done, (_, it)| it.wind_up() && is_done)
    }

    /// Closes every publisher and leaves every group, for a worker that is dropped.
    pub fn close_all(&mut self) {
        self.publications.iter().for_each(|(_, it)| it.close());
        self.subscriptions.iter().for_each(|(_, it)| it.leave());
    }
}
