//! `fi_msg` and `fi_tagged`: eighteen ways to call three functions.

use std::ffi::c_void;

use super::call::code;
use super::memory::{outgoing, piece, pieces, slice};
use super::object::EndpointObject;
use super::unsupported::table;
use crate::buffer::UserBuffer;
use crate::endpoint::{Destination, Filter, Kind, Options};
use crate::errno::Result;
use crate::sys::*;

pub type Bytes = *const c_void;
pub type Context = *mut c_void;
/// Registrations of buffers, which we never need.
pub type Descriptor = *mut c_void;
pub type Descriptors = *mut Descriptor;

/// This and [`receive`] make their code before they leave the domain, where it is still a constant.
#[inline(always)]
unsafe fn inject(
    endpoint: *mut fid_ep,
    destination: Destination,
    bytes: Bytes,
    len: usize,
) -> Result<isize> {
    // SAFETY: the rules.
    let (endpoint, bytes) = unsafe { (EndpointObject::at(endpoint), slice(bytes.cast(), len)) };
    Ok(endpoint.with(
        #[inline(always)]
        move |endpoint| code(endpoint.inject(destination, bytes)),
    ))
}

unsafe fn send(
    endpoint: *mut fid_ep,
    destination: Destination,
    from: &[iovec],
    options: Options,
) -> Result<()> {
    // SAFETY: the rules.
    unsafe {
        EndpointObject::at(endpoint)
            .with(|it| it.send(destination, options, |copied| outgoing(from, copied)))
    }
}

#[inline(always)]
unsafe fn receive(
    endpoint: *mut fid_ep,
    filter: Filter,
    to: &[iovec],
    options: Options,
) -> Result<isize> {
    // SAFETY: the rules.
    let (endpoint, buffer) = unsafe { (EndpointObject::at(endpoint), UserBuffer::new(to)) };
    Ok(endpoint.with(
        #[inline(always)]
        move |endpoint| code(endpoint.receive(filter, options, buffer)),
    ))
}

#[inline(always)]
pub fn plain(context: Context) -> Options {
    Options { context: context.expose_provenance(), flags: None }
}

#[inline(always)]
pub fn flagged(context: Context, flags: u64) -> Options {
    Options { flags: Some(flags), ..plain(context) }
}

#[inline(always)]
pub fn data_if_flagged(data: u64, flags: u64) -> Option<u64> {
    (flags & FI_REMOTE_CQ_DATA != 0).then_some(data)
}

#[inline(always)]
fn tagged(to: fi_addr_t, tag: u64, data: Option<u64>) -> Destination {
    Destination { to, kind: Kind::Tagged, tag, data }
}

#[inline(always)]
fn untagged(to: fi_addr_t, data: Option<u64>) -> Destination {
    Destination { to, kind: Kind::Untagged, tag: 0, data }
}

#[inline(always)]
fn matching(from: fi_addr_t, tag: u64, ignore: u64) -> Filter {
    Filter { from, kind: Kind::Tagged, tag, ignore }
}

#[inline(always)]
fn any_untagged(from: fi_addr_t) -> Filter {
    Filter { from, kind: Kind::Untagged, tag: 0, ignore: 0 }
}

/// A table whose calls each only put their arguments in order.
macro_rules! adapters {
    ($type:ident { $($name:ident($($argument:ident: $kind:ty),*) $body:block)* }) => {
        table!($type { $($name: {
            unsafe extern "C" fn $name($($argument: $kind),*) -> isize {
                // Apart, or the catching of panics would pass it the arguments through memory.
                #[inline(never)]
                #[allow(clippy::too_many_arguments, reason = "they are libfabric's")]
                unsafe fn body($($argument: $kind),*) -> isize {
                    #[inline(always)]
                    unsafe fn result($($argument: $kind),*) -> Result<impl $crate::ffi::call::Success> {
                        // SAFETY: the rules.
                        unsafe { $body }
                    }
                    // SAFETY: the rules.
                    $crate::ffi::call::code(unsafe { result($($argument),*) })
                }
                // SAFETY: the rules.
                $crate::ffi::call::without_panics(move || unsafe { body($($argument),*) })
            }
            $name
        },)* })
    };
}

