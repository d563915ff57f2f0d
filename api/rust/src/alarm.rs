//! Waking a worker's thread for what the program itself has left for it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use spinwire_dataplane::link::shm::Doorbell;

/// Rings the doorbell only for a thread that may sleep, since one that spins would lose its cache line.
pub struct Alarm {
    doorbell: Doorbell,
    may_sleep: AtomicBool,
    /// Any poll may answer the doorbell, so this tells `arm` that the program has yet to look.
    has_rung: AtomicBool,
}

impl Alarm {
    pub fn new(doorbell: Doorbell, may_sleep: bool) -> Self {
        Self { doorbell, may_sleep: may_sleep.into(), has_rung: false.into() }
    }

    /// Async-signal-safe.
    #[inline]
    pub fn ring(&self) {
        if self.may_sleep.load(Relaxed) {
            self.has_rung.store(true, Release);
            self.doorbell.wake();
        }
    }

    /// Has it ring from now on, and says whether it has since the last call. What came before the
    /// first call is found after the first sleep, which is the shortest.
    pub fn set(&self) -> bool {
        self.may_sleep.store(true, Relaxed);
        self.has_rung.swap(false, Acquire)
    }
}
