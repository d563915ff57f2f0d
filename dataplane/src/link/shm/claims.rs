//! How two ends share the copying of one large message, chunk by chunk.
//!
//! The sender claims a chunk before it writes into the receiver's buffer, and reports it after.
//! So the receiver always knows whether a write may still come, even from a sender that was
//! paused and declared dead, and gives the buffer back only when none can.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use crate::base::SharedRegion;

/// The low half of each word counts chunks.
const COUNT: u64 = u32::MAX as u64;
const FAILED: u64 = 1 << 63;

#[derive(Clone)]
pub struct Claims {
    region: Arc<SharedRegion>,
    offset: usize,
}

impl Claims {
    pub(super) fn new(region: &Arc<SharedRegion>, offset: usize) -> Self {
        Self { region: region.clone(), offset }
    }

    /// The transfer's serial number, and the chunks claimed by either end.
    fn claimed(&self) -> &AtomicU64 {
        self.region.word(self.offset)
    }

    /// The chunks that the sender is through with.
    fn reported(&self) -> &AtomicU64 {
        self.region.word(self.offset + 8)
    }

    /// The receiver starts transfer `serial`, which is never zero.
    pub fn open(&self, serial: u32) {
        self.reported().store(0, Release);
        self.claimed().store(u64::from(serial) << 32, Release);
    }

    /// The next of the `chunks` of transfer `serial`, if it is still open and has any left.
    pub fn claim(&self, serial: u32, chunks: u32) -> Option<u32> {
        let available = |word: u64| word >> 32 == u64::from(serial) && (word as u32) < chunks;
        let claimed =
            self.claimed().fetch_update(AcqRel, Acquire, |word| available(word).then(|| word + 1));
        claimed.ok().map(|word| word as u32)
    }

    /// The sender is through with a chunk that it claimed.
    pub fn report(&self, written: bool) {
        if !written {
            self.reported().fetch_or(FAILED, AcqRel);
        }
        self.reported().fetch_add(1, AcqRel);
    }

    /// The receiver allows no more claims. Returns how many there were, its own included.
    pub fn close(&self) -> u32 {
        self.claimed().fetch_and(COUNT, AcqRel) as u32
    }

    /// How many chunks the sender is through with, and whether it wrote them all.
    pub fn reports(&self) -> (u32, bool) {
        let word = self.reported().load(Acquire);
        (word as u32, word & FAILED == 0)
    }
}
