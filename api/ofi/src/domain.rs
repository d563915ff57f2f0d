//! A domain: a node, and all the objects opened on it, which name each other by key.

use std::collections::HashMap;
use std::net::IpAddr;
use std::ops::Range;
use std::sync::Arc;

use slab::Slab;
use spinwire::{Address, Node};

use crate::address_vector::AddressVector;
use crate::attributes::Attributes;
use crate::counter::Counter;
use crate::endpoint::{Endpoint, Registration};
use crate::errno::{Errno, Result, explained};
use crate::log;
use crate::naming::Place;
use crate::queue::{CompletionQueue, Entry};
use crate::sys::*;
use crate::wait_object::WaitObject;

pub struct Domain {
    pub endpoints: Slab<Endpoint>,
    pub queues: Slab<CompletionQueue>,
    pub vectors: Slab<AddressVector>,
    /// By key. Each endpoint exposes them all.
    registrations: HashMap<u64, Registration>,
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
    pub fn open(bind: Option<IpAddr>) -> Result<Self> {
        let (node, times_out) = spinwire_mpi::start_node_at(bind)?;
        let (endpoints, queues, vectors, registrations) = Default::default();
        Ok(Self { endpoints, queues, vectors, registrations, node, times_out, notices_logged: 0 })
    }

    pub fn open_endpoint(
        &mut self,
        attributes: &Attributes,
        source: Option<Place>,
    ) -> Result<usize> {
        let worker = spinwire_mpi::new_worker(&self.node)?;
        let mut endpoint = Endpoint::new(worker, attributes, self.times_out);
        if let Some(place) = source.filter(Place::has_service) {
            endpoint.listen(&place)?;
        }
        let (regions, worker) = endpoint.regions();
        self.registrations.iter().try_for_each(|(&key, what)| regions.expose(worker, key, what))?;
        self.log_notices();
        Ok(self.endpoints.insert(endpoint))
    }

    /// Dropping the result closes it, and waits until all that it accepted is delivered.
    pub fn remove_endpoint(&mut self, key: usize) -> Endpoint {
        for (_, queue) in &mut self.queues {
            queue.endpoints.retain(|&other| other != key);
        }
        let mut endpoint = self.endpoints.remove(key);
        // While it closes, another thread may close a registration.
        let (regions, worker) = endpoint.regions();
        self.registrations.keys().for_each(|&key| regions.withdraw(worker, key));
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
        let mut of_regions = self.registrations.values().flat_map(|it| &it.counter);
        refuse_if_bound(of_regions.any(|bound| Arc::ptr_eq(bound, counter)))?;
        refuse_if_bound(self.endpoints.iter().any(|(_, endpoint)| endpoint.counts_on(counter)))
    }

    pub fn register(&mut self, key: u64, registration: Registration) -> Result<()> {
        if self.registrations.contains_key(&key) {
            return Err(explained(FI_ENOKEY, "the key is in use in this domain; choose another"));
        }
        let exposed = self.endpoints.iter_mut().try_for_each(|(_, endpoint)| {
            let (regions, worker) = endpoint.regions();
            regions.expose(worker, key, &registration)
        });
        self.registrations.insert(key, registration);
        exposed.inspect_err(|_| self.deregister(key))
    }

    pub fn deregister(&mut self, key: u64) {
        self.registrations.remove(&key);
        for (regions, worker) in self.endpoints.iter_mut().map(|(_, it)| it.regions()) {
            regions.withdraw(worker, key);
        }
    }

    pub fn count_writes(&mut self, key: u64, counter: &Arc<Counter>) -> Result<()> {
        let unbound = self.registrations.get_mut(&key).filter(|it| it.counter.is_none());
        let taken = || explained(FI_EINVAL, "the region has a counter already; bind just one");
        unbound.ok_or_else(taken)?.counter = Some(counter.clone());
        self.endpoints.iter_mut().for_each(|(_, endpoint)| endpoint.regions().0.bind(key, counter));
        Ok(())
    }

    pub fn insert_address(&mut self, vector: usize, address: Address) -> Result<usize> {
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
            return self.read_in_general(key, 0..room, put);
        };
        let endpoint = &mut self.endpoints[only];
        if endpoint.has_deferred() {
            return self.read_in_general(key, 0..room, put);
        }
        // The usual case: entries go straight to the program, until one has to wait in a queue.
        let mut count = 0;
        let (work, has_deferred) = endpoint.poll_direct(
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
        if has_deferred || count == 0 && work > 0 && endpoint.take_notifications() {
            self.read_in_general(key, count..room, put)
        } else if count > 0 {
            ReadResult::Entries(count)
        } else if room == 0 {
            self.without_entries(key, work)
        } else if work > 0 {
            ReadResult::Working
        } else {
            ReadResult::Idle
        }
    }

    /// The places before `free` have their entries already.
    #[inline(never)]
    fn read_in_general(
        &mut self,
        key: usize,
        free: Range<usize>,
        mut put: impl FnMut(usize, Entry),
    ) -> ReadResult {
        let mut work = 0;
        for place in 0..self.queues[key].endpoints.len() {
            let endpoint = &mut self.endpoints[self.queues[key].endpoints[place]];
            work += endpoint.poll(&mut self.queues);
        }
        let successes = std::iter::from_fn(|| self.queues[key].pop_success());
        match free.start + free.zip(successes).map(|(place, entry)| put(place, entry)).count() {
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

    pub fn endpoints_of(&self, counter: &Arc<Counter>) -> Vec<usize> {
        self.endpoints.iter().filter(|(_, it)| it.counts_on(counter)).map(|(key, _)| key).collect()
    }

    /// Polls `endpoints`, and has their next work signal `object`. Gives the work of the polls, and
    /// whether a thread may now sleep. `is_news` says whether the program has been busy.
    pub fn arm(
        &mut self,
        endpoints: &[usize],
        object: &WaitObject,
        is_news: bool,
    ) -> Result<(usize, bool)> {
        let (mut work, mut is_armed) = (0, true);
        for &key in endpoints {
            let endpoint = &mut self.endpoints[key];
            work += endpoint.poll_thoroughly(&mut self.queues);
            is_armed &= endpoint.arm(object, is_news || work > 0)?;
        }
        Ok((work, is_armed && work == 0))
    }

    /// Polls the endpoints that `counter` counts for, and returns how much work that was.
    pub fn poll_for(&mut self, counter: &Arc<Counter>) -> usize {
        let bound = self.endpoints.iter_mut().filter(|(_, endpoint)| endpoint.counts_on(counter));
        bound.map(|(_, endpoint)| endpoint.poll(&mut self.queues)).sum()
    }
}

fn refuse_if_bound(is_bound: bool) -> Result<()> {
    if is_bound {
        return Err(explained(
            FI_EBUSY,
            "an endpoint or a region is bound to this object; close that first",
        ));
    }
    Ok(())
}
