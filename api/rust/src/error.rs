//! The error of every call that is not a plain send.

use crate::{
    Absence, Denial, Failure, JournalError, Operation, Rejected, SendError, SetupError, Unsent,
};

/// What went wrong. The text names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// Settings could not be read, or a node, worker or peer could not be set up.
    #[error(transparent)]
    Setup(#[from] SetupError),
    /// A connection could not be made, or ended before the call was through.
    #[error(transparent)]
    Failed(#[from] Failure),
    /// A message or an operation was not accepted, for a reason other than a failed peer.
    #[error(transparent)]
    Send(SendError),
    /// A peer did not allow an access to its memory.
    #[error(transparent)]
    Denied(#[from] Denial),
    /// The chosen key already opens a region of the worker.
    #[error(
        "the key already opens a region of this worker; choose another, or deregister that region"
    )]
    KeyInUse,
    /// The time ran out. The text says what was still awaited.
    #[error("{0}")]
    TimedOut(String),
    /// An [`Interrupter`](crate::Interrupter) ended the wait.
    #[error("the wait was interrupted at the program's request; stop, or wait again")]
    Interrupted,
    /// Some ranks did not join the job, or did not reach a barrier.
    #[error(transparent)]
    Absent(#[from] Absence),
    /// A blocking send met back-pressure until its time ran out. Nothing was sent.
    #[error(
        "the peer had no room for the message in time, so it was not sent; check that it polls"
    )]
    NotSent(Rejected),
    /// A blocking send, or a receive that was interrupted, is still under way, and will have a completion.
    #[error(
        "the message is still under way; check that the peer runs and receives, and wait for the operation"
    )]
    Unfinished(Operation),
    /// The operation was collected already, or is another worker's.
    #[error("the operation was collected already, or is another worker's; wait for each just once")]
    UnknownOperation,
    /// A host name or port could not be turned into an address.
    #[error("cannot resolve the address: {0}; give it as host:port, with a host that can be found")]
    Resolve(std::io::Error),
    /// A thread could not be pinned to a core.
    #[error(
        "core {core} is not one that this process may use; choose from {allowed:?}, or widen its CPU set"
    )]
    #[non_exhaustive]
    Core {
        /// The core that was asked for.
        core: usize,
        /// The cores that the process may use.
        allowed: Vec<usize>,
    },
    /// A poller's thread could not be started.
    #[error("cannot start a poller's thread: {0}; check the limit on processes with `ulimit -u`")]
    Thread(std::io::Error),
    /// A worker's [descriptor](crate::Worker::descriptor), or the thread behind it, could not be made.
    #[error("cannot make a descriptor to wait on: {0}; check `ulimit -n` and `ulimit -u`")]
    Descriptor(std::io::Error),
}

impl From<SendError> for Error {
    fn from(error: SendError) -> Self {
        match error {
            SendError::Failed(failure) => Self::Failed(failure),
            other => Self::Send(other),
        }
    }
}

impl From<JournalError> for Error {
    fn from(error: JournalError) -> Self {
        Self::Setup(error.into())
    }
}

impl From<Rejected> for Error {
    fn from(rejected: Rejected) -> Self {
        rejected.error.into()
    }
}

impl From<Unsent> for Error {
    fn from(unsent: Unsent) -> Self {
        unsent.error.into()
    }
}
