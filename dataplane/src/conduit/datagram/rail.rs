//! One pair of ports: its round trip, its congestion window, and whether it works.
//!
//! Traffic leaves a rail after two probes, since that costs little if they were merely lost. The
//! program is told much later, when there is no doubt.

use std::ops::{Index, IndexMut};

use super::RailRoute;
use super::congestion::Window;
use super::credit::ALLOWANCE;
use super::round_trip::RoundTrip;
use crate::base::{MILLISECOND, NEVER, Nanos};
use crate::link::Destination;
use crate::wire::PacketNumber;

/// A rail that has ignored this many probes in a row is avoided while another answers.
pub const PROBES_TO_FAIL: u8 = 2;
/// The longest pause between probes, and so the longest delay after a link has healed.
pub const SLOWEST_PROBE: Nanos = 250 * MILLISECOND;
/// A rail that loses fewer than one packet in so many keeps its window open.
const ACKS_PER_LOSS: u32 = 64;
/// One chunk, and the place that is kept for a small message.
const LEAST_WINDOW: u32 = 2;
/// How often each of several rails is checked, on a connection that is in use.
const CHECK_EVERY: Nanos = 100 * MILLISECOND;
/// A rail is down once it has ignored this many probes while the peer was heard, over this long.
const MISSES_TO_REPORT: u8 = 6;
const SILENCE_TO_REPORT: Nanos = 100 * MILLISECOND;
/// A silent rail is left alone this long after the connection was last used.
const LULL: Nanos = 2000 * MILLISECOND;

pub struct Rail {
    pub port: usize,
    pub destination: Destination,

    /// Packets sent here, and neither acknowledged nor taken for lost.
    pub in_flight: u32,
    /// Packets acknowledged since the window last grew.
    pub arrived: u32,
    pub window: Window,
    pub round_trip: RoundTrip,
    /// The last of our packet numbers that is known to have arrived here.
    pub largest_acked: u64,
    /// The oldest unanswered datagram that is in no resend ring, to take a round trip from.
    pub timed: Option<(PacketNumber, Nanos)>,
    /// When an overtaken packet will count as lost.
    pub loss_deadline: Nanos,
    /// Whether a packet was taken for lost since reordering was last reported.
    pub took_loss: bool,

    /// Probes since the last answer.
    pub unanswered: u8,
    /// Whether the other end has ever answered here.
    pub is_proven: bool,
    /// Whether the program has been told that it is down.
    pub is_down: bool,
    /// The time of the last probe or answer, and of the first probe that has none.
    pub checked_at: Nanos,
    silent_since: Nanos,
    /// Unanswered probes after which the peer was heard all the same.
    misses: u8,
    /// The connection's count of datagrams heard, at the last probe.
    heard: u64,

    pub largest_received: PacketNumber,
    /// Packets received since we last acknowledged here, and when that is due if there are any.
    pub unacked: u32,
    pub ack_deadline: Nanos,
    /// Whether the sender has something to learn that no data packet can tell it.
    pub owes_ack: bool,
    /// Flags for the next [`Ack`](crate::wire::Ack).
    pub ack_flags: u32,
}

impl Rail {
    pub fn new(route: RailRoute, last_sent: u64, last_received: PacketNumber) -> Self {
        Self {
            port: route.port,
            destination: route.destination,
            in_flight: 0,
            arrived: 0,
            window: Window::WIDE_OPEN,
            round_trip: RoundTrip::default(),
            largest_acked: last_sent,
            timed: None,
            loss_deadline: NEVER,
            took_loss: false,
            unanswered: 0,
            is_proven: false,
            is_down: false,
            checked_at: 0,
            silent_since: 0,
            misses: 0,
            heard: 0,
            largest_received: last_received,
            unacked: 0,
            ack_deadline: NEVER,
            owes_ack: false,
            ack_flags: 0,
        }
    }

