//! A worker's publishers, or its subscribers: their handles, and which of them need serving.
//!
//! One that is *awake* is served on every poll. Any other costs nothing until it is woken or due.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::base::{MILLISECOND, NEVER, Nanos};

/// The low bits of a handle are its slot.
const SLOT_BITS: u32 = 20;
/// The most that timers wake in one poll.
const MOST_DUE: usize = 16;

pub struct Slot<T> {
    /// No other in the process has had it.
    pub handle: u64,
    id: u64,
    is_awake: bool,
    /// Whether it wanted its ports read on every poll, when it was last served.
    is_hot: bool,
    pub value: Box<T>,
}

pub struct Slots<T> {
    all: Vec<Option<Slot<T>>>,
    by_id: BTreeMap<u64, u64>,
    awake: Vec<usize>,
    /// By slot, and no later than the earliest of those.
    due: Vec<Nanos>,
    pub next_due: Nanos,
    /// The slot from which timers are looked at, so that under overload all get their turn.
    turn: usize,
    pub hot: usize,
}

impl<T> Default for Slots<T> {
    fn default() -> Self {
        let (all, by_id, awake, due) = Default::default();
        Self { all, by_id, awake, due, next_due: NEVER, turn: 0, hot: 0 }
    }
}

#[inline(always)]
fn index(handle: u64) -> usize {
    handle as usize % (1 << SLOT_BITS)
}

impl<T> Slots<T> {
    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn add(&mut self, id: u64, value: T) -> u64 {
        static SERIAL: AtomicU64 = AtomicU64::new(1);
        let index = self.all.iter().position(Option::is_none).unwrap_or_else(|| {
            self.all.push(None);
            self.due.push(NEVER);
            self.awake.reserve(self.all.len());
            self.all.len() - 1
        });
        let (handle, value) =
            (SERIAL.fetch_add(1, Relaxed) << SLOT_BITS | index as u64, value.into());
        self.all[index] = Some(Slot { handle, id, is_awake: true, is_hot: false, value });
        self.by_id.insert(id, handle);
        self.awake.push(index);
        handle
    }

    pub fn remove(&mut self, handle: u64) -> Option<Box<T>> {
        let slot = self.all.get_mut(index(handle))?.take_if(|it| it.handle == handle)?;
        self.by_id.remove(&slot.id);
        self.awake.retain(|&it| it != index(handle));
        self.hot -= usize::from(slot.is_hot);
        Some(slot.value)
    }

    /// Does `work` on a value, and wakes it if that says so.
    #[inline(always)]
    pub fn with<'a, R>(
        &'a mut self,
        handle: u64,
        work: impl FnOnce(&'a mut T) -> (R, bool),
    ) -> Option<R> {
        let slot = self.all.get_mut(index(handle))?.as_mut().filter(|it| it.handle == handle)?;
        let (result, wakes) = work(&mut slot.value);
        if wakes && !slot.is_awake {
            wake(&mut slot.is_awake, &mut self.awake, index(handle));
        }
        Some(result)
    }

    #[inline(always)]
    pub fn wake(&mut self, handle: u64) -> Option<&mut T> {
        self.with(handle, |value| (value, true))
    }

    pub fn wake_by_id(&mut self, id: u64) -> Option<&mut T> {
        self.wake(*self.by_id.get(&id)?)
    }

    pub fn iter(&mut self) -> impl Iterator<Item = &mut T> {
        self.all.iter_mut().flatten().map(|slot| &mut *slot.value)
    }

    pub fn wake_all(&mut self) {
        for (index, slot) in self.all.iter_mut().enumerate() {
            slot.iter_mut().for_each(|slot| wake(&mut slot.is_awake, &mut self.awake, index));
        }
    }

    pub fn each_awake(&mut self, mut work: impl FnMut(&mut T)) {
        for &index in &self.awake {
            self.all[index].iter_mut().for_each(|slot| work(&mut slot.value));
        }
    }

    /// Serves those that are awake or due. `serve` says whether one is hot, and until when it can sleep.
    #[inline]
    pub fn serve(
        &mut self,
        now: Nanos,
        mut serve: impl FnMut(u64, &mut T) -> (bool, Option<Nanos>),
    ) {
        if now >= self.next_due {
            let mut left = MOST_DUE;
            for index in (self.turn..self.due.len()).chain(0..self.turn) {
                if now >= self.due[index] && left > 0 {
                    (self.due[index], self.turn, left) = (NEVER, index + 1, left - 1);
                    let slot = self.all[index].iter_mut();
                    slot.for_each(|it| wake(&mut it.is_awake, &mut self.awake, index));
                }
            }
            self.next_due = self.due.iter().copied().fold(NEVER, Nanos::min);
        }
        self.awake.retain(|&index| {
            let Some(slot) = &mut self.all[index] else { return false };
            let (is_hot, sleeps_until) = serve(slot.handle, &mut slot.value);
            self.hot = self.hot + usize::from(is_hot) - usize::from(slot.is_hot);
            (slot.is_hot, slot.is_awake) = (is_hot, sleeps_until.is_none());
            if let Some(due) = sleeps_until {
                // Distant timers come up to an eighth later, and so together.
                let is_distant = (now + 200 * MILLISECOND..NEVER).contains(&due);
                let grid = if is_distant { 1 << ((due - now) / 8).ilog2() } else { 1 };
                self.due[index] = due.next_multiple_of(grid);
                self.next_due = self.next_due.min(self.due[index]);
            }
            slot.is_awake
        });
    }
}

#[cold]
fn wake(is_awake: &mut bool, awake: &mut Vec<usize>, index: usize) {
    if !std::mem::replace(is_awake, true) {
        awake.push(index);
    }
}
