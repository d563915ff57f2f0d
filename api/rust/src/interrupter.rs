//! Ending a worker's wait from a signal handler or another thread.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::alarm::Alarm;

/// Ends the waits of one [worker](crate::Worker::interrupter), which it may outlive.
///
/// No signal ends a wait by itself. The handler of one that should calls [`interrupt`](Self::interrupt).
#[derive(Clone)]
pub struct Interrupter {
    is_pending: Arc<AtomicBool>,
    alarm: Arc<Alarm>,
}

impl Interrupter {
    pub(crate) fn new(alarm: Arc<Alarm>) -> Self {
        Self { is_pending: Arc::default(), alarm }
    }

    /// Has the wait that is under way, or else the next, give [`Error::Interrupted`](crate::Error::Interrupted).
    /// Several calls before then count as one. It is async-signal-safe.
    pub fn interrupt(&self) {
        self.is_pending.store(true, Release);
        self.alarm.ring();
    }

    #[inline]
    pub(crate) fn take(&self) -> bool {
        self.is_pending.load(Relaxed) && self.is_pending.swap(false, Acquire)
    }
}

impl std::fmt::Debug for Interrupter {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Interrupter").finish_non_exhaustive()
    }
}
