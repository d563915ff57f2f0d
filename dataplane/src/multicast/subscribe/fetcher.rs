//! Fetching a replay from a publisher on the network.
//!
//! It goes in rounds. Each asks for the first of what is missing, and the publisher marks the last piece of
//! its answer. A round without loss doubles the next, and any other halves it.

use std::ops::Range;

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::buffer::ReceiveBuffer;
use super::context::Context;
use super::remote::Remote;
use crate::base::{MAX_PACKET, MICROSECOND, MILLISECOND, Nanos};
use crate::link::group::Direct;
use crate::link::shm::ByteRing;
use crate::multicast::rejections::Rejection;
use crate::wire::Key;
use crate::wire::group::{Header, Hole, Kind, OVERHEAD, open};
use crate::wire::journal::{Fetch, Piece};

/// The datagrams of the first round, and the fewest of any.
const FIRST_ROUND: u64 = 16;
const SMALLEST_ROUND: u64 = 4;
const MOST_HOLES: usize = 64;
/// The wait for an answer is twice what the last one took, within these bounds.
const SHORTEST_WAIT: Nanos = MILLISECOND;
const LONGEST_WAIT: Nanos = 1000 * MILLISECOND;
/// Nothing watches a listener, so it is read after this, and less often the longer it is silent.
const LISTEN_EVERY: Nanos = 50 * MICROSECOND;
const BATCH: usize = 64;

pub struct Fetcher {
    pub buffer: ReceiveBuffer,
    feed: usize,
    direct: Direct,
    seen: u64,
    /// In datagrams.
    round: u64,
    /// The count and the time of the request that is yet to be answered in full.
    asked: Option<(u64, Nanos)>,
    wait: Nanos,
    /// Of the latest request or piece.
    active_at: Nanos,
}

impl Fetcher {
    /// It belongs on a helper thread.
    pub fn new(feed: usize, direct: Direct) -> Option<Self> {
        let (buffer, wait) = (ReceiveBuffer::new(ByteRing::SIZE)?, 10 * SHORTEST_WAIT);
        Some(Self {
            buffer,
            feed,
            direct,
            seen: 0,
            round: FIRST_ROUND,
            asked: None,
            wait,
            active_at: 0,
        })
    }

    /// The program has `taken` all before that position of the replay `id`.
    pub fn on_datagram(
        &mut self,
        cx: &Context,
        remote: &Remote,
        (id, taken): (u64, u64),
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        let (&header, _) = Header::parse(datagram).ok_or(Rejection::Malformed)?;
        let beacon = &remote.reception.beacon;
        let is_ours = header.kind == Kind::REPLAY && header.epoch() == remote.epoch;
        if !is_ours || header.key != beacon.generation || remote.trust.is_refused {
            return Ok(());
        }
        let body = open(&Key(beacon.key), datagram).ok_or(Rejection::Forged)?;
        let (piece, bytes) = Piece::ref_from_prefix(body).map_err(|_| Rejection::Malformed)?;
        if piece.replay != id {
            return Ok(());
        }
        let end = header.position.get() + bytes.len() as u64;
        self.buffer.store(header.position.get(), bytes, taken);
        (self.seen, self.active_at) = (self.seen.max(end), cx.now);
        if let Some((_, asked_at)) = self.asked.take_if(|(count, _)| piece.answers == *count) {
            self.round = if self.buffer.received() < end { self.round / 2 } else { 2 * self.round };
            self.wait = (2 * (cx.now - asked_at)).clamp(SHORTEST_WAIT, LONGEST_WAIT);
        }
        Ok(())
    }

    /// Returns how many datagrams its listener had.
    pub fn serve(
        &mut self,
        cx: &mut Context,
        remote: &Remote,
        (id, taken): (u64, u64),
        range: &Range<u64>,
    ) -> usize {
        let (mut datagram, mut count) = ([0; MAX_PACKET], 0);
        while count < BATCH
            && let Some((len, _)) =
                self.direct.listener.as_mut().and_then(|it| it.receive(&mut datagram))
        {
            // Only a stranger sends anything else there.
            _ = self.on_datagram(cx, remote, (id, taken), &mut datagram[..len]);
            count += 1;
        }
        if self.asked.take_if(|_| cx.now >= self.active_at + self.wait).is_some() {
            (self.round, self.wait) = (self.round / 2, LONGEST_WAIT.min(2 * self.wait));
        }
        if self.asked.is_none() && self.has_room(taken) {
            self.ask(cx, remote, (id, taken), range);
        }
        count
    }

    fn has_room(&self, taken: u64) -> bool {
        self.buffer.received() < taken + self.buffer.size() / 2
    }

    fn ask(
        &mut self,
        cx: &mut Context,
        remote: &Remote,
        (id, taken): (u64, u64),
        range: &Range<u64>,
    ) {
        let (reception, address) = (&remote.reception, &self.direct.address);
        // The live feed may fill the rest of the port.
        self.round =
            self.round.max(SMALLEST_ROUND).min(cx.room() / cx.unit(&reception.beacon) / 4).max(1);
        let full =
            usize::from(reception.beacon.mtu.get()).saturating_sub(OVERHEAD + size_of::<Piece>());
        self.round = self.round.min(self.buffer.size() / 2 / full.max(1) as u64);
        let (received, mut budget) = (self.buffer.received(), self.round * full as u64);
        let room = reception.path.mtu - OVERHEAD - size_of::<Fetch>() - address.len();
        let (mut holes, mut count) = ([Hole::new_zeroed(); MOST_HOLES], 0);
        let missing = self.buffer.holes(received..taken + self.buffer.size());
        for (hole, place) in missing.zip(&mut holes).take(room / size_of::<Hole>()) {
            let (offset, len) = (hole.start - received, budget.min(hole.end - hole.start));
            *place = Hole { offset: (offset as u32).into(), len: (len as u32).into() };
            (budget, count) = (budget - len, count + usize::from(len > 0));
        }
        cx.count += 1;
        let fetch = Fetch {
            subscriber: cx.id.into(),
            count: cx.count.into(),
            beacon_age: reception.beacon.age,
            replay: id.into(),
            from: range.start.into(),
            until: range.end.into(),
            seen: self.seen.into(),
            address_len: address.len() as u8,
        };
        let (header, body) = (
            Header::new(Kind::FETCH, remote.epoch, received),
            [fetch.as_bytes(), address, holes[..count].as_bytes()],
        );
        let to = |feed: usize| &reception.feeds[feed].destination;
        cx.feeds.send_on([self.feed], &remote.trust.key, header, &body, to);
        cx.feeds.flush();
        (self.asked, self.active_at) = (Some((cx.count, cx.now)), cx.now);
    }

    pub fn deadline(&self, now: Nanos, taken: u64) -> Nanos {
        let (retry, pause) = (self.active_at + self.wait, now.saturating_sub(self.active_at) / 4);
        match (self.asked, &self.direct.listener) {
            (None, _) if self.has_room(taken) => now,
            (None, _) => Nanos::MAX,
            (_, Some(_)) => retry.min(now + pause.max(LISTEN_EVERY)),
            (_, None) => retry,
        }
    }
}
