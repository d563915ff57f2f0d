//! A ring of packed records, with one writer and one reader in different processes.
//!
//! The reader spins on the word where the next header will appear, so a small message costs one
//! cache-line transfer and there is no tail index. For that to work the reader zeroes what it has
//! read before it gives the space back. That also makes the writer fast: on an EPYC, taking a line
//! that the other core has written costs a tenth of taking one that it has only read.
//!
//! A record that starts near the end runs on into a spill area instead of wrapping. Positions count
//! bytes from the start of time.
//!
//! The other end can write anything at any moment. Each value is therefore read once and checked,
//! and none can lead outside the ring.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use crate::base::{Cursor, SharedRegion, prefetch_to_write, zero_lines};
use crate::wire::{MAX_RECORD, RECORD_HEADER, Record, RecordHeader};

const LINE: u64 = 64;
const LONGEST_BODY: usize = MAX_RECORD - RECORD_HEADER - LINE as usize;
/// The reader gives space back once it has read this much. It is at most a quarter of a ring.
const SWEEP: usize = if MAX_RECORD < 2048 { MAX_RECORD / 2 } else { 1024 };
const READ_AHEAD: usize = 256;

/// The bytes that a ring of `capacity` takes up with its spill area.
pub(super) const fn footprint(capacity: usize) -> usize {
    capacity + MAX_RECORD
}

/// Where a ring lies in its region.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub records: usize,
    pub capacity: usize,
    /// Two words that the reader writes: how far it has zeroed, and the count of messages handled.
    pub progress: usize,
    /// What the reader tells the writer. It rarely changes, so the writer reads it on every send.
    pub signals: usize,
}

/// The signal that the reader is not polling this ring: ring its doorbell.
pub(super) const COLD: u64 = 1;

/// The ring holds something that no correct writer puts there.
#[derive(Debug)]
pub struct Corrupt;

struct Memory {
    records: *mut u8,
    mask: u64,
    progress: *const [AtomicU64; 2],
    signals: *const AtomicU64,
    /// Keeps the pointers valid.
    _region: Arc<SharedRegion>,
}

// SAFETY: the pointers lead into the region, which is itself `Send`.
unsafe impl Send for Memory {}

impl Memory {
    fn new(region: &Arc<SharedRegion>, place: Place) -> Self {
        assert!(place.capacity.is_power_of_two() && place.capacity >= 2 * MAX_RECORD);
        assert!(place.records.is_multiple_of(LINE as usize));
        assert!(place.records + footprint(place.capacity) <= region.size());
        assert!(place.progress.is_multiple_of(16) && place.progress + 16 <= region.size());
        Self {
            records: region.as_ptr().wrapping_add(place.records),
            mask: place.capacity as u64 - 1,
            progress: region.as_ptr().wrapping_add(place.progress).cast(),
            signals: region.word(place.signals),
            _region: region.clone(),
        }
    }

    /// At least [`MAX_RECORD`] bytes lie behind the pointer.
    #[inline(always)]
    fn at(&self, position: u64) -> *mut u8 {
        self.records.wrapping_add((position & self.mask) as usize)
    }

    /// `position` is a multiple of 8, as every stride is.
    #[inline(always)]
    fn header(&self, position: u64) -> &AtomicU64 {
        // SAFETY: aligned, inside the ring, and any bits are a valid atomic.
        unsafe { AtomicU64::from_ptr(self.at(position).cast()) }
    }

    #[inline(always)]
    fn progress(&self) -> &[AtomicU64; 2] {
        // SAFETY: checked in `new` to be aligned and inside the region.
        unsafe { &*self.progress }
    }

    #[inline(always)]
    fn signals(&self) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { &*self.signals }
    }
}

pub struct Producer {
    memory: Memory,
    /// Where the next record goes, unless that is past the end of the lap.
    next: Cursor,
    /// A record that ends before this needs no further thought.
    limit: *mut u8,
    /// The position at which this lap began.
    lap_start: u64,
}

