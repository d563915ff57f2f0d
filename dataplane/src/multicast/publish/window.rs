//! How far a publisher that waits may send, as one subscriber on the network sees it.
//!
//! The subscriber's window covers both its port and its path. One that stalls must not stall the rest,
//! so it counts only while it keeps up. Meanwhile it fetches what it loses by repair.

use crate::base::Nanos;
use crate::wire::group::Report;

#[derive(Default)]
pub struct SendWindow {
    /// The volume that it has seen, and how much more may be on its way.
    seen: u64,
    size: u64,
    /// It counts until then, and for longer once it has seen the volume `mark`.
    pub counts_until: Nanos,
    mark: u64,
}

impl SendWindow {
    /// Nothing of the `volume` so far waits at its port.
    pub fn starting_at(volume: u64) -> Self {
        Self { seen: volume, ..Self::default() }
    }

    pub fn limit(&self) -> u64 {
        self.seen + self.size.max(1)
    }

    /// `volume` is the publisher's.
    pub fn on_report(&mut self, report: &Report, volume: u64, now: Nanos, patience: Nanos) {
        self.seen = self.seen.max(report.volume.get().min(volume));
        self.size = report.window.get().into();
        // One that empties its port is behind only because its path is slow, or long.
        let keeps_up = report.has(Report::DRAINED)
            || if now < self.counts_until { self.seen >= self.mark } else { self.limit() > volume };
        if keeps_up {
            (self.counts_until, self.mark) = (now + patience, volume);
        }
    }
}
