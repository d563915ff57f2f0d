//! Tag matching: receives that wait for a message, and messages that wait for a receive.
//!
//! Both queues keep their entries in order of arrival and try the oldest first, so a program that
//! receives in order never hashes. Only a search that has to go deep brings a hash index up to
//! date. An entry is indexed at most once for each class of pattern, which makes every operation
//! constant in amortised time.

mod index;
mod posted;
mod queue;
#[cfg(test)]
mod tests;
mod unexpected;

use std::hash::BuildHasher;

use foldhash::fast::RandomState;

pub use posted::Posted;
pub use queue::Key;
pub use unexpected::Unexpected;

use crate::base::Peer;

/// Up to this length a scan is quicker than an index.
const SHORT: usize = 8;
/// How many classes of pattern a queue indexes at once. Further ones are found by scanning.
const MAX_CLASSES: usize = 4;

/// What a message is matched by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label {
    pub context: u32,
    pub source: Peer,
    pub tag: u64,
}

/// The messages that a receive takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    pub context: u32,
    /// [`Peer::NOBODY`] takes any source.
    pub source: Peer,
    pub tag: u64,
    /// Bits of the tag that need not agree.
    pub ignore: u64,
}

impl Pattern {
    #[inline]
    pub fn accepts(&self, label: &Label) -> bool {
        (self.tag ^ label.tag) & !self.ignore == 0
            && self.context == label.context
            && (self.source == label.source || {
                // Most receives name their source, and this keeps that test first.
                std::hint::cold_path();
                self.source == Peer::NOBODY
            })
    }

    #[inline]
    fn class(&self) -> Class {
        Class { ignore: self.ignore, any_source: self.source == Peer::NOBODY }
    }
}

/// The parts of a label that a pattern leaves open.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Class {
    ignore: u64,
    any_source: bool,
}

/// Hashes what a class compares, so that a pattern and the labels it accepts hash alike. The seed
/// is random, because peers choose the tags.
#[derive(Default)]
struct Hasher(RandomState);

impl Hasher {
    #[inline]
    fn label(&self, class: Class, label: &Label) -> u32 {
        self.parts(class, label.context, label.source, label.tag)
    }

    #[inline]
    fn pattern(&self, class: Class, pattern: &Pattern) -> u32 {
        self.parts(class, pattern.context, pattern.source, pattern.tag)
    }

    #[inline]
    fn parts(&self, class: Class, context: u32, source: Peer, tag: u64) -> u32 {
        // A source's generation is left out so that all fits in one multiplication.
        let source = if class.any_source { 0 } else { source.index() as u32 };
        self.0.hash_one((tag & !class.ignore, context, source)) as u32
    }
}
