//! A domain: a node, and all the objects opened on it, which name each other by key.

use std::sync::Arc;

use slab::Slab;
use spinwire::{Address, Node};

use crate::address_vector::AddressVector;
use crate::attributes::Attributes;
use crate::counter::Counter;
use crate::endpoint::Endpoint;
use crate::errno::{Errno, Result, explained};
use crate::log;
use crate::queue::{CompletionQueue, Entry};
use crate::sys::*;

pub struct Domain {
    pub endpoints: Slab<Endpoint>,
    pub queues: Slab<CompletionQueue>,
    pub vectors: Slab<AddressVector>,
    node: Node,
    times_out: bool,
    notices_logged: usize,
}

/// What a read of a completion queue came to.
pub enum ReadResult {
    Entries(usize),
    ErrorNext,
    /// No entry, though messages are moving.
    Working,
    Idle,
}

impl Domain {
    pub fn open() -> Result<Self> {
        let (node, times_out) = spinwire_mpi::start_node()?;
        let (endpoints, queues, vectors) = Default::default();
        Ok(Self { endpoints, queues, vectors, node, times_out, notices_logged: 0 })
    }

    pub fn open_endpoint(&mut self, attributes: &Attributes) -> Result<usize> {
        let endpoint = Endpoint::new(self.node.worker()?, attributes, self.times_out);
        self.log_notices();
        Ok(self.endpoints.insert(endpoint))
    }

    /// Dropping the result closes it, and waits until all that it accepted is delivered.
    pub fn remove_endpoint(&mut self, key: usize) -> Endpoint {
        for (_, queue) in &mut self.queues {
            queue.endpoints.retain(|&other| other != key);
        }
        let mut endpoint = self.endpoints.remove(key);
        endpoint.save_counters();
        self.log_notices();
        endpoint
    }

    fn log_notices(&mut self) {
        let notices = self.node.notices();
        notices.iter().skip(self.notices_logged).for_each(log::warn);
        self.notices_logged = notices.len();
    }

    pub fn bind_queue(&mut self, endpoint: usize, queue: usize, flags: u64) -> Result<()> {
        self.endpoints[endpoint].bind_queue(queue, flags)?;
        let endpoints = &mut self.queues[queue].endpoints;
        if !endpoints.contains(&endpoint) {
            endpoints.push(endpoint);
        }
        Ok(())
    }

    pub fn enable(&mut self, key: usize) -> Result<()> {
        let endpoint = &mut self.endpoints[key];
        let vector = endpoint.enable()?;
        self.vectors[vector]
            .iter()
            .try_for_each(|(index, address)| endpoint.insert_address(index, address))
    }

    pub fn close_queue(&mut self, key: usize) -> Result<()> {
        refuse_if_bound(!self.queues[key].endpoints.is_empty())?;
        self.queues.remove(key);
        Ok(())
    }

    pub fn close_vector(&mut self, key: usize) -> Result<()> {
        refuse_if_bound(self.endpoints.iter().any(|(_, endpoint)| endpoint.vector() == Some(key)))?;
        self.vectors.remove(key);
        Ok(())
    }

    pub fn close_counter(&self, counter: &Arc<Counter>) -> Result<()> {
        refuse_if_bound(self.endpoints.iter().any(|(_, endpoint)| endpoint.counts_on(counter)))
    }

    pub fn insert_address(&mut self, vector: usize, bytes: &[u8]) -> Result<usize> {
        let address = Address::from_bytes(bytes).map_err(spinwire::Error::from)?;
        let index = self.vectors[vector].insert(address);
        let inserted =
            self.users(vector).try_for_each(|endpoint| endpoint.insert_address(index, &address));
        inserted.map(|()| index).or_else(|error| self.remove_address(vector, index).and(Err(error)))
    }

    pub fn remove_address(&mut self, vector: usize, index: usize) -> Result<()> {
        self.vectors[vector].remove(index).ok_or(Errno(FI_EINVAL))?;
        self.users(vector).for_each(|endpoint| endpoint.remove_address(index));
        Ok(())
    }

    fn users(&mut self, vector: usize) -> impl Iterator<Item = &mut Endpoint> {
        let endpoints = self.endpoints.iter_mut().map(|(_, endpoint)| endpoint);
        endpoints.filter(move |endpoint| endpoint.is_enabled() && endpoint.vector() == Some(vector))
    }

    /// Gives `put` up to `room` successes of a queue, each with its place.
    #[inline(always)]
    pub fn read(
        &mut self,
        key: usize,
        room: usize,
        mut put: impl FnMut(usize, Entry),
    ) -> ReadResult {
        let queue = &self.queues[key];
        let (&[only], true) = (&queue.endpoints[..], queue.is_empty()) else {
            return self.read_in_general(key, room, put);
        };
        let endpoint = &mut self.endpoints[only];
        if endpoint.has_deferred() {
            return self.read_in_general(key, room, put);
        }
        // The usual case: entries go straight to the program, until one has to wait in a queue.
        let mut count = 0;
        let work = endpoint.poll_direct(
            #[inline(always)]
            |to, entry| {
                if to == key && count < room {
                    put(count, entry);
                    count += 1;
                } else {
                    std::hint::cold_path();
                    self.queues[to].push(entry, None);
                }
            },
        );
        if count > 0 {
            ReadResult::Entries(count)
        } else if endpoint.has_deferred() {
            self.read_in_general(key, room, put)
        } else if room == 0 {
            self.without_entries(key, work)
        } else if work > 0 {
            ReadResult::Working
        } else {
            ReadResult::Idle
        }
    }

    #[inline(never)]
    fn read_in_general(
        &mut self,
        key: usize,
        room: usize,
        mut put: impl FnMut(usize, Entry),
    ) -> ReadResult {
        let mut work = 0;
        for place in 0..self.queues[key].endpoints.len() {
            let endpoint = &mut self.endpoints[self.queues[key].endpoints[place]];
            work += endpoint.poll(&mut self.queues);
        }
        let successes = std::iter::from_fn(|| self.queues[key].pop_success()).take(room);
        match successes.enumerate().map(|(place, entry)| put(place, entry)).count() {
            0 => self.without_entries(key, work),
            count => ReadResult::Entries(count),
        }
    }

    #[cold]
    fn without_entries(&self, key: usize, work: usize) -> ReadResult {
        match self.queues[key].has_error_next() {
            Some(true) => ReadResult::ErrorNext,
            // The program asked for none.
            Some(false) => ReadResult::Entries(0),
            None if work > 0 => ReadResult::Working,
            None => ReadResult::Idle,
        }
    }

    /// Polls the endpoints that `counter` counts for, and returns how much work that was.
    pub fn poll_for(&mut self, counter: &Arc<Counter>) -> usize {
        let bound = self.endpoints.iter_mut().filter(|(_, endpoint)| endpoint.counts_on(counter));
        bound.map(|(_, endpoint)| endpoint.poll(&mut self.queues)).sum()
    }
}

fn refuse_if_bound(is_bound: bool) -> Result<()> {
    if is_bound {
        return Err(explained(FI_EBUSY, "an endpoint is bound to this object; close that first"));
    }
    Ok(())
}
