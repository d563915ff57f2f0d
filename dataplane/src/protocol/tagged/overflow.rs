//! Letting unexpected messages go past their caps, for a program that may be waiting for a later one.
//!
//! Nothing tells such a program from one whose sender has merely run ahead. So a sender has to be held up
//! for a while, with none of its messages taken, and for longer the more is kept already.

/// The memory of a waiting message, apart from its bytes.
const PER_MESSAGE: usize = 112;
/// A sender's wait grows by one in a review that follows any other traffic, and else by this much.
const IDLE_REVIEW: u32 = 32;
/// It must last this many idle reviews, and one more for each so many bytes of overflow.
const LEAST_REVIEWS: usize = 2;
const BYTES_PER_REVIEW: usize = 16 << 20;

/// The part of the unexpected messages that does not count against the caps.
#[derive(Default)]
pub struct Overflow {
    pub messages: usize,
    pub bytes: usize,
    /// The most memory that they may take.
    limit: usize,
    /// The worker's messages in both directions, at the last review.
    traffic: u64,
}

impl Overflow {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    pub fn is_allowed(&self) -> bool {
        self.limit != 0
    }

    /// Shrinks to what still waits, and returns by how much a sender's wait has grown.
    pub fn review(&mut self, messages: usize, bytes: usize, traffic: u64) -> u32 {
        (self.messages, self.bytes) = (self.messages.min(messages), self.bytes.min(bytes));
        if std::mem::replace(&mut self.traffic, traffic) == traffic { IDLE_REVIEW } else { 1 }
    }

    pub fn is_due(&self, wait: u32) -> bool {
        let memory = self.messages * PER_MESSAGE + self.bytes;
        (wait / IDLE_REVIEW) as usize >= LEAST_REVIEWS + memory / BYTES_PER_REVIEW
    }

    /// Takes in all that waits, unless that is over the limit.
    pub fn extend(&mut self, messages: usize, bytes: usize) -> bool {
        let fits = messages * PER_MESSAGE + bytes <= self.limit;
        if fits {
            (self.messages, self.bytes) = (messages, bytes);
        }
        fits
    }
}
