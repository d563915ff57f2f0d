//! An active message as its handler sees it.

use rustix::time::{ClockId, clock_gettime};

use crate::base::Peer;

/// The clock on which a message is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeSource {
    /// `CLOCK_MONOTONIC`: never steps, but compares only within one host.
    Monotonic = 1,
    /// `CLOCK_REALTIME`: compares between hosts as well as they are synchronised.
    Realtime = 2,
}

impl TimeSource {
    /// The time on this clock, in nanoseconds.
    pub fn now_ns(self) -> u64 {
        let time = clock_gettime(match self {
            Self::Monotonic => ClockId::Monotonic,
            Self::Realtime => ClockId::Realtime,
        });
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    /// The label of a record on `channel` that is timed on this clock.
    pub(crate) fn label(self, channel: u8) -> u32 {
        u32::from(channel) | (self as u32) << 8
    }

    /// The timing of a message with `label` that is being handed over now.
    pub(crate) fn timing(label: u32, sent_ns: u64) -> Option<Timing> {
        let all = [Self::Monotonic, Self::Realtime];
        let clock = all.into_iter().find(|&clock| clock as u32 == label >> 8)?;
        Some(Timing { clock, sent_ns, received_ns: clock.now_ns() })
    }
}

/// When a timed message was sent and handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The clock that the sender chose.
    pub clock: TimeSource,
    /// When the send was called, on the sender's host.
    pub sent_ns: u64,
    /// When the handler was called, on this host.
    pub received_ns: u64,
}

pub(crate) enum Payload<'a> {
    /// In a ring or a packet.
    InPlace(&'a [u8]),
    /// The first bytes of a vector that the handler may swap for another.
    Landed(&'a mut Vec<u8>, usize),
}

/// An active message, borrowed from where it landed.
pub struct Message<'a> {
    pub(crate) peer: Peer,
    pub(crate) channel: u8,
    pub(crate) resent: bool,
    pub(crate) payload: Payload<'a>,
    pub(crate) timing: Option<&'a Timing>,
    pub(crate) taken: &'a mut bool,
}

impl Message<'_> {
    /// The sender.
    #[inline]
    pub fn peer(&self) -> Peer {
        self.peer
    }

    /// The channel that it was sent on.
    #[inline]
    pub fn channel(&self) -> u8 {
        self.channel
    }

    /// The payload. On shared memory it lies in the ring, where a peer that breaks the protocol could
    /// still change it: copy it before validating, if the peer is not trusted.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match &self.payload {
            Payload::InPlace(bytes) => bytes,
            Payload::Landed(bytes, len) => &bytes[..*len],
        }
    }

    /// Whether a packet of it had to be sent again, so that it may be late.
    #[inline]
    pub fn was_resent(&self) -> bool {
        self.resent
    }

    /// Its times, if it was sent with them.
    #[inline]
    pub fn timing(&self) -> Option<Timing> {
        self.timing.copied()
    }

    /// Makes `vector` the payload. A large message is not copied: the allocations change places.
    #[inline]
    pub fn move_into(self, vector: &mut Vec<u8>) {
        match self.payload {
            Payload::InPlace(bytes) => bytes.clone_into(vector),
            Payload::Landed(bytes, len) => {
                std::mem::swap(vector, bytes);
                vector.truncate(len);
            }
        }
    }

    /// Leaves the message to be offered again by a later poll, as when a reply met back-pressure.
    /// The sender's later messages on its channel wait behind it.
    #[inline]
    pub fn put_back(self) {
        *self.taken = false;
    }
}

impl std::fmt::Debug for Message<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Message")
            .field("peer", &self.peer)
            .field("channel", &self.channel)
            .field("len", &self.data().len())
            .finish_non_exhaustive()
    }
}
