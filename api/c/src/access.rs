//! Puts, gets and atomics on the regions of peers.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use spinwire::{Atomic, AtomicOp, Atomics, Datatype, Peer, RegionKey, Remote, Worker};

use crate::active::{spinwire_sender, with_sender};
use crate::foreign::{buffer, offer, required, slice, slice_mut, timeout, unused};
use crate::peer::spinwire_peer;
use crate::status::{Refusal, spinwire_status};
use crate::tagged::spinwire_operation;
use crate::worker::{spinwire_worker, with_worker};

/// A place in a peer's region. Zero is the default of each field.
#[repr(C)]
pub struct spinwire_remote {
    pub key: u64,
    pub offset: u64,
    /// For the notification.
    pub immediate: u64,
    /// Whether the peer's handler of `channel` gets a notification, once the access has taken effect.
    pub notifies: bool,
    pub channel: u8,
    /// For later versions. It must be zero.
    pub reserved: u32,
}

impl spinwire_remote {
    #[inline(always)]
    fn checked(self) -> Result<Remote, Refusal> {
        unused(&[self.reserved.into()], "at")?;
        let at = RegionKey::from_bits(self.key).at(self.offset);
        Ok(if self.notifies { at.notify(self.channel, self.immediate) } else { at })
    }
}

/// Leaves the number as it is.
pub const SPINWIRE_LOAD: c_int = 1;
pub const SPINWIRE_SWAP: c_int = 2;
/// Integers wrap round.
pub const SPINWIRE_ADD: c_int = 3;
pub const SPINWIRE_MIN: c_int = 4;
pub const SPINWIRE_MAX: c_int = 5;
/// This and the next three work only on integers.
pub const SPINWIRE_AND: c_int = 6;
pub const SPINWIRE_OR: c_int = 7;
pub const SPINWIRE_XOR: c_int = 8;
/// Replaces the bits that a mask has.
pub const SPINWIRE_MASKED_SWAP: c_int = 9;
/// Replaces the number if it has the same bits as an expected value.
pub const SPINWIRE_COMPARE_SWAP: c_int = 10;

/// The types of numbers. The address of one in its region must be a multiple of its size.
pub const SPINWIRE_UINT32: c_int = 101;
pub const SPINWIRE_INT32: c_int = 102;
pub const SPINWIRE_FLOAT: c_int = 103;
pub const SPINWIRE_UINT64: c_int = 104;
pub const SPINWIRE_INT64: c_int = 105;
pub const SPINWIRE_DOUBLE: c_int = 106;

/// One operation on each number of an array. Each number changes atomically, but not all at once.
#[repr(C)]
pub struct spinwire_atomics {
    /// From SPINWIRE_LOAD to SPINWIRE_COMPARE_SWAP.
    pub op: c_int,
    /// From SPINWIRE_UINT32 to SPINWIRE_DOUBLE.
    pub datatype: c_int,
    pub count: usize,
    /// A load has none.
    pub operands: *const c_void,
    /// The masks of a masked swap, or the expected values of a compare-and-swap.
    pub seconds: *const c_void,
}

/// The same, checked.
struct Numbers<'a> {
    op: AtomicOp,
    datatype: Datatype,
    len: usize,
    operands: &'a [u8],
    seconds: &'a [u8],
}

impl spinwire_atomics {
    #[inline(always)]
    unsafe fn checked<'a>(self) -> Result<Numbers<'a>, Refusal> {
        let unknown = || {
            Refusal::invalid(
                "there is no such atomic; give an `op` like SPINWIRE_ADD and a `datatype` like SPINWIRE_UINT64",
            )
        };
        let op = match self.op {
            SPINWIRE_LOAD => AtomicOp::Load,
            SPINWIRE_SWAP => AtomicOp::Swap,
            SPINWIRE_ADD => AtomicOp::Add,
            SPINWIRE_MIN => AtomicOp::Min,
            SPINWIRE_MAX => AtomicOp::Max,
            SPINWIRE_AND => AtomicOp::And,
            SPINWIRE_OR => AtomicOp::Or,
            SPINWIRE_XOR => AtomicOp::Xor,
            SPINWIRE_MASKED_SWAP => AtomicOp::MaskedSwap,
            SPINWIRE_COMPARE_SWAP => AtomicOp::CompareSwap,
            _ => return Err(unknown()),
        };
        let datatype = match self.datatype {
            SPINWIRE_UINT32 => Datatype::U32,
            SPINWIRE_INT32 => Datatype::I32,
            SPINWIRE_FLOAT => Datatype::F32,
            SPINWIRE_UINT64 => Datatype::U64,
            SPINWIRE_INT64 => Datatype::I64,
            SPINWIRE_DOUBLE => Datatype::F64,
            _ => return Err(unknown()),
        };
        let len = self.count.saturating_mul(datatype.size());
        let first = if op == AtomicOp::Load { 0 } else { len };
        let second =
            if matches!(op, AtomicOp::MaskedSwap | AtomicOp::CompareSwap) { len } else { 0 };
        // SAFETY: passed on from the caller.
        let (operands, seconds) = unsafe {
            (
                slice(self.operands.cast(), first, "operands")?,
                slice(self.seconds.cast(), second, "seconds")?,
            )
        };
        Ok(Numbers { op, datatype, len, operands, seconds })
    }
}

