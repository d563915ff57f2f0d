//! `fi_atomic`.

use std::borrow::Cow;
use std::ffi::{c_int, c_void};

use spinwire::{AtomicOp, Atomics};

use super::call::call;
use super::memory::slice;
use super::object::EndpointObject;
use super::rma::{at, only_target};
use super::transfer::{
    Bytes, Context, Descriptor, Descriptors, adapters, data_if_flagged, flagged, plain,
};
use super::unsupported::table;
use crate::atomic::Family;
use crate::attributes::{IOV_LIMIT, MAX_ATOMIC_SIZE};
use crate::buffer::UserBuffer;
use crate::endpoint::{Access, Options, Target};
use crate::errno::{Errno, Result, explained};
use crate::sys::*;

type Numbers = *const fi_ioc;

/// A call's arrays: its operands, its masks or expected values, and the room for its results.
#[derive(Clone, Copy)]
struct Arrays<'a>(Family, [&'a [fi_ioc]; 3]);

fn one(start: *const c_void, count: usize) -> [fi_ioc; 1] {
    [fi_ioc { addr: start.cast_mut(), count }]
}

fn bytes_of(array: &[fi_ioc], size: usize) -> impl Iterator<Item = iovec> {
    array.iter().map(move |piece| iovec { iov_base: piece.addr, iov_len: piece.count * size })
}

unsafe fn joined(array: &[fi_ioc], size: usize) -> Cow<'_, [u8]> {
    // SAFETY: the rules.
    let mut parts =
        bytes_of(array, size).map(|it| unsafe { slice(it.iov_base.cast(), it.iov_len) });
    match array.len() {
        0 | 1 => parts.next().unwrap_or_default().into(),
        _ => parts.collect::<Vec<_>>().concat().into(),
    }
}

unsafe fn atomic(
    endpoint: *mut fid_ep,
    Arrays(family, arrays @ [operands, seconds, results]): Arrays,
    (datatype, op): (fi_datatype, fi_op),
    target: Target,
    options: Option<Options>,
) -> Result<()> {
    let (op, datatype) = family.translate(datatype, op)?;
    let size = datatype.size();
    let count = |array: &[fi_ioc]| array.iter().map(|it| it.count).fold(0, usize::saturating_add);
    if arrays.iter().any(|array| array.len() > IOV_LIMIT) {
        return Err(explained(FI_EINVAL, "an array has more pieces than iov_limit; pack it"));
    } else if arrays.iter().any(|array| count(array) > MAX_ATOMIC_SIZE / size) {
        return Err(explained(
            FI_EMSGSIZE,
            "the array is longer than fi_atomicvalid allows; split it",
        ));
    }
    // SAFETY: the rules. A load's operands may be unset.
    unsafe {
        let operands = joined(if op == AtomicOp::Load { &[] } else { operands }, size);
        let seconds = joined(seconds, size);
        let room = match results {
            [] => UserBuffer::default(),
            [only] => UserBuffer::new(&[iovec { iov_base: only.addr, iov_len: only.count * size }]),
            _ => UserBuffer::new(&Vec::from_iter(bytes_of(results, size))),
        };
        let atomics = Atomics::new(op, datatype, &operands, &seconds);
        let access = Access::Atomic { atomics, fetches: family != Family::Plain };
        EndpointObject::at(endpoint)
            .with(|it| it.access(access, target, options, |_| Ok(room.into_buffer())))
    }
}

unsafe fn described(
    endpoint: *mut fid_ep,
    message: *const fi_msg_atomic,
    (family, seconds, results): (Family, &[fi_ioc], &[fi_ioc]),
    flags: u64,
) -> Result<()> {
    // SAFETY: the rules.
    unsafe {
        let it = *message;
        let remote = only_target(slice(it.rma_iov, it.rma_iov_count))?;
        let target = Target {
            data: data_if_flagged(it.data, flags),
            ..at(it.addr, remote.addr, remote.key)
        };
        let arrays = Arrays(family, [slice(it.msg_iov, it.iov_count), seconds, results]);
        atomic(endpoint, arrays, (it.datatype, it.op), target, Some(flagged(it.context, flags)))
    }
}

