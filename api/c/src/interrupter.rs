//! Ending a worker's wait from a signal handler or another thread.

use std::mem::MaybeUninit;

use spinwire::{Interrupter, Worker};

use crate::foreign::required;
use crate::status::spinwire_status;
use crate::worker::{spinwire_worker, with_worker};

/// Ends the waits of one worker, which it may outlive. Any thread or signal handler may use it.
pub struct spinwire_interrupter(Interrupter);

/// Makes an interrupter. It goes on working while the worker is on a poller, and afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_interrupter_new(
    worker: *mut spinwire_worker,
    interrupter: Option<&mut MaybeUninit<Box<spinwire_interrupter>>>,
) -> spinwire_status {
    let make = |worker: &mut Worker| {
        let out = required(interrupter, "interrupter")?;
        out.write(Box::new(spinwire_interrupter(worker.interrupter())));
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, make) }
}

/// Has the wait that is under way, or else the next, give SPINWIRE_INTERRUPTED. Several calls before
/// then count as one. It is async-signal-safe, and does nothing with null.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_interrupt(interrupter: Option<&spinwire_interrupter>) {
    if let Some(interrupter) = interrupter {
        interrupter.0.interrupt();
    }
}

/// Takes an interrupt that is pending, as a wait would, and then gives SPINWIRE_INTERRUPTED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_check_interrupt(worker: *mut spinwire_worker) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |worker| Ok(worker.check_interrupt()?)) }
}

/// Take it from the signal handler first.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_interrupter_free(interrupter: Option<Box<spinwire_interrupter>>) {
    drop(interrupter);
}
