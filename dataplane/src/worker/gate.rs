//! A lock whose owner pays two plain stores and a load, and whose rare visitor pays for both.
//!
//! The owner sets `busy` and then reads `open`. The visitor clears `open`, makes every running
//! thread of the process pass a memory barrier, and goes in only if `busy` is clear. So at least
//! one of them sees the other. The gate then stays shut, and the owner's next entry takes a mutex.
//!
//! A fork wipes the words, so that in the child the gate is shut for good. So it is once the
//! process's exit has seized it.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU32, AtomicU64, compiler_fence};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;
use std::time::Duration;

use rustix::thread::{MembarrierCommand, membarrier};

use crate::base::{
    Frame, MemoryError, SharedRegion, find_frame, store_stack_pointer, store_thread,
};

#[repr(C)]
struct Words {
    /// The owner's stack pointer or thread while it is inside, and otherwise zero.
    busy: AtomicU64,
    open: AtomicU32,
    /// Zero in a forked child.
    life: AtomicU32,
}

const ALIVE: u32 = 1;
const POISONED: u32 = 2;
const TAKEN: u32 = 3;
const SEIZED: u32 = 4;

/// How long an owner is held once the exit is through with its value. It then gets errors, in case
/// some later destructor waits for its thread.
const HELD_AFTER_SEIZURE: Duration = Duration::from_secs(1);

struct Shared<T> {
    page: SharedRegion,
    /// Held by a visitor while it is inside.
    visit: Mutex<()>,
    /// Without it the gate never opens, and the owner takes the mutex every time.
    has_barrier: bool,
    /// Gone once `life` says that it is taken.
    value: UnsafeCell<ManuallyDrop<T>>,
}

// SAFETY: the protocol above lets one thread at a time at `value`.
unsafe impl<T: Send> Sync for Shared<T> {}

impl<T> Shared<T> {
    fn words(&self) -> &Words {
        // SAFETY: the start of a page, and any bits are valid atomics.
        unsafe { &*self.page.as_ptr().cast() }
    }

    /// For a holder of the mutex. Says whether the owner is sure to see it at its next entry.
    fn shut(&self) -> bool {
        let open = &self.words().open;
        let has_failed =
            open.swap(0, SeqCst) != 0 && membarrier(MembarrierCommand::PrivateExpedited).is_err();
        if has_failed {
            open.store(1, Relaxed);
        }
        !has_failed
    }
}

/// Shuts the gate for good if it is dropped, so that what a panic left half done is never used.
struct PoisonGuard<'a>(&'a Words);

impl Drop for PoisonGuard<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.life.store(POISONED, Relaxed);
        self.0.open.store(0, Relaxed);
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
    shared.words().life.store(ALIVE, Relaxed);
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
        store_stack_pointer(&words.busy);
        compiler_fence(SeqCst);
        if words.open.load(Acquire) == 0 && !self.reopen() {
            return None;
        }
        // SAFETY: `busy` keeps visitors out, and none is inside: the gate was open, or we have
        // had the mutex since.
        Some(Inside { words, value: unsafe { &mut *self.value } })
    }

    /// As [`Self::enter`], for a stay that outlasts the call which began it.
    #[inline(always)]
    pub fn hold(&mut self) -> Option<Held<'_, T>> {
        self.enter().map(Held)
    }

    /// Waits for a visitor to leave. `busy` stays set, so no other comes in.
    #[cold]
    fn reopen(&self) -> bool {
        let shared = &**self.shared;
        let Words { busy, open, life } = shared.words();
        if life.load(Relaxed) == ALIVE {
            let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
            // The visitor may have panicked.
            if life.load(Relaxed) == ALIVE {
                open.store(shared.has_barrier.into(), Relaxed);
                return true;
            }
        }
        // An error would have the thread complain, or exit a second time.
        if life.load(Relaxed) == SEIZED {
            busy.store(0, Release);
            while life.load(Relaxed) == SEIZED {
                std::thread::sleep(HELD_AFTER_SEIZURE);
            }
            std::thread::sleep(HELD_AFTER_SEIZURE);
        }
        false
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

    /// Takes the value out for good, except in a forked child or after a seizure.
    pub fn take(&mut self) -> Option<T> {
        let shared = &**self.shared;
        if self.is_forked() {
            return None;
        }
        let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
        if matches!(shared.words().life.load(Relaxed), TAKEN | SEIZED) {
            return None;
        }
        shared.words().life.store(TAKEN, Relaxed);
        shared.words().open.store(0, Relaxed);
        // SAFETY: we hold the mutex and are not inside, and nobody enters or takes from now on.
        Some(unsafe { self.value.read() })
    }

    pub fn is_forked(&self) -> bool {
        self.shared.words().life.load(Relaxed) == 0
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
        self.words.busy.store(0, Release);
    }
}

