//! When beacons go. They announce a publisher, show that it lives, and uncover a lost last datagram.

use crate::base::{MICROSECOND, MILLISECOND, NEVER, Nanos};

/// The least time from one beacon, or from data, to the next beacon.
const SHORTEST_PAUSE: Nanos = 200 * MICROSECOND;
/// A longer silence says nothing of when the next message will come.
const LONGEST_GAP: Nanos = 5 * MILLISECOND;

#[derive(Default)]
pub struct BeaconTimer {
    sent_at: Nanos,
    /// When the next is due, if that is before the heartbeat, and the pause after it.
    due_at: Nanos,
    pause: Nanos,
    /// When one is due that data does not put off.
    wanted_at: Nanos,
    data_at: Nanos,
    /// The smoothed time between sends of data.
    gap: Nanos,
    /// When the stream key last changed, if it has.
    pub renewed_at: Option<Nanos>,
}

impl BeaconTimer {
    pub fn deadline(&self, heartbeat: Nanos) -> Nanos {
        self.due_at.min(self.wanted_at).min(self.sent_at + heartbeat)
    }

    pub fn on_beacon(&mut self, now: Nanos, heartbeat: Nanos) {
        self.pause = (4 * self.pause.max(SHORTEST_PAUSE)).min(heartbeat);
        (self.sent_at, self.due_at) = (now, now + self.pause);
        // A subscriber that has missed the new key can read no data until another beacon.
        self.wanted_at = self.renewed_at.map_or(NEVER, |at| now + SHORTEST_PAUSE.max(now - at));
    }

    /// The next datagram would show a loss just as well, so one is sent only when that is overdue.
    pub fn on_data(&mut self, now: Nanos) {
        let gap = (now - std::mem::replace(&mut self.data_at, now)).min(LONGEST_GAP);
        self.gap = (7 * self.gap + gap) / 8;
        self.pause = SHORTEST_PAUSE.max(3 * self.gap);
        self.due_at = now + self.pause;
    }

    pub fn soon(&mut self, now: Nanos) {
        (self.wanted_at, self.pause) = (now.max(self.sent_at + SHORTEST_PAUSE), SHORTEST_PAUSE);
    }
}
