//! One end of a segment, put to use.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{compiler_fence, fence};

use super::ring::COLD;
use super::segment::{CLOSED, Direction, FINISHED, RELEASED, WITHDRAWN};
use super::{Consumer, Doorbell, Producer, RemoteMemory, Segment, Side};
use crate::base::SharedRegion;
use crate::wire::Signals;

/// All that the control thread prepares for a shared-memory peer.
pub struct Attachment {
    pub segment: Segment,
    pub side: Side,
    /// The peer's doorbell.
    pub doorbell: Doorbell,
    /// The index by which the peer knows us.
    pub remote_index: u32,
    /// The peer's process in our PID namespace, if it is visible there.
    pub pid: Option<i32>,
}

/// Everything but the incoming main ring, which the poll loop keeps.
pub struct Connection {
    pub main: Producer,
    pub side: Producer,
    /// Absent only while it is being read.
    pub side_in: Option<Consumer>,
    region: Arc<SharedRegion>,
    outgoing: Direction,
    incoming: Direction,
    doorbell: Doorbell,
    remote_index: u32,
}

impl Connection {
    pub fn new(attachment: Attachment) -> (Self, Consumer, RemoteMemory) {
        let Attachment { segment, side, doorbell, remote_index, pid } = attachment;
        let (outgoing, incoming) = segment.directions(side);
        let region = segment.region;
        region.word(outgoing.mapped_at).store(region.as_ptr().addr() as u64, Release);
        let remote = RemoteMemory::new(pid, &region, outgoing, incoming);
        let main = Producer::new(&region, outgoing.main);
        let main_in = Consumer::new(&region, incoming.main).answered_by(&main);
        let connection = Self {
            main,
            side: Producer::new(&region, outgoing.side),
            side_in: Some(Consumer::new(&region, incoming.side)),
            region,
            outgoing,
            incoming,
            doorbell,
            remote_index,
        };
        (connection, main_in, remote)
    }

    /// Calls the peer to what was just written, if it is not polling for it. A signal of the peer's
    /// has the next send take the long way, where it is heeded.
    ///
    /// A fence here would cost more than the send. Instead a reader goes on polling for a while
    /// after it signals, which is far longer than a store takes to become visible.
    #[inline(always)]
    pub fn after_write(&mut self) {
        compiler_fence(SeqCst);
        if self.main.signals() != 0 {
            self.on_signals();
        }
    }

    #[cold]
    #[inline(never)]
    fn on_signals(&mut self) {
        let signals = self.main.signals();
        if signals & COLD != 0 {
            self.doorbell.ring_for_peer(self.remote_index);
        }
        if signals & !COLD != 0 {
            self.main.forget_room();
        }
    }

    pub fn signal(&self, signals: Signals) {
        let ([summary, channels @ ..], at) = (signals.to_words(), self.incoming.main.signals);
        (1..)
            .zip(channels)
            .for_each(|(it, word)| self.region.word(at + 8 * it).store(word, Relaxed));
        // The low byte is the link's own. Nobody but us changes the rest.
        let word = self.region.word(at);
        word.fetch_xor(word.load(Relaxed) & !0xff ^ summary, SeqCst);
        self.doorbell.ring_for_peer(self.remote_index);
    }

    pub fn peer_signals(&self) -> Signals {
        if self.main.signals() >> 8 == 0 {
            return Signals::default();
        }
        let word = |it| self.region.word(self.outgoing.main.signals + 8 * it).load(Acquire);
        Signals::from_words(std::array::from_fn(word))
    }

    /// Tells the peer that we have ended, and take back the buffers that it may be reading.
    pub fn close(&self, is_orderly: bool) {
        self.raise(if is_orderly { CLOSED | FINISHED } else { CLOSED });
    }

    /// Takes those buffers back alone, so that the peer asks for chunks.
    pub fn withdraw_memory(&self) {
        self.raise(WITHDRAWN);
    }

    /// Gives back every buffer that the peer has lent.
    pub fn release_loans(&self) {
        self.raise(RELEASED);
    }

    fn raise(&self, bits: u64) {
        self.region.word(self.incoming.main.signals).fetch_or(bits, SeqCst);
        // A peer that sees a later write to such a buffer must see the signal too.
        fence(Release);
    }

    /// Whether the peer has said that it ended.
    pub fn is_closed(&self) -> bool {
        self.main.signals() & CLOSED != 0
    }

    /// Whether the peer has said that it ended in good order.
    pub fn is_finished(&self) -> bool {
        self.main.signals() & FINISHED != 0
    }

    pub fn report_handled(&self, count: u64) {
        self.region.word(self.incoming.main.progress + 8).store(count, Release);
    }
}
