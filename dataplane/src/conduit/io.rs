//! What a worker lends to every conduit, mover and protocol.

use super::datagram::Network;
use crate::base::{Clock, Control, Counters, Flows, Limits, NEVER, Nanos};
use crate::link::LinkKind;
use crate::wire::Flags;

pub struct Io {
    pub network: Network,
    pub limits: Limits,
    pub counters: Counters,
    /// What has passed over each kind of link.
    pub totals: Box<[Flows; LinkKind::ALL.len()]>,
    pub control: Box<dyn Control>,
    /// When a poll next has chores: zero if it has some now, and never if no port is read and no timer
    /// runs, so that a worker with only rings reads no clock.
    pub wake_at: Nanos,
    /// When the clock was last read.
    pub now: Nanos,
    clock: Clock,
}

impl Io {
    pub fn new(
        network: Network,
        limits: Limits,
        clock: Clock,
        counters: Counters,
        control: Box<dyn Control>,
    ) -> Self {
        let limits = Limits { eager_limit: limits.eager_limit.min(Limits::MAX_EAGER), ..limits };
        let (totals, now) = (Box::default(), clock.now());
        Self { network, limits, counters, totals, control, wake_at: NEVER, now, clock }
    }

    #[inline]
    pub fn read_clock(&mut self) -> Nanos {
        self.now = self.clock.now();
        self.now
    }

    /// Whether the control thread is driving the worker for its owner.
    pub fn is_rescue(&self) -> bool {
        self.network.flags & Flags::RESCUED != 0
    }

    pub fn set_rescue(&mut self, is_rescue: bool) {
        self.network.flags = if is_rescue { Flags::RESCUED } else { 0 };
    }
}
