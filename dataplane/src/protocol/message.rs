//! An active message as its handler sees it.

use crate::base::{Peer, Timing};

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