const TRANSFERS: fi_ops_atomic = adapters!(fi_ops_atomic {
    write(ep: *mut fid_ep, operands: Bytes, count: usize, _keys: Descriptor, peer: fi_addr_t, offset: u64,
        key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        let arrays = Arrays(Family::Plain, [&one(operands, count), &[], &[]]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    writev(ep: *mut fid_ep, operands: Numbers, _keys: Descriptors, count: usize, peer: fi_addr_t, offset: u64,
        key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        let arrays = Arrays(Family::Plain, [slice(operands, count), &[], &[]]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    writemsg(ep: *mut fid_ep, message: *const fi_msg_atomic, flags: u64) {
        described(ep, message, (Family::Plain, &[], &[]), flags)
    }
    inject(ep: *mut fid_ep, operands: Bytes, count: usize, peer: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, op: fi_op) {
        let arrays = Arrays(Family::Plain, [&one(operands, count), &[], &[]]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), None)
    }
    readwrite(ep: *mut fid_ep, operands: Bytes, count: usize, _keys: Descriptor, results: *mut c_void,
        _result_keys: Descriptor, peer: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: Context) {
        let arrays = Arrays(Family::Fetch, [&one(operands, count), &[], &one(results, count)]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    readwritev(ep: *mut fid_ep, operands: Numbers, _keys: Descriptors, count: usize, results: *mut fi_ioc,
        _result_keys: Descriptors, result_count: usize, peer: fi_addr_t, offset: u64, key: u64,
        datatype: fi_datatype, op: fi_op, context: Context) {
        let arrays = Arrays(Family::Fetch, [slice(operands, count), &[], slice(results, result_count)]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    readwritemsg(ep: *mut fid_ep, message: *const fi_msg_atomic, results: *mut fi_ioc,
        _result_keys: Descriptors, result_count: usize, flags: u64) {
        described(ep, message, (Family::Fetch, &[], slice(results, result_count)), flags)
    }
    compwrite(ep: *mut fid_ep, operands: Bytes, count: usize, _keys: Descriptor, seconds: Bytes,
        _second_keys: Descriptor, results: *mut c_void, _result_keys: Descriptor, peer: fi_addr_t,
        offset: u64, key: u64, datatype: fi_datatype, op: fi_op, context: Context) {
        let arrays = Arrays(Family::Compare, [&one(operands, count), &one(seconds, count), &one(results, count)]);
        atomic(ep, arrays, (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    compwritev(ep: *mut fid_ep, operands: Numbers, _keys: Descriptors, count: usize, seconds: Numbers,
        _second_keys: Descriptors, second_count: usize, results: *mut fi_ioc, _result_keys: Descriptors,
        result_count: usize, peer: fi_addr_t, offset: u64, key: u64, datatype: fi_datatype, op: fi_op,
        context: Context) {
        let arrays = [slice(operands, count), slice(seconds, second_count), slice(results, result_count)];
        atomic(ep, Arrays(Family::Compare, arrays), (datatype, op), at(peer, offset, key), Some(plain(context)))
    }
    compwritemsg(ep: *mut fid_ep, message: *const fi_msg_atomic, seconds: Numbers, _second_keys: Descriptors,
        second_count: usize, results: *mut fi_ioc, _result_keys: Descriptors, result_count: usize, flags: u64) {
        described(ep, message, (Family::Compare, slice(seconds, second_count), slice(results, result_count)), flags)
    }
});

const FAMILIES: [Family; 3] = [Family::Plain, Family::Fetch, Family::Compare];

pub static CALLS: fi_ops_atomic = fi_ops_atomic {
    writevalid: Some(most_numbers::<0>),
    readwritevalid: Some(most_numbers::<1>),
    compwritevalid: Some(most_numbers::<2>),
    ..TRANSFERS
};

unsafe extern "C" fn most_numbers<const FAMILY: usize>(
    _: *mut fid_ep,
    datatype: fi_datatype,
    op: fi_op,
    count: *mut usize,
) -> c_int {
    // SAFETY: the rules.
    call(|| FAMILIES[FAMILY].limits(datatype, op).map(|limits| unsafe { *count = limits.count }))
}

pub unsafe extern "C" fn query(
    _: *mut fid_domain,
    datatype: fi_datatype,
    op: fi_op,
    limits: *mut fi_atomic_attr,
    flags: u64,
) -> c_int {
    call(|| {
        let family = match flags {
            0 => Family::Plain,
            FI_FETCH_ATOMIC => Family::Fetch,
            FI_COMPARE_ATOMIC => Family::Compare,
            FI_TAGGED => return Err(Errno(FI_EOPNOTSUPP)),
            _ => return Err(Errno(FI_EBADFLAGS)),
        };
        // SAFETY: the rules.
        family.limits(datatype, op).map(|found| unsafe { *limits = found })
    })
}
