//! Flow control: a publisher that waits sends no more than its subscribers' ports can queue.
//!
//! A subscriber that stalls must not stall the rest. So a datagram that one subscriber has read waits
//! only so long for the others. Those that are left behind fetch what they lose by repair, and count
//! again once they have read up to the window.

use std::collections::VecDeque;

use crate::base::Nanos;

const MOST_IN_FLIGHT: usize = 4096;

struct InFlight {
    end: u64,
    charge: u32,
    sent_at: Nanos,
}

pub struct SendWindow {
    /// A subscriber that has not read up to this position is left behind.
    pub start: u64,
    datagrams: VecDeque<InFlight>,
    charged: u32,
}

impl SendWindow {
    pub fn new() -> Self {
        Self { start: 0, datagrams: VecDeque::with_capacity(MOST_IN_FLIGHT), charged: 0 }
    }

    pub fn has_room(&self, room: u32) -> bool {
        self.charged < room.max(1) && self.datagrams.len() < MOST_IN_FLIGHT
    }

    pub fn push(&mut self, end: u64, charge: u32, sent_at: Nanos) {
        self.datagrams.push_back(InFlight { end, charge, sent_at });
        self.charged += charge;
    }

    /// Frees the datagrams up to position `seen` that were sent by the time `sent_by`.
    pub fn release(&mut self, seen: u64, sent_by: Nanos) {
        let is_done = |it: &mut InFlight| it.end <= seen && it.sent_at <= sent_by;
        while let Some(datagram) = self.datagrams.pop_front_if(is_done) {
            (self.start, self.charged) = (datagram.end, self.charged - datagram.charge);
        }
    }
}
