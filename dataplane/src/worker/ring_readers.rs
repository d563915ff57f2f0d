//! The incoming rings: a small hot set that every poll reads, and the rest behind the doorbell.

use std::collections::BTreeMap;

use super::dispatch::{self, Handler};
use super::lifecycle::cut_off;
use super::{Core, Sender};
use crate::base::{MICROSECOND, MILLISECOND, Nanos, Pace, Peer};
use crate::link::shm::{Calls, Consumer};
use crate::protocol::Message;
use crate::wire::Kind;

/// Bytes read from one ring in one poll: few enough that the writer soon gets the room back.
const BUDGET: usize = 8 << 10;
/// A writer this far ahead stays out of reach of the next read, and of what that prefetches.
const LEAD: u64 = 2 * BUDGET as u64;
/// So few rings stay hot however long they are silent.
const ALWAYS_HOT: usize = 4;
const SILENCE_TO_COOL: Nanos = 5 * MILLISECOND;
/// How long a ring is still read after its writer was told to ring. The writer has no fence between
/// publishing and looking, so it may have just missed the signal; its record is visible long before.
pub const GRACE: Nanos = 20 * MICROSECOND;

pub struct RingReader {
    ring: Consumer,
    peer: Peer,
    pace: Pace,
    /// Whether the last read took all that it saw the short way, or left the inbox plain.
    is_plain: bool,
    /// The same, and the reader is not resting.
    is_clear: bool,
    /// The ring's position when it was last seen to have moved, and when that was.
    position: u64,
    moved_at: Nanos,
    /// Since when the writer has been told to ring.
    cooling_since: Option<Nanos>,
    /// Where reading stops, once the connection has ended.
    horizon: Option<u64>,
}

impl RingReader {
    /// Delivers what waits in the ring, and returns how many messages that was.
    #[inline(always)]
    pub fn read(
        &mut self,
        core: &mut Core,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> usize {
        let (Some(arrived), peer) = (self.ring.peek(), self.peer) else { return 0 };
        if !self.is_clear {
            if self.pace.is_resting(|| core.cx.io.read_clock()) {
                return 0;
            } else if !self.is_plain {
                return self.read_slowly(core, handler);
            }
            self.is_clear = true;
        }
        // A tagged message without a receive is left for the next poll unless it comes first, since a
        // program that streams will have posted one by then.
        let is_active = arrived.first_kind() == Kind::ACTIVE;
        let count = if is_active {
            arrived.read(
                BUDGET,
                #[inline(always)]
                |it| {
                    it.header.kind() == Kind::ACTIVE
                        && dispatch::take_plainly(core, peer, it, false, handler)
                },
            )
        } else {
            arrived.read(
                BUDGET,
                #[inline(always)]
                |record| dispatch::match_tagged(&mut core.tagged, &mut core.cx, peer, record),
            )
        };
        if count == 0 {
            // One that was put back is offered again by the next poll, which has it wait if need be.
            (self.is_plain, self.is_clear) = (false, false);
            return if is_active { 1 } else { self.read_slowly(core, handler) };
        }
        let Some((_, session)) = core.peers.at(peer.index()) else { return count };
        session.inbox.received += count as u64;
        self.ring.report_handled(session.inbox.received);
        if self.pace.cares_about(count) {
            let (sent, now) = (session.endpoint.sent, core.cx.io.read_clock());
            self.pace.on_read(count, || self.ring.seems_written(LEAD), sent, now);
            self.is_clear = false;
        }
        count
    }

    #[cold]
    #[inline(never)]
    fn read_slowly(&mut self, core: &mut Core, handler: &mut Handler) -> usize {
        let peer = self.peer;
        let read =
            self.ring.read(BUDGET, |record| dispatch::take(core, peer, record, false, handler));
        if read.is_err() {
            cut_off(core, peer, "a ring that holds no record".into());
        }
        dispatch::after_taking(core, peer);
        self.is_plain = core.peers.session(peer).is_some_and(|session| session.inbox.is_plain());
        read.unwrap_or(0)
    }

    fn set_cooling(&mut self, since: Option<Nanos>) {
        if self.cooling_since.is_some() != since.is_some() {
            self.ring.set_cold(since.is_some());
            self.cooling_since = since;
        }
    }
}

/// Each list has room for all the rings, so that changing between hot and cold never allocates.
#[derive(Default)]
pub struct RingReaders {
    lists: [Vec<RingReader>; 2],
    /// The list and the place of each peer's ring, by the peer's index.
    places: BTreeMap<usize, (usize, usize)>,
}

const HOT: usize = 0;
const COLD: usize = 1;

impl RingReaders {
    #[inline(always)]
    pub fn hot(&mut self) -> &mut [RingReader] {
        &mut self.lists[HOT]
    }

