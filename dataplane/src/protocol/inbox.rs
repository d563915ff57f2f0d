//! The messages from one peer: how many have been handled, and those that must wait.
//!
//! A message that cannot be taken is copied aside with the later ones of its stream, so that the
//! conduit goes on and no other stream is held up. When they pile up, the stream is paused.

use std::collections::VecDeque;

use super::{Context, Endpoint};
use crate::base::Peer;
use crate::conduit::datagram::Trip;
use crate::wire::{Record, RecordQueue, Stream};

/// Bytes of one stream that make it pause.
const PAUSE_AT: usize = 256 << 10;
/// Bytes of all streams past which the conduit itself waits. It is well above what a sender that
/// heeds the pauses can have on its way.
const MOST_BYTES: usize = 64 << 20;

/// Why a message was not taken.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Refusal {
    #[default]
    PutBack,
    Unhandled,
    /// The handler had met back-pressure in sending on this stream.
    Blocked(Peer, Stream),
    /// Its bytes are on their way.
    Arriving,
    /// They never will come.
    Lost,
    /// Unexpected messages are at a cap.
    Full,
}

/// The waiting messages of one stream.
#[derive(Default)]
pub struct Deferred {
    pub stream: Stream,
    records: RecordQueue,
    /// Each record's number, and how it came.
    numbers: VecDeque<(u64, Trip)>,
    /// Why the first was last refused.
    pub refusal: Refusal,
    /// Whether the first was refused in this poll as it arrived, and so waits for the next.
    pub is_new: bool,
    /// Whether the program has been told that it is in a cycle.
    is_reported: bool,
    /// Whether none has been taken since the last [review](Inbox::review).
    is_still: bool,
    /// Whether a message was lost, so that the later ones would be out of order.
    pub is_broken: bool,
}

impl Deferred {
    /// The first record, its number, and how it came.
    pub fn front(&self) -> Option<(Record<'_>, u64, Trip)> {
        let &(number, trip) = self.numbers.front()?;
        Some((self.records.front()?, number, trip))
    }

    pub fn pop(&mut self, cx: &mut Context) {
        self.numbers.pop_front();
        cx.deferred_bytes -= self.records.pop();
        (self.is_still, self.is_reported) = (false, false);
    }

    pub fn len(&self) -> usize {
        self.numbers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.numbers.is_empty()
    }

    /// What its handler has been unable to send on, for a whole period between reviews.
    pub fn blocked_on(&self) -> Option<(Peer, Stream)> {
        match self.refusal {
            Refusal::Blocked(peer, stream) if self.is_still && !self.is_empty() => {
                Some((peer, stream))
            }
            _ => None,
        }
    }
}

pub struct Inbox {
    /// Messages taken from the conduit.
    pub received: u64,
    /// Whether each of those has been handled, so that the next can go straight to its handler.
    is_plain: bool,
    /// The first that never will be.
    first_lost: u64,
    pub is_discarding: bool,
    /// Those that are empty stay a while, for their memory.
    streams: Vec<Deferred>,
}

impl Default for Inbox {
    fn default() -> Self {
        let streams = Vec::new();
        Self { received: 0, is_plain: true, first_lost: u64::MAX, is_discarding: false, streams }
    }
}

impl Inbox {
    #[inline(always)]
    pub fn is_plain(&self) -> bool {
        self.is_plain
    }

    /// The peer's messages up to this number have all been handed over.
    pub fn handled(&self) -> u64 {
        let fronts = self.streams.iter().filter_map(|it| Some(it.numbers.front()?.0));
        self.received.min(fronts.fold(self.first_lost, u64::min) - 1)
    }

    pub fn streams(&self) -> impl Iterator<Item = &Deferred> {
        self.streams.iter().filter(|deferred| !deferred.is_empty())
    }

    pub fn waiting(&self) -> usize {
        self.streams().map(Deferred::len).sum()
    }

    /// Whether a message of `stream` must go behind others.
    pub fn holds(&self, stream: Stream) -> bool {
        self.streams.iter().any(|it| it.stream == stream && (it.is_broken || !it.is_empty()))
    }

    pub fn has_room(&self) -> bool {
        self.streams.iter().map(|it| it.records.len()).sum::<usize>() < MOST_BYTES
    }

    /// Copies the next message aside.
    pub fn defer(
        &mut self,
        (stream, Record { header, body }, was_resent): (Stream, Record, bool),
        was_offered: bool,
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) {
        let deferred = match self.streams.iter().position(|it| it.stream == stream) {
            Some(place) => &mut self.streams[place],
            None => self.streams.push_mut(Deferred { stream, ..Deferred::default() }),
        };
        deferred.is_new |= was_offered;
        let before = deferred.records.len();
        deferred.records.push(header.kind(), header.label(), body.len()).copy_from_slice(body);
        cx.deferred_bytes += deferred.records.len() - before;
        (self.received, self.is_plain) = (self.received + 1, false);
        deferred
            .numbers
            .push_back((self.received, Trip { was_resent, arrived: cx.io.network.arrived }));
        if deferred.records.len() >= PAUSE_AT || cx.deferred_bytes > cx.io.limits.copy_bytes {
            endpoint.signal(&mut cx.io, |signals| signals.set_paused(stream, true));
        }
    }

    /// Lends out the streams, the one that has waited longest first. They must come back through
    /// [`Self::restore`] before the inbox is used again.
    pub fn lend(&mut self) -> Vec<Deferred> {
        self.streams.sort_unstable_by_key(|it| it.numbers.front().map_or(u64::MAX, |it| it.0));
        std::mem::take(&mut self.streams)
    }

    /// Resumes the streams that have shrunk, if there is an endpoint to tell.
    pub fn restore(
        &mut self,
        streams: Vec<Deferred>,
        endpoint: Option<&mut Endpoint>,
        cx: &mut Context,
    ) {
        self.streams = streams;
        self.is_plain = self.first_lost == u64::MAX && self.streams().next().is_none();
        let enough = if cx.deferred_bytes > cx.io.limits.copy_bytes { 0 } else { PAUSE_AT / 2 };
        let Some(endpoint) = endpoint else { return };
        endpoint.signal(&mut cx.io, |signals| {
            for it in self.streams.iter().filter(|it| it.blocked_on().is_none()) {
                if it.records.len() <= enough {
                    signals.set_paused(it.stream, false);
                }
                if signals.blocked.0 == it.stream {
                    signals.blocked = Default::default();
                }
            }
        });
    }

    /// Begins the next period over which progress is judged, and says whether `stream` had yet to be
    /// reported.
    pub fn review(&mut self, report: Option<Stream>) -> bool {
        self.streams.iter_mut().for_each(|deferred| deferred.is_still = true);
        let named = self.streams.iter_mut().find(|deferred| Some(deferred.stream) == report);
        named.is_some_and(|deferred| !std::mem::replace(&mut deferred.is_reported, true))
    }

    /// Message `number` will never be handed over, so no later one may count as handled.
    pub fn lose(&mut self, number: u64) {
        (self.first_lost, self.is_plain) = (self.first_lost.min(number), false);
    }

    /// Drops every message that waits. The caller drops those that follow.
    pub fn discard(&mut self, cx: &mut Context) {
        self.lose(self.handled() + 1);
        self.is_discarding = true;
        cx.deferred_bytes -= self.streams.drain(..).map(|it| it.records.len()).sum::<usize>();
    }

    /// Frees the memory of streams that are empty and large.
    pub fn trim(&mut self) {
        self.streams.retain(|it| it.is_broken || !it.is_empty() || it.numbers.capacity() <= 64);
    }
}
