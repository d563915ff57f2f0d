//! Driving a worker for an owner that has stopped polling it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use super::dispatch::Handler;
use super::engine::Engine;
use super::gate::Visitor;
use super::{Core, Departure, Rescue, Rescued, coalescing};
use crate::base::{Counter, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::link::shm::Doorbell;
use crate::multicast::Keepalives;

/// Polls in one visit, so that heartbeats are not held up.
const POLLS: usize = 8;
/// For so long after a peer's access, visits come this often.
const ATTENTIVE_FOR: Nanos = 50 * MILLISECOND;
const ATTENTIVE_EVERY: Nanos = 100 * MICROSECOND;

/// Signs of the owner's life that cost a poll nothing: the rescuer rings, and a poll answers.
#[derive(Default)]
pub struct OwnerActivity {
    answered: AtomicBool,
    /// When the last ring was first answered.
    answered_at: AtomicU64,
    parked: AtomicBool,
    /// Whether a rescue has panicked, and the owner is yet to be told.
    pub has_panicked: AtomicBool,
}

impl OwnerActivity {
    pub fn answered(&self, now: Nanos) {
        if !self.answered.load(Relaxed) {
            self.answered_at.store(now, Relaxed);
            self.answered.store(true, Relaxed);
        }
    }

    pub fn set_parked(&self, parked: bool) {
        self.parked.store(parked, Relaxed);
        self.answered.store(true, Relaxed);
    }
}

pub struct Rescuer {
    pub engine: Visitor<Engine>,
    pub activity: Arc<OwnerActivity>,
    pub doorbell: Doorbell,
    pub keepalives: Keepalives,
}

impl Rescuer {
    /// The gate stays shut after a panic, and the control thread has other workers to serve.
    fn enter<R>(&self, work: impl FnOnce(&mut Engine) -> R) -> Option<R> {
        let done = catch_unwind(AssertUnwindSafe(|| self.engine.visit(work)));
        done.inspect_err(|_| self.activity.has_panicked.store(true, Relaxed)).ok().flatten()
    }
}

impl Rescue for Rescuer {
    fn is_parked(&self) -> bool {
        self.activity.parked.load(Relaxed)
    }

    fn ring(&mut self) -> Option<Nanos> {
        let answered_at = self.activity.answered_at.load(Relaxed);
        let answered = self.activity.answered.swap(false, Relaxed);
        self.doorbell.ring_for_mail();
        if answered {
            self.keepalives.tend(false);
        }
        answered.then_some(answered_at)
    }

    fn rescue(&mut self) -> Rescued {
        let rescued = self.enter(|engine| visit(engine, &|| self.engine.is_wanted()));
        // One that is shut for good will never take another message.
        self.keepalives.tend(rescued.is_none() && self.engine.is_alive());
        rescued.unwrap_or(Rescued::Occupied)
    }

    fn flush(&mut self) {
        self.enter(|engine| coalescing::flush(&mut engine.core));
    }

    fn seize(&mut self, has_failed: bool) -> Option<Departure> {
        self.engine.seize().map(|seizure| Departure::new(seizure, has_failed))
    }
}

/// An owner that returns waits for one step at most: one ring, the ports, or one peer's transfers.
pub fn visit(engine: &mut Engine, is_wanted: &dyn Fn() -> bool) -> Rescued {
    let owner_answered = engine.activity.answered.load(Relaxed);
    engine.core.cx.io.counters.bump(Counter::Rescues);
    engine.core.cx.io.set_rescue(true);
    engine.ports.warm_all_with_peers(&mut engine.core);
    engine.ports.arm_hot(&engine.core);
    let mut put_back: &mut Handler = &mut |_, message| message.put_back();
    let exhausted = (0..POLLS).take_while(|_| !is_wanted()).any(|_| {
        let readers = engine.readers.hot().iter_mut().take_while(|_| !is_wanted());
        let work: usize = readers.map(|reader| reader.read(&mut engine.core, &mut put_back)).sum();
        engine.core.cx.io.wake_at = 0;
        !is_wanted() && work + engine.poll_beyond_rings(true, &mut put_back, is_wanted) == 0
    });
    let io = &mut engine.core.cx.io;
    io.set_rescue(false);
    // Our answer is no sign of the owner, whose next poll must find the doorbell rung.
    engine.activity.answered.store(owner_answered, Relaxed);
    engine.mailbox.doorbell().ring_for_mail();
    let deadline = if io.network.timed.is_empty() { NEVER } else { io.network.next_deadline };
    let mut deadline = deadline.min(engine.core.groups.next_rescue(io.now));
    // Neither a helper thread nor a READ that has ended calls anyone.
    let Core { busy, peers, cx, .. } = &mut engine.core;
    if busy.iter().any(|&peer| {
        let is_receiving = peers.session(peer).is_some_and(|it| it.receives.is_moving());
        let is_one_sided = peers.session(peer).is_some_and(|it| it.has_one_sided_work());
        cx.reads.is_busy(peer) || is_one_sided || is_receiving && cx.reads.is_open(peer)
    }) {
        deadline = deadline.min(cx.io.now + MILLISECOND);
    }
    // Nor does a request in a ring, and one access is seldom alone.
    if cx.regions.accessed_at.is_some_and(|at| cx.io.now < at + ATTENTIVE_FOR) {
        deadline = deadline.min(cx.io.now + ATTENTIVE_EVERY);
    }
    if !exhausted {
        Rescued::Busy(Duration::ZERO)
    } else if deadline == NEVER {
        Rescued::Idle
    } else {
        Rescued::Busy(Duration::from_nanos(deadline.saturating_sub(cx.io.now)))
    }
}
