//! What a thread does when its poll found nothing.

use std::time::{Duration, Instant};

use super::{Core, Driver};
use crate::base::{code_address, is_intel, prefetch};

/// Empty polls before a thread that may give way does so.
const SPINS: u32 = 64;
/// Empty polls before a spinning thread pauses. A core that shares its cache replies within these.
const EAGER_POLLS: u32 = 32;
/// The same for rings on an Intel CPU, where a reader that does not pause makes each trip a sixth longer.
const EAGER_POLLS_ON_INTEL: u32 = 4;
/// Empty polls between the times that a spinning thread goes over the way of the next message.
const WARM_EVERY: u32 = 1024;
/// The code round a spinning loop that is kept in the cache, and how much of it each empty poll fetches.
/// The processor drops much of a long burst of prefetches.
const WARM_CODE: usize = 32 << 10;
const CODE_STEP: usize = 128;
/// How long a parking thread keeps its core, as a reply usually comes within this.
pub(super) const AWAKE: Duration = Duration::from_micros(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IdlePolicy {
    Spin,
    Yield,
    Park,
}

pub struct Idler {
    policy: IdlePolicy,
    empty_polls: u32,
    eager_for_rings: u32,
    idle_since: Option<Instant>,
    is_prepared_to_sleep: bool,
}

impl Idler {
    pub fn new(policy: IdlePolicy) -> Self {
        let eager_for_rings = if is_intel() { EAGER_POLLS_ON_INTEL } else { EAGER_POLLS };
        Self {
            policy,
            empty_polls: 0,
            eager_for_rings,
            idle_since: None,
            is_prepared_to_sleep: false,
        }
    }

    /// Call after each poll with the work that it did.
    #[inline(always)]
    pub fn idle(&mut self, work: usize, driver: &mut Driver, until: Option<Instant>) {
        if self.policy != IdlePolicy::Spin {
            return self.give_way(work, driver, until);
        }
        if work != 0 {
            return self.empty_polls = 0;
        }
        self.empty_polls += 1;
        let has_ports = |core: &mut Core| core.cx.io.network.hot_ports != 0;
        if self.empty_polls < self.eager_for_rings
            || self.empty_polls < EAGER_POLLS && driver.core(has_ports) != Some(false)
        {
            return;
        }
        // A reader that asks for its line without a break delays a distant writer that is taking it.
        std::hint::spin_loop();
        let code = code_address().saturating_sub(WARM_CODE / 2)
            + self.empty_polls as usize * CODE_STEP % WARM_CODE;
        prefetch(code..code + CODE_STEP);
        if self.empty_polls == EAGER_POLLS + WARM_EVERY {
            self.empty_polls = EAGER_POLLS;
            driver.stay_warm();
        }
    }

    /// Whether a call to [`Self::idle`] may now take long.
    pub fn is_giving_way(&self) -> bool {
        self.idle_since.is_some()
    }

    /// The thread has been doing other things, so a reply may be about to come.
    #[inline]
    pub fn reset(&mut self) {
        (self.empty_polls, self.idle_since, self.is_prepared_to_sleep) = (0, None, false);
    }

    fn give_way(&mut self, work: usize, driver: &mut Driver, until: Option<Instant>) {
        if work > 0 {
            return self.reset();
        } else if self.empty_polls < SPINS {
            self.empty_polls += 1;
            return;
        }
        let now = Instant::now();
        let idle_for = now - *self.idle_since.get_or_insert(now);
        let sleep = longest_sleep(idle_for);
        let sleep = until.map_or(sleep, |until| sleep.min(until.saturating_duration_since(now)));
        if self.policy == IdlePolicy::Yield || idle_for < AWAKE {
            std::thread::yield_now();
        } else if std::mem::take(&mut self.is_prepared_to_sleep) {
            driver.sleep(sleep);
        } else {
            self.is_prepared_to_sleep = driver.prepare_to_sleep();
        }
    }
}

/// Messages ring the doorbell, but room in a full ring does not. Sleeping for a share of the wait so
/// far makes whatever does not ring at most that much later.
pub(super) fn longest_sleep(idle_for: Duration) -> Duration {
    (idle_for / 4).min(LONGEST_SLEEP)
}

/// Lets other threads run, whatever the policy, for a caller that has waited on them for so long.
pub fn give_way(waited: Duration) {
    if waited < Duration::from_millis(2) {
        std::thread::yield_now();
    } else {
        std::thread::sleep(
            (waited / 100).clamp(Duration::from_micros(50), Duration::from_millis(1)),
        );
    }
}
