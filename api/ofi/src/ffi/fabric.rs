//! The fabric, and its event queues. Neither has any state: endpoints need no connecting and
//! addresses are inserted at once, so no event ever comes.

use std::ffi::{c_char, c_int, c_void};

use super::call::call;
use super::domain;
use super::object::{check_wait_object, header, pointer, wait};
use super::unsupported::table;
use crate::errno::Errno;
use crate::sys::*;

static FABRIC_BASE: fi_ops =
    table!(fi_ops { close: close::<fid_fabric>, } unsupported: bind control ops_open);
static FABRIC: fi_ops_fabric = table!(fi_ops_fabric { domain: domain::open, eq_open: open_events, }
    unsupported: passive_ep wait_open trywait);

static EVENTS_BASE: fi_ops =
    table!(fi_ops { close: close::<fid_eq>, } unsupported: bind control ops_open);
static EVENTS: fi_ops_eq = table!(fi_ops_eq { read: read, readerr: read_error, sread: read_waiting, strerror: explain, }
    unsupported: write);

pub unsafe extern "C" fn open(
    _: *mut fi_fabric_attr,
    opened: *mut *mut fid_fabric,
    context: *mut c_void,
) -> c_int {
    let fid = header(FI_CLASS_FABRIC, context, &FABRIC_BASE);
    let fabric = fid_fabric { fid, ops: pointer(&FABRIC), api_version: 0 };
    // SAFETY: the rules.
    unsafe { *opened = Box::into_raw(Box::new(fabric)) };
    0
}

unsafe extern "C" fn close<Public>(object: *mut fid) -> c_int {
    // SAFETY: the rules; it was boxed as this type.
    drop(unsafe { Box::from_raw(object.cast::<Public>()) });
    0
}

unsafe extern "C" fn open_events(
    _: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    opened: *mut *mut fid_eq,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        check_wait_object((*attributes).wait_obj)?;
        if (*attributes).flags & FI_WRITE != 0 {
            return Err(Errno(FI_ENOSYS));
        }
        let fid = header(FI_CLASS_EQ, context, &EVENTS_BASE);
        *opened = Box::into_raw(Box::new(fid_eq { fid, ops: pointer(&EVENTS) }));
        Ok(())
    })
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
    wait(timeout, |_| None).unwrap_or(NO_EVENT)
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
