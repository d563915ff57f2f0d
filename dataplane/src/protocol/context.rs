//! What the protocols of all of a worker's peers share.

use super::event::Events;
use super::quarantine::Quarantine;
use super::rma::{Regions, Unreported};
use super::{Event, Operations, SendError};
use crate::base::Counter;
use crate::conduit::Io;
use crate::memory::{Budget, Reads};

pub struct Context {
    pub io: Io,
    /// Declared, and so dropped, before the buffers that it has registered.
    pub reads: Reads,
    pub operations: Operations,
    pub events: Events,
    /// Copies of large messages that wait for their receivers.
    pub copies: Budget,
    /// Room for large active messages that are arriving.
    pub landings: Budget,
    /// Bytes in every endpoint's backlog, and in every inbox.
    pub backlog_bytes: usize,
    pub deferred_bytes: usize,
    pub quarantine: Quarantine,
    pub regions: Regions,
    pub unreported: Unreported,
}

impl Context {
    pub fn new(io: Io) -> Self {
        Self {
            reads: Reads::default(),
            operations: Operations::default(),
            events: Events::default(),
            copies: Budget::new(io.limits.copy_bytes),
            landings: Budget::new(io.limits.copy_bytes),
            backlog_bytes: 0,
            deferred_bytes: 0,
            quarantine: Quarantine::default(),
            regions: Regions::default(),
            unreported: Unreported::default(),
            io,
        }
    }

    pub fn announce(&mut self, event: Event) {
        self.events.push(event, &self.io.counters);
    }

    #[cold]
    pub fn busy(&self) -> SendError {
        self.io.counters.bump(Counter::SendsRefused);
        SendError::Busy
    }

    /// Whether every bounded resource is back, as it must be once no peer or operation is left.
    pub fn is_whole(&self) -> bool {
        let budgets = [&self.copies, &self.landings].map(|it| it.used() + it.overdrawn());
        self.io.network.is_whole()
            && self.operations.is_empty()
            && budgets == [0, 0]
            && self.backlog_bytes + self.deferred_bytes == 0
    }
}
