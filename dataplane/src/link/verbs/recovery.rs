//! Bringing a queue pair up, and back after an error.
//!
//! The worker does this itself. It takes a few system calls, but nothing else may touch the queue
//! meanwhile, and the queue carries nothing until it is done.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use super::adapter::locked;
use super::error::CallError;
use super::sys::{QueuePair, State};
use crate::base::{Counter, Counters};

/// The pause after a failed repair.
const RETRY: Duration = Duration::from_millis(100);

/// What the control thread tells the queue pairs of an adapter.
pub struct AdapterState {
    port: u8,
    qkey: u32,
    pkey_index: AtomicU16,
    pairs: Mutex<Vec<Weak<PairStatus>>>,
    pub has_replaced: AtomicBool,
}

impl AdapterState {
    pub fn new(port: u8, pkey_index: u16, qkey: u32) -> Self {
        let (pairs, has_replaced) = Default::default();
        Self { port, qkey, pkey_index: pkey_index.into(), pairs, has_replaced }
    }

    pub fn pkey_index(&self) -> u16 {
        self.pkey_index.load(Relaxed)
    }

    /// A queue pair takes another index only when it is started.
    pub fn set_pkey_index(&self, index: u16) {
        if self.pkey_index.swap(index, Relaxed) != index {
            self.pairs().iter().for_each(|pair| pair.report(Health::Bad));
        }
    }

    /// Has one queue pair queried by its worker, or all. On mlx5 that waits for the firmware.
    pub fn suspect(&self, number: Option<u32>) {
        let is_meant = |pair: &&Arc<PairStatus>| number.is_none_or(|it| it == pair.number());
        self.pairs().iter().filter(is_meant).for_each(|pair| pair.report(Health::Suspect));
    }

    pub fn awaits_repair(&self) -> bool {
        self.pairs().iter().any(|pair| pair.is_due())
    }

    fn pairs(&self) -> Vec<Arc<PairStatus>> {
        locked(&self.pairs).iter().filter_map(Weak::upgrade).collect()
    }
}

#[derive(Clone, Copy)]
pub enum Health {
    Good,
    /// Its state will tell.
    Suspect,
    /// It must be started afresh, whatever its state.
    Bad,
}

/// What a worker and the control thread both know of a queue pair.
#[derive(Default)]
#[repr(align(128))]
pub struct PairStatus {
    health: AtomicU8,
    number: AtomicU32,
}

impl PairStatus {
    pub fn number(&self) -> u32 {
        self.number.load(Relaxed)
    }

    #[inline]
    fn is_due(&self) -> bool {
        self.health.load(Relaxed) != Health::Good as u8
    }

    fn report(&self, health: Health) {
        self.health.fetch_max(health as u8, AcqRel);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    /// The queue pair is ready, and all that was posted will complete.
    NotNeeded,
    /// The queue pair is ready, and all that was posted is gone.
    Done,
    Failed,
}

pub struct QueuePairRecovery {
    pub adapter: Arc<AdapterState>,
    pub status: Arc<PairStatus>,
    failed_at: Option<Instant>,
    counters: Counters,
}

impl QueuePairRecovery {
    pub fn start(
        pair: &QueuePair,
        adapter: &Arc<AdapterState>,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let status = Arc::default();
        let mut pairs = locked(&adapter.pairs);
        pairs.retain(|pair| pair.strong_count() > 0);
        pairs.push(Arc::downgrade(&status));
        drop(pairs);
        let this = Self { adapter: adapter.clone(), status, failed_at: None, counters };
        this.bring_up(pair).map(|()| this)
    }

    fn bring_up(&self, pair: &QueuePair) -> Result<(), CallError> {
        self.status.number.store(pair.number(), Relaxed);
        pair.start(self.adapter.port, self.adapter.pkey_index(), self.adapter.qkey)
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.status.is_due()
    }

    #[cold]
    pub fn report(&mut self, health: Health) {
        self.status.report(health);
    }

    #[cold]
    pub fn repair(&mut self, pair: &mut QueuePair) -> Repair {
        if self.failed_at.is_some_and(|time| time.elapsed() < RETRY) {
            return Repair::Failed;
        }
        let is_bad = self.status.health.swap(Health::Good as u8, AcqRel) == Health::Bad as u8;
        let repair = match if is_bad { State::Other } else { pair.state() } {
            State::Ready => return Repair::NotNeeded,
            // Hardware stops only the send queue for a failed send, and one move restarts it. The
            // sends that it has not flushed by then go out, so they keep their slots and buffers.
            State::SendError if pair.resume().is_ok() => Repair::NotNeeded,
            _ if pair.reset().and_then(|()| self.bring_up(pair)).is_ok() => Repair::Done,
            // irdma never lets a queue pair out of the error state.
            _ if pair.replace().is_ok() => {
                self.adapter.has_replaced.store(true, Relaxed);
                self.bring_up(pair).map_or(Repair::Failed, |()| Repair::Done)
            }
            _ => Repair::Failed,
        };
        self.failed_at = (repair == Repair::Failed).then(Instant::now);
        match repair {
            Repair::Failed => self.report(Health::Bad),
            _ => self.counters.bump(Counter::VerbsQueueRestarts),
        }
        repair
    }
}
