//! Workers, and driving them.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::os::fd::AsRawFd;
use std::ptr::NonNull;

use spinwire::{NotSpawned, Worker};

use crate::foreign::{offer, required, text};
use crate::node::spinwire_node;
use crate::slot::Usage;
use crate::status::{Outcome, Refusal, guarded, spinwire_status};

/// One endpoint, with its own queues, buffers and peers.
pub struct spinwire_worker {
    pub(crate) worker: NonNull<Worker>,
    /// A poller's duty gets a handle that only borrows.
    is_owned: bool,
    /// So that a callback which uses the handle gets an error and does no harm.
    pub(crate) usage: Usage,
}

impl spinwire_worker {
    fn new(worker: Worker) -> Self {
        let worker = NonNull::from(Box::leak(Box::new(worker)));
        Self { worker, is_owned: true, usage: Usage::default() }
    }

    pub fn owning(worker: Worker) -> *mut Self {
        Box::into_raw(Box::new(Self::new(worker)))
    }

    /// Lends `worker` to `callback` as a handle.
    #[inline]
    pub fn lend<T>(worker: &mut Worker, callback: impl FnOnce(*mut Self) -> T) -> T {
        callback(&mut Self { worker: worker.into(), is_owned: false, usage: Usage::default() })
    }

    /// Ends a handle that [`Self::owning`] made, unless `taker` gives its worker back.
    pub unsafe fn give_away<T>(
        handle: *mut Self,
        taker: impl FnOnce(Worker) -> Result<T, NotSpawned>,
    ) -> Result<T, Refusal> {
        // SAFETY: the caller passes a live handle, or null.
        let this = required(unsafe { handle.as_ref() }, "worker")?;
        this.usage.abort_any_slot();
        if !this.is_owned || !this.usage.take() {
            return Err(Refusal::invalid("a callback cannot give away the worker that called it"));
        }
        // SAFETY: it came from a box in `new`, and the flag keeps every later call off it.
        match taker(*unsafe { Box::from_raw(this.worker.as_ptr()) }) {
            Ok(taken) => {
                // SAFETY: it came from a box in `owning`, and the caller gives it up.
                drop(unsafe { Box::from_raw(handle) });
                Ok(taken)
            }
            Err(refusal) => {
                let (error, worker) = refusal.into_parts();
                // SAFETY: the handle is live, and no other call has it.
                unsafe { handle.write(Self::new(worker)) };
                Err(error.into())
            }
        }
    }
}

/// Runs the body of an exported function on the worker behind `handle`.
#[inline(always)]
pub unsafe fn with_worker(
    handle: *mut spinwire_worker,
    call: impl FnOnce(&mut Worker) -> Outcome,
) -> spinwire_status {
    // SAFETY: the caller passes a live handle, or null.
    match unsafe { handle.as_ref() } {
        Some(handle) if handle.usage.take() => {
            // SAFETY: the flag shows that no other call on this thread has it, and no other thread may.
            let status = guarded(|| call(unsafe { &mut *handle.worker.as_ptr() }));
            handle.usage.give_back();
            status
        }
        Some(handle) => guarded(|| Err(handle.usage.refusal())),
        None => guarded(|| required(None, "worker")),
    }
}

/// Makes a worker, which peers can reach at once.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_worker_new(
    node: Option<&spinwire_node>,
    worker: Option<&mut MaybeUninit<*mut spinwire_worker>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(worker, "worker")?;
        out.write(spinwire_worker::owning(required(node, "node")?.0.worker()?));
        Ok(())
    })
}

/// Delivers all that was accepted, closes every connection, and frees. A peer that has no room is
/// waited for as long as it lives, unless spinwire_abort has given up on it. No buffer that was lent
/// to the worker is used afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_worker_free(worker: *mut spinwire_worker) {
    if !worker.is_null() {
        // SAFETY: passed on from the caller.
        guarded(|| unsafe { spinwire_worker::give_away(worker, Ok) }.map(drop));
    }
}

/// As spinwire_worker_free, and says whether all was delivered. SPINWIRE_FAILED tells of the first loss
/// of which the program has not collected the event: a peer or a subscriber failed or left, and may lack
/// messages. An interrupt gives up on the peers that are still waited for. Unless the status is
/// SPINWIRE_INVALID, the worker is freed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_worker_finish(worker: *mut spinwire_worker) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| Ok(unsafe { spinwire_worker::give_away(worker, Ok) }?.finish()?))
}

/// Does a bounded amount of work, handlers included, and never blocks. Returns how much, or a
/// negative status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_poll(worker: *mut spinwire_worker) -> c_int {
    let mut work = 0;
    let poll = |worker: &mut Worker| {
        work = worker.try_poll()?.min(c_int::MAX as usize) as c_int;
        Ok(())
    };
    // SAFETY: passed on from the caller.
    (unsafe { with_worker(worker, poll) }) as c_int + work
}

/// Applies the `idle` setting. Call it in a polling loop, with the work that the turn did.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_idle(
    worker: *mut spinwire_worker,
    work: c_int,
) -> spinwire_status {
    let idle = |worker: &mut Worker| {
        worker.idle(work.max(0) as usize);
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, idle) }
}

/// A descriptor for poll or epoll. Once spinwire_arm has succeeded, it becomes readable when the worker
/// should be polled. Neither read nor close it. The first call starts a thread.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_descriptor(
    worker: *mut spinwire_worker,
    descriptor: Option<&mut MaybeUninit<c_int>>,
) -> spinwire_status {
    let give = |worker: &mut Worker| {
        required(descriptor, "descriptor")?.write(worker.descriptor()?.as_raw_fd());
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, give) }
}

/// Call it last in each turn of a polling loop, with the work that the turn did. After SPINWIRE_OK the
/// thread may sleep on the descriptor and miss nothing. After SPINWIRE_NONE the loop goes on. It polls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_arm(
    worker: *mut spinwire_worker,
    work: c_int,
) -> spinwire_status {
    let arm =
        |worker: &mut Worker| worker.arm(work.max(0) as usize)?.then_some(()).ok_or(Refusal::NONE);
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, arm) }
}

/// Pins the calling thread to `core`, or if that is negative to the allowed core that polling
/// threads use least, and keeps the control thread off it. `chosen` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_pin(
    worker: *mut spinwire_worker,
    core: c_int,
    chosen: Option<&mut MaybeUninit<c_int>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| offer(chosen, worker.pin(core.try_into().ok())? as c_int))
    }
}

/// Reads one of the counters that docs/counters.md lists.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_counter(
    worker: *mut spinwire_worker,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let name = text(name, "name")?;
            let unknown = || {
                Refusal::invalid(format_args!(
                    "there is no counter {name:?}; the manual lists them"
                ))
            };
            offer(value, worker.counters().get(name).ok_or_else(unknown)?)
        })
    }
}