pub struct Held<'a, T>(Inside<'a, T>);

impl<T> Held<'_, T> {
    /// The value is whole, and the program's own code runs until [`Self::resume`].
    #[inline(always)]
    pub fn suspend(&mut self) {
        store_thread(&self.0.words.busy);
    }

    #[inline(always)]
    pub fn resume(&mut self) -> &mut T {
        store_stack_pointer(&self.0.words.busy);
        self.0.value
    }
}

impl<T> Visitor<T> {
    /// Runs `work` inside, unless the owner is there or has gone.
    pub fn visit<R>(&self, work: impl FnOnce(&mut T) -> R) -> Option<R> {
        let shared = &*self.0;
        // Looked at first as well, to spare a busy owner the barrier.
        let is_busy = || shared.words().busy.load(Acquire) != 0;
        if is_busy() {
            return None;
        }
        let _visit = shared.visit.lock().unwrap_or_else(PoisonError::into_inner);
        if !shared.shut() || is_busy() || shared.words().life.load(Relaxed) != ALIVE {
            return None;
        }
        let guard = PoisonGuard(shared.words());
        // SAFETY: the owner is outside, and will find the gate shut and wait for the mutex.
        let result = work(unsafe { &mut *shared.value.get() });
        std::mem::forget(guard);
        Some(result)
    }

    pub fn is_alive(&self) -> bool {
        self.0.words().life.load(Relaxed) == ALIVE
    }

    /// Whether the owner waits to come in.
    pub fn is_wanted(&self) -> bool {
        self.0.words().busy.load(Relaxed) != 0
    }

    /// Shuts the owner out for good, for the process's exit.
    pub fn seize(&self) -> Option<Seizure<T>> {
        let _visit = self.0.visit.lock().unwrap_or_else(PoisonError::into_inner);
        let life = &self.0.words().life;
        (life.load(Relaxed) == ALIVE && self.0.shut()).then(|| {
            life.store(SEIZED, Relaxed);
            Seizure { shared: self.0.clone(), has_taken: false }
        })
    }
}

/// An owner that comes back is held until this is dropped.
pub struct Seizure<T> {
    shared: Arc<Shared<T>>,
    has_taken: bool,
}

impl<T> Seizure<T> {
    /// Takes the value once the owner is outside, or has called `exit` from inside. There is none
    /// if a panic or a signal has left it half changed. Only the exiting thread may call this.
    pub fn take(&mut self) -> Poll<Option<T>> {
        let Words { busy, life, .. } = self.shared.words();
        let frame = Some(busy.load(Acquire)).filter(|&it| it != 0).map(find_frame);
        if self.has_taken || life.load(Relaxed) != SEIZED || frame == Some(Frame::Interrupted) {
            return Poll::Ready(None);
        } else if frame == Some(Frame::Elsewhere) {
            return Poll::Pending;
        }
        self.has_taken = true;
        // SAFETY: nobody enters or takes any more. The owner is outside, or waits for `exit` to return.
        Poll::Ready(Some(unsafe { self.shared.value.get().cast::<T>().read() }))
    }
}

impl<T> Drop for Seizure<T> {
    fn drop(&mut self) {
        self.shared.words().life.store(TAKEN, Relaxed);
    }
}
