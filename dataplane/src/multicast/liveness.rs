//! The times that both ends go by.

use crate::base::{MICROSECOND, MILLISECOND, Nanos};

/// How often a port without traffic is read, at most.
pub const TICK: Nanos = MILLISECOND;
/// For this long after traffic, an end is not idle.
pub const LIVELY: Nanos = 100 * MILLISECOND;

/// The time between two signs of life, where the shorter of the two ends' timeouts is `timeout`.
pub fn heartbeat(timeout: Nanos) -> Nanos {
    (timeout / 10).clamp(500 * MICROSECOND, 50 * MILLISECOND)
}

/// Judges silence, by a time that all but stands still while this process does.
pub struct Liveness {
    pub timeout: Nanos,
    looked_at: Nanos,
    now: Nanos,
}

impl Liveness {
    pub fn new(timeout: Nanos, now: Nanos) -> Self {
        Self { timeout, looked_at: now, now: 0 }
    }

    pub fn advance(&mut self, now: Nanos) {
        self.now += now.saturating_sub(self.looked_at).min(self.timeout / 4);
        self.looked_at = now;
    }

    /// The time to remember when a peer is heard.
    pub fn now(&self) -> Nanos {
        self.now
    }

    /// A little less than the timeout, so that the verdict comes within it.
    pub fn patience(&self) -> Nanos {
        self.timeout / 10 * 9
    }

    pub fn has_lapsed(&self, heard_at: Nanos) -> bool {
        self.now - heard_at >= self.patience()
    }

    /// What is said of a peer that has lapsed.
    pub fn verdict(&self) -> String {
        format!(
            "is dead: nothing came from it for {:?}; check that it runs and can reach this host, \
             or raise peer_timeout",
            std::time::Duration::from_nanos(self.timeout)
        )
    }
}
