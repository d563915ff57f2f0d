//! The address vector as one endpoint knows it, and which of its peers have failed.

use std::collections::HashSet;

use spinwire::{Address, Cause, Event, Failure, Peer, SendError, Worker};

use crate::log;
use crate::sys::*;

pub struct Known {
    pub peer: Peer,
    /// The number of the last message that was sent to it without a completion.
    pub last_injected: u64,
    /// How its connection ended. The worker forgets that once another peer has the handle's slot.
    pub failure: Option<Failure>,
    pub is_watched: bool,
}

impl Known {
    #[cold]
    pub fn explain(&self, error: SendError) -> SendError {
        self.failure.clone().map_or(error, SendError::Failed)
    }
}

pub struct Peers {
    /// By `fi_addr_t`. Empty until the endpoint is enabled.
    known: Vec<Option<Known>>,
    /// The same, apart so that those stay dense in the cache.
    addresses: Vec<Option<Address>>,
    connected: HashSet<Peer>,
    /// Of those that were gone before any contact, and may have closed in good order.
    absent: Vec<(Peer, Failure)>,
    /// Whether the user has set a timeout.
    times_out: bool,
}

impl Peers {
    pub fn new(times_out: bool) -> Self {
        let (known, addresses, connected, absent) = Default::default();
        Self { known, addresses, connected, absent, times_out }
    }

    pub fn insert(&mut self, index: usize, address: Address, peer: Peer, failure: Option<Failure>) {
        self.known.resize_with(self.known.len().max(index + 1), || None);
        self.addresses.resize(self.known.len(), None);
        self.addresses[index] = Some(address);
        self.known[index] = Some(Known { peer, last_injected: 0, failure, is_watched: false });
    }

    pub fn remove(&mut self, index: usize) {
        if let Some(removed) = self.known.get_mut(index).and_then(Option::take)
            && !self.known.iter().flatten().any(|it| it.peer == removed.peer)
        {
            self.absent.retain(|(peer, _)| *peer != removed.peer);
        }
    }

    #[inline(always)]
    pub fn get(&mut self, address: fi_addr_t) -> Option<&mut Known> {
        self.known.get_mut(address as usize)?.as_mut()
    }

    /// Whether receives that name a peer outlive this end of its connection.
    pub fn is_orderly(&self, failure: &Failure) -> bool {
        failure.cause() == Cause::Closed || self.absent.iter().any(|(_, it)| it == failure)
    }

    /// What ends the receives that name `address` and match nothing.
    pub fn failure(&self, address: fi_addr_t) -> Option<Failure> {
        let known = self.known.get(address as usize)?.as_ref()?;
        known.failure.clone().filter(|failure| !self.is_orderly(failure))
    }

    /// Returns the failure if it puts injected messages in doubt.
    pub fn note(&mut self, event: Event, worker: &Worker) -> Option<Failure> {
        let (peer, failure, handled) = match event {
            Event::Down { peer, failure, handled, .. } => (peer, failure, handled),
            Event::Up { peer, .. } => {
                self.connected.insert(peer);
                return None;
            }
            _ => return None,
        };
        let was_connected = self.connected.remove(&peer);
        let is_gone = matches!(failure.cause(), Cause::Dead | Cause::Restarted);
        let is_absent = is_gone && !was_connected && !self.times_out;
        let (mut last_injected, mut its_address) = (None, None);
        for (known, address) in self.known.iter_mut().zip(&self.addresses) {
            let Some(known) = known.as_mut().filter(|it| it.peer == peer) else { continue };
            its_address = address.as_ref();
            known.failure = Some(failure.clone());
            last_injected = last_injected.max(Some(known.last_injected));
        }
        if failure.cause() != Cause::Closed {
            log::warn(&failure);
        }
        if is_absent && its_address.is_some_and(|address| !worker.has_died(address)) {
            self.absent.push((peer, failure.clone()));
        }
        (last_injected? > handled).then_some(failure)
    }
}
