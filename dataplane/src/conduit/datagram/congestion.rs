//! A congestion window: of one rail at its sender, or of all that converges on one receiver.
//!
//! Each loss takes a step off it, and a set number of arrivals earn the step back. So a noisy
//! cable, which loses fewer than one in that number, leaves the window open, while a full queue
//! closes it. Wide open, it costs one comparison.
//!
//! A queue that stands on a path may be shared with TCP, and a loss behind it is no noise. There the
//! window behaves as TCP's does.

use crate::base::Nanos;

/// The window is kept in these parts of a packet.
const ONE: u32 = 1 << 14;
const WIDEST: u32 = (1 << 14) * ONE;
/// Arrivals that earn a further step, per packet of the window, so that the smallest gains most.
const FAIR_RUN: u32 = 24;

/// What a path's round trips say of it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Regime {
    Near,
    /// News of a queue takes long to come, so the window must not grow far meanwhile.
    Far,
    /// A queue has stood for a whole round trip.
    Queueing,
}

pub struct Window {
    size: u32,
    /// Losses within one window have one cause, so together they at most halve it.
    floor: u32,
    /// Arrivals until the floor lapses.
    floor_for: u32,
    /// When a loss behind a queue last cut it.
    cut_at: Nanos,
}

impl Window {
    pub const WIDE_OPEN: Self = Self::new(WIDEST / ONE);

    pub const fn new(packets: u32) -> Self {
        Self { size: packets * ONE, floor: 0, floor_for: 0, cut_at: 0 }
    }

    #[inline]
    pub fn packets(&self) -> u32 {
        self.size / ONE
    }

    fn step(&self) -> u32 {
        ONE + self.size / 16
    }

    /// A `run` of arrivals makes up for one loss.
    #[inline]
    pub fn on_arrived(&mut self, packets: u32, run: u32, regime: impl FnOnce() -> Regime) {
        if self.size < WIDEST {
            self.grow(packets, run, regime());
        }
    }

    #[inline(never)]
    fn grow(&mut self, packets: u32, run: u32, regime: Regime) {
        self.floor_for = self.floor_for.saturating_sub(packets);
        let window = self.packets();
        let each = match regime {
            Regime::Near => self.step() / run + self.step() / (FAIR_RUN * window),
            Regime::Far => ONE / window.min(16),
            // As Reno, scaled for the lighter cut. A small window gains more, or BBR would starve it.
            Regime::Queueing => (ONE * 6 / 10 / window).max(12 * ONE / window.pow(2)).min(ONE / 3),
        };
        self.size = self.size.saturating_add(packets.saturating_mul(each)).min(WIDEST);
    }

    /// A packet was lost behind a queue. The first of a round trip takes off three tenths, and each
    /// further one half a packet.
    pub fn on_overflow(&mut self, (least, usable): (u32, u32), sent_at: Nanos, now: Nanos) {
        let size = if sent_at < self.cut_at {
            self.size.saturating_sub(ONE / 2)
        } else {
            self.cut_at = now;
            self.size.min(usable.saturating_mul(ONE)) / 10 * 7
        };
        self.size = size.max(least * ONE);
    }

    /// What lies beyond `usable` packets was never tried, and says nothing of the network.
    pub fn on_lost(&mut self, least: u32, usable: u32) {
        self.size = self.size.min(usable.saturating_mul(ONE));
        if self.floor_for == 0 {
            (self.floor, self.floor_for) = ((self.size / 2).max(least * ONE), self.packets());
        }
        self.size = self.size.saturating_sub(self.step()).max(self.floor);
    }
}
