//! `fi_domain`.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::call::call;
use super::object::{DomainObject, header, pointer};
use super::shared::Shared;
use super::unsupported::table;
use super::{address_vector, atomic, counter, endpoint, info, opened, queue, region};
use crate::domain::Domain;
use crate::errno::explained;
use crate::sys::*;

static BASE: fi_ops = table!(fi_ops { close: close, } unsupported: bind control ops_open);
static CALLS: fi_ops_domain = table!(fi_ops_domain {
    av_open: address_vector::open,
    cq_open: queue::open,
    cntr_open: counter::open,
    endpoint: endpoint::open,
    query_atomic: atomic::query,
} unsupported: scalable_ep poll_open stx_ctx srx_ctx query_collective);

pub unsafe extern "C" fn open(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    domain: *mut *mut fid_domain,
    context: *mut c_void,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let (threading, source) = (info::read(&*info).domain.threading, info::source(&*info)?);
        let shared = Shared::new(Domain::open(source.and_then(|it| it.ip()))?, threading);
        let fid = header(FI_CLASS_DOMAIN, context, &BASE);
        let public = fid_domain { fid, ops: pointer(&CALLS), mr: pointer(&region::CALLS) };
        *domain = DomainObject::open(public, &shared, (*fabric).api_version);
        opened::add(fabric, Some((*domain, threading)));
        Ok(())
    })
}

unsafe extern "C" fn close(domain: *mut fid) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        DomainObject::close(domain, |it| {
            if Arc::strong_count(&it.shared) > 1 {
                return Err(explained(FI_EBUSY, "the domain has open objects; close them first"));
            }
            opened::remove(domain);
            Ok(())
        })
    })
}
