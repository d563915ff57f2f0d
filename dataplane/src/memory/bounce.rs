//! Bounce buffers: recycled vectors, so that copying a message does not allocate in steady state, and
//! the rule by which peers share a bound on them.

use crate::base::{MILLISECOND, Nanos};

/// The smallest vector, which also stands for the cost of keeping track of one.
const SMALLEST: usize = 64;
/// Sizes come in this many steps to each doubling.
const STEPS: usize = 8;
/// An overdraft that lasts this long, and a nanosecond more for each byte, is taken to be stuck.
const STUCK_AFTER: Nanos = 10 * MILLISECOND;

pub struct BouncePool {
    /// Indexed by size class.
    spare: Vec<Vec<Vec<u8>>>,
    spare_bytes: usize,
    most_spare: usize,
    /// Whether anything was taken since the last [`Self::trim`].
    is_in_use: bool,
}

/// The bytes that a vector for `len` takes up.
pub fn charge(len: usize) -> usize {
    let len = len.clamp(SMALLEST, usize::MAX / 4);
    len.next_multiple_of((1 << len.ilog2()) / STEPS)
}

fn class(capacity: usize) -> usize {
    let power = capacity.ilog2() as usize;
    power * STEPS + capacity / ((1 << power) / STEPS) % STEPS
}

impl BouncePool {
    pub fn new(most_spare: usize) -> Self {
        let spare = vec![Vec::new(); usize::BITS as usize * STEPS];
        Self { spare, spare_bytes: 0, most_spare, is_in_use: false }
    }

    /// A vector with capacity for `len` bytes and any contents.
    pub fn take(&mut self, len: usize) -> Vec<u8> {
        self.is_in_use = true;
        let spare = self.spare[class(charge(len))].pop();
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        // Zeros from the allocator cost nothing until they are touched.
        spare.unwrap_or_else(|| vec![0; charge(len)])
    }

    pub fn give_back(&mut self, vector: Vec<u8>) {
        if vector.capacity() >= SMALLEST && self.spare_bytes <= self.most_spare {
            self.spare_bytes += vector.capacity();
            self.spare[class(vector.capacity())].push(vector);
        }
    }

    /// Gives up the spare vectors if they are many and none was wanted since the last call.
    pub fn trim(&mut self) -> Option<Vec<Vec<u8>>> {
        let is_idle = !std::mem::take(&mut self.is_in_use);
        (is_idle && self.spare_bytes > self.most_spare / 2).then(|| {
            self.spare_bytes = 0;
            self.spare.iter_mut().flat_map(std::mem::take).collect()
        })
    }
}

/// A bound that all peers share. None holds more than it leaves free.
///
/// A stream that holds nothing may overdraw by one message, so that a message of any size can pass
/// and streams that are stuck cannot stop it. Overdrafts take turns, unless one is stuck itself.
pub struct Budget {
    pub pool: BouncePool,
    limit: usize,
    used: usize,
    overdrawn: usize,
    /// The serial number of the last overdraft, and until when it keeps the next one waiting.
    last_overdraft: u64,
    pub overdraft_until: Nanos,
}

/// What one message takes of a [`Budget`].
#[must_use]
pub struct Loan {
    bytes: usize,
    /// The serial number of its overdraft, or zero.
    overdraft: u64,
}

impl Budget {
    pub fn new(limit: usize) -> Self {
        let pool = BouncePool::new(limit);
        Self { pool, limit, used: 0, overdrawn: 0, last_overdraft: 0, overdraft_until: 0 }
    }

    /// Without overdrafts.
    pub fn used(&self) -> usize {
        self.used
    }

    pub fn overdrawn(&self) -> usize {
        self.overdrawn
    }

    /// A vector of `len` bytes with any contents, for a peer that holds `held` and may go `extra` beyond
    /// the limit. `overdraws_at` gives the time, if the message's stream holds nothing.
    pub fn take(
        &mut self,
        len: usize,
        (held, extra): (&mut usize, usize),
        overdraws_at: impl FnOnce() -> Option<Nanos>,
    ) -> Option<(Vec<u8>, Loan)> {
        let bytes = charge(len);
        let free = (self.limit + 2 * extra).saturating_sub(self.used);
        let overdraft = if *held + bytes <= free && self.used + bytes <= self.limit + extra {
            (self.used, *held) = (self.used + bytes, *held + bytes);
            0
        } else {
            let now = overdraws_at().filter(|&now| now >= self.overdraft_until)?;
            self.overdraft_until = now + STUCK_AFTER + bytes as Nanos;
            (self.overdrawn, self.last_overdraft) =
                (self.overdrawn + bytes, self.last_overdraft + 1);
            self.last_overdraft
        };
        let mut vector = self.pool.take(len);
        vector.resize(len, 0);
        Some((vector, Loan { bytes, overdraft }))
    }

    /// Any vector will do in return.
    pub fn give_back(&mut self, loan: Loan, held: &mut usize, vector: Vec<u8>) {
        if loan.overdraft == 0 {
            (self.used, *held) = (self.used - loan.bytes, *held - loan.bytes);
        } else {
            self.overdrawn -= loan.bytes;
        }
        if loan.overdraft == self.last_overdraft {
            self.overdraft_until = 0;
        }
        self.pool.give_back(vector);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vector_comes_back_to_the_class_that_it_was_made_for_and_wastes_an_eighth_at_most() {
        let mut pool = BouncePool::new(usize::MAX);
        for len in (64..100_000).step_by(97) {
            let vector = pool.take(len);
            assert!((len..=len + len / 8).contains(&vector.capacity()), "{len}");
            let address = vector.as_ptr();
            pool.give_back(vector);
            assert_eq!(pool.spare[class(charge(len))].last().map(Vec::as_ptr), Some(address));
        }
    }

    #[test]
    fn stuck_peers_leave_room_and_then_an_overdraft_for_the_next() {
        let mut budget = Budget::new(1 << 20);
        let mut fill = |len| {
            let mut held = 0;
            while budget.take(len, (&mut held, 0), || None).is_some() {}
            held
        };
        assert_eq!([1024; 3].map(&mut fill), [512 << 10, 256 << 10, 128 << 10]);
        let mut overdraw = |now| budget.take(1 << 20, (&mut 0, 0), || Some(now)).is_some();
        assert_eq!([0, MILLISECOND, 2 * STUCK_AFTER].map(&mut overdraw), [true, false, true]);
    }
}
