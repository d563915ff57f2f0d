//! One end of a reliable connection, which is either here or away with a helper thread.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, TryRecvError};

use super::reader::Slot;
use super::{Outbox, SLOTS};
use crate::base::{Counter, Nanos, Peer};
use crate::conduit::Io;
use crate::link::verbs::{CallError, ReliablePair, Role};
use crate::wire::{Kind, PairTerms, PartRequest};

/// A queue pair that a helper thread is making or connecting.
pub type Job = Receiver<Result<ReliablePair, CallError>>;

/// Why a connection is given up: a call, or else a READ that failed or a part that cannot be lent.
pub type Fault = Option<CallError>;

/// Each rail and direction has its own, so the two ends never race to open one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub peer: Peer,
    pub role: Role,
    pub rail: u8,
    pub port: usize,
}

pub struct Pair {
    pub place: Place,
    pub id: u32,
    pub used_at: Nanos,
    pub job: Option<Job>,
    pub queue: Option<ReliablePair>,
    /// A reader's parts, whether any has ever landed, and what stopped one from being posted.
    pub slots: [Slot; SLOTS],
    pub has_read: bool,
    pub error: Option<CallError>,
    /// What a lender has been asked for, and not begun to register.
    pub requests: VecDeque<PartRequest>,
}

impl Pair {
    pub fn new(place: Place, id: u32, job: Job, used_at: Nanos) -> Self {
        let (slots, has_read, error, requests) = Default::default();
        Self { place, id, used_at, job: Some(job), queue: None, slots, has_read, error, requests }
    }

    pub fn is(&self, peer: Peer, role: Role) -> bool {
        (self.place.peer, self.place.role) == (peer, role)
    }

    pub fn connected(&self) -> Option<&ReliablePair> {
        self.queue.as_ref().filter(|queue| queue.is_connected())
    }

    /// Takes the queue pair back if the helper has finished with it, and tells the peer how to
    /// connect to it.
    pub fn collect(&mut self, outbox: &mut Outbox, io: &Io) -> Result<(), Fault> {
        let queue = match self.job.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return Ok(()),
            Some(made) => made.map_err(|_| Fault::None)??,
        };
        io.counters.add(Counter::ReadPairsConnected, queue.is_connected().into());
        let record = PairTerms { pair: self.id.into(), rail: self.place.rail, ..queue.terms() };
        match self.place.role {
            Role::Reader if queue.is_connected() => {}
            Role::Reader => outbox.push(Kind::READ_OPEN, &record),
            Role::Lender => outbox.push(Kind::READ_ACCEPT, &record),
        }
        (self.job, self.queue, self.used_at) = (None, Some(queue), io.now);
        Ok(())
    }
}
