//! The congestion window of the path from one publisher, in terms of its volume.
//!
//! Each subscriber keeps its own, and reports it. So a publisher goes as fast as TCP would on its worst
//! path, and the losses on a thousand paths do not add up.

use crate::base::{MILLISECOND, Nanos};

/// In full datagrams: the window at first, the least that losses leave, and what a quiet feed keeps.
const INITIAL: u64 = 64;
const SMALLEST: u64 = 2;
const IDLE: u64 = 128;
/// The window is kept to twice what this long has tried of it.
const PERIOD: Nanos = 250 * MILLISECOND;
/// A longer wait in a queue counts as a loss. A feed that filled a deep one would crowd TCP out of it.
const LONGEST_WAIT: i64 = 25 * MILLISECOND as i64;

#[derive(Default)]
pub struct CongestionWindow {
    pub size: u64,
    /// What a full datagram counts for.
    pub unit: u64,
    /// Below this it doubles in each round trip.
    threshold: u64,
    /// Up to this volume the publisher went by the window before the last cut.
    recovers_at: u64,
    /// What of that window is not known to be lost.
    intact: u64,
    /// When the period ends, and the volume at its start.
    period: (Nanos, u64),
    /// The shortest trip of a beacon, with the offset between the clocks, and whether the last was late.
    shortest_trip: Option<i64>,
    was_late: bool,
}

impl CongestionWindow {
    pub fn new(unit: u64) -> Self {
        Self { size: INITIAL * unit, unit, threshold: u64::MAX, ..Self::default() }
    }

    /// The port's `room` is the most that is of use.
    #[inline]
    pub fn on_arrival(&mut self, amount: u64, volume: u64, room: u64) {
        if self.size >= room || volume <= self.recovers_at {
            return;
        }
        // Half a datagram in each round trip, like a TCP that acknowledges every other segment.
        let step = || amount * (self.unit / 2 + self.size / 512) / self.size + 1;
        self.size += if self.size < self.threshold { amount } else { step() };
    }

    /// `amount` is lost from `volume` on.
    #[cold]
    pub fn on_loss(&mut self, amount: u64, volume: u64, room: u64) {
        if volume >= self.recovers_at {
            let used = self.size.min(room);
            (self.threshold, self.recovers_at, self.intact) = (used / 2, volume + used, used);
        }
        self.intact = self.intact.saturating_sub(amount);
        self.size = self.threshold.min(self.intact).max(SMALLEST * self.unit);
    }

    /// A beacon was sent at the publisher's `age`, `pause` after the last, and came within `arrival`.
    /// Says whether it shows a standing queue.
    pub fn is_queueing(&mut self, age: Nanos, pause: Nanos, arrival: [Nanos; 2]) -> bool {
        let [least, most] = arrival.map(|time| time as i64 - age as i64);
        // The two clocks drift apart.
        let shortest = self.shortest_trip.map_or(most, |it| most.min(it + pause as i64 / 2048));
        let is_late = least - shortest > LONGEST_WAIT;
        // With so little on its way, the queue is another's, or the route has grown longer.
        let is_ours = self.size > 2 * SMALLEST * self.unit;
        self.shortest_trip = Some(if is_late && !is_ours { least } else { shortest });
        std::mem::replace(&mut self.was_late, is_late) && is_late && is_ours
    }

    /// A trickle says nothing of what a burst would meet.
    pub fn validate(&mut self, volume: u64, now: Nanos) {
        if now >= self.period.0 {
            let tried = volume - std::mem::replace(&mut self.period, (now + PERIOD, volume)).1;
            self.size = self.size.min((2 * tried).max(IDLE * self.unit));
        }
    }
}
