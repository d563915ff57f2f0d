//! The process's worker, and what the component keeps beside it.

use std::collections::VecDeque;

use spinwire::{Completion, Operation, Outcome, Status, Worker};

use crate::Error;
use crate::ffi::sys::{MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_ERR_TRUNCATE, ompi_status_public_t};
use crate::ffi::{Active, Shared};
use crate::peers::Peers;
use crate::send::Backlog;

static ENDPOINT: Shared<Option<Endpoint>> = Shared::new(None);

pub struct Endpoint {
    pub worker: Worker,
    pub peers: Peers,
    pub backlog: Backlog,
    /// Operations that have ended, and whose requests cannot be completed in the middle of a poll.
    pub ended: VecDeque<Completion>,
    /// Receives that name a peer which has closed. Only cancelling ends them.
    pub unmatchable: Vec<(Operation, Active)>,
    pub polls: u8,
}

impl Endpoint {
    pub fn open() -> Result<Self, spinwire::Error> {
        let (node, times_out) = spinwire_mpi::start_node()?;
        let mut worker = spinwire_mpi::new_worker(&node)?;
        let peers = Peers::new(&mut worker, times_out);
        let (backlog, ended, unmatchable) = Default::default();
        Ok(Self { worker, peers, backlog, ended, unmatchable, polls: 0 })
    }

    /// The request of an operation that has ended, with its status, unless it is to stay under way.
    pub fn resolve(&mut self, completion: Completion) -> Option<(Active, ompi_status_public_t)> {
        let active = Active::of(&completion)?;
        let status = match completion.outcome {
            Outcome::Sent => EMPTY,
            Outcome::Received(status) => status_of(status),
            Outcome::Truncated(status) => ompi_status_public_t {
                MPI_ERROR: MPI_ERR_TRUNCATE,
                _ucount: completion.buffer_len,
                ..status_of(status)
            },
            Outcome::Failed(failure) => {
                self.peers.read_events(&mut self.worker);
                let failure = match active.source(completion.operation) {
                    Some(source) => self.peers.unless_orderly(source, failure),
                    None => Some(failure),
                };
                let Some(failure) = failure else {
                    self.unmatchable.push((completion.operation, active));
                    return None;
                };
                failed(self.peers.report(&failure))
            }
            _ => CANCELLED,
        };
        Some((active, status))
    }
}

/// Returns the endpoint that was there.
pub fn install(endpoint: Option<Endpoint>) -> Option<Endpoint> {
    ENDPOINT.with(|place| std::mem::replace(place, endpoint))
}

/// `work` must not complete or drop a request, as either may call the component again.
#[inline(always)]
pub fn with<R>(work: impl FnOnce(&mut Endpoint) -> R) -> R {
    if_open(work)
        .expect("Open MPI sends and receives only between the component's start and its end")
}

/// Open MPI goes on polling for a while after it has ended the component.
#[inline(always)]
pub fn if_open<R>(work: impl FnOnce(&mut Endpoint) -> R) -> Option<R> {
    ENDPOINT.with(
        #[inline(always)]
        |endpoint| Some(work(endpoint.as_mut()?)),
    )
}

/// The status of a send.
pub const EMPTY: ompi_status_public_t = ompi_status_public_t {
    MPI_SOURCE: MPI_ANY_SOURCE,
    MPI_TAG: MPI_ANY_TAG,
    MPI_ERROR: 0,
    _cancelled: 0,
    _ucount: 0,
};

pub const CANCELLED: ompi_status_public_t = ompi_status_public_t { _cancelled: 1, ..EMPTY };

pub fn failed(Error(code): Error) -> ompi_status_public_t {
    ompi_status_public_t { MPI_ERROR: code, ..EMPTY }
}

#[inline(always)]
pub fn status_of(Status { tag, immediate, len, .. }: Status) -> ompi_status_public_t {
    ompi_status_public_t {
        MPI_SOURCE: immediate as i32,
        MPI_TAG: tag as i32,
        _ucount: len,
        ..EMPTY
    }
}
