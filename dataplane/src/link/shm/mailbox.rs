//! From the control and helper threads to a worker, or to one of its publishers or subscribers.

use std::sync::Arc;

use crossbeam_queue::SegQueue;

use super::Doorbell;

/// Rings a worker's doorbell, and may leave word for whom.
#[derive(Clone)]
pub struct Waker {
    pub doorbell: Doorbell,
    /// A queue that the worker reads, and the id to put there.
    pub addressee: Option<(Arc<SegQueue<u64>>, u64)>,
}

impl Waker {
    pub fn wake(&self) {
        self.addressee.iter().for_each(|(woken, id)| woken.push(*id));
        self.doorbell.ring_for_mail();
    }
}

pub struct Mailbox<T> {
    queue: Arc<SegQueue<T>>,
    pub waker: Waker,
}

impl<T> Mailbox<T> {
    /// `doorbell` is the worker's.
    pub fn new(doorbell: Doorbell) -> Self {
        Self::waking(Waker { doorbell, addressee: None })
    }

    pub fn waking(waker: Waker) -> Self {
        Self { queue: Arc::default(), waker }
    }

    pub fn post(&self, item: T) {
        self.queue.push(item);
        self.waker.wake();
    }

    pub fn take(&self) -> Option<T> {
        self.queue.pop()
    }

    #[inline]
    pub fn doorbell(&self) -> &Doorbell {
        &self.waker.doorbell
    }
}

impl<T> Clone for Mailbox<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), waker: self.waker.clone() }
    }
}
