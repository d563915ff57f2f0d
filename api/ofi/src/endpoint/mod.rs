//! An endpoint: a worker, and what it is bound to. `send`, `receive` and `progress` hold its data
//! path, and the other modules its parts, which know nothing of it.

mod acknowledged;
mod arguments;
mod completions;
mod departed;
mod multi_receive;
mod operations;
mod peers;
mod progress;
mod receive;
mod request;
mod send;

use std::collections::HashMap;
use std::sync::Arc;

use spinwire::{Address, Claim, Worker};

use self::acknowledged::Unacknowledged;
pub use self::arguments::{Destination, Filter, Kind, Options};
use self::completions::Completions;
use self::departed::Departed;
use self::multi_receive::MultiReceives;
use self::operations::Operations;
use self::peers::Peers;
use self::request::Request;
use crate::attributes::{Attributes, RECEIVE_DEFAULTS, SEND_DEFAULTS};
use crate::counter::Counter;
use crate::errno::{Errno, Result, explained};
use crate::log;
use crate::sys::*;

/// Names a folder to which each endpoint writes its counters as it closes.
const COUNTERS_VARIABLE: &str = "FI_SPINWIRE_COUNTERS_DIR";

/// Dropping it drops the worker, which delivers all that was accepted and then lets go of every buffer.
pub struct Endpoint {
    operations: Operations,
    peers: Peers,
    departed: Departed,
    completions: Completions,
    unacknowledged: Unacknowledged,
    multi: MultiReceives,
    /// Receives that name a peer which has closed. Only cancelling ends them.
    unmatchable: Vec<Request>,
    /// By the context of the peek that made them.
    claims: HashMap<usize, Claim>,
    vector: Option<usize>,
    is_directed: bool,
    is_enabled: bool,
    polls: u8,
}

impl Endpoint {
    pub fn new(mut worker: Worker, attributes: &Attributes, times_out: bool) -> Self {
        Self {
            departed: Departed::new(&mut worker),
            operations: Operations::new(worker),
            peers: Peers::new(times_out),
            completions: Completions::new(attributes),
            unacknowledged: Unacknowledged::default(),
            multi: MultiReceives::default(),
            unmatchable: Vec::new(),
            claims: HashMap::new(),
            vector: None,
            is_directed: attributes.caps & FI_DIRECTED_RECV != 0,
            is_enabled: false,
            polls: 0,
        }
    }

    pub fn address(&self) -> Address {
        self.operations.worker.address()
    }

    pub fn vector(&self) -> Option<usize> {
        self.vector
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub fn counts_on(&self, counter: &Arc<Counter>) -> bool {
        let bound = [&self.completions.send.counter, &self.completions.receive.counter];
        bound.into_iter().flatten().any(|bound| Arc::ptr_eq(bound, counter))
    }

    pub fn min_multi_receive(&mut self) -> &mut usize {
        &mut self.multi.min_free
    }

    fn check_bindable(&self, is_taken: bool) -> Result<()> {
        if self.is_enabled {
            Err(explained(FI_EOPBADSTATE, "the endpoint is enabled; bind before fi_enable"))
        } else if is_taken {
            Err(explained(FI_EINVAL, "the endpoint has such an object already; bind just one"))
        } else {
            Ok(())
        }
    }

    pub fn bind_vector(&mut self, vector: usize) -> Result<()> {
        self.check_bindable(self.vector.is_some())?;
        self.vector = Some(vector);
        Ok(())
    }

    pub fn bind_queue(&mut self, queue: usize, flags: u64) -> Result<()> {
        let is_taken =
            self.completions.directions(flags).any(|direction| direction.queue.is_some());
        self.check_bindable(is_taken)?;
        let forced_flags = if flags & FI_SELECTIVE_COMPLETION == 0 { FI_COMPLETION } else { 0 };
        self.completions.directions(flags).for_each(|direction| {
            (direction.queue, direction.forced_flags) = (Some(queue), forced_flags)
        });
        Ok(())
    }

    /// One that is bound only for reads and writes of remote memory, as MPICH's is, counts nothing.
    pub fn bind_counter(&mut self, counter: &Arc<Counter>, flags: u64) -> Result<()> {
        let is_taken =
            self.completions.directions(flags).any(|direction| direction.counter.is_some());
        self.check_bindable(is_taken)?;
        self.completions
            .directions(flags)
            .for_each(|direction| direction.counter = Some(counter.clone()));
        Ok(())
    }

    /// Returns the address vector, whose entries the endpoint must now be given.
    pub fn enable(&mut self) -> Result<usize> {
        let missing = |number, what| explained(number, format!("bind {what} before fi_enable"));
        let vector = self.vector.ok_or_else(|| missing(FI_ENOAV, "an address vector"))?;
        if self
            .completions
            .directions(FI_SEND | FI_RECV)
            .all(|direction| direction.queue.is_none() && direction.counter.is_none())
        {
            return Err(missing(FI_ENOCQ, "a completion queue"));
        }
        self.is_enabled = true;
        Ok(vector)
    }

    /// The flags of calls that take none, on the one direction that `which` names, after any `change`.
    pub fn default_flags(&mut self, which: u64, change: bool) -> Result<u64> {
        let (direction, allowed) = match which & (FI_SEND | FI_RECV) {
            FI_SEND => (&mut self.completions.send, SEND_DEFAULTS | FI_SEND),
            FI_RECV => (&mut self.completions.receive, RECEIVE_DEFAULTS | FI_RECV),
            _ => return Err(Errno(FI_EINVAL)),
        };
        if change && which & !allowed != 0 {
            return Err(Errno(FI_EBADFLAGS));
        } else if change {
            direction.default_flags = which & !(FI_SEND | FI_RECV);
        }
        Ok(direction.default_flags)
    }

    /// No contact is made. A peer that has left keeps its handle while messages of it wait.
    pub fn insert_address(&mut self, index: usize, address: &Address) -> Result<()> {
        let worker = &mut self.operations.worker;
        let mut peer = worker.peer(address)?;
        while self.departed.forget_if_spent(worker, peer) {
            peer = worker.peer(address)?;
        }
        self.peers.insert(index, *address, peer, self.departed.failure(peer));
        Ok(())
    }

    pub fn remove_address(&mut self, index: usize) {
        self.peers.remove(index);
    }

    #[cold]
    fn unknown(&self, address: fi_addr_t) -> Errno {
        if self.is_enabled {
            explained(FI_EINVAL, format!("address {address} is not in the vector; insert it first"))
        } else {
            explained(FI_EOPBADSTATE, "the endpoint is not enabled; call fi_enable first")
        }
    }

    /// Writes the worker's counters to a file of its own, if the user named a folder for that.
    pub fn save_counters(&mut self) {
        let Some(folder) = std::env::var_os(COUNTERS_VARIABLE).filter(|name| !name.is_empty())
        else {
            return;
        };
        if let Err(why) = spinwire_mpi::save_counters(&mut self.operations.worker, folder.as_ref())
        {
            log::warn(format_args!("{why}; have {COUNTERS_VARIABLE} name a writable folder"));
        }
    }
}
