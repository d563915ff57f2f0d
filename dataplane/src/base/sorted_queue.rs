//! A queue in order of its keys, from which any item can be removed without moving the rest.

use std::collections::VecDeque;

/// Unlike a `BTreeMap` it does not allocate once it has grown. A removal leaves a gap, and gaps are
/// closed when they outnumber the items.
pub struct SortedQueue<K, T> {
    slots: VecDeque<(K, Option<T>)>,
    len: usize,
}

impl<K, T> Default for SortedQueue<K, T> {
    fn default() -> Self {
        Self { slots: VecDeque::new(), len: 0 }
    }
}

impl<K: Ord + Copy, T> SortedQueue<K, T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// `key` is above all that are in the queue.
    pub fn push(&mut self, key: K, item: T) {
        self.slots.push_back((key, Some(item)));
        self.len += 1;
    }

    fn place(&self, key: K) -> Option<usize> {
        self.slots.binary_search_by_key(&key, |slot| slot.0).ok()
    }

    pub fn get(&self, key: K) -> Option<&T> {
        self.slots[self.place(key)?].1.as_ref()
    }

    pub fn get_mut(&mut self, key: K) -> Option<&mut T> {
        self.place(key).and_then(|place| self.slots[place].1.as_mut())
    }

    pub fn remove(&mut self, key: K) -> Option<T> {
        let item = self.place(key).and_then(|place| self.slots[place].1.take())?;
        self.len -= 1;
        while self.slots.pop_front_if(|slot| slot.1.is_none()).is_some() {}
        if self.slots.len() > 2 * self.len {
            self.slots.retain(|slot| slot.1.is_some());
        }
        Some(item)
    }

    /// The items from `first` on.
    pub fn starting_at(&self, first: K) -> impl Iterator<Item = (K, &T)> {
        let start = self.slots.partition_point(|slot| slot.0 < first);
        self.slots.range(start..).filter_map(|(key, item)| Some((*key, item.as_ref()?)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::SortedQueue;

    #[test]
    fn it_agrees_with_a_map_and_keeps_few_gaps() {
        let (mut queue, mut map) = (SortedQueue::default(), BTreeMap::new());
        for key in 0..3000_u64 {
            queue.push(key, !key);
            map.insert(key, !key);
            // The first item stays, so that gaps cannot simply fall off the front.
            for victim in [1 + key * 7 % (key + 3), key.max(6) - 5] {
                assert_eq!(queue.get(victim), map.get(&victim));
                assert_eq!(queue.remove(victim), map.remove(&victim));
            }
            assert!(queue.starting_at(key / 2).eq(map.range(key / 2..).map(|(k, it)| (*k, it))));
            assert!(queue.len() == map.len() && queue.slots.len() <= 2 * map.len());
        }
    }
}
