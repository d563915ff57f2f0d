//! A bounded queue from any number of threads to one, in which a small item costs one cache-line transfer.
//!
//! The reader spins on the slot where the next item will appear, and writers look at the reader's
//! position only when the queue seems full. A general-purpose queue takes twice as long, as each
//! end reads a line that the other has just written before it gets to the item.
#![allow(unsafe_code)]

use std::boxed::Box; // The loom tests compile this file without the prelude.
use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

/// In a slot's stamp: its claim was aborted, so it has no item.
const ABORTED: u64 = 1 << 63;
const LINE: usize = size_of::<Line>();

/// What a queue can carry: any sized type, or `[u8]` of one length.
///
/// # Safety
///
/// Positions less than the capacity apart have a stamp and room of their own, and the room may be
/// written through a shared reference.
pub unsafe trait Item {
    /// A power of two of them, and at least the capacity.
    type Slots;

    /// One more than the last position that was committed or aborted in the slot.
    fn stamp(slots: &Self::Slots, position: u64) -> &AtomicU64;

    fn room(slots: &Self::Slots, position: u64) -> *mut Self;
}

#[repr(C, align(64))]
pub struct Slot<T> {
    stamp: AtomicU64,
    item: UnsafeCell<MaybeUninit<T>>,
}

// SAFETY: each slot has both, and its room is in a cell.
unsafe impl<T> Item for T {
    type Slots = Box<[Slot<T>]>;

    #[inline(always)]
    fn stamp(slots: &Self::Slots, position: u64) -> &AtomicU64 {
        &slots[position as usize & (slots.len() - 1)].stamp
    }

    #[inline(always)]
    fn room(slots: &Self::Slots, position: u64) -> *mut T {
        slots[position as usize & (slots.len() - 1)].item.get().cast()
    }
}

#[derive(Default)]
#[repr(C, align(64))]
struct Line([AtomicU64; 8]);

/// A slot is whole lines. Its item comes first, to be aligned for anything, and its stamp last.
pub struct ByteSlots {
    lines: Box<[Line]>,
    lines_each: usize,
    mask: usize,
    item_len: usize,
}

impl ByteSlots {
    #[inline(always)]
    fn slot(&self, position: u64) -> &[Line] {
        &self.lines[(position as usize & self.mask) * self.lines_each..][..self.lines_each]
    }
}

// SAFETY: slots do not overlap, an item ends before its stamp, and atomics are cells.
unsafe impl Item for [u8] {
    type Slots = ByteSlots;

    #[inline(always)]
    fn stamp(slots: &ByteSlots, position: u64) -> &AtomicU64 {
        &slots.slot(position)[slots.lines_each - 1].0[7]
    }

    #[inline(always)]
    fn room(slots: &ByteSlots, position: u64) -> *mut [u8] {
        let start = slots.slot(position).as_ptr().cast_mut().cast();
        std::ptr::slice_from_raw_parts_mut(start, slots.item_len)
    }
}

#[derive(Default)]
struct Claims {
    next: AtomicU64,
    /// Positions before this were free when a writer last looked.
    limit: AtomicU64,
}

struct Queue<T: Item + ?Sized> {
    slots: T::Slots,
    capacity: u64,
    claims: CachePadded<Claims>,
    /// Positions that the reader is through with.
    taken: CachePadded<AtomicU64>,
}

// SAFETY: a slot's item belongs to the writer that claimed it until the stamp is stored, and then to
// the reader until `taken` is.
unsafe impl<T: Item + Send + ?Sized> Sync for Queue<T> {}

impl<T: Item + ?Sized> Queue<T> {
    fn ends(slots: T::Slots, capacity: usize) -> (Writer<T>, Reader<T>) {
        let (claims, taken) = Default::default();
        let queue = Arc::new(Self { slots, capacity: capacity as u64, claims, taken });
        (Writer(queue.clone()), Reader(queue))
    }

    /// The next position, unless the queue is full.
    #[inline(always)]
    fn reserve(&self) -> Option<u64> {
        let Claims { next, limit } = &*self.claims;
        let is_free = |position| {
            position < limit.load(Acquire) || {
                let now = self.taken.load(Acquire) + self.capacity;
                limit.store(now, Release);
                position < now
            }
        };
        next.fetch_update(Relaxed, Relaxed, |it| is_free(it).then_some(it + 1)).ok()
    }

    #[inline(always)]
    fn hand_over(&self, position: u64, flags: u64) {
        T::stamp(&self.slots, position).store((position + 1) | flags, Release);
    }

    /// The oldest item. Only the reader calls this and [`Self::advance`].
    #[inline(always)]
    fn first(&self) -> Option<*mut T> {
        loop {
            let position = self.taken.load(Relaxed);
            match T::stamp(&self.slots, position).load(Acquire) ^ (position + 1) {
                0 => return Some(T::room(&self.slots, position)),
                ABORTED => self.advance(),
                _ => return None,
            }
        }
    }