// SAFETY: the pointers lead into `memory`.
unsafe impl Send for Producer {}

impl Producer {
    pub(super) fn new(region: &Arc<SharedRegion>, place: Place) -> Self {
        let memory = Memory::new(region, place);
        let next = Cursor::default();
        next.set(memory.records);
        Self { next, limit: memory.records, lap_start: 0, memory }
    }

    /// Has `fill` write a body of `len` bytes and publishes it, unless the ring is full.
    #[inline]
    pub fn write(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        assert!(len <= LONGEST_BODY);
        let has_room = self.has_room(RecordHeader::size_for(len));
        if has_room {
            // SAFETY: just checked.
            unsafe { self.publish(self.next.get(), kind, label, len, fill) };
        }
        has_room
    }

    /// The same if there is known to be room, without a look at the reader.
    #[inline(always)]
    pub fn try_write(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> bool {
        let next = self.next.get();
        let has_room =
            len <= LONGEST_BODY && next.wrapping_add(RecordHeader::size_for(len)) < self.limit;
        if has_room {
            // SAFETY: just checked.
            unsafe { self.publish(next, kind, label, len, fill) };
        }
        has_room
    }

    /// Where the next record's body of `len` bytes goes, once [`Self::has_room`] has found room for it.
    /// What is written there and is not [committed](Self::commit) must be made zero again.
    #[inline]
    pub fn body(&mut self, len: usize) -> &mut [u8] {
        // SAFETY: the record starts within the lap, and its body ends within `MAX_RECORD` bytes.
        unsafe { std::slice::from_raw_parts_mut(self.next_in_lap(len).add(RECORD_HEADER), len) }
    }

    /// Publishes the first `len` bytes of that body.
    #[inline]
    pub fn commit(&mut self, kind: u8, label: u32, len: usize) {
        // SAFETY: as above.
        unsafe { self.publish(self.next_in_lap(len), kind, label, len, |_| ()) };
    }

    #[inline]
    fn next_in_lap(&self, len: usize) -> *mut u8 {
        let offset = self.next.get().addr() - self.memory.records.addr();
        assert!(len <= LONGEST_BODY && offset as u64 <= self.memory.mask);
        self.next.get()
    }

    /// Makes [`Self::try_write`] fail until the next [`Self::has_room`].
    pub fn forget_room(&mut self) {
        self.limit = self.memory.records;
    }

    /// # Safety
    ///
    /// `len` is at most [`LONGEST_BODY`], `record` is the next place, and the ring has room there.
    #[inline(always)]
    unsafe fn publish(
        &mut self,
        record: *mut u8,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) {
        let size = RecordHeader::size_for(len);
        // SAFETY: the body ends within `MAX_RECORD` bytes, in space that the reader has given back.
        fill(unsafe { std::slice::from_raw_parts_mut(record.add(RECORD_HEADER), len) });
        let mut header = RecordHeader::new(kind, label, len, size);
        let mut next = record.wrapping_add(size);
        // Leave no room in this line that a like record would straddle: it would cost two transfers.
        let rest_of_line = next.addr().wrapping_neg() % LINE as usize;
        if (1..size).contains(&rest_of_line) {
            std::hint::cold_path();
            header = RecordHeader::new(kind, label, len, size + rest_of_line);
            next = next.wrapping_add(rest_of_line);
        }
        self.next.set(next);
        // SAFETY: as in `Memory::header`.
        unsafe { AtomicU64::from_ptr(record.cast()) }.store(header.0.to_le(), Release);
    }

    /// Reads the place of the next record. Writing it would take its line from the reader.
    #[inline]
    pub fn touch(&mut self) {
        let position = (self.next.get().addr() - self.memory.records.addr()) as u64;
        std::hint::black_box(self.memory.header(position).load(Relaxed));
    }

    /// Whether a record of `size` bytes would fit.
    #[inline(always)]
    pub fn has_room(&mut self, size: usize) -> bool {
        self.next.get().wrapping_add(size) < self.limit || self.find_room(size)
    }

    /// Starts a new lap if this one is over, and looks at what the reader has given back.
    #[cold]
    #[inline(never)]
    fn find_room(&mut self, size: usize) -> bool {
        let (records, capacity) = (self.memory.records, self.memory.mask + 1);
        let tail = self.lap_start + (self.next.get().addr() - records.addr()) as u64;
        self.lap_start = tail & !self.memory.mask;
        self.next.set(self.memory.at(tail));
        let swept = self.memory.progress()[0].load(Acquire).min(tail);
        // A writer right behind the reader would prefetch the lines that are still being read. The
        // gap also covers a record's padding, and the word after it, where the reader looks next.
        let free_until = swept + capacity - (capacity / 16).max(LINE);
        let free_in_lap = free_until.saturating_sub(self.lap_start).min(capacity);
        self.limit = records.wrapping_add(free_in_lap as usize);
        tail + size as u64 <= free_until
    }

    #[inline(always)]
    pub fn signals(&self) -> u64 {
        self.memory.signals().load(Relaxed)
    }

    /// The reader's count of messages handed to its program.
    pub fn handled(&self) -> u64 {
        self.memory.progress()[1].load(Acquire)
    }
}

pub struct Consumer {
    memory: Memory,
    /// Where the next record will appear, unless that is past the end of the lap.
    next: *mut u8,
    /// The value of `next` at which a sweep is due, and at which the lap ends.
    sweep_at: *mut u8,
    lap_end: *mut u8,
    /// All before this position is zero again, and the writer has been told so.
    swept: u64,
    /// Where a reply would be written.
    reply: Cursor,
}

// SAFETY: the pointers lead into `memory`.
unsafe impl Send for Consumer {}

impl Consumer {
    pub(super) fn new(region: &Arc<SharedRegion>, place: Place) -> Self {
        let memory = Memory::new(region, place);
        let (next, lap_end) = (memory.records, memory.records.wrapping_add(place.capacity));
        let reply = Cursor::default();
        let mut consumer = Self { memory, next, sweep_at: next, lap_end, swept: 0, reply };
        consumer.plan_sweep();
        consumer
    }

