//! A congestion window: of one rail at its sender, or of all that converges on one receiver.
//!
//! Each loss takes a step off it, and a set number of arrivals earn the step back. So a noisy
//! cable, which loses fewer than one in that number, leaves the window open, while a full queue
//! closes it. Wide open, it costs one comparison.

/// The window is kept in these parts of a packet.
const ONE: u32 = 1 << 14;
const WIDEST: u32 = (1 << 14) * ONE;
/// Arrivals that earn a further step, per packet of the window, so that the smallest gains most.
const FAIR_RUN: u32 = 24;

pub struct Window {
    size: u32,
    /// Losses within one window have one cause, so together they at most halve it.
    floor: u32,
    /// Arrivals until the floor lapses.
    floor_for: u32,
}

impl Window {
    pub const WIDE_OPEN: Self = Self::new(WIDEST / ONE);

    pub const fn new(packets: u32) -> Self {
        Self { size: packets * ONE, floor: 0, floor_for: 0 }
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
    pub fn on_arrived(&mut self, packets: u32, run: u32) {
        if self.size < WIDEST {
            self.grow(packets, run);
        }
    }

    #[inline(never)]
    fn grow(&mut self, packets: u32, run: u32) {
        self.floor_for = self.floor_for.saturating_sub(packets);
        let each = self.step() / run + self.step() / (FAIR_RUN * self.packets());
        self.size = self.size.saturating_add(packets.saturating_mul(each)).min(WIDEST);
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
