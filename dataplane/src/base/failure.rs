//! Why a connection ended.

use std::sync::Arc;

/// The kind of a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Cause {
    /// One end closed the connection in good order.
    Closed,
    /// This end aborted the connection.
    Aborted,
    /// The peer aborted the connection, or had declared this end dead.
    Dropped,
    /// The peer's process is gone, or was silent for the whole peer timeout.
    Dead,
    /// Another process now answers at the peer's address.
    Restarted,
    /// The peer's process answers, but data does not get through on any rail.
    Unreachable,
    /// The two ends could not agree on a key, a protocol version, a link or a subscriber's start.
    Refused,
    /// The peer sent something that the protocol does not allow.
    Protocol,
    /// A publisher of the same name has taken over, with a later term or after a restart.
    Superseded,
    /// The publisher's journal lacks messages that this subscriber has had from an earlier publisher.
    Diverged,
    /// A journal cannot be written.
    Storage,
}

/// Why a connection ended or could not be made. Its text names the peer, the cause and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", .0.1)]
// One word, so that the results of sends and receives hold no odd bytes: moving those defeats store
// forwarding, and the core then waits for the ring's cache line at every send.
pub struct Failure(Arc<(Cause, String)>);

/// Not a method, since the `spinwire` crate exports [`Failure`] with all of those.
pub fn new_failure(cause: Cause, text: impl Into<String>) -> Failure {
    Failure(Arc::new((cause, text.into())))
}

impl Failure {
    /// The kind of failure, for programs to act on.
    pub fn cause(&self) -> Cause {
        self.0.0
    }
}
