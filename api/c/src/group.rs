//! What publishers and subscribers share: groups, addresses and names.

use std::ffi::c_char;

use spinwire::{Group, HostPort};

use crate::foreign::{slice, text};
use crate::status::Refusal;

/// Room for the name of a publisher or a subscriber, and its closing zero.
pub const SPINWIRE_NAME_SIZE: usize = 65;

pub fn name_of(name: &str) -> [c_char; SPINWIRE_NAME_SIZE] {
    let name = &name.as_bytes()[..name.floor_char_boundary(SPINWIRE_NAME_SIZE - 1)];
    std::array::from_fn(|index| name.get(index).map_or(0, |&byte| byte as c_char))
}

pub unsafe fn parse_group(group: *const c_char, name: &str) -> Result<Group, Refusal> {
    // SAFETY: passed on from the caller.
    unsafe { text(group, name) }?.parse().map_err(Refusal::invalid)
}

pub unsafe fn addresses(
    list: *const *const c_char,
    count: usize,
    name: &str,
) -> Result<Vec<HostPort>, Refusal> {
    // SAFETY: passed on from the caller.
    unsafe { slice(list, count, name)?.iter().map(|&it| host_port(it, name)).collect() }
}

pub unsafe fn host_port(address: *const c_char, name: &str) -> Result<HostPort, Refusal> {
    // SAFETY: passed on from the caller.
    Ok(HostPort(unsafe { text(address, name) }?.into()))
}
