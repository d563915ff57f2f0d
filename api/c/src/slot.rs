//! Claiming a slot, which the handle of a worker or a sender then keeps until it is committed or aborted.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem::MaybeUninit;

use spinwire::{Peer, Publisher, SendError, Sender, Slot, Worker};

use crate::active::spinwire_sender;
use crate::foreign::{Out, offer, required};
use crate::peer::spinwire_peer;
use crate::publisher::spinwire_publisher;
use crate::status::{Outcome, Refusal, guarded, spinwire_status};
use crate::worker::spinwire_worker;

/// Whether a handle is taken, by a call that is under way or by a slot.
#[derive(Default)]
pub struct Usage {
    is_taken: Cell<bool>,
    /// It borrows what the handle stands for, which no other call gets at meanwhile.
    slot: Cell<Option<Slot<'static>>>,
}

impl Usage {
    /// Says whether the handle was free.
    #[inline(always)]
    pub fn take(&self) -> bool {
        !self.is_taken.replace(true)
    }

    #[inline(always)]
    pub fn give_back(&self) {
        self.is_taken.set(false);
    }

    #[inline(always)]
    pub fn check_free(&self) -> Outcome {
        if self.is_taken.get() { Err(self.refusal()) } else { Ok(()) }
    }

    /// Why the handle is taken.
    #[cold]
    pub fn refusal(&self) -> Refusal {
        let slot = self.slot.take();
        let text = match slot {
            Some(_) => "a slot is claimed; commit or abort it before any other call",
            None => "a callback used the worker that called it; use the sender that it is given",
        };
        self.slot.set(slot);
        Refusal::invalid(text)
    }

    pub fn abort_any_slot(&self) {
        drop(self.slot.take().inspect(|_| self.give_back()));
    }

    fn abort_slot(&self) -> Outcome {
        self.end_slot().map(drop)
    }

    fn end_slot(&self) -> Result<Slot<'static>, Refusal> {
        let slot = self.slot.take().inspect(|_| self.give_back());
        slot.ok_or_else(|| Refusal::invalid("no slot is claimed; claim one first"))
    }

    fn commit(&self, len: usize, number: Out<u64>) -> Outcome {
        let mut slot = self.end_slot()?;
        if len > slot.len() {
            return Err(Refusal::invalid(format_args!(
                "{len} bytes do not fit a slot of {}, which is aborted; claim a larger one",
                slot.len()
            )));
        }
        slot.truncate(len);
        offer(number, slot.commit())
    }

    /// Has `claim` make a slot of `owner`, which the handle stands for.
    unsafe fn claim<T: 'static>(
        &self,
        owner: *mut T,
        room: Out<*mut c_void>,
        claim: impl FnOnce(&'static mut T) -> Result<Slot<'static>, SendError>,
    ) -> Outcome {
        let room = required(room, "room")?;
        self.check_free()?;
        // SAFETY: the handle is free, and stays taken for as long as the slot lasts, which it outlives.
        let mut slot = claim(unsafe { &mut *owner })?;
        room.write(slot.as_mut_ptr().cast());
        self.slot.set(Some(slot));
        self.is_taken.set(true);
        Ok(())
    }
}

unsafe fn on_worker(
    worker: *mut spinwire_worker,
    call: impl FnOnce(&Usage, *mut Worker) -> Outcome,
) -> spinwire_status {
    guarded(|| {
        // SAFETY: the caller passes a live handle, or null.
        let handle = required(unsafe { worker.as_ref() }, "worker")?;
        call(&handle.usage, handle.worker.as_ptr())
    })
}

unsafe fn on_sender(
    sender: *mut spinwire_sender,
    call: impl FnOnce(&Usage, *mut Sender<'static>) -> Outcome,
) -> spinwire_status {
    guarded(|| {
        // SAFETY: the caller passes what its callback was given, or null.
        let handle = required(unsafe { sender.as_ref() }, "sender")?;
        call(&handle.usage, handle.sender)
    })
}

/// Claims `room` for an active message of up to `len` bytes, which is at most `eager_limit`. On shared memory
/// that is in the ring itself. It is aligned to 8 bytes, and starts out with the bytes of earlier messages. The
/// thread's next call on the worker must commit or abort the slot, or free the worker, which aborts it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_claim_slot(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    len: usize,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    let claim = |it: &'static mut Worker| it.claim_slot(Peer::from_bits(peer), channel, len);
    // SAFETY: passed on from the caller.
    unsafe { on_worker(worker, |usage, worker| usage.claim(worker, room, claim)) }
}

/// The same in a publisher's history, for a message of any length that it takes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_claim_publisher_slot(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    len: usize,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    let claim =
        |it: &'static mut Worker| it.claim_publisher_slot(Publisher::from_bits(publisher), len);
    // SAFETY: passed on from the caller.
    unsafe { on_worker(worker, |usage, worker| usage.claim(worker, room, claim)) }
}

/// Sends or publishes the first `len` bytes of the slot. It fails only if they are more than were claimed,
/// and then aborts the slot. `number` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_commit_slot(
    worker: *mut spinwire_worker,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { on_worker(worker, |usage, _| usage.commit(len, number)) }
}

/// Gives the slot back. Nothing is sent, and no number is used up.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_abort_slot(worker: *mut spinwire_worker) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { on_worker(worker, |usage, _| usage.abort_slot()) }
}

/// spinwire_claim_slot, from a handler or a batch. A slot that is left when that returns is aborted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_claim_slot(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    channel: u8,
    len: usize,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    let claim = |it: &'static mut Sender| it.claim_slot(Peer::from_bits(peer), channel, len);
    // SAFETY: passed on from the caller.
    unsafe { on_sender(sender, |usage, sender| usage.claim(sender, room, claim)) }
}

/// spinwire_claim_publisher_slot, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_claim_publisher_slot(
    sender: *mut spinwire_sender,
    publisher: spinwire_publisher,
    len: usize,
    room: Option<&mut MaybeUninit<*mut c_void>>,
) -> spinwire_status {
    let claim =
        |it: &'static mut Sender| it.claim_publisher_slot(Publisher::from_bits(publisher), len);
    // SAFETY: passed on from the caller.
    unsafe { on_sender(sender, |usage, sender| usage.claim(sender, room, claim)) }
}

/// spinwire_commit_slot, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_commit_slot(
    sender: *mut spinwire_sender,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { on_sender(sender, |usage, _| usage.commit(len, number)) }
}

/// spinwire_abort_slot, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_abort_slot(
    sender: *mut spinwire_sender,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { on_sender(sender, |usage, _| usage.abort_slot()) }
}
