//! The messages to one peer, numbered and in order, and the signals that go with them.

use super::{Context, SendError};
use crate::base::{Cause, Failure, Peer, new_failure};
use crate::conduit::{Conduit, Io};
use crate::wire::{Drain, Kind, Record, RecordHeader, RecordQueue, Signals, Stream};

/// Bytes of any messages that may wait for the handshake.
const BEFORE_CONTACT: usize = 64 << 10;
/// Bytes of handlers' replies that may wait for room, and that may follow a pause. Two peers that
/// have filled each other's conduits with requests could otherwise answer none.
const REPLIES: usize = 4 << 20;

pub struct Endpoint {
    pub conduit: Conduit,
    /// The number of the last message accepted.
    pub sent: u64,
    pub peer: Peer,
    /// Messages that were accepted though the conduit could not take them. While there are any, only
    /// replies are accepted.
    backlog: RecordQueue,
    /// Bytes of replies since the peer paused a stream.
    past_pause: usize,
    signals: Signals,
}

impl Endpoint {
    pub fn new(peer: Peer) -> Self {
        let (backlog, signals) = Default::default();
        Self { conduit: Conduit::Connecting, sent: 0, peer, backlog, past_pause: 0, signals }
    }

    /// Sends a message that needs no thought, and returns its number.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> Option<u64> {
        self.conduit.try_send(kind, label, len, fill, io).then_some(())?;
        self.sent += 1;
        Some(self.sent)
    }

    /// The peer's signals, if they allow one more message on `stream`.
    pub fn admit(
        &self,
        stream: Stream,
        is_reply: bool,
        cx: &Context,
    ) -> Result<Signals, SendError> {
        let signals = self.conduit.peer_signals();
        if signals.drain == Drain::Leaving {
            return Err(self.left().into());
        } else if signals.is_paused(stream) && !(is_reply && self.past_pause < REPLIES) {
            return Err(cx.busy());
        }
        Ok(signals)
    }

    /// Why a peer that is leaving takes nothing more.
    pub fn left(&self) -> Failure {
        new_failure(Cause::Closed, format!("{} is closing the connection", self.peer))
    }

    /// Whether a small message is likely to be accepted.
    pub fn has_room(&mut self, is_reply: bool) -> bool {
        let has_room = is_reply || self.conduit.has_room();
        self.review();
        has_room
    }

    /// Sends a message that was [admitted](Self::admit), and returns its number.
    pub fn send(
        &mut self,
        (kind, label, len): (u8, u32, usize),
        mut fill: impl FnMut(&mut [u8]),
        (stream, is_reply): (Stream, bool),
        cx: &mut Context,
    ) -> Result<u64, SendError> {
        self.send_backlog(cx);
        let size = RecordHeader::size_for(len);
        let mut is_sent =
            self.backlog.is_empty() && self.conduit.send(kind, label, len, &mut fill, &mut cx.io);
        if !is_sent && self.may_wait(is_reply, cx) {
            fill(self.backlog.push(kind, label, len));
            (cx.backlog_bytes, is_sent) = (cx.backlog_bytes + size, true);
        }
        let signals = self.review();
        if !is_sent {
            return Err(cx.busy());
        } else if signals.is_paused(stream) {
            self.past_pause += size;
        }
        self.sent += 1;
        Ok(self.sent)
    }

    /// Makes sure that an active message of `len` bytes will be accepted. Gives its place if that is in a
    /// ring, for [`Self::close_claim`]. Any other goes by [`Self::send_claimed`].
    pub fn claim(
        &mut self,
        len: usize,
        (stream, is_reply): (Stream, bool),
        cx: &mut Context,
    ) -> Result<Option<&mut [u8]>, SendError> {
        self.admit(stream, is_reply, cx)?;
        self.send_backlog(cx);
        let has_room = self.backlog.is_empty()
            && match &mut self.conduit {
                Conduit::Ring(rings) => rings.main.has_room(RecordHeader::size_for(len)),
                // If it has none, this one message waits in the backlog and holds up the next.
                Conduit::Datagram(..) => true,
                Conduit::Connecting => false,
            };
        let (signals, may_wait) = (self.review(), self.may_wait(is_reply, cx));
        if !(has_room || may_wait) {
            return Err(cx.busy());
        } else if signals.is_paused(stream) {
            self.past_pause += RecordHeader::size_for(len);
        }
        Ok(self.conduit.rings().filter(|_| has_room).map(|rings| rings.main.body(len)))
    }

    /// Sends the bytes that are `kept` of those `claimed` in the ring, and returns their number, or zero.
    pub fn close_claim(&mut self, channel: u8, claimed: usize, kept: Option<usize>) -> u64 {
        let Some(rings) = self.conduit.rings() else { return 0 };
        // The reader would take the rest for a header.
        rings.main.body(claimed)[kept.unwrap_or(0)..].fill(0);
        let Some(len) = kept else { return 0 };
        rings.main.commit(Kind::ACTIVE, channel.into(), len);
        rings.after_write();
        self.sent += 1;
        self.sent
    }

    pub fn send_claimed(&mut self, channel: u8, data: &[u8], cx: &mut Context) -> u64 {
        let (label, len) = (channel.into(), data.len());
        let fill = |room: &mut [u8]| room.copy_from_slice(data);
        let is_sent = self.conduit.try_send(Kind::ACTIVE, label, len, fill, &mut cx.io)
            || self.backlog.is_empty()
                && self.conduit.send(Kind::ACTIVE, label, len, fill, &mut cx.io);
        if !is_sent {
            fill(self.backlog.push(Kind::ACTIVE, label, len));
            cx.backlog_bytes += RecordHeader::size_for(len);
        }
        self.review();
        self.sent += 1;
        self.sent
    }

    /// Sends a record that is no message, and so heeds no pause, unless the conduit is full.
    #[inline]
    pub fn send_unnumbered(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        let is_sent = self.conduit.send_unnumbered(kind, label, len, fill, io);
        // A ring that has found room would let messages pass the backlog.
        if !self.backlog.is_empty() {
            self.conduit.restrict(true);
        }
        is_sent
    }

    fn may_wait(&self, is_reply: bool, cx: &Context) -> bool {
        let free = cx.io.limits.copy_bytes.saturating_sub(cx.backlog_bytes);
        match self.conduit {
            Conduit::Connecting => self.backlog.len() < BEFORE_CONTACT.min(free),
            // Half, so that peers which do not read cannot keep others from being contacted.
            _ => {
                let free = free.saturating_sub(cx.io.limits.copy_bytes / 2);
                is_reply && self.backlog.len() < REPLIES.min(free)
            }
        }
    }

    /// Sends the backlog, as far as the conduit takes it. Returns how many messages that was.
    pub fn send_backlog(&mut self, cx: &mut Context) -> usize {
        if self.backlog.is_empty() {
            return 0;
        }
        let mut count = 0;
        while let Some(Record { header, body }) = self.backlog.front()
            && let fill = (|room: &mut [u8]| room.copy_from_slice(body))
            && self.conduit.send(header.kind(), header.label(), body.len(), fill, &mut cx.io)
        {
            cx.backlog_bytes -= self.backlog.pop();
            count += 1;
        }
        self.backlog.trim();
        self.review();
        count
    }

    pub fn backlog_bytes(&self) -> usize {
        self.backlog.len()
    }

    /// Lets [`Self::try_send`] work only if nothing waits and the peer asks for nothing. Returns the
    /// peer's signals.
    pub fn review(&mut self) -> Signals {
        let signals = self.conduit.peer_signals();
        self.conduit.restrict(!(signals.is_clear() && self.backlog.is_empty()));
        if signals.is_clear() {
            self.past_pause = 0;
        }
        signals
    }

    pub fn connect(&mut self, conduit: Conduit, cx: &mut Context) {
        self.conduit = conduit;
        if !self.signals.is_clear() {
            self.conduit.signal(self.signals, &mut cx.io);
        }
        let corked = std::mem::replace(&mut cx.io.network.corked, true);
        self.send_backlog(cx);
        cx.io.network.corked = corked;
        self.has_room(false);
    }

    /// What we ask of the peer.
    pub fn signals(&self) -> Signals {
        self.signals
    }

    pub fn signal(&mut self, io: &mut Io, change: impl FnOnce(&mut Signals)) {
        let before = self.signals;
        change(&mut self.signals);
        if self.signals != before {
            self.conduit.signal(self.signals, io);
        }
    }

    /// Whether every message can do without this process, as far as the conduit goes.
    pub fn is_drained(&self) -> bool {
        self.backlog.is_empty() && self.conduit.is_drained()
    }

    /// Drops what has not left. Nothing may be sent afterwards.
    pub fn close(&mut self, is_orderly: bool, cx: &mut Context) {
        cx.backlog_bytes -= std::mem::take(&mut self.backlog).len();
        self.conduit.close(is_orderly, &mut cx.io);
    }
}
