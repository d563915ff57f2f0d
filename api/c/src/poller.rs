//! Threads that poll a worker.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use spinwire::{NotSpawned, Poller, Worker};

use crate::foreign::{Context, Out, required};
use crate::status::{guarded, spinwire_status};
use crate::worker::spinwire_worker;

/// A thread that polls one worker.
pub struct spinwire_poller(Poller);

/// The program's share of a poller's loop, called on its thread before each poll. It may use
/// `worker` until it returns, must not block or throw, and returns how much work it did.
pub type spinwire_duty =
    Option<unsafe extern "C" fn(context: *mut c_void, worker: *mut spinwire_worker) -> c_int>;

/// Moves `worker` to a new thread on `core`, or if that is negative on the allowed core that polling
/// threads use least. `duty` may be null. The handle is spent only if the status is SPINWIRE_OK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_poller_start(
    worker: *mut spinwire_worker,
    core: c_int,
    duty: spinwire_duty,
    context: *mut c_void,
    poller: Option<&mut MaybeUninit<Box<spinwire_poller>>>,
) -> spinwire_status {
    let spawn = |worker| Poller::spawn(worker, core.try_into().ok(), closure(duty, context));
    // SAFETY: passed on from the caller.
    unsafe { start(worker, spawn, poller) }
}

/// As spinwire_poller_start, and the kernel runs the thread on any of the allowed cores.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_poller_start_unpinned(
    worker: *mut spinwire_worker,
    duty: spinwire_duty,
    context: *mut c_void,
    poller: Option<&mut MaybeUninit<Box<spinwire_poller>>>,
) -> spinwire_status {
    let spawn = |worker| Poller::spawn_unpinned(worker, closure(duty, context));
    // SAFETY: passed on from the caller.
    unsafe { start(worker, spawn, poller) }
}

fn closure(duty: spinwire_duty, context: *mut c_void) -> impl FnMut(&mut Worker) -> usize + Send {
    let context = Context::new(context);
    move |worker: &mut Worker| {
        let work = duty.map(|duty| {
            // SAFETY: the caller's own function and context.
            spinwire_worker::lend(worker, |worker| unsafe { duty(context.get(), worker) })
        });
        work.unwrap_or(0).max(0) as usize
    }
}

unsafe fn start(
    worker: *mut spinwire_worker,
    spawn: impl FnOnce(Worker) -> Result<Poller, NotSpawned>,
    poller: Out<Box<spinwire_poller>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(poller, "poller")?;
        // SAFETY: passed on from the caller.
        let spawned = unsafe { spinwire_worker::give_away(worker, spawn) }?;
        out.write(Box::new(spinwire_poller(spawned)));
        Ok(())
    })
}

/// The core that the thread is pinned to, or -1 if it is not pinned or `poller` is null.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_poller_core(poller: Option<&spinwire_poller>) -> c_int {
    poller.filter(|it| it.0.is_pinned()).map_or(-1, |it| it.0.core() as c_int)
}

/// Stops the thread and frees the poller. Its worker comes back with its connections, or is freed
/// too if `worker` is null.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_poller_stop(
    poller: Option<Box<spinwire_poller>>,
    worker: Option<&mut MaybeUninit<*mut spinwire_worker>>,
) -> spinwire_status {
    guarded(|| {
        let poller = required(poller, "poller")?.0;
        if let Some(out) = worker {
            out.write(spinwire_worker::owning(poller.stop()));
        }
        Ok(())
    })
}
