//! Requests for repair: merged, queued, and paid for from a capped allowance.
//!
//! A repair answers every request that was made before the repair could have arrived. A request
//! shows when it was made by the latest position and the latest beacon that its sender had seen. So
//! merging needs no guess at a round trip, and a repair is repeated only once it is known lost.

use std::collections::VecDeque;
use std::ops::Range;

use super::bucket::TokenBucket;
use crate::base::{NEVER, Nanos};

/// Datagrams that wait or are remembered.
const MOST: usize = 2048;
/// The most bytes that the allowance saves up.
const BURST: u64 = 64 << 10;

/// A moment in a publisher's life, in the terms that a subscriber can repeat.
#[derive(Clone, Copy)]
pub struct Moment {
    pub position: u64,
    pub age: Nanos,
}

/// One datagram.
#[derive(Clone)]
pub struct Repair {
    pub range: Range<u64>,
    /// The subscriber, where there is no multicast.
    pub to: Option<u64>,
    sent_at: Moment,
}

pub struct Repairs {
    /// Those sent, oldest first, and then those that wait.
    all: VecDeque<Repair>,
    sent: usize,
    allowance: TokenBucket,
    percent: u8,
}

impl Repairs {
    pub fn new(percent: u8, bytes_per_second: u64, now: Nanos) -> Self {
        let allowance = TokenBucket::new(bytes_per_second, BURST, now);
        Self { all: VecDeque::with_capacity(MOST), sent: 0, allowance, percent }
    }

    /// Queues those parts of `range`, in pieces of at most `piece` bytes, that no repair has answered
    /// since the asker was at `asked_at`. Says whether some part had been.
    pub fn request(
        &mut self,
        mut range: Range<u64>,
        to: Option<u64>,
        asked_at: Moment,
        piece: u64,
    ) -> bool {
        let mut was_merged = false;
        while !range.is_empty() {
            let on_their_way = self.all.iter().rev().take_while(|Repair { sent_at, .. }| {
                sent_at.position >= asked_at.position && sent_at.age >= asked_at.age
            });
            let ahead = on_their_way.filter(|it| it.to == to && it.range.end > range.start);
            let nearest = ahead.map(|it| it.range.clone()).min_by_key(|it| it.start);
            if let Some(answer) = nearest.as_ref().filter(|it| it.start <= range.start) {
                (range.start, was_merged) = (answer.end, true);
                continue;
            }
            let end = range.end.min(range.start + piece).min(nearest.map_or(NEVER, |it| it.start));
            if self.all.len() == MOST {
                // With the queue full of those that wait, the subscriber will have to ask again.
                let Some(sent) = self.sent.checked_sub(1) else { break };
                self.sent = sent;
                self.all.pop_front();
            }
            let sent_at = Moment { position: u64::MAX, age: NEVER };
            self.all.push_back(Repair { range: range.start..end, to, sent_at });
            range.start = end;
        }
        was_merged
    }

    pub fn is_waiting(&self) -> bool {
        self.sent < self.all.len()
    }

    /// New data of `bytes` has been sent.
    #[inline]
    pub fn earn(&mut self, bytes: usize) {
        self.allowance.add_share(bytes, self.percent);
    }

    /// The next to send, and when the allowance covers it.
    pub fn next(&self) -> Option<(Repair, Nanos)> {
        self.all.get(self.sent).map(|repair| (repair.clone(), self.allowance.ready_at()))
    }

    /// The one that [`Self::next`] gave is done, and has cost `bytes`.
    pub fn pay(&mut self, bytes: usize, sent_at: Moment, now: Nanos) {
        self.allowance.take(bytes, now);
        self.all[self.sent].sent_at = sent_at;
        self.sent += 1;
    }
}
