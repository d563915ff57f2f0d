//! The rings that join a worker's thread to others.

use std::ffi::c_void;
use std::mem::{MaybeUninit, transmute};
use std::ptr::null_mut;

use spinwire::{RingClaim, RingReader, RingWriter, SendError, Worker};

use crate::foreign::{offer, required, slice, slice_mut};
use crate::status::{Outcome, Refusal, guarded, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// A ring is allocated whole, so its size has limits.
const MOST_ITEMS: usize = 1 << 20;
const MOST_BYTES: usize = 1 << 30;

/// The writing end of a ring of items of one size. Any threads may share it.
pub struct spinwire_ring_writer(RingWriter<[u8]>);

/// The reading end of a ring, for one thread at a time.
pub struct spinwire_ring_reader(RingReader<[u8]>);

/// A claimed slot of a ring. Commit or abort it once, before its writer is freed.
#[repr(C)]
pub struct spinwire_ring_slot {
    /// The item, aligned to 64 bytes, with the bytes of an earlier one. Null once the claim has ended.
    pub data: *mut c_void,
    /// The library's own.
    pub opaque: [*mut c_void; 3],
}

/// spinwire_ring_new_sized for 64-bit items, such as pointers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_new(
    worker: *mut spinwire_worker,
    inward: bool,
    capacity: usize,
    writer: Option<&mut MaybeUninit<Box<spinwire_ring_writer>>>,
    reader: Option<&mut MaybeUninit<Box<spinwire_ring_reader>>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { spinwire_ring_new_sized(worker, inward, capacity, size_of::<u64>(), writer, reader) }
}

/// Makes a ring of up to 2^20 items of `item_size` bytes each, and up to 1 GiB of them. If it leads
/// `inward`, to the worker's thread, a new item wakes it if it sleeps.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_new_sized(
    worker: *mut spinwire_worker,
    inward: bool,
    capacity: usize,
    item_size: usize,
    writer: Option<&mut MaybeUninit<Box<spinwire_ring_writer>>>,
    reader: Option<&mut MaybeUninit<Box<spinwire_ring_reader>>>,
) -> spinwire_status {
    let make = |worker: &mut Worker| {
        let (writer, reader) = (required(writer, "writer")?, required(reader, "reader")?);
        if capacity > MOST_ITEMS || capacity.max(1).saturating_mul(item_size) > MOST_BYTES {
            return Err(Refusal::invalid(format_args!(
                "a ring holds at most {MOST_ITEMS} items and 1 GiB, not {capacity} of {item_size} \
                 bytes; make it smaller, or pass pointers"
            )));
        }
        let make = if inward { Worker::byte_ring_in } else { Worker::byte_ring_out };
        let ends = make(worker, capacity, item_size);
        writer.write(Box::new(spinwire_ring_writer(ends.0)));
        reader.write(Box::new(spinwire_ring_reader(ends.1)));
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, make) }
}

/// spinwire_ring_write of a 64-bit item.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_push(
    writer: Option<&spinwire_ring_writer>,
    item: u64,
) -> spinwire_status {
    guarded(|| write(writer, &item.to_ne_bytes()))
}

/// spinwire_ring_read of a 64-bit item.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_pop(
    reader: Option<&mut spinwire_ring_reader>,
    item: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let mut bytes = [0; 8];
    guarded(|| read(reader, &mut bytes).and_then(|()| offer(item, u64::from_ne_bytes(bytes))))
}

/// Adds a copy of `item`, or gives SPINWIRE_BUSY if the ring is full. `size` must be that of its items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_write(
    writer: Option<&spinwire_ring_writer>,
    item: *const c_void,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| write(writer, unsafe { slice(item.cast(), size, "item") }?))
}

/// Moves the oldest item to `item`, or gives SPINWIRE_NONE. `size` must be that of the ring's items.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_read(
    reader: Option<&mut spinwire_ring_reader>,
    item: *mut c_void,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| read(reader, unsafe { slice_mut(item, size, "item") }?))
}

#[inline(always)]
fn write(writer: Option<&spinwire_ring_writer>, item: &[u8]) -> Outcome {
    let writer = &required(writer, "writer")?.0;
    check_size(item.len(), writer.item_len())?;
    let mut slot = writer.claim().ok_or(SendError::Busy)?;
    slot.copy_from_slice(item);
    slot.commit();
    Ok(())
}

#[inline(always)]
fn read(reader: Option<&mut spinwire_ring_reader>, item: &mut [u8]) -> Outcome {
    let reader = &mut required(reader, "reader")?.0;
    check_size(item.len(), reader.item_len())?;
    item.copy_from_slice(reader.peek().ok_or(Refusal::NONE)?);
    reader.release();
    Ok(())
}

#[inline(always)]
fn check_size(given: usize, own: usize) -> Outcome {
    (given == own).then_some(()).ok_or_else(|| {
        Refusal::invalid(format_args!(
            "the ring's items have {own} bytes, not {given}; pass the size that it was made with"
        ))
    })
}

/// Claims the next slot, to write its item in place, or gives SPINWIRE_BUSY if the ring is full. Items
/// are read in the order of their claims, so later ones wait for this one.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_claim(
    writer: Option<&spinwire_ring_writer>,
    slot: Option<&mut MaybeUninit<spinwire_ring_slot>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(slot, "slot")?;
        let mut claim = required(writer, "writer")?.0.claim().ok_or(SendError::Busy)?;
        let data = claim.as_mut_ptr().cast();
        // SAFETY: a claim is three words, none of them padding.
        let opaque = unsafe { transmute::<RingClaim<'_, [u8]>, [*mut c_void; 3]>(claim) };
        out.write(spinwire_ring_slot { data, opaque });
        Ok(())
    })
}

/// Gives the slot's item to the reader.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_commit(
    slot: Option<&mut spinwire_ring_slot>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| unsafe { claim_in(slot) }.map(RingClaim::commit))
}

/// Gives the slot up. It is free again once the reader has come to it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_ring_abort(
    slot: Option<&mut spinwire_ring_slot>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    guarded(|| unsafe { claim_in(slot) }.map(RingClaim::abort))
}

#[inline(always)]
unsafe fn claim_in(slot: Option<&mut spinwire_ring_slot>) -> Result<RingClaim<'_, [u8]>, Refusal> {
    let slot = required(slot, "slot")?;
    if std::mem::replace(&mut slot.data, null_mut()).is_null() {
        return Err(Refusal::invalid("the slot is not claimed; commit or abort each claim once"));
    }
    // SAFETY: spinwire_ring_claim put it there, its writer lives, and it is not taken out again.
    Ok(unsafe { transmute::<[*mut c_void; 3], RingClaim<'_, [u8]>>(slot.opaque) })
}

/// Points to the oldest item, which stays in the ring until it is released or read. SPINWIRE_NONE if
/// there is none.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_peek(
    reader: Option<&mut spinwire_ring_reader>,
    item: Option<&mut MaybeUninit<*const c_void>>,
) -> spinwire_status {
    guarded(|| {
        offer(item, required(reader, "reader")?.0.peek().ok_or(Refusal::NONE)?.as_ptr().cast())
    })
}

/// Removes the oldest item, or gives SPINWIRE_NONE.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_release(
    reader: Option<&mut spinwire_ring_reader>,
) -> spinwire_status {
    guarded(|| required(reader, "reader")?.0.release().then_some(()).ok_or(Refusal::NONE))
}

/// Frees either end or both. The other may go on being used.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_ring_free(
    writer: Option<Box<spinwire_ring_writer>>,
    reader: Option<Box<spinwire_ring_reader>>,
) {
    drop((writer, reader));
}
