//! The longest datagram that arrives from one publisher.
//!
//! Beacons are short. If they keep coming while a hole stays open and no full datagram does, the path may
//! drop long ones. The subscriber then asks for probes of several lengths, and reports the longest that came.

use crate::base::{MILLISECOND, Nanos};
use crate::multicast::feeds::SMALLEST_MTU;
use crate::multicast::liveness::Liveness;

/// That many beacons raise the suspicion.
const SUSPECT: u32 = 4;
/// A lowered MTU is probed again after a pause, which doubles within this range.
const FIRST_PAUSE: Nanos = 50 * MILLISECOND;
const LONGEST_PAUSE: Nanos = 10_000 * MILLISECOND;

#[derive(Default)]
pub struct PathMtu {
    pub mtu: usize,
    /// That of our own ports.
    most: usize,
    /// Since the last beacon.
    pub longest: usize,
    /// Where the first hole was at the last beacon, for how many it has been so, and since when.
    pub stuck_at: u64,
    beacons: u32,
    since: Nanos,
    /// When the MTU was last lowered, and when it is probed again.
    lowered_at: Nanos,
    probe_at: Nanos,
}

impl PathMtu {
    pub fn new(most: usize) -> Self {
        Self { mtu: most, most, ..Self::default() }
    }

    /// All before `received` has arrived, and the publisher's full datagrams are `full` bytes long.
    pub fn on_beacon(&mut self, received: u64, is_missing: bool, full: usize, now: Nanos) {
        let has_moved = std::mem::replace(&mut self.stuck_at, received) != received;
        if std::mem::take(&mut self.longest) >= full || has_moved {
            self.beacons = 0;
        } else if is_missing && self.beacons < SUSPECT {
            (self.beacons, self.since) = (self.beacons + 1, now);
        }
    }

    /// Says whether it has lowered the MTU.
    pub fn on_probe(&mut self, len: usize, full: usize, now: Nanos) -> bool {
        self.mtu = self.mtu.max(len.min(self.most));
        if len != SMALLEST_MTU {
            return false;
        }
        let is_lowered = std::mem::take(&mut self.beacons) == SUSPECT && self.longest < full;
        if is_lowered {
            (self.mtu, self.lowered_at) = (self.longest.min(self.most), now);
        }
        self.probe_at = now + (now - self.lowered_at).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        is_lowered
    }

    /// The longest probe to ask for, or zero.
    pub fn wanted(&self, now: Nanos) -> usize {
        let is_due = self.beacons == SUSPECT || self.mtu < self.most && now >= self.probe_at;
        if is_due { self.most } else { 0 }
    }

    /// Whether not even the shortest probe has come, for a whole timeout.
    pub fn is_unreachable(&self, liveness: &Liveness) -> bool {
        self.beacons == SUSPECT && liveness.has_lapsed(self.since)
    }
}
