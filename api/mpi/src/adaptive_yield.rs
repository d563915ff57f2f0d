//! Yields the core after empty polls, but only where other threads want it.
//!
//! After `spin_limit` empty polls the thread yields, and asks the kernel whether it was switched out.
//! If not, the limit doubles, and soon outlasts the waits of a rank that has its core to itself. If
//! so, the limit is a small share of the time lost: next to none beside ranks that hand the core
//! straight back, but enough for a reply beside a thread that uses whole time slices.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use nix::sys::resource::{UsageWho, getrusage};

const MIN_SPINS: u32 = 2;
const MAX_SPINS: u32 = 4096;
const MICROSECONDS_LOST_PER_POLL: u128 = 4;

/// Threads may race on it: a lost update only moves a yield.
#[derive(Default)]
pub struct AdaptiveYield {
    spin_limit: AtomicU32,
    polls_left: AtomicU32,
}

impl AdaptiveYield {
    pub const fn new() -> Self {
        Self { spin_limit: AtomicU32::new(0), polls_left: AtomicU32::new(0) }
    }

    #[inline(always)]
    pub fn after_work(&self) {
        self.polls_left.store(self.spin_limit.load(Relaxed), Relaxed);
    }

    #[inline(always)]
    pub fn after_empty_poll(&self) {
        match self.polls_left.load(Relaxed).checked_sub(1) {
            Some(left) => self.polls_left.store(left, Relaxed),
            None => self.yield_now(),
        }
    }

    #[cold]
    fn yield_now(&self) {
        let (before, start) = (preemptions(), Instant::now());
        std::thread::yield_now();
        let spin_limit = if preemptions() == before {
            2 * self.spin_limit.load(Relaxed)
        } else {
            (start.elapsed().as_micros() / MICROSECONDS_LOST_PER_POLL)
                .try_into()
                .unwrap_or(u32::MAX)
        };
        self.spin_limit.store(spin_limit.clamp(MIN_SPINS, MAX_SPINS), Relaxed);
        self.after_work();
    }
}

fn preemptions() -> i64 {
    getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.involuntary_context_switches())
}
