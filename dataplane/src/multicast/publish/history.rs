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
    /// Messages shorter than this are taken. Zero once the publisher has ended.
    pub(super) takes_below: usize,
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
        let (next, takes_below) = (Point::FIRST.sequence, Entry::longest(ring.size()) as usize + 1);
        Self { ring, control, next, takes_below, marks, rested_at: None }
    }

    /// Goes on in the memory of `fresh`, and leaves its own there.
    pub(super) fn move_into(&mut self, fresh: &mut Self) {
        self.ring.move_into(&mut fresh.ring);
        std::mem::swap(&mut self.control, &mut fresh.control);
        self.control.set_floor(self.floor().position);
        self.control.set_resume(self.resume());
        self.control.set_last(if self.has_ended() { self.next } else { 0 });
    }

    pub(super) fn has_ended(&self) -> bool {
        self.takes_below == 0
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

    /// Makes a mark of the head if one is due, and then says how many messages it is from the last.
    pub(super) fn mark(&mut self) -> Option<u64> {
        let (last, head) = (self.resume(), self.head());
        (head.position >= last.position + self.ring.size() / MARKS).then(|| {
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
