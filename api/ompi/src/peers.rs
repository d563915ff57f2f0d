//! The peer of each process, and how the connections that have ended did so.

use std::collections::HashMap;
use std::ffi::c_int;
use std::sync::Once;
use std::time::Duration;

use spinwire::{Address, Cause, Event, Failure, Peer, Selector, SendError, Worker};

use crate::ffi::sys::{MPI_ERR_RANK, UNREACHABLE};
use crate::ffi::{Communicator, Process};
use crate::{Error, Result, endpoint};

/// No communicator has it.
const UNUSED_CONTEXT: u32 = i32::MAX as u32;
/// A job's status is that of the first rank which its launcher sees fail. So a rank that learns of another's
/// failure waits this long before it makes an error of that.
const HEAD_START: Duration = Duration::from_secs(1);

#[inline(always)]
pub fn of_rank(communicator: Communicator, rank: c_int) -> Result<Peer> {
    communicator.peer(rank).map_or_else(|| look_up(communicator, rank), Ok)
}

#[cold]
fn look_up(communicator: Communicator, rank: c_int) -> Result<Peer> {
    let peer = meet(communicator.process(rank).ok_or(Error(MPI_ERR_RANK))?)?;
    communicator.note_peer(rank, peer);
    Ok(peer)
}

/// No contact is made.
pub fn meet(process: Process) -> Result<Peer> {
    let name @ (job, rank) = process.name();
    if let Some(peer) = endpoint::with(|it| it.peers.by_name.get(&name).copied()) {
        return Ok(peer);
    }
    let address = process.address().ok_or_else(|| {
        spinwire_mpi::fatal(format_args!(
            "rank {rank} of job {job} has published no address; start every rank with OMPI_MCA_pml=spinwire"
        ));
        Error(UNREACHABLE)
    })?;
    endpoint::with(|endpoint| {
        let peer = endpoint.worker.peer(&address).map_err(Error::fatal)?;
        endpoint.peers.by_name.insert(name, peer);
        endpoint.peers.known.entry(peer).or_default().address = Some(address);
        Ok(peer)
    })
}

#[derive(Default)]
struct Known {
    address: Option<Address>,
    was_up: bool,
    is_watched: bool,
    /// How its connection ended. The worker forgets that once another peer has the handle's slot.
    failure: Option<Failure>,
    /// Whether it closed, or was gone before any contact and may have.
    is_orderly: bool,
}

pub struct Peers {
    by_name: HashMap<(u32, u32), Peer>,
    known: HashMap<Peer, Known>,
    /// Whether the user has set a timeout.
    times_out: bool,
    /// Whether a failure has put messages in doubt. Their sends may have returned long ago.
    pub has_lost_messages: bool,
}

impl Peers {
    pub fn new(worker: &mut Worker, times_out: bool) -> Self {
        // A receive may name a sender that has left before its address is looked up.
        worker.remember_ended();
        Self { by_name: HashMap::new(), known: HashMap::new(), times_out, has_lost_messages: false }
    }

    pub fn read_events(&mut self, worker: &mut Worker) {
        while let Some(event) = worker.next_event() {
            match event {
                Event::Up { peer, .. } => self.known.entry(peer).or_default().was_up = true,
                Event::Down { peer, failure, handled, sent, .. } => {
                    let known = self.known.entry(peer).or_default();
                    let is_absent = matches!(failure.cause(), Cause::Dead | Cause::Restarted)
                        && !(known.was_up || self.times_out)
                        && known.address.is_some_and(|address| !worker.has_died(&address));
                    known.is_orderly = is_absent || failure.cause() == Cause::Closed;
                    known.failure = Some(failure.clone());
                    if handled < sent && failure.cause() != Cause::Closed {
                        self.report(&failure);
                        self.has_lost_messages = true;
                    }
                }
                Event::UnexpectedFull { setting, .. } => spinwire_mpi::report_full(setting),
                _ => {}
            }
        }
    }

    /// What ends a receive that names `peer`, which the worker has ended with `failure`. Receives
    /// outlive a peer that leaves in good order, so that the program can cancel them.
    pub fn unless_orderly(&self, peer: Peer, failure: Failure) -> Option<Failure> {
        match self.known.get(&peer).filter(|known| known.failure.is_some()) {
            Some(known) => known.failure.clone().filter(|_| !known.is_orderly),
            None => (failure.cause() != Cause::Closed).then_some(failure),
        }
    }

    /// For a probe that names `peer` and finds nothing: fails if that is because the peer has.
    pub fn watch(&mut self, worker: &mut Worker, peer: Peer) -> Result<()> {
        let known = self.known.entry(peer).or_default();
        if !known.is_watched {
            // The worker watches only the peers that its receives name.
            let nothing = Selector::new(0).context(UNUSED_CONTEXT).source(peer);
            known.is_watched = worker.post_receive(nothing, Vec::new()).is_ok();
        }
        known
            .failure
            .as_ref()
            .filter(|_| !known.is_orderly)
            .cloned()
            .map_or(Ok(()), |it| Err(self.report(&it)))
    }

    /// Why a send to `peer` was refused.
    pub fn explain(&self, peer: Peer, error: SendError) -> Error {
        match (self.known.get(&peer).and_then(|known| known.failure.as_ref()), &error) {
            (Some(failure), _) | (None, SendError::Failed(failure)) => self.report(failure),
            (None, _) => Error::fatal(error),
        }
    }

    /// Prints why a connection has ended, for the error that a call is to return.
    #[cold]
    pub fn report(&self, failure: &Failure) -> Error {
        static WAITED: Once = Once::new();
        let has_it =
            |peer| self.known.get(peer).is_some_and(|it| it.failure.as_ref() == Some(failure));
        let error = match self.by_name.iter().find(|(_, peer)| has_it(*peer)) {
            Some(((_, rank), _)) => Error::fatal(format_args!("rank {rank}: {failure}")),
            None => Error::fatal(failure),
        };
        if matches!(failure.cause(), Cause::Dead | Cause::Dropped) {
            WAITED.call_once(|| std::thread::sleep(HEAD_START));
        }
        error
    }
}
