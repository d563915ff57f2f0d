//! A completion queue, read in place.

use super::{BLOCK, COMPLETION_QUEUE, CompletionLayout, QueuePair, barrier, layout};

/// `mlx5_cqe64`.
#[repr(C)]
pub struct Entry {
    _unused: [u32; 11],
    pub byte_count: u32,
    /// On the adapter's clock.
    pub timestamp: u64,
    _more_unused: u32,
    /// The first block of the send that has completed.
    pub counter: u16,
    _signature: u8,
    /// The opcode, in the high half, and the owner bit. The adapter writes it last.
    status: u8,
}

/// Opcodes, where they are in an entry's status.
pub const SENT: u8 = 0x00;
pub const RECEIVED: u8 = 0x20;
const NEVER_WRITTEN: u8 = 0xf0;
/// It flips with each lap of the ring.
const OWNER: u8 = 0x01;
/// A stranger's datagram may have solicited an event, or carried immediate data. The bits that say
/// that a payload is in the entry are set only for connected queue pairs.
const IGNORED: u8 = 0x12;

const INDEX_MASK: u32 = 0xff_ffff;
const ARMING_REGISTER: usize = 0x20;

pub struct CompletionRing {
    next: *const Entry,
    end: *const Entry,
    /// The status of a success in this lap.
    expected: u8,
    /// How many entries will have been taken at `end`.
    taken_at_end: u32,
    layout: CompletionLayout,
}

impl CompletionRing {
    /// From now on libmlx5 leaves the queue's entries alone, even at a reset.
    pub fn new(pair: &QueuePair, success: u8) -> Option<Self> {
        // SAFETY: the kind and the layout are a completion queue's.
        let layout: CompletionLayout =
            unsafe { layout(&pair.domain, COMPLETION_QUEUE, &pair.completions.raw) }?;
        // SAFETY: the record lives as long as the queue.
        let taken = u32::from_be(unsafe { layout.records.read_volatile() });
        let (start, count) = (layout.start.cast::<Entry>(), layout.count);
        (layout.stride as usize == BLOCK).then(|| Self {
            next: start.wrapping_add((taken % count) as usize),
            end: start.wrapping_add(count as usize),
            expected: success | u8::from(taken & count != 0),
            taken_at_end: taken - taken % count + count,
            layout,
        })
    }

    /// The next entry, and whether it is a success. It stays as it is until [`release`](Self::release).
    ///
    /// # Safety
    /// The queue is alive.
    #[inline(always)]
    pub unsafe fn poll(&mut self) -> Option<(&Entry, bool)> {
        // SAFETY: the entry is in the ring.
        let status = unsafe { (&raw const (*self.next).status).read_volatile() };
        if status == self.expected {
            // SAFETY: the adapter has written the entry.
            return Some((unsafe { self.take() }, true));
        } else if (status ^ self.expected) & OWNER != 0 || status >= NEVER_WRITTEN {
            return None;
        }
        std::hint::cold_path();
        let succeeded = status & !IGNORED == self.expected;
        // SAFETY: as above.
        Some((unsafe { self.take() }, succeeded))
    }

    /// # Safety
    /// The next entry's status has been read, and says that it is ours.
    #[inline(always)]
    unsafe fn take(&mut self) -> &Entry {
        let entry = self.next;
        // The entry's other fields and the datagram were written before the status. A load of them
        // that ran ahead of the status's could find what was there a lap ago.
        barrier::loads();
        self.next = entry.wrapping_add(1);
        if self.next == self.end {
            std::hint::cold_path();
            self.next = self.layout.start.cast();
            self.expected ^= OWNER;
            self.taken_at_end = self.taken_at_end.wrapping_add(self.layout.count);
        }
        // SAFETY: the adapter has finished with the entry.
        unsafe { &*entry }
    }

    #[inline]
    fn taken(&self) -> u32 {
        let left = (self.end.addr() - self.next.addr()) / BLOCK;
        self.taken_at_end.wrapping_sub(left as u32) & INDEX_MASK
    }

    /// Lets the adapter write over the entries taken so far.
    ///
    /// # Safety
    /// The queue is alive.
    #[inline]
    pub unsafe fn release(&mut self) {
        // Our loads of them, and of their datagrams, are done before the adapter hears of it.
        barrier::loads();
        // SAFETY: the caller's promise.
        unsafe { self.layout.records.write_volatile(self.taken().to_be()) };
    }

    /// Asks for an event at the next completion. `events` have come since the last call.
    ///
    /// # Safety
    /// The queue is alive.
    pub unsafe fn arm(&mut self, events: u32) {
        // SAFETY: the record and the register live as long as the queue.
        unsafe {
            let record = self.layout.records.add(1);
            // The adapter ignores a request that has the sequence number of its last event.
            let sequence = ((u32::from_be(record.read_volatile()) >> 28) + events) & 3;
            let request = sequence << 28 | self.taken();
            record.write_volatile(request.to_be());
            // The adapter may answer the register by reading the record.
            barrier::flush();
            let doorbell = u64::from(request) << 32 | u64::from(self.layout.number);
            self.layout
                .registers
                .add(ARMING_REGISTER)
                .cast::<u64>()
                .write_volatile(doorbell.to_be());
            // The caller is about to sleep. Besides, the register is shared, and another queue's
            // request from this core could replace ours in the write-combining buffer.
            barrier::flush();
        }
    }
}
