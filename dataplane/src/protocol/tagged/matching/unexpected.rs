//! Messages that wait for a receive.

use super::index::Index;
use super::queue::Queue;
use super::{Class, Hasher, Key, Label, MAX_CLASSES, Pattern, SHORT};

/// A class without an index takes over another's once scans have covered the queue this many
/// times, which is about what building an index costs.
const SCANS_PER_INDEX: usize = 8;
/// After a look-up, this many messages are indexed as they arrive, so that no receive waits for that.
const INDEXED_ON_ARRIVAL: u32 = 1024;

/// Messages that wait for a receive.
pub struct Unexpected<T> {
    queue: Queue<(Label, T)>,
    /// Each index holds the oldest messages, as many as its length.
    classes: Vec<(Class, Index)>,
    /// The sum of the indexes' lengths.
    indexed: usize,
    /// Entries scanned for want of an index, since one last changed hands.
    scanned: usize,
    /// How many more arrivals go into the first index at once.
    to_index: u32,
    hasher: Hasher,
}

impl<T> Default for Unexpected<T> {
    fn default() -> Self {
        let (queue, classes, hasher) = Default::default();
        Self { queue, classes, indexed: 0, scanned: 0, to_index: 0, hasher }
    }
}

impl<T> Unexpected<T> {
    #[inline]
    pub fn len(&self) -> usize {
        self.queue.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn insert(&mut self, label: Label, value: T) -> Key {
        let key = self.queue.push((label, value));
        if self.to_index != 0 && self.len() > SHORT {
            self.to_index -= 1;
            self.index_newcomers(0);
        }
        key
    }

    /// The oldest message that `pattern` accepts.
    #[inline]
    pub fn find(&mut self, pattern: &Pattern) -> Option<Key> {
        let (oldest, (label, _)) = self.queue.oldest()?;
        if pattern.accepts(label) { Some(oldest) } else { self.search(pattern) }
    }

    /// The short way to [find](Self::find) and [remove](Self::remove) a message that `is_wanted`, and
    /// whose value owns nothing. It gives up unless the message is the oldest, or the only index leads
    /// straight to it.
    #[inline(always)]
    pub fn try_take(
        &mut self,
        pattern: &Pattern,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Option<&(Label, T)> {
        let (oldest, (label, value)) = self.queue.oldest()?;
        let key = if pattern.accepts(label) {
            is_wanted(value).then_some(())?;
            if self.indexed != 0 {
                self.unindex(oldest);
            }
            oldest
        } else {
            let [(class, index)] = &mut self.classes[..] else { return None };
            (*class == pattern.class() && index.len() == self.queue.len()).then_some(())?;
            let key = index.take_only(
                self.hasher.pattern(pattern.class(), pattern),
                #[inline(always)]
                |key| matches!(self.queue.try_get(key), Some(it) if pattern.accepts(&it.0) && is_wanted(&it.1)),
            )?;
            (self.indexed, self.to_index) = (self.indexed - 1, INDEXED_ON_ARRIVAL);
            key
        };
        self.queue.unlink(key).as_ref()
    }

    #[inline(always)]
    pub fn get(&self, key: Key) -> &(Label, T) {
        self.queue.get(key)
    }

    #[inline]
    pub fn remove(&mut self, key: Key) -> (Label, T) {
        if self.indexed != 0 {
            self.unindex(key);
        }
        self.queue.remove(key)
    }

    /// All messages, oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &(Label, T))> {
        self.queue.iter()
    }

    #[inline(never)]
    fn search(&mut self, pattern: &Pattern) -> Option<Key> {
        if self.len() <= SHORT {
            return self.scan(pattern).map(|(_, key)| key);
        }
        let class = pattern.class();
        let known = self.classes.iter().position(|(known, _)| *known == class);
        let Some(place) = known.or_else(|| self.make_room(class)) else {
            let found = self.scan(pattern);
            self.scanned += found.map_or(self.len(), |(depth, _)| depth);
            return found.map(|(_, key)| key);
        };
        if self.classes[place].1.len() < self.len() {
            self.index_newcomers(place);
        }
        if place == 0 {
            self.to_index = INDEXED_ON_ARRIVAL;
        }
        let hash = self.hasher.pattern(class, pattern);
        self.classes[place].1.find(hash, |key| pattern.accepts(&self.queue.get(key).0))
    }

    /// The depth and key of the oldest message that `pattern` accepts.
    fn scan(&self, pattern: &Pattern) -> Option<(usize, Key)> {
        let mut messages = self.queue.iter().enumerate();
        messages
            .find_map(|(depth, (key, (label, _)))| pattern.accepts(label).then_some((depth, key)))
    }

    #[inline(never)]
    fn index_newcomers(&mut self, place: usize) {
        let (class, index) = &mut self.classes[place];
        let newcomers = self.queue.len() - index.len();
        for (key, (label, _)) in self.queue.newest(newcomers) {
            index.push(key, self.hasher.label(*class, label));
        }
        self.indexed += newcomers;
    }

    /// Gives `class` an empty index, if there is one or it has become worth emptying one.
    #[cold]
    fn make_room(&mut self, class: Class) -> Option<usize> {
        // An index that is not searched is not brought up to date, so the shortest is the stalest.
        let stalest = self.classes.iter().map(|(_, index)| index.len()).zip(0..).min();
        let Some((len, place)) =
            stalest.filter(|it| it.0 == 0 || self.classes.len() == MAX_CLASSES)
        else {
            self.classes.push((class, Index::default()));
            return Some(self.classes.len() - 1);
        };
        if len == 0 {
            self.classes[place].0 = class;
            return Some(place);
        } else if self.scanned < SCANS_PER_INDEX * self.len() {
            return None;
        }
        (self.scanned, self.indexed) = (0, self.indexed - len);
        self.classes[place].0 = class;
        self.classes[place].1.clear();
        // To the back, so that among equals another is the next to go.
        self.classes[place..].rotate_left(1);
        Some(MAX_CLASSES - 1)
    }

    #[inline(never)]
    fn unindex(&mut self, key: Key) {
        for (_, index) in &mut self.classes {
            self.indexed -= usize::from(index.remove(key));
        }
    }
}
