//! Bounded lock-free rings between a worker's thread and others.

use std::fmt::{self, Debug, Formatter};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use spinwire_dataplane::worker::handoff::{Claim, Item, Reader, Writer};

use crate::alarm::Alarm;

/// The writing end of a ring. Clones may write from any number of threads.
///
/// `T` is any sized type, or `[u8]` for [items of a length](crate::Worker::byte_ring_in) that is
/// chosen at run time.
pub struct RingWriter<T: Item + ?Sized> {
    queue: Writer<T>,
    /// The reader's, if it is a worker.
    alarm: Option<Arc<Alarm>>,
}

/// The reading end of a ring.
pub struct RingReader<T: Item + ?Sized> {
    queue: Reader<T>,
}

/// A slot of a ring, whose item is written in place and then committed. Dropping it aborts.
///
/// Items are read in the order of their claims, so later ones wait for this one.
#[must_use = "dropping a claim aborts it"]
pub struct RingClaim<'a, T: Item + ?Sized> {
    slot: Claim<'a, T>,
    // Dropped after the slot. An abort wakes the reader too, for the items behind it.
    _wake: WakeOnDrop<'a>,
}

struct WakeOnDrop<'a>(Option<&'a Alarm>);

impl Drop for WakeOnDrop<'_> {
    #[inline]
    fn drop(&mut self) {
        self.0.into_iter().for_each(Alarm::ring);
    }
}

pub fn ring<T: Item + ?Sized>(
    (writer, reader): (Writer<T>, Reader<T>),
    alarm: Option<Arc<Alarm>>,
) -> (RingWriter<T>, RingReader<T>) {
    (RingWriter { queue: writer, alarm }, RingReader { queue: reader })
}

impl<T: Item + ?Sized> RingWriter<T> {
    #[inline]
    fn claim_of<'a>(&'a self, slot: Claim<'a, T>) -> RingClaim<'a, T> {
        RingClaim { slot, _wake: WakeOnDrop(self.alarm.as_deref()) }
    }
}

impl<T> RingWriter<T> {
    /// Adds `item`, or gives it back if the ring is full.
    #[inline]
    pub fn push(&self, item: T) -> Result<(), T> {
        self.queue.push(item)?;
        self.alarm.iter().for_each(|alarm| alarm.ring());
        Ok(())
    }

    /// Claims the next slot, unless the ring is full. Its item starts as the default.
    #[inline]
    pub fn claim(&self) -> Option<RingClaim<'_, T>>
    where
        T: Default,
    {
        self.queue.claim().map(|slot| self.claim_of(slot))
    }
}

impl RingWriter<[u8]> {
    /// The length of every item.
    pub fn item_len(&self) -> usize {
        self.queue.item_len()
    }

    /// Claims the next slot, unless the ring is full. It is aligned to 64 bytes, and starts out with
    /// the bytes of an earlier item.
    #[inline]
    pub fn claim(&self) -> Option<RingClaim<'_, [u8]>> {
        self.queue.claim().map(|slot| self.claim_of(slot))
    }
}

impl<T: Item + ?Sized> Clone for RingWriter<T> {
    fn clone(&self) -> Self {
        Self { queue: self.queue.clone(), alarm: self.alarm.clone() }
    }
}

impl<T: Item + ?Sized> RingClaim<'_, T> {
    /// Gives the item to the reader.
    #[inline]
    pub fn commit(self) {
        self.slot.commit();
    }

    /// Drops the item. The slot is free again once the reader has come to it.
    #[inline]
    pub fn abort(self) {}
}

impl<T: Item + ?Sized> Deref for RingClaim<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.slot
    }
}

impl<T: Item + ?Sized> DerefMut for RingClaim<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.slot
    }
}

impl<T: Item + ?Sized> RingReader<T> {
    /// The oldest item, which stays in the ring.
    #[inline]
    pub fn peek(&mut self) -> Option<&T> {
        self.queue.peek()
    }
}

impl<T> RingReader<T> {
    /// Takes the oldest item.
    #[inline]
    pub fn pop(&mut self) -> Option<T> {
        self.queue.pop()
    }

    /// Shows `take` the items in order, at most a ring's worth, and returns how many it took.
    /// One that it refuses, say because a send met back-pressure, stays first in line.
    #[inline]
    pub fn drain(&mut self, mut take: impl FnMut(&T) -> bool) -> usize {
        let mut taken = 0;
        while taken < self.queue.capacity() && self.queue.peek().is_some_and(&mut take) {
            self.queue.pop();
            taken += 1;
        }
        taken
    }
}

impl RingReader<[u8]> {
    /// The length of every item.
    pub fn item_len(&self) -> usize {
        self.queue.item_len()
    }

    /// Removes the item that [`peek`](Self::peek) shows, and says whether there was one.
    #[inline]
    pub fn release(&mut self) -> bool {
        self.queue.release()
    }
}

impl<T: Item + ?Sized> Debug for RingWriter<T> {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RingWriter").finish_non_exhaustive()
    }
}

impl<T: Item + ?Sized> Debug for RingReader<T> {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RingReader").finish_non_exhaustive()
    }
}

impl<T: Item + ?Sized> Debug for RingClaim<'_, T> {
    fn fmt(&self, formatter: &mut Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("RingClaim").finish_non_exhaustive()
    }
}
