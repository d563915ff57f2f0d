//! Spinwire as a `pml` component of Open MPI: the layer that carries its point-to-point messages.
//!
//! A process has one worker. An MPI message is a tagged message whose context is the communicator's
//! id and whose immediate data is the sender's rank, so the worker does all the matching. [`ffi`] turns
//! Open MPI's calls and pointers into safe values; the other modules hold the rules.
#![cfg(open_mpi)]

mod endpoint;
#[allow(unsafe_code)]
mod ffi;
mod peers;
mod progress;
mod receive;
mod send;

/// An MPI error class, or one of Open MPI's own codes.
#[derive(Clone, Copy)]
struct Error(std::ffi::c_int);

type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// MPI will show only the number, so the cause is printed.
    #[cold]
    fn fatal(cause: impl std::fmt::Display) -> Self {
        spinwire_mpi::fatal(cause);
        Self(ffi::sys::MPI_ERR_OTHER)
    }
}
