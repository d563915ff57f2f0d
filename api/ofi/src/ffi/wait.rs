//! Blocking calls, and the descriptors that a program may sleep on instead.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, SigmaskHow};

use crate::errno::{Errno, Result};
use crate::sys::*;
use crate::wait_object::Waiting;

/// How long a blocking call polls before it starts to sleep between polls, and for how long it sleeps.
const SPIN: Duration = Duration::from_millis(2);
const SLEEP: Duration = Duration::from_micros(200);

/// Holds signals back until the next sleep, so that none passes unseen between two.
struct HeldSignals(SigSet);

impl HeldSignals {
    fn new() -> Self {
        let before = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK);
        Self(before.expect("the arguments are valid"))
    }

    /// False if a signal's handler has run.
    fn sleep(&self, time: Duration) -> bool {
        let time = libc::timespec { tv_sec: 0, tv_nsec: time.subsec_nanos().into() };
        // SAFETY: it is given no descriptors, and only reads the other two.
        unsafe { libc::ppoll(null_mut(), 0, &time, self.0.as_ref()) == 0 }
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        let _ = self.0.thread_set_mask();
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Signals {
    EndTheWait,
    Ignored,
}

/// Calls `attempt` until it gives something, or for `milliseconds` unless that is negative.
/// It is told to set its argument if anything moved, which keeps the thread awake.
pub fn wait<T>(
    milliseconds: i32,
    on_signal: Signals,
    mut attempt: impl FnMut(&mut bool) -> Option<T>,
) -> Option<T> {
    let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    let start = Instant::now();
    let (mut last_work, mut signals) = (Duration::ZERO, None);
    loop {
        let mut worked = false;
        let (outcome, waited) = (attempt(&mut worked), start.elapsed());
        if outcome.is_some() || waited >= timeout {
            return outcome;
        } else if worked {
            last_work = waited;
        }
        let sleep = if waited - last_work > SPIN { SLEEP } else { Duration::ZERO };
        let is_signalled =
            waited > SPIN && !signals.get_or_insert_with(HeldSignals::new).sleep(sleep);
        if is_signalled && on_signal == Signals::EndTheWait {
            return None;
        }
    }
}

/// `fi_control` of anything that can be waited for.
///
/// # Safety
///
/// `argument` leads to what `command` writes.
pub unsafe fn control(waiting: &Waiting, command: c_int, argument: *mut c_void) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe {
        match command as u32 {
            FI_GETWAIT => *argument.cast() = waiting.object()?.descriptor(),
            FI_GETWAITOBJ => *argument.cast() = waiting.kind(),
            _ => return Err(Errno(FI_ENOSYS)),
        }
    }
    Ok(())
}
