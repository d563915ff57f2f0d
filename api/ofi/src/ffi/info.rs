//! `fi_getinfo`: reading hints, and writing the answer.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr::null_mut;

use spinwire::Address;

use super::call::call;
use super::memory::{slice, text};
use super::opened;
use crate::attributes::{self, Attributes, NAME};
use crate::errno::{Errno, Result, explained};
use crate::log;
use crate::naming::Place;
use crate::sys::*;

/// Before it, error entries were shorter.
const OLDEST_INTERFACE: u32 = version(1, 5);

/// A newer libfabric copies these structures at its own, larger size, and zero means "none" in the
/// fields that it has added.
const ROOM_TO_GROW: usize = 512;

/// # Safety
///
/// The pointers of `info` are null or valid.
pub unsafe fn read(info: &fi_info) -> Attributes {
    // SAFETY: the caller's promise.
    unsafe {
        Attributes {
            caps: info.caps,
            address_format: info.addr_format,
            send: info.tx_attr.as_ref().copied().unwrap_or_default(),
            receive: info.rx_attr.as_ref().copied().unwrap_or_default(),
            endpoint: info.ep_attr.as_ref().copied().unwrap_or_default(),
            domain: info.domain_attr.as_ref().copied().unwrap_or_default(),
        }
    }
}

/// The node and service that `info` has for its source, if any.
///
/// # Safety
///
/// As for [`read`].
pub unsafe fn source(info: &fi_info) -> Result<Option<Place>> {
    if info.src_addr.is_null() {
        return Ok(None);
    }
    // SAFETY: the caller's promise.
    let place = Place::from_bytes(unsafe { slice(info.src_addr.cast(), info.src_addrlen) });
    let unknown =
        || explained(FI_EINVAL, "the src_addr is not on offer; pass what fi_getinfo gave");
    place.map(Some).ok_or_else(unknown)
}

type Bytes = [u8; Address::LEN];

/// The source and the destination, of which a node and a service replace one.
unsafe fn addresses(
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: &fi_info,
) -> Option<[Option<Bytes>; 2]> {
    // SAFETY: the rules.
    let (node, service) = unsafe { (text(node), text(service)) };
    let pick = |is_source: bool, hint: *mut c_void, len: usize| {
        if (node.is_some() || service.is_some()) && is_source == (flags & FI_SOURCE != 0) {
            return Some(Some(
                Place::new(node.as_deref(), service.as_deref(), is_source)?.to_bytes(),
            ));
        } else if hint.is_null() {
            return Some(None);
        }
        // SAFETY: the rules.
        let bytes = Bytes::try_from(unsafe { slice(hint.cast::<u8>(), len) }).ok()?;
        (!is_source || Place::text_in(&bytes).is_some()).then_some(Some(bytes))
    };
    let source = pick(true, hints.src_addr, hints.src_addrlen)?;
    // Every answer has a source, if only "anywhere".
    let source = source.or_else(|| Some(Place::new(None, None, true)?.to_bytes()));
    Some([source, pick(false, hints.dest_addr, hints.dest_addrlen)?])
}

pub unsafe extern "C" fn get(
    interface: u32,
    node: *const c_char,
    service: *const c_char,
    flags: u64,
    hints: *const fi_info,
    answer: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let unmet = |hint| {
            log::info(format_args!("cannot meet the {hint} that was asked for"));
            Errno(FI_ENODATA)
        };
        let hints = hints.as_ref().copied().unwrap_or_default();
        let wanted = read(&hints);
        let fabric = hints.fabric_attr.as_ref().copied().unwrap_or_default();
        let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
        // Intel MPI first asks with version 0, to see which providers there are.
        if (1..OLDEST_INTERFACE).contains(&interface) {
            return Err(unmet("version"));
        } else if !is_ours(fabric.name) || !is_ours(wanted.domain.name) {
            return Err(unmet("name"));
        }
        let fitted = attributes::fit(&wanted).map_err(unmet)?;
        let (fabric, domain) =
            opened::matching(fabric.fabric, wanted.domain.domain, fitted.domain.threading)
                .ok_or_else(|| unmet("open fabric or domain"))?;
        let [source, destination] = addresses(node, service, flags, &hints)
            .ok_or_else(|| unmet("node, service or address"))?;
        *answer = allocate(fi_info {
            caps: fitted.caps,
            addr_format: fitted.address_format,
            src_addrlen: source.map_or(0, |bytes| bytes.len()),
            src_addr: source.map_or(Ok(null_mut()), allocate)?.cast(),
            dest_addrlen: destination.map_or(0, |bytes| bytes.len()),
            dest_addr: destination.map_or(Ok(null_mut()), allocate)?.cast(),
            tx_attr: allocate(fitted.send)?,
            rx_attr: allocate(fitted.receive)?,
            ep_attr: allocate(fitted.endpoint)?,
            domain_attr: allocate(fi_domain_attr {
                domain,
                name: libc::strdup(NAME.as_ptr()),
                ..fitted.domain
            })?,
            fabric_attr: allocate(fi_fabric_attr {
                fabric,
                name: libc::strdup(NAME.as_ptr()),
                ..Default::default()
            })?,
            ..Default::default()
        })?;
        Ok(())
    })
}

/// Moves `value` to where `fi_freeinfo` can free it.
fn allocate<T>(value: T) -> Result<*mut T> {
    // SAFETY: the block is new, large enough, and aligned for any C structure.
    unsafe {
        let block = libc::calloc(1, size_of::<T>() + ROOM_TO_GROW).cast::<T>();
        if block.is_null() {
            return Err(Errno(FI_ENOMEM));
        }
        block.write(value);
        Ok(block)
    }
}
