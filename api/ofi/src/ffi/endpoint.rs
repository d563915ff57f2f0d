//! `fi_endpoint`: all but its sends and receives.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::address_vector::AddressVectorObject;
use super::call::call;
use super::counter::CounterObject;
use super::memory::copy_out;
use super::object::{DomainObject, EndpointObject, header, pointer};
use super::queue::QueueObject;
use super::unsupported::{COLLECTIVE, table};
use super::{atomic, info, rma, transfer};
use crate::attributes;
use crate::errno::{Errno, Result, explained};
use crate::sys::*;

static BASE: fi_ops =
    table!(fi_ops { close: close, bind: bind, control: control, } unsupported: ops_open);
static CALLS: fi_ops_ep = table!(fi_ops_ep { cancel: cancel, getopt: get_option, setopt: set_option, }
    unsupported: tx_ctx rx_ctx rx_size_left tx_size_left);
static NAMING: fi_ops_cm = table!(fi_ops_cm { getname: name, }
    unsupported: setname getpeer connect listen accept reject shutdown join);

pub unsafe extern "C" fn open(
    domain: *mut fid_domain,
    info: *mut fi_info,
    opened: *mut *mut fid_ep,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let shared = &DomainObject::at(domain).shared;
        let attributes = attributes::fit(&info::read(&*info)).map_err(|name| {
            explained(FI_EINVAL, format!("the {name} is not on offer; pass what fi_getinfo gave"))
        })?;
        let source = info::source(&*info)?;
        let key = shared.control(|domain| domain.open_endpoint(&attributes, source))?;
        let public = fid_ep {
            fid: header(FI_CLASS_EP, context, &BASE),
            ops: pointer(&CALLS),
            cm: pointer(&NAMING),
            msg: pointer(&transfer::UNTAGGED),
            tagged: pointer(&transfer::TAGGED),
            rma: pointer(&rma::CALLS),
            atomic: pointer(&atomic::CALLS),
            collective: pointer(&COLLECTIVE),
        };
        *opened = EndpointObject::open(public, shared, key);
        Ok(())
    })
}

unsafe extern "C" fn close(endpoint: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        EndpointObject::close(endpoint, |endpoint| {
            // Its drop waits for peers, which may be endpoints that other threads poll under this lock.
            drop(endpoint.shared.control(|domain| domain.remove_endpoint(endpoint.own)));
            Ok(())
        })
    })
}

unsafe extern "C" fn bind(endpoint: *mut fid, other: *mut fid, flags: u64) -> c_int {
    // SAFETY: the rules; the class says which of our objects the other one is.
    call(|| unsafe {
        let endpoint = EndpointObject::at(endpoint);
        let check_domain = |shared| match Arc::ptr_eq(shared, &endpoint.shared) {
            true => Ok(()),
            false => Err(explained(FI_EDOMAIN, "bind only objects of the endpoint's own domain")),
        };
        match (*other).fclass as u32 {
            FI_CLASS_AV => {
                let vector = AddressVectorObject::at(other);
                check_domain(&vector.shared)?;
                endpoint.control(|endpoint| endpoint.bind_vector(vector.own))
            }
            FI_CLASS_CQ => {
                let queue = QueueObject::at(other);
                check_domain(&queue.shared)?;
                queue.shared.control(|domain| domain.bind_queue(endpoint.own, queue.own.key, flags))
            }
            FI_CLASS_CNTR => {
                let counter = CounterObject::at(other);
                check_domain(&counter.shared)?;
                endpoint.control(|endpoint| endpoint.bind_counter(&counter.own.counter, flags))
            }
            FI_CLASS_EQ => Ok(()),
            _ => Err(Errno(FI_EINVAL)),
        }
    })
}

unsafe extern "C" fn control(endpoint: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let (endpoint, flags) = (EndpointObject::at(endpoint), argument.cast::<u64>());
        match command as u32 {
            FI_ENABLE => endpoint.shared.control(|domain| domain.enable(endpoint.own))?,
            FI_GETOPSFLAG => *flags = endpoint.control(|it| it.default_flags(*flags, false))?,
            FI_SETOPSFLAG => _ = endpoint.control(|it| it.default_flags(*flags, true))?,
            _ => return Err(Errno(FI_ENOSYS)),
        }
        Ok(())
    })
}

unsafe extern "C" fn cancel(endpoint: *mut fid, context: *mut c_void) -> isize {
    call(|| {
        // SAFETY: the rules.
        unsafe { EndpointObject::at(endpoint) }.with(|endpoint| endpoint.cancel(context.addr()));
        Ok(())
    })
}

/// There is one option: the free space below which a multi-receive buffer is released.
fn check_option(level: c_int, name: c_int, len: usize) -> Result<()> {
    if (level as u32, name as u32) != (FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV) {
        return Err(Errno(FI_ENOPROTOOPT));
    }
    if len < size_of::<usize>() { Err(Errno(FI_ETOOSMALL)) } else { Ok(()) }
}

unsafe extern "C" fn get_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *mut c_void,
    len: *mut usize,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        check_option(level, name, len.replace(size_of::<usize>()))?;
        *value.cast() =
            EndpointObject::at(endpoint).control(|endpoint| *endpoint.min_multi_receive());
        Ok(())
    })
}

unsafe extern "C" fn set_option(
    endpoint: *mut fid,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: usize,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        check_option(level, name, len)?;
        EndpointObject::at(endpoint)
            .control(|endpoint| *endpoint.min_multi_receive() = *value.cast());
        Ok(())
    })
}

unsafe extern "C" fn name(endpoint: *mut fid, bytes: *mut c_void, len: *mut usize) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let address = EndpointObject::at(endpoint).control(|endpoint| endpoint.address());
        copy_out(&address.to_bytes(), bytes, &mut *len).then_some(()).ok_or(Errno(FI_ETOOSMALL))
    })
}
