//! `fi_rma`.

use std::ffi::c_void;

use super::memory::{outgoing, piece, pieces, slice};
use super::object::EndpointObject;
use super::transfer::{
    Bytes, Context, Descriptor, Descriptors, adapters, data_if_flagged, flagged, plain,
};
use super::unsupported::table;
use crate::endpoint::{Access, Options, Target};
use crate::errno::{Result, explained};
use crate::sys::*;

pub fn at(peer: fi_addr_t, offset: u64, key: u64) -> Target {
    Target { peer, key, offset, data: None }
}

pub fn only_target<T: Copy>(targets: &[T]) -> Result<T> {
    match targets {
        [only] => Ok(*only),
        _ => Err(explained(FI_EINVAL, "an access has one piece at its target; make one for each")),
    }
}

unsafe fn access(
    endpoint: *mut fid_ep,
    access: Access,
    target: Target,
    local: &[iovec],
    options: Option<Options>,
) -> Result<()> {
    let is_write = matches!(access, Access::Write);
    // SAFETY: the rules.
    unsafe {
        EndpointObject::at(endpoint).with(|it| {
            it.access(access, target, options, |copied| outgoing(local, copied && is_write))
        })
    }
}

unsafe fn described(
    endpoint: *mut fid_ep,
    kind: Access,
    message: *const fi_msg_rma,
    flags: u64,
) -> Result<()> {
    // SAFETY: the rules.
    unsafe {
        let fi_msg_rma { msg_iov, iov_count, addr, rma_iov, rma_iov_count, context, data, .. } =
            *message;
        let (local, remote) =
            (pieces(msg_iov, iov_count)?, only_target(slice(rma_iov, rma_iov_count))?);
        if local.iter().map(|piece| piece.iov_len).sum::<usize>() > remote.len {
            return Err(explained(FI_EINVAL, "the local pieces are longer than the remote one"));
        }
        let data = data_if_flagged(data, flags).filter(|_| matches!(kind, Access::Write));
        let target = Target { data, ..at(addr, remote.addr, remote.key) };
        access(endpoint, kind, target, local, Some(flagged(context, flags)))
    }
}

pub static CALLS: fi_ops_rma = adapters!(fi_ops_rma {
    read(ep: *mut fid_ep, buffer: *mut c_void, len: usize, _keys: Descriptor, peer: fi_addr_t, offset: u64,
        key: u64, context: Context) {
        access(ep, Access::Read, at(peer, offset, key), &piece(buffer, len), Some(plain(context)))
    }
    readv(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, peer: fi_addr_t, offset: u64,
        key: u64, context: Context) {
        access(ep, Access::Read, at(peer, offset, key), pieces(iov, count)?, Some(plain(context)))
    }
    readmsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) {
        described(ep, Access::Read, message, flags)
    }
    write(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, peer: fi_addr_t, offset: u64,
        key: u64, context: Context) {
        access(ep, Access::Write, at(peer, offset, key), &piece(bytes, len), Some(plain(context)))
    }
    writev(ep: *mut fid_ep, iov: *const iovec, _keys: Descriptors, count: usize, peer: fi_addr_t, offset: u64,
        key: u64, context: Context) {
        access(ep, Access::Write, at(peer, offset, key), pieces(iov, count)?, Some(plain(context)))
    }
    writemsg(ep: *mut fid_ep, message: *const fi_msg_rma, flags: u64) {
        described(ep, Access::Write, message, flags)
    }
    writedata(ep: *mut fid_ep, bytes: Bytes, len: usize, _keys: Descriptor, data: u64, peer: fi_addr_t,
        offset: u64, key: u64, context: Context) {
        let target = Target { data: Some(data), ..at(peer, offset, key) };
        access(ep, Access::Write, target, &piece(bytes, len), Some(plain(context)))
    }
    inject(ep: *mut fid_ep, bytes: Bytes, len: usize, peer: fi_addr_t, offset: u64, key: u64) {
        access(ep, Access::Write, at(peer, offset, key), &piece(bytes, len), None)
    }
    injectdata(ep: *mut fid_ep, bytes: Bytes, len: usize, data: u64, peer: fi_addr_t, offset: u64, key: u64) {
        let target = Target { data: Some(data), ..at(peer, offset, key) };
        access(ep, Access::Write, target, &piece(bytes, len), None)
    }
});