pub(super) use adapters;

pub static TAGGED: fi_ops_tagged = adapters!(fi_ops_tagged {
    inject(ep: *mut fid_ep, bytes: Bytes, len: usize, to: fi_addr_t, tag: u64) {
        self::inject(ep, tagged(to, tag, None), bytes, len)
    }
    injectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, to: fi_addr_t, tag: u64) {
        self::inject(ep, tagged(to, tag, Some(data)), bytes, len)
    }
    send(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, to: fi_addr_t, tag: u64,
        context: Context) {
        self::send(ep, tagged(to, tag, None), &piece(bytes, len), plain(context))
    }
    senddata(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, data: u64, to: fi_addr_t,
        tag: u64, context: Context) {
        self::send(ep, tagged(to, tag, Some(data)), &piece(bytes, len), plain(context))
    }
    sendv(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, to: fi_addr_t, tag: u64,
        context: Context) {
        self::send(ep, tagged(to, tag, None), pieces(iov, count)?, plain(context))
    }
    sendmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, context, data, .. } = *message;
        let destination = tagged(addr, tag, data_if_flagged(data, flags));
        self::send(ep, destination, pieces(msg_iov, iov_count)?, flagged(context, flags))
    }
    recv(ep: *mut fid_ep, buffer: *mut c_void, len: usize, _keys: Descriptor, from: fi_addr_t, tag: u64,
        ignore: u64, context: Context) {
        receive(ep, matching(from, tag, ignore), &piece(buffer, len), plain(context))
    }
    recvv(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, from: fi_addr_t,
        tag: u64, ignore: u64, context: Context) {
        receive(ep, matching(from, tag, ignore), pieces(iov, count)?, plain(context))
    }
    recvmsg(ep: *mut fid_ep, message: *const fi_msg_tagged, flags: u64) {
        let fi_msg_tagged { msg_iov, iov_count, addr, tag, ignore, context, .. } = *message;
        // These take no bytes, and a program may leave their buffer unset.
        let count = if flags & (FI_PEEK | FI_DISCARD) == 0 { iov_count } else { 0 };
        receive(ep, matching(addr, tag, ignore), pieces(msg_iov, count)?, flagged(context, flags))
    }
});

pub static UNTAGGED: fi_ops_msg = adapters!(fi_ops_msg {
    inject(ep: *mut fid_ep, bytes: Bytes, len: usize, to: fi_addr_t) {
        self::inject(ep, untagged(to, None), bytes, len)
    }
    injectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, to: fi_addr_t) {
        self::inject(ep, untagged(to, Some(data)), bytes, len)
    }
    send(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, to: fi_addr_t, context: Context) {
        self::send(ep, untagged(to, None), &piece(bytes, len), plain(context))
    }
    senddata(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, data: u64, to: fi_addr_t,
        context: Context) {
        self::send(ep, untagged(to, Some(data)), &piece(bytes, len), plain(context))
    }
    sendv(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, to: fi_addr_t,
        context: Context) {
        self::send(ep, untagged(to, None), pieces(iov, count)?, plain(context))
    }
    sendmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, data, .. } = *message;
        let destination = untagged(addr, data_if_flagged(data, flags));
        self::send(ep, destination, pieces(msg_iov, iov_count)?, flagged(context, flags))
    }
    recv(ep: *mut fid_ep, buffer: *mut c_void, len: usize, _keys: Descriptor, from: fi_addr_t,
        context: Context) {
        receive(ep, any_untagged(from), &piece(buffer, len), plain(context))
    }
    recvv(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, from: fi_addr_t,
        context: Context) {
        receive(ep, any_untagged(from), pieces(iov, count)?, plain(context))
    }
    recvmsg(ep: *mut fid_ep, message: *const fi_msg, flags: u64) {
        let fi_msg { msg_iov, iov_count, addr, context, .. } = *message;
        receive(ep, any_untagged(addr), pieces(msg_iov, iov_count)?, flagged(context, flags))
    }
});
