//! `fi_cntr`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::call::call;
use super::object::{DomainObject, Object, check_wait_object, header, pointer, wait};
use super::unsupported::table;
use crate::counter::Counter;
use crate::errno::Errno;
use crate::sys::*;

pub type CounterObject = Object<fid_cntr, Arc<Counter>>;

const SUCCESSES: bool = false;
const ERRORS: bool = true;

static BASE: fi_ops = table!(fi_ops { close: close, } unsupported: bind control ops_open);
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
        check_wait_object((*attributes).wait_obj)?;
        if (*attributes).events != FI_CNTR_EVENTS_COMP || (*attributes).flags != 0 {
            return Err(Errno(FI_ENOSYS));
        }
        let public = fid_cntr { fid: header(FI_CLASS_CNTR, context, &BASE), ops: pointer(&CALLS) };
        *opened = CounterObject::open(public, &DomainObject::at(domain).shared, Arc::default());
        Ok(())
    })
}

unsafe extern "C" fn close(counter: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        CounterObject::close(counter, |it| it.shared.with(|domain| domain.close_counter(&it.own)))
    })
}

impl CounterObject {
    fn value(&self, which: bool) -> &AtomicU64 {
        if which == ERRORS { &self.own.errors } else { &self.own.successes }
    }

    /// Says whether anything moved.
    fn poll(&self) -> bool {
        let worked = self.shared.with(|domain| domain.poll_for(&self.own)) > 0;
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
    counter.value(WHICH).load(Acquire)
}

unsafe extern "C" fn add<const WHICH: bool>(counter: *mut fid_cntr, amount: u64) -> c_int {
    // SAFETY: the rules.
    unsafe { CounterObject::at(counter) }.value(WHICH).fetch_add(amount, Release);
    0
}

unsafe extern "C" fn set<const WHICH: bool>(counter: *mut fid_cntr, value: u64) -> c_int {
    // SAFETY: the rules.
    unsafe { CounterObject::at(counter) }.value(WHICH).store(value, Release);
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
    call(|| wait(timeout, attempt).unwrap_or(Err(Errno(FI_ETIMEDOUT))))
}
