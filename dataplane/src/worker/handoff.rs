//! A bounded queue from any number of threads to one, in which an item costs one cache-line transfer.
//!
//! The reader spins on the slot where the next item will appear, and writers look at the reader's
//! position only when the queue seems full. A general-purpose queue takes twice as long, as each
//! end reads a line that the other has just written before it gets to the item.
#![allow(unsafe_code)]

use std::boxed::Box; // The loom tests compile this file without the prelude.
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

#[repr(C, align(64))]
struct Slot<T> {
    /// One more than the position of the last item that was put here.
    filled: AtomicU64,
    item: UnsafeCell<MaybeUninit<T>>,
}

#[derive(Default)]
struct Claims {
    next: AtomicU64,
    /// Positions before this were free when a writer last looked.
    limit: AtomicU64,
}

struct Queue<T> {
    /// A power of two of them, and at least `capacity`.
    slots: Box<[Slot<T>]>,
    capacity: u64,
    claims: CachePadded<Claims>,
    /// Items that the reader has moved out.
    taken: CachePadded<AtomicU64>,
}

// SAFETY: a slot's item belongs to the writer that claimed it until `filled` is stored, and then to
// the reader until `taken` is.
unsafe impl<T: Send> Sync for Queue<T> {}

impl<T> Queue<T> {
    #[inline(always)]
    fn slot(&self, position: u64) -> &Slot<T> {
        &self.slots[position as usize & (self.slots.len() - 1)]
    }

    /// The oldest item, which only the reader may touch.
    #[inline(always)]
    fn first(&self) -> Option<*mut T> {
        let position = self.taken.load(Relaxed);
        let slot = self.slot(position);
        (slot.filled.load(Acquire) == position + 1).then(|| slot.item.get().cast())
    }

    /// # Safety
    ///
    /// No other thread reads the queue.
    #[inline(always)]
    unsafe fn pop(&self) -> Option<T> {
        // SAFETY: the slot is filled, and is not looked at again once `taken` has moved on.
        let item = unsafe { self.first()?.read() };
        self.taken.store(self.taken.load(Relaxed) + 1, Release);
        Some(item)
    }
}

impl<T> Drop for Queue<T> {
    fn drop(&mut self) {
        // SAFETY: nobody else has the queue.
        while unsafe { self.pop() }.is_some() {}
    }
}

pub struct Writer<T>(Arc<Queue<T>>);

pub struct Reader<T>(Arc<Queue<T>>);

pub fn handoff<T>(capacity: usize) -> (Writer<T>, Reader<T>) {
    let empty =
        |_| Slot { filled: AtomicU64::default(), item: UnsafeCell::new(MaybeUninit::uninit()) };
    let queue = Arc::new(Queue {
        slots: (0..capacity.next_power_of_two()).map(empty).collect(),
        capacity: capacity as u64,
        claims: CachePadded::default(),
        taken: CachePadded::default(),
    });
    (Writer(queue.clone()), Reader(queue))
}

impl<T> Writer<T> {
    /// Adds `item`, or gives it back if the queue is full.
    #[inline]
    pub fn push(&self, item: T) -> Result<(), T> {
        let (queue, Claims { next, limit }) = (&*self.0, &*self.0.claims);
        let is_free = |position| {
            position < limit.load(Acquire) || {
                let now = queue.taken.load(Acquire) + queue.capacity;
                limit.store(now, Release);
                position < now
            }
        };
        let claim = |position| is_free(position).then_some(position + 1);
        let Ok(position) = next.fetch_update(Relaxed, Relaxed, claim) else { return Err(item) };
        let slot = queue.slot(position);
        // SAFETY: only we have claimed the position, and the reader has taken the slot's last item.
        unsafe { slot.item.get().write(MaybeUninit::new(item)) };
        slot.filled.store(position + 1, Release);
        Ok(())
    }
}

impl<T> Clone for Writer<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T> Reader<T> {
    pub fn capacity(&self) -> usize {
        self.0.capacity as usize
    }

    #[inline]
    pub fn peek(&mut self) -> Option<&T> {
        // SAFETY: the item stays until `pop`, which the borrow keeps off.
        self.0.first().map(|item| unsafe { &*item })
    }

    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        // SAFETY: there is one reader, and we have it to ourselves.
        unsafe { self.0.pop() }
    }
}
