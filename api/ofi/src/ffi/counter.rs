//! `fi_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::call::call;
use super::object::{DomainObject, Object, header, pointer};
use super::unsupported::table;
use super::wait::{self, Signals, wait};
use crate::counter::Counter;
use crate::errno::{Errno, Result};
use crate::sys::*;
use crate::wait_object::Waiting;

pub type CounterObject = Object<fid_cntr, Own>;

pub struct Own {
    pub counter: Arc<Counter>,
    waiting: Waiting,
    /// The successes and the errors, as the program last saw them.
    seen: [AtomicU64; 2],
}

const SUCCESSES: bool = false;
const ERRORS: bool = true;

static BASE: fi_ops = table!(fi_ops { close: close, control: control, } unsupported: bind ops_open);
static CALLS: fi_ops_cntr = table!(fi_ops_cntr {
    read: read::<SUCCESSES>,
    readerr: read::<ERRORS>,
    add: add::<SUCCESSES>,
    adderr: add::<ERRORS>,
    set: set::<SUCCESSES>,
    seterr: set::<ERRORS>,
    wait: wait_for,
});

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    attributes: *mut fi_cntr_attr,
    opened: *mut *mut fid_cntr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let waiting = Waiting::new((*attributes).wait_obj)?;
        if (*attributes).events != FI_CNTR_EVENTS_COMP || (*attributes).flags != 0 {
            return Err(Errno(FI_ENOSYS));
        }
        let public = fid_cntr { fid: header(FI_CLASS_CNTR, context, &BASE), ops: pointer(&CALLS) };
        let own = Own { counter: Arc::default(), waiting, seen: Default::default() };
        *opened = CounterObject::open(public, &DomainObject::at(domain).shared, own);
        Ok(())
    })
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        CounterObject::close(counter, |it| {
            it.shared.control(|domain| domain.close_counter(&it.own.counter))
        })
    })
}

unsafe extern "C" fn control(counter: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe { wait::control(&CounterObject::at(counter).own.waiting, command, argument) })
}

impl CounterObject {
    fn value(&self, which: bool) -> &AtomicU64 {
        let counter = &self.own.counter;
        if which == ERRORS { &counter.errors } else { &counter.successes }
    }

    /// A value, and whether it is new to the program.
    fn look(&self, which: bool) -> (u64, bool) {
        let (value, seen) = (self.value(which).load(Acquire), &self.own.seen[usize::from(which)]);
        let is_new = seen.load(Relaxed) != value;
        seen.store(value, Relaxed);
        (value, is_new)
    }

    pub fn try_wait(&self) -> Result<()> {
        let object = self.own.waiting.object()?;
        self.shared.try_wait(object, |domain, is_news| {
            let bound = domain.endpoints_of(&self.own.counter);
            let (work, is_armed) = domain.arm(&bound, object, is_news)?;
            Ok((work, is_armed & !self.look(SUCCESSES).1 & !self.look(ERRORS).1))
        })
    }

    /// Says whether anything moved.
    fn poll(&self) -> bool {
        let worked =
            self.shared.data(|domain| domain.poll_for(&self.own.counter) > 0, |worked| *worked);
        if worked {
            self.shared.yielding.after_work()
        } else {
            self.shared.yielding.after_empty_poll()
        }
        worked
    }
}

unsafe extern "C" fn read<const WHICH: bool>(counter: *mut fid_cntr) -> u64 {
    // SAFETY: the rules.
    let counter = unsafe { CounterObject::at(counter) };
    call::<c_int>(|| {
        counter.poll();
        Ok(())
    });
    counter.look(WHICH).0
}

unsafe extern "C" fn add<const WHICH: bool>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the rules.
    let counter = unsafe { CounterObject::at(counter) };
    counter.value(WHICH).fetch_add(amount, Release);
    counter.own.waiting.signal();
    0
}

unsafe extern "C" fn set<const WHICH: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the rules.
    let counter = unsafe { CounterObject::at(counter) };
    counter.value(WHICH).store(value, Release);
    counter.own.waiting.signal();
    0
}

unsafe extern "C" fn wait_for(counter: *mut fid_cntr, threshold: u64, timeout: c_int) -> c_int {
    // SAFETY: the rules.
    let counter = unsafe { CounterObject::at(counter) };
    let errors = counter.value(ERRORS).load(Acquire);
    let attempt = |worked: &mut bool| {
        *worked = counter.poll();
        if counter.value(SUCCESSES).load(Acquire) >= threshold {
            return Some(Ok(()));
        }
        (counter.value(ERRORS).load(Acquire) != errors).then_some(Err(Errno(FI_EAVAIL)))
    };
    call(|| wait(timeout, Signals::Ignored, attempt).unwrap_or(Err(Errno(FI_ETIMEDOUT))))
}
