//! Entries in order of arrival, any of which can be removed in constant time.

use std::iter::successors;
use std::mem::replace;

/// Names an entry until that entry is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Key(u32);

impl Key {
    /// Ends a list. It lies past every slot, so one bounds check also finds the end.
    pub(super) const NONE: Self = Self(u32::MAX);

    #[inline]
    pub(super) fn slot(self) -> usize {
        self.0 as usize
    }
}

const STALE: &str = "a key was used after its entry was taken";

struct Slot<E> {
    older: Key,
    /// In a vacant slot, the next vacant one.
    newer: Key,
    entry: Option<E>,
}

/// A doubly linked list in one vector, whose slots are reused.
pub(super) struct Queue<E> {
    slots: Vec<Slot<E>>,
    oldest: Key,
    newest: Key,
    vacant: Key,
    len: u32,
}

impl<E> Default for Queue<E> {
    fn default() -> Self {
        Self { slots: Vec::new(), oldest: Key::NONE, newest: Key::NONE, vacant: Key::NONE, len: 0 }
    }
}

impl<E> Queue<E> {
    #[inline]
    pub fn len(&self) -> usize {
        self.len as usize
    }

    #[inline]
    pub fn push(&mut self, entry: E) -> Key {
        if self.vacant == Key::NONE {
            self.add_slot();
        }
        let (key, older) = (self.vacant, self.newest);
        let slot = &mut self.slots[key.slot()];
        self.vacant = slot.newer;
        *slot = Slot { older, newer: Key::NONE, entry: Some(entry) };
        match self.slots.get_mut(older.slot()) {
            Some(slot) => slot.newer = key,
            None => self.oldest = key,
        }
        self.newest = key;
        self.len += 1;
        key
    }

    #[cold]
    fn add_slot(&mut self) {
        assert!(self.slots.len() < Key::NONE.slot(), "the caller bounds the queue");
        self.vacant = Key(self.slots.len() as u32);
        self.slots.push(Slot { older: Key::NONE, newer: Key::NONE, entry: None });
    }

    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> E {
        self.unlink(key).take().expect(STALE)
    }

    /// Makes a slot vacant. An entry that is left in it is dropped when the slot is used again.
    #[inline(always)]
    pub fn unlink(&mut self, key: Key) -> &mut Option<E> {
        let slots = &mut self.slots[..];
        let slot = &mut slots[key.slot()];
        let (older, newer) = (slot.older, replace(&mut slot.newer, self.vacant));
        self.vacant = key;
        match slots.get_mut(older.slot()) {
            Some(slot) => slot.newer = newer,
            None => self.oldest = newer,
        }
        match slots.get_mut(newer.slot()) {
            Some(slot) => slot.older = older,
            None => self.newest = older,
        }
        self.len -= 1;
        &mut slots[key.slot()].entry
    }

    #[inline(always)]
    pub fn try_get(&self, key: Key) -> Option<&E> {
        self.slots.get(key.slot())?.entry.as_ref()
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> &E {
        self.try_get(key).expect(STALE)
    }

    #[inline]
    pub fn oldest(&self) -> Option<(Key, &E)> {
        Some((self.oldest, self.try_get(self.oldest)?))
    }

    /// All entries, oldest first.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Key, &E)> {
        self.iter_from(self.oldest)
    }

    /// The newest `count` entries, oldest first.
    #[inline]
    pub fn newest(&self, count: usize) -> impl Iterator<Item = (Key, &E)> {
        let first = match count {
            0 => Key::NONE,
            _ if count == self.len() => self.oldest,
            _ => (1..count).fold(self.newest, |key, _| self.slots[key.slot()].older),
        };
        self.iter_from(first)
    }

    #[inline]
    fn iter_from(&self, first: Key) -> impl Iterator<Item = (Key, &E)> {
        let at = |key: Key| Some((key, self.slots.get(key.slot())?));
        successors(at(first), move |(_, slot)| at(slot.newer))
            .map(|(key, slot)| (key, slot.entry.as_ref().expect(STALE)))
    }
}
