//! Why a send or a receive was not accepted.

use crate::base::Failure;
use crate::memory::Buffer;

/// Why a message was not accepted. The caller still has its data.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SendError {
    /// Back-pressure: a queue on the way to the peer is full.
    #[error("a queue is full; poll the worker and try again")]
    Busy,
    /// The message is beyond the limit for its kind.
    #[error(
        "an active message of {size} bytes exceeds the limit of {limit}; \
         raise the max_message setting at both ends, or send it tagged"
    )]
    #[non_exhaustive]
    TooLarge {
        /// The message's size in bytes.
        size: usize,
        /// The largest size allowed.
        limit: usize,
    },
    /// The message is beyond the limit of its publisher.
    #[error(
        "a message of {size} bytes exceeds the limit of {limit}, a quarter of the publisher's \
         history; give the publisher a larger history"
    )]
    #[non_exhaustive]
    ExceedsHistory {
        /// The message's size in bytes.
        size: usize,
        /// The largest size allowed.
        limit: usize,
    },
    /// The arguments do not fit each other. The text says how.
    #[error("{0}")]
    Invalid(&'static str),
    /// The connection has ended, or the publisher is closed.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// The worker was inherited through a fork, or a handler or a rescue of it panicked.
    #[error(
        "the worker was inherited through a fork, or a handler or a rescue of it panicked; \
         make a new node"
    )]
    Unusable,
}

/// An operation that was not started, with the buffer that it was given.
#[derive(thiserror::Error)]
#[error("{error}")]
#[non_exhaustive]
pub struct Rejected {
    /// The reason.
    pub error: SendError,
    /// The caller's vector, or an empty one if the buffer was borrowed.
    pub buffer: Vec<u8>,
}

impl std::fmt::Debug for Rejected {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Rejected").field("error", &self.error).finish_non_exhaustive()
    }
}

impl SendError {
    #[inline(always)]
    pub(crate) fn rejecting(self, buffer: Buffer) -> Rejected {
        Rejected { error: self, buffer: buffer.into_vec() }
    }
}