    pub fn is_healthy(&self) -> bool {
        self.is_proven && self.unanswered < PROBES_TO_FAIL
    }

    /// How many more packets the congestion window allows.
    #[inline]
    pub fn room(&self) -> u32 {
        self.window.packets().saturating_sub(self.in_flight)
    }

    pub fn grow_window(&mut self) {
        if self.arrived != 0 {
            let regime = || self.round_trip.regime();
            self.window.on_arrived(std::mem::take(&mut self.arrived), ACKS_PER_LOSS, regime);
        }
    }

    /// A packet that was sent at `sent_at` is lost. The peer's credit allows `usable` in flight.
    pub fn on_lost(&mut self, usable: u32, sent_at: Nanos, now: Nanos) {
        if self.round_trip.is_queueing() {
            let usable = usable.min(2 * self.in_flight.max(ALLOWANCE));
            self.window.on_overflow((LEAST_WINDOW, usable), sent_at, now);
        } else {
            self.window.on_lost(LEAST_WINDOW, usable);
        }
        (self.in_flight, self.took_loss) = (self.in_flight - 1, true);
        self.round_trip.saw_loss();
    }

    pub fn ack_due(&self) -> Nanos {
        match (self.owes_ack, self.unacked) {
            (true, _) => 0,
            (false, 0) => NEVER,
            (false, _) => self.ack_deadline,
        }
    }

    /// When to ping it though nothing waits on it, on a connection last used at `used_at`.
    pub fn check_due(&self, used_at: Nanos, is_alone: bool, any_works: bool) -> Nanos {
        if self.unanswered == 0 {
            let is_due = !is_alone && used_at >= self.checked_at + CHECK_EVERY;
            return if is_due { used_at } else { NEVER };
        } else if any_works && self.checked_at >= used_at + LULL {
            return NEVER;
        }
        let slowing = self.round_trip.patience() << self.unanswered.min(20);
        self.checked_at + slowing.min(SLOWEST_PROBE)
    }

    /// A probe is leaving. Says whether it is now certain that the rail is down, not its peer slow.
    pub fn on_probe(&mut self, heard: u64, now: Nanos) -> bool {
        let heard_before = std::mem::replace(&mut self.heard, heard);
        if self.unanswered == 0 {
            (self.misses, self.silent_since) = (0, now);
        } else if heard != heard_before {
            self.misses = self.misses.saturating_add(1);
        }
        (self.unanswered, self.checked_at) = (self.unanswered.saturating_add(1), now);
        self.misses >= MISSES_TO_REPORT && now >= self.silent_since + SILENCE_TO_REPORT
    }

    pub fn on_answer(&mut self, now: Nanos) {
        (self.unanswered, self.is_proven) = (0, true);
        self.checked_at = now;
    }
}

/// One to eight. The first is what nearly every packet takes, so it costs no indirection.
pub struct Rails {
    first: Rail,
    others: Box<[Rail]>,
}

impl Rails {
    pub fn new(mut rails: impl Iterator<Item = Rail>) -> Self {
        Self { first: rails.next().expect("a route has a rail"), others: rails.collect() }
    }

    #[inline]
    pub fn len(&self) -> usize {
        1 + self.others.len()
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = &Rail> {
        std::iter::once(&self.first).chain(&self.others)
    }

    pub fn into_rails(self) -> impl Iterator<Item = Rail> {
        std::iter::once(self.first).chain(self.others)
    }

    pub fn in_flight(&self) -> u32 {
        self.iter().map(|rail| rail.in_flight).sum()
    }
}

impl Index<usize> for Rails {
    type Output = Rail;

    #[inline]
    fn index(&self, index: usize) -> &Rail {
        if index == 0 { &self.first } else { &self.others[index - 1] }
    }
}

impl IndexMut<usize> for Rails {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Rail {
        if index == 0 { &mut self.first } else { &mut self.others[index - 1] }
    }
}
