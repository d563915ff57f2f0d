//! Packets that came early, or that the program is not yet taking.

use std::collections::VecDeque;

use crate::base::{MAX_PACKET, Stamp};
use crate::wire::{MAX_RECORD, RecordHeader, Sequence};

/// A peer that holds fewer than this may use the last eighth of the pool.
const FEW: usize = 8;
/// Spare buffers for reassembly that are kept.
const KEPT: usize = 64;

/// The worker's spare buffers for held packets, and for records that come in fragments.
pub struct ReorderPool {
    packets: Vec<Vec<u8>>,
    capacity: usize,
    lent: usize,
    records: Vec<Vec<u8>>,
}

impl ReorderPool {
    pub fn new(capacity: usize) -> Self {
        // Not zeros, which the allocator would leave to be faulted in on the data path.
        let packets = (0..capacity).map(|_| vec![1; MAX_PACKET]).collect();
        Self { packets, capacity, lent: 0, records: Vec::with_capacity(KEPT) }
    }

    pub fn lent(&self) -> usize {
        self.lent
    }

    /// An empty pool allocates: each peer may always hold the packet that it is part way through.
    fn copy(&mut self, bytes: &[u8]) -> Vec<u8> {
        let mut buffer = self.packets.pop().unwrap_or_else(|| Vec::with_capacity(MAX_PACKET));
        self.lent += 1;
        buffer.clear();
        buffer.extend_from_slice(bytes);
        buffer
    }

    fn give_back(&mut self, mut held: Held) {
        if !held.is_fragment {
            self.lent -= 1;
            if self.lent + self.packets.len() < self.capacity {
                self.packets.push(held.bytes);
            }
        } else if self.records.len() < KEPT {
            held.bytes.clear();
            self.records.push(held.bytes);
        }
    }
}

/// How records have come.
#[derive(Clone, Copy)]
pub struct Trip {
    pub was_resent: bool,
    /// Of the last of their packets to come.
    pub arrived: Option<Stamp>,
}

/// Records of the main lane, in a buffer of the pool.
pub struct Held {
    bytes: Vec<u8>,
    /// Bytes at the start that have been delivered.
    pub delivered: usize,
    pub trip: Trip,
    /// Whether the buffer is one for reassembly.
    is_fragment: bool,
}

impl Held {
    pub fn records(&self) -> &[u8] {
        &self.bytes[self.delivered..]
    }
}

/// Which packets of a lane have arrived. `WORDS` of 64 bits make its window.
pub struct Arrivals<const WORDS: usize> {
    /// The first that has not been taken.
    pub next: Sequence,
    /// The later ones that have arrived, each at its sequence modulo the window.
    bitmap: [u64; WORDS],
    pub count: usize,
}

impl<const WORDS: usize> Arrivals<WORDS> {
    pub fn new(next: Sequence) -> Self {
        Self { next, bitmap: [0; WORDS], count: 0 }
    }

    fn place(sequence: Sequence) -> (usize, u64) {
        (usize::from(sequence.0) / 64 % WORDS, 1 << (sequence.0 % 64))
    }

    /// A correct sender keeps to the window, so one outside it is old.
    pub fn is_new(&self, sequence: Sequence) -> bool {
        let (word, bit) = Self::place(sequence);
        sequence.since(self.next) < 64 * WORDS && self.bitmap[word] & bit == 0
    }

    pub fn insert(&mut self, sequence: Sequence) {
        let (word, bit) = Self::place(sequence);
        self.bitmap[word] |= bit;
        self.count += 1;
    }

    /// Moves past the next packet, if it has arrived.
    pub fn advance(&mut self) -> bool {
        let (word, bit) = Self::place(self.next);
        let has_arrived = self.bitmap[word] & bit != 0;
        if has_arrived {
            self.bitmap[word] &= !bit;
            self.count -= 1;
            self.next.take();
        }
        has_arrived
    }

    /// The bitmap as it is sent, unless it is empty.
    pub fn words(&self) -> &[u64] {
        if self.count == 0 { &[] } else { &self.bitmap }
    }
}

