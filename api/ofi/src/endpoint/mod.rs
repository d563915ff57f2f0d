//! An endpoint: a worker, and what it is bound to. `send`, `receive`, `access` and `progress` hold
//! its data path, and the other modules its parts, which know nothing of it.

mod access;
mod acknowledged;
mod arguments;
mod completions;
mod departed;
mod multi_receive;
mod operations;
mod peers;
mod progress;
mod receive;
mod regions;
mod request;
mod send;

use std::collections::HashMap;
use std::sync::Arc;

use spinwire::{Address, Claim, Worker};

pub use self::access::{Access, Target};
use self::acknowledged::Unacknowledged;
pub use self::arguments::{Destination, Filter, Kind, Options};
use self::completions::Completions;
use self::departed::Departed;
use self::multi_receive::MultiReceives;
use self::operations::Operations;
use self::peers::Peers;
use self::regions::Regions;
pub use self::regions::Registration;
use self::request::Request;
use crate::attributes::{Attributes, RECEIVE_DEFAULTS, SEND_DEFAULTS};
use crate::counter::Counter;
use crate::errno::{Errno, Result, explained};
use crate::log;
use crate::naming::{Listener, Place};
use crate::sys::*;

/// Names a folder to which each endpoint writes its counters as it closes.
const COUNTERS_VARIABLE: &str = "FI_SPINWIRE_COUNTERS_DIR";

/// Dropping it drops the worker, which delivers all that was accepted and then lets go of every buffer.
pub struct Endpoint {
    listener: Option<Listener>,
    operations: Operations,
    peers: Peers,
    departed: Departed,
    completions: Completions,
    unacknowledged: Unacknowledged,
    multi: MultiReceives,
    regions: Regions,
    /// Receives that name a peer which has closed. Only cancelling ends them.
    unmatchable: Vec<Request>,
    /// By the context of the peek that made them.
    claims: HashMap<usize, Claim>,
    vector: Option<usize>,
    /// Those of `FI_SEND` and `FI_RECV` that it has operations for.
    directions: u64,
    is_directed: bool,
    is_enabled: bool,
    polls: u8,
}

impl Endpoint {
    pub fn new(mut worker: Worker, attributes: &Attributes, times_out: bool) -> Self {
        Self {
            listener: None,
            departed: Departed::new(&mut worker),
            regions: Regions::new(&mut worker, attributes.caps),
            operations: Operations::new(worker),
            peers: Peers::new(times_out),
            completions: Completions::new(attributes),
            unacknowledged: Unacknowledged::default(),
            multi: MultiReceives::default(),
            unmatchable: Vec::new(),
            claims: HashMap::new(),
            vector: None,
            directions: attributes.directions(),
            is_directed: attributes.caps & FI_DIRECTED_RECV != 0,
            is_enabled: false,
            polls: 0,
        }
    }

    pub fn address(&self) -> Address {
        self.operations.worker.address()
    }

    pub fn listen(&mut self, place: &Place) -> Result<()> {
        self.listener = Some(Listener::start(place, self.address())?);
        Ok(())
    }

    pub fn vector(&self) -> Option<usize> {
        self.vector
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    pub fn counts_on(&self, counter: &Arc<Counter>) -> bool {
        let Completions { send, receive, reads, writes, .. } = &self.completions;
        let mut bound = [&send.counter, &receive.counter, reads, writes].into_iter().flatten();
        bound.any(|bound| Arc::ptr_eq(bound, counter)) || self.regions.counts_on(counter)
    }

    pub fn regions(&mut self) -> (&mut Regions, &mut Worker) {
        (&mut self.regions, &mut self.operations.worker)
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

    pub fn bind_counter(&mut self, counter: &Arc<Counter>, flags: u64) -> Result<()> {
        let is_taken = self.counters(flags).any(|bound| bound.is_some());
        self.check_bindable(is_taken)?;
        self.counters(flags).for_each(|bound| *bound = Some(counter.clone()));
        Ok(())
    }

    fn counters(&mut self, flags: u64) -> impl Iterator<Item = &mut Option<Arc<Counter>>> {
        let Completions { send, receive, reads, writes, .. } = &mut self.completions;
        let all = [
            (FI_SEND, &mut send.counter),
            (FI_RECV, &mut receive.counter),
            (FI_READ, reads),
            (FI_WRITE, writes),
            (FI_REMOTE_READ, &mut self.regions.reads),
            (FI_REMOTE_WRITE, &mut self.regions.writes),
        ];
        all.into_iter().filter(move |(flag, _)| flags & flag != 0).map(|(_, it)| it)
    }

    /// Returns the address vector, whose entries the endpoint must now be given.
    pub fn enable(&mut self) -> Result<usize> {
        let missing = |number, what| explained(number, format!("bind {what} before fi_enable"));
        let vector = self.vector.ok_or_else(|| missing(FI_ENOAV, "an address vector"))?;
        let mut used = self.completions.directions(self.directions);
        if used.any(|direction| direction.queue.is_none() && direction.counter.is_none()) {
            return Err(missing(FI_ENOCQ, "a completion queue for each direction in the caps"));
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
