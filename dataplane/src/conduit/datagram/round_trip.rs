//! A rail's round-trip time, and the timers that follow from it.

use super::congestion::Regime;
use crate::base::{MICROSECOND, Nanos};

/// The longest that a receiver waits for data to put an acknowledgement on.
pub const ACK_DELAY: Nanos = 10 * MICROSECOND;
const UNTIL_MEASURED: Nanos = 200 * MICROSECOND;
/// A delay this far over the least is a queue, and a path with this little delay is within one site.
const QUEUE: Nanos = 200 * MICROSECOND;
const NEAR: Nanos = 1000 * MICROSECOND;

#[derive(Default)]
pub struct RoundTrip {
    smoothed: Nanos,
    deviation: Nanos,
    /// How long past its time an overtaken packet is still expected.
    reordering: Nanos,
    /// The shortest sample of all, of the last round trip and of this one. Zero is none.
    least: [Nanos; 3],
    trip_began: Nanos,
}

impl RoundTrip {
    /// As after one sample.
    pub fn once(sample: Nanos) -> Self {
        Self { smoothed: sample.max(1), deviation: sample / 2, ..Self::default() }
    }

    #[inline(never)]
    pub fn sample(&mut self, sent_at: Nanos, now: Nanos) {
        let sample = now.saturating_sub(sent_at).max(1);
        if sent_at >= self.trip_began {
            (self.trip_began, self.least[1], self.least[2]) = (now, self.least[2], 0);
        }
        for least in &mut self.least {
            *least = if *least == 0 { sample } else { sample.min(*least) };
        }
        // An end that was off its core for a moment must not slow the next hundred repairs.
        let sample = sample.min(4 * self.smoothed() + ACK_DELAY);
        if self.smoothed == 0 {
            (self.smoothed, self.deviation) = (sample, sample / 2);
            return;
        }
        self.deviation = (3 * self.deviation + sample.abs_diff(self.smoothed)) / 4;
        self.smoothed = ((7 * self.smoothed + sample) / 8).max(1);
    }

    #[inline]
    pub fn smoothed(&self) -> Nanos {
        if self.smoothed == 0 { UNTIL_MEASURED } else { self.smoothed }
    }

    /// Whether packets have met a queue, be it only that of their own burst.
    pub fn is_queueing(&self) -> bool {
        self.shows_queue(self.smoothed)
    }

    fn shows_queue(&self, round_trip: Nanos) -> bool {
        round_trip > self.least[0] + QUEUE.max(self.least[0] / 32)
    }

    pub fn regime(&self) -> Regime {
        match self.least {
            [_, last, _] if self.shows_queue(last) => Regime::Queueing,
            [..NEAR, ..] => Regime::Near,
            _ => Regime::Far,
        }
    }

    /// Zero until it is measured.
    #[inline]
    pub fn shortest(&self) -> Nanos {
        self.least[0]
    }

    pub fn is_steady(&self) -> bool {
        8 * self.deviation < self.smoothed
    }

    /// The usual round trip, also while too few samples have come for the smoothed one to reach it.
    pub fn usual(&self) -> Nanos {
        self.smoothed.max(self.least[0])
    }

    /// How long an acknowledgement may take before it is overdue.
    pub fn patience(&self) -> Nanos {
        let smoothed = self.smoothed();
        // A probe is cheap and shows what is missing, so it does not wait out a wide margin.
        let margin = self.reordering.min(smoothed);
        smoothed + (4 * self.deviation).max(smoothed / 2) + 2 * ACK_DELAY + margin
    }

    /// How long after its sending an overtaken packet counts as lost: at once, on a rail that has
    /// kept order so far.
    pub fn loss_delay(&self) -> Nanos {
        if self.reordering == 0 { 0 } else { self.smoothed() + self.reordering }
    }

    /// The rail reordered; `misled` if a packet has been taken for lost since it last did.
    pub fn saw_reordering(&mut self, misled: bool) {
        let wider = if misled { 2 * self.reordering } else { self.reordering };
        let smoothed = self.smoothed();
        // Real losses widen it too, so the limit is what each repair can afford to wait.
        self.reordering = wider.clamp(smoothed / 4 + 1, 8 * smoothed + 16 * ACK_DELAY);
    }

    /// A packet was taken for lost, so waiting had a price.
    pub fn saw_loss(&mut self) {
        self.reordering -= self.reordering.div_ceil(32);
    }
}
