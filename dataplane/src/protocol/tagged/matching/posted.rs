//! Receives that wait for a message.

use super::index::Index;
use super::queue::Queue;
use super::{Class, Hasher, Key, Label, MAX_CLASSES, Pattern, SHORT};
use crate::base::{Fifo, Peer};
use crate::protocol::Operation;

struct Receive {
    pattern: Pattern,
    /// Rises with each receive, to tell the oldest among the finds of several classes.
    order: u64,
    operation: Operation,
}

/// The class of the receives that find no room for their own: it hashes the context alone.
const OVERFLOW: Class = Class { ignore: u64::MAX, any_source: true };

/// Receives that wait for a message.
#[derive(Default)]
pub struct Posted {
    /// The newest receives. A program whose messages come in the order of its receives needs no more.
    fifo: Fifo<(Pattern, Operation)>,
    /// The older ones, which left the FIFO when a message or a cancel passed over its first.
    queue: Queue<Receive>,
    /// Where each is in the queue, by the index of its operation.
    keys: Vec<Key>,
    next_order: u64,
    /// The queue's oldest `indexed` receives are each in one of these. An empty index is free for any class.
    classes: Vec<(Class, Index)>,
    indexed: usize,
    hasher: Hasher,
}

impl Posted {
    pub fn len(&self) -> usize {
        self.queue.len() + self.fifo.as_slice().len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub fn insert(&mut self, pattern: Pattern, operation: Operation) {
        self.fifo.push((pattern, operation));
    }

    /// Takes the oldest receive that accepts `label`.
    #[inline(always)]
    pub fn take_match(&mut self, label: &Label) -> Option<Operation> {
        let Label { context, source, tag } = *label;
        if self.queue.len() != 0
            && let Some(operation) = self.take_queued(context, source, tag)
        {
            return Some(operation);
        }
        if let Some((_, operation)) = self.fifo.pop_if(|(pattern, _)| pattern.accepts(label)) {
            return Some(operation);
        }
        self.fifo.first()?;
        self.spill();
        self.take_queued(context, source, tag)
    }

    /// It takes the label in parts, so that the callers need not put it in memory.
    #[inline(never)]
    fn take_queued(&mut self, context: u32, source: Peer, tag: u64) -> Option<Operation> {
        let label = &Label { context, source, tag };
        let (oldest, receive) = self.queue.oldest()?;
        let key = if receive.pattern.accepts(label) { oldest } else { self.search(label)? };
        Some(self.dequeue(key))
    }

    #[inline(never)]
    fn spill(&mut self) {
        while let Some((pattern, operation)) = self.fifo.pop() {
            self.next_order += 1;
            if operation.index() >= self.keys.len() {
                self.keys.resize(operation.index() + 1, Key::NONE);
            }
            self.keys[operation.index()] =
                self.queue.push(Receive { pattern, order: self.next_order, operation });
        }
    }

    /// `operation` must be one that waits here.
    pub fn remove(&mut self, operation: Operation) {
        self.spill();
        self.dequeue(self.keys[operation.index()]);
    }

    #[inline(always)]
    fn dequeue(&mut self, key: Key) -> Operation {
        if self.indexed != 0 {
            self.unindex(key);
        }
        self.queue.remove(key).operation
    }

    /// The pattern of each receive, oldest first.
    pub fn patterns(&self) -> impl Iterator<Item = &Pattern> {
        let queued = self.queue.iter().map(|(_, receive)| &receive.pattern);
        queued.chain(self.fifo.as_slice().iter().map(|(pattern, _)| pattern))
    }

    /// The source of each receive that names one.
    pub fn sources(&self) -> impl Iterator<Item = Peer> {
        self.patterns().map(|pattern| pattern.source).filter(|&source| source != Peer::NOBODY)
    }

    /// Takes the receives that name `peer` as their source, oldest first. It scans them all.
    pub fn take_from(&mut self, peer: Peer) -> Vec<Operation> {
        self.spill();
        let directed = self.queue.iter().filter(|(_, receive)| receive.pattern.source == peer);
        let keys: Vec<Key> = directed.map(|(key, _)| key).collect();
        keys.into_iter().map(|key| self.dequeue(key)).collect()
    }

    #[inline]
    fn search(&mut self, label: &Label) -> Option<Key> {
        if self.queue.len() <= SHORT {
            let found = self.queue.iter().find(|(_, receive)| receive.pattern.accepts(label));
            return found.map(|(key, _)| key);
        }
        if self.indexed < self.queue.len() {
            self.index_newcomers();
        }
        let in_use = self.classes.iter().filter(|(_, index)| index.len() != 0);
        let finds = in_use.filter_map(|(class, index)| {
            let hash = self.hasher.label(*class, label);
            index.find(hash, |key| self.queue.get(key).pattern.accepts(label))
        });
        finds.min_by_key(|&key| self.queue.get(key).order)
    }

    fn index_newcomers(&mut self) {
        for (key, Receive { pattern, .. }) in self.queue.newest(self.queue.len() - self.indexed) {
            let (class, index) = home(&mut self.classes, pattern.class());
            index.push(key, self.hasher.pattern(*class, pattern));
        }
        self.indexed = self.queue.len();
    }

    #[inline(never)]
    fn unindex(&mut self, key: Key) {
        self.indexed -= usize::from(self.classes.iter_mut().any(|(_, index)| index.remove(key)));
    }
}

/// The index for receives of `class`: their own if there is room, or else the overflow.
#[inline]
fn home(classes: &mut Vec<(Class, Index)>, class: Class) -> &mut (Class, Index) {
    let place = classes.iter().position(|(known, _)| *known == class);
    let place = place.unwrap_or_else(|| make_room(classes, class));
    &mut classes[place]
}

#[cold]
fn make_room(classes: &mut Vec<(Class, Index)>, class: Class) -> usize {
    let is_free = |(known, index): &(Class, Index)| index.len() == 0 && *known != OVERFLOW;
    if let Some(free) = classes.iter().position(is_free) {
        classes[free].0 = class;
        return free;
    }
    let class = if classes.len() < MAX_CLASSES { class } else { OVERFLOW };
    classes.iter().position(|(known, _)| *known == class).unwrap_or_else(|| {
        classes.push((class, Index::default()));
        classes.len() - 1
    })
}
