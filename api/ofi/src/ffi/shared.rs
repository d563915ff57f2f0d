//! A domain as all its objects share it, and how one thread at a time gets at it.
//!
//! Under `FI_THREAD_DOMAIN` the program makes one data call at a time, so those take no lock. Control
//! calls may come from any thread all the same. A data call marks that it is inside and then reads
//! `must_lock`. A control call sets that, has every core pass a barrier, and waits for the mark to go.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, compiler_fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::thread::{MembarrierCommand, membarrier};
use spinwire_mpi::AdaptiveYield;

use crate::domain::Domain;
use crate::errno::{Errno, Result};
use crate::sys::*;
use crate::wait_object::WaitObject;

/// Those that have been through `fi_trywait` since anything happened.
type Sleepers = Vec<Arc<WaitObject>>;

pub struct Shared {
    domain: UnsafeCell<Domain>,
    is_inside: AtomicBool,
    /// Also set while there are sleepers, whom a call must wake.
    must_lock: AtomicBool,
    always_locks: bool,
    lock: Mutex<Sleepers>,
    pub yielding: AdaptiveYield,
}

// SAFETY: one thread at a time gets at the domain, as described above.
unsafe impl Sync for Shared {}

struct Inside<'a>(&'a AtomicBool);

impl Drop for Inside<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.store(false, Release);
    }
}

impl Shared {
    pub fn new(domain: Domain, threading: fi_threading) -> Arc<Self> {
        let always_locks = threading != FI_THREAD_DOMAIN
            || membarrier(MembarrierCommand::RegisterPrivateExpedited).is_err();
        Arc::new(Self {
            domain: UnsafeCell::new(domain),
            is_inside: false.into(),
            must_lock: always_locks.into(),
            always_locks,
            lock: Mutex::default(),
            yielding: AdaptiveYield::default(),
        })
    }

    /// A data call. `is_news` says whether its result should wake the threads that sleep.
    #[inline(always)]
    pub fn data<R>(
        &self,
        work: impl FnOnce(&mut Domain) -> R,
        is_news: impl FnOnce(&R) -> bool,
    ) -> R {
        self.is_inside.store(true, Relaxed);
        let _inside = Inside(&self.is_inside);
        compiler_fence(SeqCst);
        let held = self.must_lock.load(Acquire).then(|| self.lock_instead());
        // SAFETY: we hold the lock, or control calls wait for us. No call comes back in.
        let result = work(unsafe { &mut *self.domain.get() });
        if let Some(held) = held {
            self.unlock(held, is_news(&result));
        }
        result
    }

    pub fn control<R>(&self, work: impl FnOnce(&mut Domain) -> R) -> R {
        let held = self.lock();
        if !self.always_locks {
            self.must_lock.store(true, SeqCst);
            membarrier(MembarrierCommand::PrivateExpedited).expect("the process has registered");
            while self.is_inside.load(Acquire) {
                std::thread::yield_now();
            }
        }
        // SAFETY: no data call is inside, and each new one waits for the lock.
        let result = work(unsafe { &mut *self.domain.get() });
        self.unlock(held, true);
        result
    }

    /// `fi_trywait`, which is a data call. `arm` is told whether anything has happened since the last
    /// one for `object`. It gives the work of its polls, and whether the thread may sleep.
    pub fn try_wait(
        &self,
        object: &Arc<WaitObject>,
        arm: impl FnOnce(&mut Domain, bool) -> Result<(usize, bool)>,
    ) -> Result<()> {
        let mut held = self.lock();
        let is_listed = held.iter().any(|other| Arc::ptr_eq(other, object));
        object.clear();
        // SAFETY: we hold the lock, and any other data call takes it too or is not made meanwhile.
        let (work, may_sleep) = arm(unsafe { &mut *self.domain.get() }, !is_listed)?;
        held.extend((!is_listed).then(|| object.clone()));
        self.unlock(held, work > 0);
        may_sleep.then_some(()).ok_or(Errno(FI_EAGAIN))
    }

    fn lock(&self) -> MutexGuard<'_, Sleepers> {
        self.lock.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    #[inline(never)]
    fn lock_instead(&self) -> MutexGuard<'_, Sleepers> {
        self.is_inside.store(false, Release);
        self.lock()
    }

    #[cold]
    #[inline(never)]
    fn unlock(&self, mut held: MutexGuard<'_, Sleepers>, is_news: bool) {
        if is_news {
            held.drain(..).for_each(|sleeper| sleeper.signal());
        }
        self.must_lock.store(self.always_locks || !held.is_empty(), Release);
    }
}
