//! What a publisher still holds, and where in it messages are known to start.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;

use crate::base::MemoryError;
use crate::link::shm::{BroadcastWriter, ControlBlock};
use crate::wire::group::{Admission, Entry, FAR, Point};

/// The history is given up in about this many steps.
const MARKS: u64 = 64;

pub struct History {
    pub(super) ring: BroadcastWriter,
    pub(super) control: ControlBlock,
    /// The sequence number of the next message.
    pub(super) next: u64,
    pub(super) has_ended: bool,
    /// The oldest message in the publisher's journal, or zero if it has none.
    pub(super) oldest: u64,
    /// Never empty. The first is the oldest message held.
    marks: VecDeque<Point>,
    /// Where "now" is for those on the network who could not know of a publisher at rest.
    pub(super) rested_at: Option<Point>,
}

impl History {
    /// Also gives the files of the ring and of its control block, for subscribers on this host.
    pub fn create(size: usize, lock: bool) -> Result<(Self, [OwnedFd; 2]), MemoryError> {
        let (ring, ring_file) = BroadcastWriter::create(size, lock)?;
        let (control, control_file) = ControlBlock::create(lock)?;
        Ok((Self::of(ring, control), [ring_file, control_file]))
    }

    /// One that takes no descriptor until a subscriber on this host brings it [another](Self::create).
    pub fn private(size: usize, lock: bool) -> Result<Self, MemoryError> {
        Ok(Self::of(BroadcastWriter::private(size, lock)?, ControlBlock::private()?))
    }

    fn of(ring: BroadcastWriter, control: ControlBlock) -> Self {
        let mut marks = VecDeque::with_capacity(MARKS as usize + 2);
        marks.push_back(Point::FIRST);
        let next = Point::FIRST.sequence;
        Self { ring, control, next, has_ended: false, oldest: 0, marks, rested_at: None }
    }

    /// For one that is still empty, and carries on from a journal.
    pub fn start_at(&mut self, next: u64, oldest: u64) {
        (self.next, self.marks[0].sequence) = (next, next);
        self.control.set_resume(self.head());
        self.set_oldest(oldest);
    }

    pub fn next(&self) -> u64 {
        self.next
    }

    pub(super) fn set_oldest(&mut self, oldest: u64) {
        if std::mem::replace(&mut self.oldest, oldest) != oldest {
            self.control.set_oldest(oldest);
        }
    }

    pub(super) fn has_journal(&self) -> bool {
        self.oldest != 0
    }

    /// The longest message that it takes.
    pub(super) fn longest(&self) -> usize {
        Entry::longest(self.ring.size()) as usize
    }

    /// The first message that is owed to a subscriber who `wanted` that one, and reads from `start`.
    pub(super) fn owed(&self, start: Point, wanted: u64) -> u64 {
        if self.has_journal() {
            wanted.max(self.oldest).min(start.sequence)
        } else {
            start.sequence
        }
    }

    /// Goes on in the memory of `fresh`, and leaves its own there.
    pub(super) fn move_into(&mut self, fresh: &mut Self) {
        self.ring.move_into(&mut fresh.ring);
        std::mem::swap(&mut self.control, &mut fresh.control);
        self.control.set_floor(self.floor().position);
        self.control.set_resume(self.resume());
        self.control.set_last(if self.has_ended { self.next } else { 0 });
    }

    pub(super) fn floor(&self) -> Point {
        self.marks[0]
    }

    /// The latest mark, which is as near to the head as a reader can find a message by itself.
    pub(super) fn resume(&self) -> Point {
        self.marks[self.marks.len() - 1]
    }

    pub(super) fn head(&self) -> Point {
        Point { position: self.ring.tail(), sequence: self.next }
    }

    /// Whether a subscriber that has come so far lacks messages before its place, or has lost that.
    pub(super) fn is_ahead_of(&self, taken: Point) -> bool {
        let mark = self.marks.iter().rfind(|mark| mark.position <= taken.position);
        taken.sequence < mark.unwrap_or(&self.floor()).sequence
    }

    /// Where a new subscriber starts to read, and the flags of its [`Admission`]. That is the nearest
    /// start at or before the message `wanted`, or else the oldest.
    pub(super) fn start_for(&self, wanted: u64, is_early: bool) -> (Point, u8) {
        if is_early {
            return (self.floor(), Admission::EARLY);
        }
        let starts = self.marks.iter().copied().chain([self.head()]);
        let start = starts.take_while(|start| start.sequence <= wanted).last();
        let flags = if (self.next + 1..FAR).contains(&wanted) { Admission::AHEAD } else { 0 };
        (start.unwrap_or(self.floor()), flags)
    }

    pub(super) fn is_mark_due(&self) -> bool {
        self.ring.tail() >= self.resume().position + self.ring.size() / MARKS
    }

    /// Makes a mark of the head if one is due, and then says how many messages it is from the last.
    pub(super) fn mark(&mut self) -> Option<u64> {
        let (last, head) = (self.resume(), self.head());
        self.is_mark_due().then(|| {
            self.marks.push_back(head);
            self.control.set_resume(head);
            head.sequence - last.sequence
        })
    }

    /// Gives up what writing as far as `until` would overwrite, but nothing from `hold` on. Says
    /// whether that was enough.
    pub(super) fn free(&mut self, until: u64, hold: u64) -> bool {
        while self.floor().position + self.ring.size() < until {
            if self.marks.get(1).is_none_or(|mark| mark.position > hold) {
                return false;
            }
            self.marks.pop_front();
            self.control.set_floor(self.floor().position);
        }
        true
    }
}