/// Evaluates `$body` with `$atomic` bound to the one number's operation, at its own type.
macro_rules! with_one_number {
    ($numbers:ident, $atomic:ident => $body:expr) => {{
        let not_one = || Refusal::invalid("`count` is not 1; use spinwire_post_atomics for an array");
        match $numbers.datatype {
            _ if $numbers.len != $numbers.datatype.size() => return Err(not_one()),
            Datatype::U32 => with_one_number!(u32, $numbers, $atomic => $body),
            Datatype::I32 => with_one_number!(i32, $numbers, $atomic => $body),
            Datatype::F32 => with_one_number!(f32, $numbers, $atomic => $body),
            Datatype::U64 => with_one_number!(u64, $numbers, $atomic => $body),
            Datatype::I64 => with_one_number!(i64, $numbers, $atomic => $body),
            _ => with_one_number!(f64, $numbers, $atomic => $body),
        }
    }};
    ($type:ty, $numbers:ident, $atomic:ident => $body:expr) => {{
        let read = |bytes: &[u8]| <$type>::from_ne_bytes(bytes.try_into().unwrap_or_default());
        let $atomic = Atomic::with($numbers.op, read($numbers.operands), read($numbers.seconds));
        $body
    }};
}

/// Writes a copy of `data` to a peer's region. It has no completion: a flush says how it ended.
/// Accesses to one peer take effect once each, in the order of their calls.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_put(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    data: *const c_void,
    len: usize,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |it| {
            Ok(it.put(peer, at.checked()?, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// spinwire_put, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_put(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    at: spinwire_remote,
    data: *const c_void,
    len: usize,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |it| {
            Ok(it.put(peer, at.checked()?, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// Writes `data` to a peer's region, and completes when that has taken effect. Leave it alone until then.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_put(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    data: *const c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(operation, worker.post_put(peer, at.checked()?, buffer(data, len)?)?.to_bits())
        })
    }
}

/// Fills `data` from a peer's region. Leave it alone until the operation completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_get(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    data: *mut c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(operation, worker.post_get(peer, at.checked()?, buffer(data, len)?)?.to_bits())
        })
    }
}

/// Fills `data` from a peer's region, polling until that is done. Nothing is written after it returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_get(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    data: *mut c_void,
    len: usize,
    timeout_ns: i64,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            Ok(worker.get(
                peer,
                at.checked()?,
                slice_mut(data, len, "data")?,
                timeout(timeout_ns),
            )?)
        })
    }
}

/// Changes one number in a peer's region. As a put, it has no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_atomic(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    atomic: spinwire_atomics,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let (peer, at, numbers) = (Peer::from_bits(peer), at.checked()?, atomic.checked()?);
            Ok(with_one_number!(numbers, atomic => worker.atomic(peer, at, atomic))?)
        })
    }
}

/// Changes one number in a peer's region, and polls until it can write the old value to `old`. After a
/// timeout the change may still take effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_fetch_atomic(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    atomic: spinwire_atomics,
    old: *mut c_void,
    timeout_ns: i64,
) -> spinwire_status {
    // SAFETY: passed on from the caller. `old` may be an operand too, so it is borrowed last.
    unsafe {
        with_worker(worker, |worker| {
            let (peer, at, numbers) = (Peer::from_bits(peer), at.checked()?, atomic.checked()?);
            required(NonNull::new(old), "old")?;
            with_one_number!(numbers, atomic => {
                let found = worker.fetch_atomic(peer, at, atomic, timeout(timeout_ns))?;
                slice_mut(old, size_of_val(&found), "old")?.copy_from_slice(&found.to_ne_bytes());
            });
            Ok(())
        })
    }
}

/// Changes an array of numbers in a peer's region, and writes their old values to `old` unless that is
/// null. The operands are copied. Leave `old` alone until the operation completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_atomics(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    at: spinwire_remote,
    atomics: spinwire_atomics,
    old: *mut c_void,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let Numbers { op, datatype, len, operands, seconds } = atomics.checked()?;
            let old = buffer(old, if old.is_null() { 0 } else { len })?;
            let atomics = Atomics::new(op, datatype, operands, seconds);
            let posted = worker.post_atomics(Peer::from_bits(peer), at.checked()?, atomics, old)?;
            offer(operation, posted.to_bits())
        })
    }
}

/// Polls until every access to the peer so far has ended. The status is that of the first which has no
/// completion and was denied or lost, if there was one since the last flush.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_flush_remote(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    timeout_ns: i64,
) -> spinwire_status {
    let flush = |it: &mut Worker| Ok(it.flush_remote(Peer::from_bits(peer), timeout(timeout_ns))?);
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, flush) }
}

/// As spinwire_flush_remote, for a caller that polls by itself.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_flush(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let post =
        |it: &mut Worker| offer(operation, it.post_flush(Peer::from_bits(peer), 0)?.to_bits());
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, post) }
}
