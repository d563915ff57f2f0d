//! One end of a reliable connection, which is either here or away with a helper thread.

use std::sync::mpsc::{Receiver, TryRecvError};

use super::Outbox;
use crate::base::{Counter, Nanos};
use crate::conduit::Io;
use crate::link::verbs::{CallError, ReliablePair, Terms};
use crate::wire::PairTerms;

/// A queue pair that a helper thread is making or connecting.
pub type Job = Receiver<Result<ReliablePair, CallError>>;

/// Why a connection is given up.
pub enum Fault {
    Call(CallError),
    /// A READ failed, or a part was asked for that cannot be lent.
    Transfer,
}

impl From<CallError> for Fault {
    fn from(error: CallError) -> Self {
        Self::Call(error)
    }
}

pub struct Pair {
    pub id: u32,
    pub used_at: Nanos,
    rail: u8,
    job: Option<Job>,
    queue: Option<ReliablePair>,
}

impl Pair {
    pub fn new(id: u32, rail: u8, job: Job, now: Nanos) -> Self {
        Self { id, used_at: now, rail, job: Some(job), queue: None }
    }

    pub fn is_away(&self) -> bool {
        self.job.is_some()
    }

    pub fn connected(&mut self) -> Option<&mut ReliablePair> {
        self.queue.as_mut().filter(|queue| queue.is_connected())
    }

    pub fn take_unconnected(&mut self) -> Option<ReliablePair> {
        self.queue.take_if(|queue| !queue.is_connected())
    }

    pub fn await_job(&mut self, job: Job) {
        self.job = Some(job);
    }

    /// Takes the queue pair back if the helper has finished with it, and says whether it has.
    pub fn collect(&mut self, io: &Io) -> Result<bool, Fault> {
        let queue = match self.job.as_ref().map(Receiver::try_recv) {
            None | Some(Err(TryRecvError::Empty)) => return Ok(false),
            Some(Err(TryRecvError::Disconnected)) => return Err(Fault::Transfer),
            Some(Ok(made)) => made?,
        };
        io.counters.add(Counter::ReadPairsConnected, queue.is_connected().into());
        (self.job, self.queue, self.used_at) = (None, Some(queue), io.now);
        Ok(true)
    }

    /// Tells the peer how to connect to this end.
    pub fn introduce(&self, kind: u8, outbox: &mut Outbox) {
        let Some(terms) = self.queue.as_ref().map(ReliablePair::terms) else { return };
        let record = PairTerms {
            pair: self.id.into(),
            queue_pair: terms.queue_pair.into(),
            first_packet: terms.first_packet.into(),
            longest: terms.longest.into(),
            depth: terms.depth,
            rail: self.rail,
        };
        outbox.push(kind, &record);
    }
}

/// The peer's terms, unless they are impossible.
pub fn terms_in(record: &PairTerms) -> Option<Terms> {
    let terms = Terms {
        queue_pair: record.queue_pair.get(),
        first_packet: record.first_packet.get(),
        depth: record.depth,
        longest: record.longest.get(),
    };
    terms.is_sound().then_some(terms)
}
