//! Gaps between polls, measured without a clock reading in each poll.
//!
//! The control thread rings a worker's doorbell at each look, and the next poll answers. So the time
//! from a ring to its answer lies inside one gap: the figure can fall short, and is never too long.

use spinwire_dataplane::base::{Clock, Nanos};

pub struct Gaps {
    clock: Clock,
    /// Just after the oldest ring that is not known to have been answered.
    rung_at: Option<Nanos>,
    longest: Nanos,
}

impl Gaps {
    pub fn new(clock: Clock) -> Self {
        Self { clock, rung_at: None, longest: 0 }
    }

    /// `ring` rings, and gives the time of the answer to the ring before. Says whether there was one.
    pub fn ring(&mut self, ring: impl FnOnce() -> Option<Nanos>) -> bool {
        let before = self.clock.now();
        let answered_at = ring();
        if let Some(rung_at) = self.rung_at {
            self.longest = self.longest.max(answered_at.unwrap_or(before).saturating_sub(rung_at));
        }
        // The time before the first poll is no gap.
        if answered_at.is_some() {
            self.rung_at = Some(self.clock.now());
        }
        answered_at.is_some()
    }

    /// The worker sleeps until there is work, so it keeps nothing waiting.
    pub fn excuse(&mut self) {
        self.rung_at = None;
    }

    pub fn take_longest(&mut self) -> Nanos {
        std::mem::take(&mut self.longest)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gap_runs_from_the_first_unanswered_ring_to_the_answer() {
        let (clock, time) = Clock::simulated();
        let mut gaps = Gaps::new(clock);
        let mut look = |answered_at| {
            time.increment(100_u64);
            gaps.ring(|| answered_at);
            gaps.take_longest()
        };
        let answers = [None, None, Some(250), Some(307), None, None, Some(640), Some(690)];
        assert_eq!(answers.map(&mut look), [0, 0, 0, 7, 100, 200, 240, 0]);
    }
}
