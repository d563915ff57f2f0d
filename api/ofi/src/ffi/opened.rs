//! The fabrics and domains that are open, which `fi_getinfo` matches and gives back.

use std::ptr::with_exposed_provenance_mut as pointer;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::sys::*;

struct Open {
    fabric: usize,
    /// With the threading model that it serves. None in the entry of the fabric itself.
    domain: Option<(usize, fi_threading)>,
}

/// Oldest first.
static OPEN: Mutex<Vec<Open>> = Mutex::new(Vec::new());

fn all() -> MutexGuard<'static, Vec<Open>> {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn add(fabric: *mut fid_fabric, domain: Option<(*mut fid_domain, fi_threading)>) {
    let domain = domain.map(|(domain, threading)| (domain.expose_provenance(), threading));
    all().push(Open { fabric: fabric.expose_provenance(), domain });
}

pub fn remove(object: *mut fid) {
    all().retain(|it| it.domain.map_or(it.fabric, |(domain, _)| domain) != object.addr());
}

pub fn has_domains(fabric: *mut fid) -> bool {
    all().iter().any(|it| it.fabric == fabric.addr() && it.domain.is_some())
}

/// The fabric and the domain that hints name, and for a null one the oldest that fits, if any does.
/// Nothing if one that is named is another provider's, or cannot serve `threading`.
pub fn matching(
    fabric: *mut fid_fabric,
    domain: *mut fid_domain,
    threading: fi_threading,
) -> Option<(*mut fid_fabric, *mut fid_domain)> {
    let all = all();
    let mut of_fabric = all.iter().filter(|it| fabric.is_null() || it.fabric == fabric.addr());
    let first_fabric = of_fabric.clone().next().map(|it| it.fabric);
    let found = of_fabric.find_map(|it| {
        let (address, served) = it.domain?;
        let is_named = domain.is_null() || address == domain.addr();
        let serves = served != FI_THREAD_DOMAIN || threading == FI_THREAD_DOMAIN;
        (is_named && serves).then_some((it.fabric, address))
    });
    let (found_fabric, found_domain) = found.unwrap_or((first_fabric.unwrap_or(0), 0));
    let is_met = (fabric.is_null() || found_fabric != 0) && (domain.is_null() || found_domain != 0);
    is_met.then(|| (pointer(found_fabric), pointer(found_domain)))
}
