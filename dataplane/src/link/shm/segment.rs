//! The memory that two workers share, and where everything lies in it.
//!
//! A page of shared words comes first, then a main and a side ring for each direction.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::ring::{self, Place};
use crate::base::{MemoryError, SharedRegion, random_word};

/// A main ring's size is a power of two in this range.
pub const RING_SIZES: RangeInclusive<usize> = 128 << 10..=16 << 20;
/// The side ring carries rendezvous answers and the pieces of large messages.
const SIDE_RING: usize = 128 << 10;

const PAGE: usize = 4096;
/// Words that different cores write lie this far apart, as prefetchers pull lines in pairs.
const APART: usize = 128;

/// A random word by which a process can tell that it is reading the right peer's memory.
pub(super) const IDENTITY: usize = 0;
/// Signals: the reader has ended the connection and taken back the buffers that it had lent, and it
/// did so in good order.
pub(super) const CLOSED: u64 = 1 << 1;
pub(super) const FINISHED: u64 = 1 << 2;
/// Signal: its memory is not to be read any more, though the connection goes on.
pub(super) const WITHDRAWN: u64 = 1 << 3;
/// Signal: it hands over no more messages, so it is through with every buffer that it was lent.
pub(super) const RELEASED: u64 = 1 << 4;

/// Which end of a segment a worker is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    Creator,
    Opener,
    /// A worker that sends to itself.
    Both,
}

/// The offsets of all that belongs to the messages that one end sends.
#[derive(Clone, Copy)]
pub(super) struct Direction {
    pub main: Place,
    pub side: Place,
    /// Where the sending end has mapped the segment.
    pub mapped_at: usize,
    /// The two words of [`super::Claims`].
    pub claims: usize,
    /// Where the sending end is about to write in the other, as an `iovec`, and then a word that
    /// is set once it may write no more.
    pub target: usize,
}

pub struct Segment {
    pub(super) region: Arc<SharedRegion>,
    ring_size: usize,
}

impl Segment {
    pub fn create(ring_size: usize, lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
        assert!(ring_size.is_power_of_two() && RING_SIZES.contains(&ring_size));
        let (region, file) = SharedRegion::create("spinwire-rings", Self::size(ring_size), lock)?;
        let identity = random_word() | 1;
        region.word(IDENTITY).store(identity, std::sync::atomic::Ordering::Relaxed);
        Ok((Self { region: Arc::new(region), ring_size }, file))
    }

    pub fn open(file: &OwnedFd, lock: bool) -> Result<Self, MemoryError> {
        let region = SharedRegion::open(file, 1..=Self::size(*RING_SIZES.end()), lock)?;
        let ring_size = (RING_SIZES.start().ilog2()..=RING_SIZES.end().ilog2())
            .map(|power| 1 << power)
            .find(|&ring_size| Self::size(ring_size) == region.size())
            .ok_or(MemoryError::Foreign("its size fits no ring size"))?;
        Ok(Self { region: Arc::new(region), ring_size })
    }

    fn direction_size(ring_size: usize) -> usize {
        ring::footprint(ring_size) + ring::footprint(SIDE_RING)
    }

    fn size(ring_size: usize) -> usize {
        (PAGE + 2 * Self::direction_size(ring_size)).next_multiple_of(PAGE)
    }

    /// The outgoing and the incoming direction of one end.
    pub(super) fn directions(&self, side: Side) -> (Direction, Direction) {
        match side {
            Side::Creator => (self.direction(0), self.direction(1)),
            Side::Opener => (self.direction(1), self.direction(0)),
            Side::Both => (self.direction(0), self.direction(0)),
        }
    }

    fn direction(&self, which: usize) -> Direction {
        let words = |line: usize| (1 + 5 * which + line) * APART;
        let records = PAGE + which * Self::direction_size(self.ring_size);
        let signals = words(0);
        Direction {
            main: Place { records, capacity: self.ring_size, progress: words(1), signals },
            side: Place {
                records: records + ring::footprint(self.ring_size),
                capacity: SIDE_RING,
                progress: words(2),
                signals,
            },
            claims: words(3),
            target: words(3) + 16,
            mapped_at: words(4),
        }
    }
}