    pub(super) fn answered_by(self, producer: &Producer) -> Self {
        Self { reply: producer.next.clone(), ..self }
    }

    pub fn is_empty(&self) -> bool {
        self.memory.header(self.position()).load(Relaxed) == 0
    }

    /// What has arrived, if anything has. It first lets the writer have the space that has been read, so
    /// that no reply has waited for the zeroing.
    #[inline(always)]
    pub fn peek(&mut self) -> Option<Arrived<'_>> {
        if self.next >= self.sweep_at {
            self.sweep();
        }
        // SAFETY: a sweep is due by the end of the lap, and starts the next.
        let first = unsafe { header_at(self.next) }?;
        Some(Arrived { consumer: self, first })
    }

    /// As [`Arrived::read`], and an impossible record is an error.
    pub fn read(
        &mut self,
        budget: usize,
        take: impl FnMut(Record<'_>) -> bool,
    ) -> Result<usize, Corrupt> {
        match self.peek() {
            Some(arrived) if arrived.first.body_len().is_none() => Err(Corrupt),
            arrived => Ok(arrived.map_or(0, |arrived| arrived.read(budget, take))),
        }
    }

    /// Whether the writer has come `distance` past the reader. Bytes that are zero hide that.
    pub fn seems_written(&self, distance: u64) -> bool {
        let line = (self.position() + distance) & !(LINE - 1);
        (line..line + LINE).step_by(8).any(|word| self.memory.header(word).load(Relaxed) != 0)
    }

    #[inline(never)]
    fn sweep(&mut self) {
        let (head, lap_end) = (self.position(), (self.swept | self.memory.mask) + 1);
        // The writer may be filling the line that `head` is in, unless that is on the next lap.
        let until = if head < lap_end { head & !(LINE - 1) } else { head };
        let len = (until.min(lap_end + MAX_RECORD as u64) - self.swept) as usize;
        // SAFETY: inside the ring and its spill area, in space that the writer has yet to get back.
        zero_lines(unsafe { std::slice::from_raw_parts_mut(self.memory.at(self.swept), len) });
        (self.swept, self.next) = (until, self.memory.at(head));
        self.memory.progress()[0].store(until, Release);
        self.plan_sweep();
    }

    fn plan_sweep(&mut self) {
        self.sweep_at = self.memory.at(self.swept).wrapping_add(SWEEP).min(self.lap_end);
    }

    /// Nothing that has been written so far starts at this position or beyond.
    pub fn horizon(&self) -> u64 {
        self.position() + self.memory.mask + 1
    }

    /// Bytes read so far.
    pub fn position(&self) -> u64 {
        (self.swept & !self.memory.mask) + (self.next.addr() - self.memory.records.addr()) as u64
    }

    /// Says whether the writer must ring the doorbell.
    pub fn set_cold(&self, cold: bool) {
        if cold {
            self.memory.signals().fetch_or(COLD, SeqCst);
        } else {
            self.memory.signals().fetch_and(!COLD, SeqCst);
        }
    }

    /// Lets the writer see the count of its messages that our program has been handed.
    #[inline(always)]
    pub fn report_handled(&self, count: u64) {
        self.memory.progress()[1].store(count, Release);
    }
}

/// # Safety
///
/// `record` is a multiple of 8 bytes into a ring, and before its spill area.
#[inline(always)]
unsafe fn header_at(record: *mut u8) -> Option<RecordHeader> {
    // SAFETY: aligned, inside the ring, and any bits are a valid atomic.
    let word = unsafe { AtomicU64::from_ptr(record.cast()) }.load(Acquire);
    (word != 0).then_some(RecordHeader(u64::from_le(word)))
}

/// One record or more that wait in a ring.
pub struct Arrived<'a> {
    consumer: &'a mut Consumer,
    first: RecordHeader,
}

