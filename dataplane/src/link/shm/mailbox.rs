//! From the control and helper threads to a worker, or to one of its publishers or subscribers.

use std::sync::Arc;

use crossbeam_queue::SegQueue;

use super::Doorbell;

pub struct Mailbox<T> {
    queue: Arc<SegQueue<T>>,
    doorbell: Doorbell,
}

impl<T> Mailbox<T> {
    /// `doorbell` is the worker's.
    pub fn new(doorbell: Doorbell) -> Self {
        Self { queue: Arc::default(), doorbell }
    }

    pub fn post(&self, item: T) {
        self.queue.push(item);
        self.doorbell.ring_for_mail();
    }

    pub fn take(&self) -> Option<T> {
        self.queue.pop()
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), doorbell: self.doorbell.clone() }
    }
}
