//! Cutting the history into datagrams, new and repaired.

use std::collections::VecDeque;
use std::ops::Range;

use super::Publication;
use super::repairs::Moment;
use super::roster::Way;
use crate::base::Counter;
use crate::multicast::outlet::{Sealed, charge};
use crate::wire::group::{HEADER, Header, Kind};

/// Datagrams that one poll sends, of new data and again of repairs.
const BURST: usize = 64;
const MOST_IN_FLIGHT: usize = 4096;

/// The datagrams that may still be in some subscriber's queue. A publisher that waits sends no more
/// than the smallest queue holds.
pub struct Flight {
    /// All before this has been sent once.
    pub sent: u64,
    /// The end and the charge of each.
    datagrams: VecDeque<(u64, u32)>,
    charged: u32,
}

impl Default for Flight {
    fn default() -> Self {
        Self { sent: 0, datagrams: VecDeque::with_capacity(MOST_IN_FLIGHT), charged: 0 }
    }
}

impl Flight {
    /// Every subscriber has read its queue up to `seen`.
    pub fn land(&mut self, seen: u64) {
        while let Some((_, charge)) = self.datagrams.pop_front_if(|(end, _)| *end <= seen) {
            self.charged -= charge;
        }
    }

    fn has_room(&self, room: u32) -> bool {
        self.charged < room.max(1) && self.datagrams.len() < MOST_IN_FLIGHT
    }
}

impl Publication {
    /// The bytes of the stream that one datagram takes.
    pub(super) fn payload(&self) -> u64 {
        (self.outlet.mtu.min(self.summary.mtu) - HEADER) as u64
    }

    pub(super) fn can_send(&self) -> bool {
        self.flight.sent < self.history.ring.tail() && self.flight.has_room(self.summary.room)
    }

    /// Sends at most `most` datagrams of new data, and returns how many.
    #[inline]
    pub(super) fn send_data(&mut self, is_corked: bool, most: usize) -> usize {
        // One that never waits may have overwritten what its links had no room for.
        self.flight.sent = self.flight.sent.max(self.history.floor().position);
        let (tail, payload, mut count) = (self.history.ring.tail(), self.payload(), 0);
        while count < most && self.can_send() {
            let range = self.flight.sent..tail.min(self.flight.sent + payload);
            if is_corked && range.end - range.start < payload {
                break;
            }
            let Some(len) = self.send_range(Kind::DATA, range.clone(), None) else { break };
            self.flight.sent = range.end;
            if self.waits() {
                let charge = charge(self.outlet.is_socket, len);
                self.flight.datagrams.push_back((range.end, charge));
                self.flight.charged += charge;
            }
            self.repairs.earn(len);
            count += 1;
        }
        if count > 0 {
            if !is_corked {
                self.outlet.flush();
            }
            self.outlet.counters.add(Counter::GroupPacketsSent, count as u64);
            self.beacons.has_sent = true;
        }
        count
    }

    pub(super) fn send_backlog(&mut self) -> usize {
        let count = if self.can_send() { self.send_data(false, BURST) } else { 0 };
        if std::mem::take(&mut self.beacons.has_sent) {
            self.beacons.after_data(self.now);
            self.traffic_at = self.now;
        }
        count
    }

    pub(super) fn send_repairs(&mut self) -> usize {
        let mut count = 0;
        while count < BURST
            && self.repairs.is_waiting()
            && let Some(repair) = self.repairs.next(self.now)
        {
            let mut len = 0;
            if repair.range.start >= self.history.floor().position {
                let Some(sent) = self.send_range(Kind::REPAIR, repair.range, repair.to) else {
                    break;
                };
                self.outlet.counters.bump(Counter::GroupPacketsResent);
                self.outlet.counters.add(Counter::GroupBytesResent, sent as u64);
                len = sent;
            }
            self.repairs.pay(len, Moment { position: self.flight.sent, age: self.beacons.age });
            count += 1;
        }
        if count > 0 {
            self.outlet.flush();
            self.traffic_at = self.now;
        }
        count
    }

    /// Returns the datagram's length, unless there was no buffer for it.
    #[inline]
    fn send_range(&mut self, kind: u8, range: Range<u64>, to: Option<u64>) -> Option<usize> {
        let bytes = self.history.ring.read(range.start, (range.end - range.start) as usize);
        let sealed = self.outlet.seal(Header::new(kind, self.epoch, range.start), &[bytes])?;
        let len = sealed.len;
        self.send_on_every_feed(sealed, to);
        Some(len)
    }

    #[inline]
    pub(super) fn send_on_every_feed(&mut self, sealed: Sealed, to: Option<u64>) {
        (0..self.outlet.lanes.len()).for_each(|feed| self.queue(feed, &sealed, to));
        self.outlet.release(sealed);
    }

    /// Queues a datagram for the group. Where there is no multicast, that is one copy for the
    /// subscriber `to`, or else for each.
    #[inline]
    pub(super) fn queue(&mut self, feed: usize, sealed: &Sealed, to: Option<u64>) {
        if self.outlet.lanes[feed].to.is_some() {
            return self.outlet.queue(feed, None, sealed);
        }
        let members = self.roster.members.range(to.map_or(0..=u64::MAX, |id| id..=id));
        for (_, member) in members.filter(|(_, member)| member.is_present) {
            if let Way::Remote(caller) = &member.way {
                self.outlet.queue(feed, caller.ways.get(feed).and_then(Option::as_ref), sealed);
            }
        }
    }
}
