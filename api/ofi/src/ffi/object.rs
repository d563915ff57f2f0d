//! What a program's pointers lead to, and the way from there into the domain.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use spinwire_mpi::AdaptiveYield;

use crate::domain::Domain;
use crate::endpoint::Endpoint;
use crate::errno::{Errno, Result};
use crate::sys::*;

/// How long a blocking call polls before it starts to sleep between polls, and for how long it sleeps.
const SPIN: Duration = Duration::from_millis(2);
const SLEEP: Duration = Duration::from_micros(200);

/// A domain, as all its objects share it.
pub struct Shared {
    domain: UnsafeCell<Domain>,
    /// Absent under `FI_THREAD_DOMAIN`, where the program makes one call at a time.
    lock: Option<Mutex<()>>,
    pub yielding: AdaptiveYield,
}

// SAFETY: the lock, or the program's promise, lets one thread at a time at the domain.
unsafe impl Sync for Shared {}

impl Shared {
    pub fn new(domain: Domain, threading: fi_threading) -> Arc<Self> {
        let lock = (threading != FI_THREAD_DOMAIN).then(Mutex::default);
        Arc::new(Self { domain: UnsafeCell::new(domain), lock, yielding: AdaptiveYield::default() })
    }

    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Domain) -> R) -> R {
        let _held = self.lock.as_ref().map(hold);
        // SAFETY: we hold the lock, or the program makes one call at a time. No call comes back in.
        work(unsafe { &mut *self.domain.get() })
    }
}

#[cold]
fn hold(lock: &Mutex<()>) -> MutexGuard<'_, ()> {
    lock.lock().unwrap_or_else(PoisonError::into_inner)
}

/// libfabric's structure for an object, followed by what is ours.
#[repr(C)]
pub struct Object<Public, Own> {
    public: Public,
    pub shared: Arc<Shared>,
    pub own: Own,
}

pub type DomainObject = Object<fid_domain, ()>;
pub type EndpointObject = Object<fid_ep, usize>;

impl EndpointObject {
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Endpoint) -> R) -> R {
        let key = self.own;
        self.shared.with(
            #[inline(always)]
            move |domain| work(&mut domain.endpoints[key]),
        )
    }
}

impl<Public, Own> Object<Public, Own> {
    /// The pointer that the program holds until it closes the object.
    pub fn open(public: Public, shared: &Arc<Shared>, own: Own) -> *mut Public {
        Box::into_raw(Box::new(Self { public, shared: shared.clone(), own })).cast()
    }

    /// # Safety
    ///
    /// `pointer` came from [`Self::open`], and is not closed while the result is used.
    #[inline(always)]
    pub unsafe fn at<'a, Any>(pointer: *mut Any) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pointer.cast() }
    }

    /// Frees the object, unless `release` refuses.
    ///
    /// # Safety
    ///
    /// `pointer` came from [`Self::open`], and is not used again after a success.
    pub unsafe fn close(
        pointer: *mut fid,
        release: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            release(Self::at(pointer))?;
            drop(Box::from_raw(pointer.cast::<Self>()));
        }
        Ok(())
    }
}

/// The start of every object.
pub fn header(class: u32, context: *mut c_void, calls: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: pointer(calls) }
}

/// libfabric never writes to a table, though its pointers would let it.
pub fn pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}

/// Only polling can be waited with: there is no descriptor or condition to hand out.
pub fn check_wait_object(kind: fi_wait_obj) -> Result<()> {
    match kind {
        FI_WAIT_NONE | FI_WAIT_UNSPEC | FI_WAIT_YIELD => Ok(()),
        _ => Err(Errno(FI_ENOSYS)),
    }
}

/// Calls `attempt` until it gives something, or for `milliseconds` unless that is negative.
/// It is told to set its argument if anything moved, which keeps the thread awake.
pub fn wait<T>(milliseconds: i32, mut attempt: impl FnMut(&mut bool) -> Option<T>) -> Option<T> {
    let timeout = u64::try_from(milliseconds).map_or(Duration::MAX, Duration::from_millis);
    let start = Instant::now();
    let mut last_work = Duration::ZERO;
    loop {
        let mut worked = false;
        let (outcome, waited) = (attempt(&mut worked), start.elapsed());
        if outcome.is_some() || waited >= timeout {
            return outcome;
        } else if worked {
            last_work = waited;
        } else if waited - last_work > SPIN {
            std::thread::sleep(SLEEP);
        }
    }
}