impl Arrived<'_> {
    #[inline(always)]
    pub fn first_kind(&self) -> u8 {
        self.first.kind()
    }

    /// Shows `take` one record after another until it declines one, one is impossible, or `budget` bytes
    /// have passed. Returns how many it took.
    #[inline(always)]
    pub fn read(self, budget: usize, mut take: impl FnMut(Record<'_>) -> bool) -> usize {
        let Self { consumer, first: mut header } = self;
        // A reply is likely, and its line can travel while the program works that out.
        prefetch_to_write(consumer.reply.get());
        let (mut record, mut taken) = (consumer.next, 0);
        while let Some(len) = header.body_len() {
            // SAFETY: the record starts within the lap, and `body_len` keeps the body within `MAX_RECORD`
            // bytes. A writer that breaks the protocol can change these bytes, but not where they are.
            let body = unsafe { std::slice::from_raw_parts(record.add(RECORD_HEADER), len) };
            if !take(Record { header, body }) {
                break;
            }
            (record, taken) = (record.wrapping_add(header.stride()), taken + 1);
            // A read ends with the lap, so that what a sweep zeroes lies in one piece.
            if record >= consumer.lap_end {
                break;
            }
            // SAFETY: just checked, and every stride is a multiple of 8.
            match unsafe { header_at(record) } {
                Some(next) if record.addr() - consumer.next.addr() < budget => header = next,
                _ => break,
            }
            // A line that is taken to write spares the sweep a second transfer.
            prefetch_to_write(record.wrapping_add(READ_AHEAD));
        }
        consumer.next = record;
        taken
    }
}
