//! Taking locks and starting threads, in someone else's process.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

/// Nothing behind our mutexes is left half changed by a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `start` with every signal blocked, so that a thread that it starts never takes one of the
/// host program's.
#[allow(unsafe_code)]
pub fn without_signals<T>(start: impl FnOnce() -> T) -> T {
    // SAFETY: zeros are a valid signal set, and both sets outlive the calls.
    let before = unsafe {
        let (mut all, mut before) = mem::zeroed();
        libc::sigfillset(&raw mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const all, &raw mut before);
        before
    };
    let outcome = start();
    // SAFETY: the set is the one that the kernel gave above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, &raw const before, ptr::null_mut()) };
    outcome
}