    #[inline(always)]
    fn advance(&self) {
        self.taken.store(self.taken.load(Relaxed) + 1, Release);
    }
}

impl<T: Item + ?Sized> Drop for Queue<T> {
    fn drop(&mut self) {
        while let Some(item) = self.first() {
            // SAFETY: nobody else has the queue, and the slot is not looked at again.
            unsafe { item.drop_in_place() };
            self.advance();
        }
    }
}

pub struct Writer<T: Item + ?Sized>(Arc<Queue<T>>);

pub struct Reader<T: Item + ?Sized>(Arc<Queue<T>>);

pub fn handoff<T>(capacity: usize) -> (Writer<T>, Reader<T>) {
    let empty =
        |_| Slot { stamp: AtomicU64::default(), item: UnsafeCell::new(MaybeUninit::uninit()) };
    Queue::<T>::ends((0..capacity.next_power_of_two()).map(empty).collect(), capacity)
}

pub fn byte_handoff(capacity: usize, item_len: usize) -> (Writer<[u8]>, Reader<[u8]>) {
    // A size that saturates is refused by the allocation.
    let lines_each = item_len.saturating_add(size_of::<u64>()).div_ceil(LINE);
    let count = capacity.checked_next_power_of_two().unwrap_or(usize::MAX);
    let lines = (0..count.saturating_mul(lines_each)).map(|_| Line::default()).collect();
    Queue::<[u8]>::ends(ByteSlots { lines, lines_each, mask: count - 1, item_len }, capacity)
}

impl<T> Writer<T> {
    /// Adds `item`, or gives it back if the queue is full.
    #[inline]
    pub fn push(&self, item: T) -> Result<(), T> {
        let Some(position) = self.0.reserve() else { return Err(item) };
        self.fill(position, item).commit();
        Ok(())
    }

    #[inline]
    pub fn claim(&self) -> Option<Claim<'_, T>>
    where
        T: Default,
    {
        // First, as a panic after the reservation would hold the reader up for good.
        let item = T::default();
        Some(self.fill(self.0.reserve()?, item))
    }

    #[inline(always)]
    fn fill(&self, position: u64, item: T) -> Claim<'_, T> {
        // SAFETY: only we have reserved the position, and the reader has taken the slot's last item.
        unsafe { T::room(&self.0.slots, position).write(item) };
        Claim { queue: &self.0, position, item: PhantomData }
    }
}

impl Writer<[u8]> {
    pub fn item_len(&self) -> usize {
        self.0.slots.item_len
    }

    #[inline]
    pub fn claim(&self) -> Option<Claim<'_, [u8]>> {
        Some(Claim { queue: &self.0, position: self.0.reserve()?, item: PhantomData })
    }
}

impl<T: Item + ?Sized> Clone for Writer<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// A reserved slot with a valid item in it. Dropping it aborts.
pub struct Claim<'a, T: Item + ?Sized> {
    queue: &'a Queue<T>,
    position: u64,
    item: PhantomData<&'a mut T>,
}

impl<T: Item + ?Sized> Claim<'_, T> {
    #[inline(always)]
    pub fn commit(self) {
        let claim = ManuallyDrop::new(self);
        claim.queue.hand_over(claim.position, 0);
    }
}

impl<T: Item + ?Sized> Deref for Claim<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the item is valid, and ours until it is handed over.
        unsafe { &*T::room(&self.queue.slots, self.position) }
    }
}

impl<T: Item + ?Sized> DerefMut for Claim<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as above.
        unsafe { &mut *T::room(&self.queue.slots, self.position) }
    }
}

impl<T: Item + ?Sized> Drop for Claim<'_, T> {
    fn drop(&mut self) {
        /// Hands the slot over even if the item's destructor panics.
        struct Abort<'a, T: Item + ?Sized>(&'a Queue<T>, u64);

        impl<T: Item + ?Sized> Drop for Abort<'_, T> {
            fn drop(&mut self) {
                self.0.hand_over(self.1, ABORTED);
            }
        }

        let _abort = Abort(self.queue, self.position);
        // SAFETY: the item is valid and ours, and the reader passes over its slot.
        unsafe { T::room(&self.queue.slots, self.position).drop_in_place() };
    }
}

impl<T: Item + ?Sized> Reader<T> {
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    #[inline]
    pub fn peek(&mut self) -> Option<&T> {
        // SAFETY: the item stays until it is taken, which the borrow keeps off.
        self.0.first().map(|item| unsafe { &*item })
    }
}

impl<T> Reader<T> {
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        // SAFETY: the slot is filled, and is not looked at again once `taken` has moved on.
        let item = unsafe { self.0.first()?.read() };
        self.0.advance();
        Some(item)
    }
}

impl Reader<[u8]> {
    pub fn item_len(&self) -> usize {
        self.0.slots.item_len
    }

    /// Frees the oldest item's slot, and says whether there was one.
    #[inline]
    pub fn release(&mut self) -> bool {
        self.0.first().inspect(|_| self.0.advance()).is_some()
    }
}
