//! A receive queue whose buffers are posted, and so filled, in turn.

use super::completions::{CompletionRing, RECEIVED};
use super::{QueuePair, Segment, barrier, data_segment, pair_layout};
use crate::link::verbs::sys::receive_queue::{GRH, GROUP, ROOM, STRIDE};

pub struct ReceiveRing {
    completions: CompletionRing,
    /// Where the next datagram will be, the first buffer's, and that of one past the last.
    next: *const u8,
    first: *const u8,
    end: *const u8,
    entries: *mut Segment,
    count: usize,
    record: *mut u32,
    posted: usize,
    /// With as many entries as buffers, each keeps its buffer, and is written only in the first lap.
    written_until: usize,
    key: u32,
}

impl ReceiveRing {
    /// Discards the completions that wait.
    ///
    /// # Safety
    /// Nothing is posted. `pair`, and `depth` buffers that are registered with `key`, outlive the
    /// ring's use. A datagram in the first of them starts at `first`.
    pub unsafe fn new(pair: &QueuePair, first: *const u8, depth: usize, key: u32) -> Option<Self> {
        let layout = pair_layout(pair).filter(|it| it.receives.count as usize >= depth)?;
        let count = layout.receives.count as usize;
        let mut completions = CompletionRing::new(pair, RECEIVED)?;
        // SAFETY: `pair` keeps the queue.
        unsafe {
            while completions.poll().is_some() {}
            completions.release();
        }
        Some(Self {
            completions,
            next: first,
            first,
            end: first.wrapping_add(depth * STRIDE),
            entries: layout.receives.start.cast(),
            count,
            record: layout.records,
            posted: 0,
            written_until: if count == depth { count } else { usize::MAX },
            key,
        })
    }

    /// Where the next datagram is, its length with the route header or zero for a failure, and its cycles.
    #[inline(always)]
    pub fn poll(&mut self) -> Option<(*const u8, u32, u64)> {
        let datagram = self.next;
        // The datagram's cache miss overlaps the completion's, where it would have followed it.
        prefetch(datagram);
        // SAFETY: the promise made to `new`.
        let (entry, succeeded) = unsafe { self.completions.poll() }?;
        let len = if succeeded { u32::from_be(entry.byte_count) } else { 0 };
        let cycles = u64::from_be(entry.timestamp);
        self.next = datagram.wrapping_add(STRIDE);
        if self.next == self.end {
            std::hint::cold_path();
            self.next = self.first;
        }
        Some((datagram, len, cycles))
    }

    /// Posts the group of buffers from `index` on, which is the next in turn and not in use.
    #[inline]
    pub fn post_group(&mut self, index: usize) {
        // SAFETY: the promise made to `new`. The entries are in the ring, and have completed.
        unsafe {
            // First, so that the completion queue has room for all that is posted.
            self.completions.release();
            if self.posted < self.written_until {
                for step in 0..GROUP {
                    let buffer = self.first.wrapping_add((index + step) * STRIDE).wrapping_sub(GRH);
                    let entry = self.entries.add((self.posted + step) & (self.count - 1));
                    entry.write(data_segment(buffer, ROOM, self.key));
                }
            }
            self.posted += GROUP;
            // The adapter reads this record whenever it likes, and then the entries that it covers.
            barrier::stores();
            self.record.write_volatile(u32::from(self.posted as u16).to_be());
        }
    }

    pub fn arm(&mut self, events: u32) {
        // SAFETY: the promise made to `new`.
        unsafe { self.completions.arm(events) }
    }
}

#[inline(always)]
fn prefetch(line: *const u8) {
    // SAFETY: a prefetch reads nothing into the program, and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(line.cast());
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) line, options(readonly, nostack, preserves_flags));
    }
}
