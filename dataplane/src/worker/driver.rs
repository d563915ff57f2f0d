//! The owner's end of a worker: its handlers, and its way into the engine.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::engine::Engine;
use super::gate::{Owner, gate};
use super::rescue::{OwnerActivity, Rescuer};
use super::slot::{Holder, Recipient, Slot};
use super::{Core, Parts, Rescue, Sender, lifecycle, upkeep};
use crate::base::{Counters, Failure, MemoryError, Peer, prefetch};
use crate::link::shm::Doorbell;
use crate::memory::Buffer;
use crate::protocol::{Completion, Message, Operation, Rejected, SendError};

pub type BoxedHandler = Box<dyn FnMut(&mut Sender<'_>, Message<'_>) + Send>;

/// Every method gives nothing in a forked child, or after a handler or a rescue has panicked.
pub struct Driver {
    engine: Owner<Engine>,
    /// Outside the engine, so that a rescue cannot reach them.
    handlers: Box<[Option<BoxedHandler>; 256]>,
    doorbell: Doorbell,
    pub(super) activity: Arc<OwnerActivity>,
    /// Why a send was refused, on its way out; otherwise the reason for a shut gate.
    refusal: SendError,
}

impl Driver {
    pub fn new(parts: Parts) -> Result<(Self, Box<dyn Rescue>), MemoryError> {
        let engine = Engine::new(parts);
        let (activity, doorbell) = (engine.activity.clone(), engine.mailbox.doorbell().clone());
        let keepalives = engine.core.groups.keepalives.clone();
        let (owner, visitor) = gate(engine)?;
        let rescuer = Rescuer {
            engine: visitor,
            activity: activity.clone(),
            doorbell: doorbell.clone(),
            keepalives,
        };
        let handlers = Box::new([const { None }; 256]);
        Ok((
            Self { engine: owner, handlers, doorbell, activity, refusal: SendError::Unusable },
            Box::new(rescuer),
        ))
    }

    pub fn set_handler(&mut self, channel: u8, handler: Option<BoxedHandler>) {
        self.handlers[usize::from(channel)] = handler;
    }

    pub fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    pub fn is_forked(&self) -> bool {
        self.engine.is_forked()
    }

    /// Polls once. A message on a channel without a handler waits for one.
    #[inline]
    pub fn poll(&mut self) -> Option<usize> {
        self.poll_with(|sender, message| sender.leave_unhandled(message))
    }

    /// Polls once. A message on a channel without a handler goes to `fallback`.
    #[inline(always)]
    pub fn poll_with(
        &mut self,
        fallback: impl FnMut(&mut Sender<'_>, Message<'_>),
    ) -> Option<usize> {
        self.poll_and(fallback, |_| 0)
    }

    /// Polls once, and gives `sink` every completion that has not been collected.
    #[inline(always)]
    pub fn poll_completions(&mut self, mut sink: impl FnMut(Completion)) -> Option<usize> {
        self.poll_and(
            |sender, message| sender.leave_unhandled(message),
            #[inline(always)]
            |core| std::iter::from_fn(|| core.next_completion()).map(&mut sink).count(),
        )
    }

    #[inline(always)]
    fn poll_and(
        &mut self,
        mut fallback: impl FnMut(&mut Sender<'_>, Message<'_>),
        afterwards: impl FnOnce(&mut Core) -> usize,
    ) -> Option<usize> {
        let handlers = &mut *self.handlers;
        self.engine.run(
            #[inline(always)]
            move |engine| {
                let work = engine.poll(
                    #[inline(always)]
                    move |sender: &mut Sender<'_>, message: Message<'_>| match &mut handlers
                        [usize::from(message.channel())]
                    {
                        Some(handler) => handler(sender, message),
                        None => fallback(sender, message),
                    },
                );
                work + afterwards(&mut engine.core)
            },
        )
    }

    /// Whether a rescue has panicked since the last call.
    pub fn take_rescue_panic(&mut self) -> bool {
        self.activity.has_panicked.swap(false, Relaxed)
    }

    /// One turn of going away in good order: it drops what arrives, and delivers what was accepted.
    /// Returns the work done, or nothing once no peer or subscriber needs the worker.
    pub fn wind_up(&mut self) -> Option<usize> {
        self.engine.run(|engine| engine.wind_up(true))?
    }

    #[inline(always)]
    pub fn core<R>(&mut self, work: impl FnOnce(&mut Core) -> R) -> Option<R> {
        self.engine.run(
            #[inline(always)]
            move |engine| work(&mut engine.core),
        )
    }

    /// Only the number passes out through the gate. A whole result would be moved on the way, by wide
    /// loads that cannot be forwarded from its narrow stores and so wait for the ring's cache line.
    #[inline(always)]
    pub fn send(
        &mut self,
        send: impl FnOnce(&mut Sender<'_>) -> Result<u64, SendError>,
    ) -> Result<u64, SendError> {
        let refusal = &mut self.refusal;
        let sent = self.engine.run(
            #[inline(always)]
            move |engine| send(&mut engine.core.sender()).map_err(|error| *refusal = error).ok(),
        );
        sent.flatten().ok_or_else(|| std::mem::replace(&mut self.refusal, SendError::Unusable))
    }

    #[inline]
    pub fn claim_slot(&mut self, to: Recipient, len: usize) -> Result<Slot<'_>, SendError> {
        let engine = self.engine.hold().ok_or(SendError::Unusable)?;
        Slot::claim(Holder::Worker(engine), to, len, false)
    }

