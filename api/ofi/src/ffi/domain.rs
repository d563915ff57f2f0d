//! `fi_domain`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::call::call;
use super::object::{DomainObject, Shared, header, pointer};
use super::unsupported::table;
use super::{address_vector, counter, endpoint, info, queue};
use crate::domain::Domain;
use crate::errno::explained;
use crate::sys::*;

static BASE: fi_ops = table!(fi_ops { close: close, } unsupported: bind control ops_open);
static CALLS: fi_ops_domain = table!(fi_ops_domain {
    av_open: address_vector::open,
    cq_open: queue::open,
    cntr_open: counter::open,
    endpoint: endpoint::open,
} unsupported: scalable_ep poll_open stx_ctx srx_ctx query_atomic query_collective);
/// No buffer needs registering, and there is no remote access to register one for.
static REGISTRATION: fi_ops_mr = table!(fi_ops_mr {} unsupported: reg regv regattr);

pub unsafe extern "C" fn open(
    _: *mut fid_fabric,
    info: *mut fi_info,
    opened: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let shared = Shared::new(Domain::open()?, info::read(&*info).domain.threading);
        let fid = header(FI_CLASS_DOMAIN, context, &BASE);
        let public = fid_domain { fid, ops: pointer(&CALLS), mr: pointer(&REGISTRATION) };
        *opened = DomainObject::open(public, &shared, ());
        Ok(())
    })
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        DomainObject::close(domain, |domain| match Arc::strong_count(&domain.shared) {
            1 => Ok(()),
            _ => Err(explained(FI_EBUSY, "the domain has open objects; close them first")),
        })
    })
}
