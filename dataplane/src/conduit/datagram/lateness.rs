//! Patience with a peer whose answers come late, as from a queue that is short of CPU.
//!
//! Round trips cannot show that: a packet that is sent again gives no sample, and one sample counts for
//! little. Without this, each request would bring a dozen probes to the queue that it waits in.

use super::rail::SLOWEST_PROBE;
use crate::base::{MILLISECOND, Nanos};

/// The most that one late answer can teach, which is about a turn of the scheduler.
const FIRST_PATIENCE: Nanos = 10 * MILLISECOND;
/// After so many late answers, each timely one takes only 1/32 off.
const MOST_REPEATS: u8 = 5;

#[derive(Default)]
pub struct Lateness {
    /// The least wait before a probe. Zero while answers are timely.
    pub patience: Nanos,
    repeats: u8,
    /// When the last probe or repair left, and how long the answer to that should take.
    asked_at: Nanos,
    usual: Nanos,
}

impl Lateness {
    pub fn on_asking(&mut self, now: Nanos, usual: Nanos) {
        (self.asked_at, self.usual) = (now, usual);
    }

    /// Packets have been acknowledged, after a wait from `since` to `now`.
    #[cold]
    pub fn on_answer(&mut self, since: Nanos, now: Nanos, was_probed: bool) {
        let needed = 2 * now.saturating_sub(since);
        // After a loss, the answer follows the last probe within a round trip.
        if was_probed && now > self.asked_at + 2 * self.usual {
            let most = FIRST_PATIENCE.max(4 * self.patience).min(SLOWEST_PROBE);
            self.patience = self.patience.max(needed.min(most));
            self.repeats = MOST_REPEATS.min(self.repeats + 1);
            return;
        }
        let kept = if was_probed { 0 } else { needed.min(self.patience) };
        self.patience = kept.max(self.patience - (self.patience >> self.repeats));
        if self.patience <= 2 * self.usual {
            (self.patience, self.repeats) = (0, 0);
        }
    }
}
