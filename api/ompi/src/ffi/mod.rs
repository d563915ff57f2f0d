//! Open MPI's objects behind safe types, and the functions that it calls.

mod calls;
mod communicator;
mod component;
mod data;
mod message;
mod object;
mod request;
mod shared;

pub use communicator::{Communicator, Process};
pub use data::{Data, Span, Staging};
pub use message::Message;
pub use request::{Active, Call, Request};
pub use shared::{Shared, uses_threads};

/// Open MPI's types, constants and functions, and those of `macros.h`.
#[allow(warnings, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
pub mod sys {
    include!(concat!(env!("OUT_DIR"), "/open_mpi.rs"));
}

/// Polls all of Open MPI, and so this component too.
pub fn progress_all() {
    // SAFETY: it may be called at any time.
    unsafe { sys::opal_progress() };
}

/// Ends the job, for an error that no call can return.
pub fn abort_job() {
    // SAFETY: the world communicator is a static.
    unsafe { sys::ompi_mpi_abort((&raw mut sys::ompi_mpi_comm_world).cast(), sys::MPI_ERR_OTHER) };
}
