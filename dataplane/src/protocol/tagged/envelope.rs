//! How tagged messages are addressed, selected and described.

use std::sync::Arc;

use crossbeam_queue::SegQueue;

use super::matching::Pattern;
use crate::base::Peer;
use crate::protocol::Operation;

/// What a tagged message is sent with. A plain `u64` converts into one with that tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Envelope {
    pub(crate) context: u32,
    pub(crate) tag: u64,
    pub(crate) immediate: u64,
    pub(crate) synchronous: bool,
}

impl Envelope {
    /// `tag` in context 0.
    #[inline]
    pub const fn new(tag: u64) -> Self {
        Self { context: 0, tag, immediate: 0, synchronous: false }
    }

    /// Only receives in the same context match, as with an MPI communicator.
    #[inline]
    pub const fn context(self, context: u32) -> Self {
        Self { context, ..self }
    }

    /// Data that the receiver sees in its [`Status`], and that plays no part in matching.
    #[inline]
    pub const fn immediate(self, immediate: u64) -> Self {
        Self { immediate, ..self }
    }

    /// A posted send completes only once a receive has matched it.
    #[inline]
    pub const fn synchronous(self) -> Self {
        Self { synchronous: true, ..self }
    }
}

impl From<u64> for Envelope {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}

/// Which tagged messages a receive takes. A plain `u64` converts into one for that tag.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Selector(pub(crate) Pattern);

impl Selector {
    /// Exactly `tag`, from any source, in context 0.
    #[inline]
    pub const fn new(tag: u64) -> Self {
        Self(Pattern { context: 0, source: Peer::NOBODY, tag, ignore: 0 })
    }

    /// Any tag, from any source, in context 0.
    #[inline]
    pub const fn any() -> Self {
        Self::new(0).ignore(u64::MAX)
    }

    /// Only messages from `peer`. The receive fails if that peer does.
    #[inline]
    pub const fn source(self, peer: Peer) -> Self {
        Self(Pattern { source: peer, ..self.0 })
    }

    /// The bits of the tag that are set in `mask` are not compared.
    #[inline]
    pub const fn ignore(self, mask: u64) -> Self {
        Self(Pattern { ignore: mask, ..self.0 })
    }

    /// Only messages sent in `context`.
    #[inline]
    pub const fn context(self, context: u32) -> Self {
        Self(Pattern { context, ..self.0 })
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::new(tag)
    }
}

/// A tagged message that has arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The sender.
    pub source: Peer,
    /// The whole tag, ignored bits included.
    pub tag: u64,
    /// The sender's immediate data.
    pub immediate: u64,
    /// The message's true length, even if it was truncated.
    pub len: usize,
}

/// A message taken out of matching, which only its holder can receive. Dropping it discards the
/// message, and a sender that waits for it goes on.
#[derive(Debug)]
#[must_use = "dropping a claim discards its message"]
pub struct Claim {
    pub(super) operation: Operation,
    pub(super) status: Status,
    /// Its worker's, until it is received.
    pub(super) dropped: Option<DroppedClaims>,
}

/// A claim can be dropped on any thread, so it leaves word here.
pub(super) type DroppedClaims = Arc<SegQueue<(Operation, Status)>>;

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(dropped) = &self.dropped {
            dropped.push((self.operation, self.status));
        }
    }
}

impl Claim {
    /// The message that was claimed.
    pub fn status(&self) -> Status {
        self.status
    }
}
