//! Bringing a queue pair up, and back after an error.
//!
//! The worker does this itself. It takes a few system calls, but nothing else may touch the queue
//! meanwhile, and the queue carries nothing until it is done.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU32};
use std::time::{Duration, Instant};

use super::error::CallError;
use super::sys::{QueuePair, State};
use crate::base::{Counter, Counters};

/// The pause after a failed repair.
const RETRY: Duration = Duration::from_millis(100);

/// What the control thread tells the queue pairs of an adapter.
#[repr(align(128))]
pub struct AdapterState {
    port: u8,
    qkey: u32,
    pkey_index: AtomicU16,
    events: AtomicU32,
}

impl AdapterState {
    pub fn new(port: u8, pkey_index: u16, qkey: u32) -> Self {
        Self { port, qkey, pkey_index: pkey_index.into(), events: 0.into() }
    }

    pub fn pkey_index(&self) -> u16 {
        self.pkey_index.load(Relaxed)
    }

    pub fn set_pkey_index(&self, index: u16) {
        self.pkey_index.store(index, Relaxed);
    }

    /// Has every queue pair examined: one can fail without an event or a completion of its own.
    pub fn announce_event(&self) {
        self.events.fetch_add(1, Release);
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    Good,
    /// Its state will tell.
    Suspect,
    /// Whatever its state, we have lost count of its slots.
    Bad,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Action {
    None,
    /// Hardware stops only the send queue for a failed send, and one move restarts it.
    Resume,
    Reset,
}

fn action(health: Health, state: State, pkey_moved: bool) -> Action {
    match state {
        _ if health == Health::Bad || pkey_moved => Action::Reset,
        State::Ready => Action::None,
        State::SendError => Action::Resume,
        State::Other => Action::Reset,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Repair {
    NotNeeded,
    /// The queue pair is ready under its old number, and all that was posted is gone.
    Done,
    Failed,
}

pub struct QueuePairRecovery {
    pub adapter: Arc<AdapterState>,
    events_seen: u32,
    health: Health,
    pkey_index: u16,
    failed_at: Option<Instant>,
    counters: Counters,
}

impl QueuePairRecovery {
    pub fn start(
        pair: &QueuePair,
        adapter: &Arc<AdapterState>,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let (adapter, pkey_index, health) = (adapter.clone(), adapter.pkey_index(), Health::Good);
        pair.start(adapter.port, pkey_index, adapter.qkey)?;
        Ok(Self { adapter, events_seen: 0, health, pkey_index, failed_at: None, counters })
    }

    #[inline]
    pub fn is_due(&self) -> bool {
        self.health != Health::Good || self.adapter.events.load(Relaxed) != self.events_seen
    }

    #[cold]
    pub fn report(&mut self, health: Health) {
        self.health = self.health.max(health);
    }

    #[cold]
    pub fn repair(&mut self, pair: &QueuePair) -> Repair {
        if self.failed_at.is_some_and(|time| time.elapsed() < RETRY) {
            return Repair::Failed;
        }
        self.events_seen = self.adapter.events.load(Acquire);
        let (AdapterState { port, qkey, .. }, pkey_index) =
            (&*self.adapter, self.adapter.pkey_index());
        let pkey_moved = std::mem::replace(&mut self.pkey_index, pkey_index) != pkey_index;
        let repair = match action(self.health, pair.state(), pkey_moved) {
            Action::None => Repair::NotNeeded,
            Action::Resume if pair.resume().is_ok() => Repair::Done,
            _ if pair.reset().and_then(|()| pair.start(*port, pkey_index, *qkey)).is_ok() => {
                Repair::Done
            }
            _ => Repair::Failed,
        };
        self.counters.add(Counter::VerbsQueueRestarts, (repair == Repair::Done).into());
        self.failed_at = (repair == Repair::Failed).then(Instant::now);
        self.health = if repair == Repair::Failed { Health::Bad } else { Health::Good };
        repair
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lightest_action_that_fits_is_chosen() {
        assert_eq!(action(Health::Suspect, State::Ready, false), Action::None);
        assert_eq!(action(Health::Suspect, State::SendError, false), Action::Resume);
        assert_eq!(action(Health::Suspect, State::Other, false), Action::Reset);
        assert_eq!(action(Health::Suspect, State::Ready, true), Action::Reset);
        assert_eq!(action(Health::Bad, State::SendError, false), Action::Reset);
    }
}
