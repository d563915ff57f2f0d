//! Finds the entries of a queue that share a hash, oldest first.
//!
//! Entries with one hash form a ring, and only the oldest of each ring is chained in its bucket, so
//! a tag that repeats a million times does not slow its neighbours. The links live beside the
//! queue's slots; a general-purpose table took twice as long.

use std::mem::replace;

use super::Key;

#[derive(Clone, Copy)]
struct Link {
    hash: u32,
    older: Key,
    newer: Key,
    /// In the oldest entry of a ring, the oldest entry of the bucket's next ring.
    next_ring: Key,
}

const UNLINKED: Link = Link { hash: 0, older: Key::NONE, newer: Key::NONE, next_ring: Key::NONE };

/// Sparse buckets spare a mispredicted branch, which is most of the cost while they fit the cache.
fn buckets_for(entries: usize) -> usize {
    (4 * entries).min(1 << 20).max(entries).next_power_of_two()
}

#[derive(Default)]
pub(super) struct Index {
    /// The first ring of each bucket. The length is a power of two.
    buckets: Vec<Key>,
    /// By the entry's slot in the queue.
    links: Vec<Link>,
    len: usize,
}

impl Index {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Adds an entry that is newer than all in the index.
    #[inline(always)]
    pub fn push(&mut self, key: Key, hash: u32) {
        if key.slot() >= self.links.len() {
            self.grow(key.slot() + 1);
        }
        let mut link = Link { hash, older: key, newer: key, next_ring: Key::NONE };
        if let Some(oldest) = self.oldest(hash) {
            link.older = replace(&mut self.links[oldest.slot()].older, key);
            link.newer = replace(&mut self.links[link.older.slot()].newer, key);
        } else {
            let bucket = self.bucket(hash);
            link.next_ring = replace(&mut self.buckets[bucket], key);
        }
        self.links[key.slot()] = link;
        self.len += 1;
    }

    /// Removes an entry, and says whether it was there.
    #[inline(always)]
    pub fn remove(&mut self, key: Key) -> bool {
        let Some(link) = self.links.get_mut(key.slot()).filter(|link| link.newer != Key::NONE)
        else {
            return false;
        };
        let Link { hash, older, newer, next_ring } = *link;
        link.newer = Key::NONE;
        self.len -= 1;
        let mut successor = next_ring;
        if newer != key {
            self.links[older.slot()].newer = newer;
            self.links[newer.slot()].older = older;
            if self.oldest(hash) != Some(key) {
                return true;
            }
            self.links[newer.slot()].next_ring = next_ring;
            successor = newer;
        }
        let bucket = self.bucket(hash);
        let mut place = &mut self.buckets[bucket];
        while *place != key {
            let ring = *place;
            place = &mut self.links[ring.slot()].next_ring;
        }
        *place = successor;
        true
    }

    /// Removes the entry with this hash, if there is just one and it is `wanted`.
    #[inline(always)]
    pub fn take_only(&mut self, hash: u32, wanted: impl FnOnce(Key) -> bool) -> Option<Key> {
        let bucket = self.bucket(hash);
        let (first, links) = (self.buckets.get_mut(bucket)?, &mut self.links[..]);
        let (mut before, mut key) = (Key::NONE, *first);
        while links.get(key.slot())?.hash != hash {
            (before, key) = (key, links[key.slot()].next_ring);
        }
        let link = &mut links[key.slot()];
        (link.newer == key && wanted(key)).then_some(())?;
        link.newer = Key::NONE;
        let successor = link.next_ring;
        if before == Key::NONE {
            *first = successor;
        } else {
            std::hint::cold_path();
            links[before.slot()].next_ring = successor;
        }
        self.len -= 1;
        Some(key)
    }

    /// The oldest entry with this hash that is `wanted`. The index must not be empty.
    #[inline(always)]
    pub fn find(&self, hash: u32, wanted: impl Fn(Key) -> bool) -> Option<Key> {
        let oldest = self.oldest(hash)?;
        let mut key = oldest;
        while !wanted(key) {
            key = self.links[key.slot()].newer;
            if key == oldest {
                return None;
            }
        }
        Some(key)
    }

    /// Forgets every entry and keeps the memory.
    pub fn clear(&mut self) {
        self.buckets.fill(Key::NONE);
        self.links.fill(UNLINKED);
        self.len = 0;
    }

    #[inline]
    fn bucket(&self, hash: u32) -> usize {
        hash as usize & (self.buckets.len() - 1)
    }

    #[inline(always)]
    fn oldest(&self, hash: u32) -> Option<Key> {
        let mut ring = self.buckets[self.bucket(hash)];
        loop {
            let link = self.links.get(ring.slot())?;
            if link.hash == hash {
                return Some(ring);
            }
            ring = link.next_ring;
        }
    }

    #[cold]
    fn grow(&mut self, slots: usize) {
        self.links.resize(slots.next_power_of_two(), UNLINKED);
        let buckets = vec![Key::NONE; buckets_for(self.links.len())];
        for mut ring in replace(&mut self.buckets, buckets) {
            while ring != Key::NONE {
                let bucket = self.bucket(self.links[ring.slot()].hash);
                let first = replace(&mut self.buckets[bucket], ring);
                ring = replace(&mut self.links[ring.slot()].next_ring, first);
            }
        }
    }
}
