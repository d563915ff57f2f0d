//! What the control side hands to a new publisher or subscriber, and how the two stay in touch.

use std::net::SocketAddrV4;
use std::sync::Arc;

use crossbeam_queue::SegQueue;

use crate::base::{Clock, Control, Counters, Nanos, Pool};
use crate::link::group::Feed;
use crate::link::shm::Doorbell;
use crate::wire::group::Key;

pub struct Resources<T> {
    /// A publisher's epoch, of 48 bits, or a subscriber's identity. Random, and never zero.
    pub id: u64,
    /// At most [`LONGEST_NAME`](crate::wire::group::LONGEST_NAME) bytes.
    pub name: Arc<str>,
    /// Of feeds A and B, which may be the same.
    pub groups: [SocketAddrV4; 2],
    pub key: Key,
    pub timeout: Nanos,
    /// The same for all who can share memory, or zero if this end does not.
    pub place: u64,
    pub feeds: Vec<Feed>,
    /// The buffers that the feeds send from.
    pub pool: Pool,
    pub inbox: Inbox<T>,
    pub control: Box<dyn GroupControl>,
    pub clock: Clock,
    pub counters: Counters,
}

/// The control thread, as one publisher or subscriber sees it. Dropping it ends its services.
pub trait GroupControl: Control {
    /// Has the worker's doorbell rung, once, when one of the feeds is readable.
    fn watch(&self);
}

/// From the control and helper threads to a publisher or subscriber.
pub struct Inbox<T> {
    queue: Arc<SegQueue<T>>,
    doorbell: Doorbell,
}

impl<T> Inbox<T> {
    /// `doorbell` is the worker's.
    pub fn new(doorbell: Doorbell) -> Self {
        Self { queue: Arc::default(), doorbell }
    }

    pub fn post(&self, item: T) {
        self.queue.push(item);
        self.doorbell.ring_for_mail();
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    pub(super) fn take(&self) -> Option<T> {
        self.queue.pop()
    }
}

impl<T> Clone for Inbox<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), doorbell: self.doorbell.clone() }
    }
}