/// One peer's packets of the main lane, until their records are taken.
#[derive(Default)]
pub struct ReorderBuffer {
    /// Records whose turn has come. They hold up all that follow.
    front: Option<Held>,
    /// The start of a record that comes in fragments.
    partial: Option<Held>,
    /// By distance from the lane's next sequence. Each says whether it is a fragment.
    waiting: VecDeque<Option<(Held, bool)>>,
}

impl ReorderBuffer {
    pub fn is_empty(&self) -> bool {
        self.front.is_none() && self.waiting.is_empty()
    }

    pub fn is_reassembling(&self) -> bool {
        self.partial.is_some()
    }

    /// The places that are taken, or kept for a packet that is missing.
    pub fn len(&self) -> usize {
        self.waiting.len() + usize::from(self.front.is_some())
    }

    /// Whether records may be ready for [`Self::pop`].
    pub fn has_next(&self) -> bool {
        self.front.is_some() || matches!(self.waiting.front(), Some(Some(_)))
    }

    /// Keeps a packet that lies `distance` ahead, if the pool has room.
    pub fn insert(
        &mut self,
        distance: usize,
        (payload, is_fragment, trip): (&[u8], bool, Trip),
        pool: &mut ReorderPool,
    ) -> bool {
        let kept = if self.waiting.len() < FEW { 0 } else { pool.capacity / 8 };
        if pool.lent + kept >= pool.capacity {
            return false;
        }
        self.waiting.resize_with(self.waiting.len().max(distance + 1), || None);
        let held = Held { bytes: pool.copy(payload), delivered: 0, trip, is_fragment: false };
        self.waiting[distance] = Some((held, is_fragment));
        true
    }

    /// The packet at the front was taken where it landed.
    pub fn skip(&mut self) {
        self.waiting.pop_front();
    }

    pub fn is_blocked(&self) -> bool {
        self.front.is_some()
    }

    /// Keeps the records of a packet that the program did not take.
    pub fn block(&mut self, records: &[u8], trip: Trip, pool: &mut ReorderPool) {
        let bytes = pool.copy(records);
        self.front = Some(Held { bytes, delivered: 0, trip, is_fragment: false });
    }

    /// Adds the fragment whose turn it is. A record that is whole, or unsound, goes to the front.
    pub fn reassemble(&mut self, fragment: &[u8], trip: Trip, pool: &mut ReorderPool) {
        let partial = self.partial.get_or_insert_with(|| {
            let spare = pool.records.pop();
            let bytes = spare.unwrap_or_else(|| Vec::with_capacity(MAX_RECORD + MAX_PACKET));
            Held { bytes, delivered: 0, trip, is_fragment: true }
        });
        partial.bytes.extend_from_slice(fragment);
        partial.trip.was_resent |= trip.was_resent;
        partial.trip.arrived =
            partial.trip.arrived.into_iter().chain(trip.arrived).reduce(Stamp::later);
        let size = RecordHeader::read(&partial.bytes).map_or(0, RecordHeader::stride);
        if size <= partial.bytes.len() || size > MAX_RECORD {
            self.front = self.partial.take();
        }
    }

    /// Lends out the next records, which must come back through [`Self::put_back`]. `advance` is
    /// called for each packet that is taken for them.
    pub fn pop(&mut self, mut advance: impl FnMut(), pool: &mut ReorderPool) -> Option<Held> {
        while self.front.is_none() {
            let (held, is_fragment) = self.waiting.pop_front_if(|first| first.is_some())??;
            advance();
            if !is_fragment {
                return Some(held);
            }
            self.reassemble(&held.bytes, held.trip, pool);
            pool.give_back(held);
        }
        self.front.take()
    }

    pub fn put_back(&mut self, held: Held, pool: &mut ReorderPool) {
        if held.records().is_empty() { pool.give_back(held) } else { self.front = Some(held) }
    }

    pub fn clear(&mut self, pool: &mut ReorderPool) {
        let waiting = self.waiting.drain(..).flatten().map(|(held, _)| held);
        let all = waiting.chain(self.front.take()).chain(self.partial.take());
        all.for_each(|held| pool.give_back(held));
    }
}
