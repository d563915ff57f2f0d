//! `fi_getinfo`: reading hints, and writing the answer.

use std::ffi::{CStr, c_char, c_int};
use std::ptr::null_mut;

use spinwire::Address;

use super::call::call;
use crate::attributes::{self, Attributes, NAME};
use crate::errno::{Errno, Result};
use crate::log;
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

pub unsafe extern "C" fn get(
    interface: u32,
    node: *const c_char,
    service: *const c_char,
    _flags: u64,
    hints: *const fi_info,
    answer: *mut *mut fi_info,
) -> c_int {
    // SAFETY: the rules.
    call(|| unsafe {
        let hints = hints.as_ref().copied().unwrap_or_default();
        let wanted = read(&hints);
        let fabric = hints.fabric_attr.as_ref().copied().unwrap_or_default();
        let is_ours = |name: *mut c_char| name.is_null() || CStr::from_ptr(name) == NAME;
        let fitted = if interface < OLDEST_INTERFACE {
            Err("version")
        } else if !node.is_null() || !service.is_null() || !hints.src_addr.is_null() {
            Err("node, service or src_addr")
        } else if !hints.dest_addr.is_null() && hints.dest_addrlen != Address::LEN {
            Err("dest_addr")
        } else if !is_ours(fabric.name) || !is_ours(wanted.domain.name) {
            Err("name")
        } else {
            attributes::fit(&wanted)
        };
        let fitted = fitted.map_err(|hint| {
            log::info(format_args!("cannot meet the {hint} that was asked for"));
            Errno(FI_ENODATA)
        })?;
        let destination = hints.dest_addr.cast::<[u8; Address::LEN]>().as_ref();
        *answer = allocate(fi_info {
            caps: fitted.caps,
            addr_format: fitted.address_format,
            dest_addrlen: destination.map_or(0, |bytes| bytes.len()),
            dest_addr: destination.map_or(Ok(null_mut()), |bytes| allocate(*bytes))?.cast(),
            tx_attr: allocate(fitted.send)?,
            rx_attr: allocate(fitted.receive)?,
            ep_attr: allocate(fitted.endpoint)?,
            domain_attr: allocate(fi_domain_attr {
                name: libc::strdup(NAME.as_ptr()),
                ..fitted.domain
            })?,
            fabric_attr: allocate(fi_fabric_attr {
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
