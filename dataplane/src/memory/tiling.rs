//! Whether the chunks of a transfer, in any order, bring each byte once.
//!
//! A count of bytes would let chunks that overlap leave a hole, which shows what the buffer held
//! before. Chunks tile a message exactly if each start is zero or the end of one other, and the
//! last end is the length. So starts and ends must cancel in a sum of hashes, whose key the sender
//! does not know. That takes no memory, and chunks that come in order no hash.

use std::hash::{BuildHasher, RandomState};

#[derive(Default)]
pub struct Tiling {
    bytes: usize,
    /// Where the latest chunk ended.
    end: usize,
    balance: u64,
    key: RandomState,
}

impl Tiling {
    /// Counts a chunk of a message of `whole` bytes. False if no correct sender sends it.
    #[inline]
    pub fn add(&mut self, offset: usize, len: usize, whole: usize) -> bool {
        if offset > whole || len > whole - offset.max(self.bytes) {
            return false;
        }
        self.go_to(offset);
        (self.bytes, self.end) = (self.bytes + len, offset + len);
        if self.bytes < whole {
            return true;
        }
        self.go_to(whole);
        self.balance == 0
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Where the rest begins, if the chunks so far leave no hole before it.
    pub fn rest(&self) -> Option<usize> {
        (self.balance == 0).then_some(self.bytes)
    }

    #[inline]
    fn go_to(&mut self, start: usize) {
        if start != self.end {
            let jump = self.key.hash_one(start).wrapping_sub(self.key.hash_one(self.end));
            self.balance = self.balance.wrapping_add(jump);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn of_all_short_series_of_chunks_only_those_that_bring_each_byte_once_complete() {
        const WHOLE: usize = 4;
        let chunks: Vec<_> = (0..=WHOLE).flat_map(|at| (0..3).map(move |len| (at, len))).collect();
        for series in 0..chunks.len().pow(4) {
            let (mut tiling, mut times) = (Tiling::default(), [0; WHOLE + 2]);
            for place in 0..4 {
                let (offset, len) = chunks[series / chunks.len().pow(place) % chunks.len()];
                times[offset..offset + len].iter_mut().for_each(|times| *times += 1);
                let is_taken = tiling.add(offset, len, WHOLE);
                let is_complete = is_taken && tiling.bytes() == WHOLE;
                assert_eq!(is_complete, times == [1, 1, 1, 1, 0, 0], "{series}");
                assert!(is_taken || times.iter().any(|&times| times > 1) || offset + len > WHOLE);
                if let Some(rest) = tiling.rest().filter(|_| is_taken) {
                    assert_eq!(times, std::array::from_fn(|at| i32::from(at < rest)), "{series}");
                }
                if is_complete || !is_taken {
                    break;
                }
            }
        }
    }
}
