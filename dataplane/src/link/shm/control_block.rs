//! The words beside a broadcast ring: the writer's state, and a slot for each reader.
//!
//! Every reader can write all of it, so each value is unchecked input to whoever reads it.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU64, fence};

use crate::base::{MemoryError, SharedRegion};
use crate::wire::group::Point;

// Readers load this line for each message, and the writer the next one. Both rarely change.
const FLOOR: usize = 1536;
const LAST: usize = FLOOR + 8;
const SLEEPERS: usize = FLOOR + 128;
const HEARTBEAT: usize = FLOOR + 256;
/// A count, and then two points, of which its lowest bit chooses one.
const RESUME: usize = HEARTBEAT + 8;
const OLDEST: usize = RESUME + 40;

const FIRST_SLOT: usize = 4096;
const SLOT: usize = 128;
const SIZE: usize = FIRST_SLOT + ControlBlock::SLOTS * SLOT;

pub struct ControlBlock(SharedRegion);

/// One of a slot's words.
#[derive(Clone, Copy)]
pub enum SlotField {
    /// How far the reader's program has come. The writer puts the start there.
    Position,
    Sequence,
    /// The reader's identity, once the writer has prepared the slot.
    Owner,
    /// Those of the reader's admission.
    Flags,
    Heartbeat,
    Missed,
    /// 1 once the reader has left in good order.
    Left,
    /// 1 while the reader wants its doorbell rung.
    Asleep,
    /// The first message that its program has yet to acknowledge, or 0 if it acknowledges none.
    Unacknowledged,
    /// Messages taken from the writer's journal.
    Replayed,
    /// The term of the publisher that the reader follows instead, or 0.
    Successor,
}

impl ControlBlock {
    pub const SLOTS: usize = 256;

    pub fn create(lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
        let (region, file) = SharedRegion::create("spinwire-history-control", SIZE, lock)?;
        let block = Self(region);
        block.set_resume(Point::FIRST);
        Ok((block, file))
    }

    /// One without slots, for a ring without readers.
    pub fn private() -> Result<Self, MemoryError> {
        SharedRegion::wiped_on_fork(FIRST_SLOT).map(Self)
    }

    pub fn open(file: &OwnedFd, lock: bool) -> Result<Self, MemoryError> {
        SharedRegion::open(file, SIZE..=SIZE, lock).map(Self)
    }

    /// Comes before any write over what lies below `floor`.
    pub fn set_floor(&self, floor: u64) {
        self.0.word(FLOOR).store(floor, Release);
        fence(Release);
    }

    /// What has been read from this position on was not being overwritten.
    #[inline(always)]
    pub fn floor(&self) -> u64 {
        fence(Acquire);
        self.0.word(FLOOR).load(Acquire)
    }

    pub fn set_last(&self, next: u64) {
        self.0.word(LAST).store(next, Release);
    }

    /// The sequence number after the last, or zero until the writer has ended.
    #[inline(always)]
    pub fn last(&self) -> u64 {
        self.0.word(LAST).load(Acquire)
    }

    pub fn beat(&self, now: u64) {
        self.0.word(HEARTBEAT).store(now, Relaxed);
    }

    /// Changes while the writer's process runs.
    pub fn heartbeat(&self) -> u64 {
        self.0.word(HEARTBEAT).load(Relaxed)
    }

    pub fn set_oldest(&self, sequence: u64) {
        self.0.word(OLDEST).store(sequence, Relaxed);
    }

    /// The oldest message in the writer's journal, or zero if it has none.
    pub fn oldest(&self) -> u64 {
        self.0.word(OLDEST).load(Relaxed)
    }

    fn resume_words(&self, count: u64) -> [&AtomicU64; 2] {
        [8, 16].map(|offset| self.0.word(RESUME + offset + 16 * (count & 1) as usize))
    }

    pub fn set_resume(&self, point: Point) {
        let count = self.0.word(RESUME).load(Relaxed).wrapping_add(1);
        let [position, sequence] = self.resume_words(count);
        position.store(point.position, Release);
        sequence.store(point.sequence, Release);
        self.0.word(RESUME).store(count, Release);
    }

    /// The position and sequence number of a recent message, unless they are just being changed.
    pub fn resume(&self) -> Option<[u64; 2]> {
        let count = self.0.word(RESUME).load(Acquire);
        let point = self.resume_words(count).map(|word| word.load(Acquire));
        (self.0.word(RESUME).load(Acquire) == count).then_some(point)
    }

    #[inline(always)]
    pub fn has_sleepers(&self) -> bool {
        self.0.word(SLEEPERS).load(Relaxed) != 0
    }

    pub fn set_sleepers(&self, any: bool) {
        self.0.word(SLEEPERS).swap(any.into(), SeqCst);
    }

    #[inline(always)]
    pub fn slot(&self, slot: u8, field: SlotField) -> &AtomicU64 {
        self.0.word(FIRST_SLOT + usize::from(slot) * SLOT + 8 * field as usize)
    }

    #[inline(always)]
    pub fn set_progress(&self, slot: u8, at: Point) {
        self.slot(slot, SlotField::Position).store(at.position, Release);
        self.slot(slot, SlotField::Sequence).store(at.sequence, Release);
    }

    pub fn progress(&self, slot: u8) -> Option<Point> {
        let sequence = self.slot(slot, SlotField::Sequence).load(Acquire);
        let sequence = match self.slot(slot, SlotField::Unacknowledged).load(Acquire) {
            0 => sequence,
            unacknowledged => unacknowledged,
        };
        Point::checked(self.slot(slot, SlotField::Position).load(Acquire), sequence)
    }

    /// Prepares a slot for the reader `owner`, which until then does not write to it. It is `owed` all
    /// from that message on.
    pub fn admit(&self, slot: u8, owner: u64, start: Point, flags: u8, owed: u64) {
        use SlotField::{Asleep, Left, Missed, Replayed, Successor, Unacknowledged};
        for field in [Missed, Left, Asleep, Replayed, Successor] {
            self.slot(slot, field).store(0, Relaxed);
        }
        self.slot(slot, Unacknowledged)
            .store(if owed < start.sequence { owed } else { 0 }, Relaxed);
        self.slot(slot, SlotField::Flags).store(flags.into(), Relaxed);
        self.set_progress(slot, start);
        self.slot(slot, SlotField::Owner).store(owner, Release);
    }
}
