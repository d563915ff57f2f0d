//! A lock whose owner pays two plain stores and a load, and whose rare visitor pays for both.
//!
//! The owner sets `BUSY` and then reads `OPEN`. The visitor clears `OPEN`, makes every running
//! thread of the process pass a memory barrier, and goes in only if `BUSY` is clear. So at least
//! one of them sees the other. The gate then stays shut, and the owner's next entry takes a mutex.
//!
//! A fork wipes the words, so that in the child the gate is shut for good.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, compiler_fence};
use std::sync::{Arc, Mutex, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};

use crate::base::{MemoryError, SharedRegion};

type Words = [AtomicU32; 3];
const BUSY: usize = 0;
const OPEN: usize = 1;
/// Zero in a forked child.
const LIFE: usize = 2;

const ALIVE: u32 = 1;
const POISONED: u32 = 2;
const TAKEN: u32 = 3;

struct Shared<T> {
    page: SharedRegion,
    /// Held by a visitor while it is inside.
    visit: Mutex<()>,
    /// Without it the gate never opens, and the owner takes the mutex every time.
    has_barrier: bool,
    /// Gone once `LIFE` says that it is taken.
    value: UnsafeCell<ManuallyDrop<T>>,
}

// SAFETY: the protocol above lets one thread at a time at `value`.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    fn words(&self) -> &Words {
        // SAFETY: the start of a page, and any bits are valid atomics.
        unsafe { &*self.page.as_ptr().cast() }
    }

    fn word(&self, which: usize) -> &AtomicU32 {
        &self.words()[which]
    }
}

/// Shuts the gate for good if it is dropped, so that what a panic left half done is never used.
struct PoisonGuard<'a>(&'a Words);

impl Drop for PoisonGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0[LIFE].store(POISONED, Relaxed);
        self.0[OPEN].store(0, Relaxed);
    }
}

pub struct Owner<T> {
    /// Copies of what `shared` leads to, which spare the hot path a load.
    words: *const Words,
    value: *mut T,
    shared: ManuallyDrop<Arc<Shared<T>>>,
}

// SAFETY: the pointers lead into `shared`, and entering takes `&mut self`.
unsafe impl<T: Send> Send for Owner<T> {}

pub struct Visitor<T>(Arc<Shared<T>>);

pub fn gate<T>(value: T) -> Result<(Owner<T>, Visitor<T>), MemoryError> {
    let shared = Arc::new(Shared {
        page: SharedRegion::wiped_on_fork(rustix::param::page_size())?,
        visit: Mutex::new(()),
        has_barrier: membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok(),
        value: UnsafeCell::new(ManuallyDrop::new(value)),
    });
    shared.word(LIFE).store(ALIVE, Relaxed);
    // Straight from the cell, so that no reference made later invalidates it.
    let value = shared.value.get().cast();
    let words = &raw const *shared.words();
    Ok((Owner { words, value, shared: ManuallyDrop::new(shared.clone()) }, Visitor(shared)))
}

impl<T> Owner<T> {
    /// Nothing in a forked child, or after a panic inside.
    #[inline(always)]
    pub fn enter(&mut self) -> Option<Inside<'_, T>> {
        // SAFETY: the page lives as long as `shared`.
        let words = unsafe { &*self.words };
        words[BUSY].store(1, Relaxed);
        compiler_fence(SeqCst);
        if words[OPEN].load(Acquire) == 0 && !self.reopen() {
            return None;
        }
        // SAFETY: `BUSY` keeps visitors out, and none is inside: the gate was open, or we have
        // had the mutex since.
        Some(Inside { words, value: unsafe { &mut *self.value } })
    }

    /// Waits for a visitor to leave. `BUSY` stays set, so no other comes in.
    #[cold]
    fn reopen(&self) -> bool {
        let shared = &**self.shared;
        if shared.word(LIFE).load(Relaxed) != ALIVE {
            return false;
        }
        let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
        // The visitor may have panicked.
        let is_alive = shared.word(LIFE).load(Relaxed) == ALIVE;
        shared.word(OPEN).store((is_alive && shared.has_barrier).into(), Relaxed);
        is_alive
    }

    /// Runs `work` inside. If it panics, what it left half done is never used again.
    #[inline(always)]
    pub fn run<R>(&mut self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let mut inside = self.enter()?;
        let guard = PoisonGuard(inside.words);
        let result = work(&mut inside);
        std::mem::forget(guard);
        Some(result)
    }

    /// Takes the value out for good, except in a forked child.
    pub fn take(&mut self) -> Option<T> {
        let shared = &**self.shared;
        if matches!(shared.word(LIFE).load(Relaxed), 0 | TAKEN) {
            return None;
        }
        let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
        shared.word(LIFE).store(TAKEN, Relaxed);
        shared.word(OPEN).store(0, Relaxed);
        // SAFETY: we hold the mutex and are not inside, and nobody enters or takes from now on.
        Some(unsafe { self.value.read() })
    }

    pub fn is_forked(&self) -> bool {
        self.shared.word(LIFE).load(Relaxed) == 0
    }
}

impl<T> Drop for Owner<T> {
    fn drop(&mut self) {
        // In a forked child the value's mappings and threads are not there to be torn down.
        if !self.is_forked() {
            drop(self.take());
            // SAFETY: this is the last use of the field.
            unsafe { ManuallyDrop::drop(&mut self.shared) };
        }
    }
}

pub struct Inside<'a, T> {
    words: &'a Words,
    value: &'a mut T,
}

impl<T> Deref for Inside<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        self.value
    }
}

impl<T> DerefMut for Inside<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        self.value
    }
}

impl<T> Drop for Inside<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.words[BUSY].store(0, Release);
    }
}

impl<T> Visitor<T> {
    /// Runs `work` inside, unless the owner is there or has gone.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let shared = &*self.0;
        // Looked at first as well, to spare a busy owner the barrier.
        let is_busy = || shared.word(BUSY).load(Acquire) != 0;
        if is_busy() {
            return None;
        }
        let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
        if shared.word(OPEN).swap(0, SeqCst) != 0
            && membarrier(MembarrierCommand::PrivateExpedited).is_err()
        {
            shared.word(OPEN).store(1, Relaxed);
            return None;
        }
        if is_busy() || shared.word(LIFE).load(Relaxed) != ALIVE {
            return None;
        }
        let guard = PoisonGuard(shared.words());
        // SAFETY: the owner is outside, and will find the gate shut and wait for the mutex.
        let result = work(unsafe { &mut *shared.value.get() });
        std::mem::forget(guard);
        Some(result)
    }

    /// Whether the owner waits to come in.
    pub fn is_wanted(&self) -> bool {
        self.0.word(BUSY).load(Relaxed) != 0
    }
}