    /// The peers of the first few hot rings, which after a silence are all of them.
    pub fn always_hot(&self) -> impl Iterator<Item = Peer> {
        self.lists[HOT].iter().take(ALWAYS_HOT).map(|reader| reader.peer)
    }

    /// Has every ring be read the long way, as after a change to its inbox that was not its own.
    pub fn review_all(&mut self) {
        self.lists.iter_mut().flatten().for_each(|it| (it.is_plain, it.is_clear) = (false, false));
    }

    pub fn is_empty(&self) -> bool {
        self.places.is_empty()
    }

    pub fn add(&mut self, peer: Peer, ring: Consumer, now: Nanos) {
        self.lists.iter_mut().for_each(|list| list.reserve(self.places.len() + 1 - list.len()));
        let reader = RingReader {
            ring,
            peer,
            pace: Pace::default(),
            is_plain: true,
            is_clear: true,
            position: 0,
            moved_at: now,
            cooling_since: None,
            horizon: None,
        };
        self.push(HOT, reader);
    }

    pub fn remove(&mut self, peer: Peer) -> Option<Consumer> {
        let place = self.places.remove(&peer.index())?;
        Some(self.take(place).ring)
    }

    fn push(&mut self, list: usize, reader: RingReader) {
        self.places.insert(reader.peer.index(), (list, self.lists[list].len()));
        self.lists[list].push(reader);
    }

    /// The list's last ring takes the place.
    fn take(&mut self, (list, place): (usize, usize)) -> RingReader {
        let reader = self.lists[list].swap_remove(place);
        if let Some(moved) = self.lists[list].get(place) {
            self.places.insert(moved.peer.index(), (list, place));
        }
        reader
    }

    pub fn has_records(&self, index: usize) -> bool {
        self.places
            .get(&index)
            .is_some_and(|&(list, place)| !self.lists[list][place].ring.is_empty())
    }

    /// Whether all has been read that an ended peer wrote. Its ring may never look empty.
    pub fn is_spent(&mut self, index: usize) -> bool {
        let Some(&(list, place)) = self.places.get(&index) else { return true };
        let RingReader { ring, horizon, .. } = &mut self.lists[list][place];
        ring.is_empty() || ring.position() >= *horizon.get_or_insert(ring.horizon())
    }

    /// Has every poll read the ring of the peer with `index`, if it has one.
    pub fn warm(&mut self, index: usize, now: Nanos) {
        let Some(&(list, place)) = self.places.get(&index) else { return };
        self.lists[list][place].set_cooling(None);
        self.lists[list][place].moved_at = now;
        if list == COLD {
            let reader = self.take((list, place));
            self.push(HOT, reader);
        }
    }

    /// Warms the rings whose writers may have rung, and names each. Returns how many of them hold something.
    pub fn answer(&mut self, calls: Calls, now: Nanos, mut each: impl FnMut(Peer)) -> usize {
        let mut waiting = 0;
        // Backwards, since a ring that is warmed leaves its place to the last.
        for list in [HOT, COLD].into_iter().filter(|_| calls.any_peer()) {
            for place in (0..self.lists[list].len()).rev() {
                let RingReader { ring, peer, .. } = &self.lists[list][place];
                if calls.peer(peer.index()) {
                    waiting += usize::from(!ring.is_empty());
                    each(*peer);
                    self.warm(peer.index(), now);
                }
            }
        }
        waiting
    }

    /// Stops reading the rings that have been silent, beyond the few that always stay hot.
    pub fn cool_silent(&mut self, now: Nanos) {
        let mut warm = self.hot().iter().filter(|reader| reader.cooling_since.is_none()).count();
        for place in (0..self.hot().len()).rev() {
            let reader = &mut self.lists[HOT][place];
            if reader.ring.position() != reader.position || !reader.ring.is_empty() {
                (reader.position, reader.moved_at) = (reader.ring.position(), now);
            } else if reader.cooling_since.is_some_and(|since| now >= since + GRACE) {
                let reader = self.take((HOT, place));
                self.push(COLD, reader);
            } else if warm > ALWAYS_HOT
                && reader.cooling_since.is_none()
                && now >= reader.moved_at + SILENCE_TO_COOL
            {
                reader.set_cooling(Some(now));
                warm -= 1;
            }
        }
    }

    /// Tells every writer to ring. Says whether all were told long enough ago to sleep on it.
    pub fn cool_all(&mut self, now: Nanos) -> bool {
        self.hot().iter_mut().for_each(|reader| reader.set_cooling(Some(now)));
        self.hot()
            .iter()
            .all(|reader| reader.cooling_since.is_some_and(|since| now >= since + GRACE))
    }
}
