//! The fabric, and its event queues. Endpoints need no connecting and
//! addresses are inserted at once, so no event ever comes.

use std::ffi::{c_char, c_int, c_void};

use super::call::call;
use super::counter::CounterObject;
use super::memory::slice;
use super::object::{header, pointer};
use super::queue::QueueObject;
use super::unsupported::table;
use super::{domain, opened, wait};
use crate::errno::{Errno, explained};
use crate::sys::*;
use crate::wait_object::Waiting;

static FABRIC_BASE: fi_ops = table!(fi_ops { close: close, } unsupported: bind control ops_open);
static FABRIC: fi_ops_fabric = table!(fi_ops_fabric { domain: domain::open, eq_open: open_events, trywait: try_wait, }
        unsupported: passive_ep wait_open);

static EVENTS_BASE: fi_ops =
    table!(fi_ops { close: close_events, control: control_events, } unsupported: bind ops_open);
static EVENTS: fi_ops_eq = table!(fi_ops_eq { read: read, readerr: read_error, sread: read_waiting, strerror: explain, }
    unsupported: write);

#[repr(C)]
struct EventQueue(fid_eq, Waiting);

pub unsafe extern "C" fn open(
    _: *mut fi_fabric_attr,
    fabric: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_FABRIC, context, &FABRIC_BASE);
    let made = Box::into_raw(Box::new(fid_fabric { fid, ops: pointer(&FABRIC), api_version: 0 }));
    opened::add(made, None);
    // SAFETY: the rules.
    unsafe { *fabric = made };
    0
}

unsafe extern "C" fn close(fabric: *mut fid) -> c_int {
    call(|| {
        if opened::has_domains(fabric) {
            return Err(explained(FI_EBUSY, "the fabric has an open domain; close that first"));
        }
        opened::remove(fabric);
        // SAFETY: the rules; it was boxed as this type.
        drop(unsafe { Box::from_raw(fabric.cast::<fid_fabric>()) });
        Ok(())
    })
}

unsafe extern "C" fn try_wait(_: *mut fid_fabric, objects: *mut *mut fid, count: c_int) -> c_int {
    // SAFETY: the rules; the class says which of our objects each one is.
    call(|| unsafe {
        slice(objects, count.max(0) as usize).iter().try_for_each(|&object| {
            match (*object).fclass as u32 {
                FI_CLASS_CQ => QueueObject::at(object).try_wait(),
                FI_CLASS_CNTR => CounterObject::at(object).try_wait(),
                FI_CLASS_EQ => Ok(()),
                _ => Err(Errno(FI_EINVAL)),
            }
        })
    })
}

unsafe extern "C" fn open_events(
    _: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    opened: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let waiting = Waiting::new((*attributes).wait_obj)?;
        if (*attributes).flags & FI_WRITE != 0 {
            return Err(Errno(FI_ENOSYS));
        }
        let public =
            fid_eq { fid: header(FI_CLASS_EQ, context, &EVENTS_BASE), ops: pointer(&EVENTS) };
        *opened = Box::into_raw(Box::new(EventQueue(public, waiting))).cast();
        Ok(())
    })
}

unsafe extern "C" fn close_events(queue: *mut fid) -> c_int {
    // SAFETY: the rules; it was boxed as this type.
    drop(unsafe { Box::from_raw(queue.cast::<EventQueue>()) });
    0
}

unsafe extern "C" fn control_events(queue: *mut fid, command: c_int, to: *mut c_void) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe { wait::control(&(*queue.cast::<EventQueue>()).1, command, to) })
}

const NO_EVENT: isize = -(FI_EAGAIN as isize);

extern "C" fn read(_: *mut fid_eq, _: *mut u32, _: *mut c_void, _: usize, _: u64) -> isize {
    NO_EVENT
}

extern "C" fn read_error(_: *mut fid_eq, _: *mut fi_eq_err_entry, _: u64) -> isize {
    NO_EVENT
}

extern "C" fn read_waiting(
    _: *mut fid_eq,
    _: *mut u32,
    _: *mut c_void,
    _: usize,
    timeout: c_int,
    _: u64,
) -> isize {
    wait::wait(timeout, wait::Signals::EndTheWait, |_| None).unwrap_or(NO_EVENT)
}

extern "C" fn explain(
    _: *mut fid_eq,
    _: c_int,
    _: *const c_void,
    _: *mut c_char,
    _: usize,
) -> *const c_char {
    c"no error".as_ptr()
}
