//! `fi_mr`. The program chooses keys, and peers give offsets. Local buffers need no registration.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::call::call;
use super::counter::CounterObject;
use super::memory::{piece, slice};
use super::object::{DomainObject, Object, header};
use super::unsupported::table;
use crate::attributes::TARGET;
use crate::buffer::UserBuffer;
use crate::endpoint::Registration;
use crate::errno::{Errno, explained};
use crate::sys::*;

/// With its key, if peers may access it.
type RegionObject = Object<fid_mr, Option<u64>>;

/// Flags that only say what the memory will be used for.
const ADVICE: u64 = FI_RMA_EVENT;

static BASE: fi_ops =
    table!(fi_ops { close: close, bind: bind, control: control, } unsupported: ops_open);
pub static CALLS: fi_ops_mr =
    table!(fi_ops_mr { reg: register, regv: register_pieces, regattr: register_described });

#[allow(clippy::too_many_arguments, reason = "they are libfabric's")]
unsafe extern "C" fn register_pieces(
    domain: *mut fid,
    pieces: *const iovec,
    count: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    opened: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules, by which the memory stays valid until it is deregistered.
    call(|| unsafe {
        let (shared, pieces) = (&DomainObject::at(domain).shared, slice(pieces, count));
        // MPICH tries that for a dynamic window, and then does without.
        let is_everything = |it: &iovec| it.iov_base.is_null() && it.iov_len > 0;
        let is_too_long = |it: &iovec| it.iov_len > isize::MAX as usize;
        if flags & !ADVICE != 0 {
            return Err(Errno(FI_EBADFLAGS));
        } else if count > 1 || offset != 0 {
            return Err(explained(FI_EINVAL, "a region is one piece of memory, with offset 0"));
        } else if pieces.iter().any(|it| is_everything(it) || is_too_long(it)) {
            return Err(explained(FI_EINVAL, "a region must be memory that the process has"));
        }
        let exposed = (access & TARGET != 0).then_some(key);
        if let Some(key) = exposed {
            let registration =
                Registration { memory: UserBuffer::new(pieces), access, counter: None };
            shared.control(|domain| domain.register(key, registration))?;
        }
        let fid = header(FI_CLASS_MR, context, &BASE);
        *opened = RegionObject::open(fid_mr { fid, key, ..Default::default() }, shared, exposed);
        Ok(())
    })
}

#[allow(clippy::too_many_arguments, reason = "they are libfabric's")]
unsafe extern "C" fn register(
    domain: *mut fid,
    start: *const c_void,
    len: usize,
    access: u64,
    offset: u64,
    key: u64,
    flags: u64,
    opened: *mut *mut fid_mr,
    context: *mut c_void,
) -> c_int {
    let only = piece(start, len);
    // SAFETY: the rules.
    unsafe {
        register_pieces(domain, only.as_ptr(), 1, access, offset, key, flags, opened, context)
    }
}

unsafe extern "C" fn register_described(
    domain: *mut fid,
    it: *const fi_mr_attr,
    flags: u64,
    opened: *mut *mut fid_mr,
) -> c_int {
    // SAFETY: the rules. Fields are read one by one, as an older program's structure is shorter. The
    // first is the pieces, which are in a union since libfabric 2.0.
    unsafe {
        if (*it).auth_key_size != 0 {
            return call(|| Err(explained(FI_EINVAL, "a region cannot have an auth_key")));
        }
        let (pieces, count) = (*it.cast::<*const iovec>(), (*it).iov_count);
        let (access, offset, key) = ((*it).access, (*it).offset, (*it).requested_key);
        register_pieces(domain, pieces, count, access, offset, key, flags, opened, (*it).context)
    }
}

unsafe extern "C" fn close(region: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        RegionObject::close(region, |it| {
            it.own.into_iter().for_each(|key| it.shared.control(|domain| domain.deregister(key)));
            Ok(())
        })
    })
}

unsafe extern "C" fn bind(region: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the rules; the class says which of our objects the other one is.
    call(|| unsafe {
        let region = RegionObject::at(region);
        match ((*other).fclass as u32, region.own) {
            // Every endpoint has it already.
            (FI_CLASS_EP, _) => Ok(()),
            (FI_CLASS_CNTR, Some(key)) if flags == FI_REMOTE_WRITE => {
                let counter = CounterObject::at(other);
                if !Arc::ptr_eq(&counter.shared, &region.shared) {
                    return Err(explained(FI_EDOMAIN, "bind a counter of the region's own domain"));
                }
                region.shared.control(|domain| domain.count_writes(key, &counter.own.counter))
            }
            _ => Err(explained(FI_EINVAL, "a region takes only a counter for FI_REMOTE_WRITE")),
        }
    })
}

/// A region is enabled from the start, and follows the process's mappings.
extern "C" fn control(_: *mut fid, command: c_int, _: *mut c_void) -> c_int {
    call(|| matches!(command as u32, FI_ENABLE | FI_REFRESH).then_some(()).ok_or(Errno(FI_ENOSYS)))
}
