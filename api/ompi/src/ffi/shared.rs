//! State that is locked only if the program has asked for `MPI_THREAD_MULTIPLE`.

use std::cell::UnsafeCell;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::sys;

#[inline(always)]
pub fn uses_threads() -> bool {
    // SAFETY: it is set before any component is started.
    unsafe { sys::opal_uses_threads }
}

pub struct Shared<T> {
    value: UnsafeCell<T>,
    lock: Mutex<()>,
}

// SAFETY: either the lock is taken, or the program makes one MPI call at a time. Open MPI's objects
// belong to no thread.
unsafe impl<T> Sync for Shared<T> {}

impl<T> Shared<T> {
    pub const fn new(value: T) -> Self {
        Self { value: UnsafeCell::new(value), lock: Mutex::new(()) }
    }

    /// `work` must not come here again. So it runs no callback of Open MPI's, which may make any call.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut T) -> R) -> R {
        let guard = uses_threads().then(|| self.lock());
        // SAFETY: no other thread is here, and nor is this one.
        let result = work(unsafe { &mut *self.value.get() });
        guard.into_iter().for_each(unlock);
        result
    }

    #[cold]
    #[inline(never)]
    fn lock(&self) -> MutexGuard<'_, ()> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cold]
#[inline(never)]
fn unlock(_: MutexGuard<'_, ()>) {}
