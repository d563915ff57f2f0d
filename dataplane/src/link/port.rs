//! What every datagram link provides, and what it says of itself.

use super::{Destination, LinkKind, Receiver, Transmitter};
use crate::base::{PacketId, Pool, Stamp};

/// A worker's socket or set of queue pairs. It has two halves so that a handler can reply while it
/// still borrows the packet that arrived.
pub struct Port {
    pub transmitter: Transmitter,
    pub receiver: Receiver,
    pub capabilities: Capabilities,
}

/// All that the layers above know of a port's link.
#[derive(Clone, Copy, Debug)]
pub struct Capabilities {
    /// For reports. Decisions go by the other fields.
    pub kind: LinkKind,
    /// How many full packets can arrive between two polls without loss.
    pub capacity: usize,
    /// Whether even an empty poll enters the kernel.
    pub polls_by_system_call: bool,
    /// Whether a peer can fetch a message straight from its sender's buffer.
    pub reads_remote_memory: bool,
    /// Whether it notes when each datagram arrives, for [`Receiver::receive_stamped`].
    pub has_timestamps: bool,
}

/// A link's sending half. [`Transmitter`] has the contract of each call. The defaults suit a link
/// that is done with a packet when `send` returns.
pub(super) trait Transmit {
    type Destination;

    fn send(&mut self, to: &Self::Destination, packet: PacketId, len: usize, pool: &mut Pool);

    fn queue(&mut self, to: &Self::Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.send(to, packet, len, pool);
    }

    fn flush(&mut self, _pool: &mut Pool) {}

    fn reap(&mut self, _pool: &mut Pool) -> bool {
        false
    }

    fn reap_now(&mut self, pool: &mut Pool) {
        self.reap(pool);
    }

    fn backlog(&self) -> usize {
        0
    }
}

pub(super) type DeliverStamped<'a> = dyn FnMut(&mut [u8], Option<Stamp>) + 'a;

/// A link's receiving half. [`Receiver`] has the contract of each call.
pub(super) trait Receive {
    fn receive(&mut self, deliver: impl FnMut(&mut [u8])) -> usize;

    fn receive_stamped(&mut self, deliver: &mut DeliverStamped) -> usize {
        self.receive(|datagram| deliver(datagram, None))
    }

    fn arm(&mut self) {}
}

impl Transmitter {
    /// Has the first `len` bytes of `packet` sent by the next [`flush`](Self::flush) at the latest.
    ///
    /// The caller leaves the bytes alone from now on, but may release the buffer at once: a link
    /// that still needs it retains it. A packet that cannot be sent is counted and lost. Even
    /// when idle, verbs may keep up to 15 buffers a send queue.
    #[inline]
    pub fn queue(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        dispatch!(self, to, |link| link.queue(to, packet, len, pool))
    }

    /// Sends all that is queued, in as few calls as the link allows.
    #[inline]
    pub fn flush(&mut self, pool: &mut Pool) {
        dispatch!(self, |link| link.flush(pool))
    }

    /// Sends one packet now: the same as `queue` and then `flush`, when nothing else is queued.
    #[inline(always)]
    pub fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        dispatch!(self, to, |link| link.send(to, packet, len, pool))
    }

    /// Takes send completions and sends the backlog. Returns whether it needs calling again even
    /// if nothing more is sent.
    #[inline]
    pub fn reap(&mut self, pool: &mut Pool) -> bool {
        dispatch!(self, |link| link.reap(pool))
    }

    /// The same for a caller that may send more often than it calls, since each send may put off
    /// the work of `reap`.
    pub fn reap_now(&mut self, pool: &mut Pool) {
        dispatch!(self, |link| link.reap_now(pool))
    }

    /// The packets that wait for room, or for a completion that is due.
    pub fn backlog(&self) -> usize {
        dispatch!(self, |link| link.backlog())
    }
}

impl Receiver {
    /// Shows `deliver` a bounded number of datagrams, to decrypt where they landed, and returns how many. Only
    /// zero means that none is left.
    ///
    /// Each link calls it from one place, so it can afford to be `#[inline(always)]`.
    #[inline(always)]
    pub fn receive(&mut self, deliver: impl FnMut(&mut [u8])) -> usize {
        dispatch!(self, |link| link.receive(deliver))
    }

    /// The same on a port that has timestamps, with the time at which each datagram arrived if that is
    /// known. It is a way of its own, so that other ports pay nothing for it.
    #[inline(never)]
    pub fn receive_stamped(&mut self, deliver: &mut DeliverStamped) -> usize {
        dispatch!(self, |link| link.receive_stamped(deliver))
    }

    /// Makes the port's descriptor readable when the next datagram arrives. The caller receives
    /// once more afterwards, for what arrived just before.
    pub fn arm(&mut self) {
        dispatch!(self, |link| link.arm())
    }
}
