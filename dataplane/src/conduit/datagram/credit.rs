//! The receiver's one pool of credit, shared evenly among the senders that ask for it.
//!
//! Senders that converge on a receiver fill the queue in front of it, and only the receiver sees
//! them all. So it keeps one congestion window for them together, and shares that evenly too.

use super::congestion::{Regime, Window};
use super::round_trip::RoundTrip;
use crate::base::{MILLISECOND, Nanos};
use crate::wire::{MAIN_WINDOW, SIDE_WINDOW};

/// Packets that any peer may have in flight without a grant. This much is overcommitted.
pub const ALLOWANCE: u32 = 8;
const MAX_CREDIT: u32 = MAIN_WINDOW as u32;
/// Packets after which an acknowledgement is sent at the latest, whatever the credit.
const ACK_EVERY: u32 = 64;
/// What each arrival can add to a grant. The first to ask must not get all, as more may follow.
const GROWTH: u32 = 4;
/// The window that several senders start with between them, and the least that loss leaves them.
const FIRST_WINDOW: u32 = 128;
const LEAST_WINDOW: u32 = 32;

/// A sender gives up a grant that it has not used for this long; the receiver waits twice as long.
pub fn lapse(round_trip: Nanos) -> Nanos {
    20 * MILLISECOND + 2 * round_trip
}

/// A sender's credit. A grant is room at the receiver, but on a long path most packets are on the wire. So
/// there it counts once for each millisecond of the round trip, and the sender works up to that as TCP's slow
/// start does.
pub struct Credit {
    /// Packets that may be in flight.
    pub packets: u32,
    pub granted: u32,
    /// The sum of both lanes' acknowledged sequences, when it last grew.
    acked: u16,
}

impl Credit {
    pub const UNASKED: Self = Self { packets: ALLOWANCE, granted: ALLOWANCE, acked: 0 };
    /// The shortest round trip of a long path.
    pub const LONG_PATH: Nanos = 2 * MILLISECOND;

    /// A grant below the allowance comes from a receiver that is congested, and counts only once.
    pub fn set_grant(&mut self, granted: u16) {
        let granted = u32::from(granted).clamp(1, MAX_CREDIT);
        let extra = if granted < ALLOWANCE { 0 } else { self.packets - self.granted };
        (self.granted, self.packets) = (granted, (granted + extra).min(SIDE_WINDOW as u32));
    }

    /// The credit has run out on a path that seems long. A peer that is short of CPU seems so too, but its
    /// round trips vary.
    #[cold]
    pub fn stretch(&mut self, round_trip: &RoundTrip, acked: u16) {
        let arrived = acked.wrapping_sub(std::mem::replace(&mut self.acked, acked));
        let step = u32::from(arrived).min(self.granted).min(ACK_EVERY);
        let most = u64::from(self.granted) * (round_trip.shortest() / MILLISECOND);
        self.packets = match self.granted >= ALLOWANCE && round_trip.is_steady() {
            true => (self.packets + step).min(most.min(SIDE_WINDOW as u64) as u32),
            false => (self.packets - step).max(self.granted),
        };
    }
}

pub struct CreditPool {
    capacity: u32,
    free: u32,
    claimants: u32,
    window: Window,
    /// What the last division of the window left over, so that shares average out to a fraction.
    remainder: u32,
    census: Census,
}

/// Counts the claimants that are sending, in rounds that last a few round trips.
#[derive(Default)]
struct Census {
    round: u32,
    seen: u32,
    seen_before: u32,
}

impl Census {
    /// A round ends when any one sender has used its credit this many times.
    const TURNS: u32 = 8;

    fn count(&mut self, grant: &mut Grant, packets: u32) {
        if grant.round == self.round && grant.packets > Self::TURNS * grant.credit {
            *self = Self { round: self.round.wrapping_add(1), seen: 0, seen_before: self.seen };
        }
        if grant.round != self.round || grant.packets == 0 {
            (grant.round, grant.packets) = (self.round, 0);
            self.seen = self.seen.saturating_add(1);
        }
        grant.packets += packets;
    }
}

/// One sender's part of a [`CreditPool`].
pub struct Grant {
    /// Packets that the sender may have in flight.
    pub credit: u32,
    /// Packets after which it is acknowledged at once.
    pub ack_every: u32,
    /// Packets of room beyond the allowance, while the sender is a claimant.
    extra: u32,
    is_claimed: bool,
    /// The last round of the census that saw it, and its packets in that round.
    round: u32,
    packets: u32,
}

impl Default for Grant {
    fn default() -> Self {
        Self {
            credit: ALLOWANCE,
            ack_every: ALLOWANCE / 2,
            extra: 0,
            is_claimed: false,
            round: 0,
            packets: 0,
        }
    }
}

impl Grant {
    #[inline]
    pub fn is_claimed(&self) -> bool {
        self.is_claimed
    }
}

impl CreditPool {
    /// For a receiver with room for `packets`. A quarter is kept back for allowances and acks.
    pub fn new(packets: usize) -> Self {
        let capacity = (packets - packets / 4) as u32;
        let (window, census) = (Window::new(FIRST_WINDOW), Census::default());
        Self { capacity, free: capacity, claimants: 0, window, remainder: 0, census }
    }

    pub fn claim(&mut self, grant: &mut Grant) {
        grant.is_claimed = true;
        self.claimants += 1;
    }

    /// Moves a claimed `grant` towards an even share, now that more of its `packets` have come.
    #[inline(never)]
    pub fn share(&mut self, grant: &mut Grant, packets: u32) {
        self.census.count(grant, packets);
        let even = (self.capacity / self.claimants).min(MAX_CREDIT).saturating_sub(ALLOWANCE);
        self.free += grant.extra;
        grant.extra = even.min(self.free).min(grant.extra + GROWTH * packets);
        self.free -= grant.extra;

        let mut credit = ALLOWANCE + grant.extra;
        let senders = self.senders();
        if senders > 1 {
            if self.window.packets() < self.granted() {
                // The more senders, the less loss is put down to noise.
                let crowd = senders.min(64);
                self.window.on_arrived(packets, 64 + crowd * (3 + crowd / 32 * 2), || Regime::Near);
            }
            let total = self.window.packets() + self.remainder;
            self.remainder = total % senders;
            credit = credit.min(total / senders);
        }
        // Less than one packet in flight is one packet, acknowledged late.
        let ack_every = if credit == 0 { 2 } else { (credit / 2).min(ACK_EVERY) };
        (grant.credit, grant.ack_every) = (credit.max(1), ack_every);
    }

    fn senders(&self) -> u32 {
        self.census.seen.max(self.census.seen_before).min(self.claimants)
    }

    fn granted(&self) -> u32 {
        self.capacity - self.free + ALLOWANCE * self.claimants
    }

    /// A packet came only by being sent again. A lone sender's own window deals with that.
    #[cold]
    pub fn on_lost(&mut self) {
        if self.senders() > 1 {
            self.window.on_lost(LEAST_WINDOW, self.granted());
        }
    }

    pub fn release(&mut self, grant: &mut Grant) {
        let Grant { extra, is_claimed, .. } = std::mem::take(grant);
        self.free += extra;
        self.claimants -= u32::from(is_claimed);
    }

    pub fn is_whole(&self) -> bool {
        self.free == self.capacity && self.claimants == 0
    }
}
