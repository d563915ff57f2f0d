//! A subscriber's copy of a publisher's stream, with the holes that the network has left in it.

use std::collections::VecDeque;
use std::ops::Range;

use crate::wire::group::ENTRY_HEADER;

/// Runs of bytes beyond a hole that are kept. What would make another is dropped, and asked for later.
const MOST_RUNS: usize = 1024;

pub struct ReceiveBuffer {
    /// As large as the publisher's history, so that whatever that holds fits.
    bytes: Box<[u8]>,
    /// All before this has arrived, or has been given up.
    received: u64,
    /// What has arrived beyond that, in order. No two touch.
    runs: VecDeque<Range<u64>>,
}

impl ReceiveBuffer {
    /// `size` is a power of two. This faults the memory in, so it belongs on a helper thread.
    pub fn new(size: usize) -> Option<Self> {
        let mut bytes = Vec::new();
        bytes.try_reserve_exact(size).ok()?;
        // Not zeros, which the allocator could provide without touching a page.
        bytes.resize(size, 1);
        Some(Self { bytes: bytes.into(), received: 0, runs: VecDeque::with_capacity(MOST_RUNS) })
    }

    #[inline]
    pub fn size(&self) -> u64 {
        self.bytes.len() as u64
    }

    #[inline]
    pub fn received(&self) -> u64 {
        self.received
    }

    /// Where `len` bytes from `position` lie: up to the end of the ring, and then from its start.
    #[inline]
    fn places(&self, position: u64, len: usize) -> (Range<usize>, Range<usize>) {
        let start = position as usize & (self.bytes.len() - 1);
        let first = len.min(self.bytes.len() - start);
        (start..start + first, 0..len - first)
    }

    /// Keeps what fits without overwriting anything from `taken` on. Says whether that was anything.
    #[inline]
    pub fn store(&mut self, position: u64, data: &[u8], taken: u64) -> bool {
        let end = (position + data.len() as u64).min(taken + self.size());
        let range = position.max(self.received)..end;
        if range.is_empty() || !self.note(range.clone()) {
            return false;
        }
        let data = &data[(range.start - position) as usize..(end - position) as usize];
        let (first, second) = self.places(range.start, data.len());
        let (front, back) = data.split_at(first.len());
        self.bytes[first].copy_from_slice(front);
        self.bytes[second].copy_from_slice(back);
        true
    }

    #[inline]
    fn note(&mut self, range: Range<u64>) -> bool {
        if range.start == self.received {
            self.skip_to(range.end);
            return true;
        }
        let first = self.runs.partition_point(|run| run.end < range.start);
        let after = self.runs.partition_point(|run| run.start <= range.end);
        if first == after {
            let has_room = self.runs.len() < MOST_RUNS;
            if has_room {
                self.runs.insert(first, range);
            }
            return has_room;
        }
        let joined =
            range.start.min(self.runs[first].start)..range.end.max(self.runs[after - 1].end);
        self.runs.drain(first + 1..after);
        std::mem::replace(&mut self.runs[first], joined.clone()) != joined
    }

    /// Wants nothing before `position` any more.
    #[inline]
    pub fn skip_to(&mut self, position: u64) {
        self.received = self.received.max(position);
        while let Some(run) = self.runs.pop_front_if(|run| run.start <= self.received) {
            self.received = self.received.max(run.end);
        }
    }

    /// What is missing within `range`.
    pub fn holes(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let first = self.runs.partition_point(|run| run.end <= range.start);
        let mut from = range.start.max(self.received);
        let runs = self.runs.range(first..).cloned().chain(std::iter::once(u64::MAX..u64::MAX));
        runs.map(move |run| std::mem::replace(&mut from, run.end)..run.start.min(range.end))
            .take_while(move |hole| hole.start < range.end)
            .filter(|hole| !hole.is_empty())
    }

    #[inline]
    pub fn copy(&self, position: u64, to: &mut [u8]) {
        let (first, second) = self.places(position, to.len());
        let (front, back) = to.split_at_mut(first.len());
        front.copy_from_slice(&self.bytes[first]);
        back.copy_from_slice(&self.bytes[second]);
    }

    /// The header at `position`, if it has arrived.
    #[inline]
    pub fn header(&self, position: u64) -> Option<u64> {
        let mut header = [0; ENTRY_HEADER];
        (position + ENTRY_HEADER as u64 <= self.received).then(|| {
            self.copy(position, &mut header);
            u64::from_le_bytes(header)
        })
    }
}