    /// Starts an operation on `buffer`, or gives the buffer back.
    #[inline(always)]
    pub fn post(
        &mut self,
        buffer: Buffer,
        start: impl FnOnce(&mut Core, Buffer) -> Result<Operation, Rejected>,
    ) -> Result<Operation, Rejected> {
        match self.engine.enter() {
            Some(mut engine) => start(&mut engine.core, buffer),
            None => Err(SendError::Unusable.rejecting(buffer)),
        }
    }

    /// The oldest completion, or that of `operation`. It is built in place, for the same reason.
    #[inline(always)]
    pub fn completion(&mut self, operation: Option<Operation>) -> Option<Completion> {
        let mut engine = self.engine.enter()?;
        match operation {
            Some(operation) => engine.core.completion_of(operation),
            None => engine.core.next_completion(),
        }
    }

    /// Packs what `work` sends into as few packets and system calls as it fits.
    #[inline]
    pub fn batch<R>(&mut self, work: impl FnOnce(&mut Sender<'_>) -> R) -> Option<R> {
        self.core(|core| {
            core.cx.io.network.corked = true;
            let result = work(&mut core.sender());
            core.uncork();
            result
        })
    }

    /// Ends the connection at once, dropping what has arrived and not been handed over.
    pub fn disconnect(&mut self, peer: Peer, failure: Failure) {
        self.engine.run(|engine| {
            engine.core.stop_dial_of(peer);
            lifecycle::end(&mut engine.core, peer, failure, None, true);
            engine.core.cx.quarantine.unpin(&mut engine.core.cx.operations);
            engine.finish_endings();
        });
    }

    /// The worker's counters, brought up to date.
    pub fn counters(&mut self) -> Option<Counters> {
        self.engine.run(|Engine { core, readers, .. }| {
            core.update_gauges();
            for at in 0..core.peers.awake().len() {
                upkeep::examine(core, readers, core.peers.awake()[at]);
            }
            core.cx.io.counters.clone()
        })
    }

    /// Fetches what the next message through a ring needs and an empty poll does not touch: the
    /// state of its peer, and the handlers.
    #[cold]
    #[inline(never)]
    pub(super) fn stay_warm(&mut self) {
        let handlers = self.handlers.as_ptr_range();
        prefetch(handlers.start.addr()..handlers.end.addr());
        self.engine.run(|engine| {
            for peer in engine.readers.always_hot() {
                let Some(session) = engine.core.peers.session(peer) else { continue };
                session.endpoint.conduit.rings().into_iter().for_each(|rings| rings.main.touch());
                session.report_handled();
                std::hint::black_box((
                    session.endpoint.sent,
                    session.endpoint.conduit.peer_signals().drain,
                ));
            }
        });
    }

    /// Has everything that brings work ring the doorbell. Says whether that holds from now on, so
    /// that the thread may sleep once another poll has found nothing.
    pub(super) fn prepare_to_sleep(&mut self) -> bool {
        let prepared = self.engine.run(|engine| {
            engine.was_called = false;
            engine.ports.watch_hot(&mut engine.core);
            let now = engine.core.cx.io.read_clock();
            engine.readers.cool_all(now) & engine.core.change_groups().prepare_to_sleep(now)
        });
        prepared.unwrap_or(false)
    }

    /// How long the thread may sleep before a timer is due.
    ///
    /// Not at all if the last poll answered a call, though it found no work: a ring or a port that has
    /// called will not call again, and an item pushed for the program has yet to be seen.
    pub(super) fn time_to_sleep(&mut self) -> Option<Duration> {
        let next_timer = self.engine.run(|Engine { core, was_called, .. }| {
            let deadline = core.cx.io.network.next_deadline.min(core.groups.deadline());
            (!*was_called).then(|| deadline.saturating_sub(core.cx.io.read_clock()))
        });
        next_timer.flatten().map(Duration::from_nanos)
    }

    /// Sleeps until the doorbell rings or a timer is due, for at most `limit`.
    pub(super) fn sleep(&mut self, limit: Duration) {
        let Some(next_timer) = self.time_to_sleep() else { return };
        self.activity.set_parked(true);
        self.doorbell.wait(limit.min(next_timer));
        self.activity.set_parked(false);
        // Upkeep follows the doorbell, and the control thread does not ring for a sleeper.
        self.doorbell.ring_for_mail();
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let is_orderly = self.engine.enter().is_some() && !std::thread::panicking();
        let Some(Engine { core, .. }) = &mut self.engine.take() else { return };
        lifecycle::end_all(core, is_orderly);
        core.groups.close_all();
        // A sender that has begun a copy into the program's memory finishes it in moments.
        loop {
            core.cx.quarantine.review(&mut core.cx.operations);
            if !core.cx.quarantine.has_loans() {
                break;
            }
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}
