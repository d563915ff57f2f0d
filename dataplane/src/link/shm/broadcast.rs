//! A ring of messages with one writer and any number of readers, who cannot write to it.
//!
//! As in a connection's ring, readers spin on the word where the next header will appear, and the
//! writer keeps that zero. But the writer may overwrite what a reader has yet to read. It says so
//! first in the [`ControlBlock`], so a reader copies a message and then looks there.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::fence;

use super::ControlBlock;
use crate::base::{MemoryError, Mirror};
use crate::wire::copy_bytes;
use crate::wire::group::{ENTRY_HEADER, Entry, HISTORY_SIZES};

const LINE: u64 = 64;

#[inline(always)]
fn word(ring: &Mirror, position: u64) -> &AtomicU64 {
    // SAFETY: aligned, inside the ring, and any bits are a valid atomic.
    unsafe { AtomicU64::from_ptr(ring.at(position & !7).cast()) }
}

#[inline(always)]
fn bytes(ring: &Mirror, position: u64, len: usize) -> *mut [u8] {
    assert!(len as u64 <= ring.size());
    std::ptr::slice_from_raw_parts_mut(ring.at(position), len)
}

pub struct BroadcastWriter {
    ring: Mirror,
    tail: u64,
    /// The ring is zero from `tail` up to here, which is a multiple of a line.
    zeroed: u64,
    /// Messages that take up less than this never straddle two lines if they are all alike.
    padded_below: u64,
}

impl BroadcastWriter {
    pub fn create(size: usize, lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
        let (ring, file) = Mirror::create("spinwire-history", size, lock)?;
        Ok((Self { ring, tail: 0, zeroed: LINE, padded_below: 0 }, file))
    }

    /// One whose file is not kept, so that it takes no descriptor and nobody can read it.
    pub fn private(size: usize, lock: bool) -> Result<Self, MemoryError> {
        Self::create(size, lock).map(|(writer, _)| writer).inspect(|writer| writer.ring.thin())
    }

    /// Goes on in the ring of `fresh`, which has the same size, and leaves the old one there.
    pub fn move_into(&mut self, fresh: &mut Self) {
        let used = self.zeroed.min(self.size()) as usize;
        // SAFETY: as in `append`.
        unsafe { &mut *bytes(&fresh.ring, 0, used) }.copy_from_slice(self.read(0, used));
        std::mem::swap(&mut self.ring, &mut fresh.ring);
    }

    #[inline(always)]
    pub fn size(&self) -> u64 {
        self.ring.size()
    }

    #[inline(always)]
    pub fn tail(&self) -> u64 {
        self.tail
    }

    #[inline(always)]
    pub fn zeroed(&self) -> u64 {
        self.zeroed
    }

    /// Padding spares a waiting reader a second transfer, and costs one that trails a third more.
    pub fn set_padded(&mut self, is_padded: bool) {
        self.padded_below = if is_padded { LINE } else { 0 };
    }

    /// Where a message of `len` bytes would end.
    #[inline(always)]
    pub fn end_of(&self, len: usize) -> u64 {
        let size = (ENTRY_HEADER + len).next_multiple_of(8) as u64;
        let rest_of_line = (self.tail + size).wrapping_neg() % LINE;
        let is_padded = size < self.padded_below && rest_of_line < size;
        self.tail + size + if is_padded { rest_of_line } else { 0 }
    }

    /// Has `fill` write a message, and shows it. `end` is from [`Self::end_of`], and is below
    /// [`Self::zeroed`]. `flag` is [`Entry::TIMED`] or zero.
    #[inline(always)]
    pub fn append(&mut self, len: usize, end: u64, flag: u64, fill: impl FnOnce(&mut [u8])) {
        let start = self.tail;
        let (header, body) =
            (word(&self.ring, start), bytes(&self.ring, start + ENTRY_HEADER as u64, len));
        // SAFETY: inside the mapping, which only we write.
        fill(unsafe { &mut *body });
        header.store((Entry::header(len, end - start) | flag).to_le(), Release);
        self.tail = end;
    }

    /// The end of the line in which a message of `len` bytes would end, and so any shorter one.
    #[inline]
    pub fn line_end_of(&self, len: usize) -> u64 {
        (self.tail + (ENTRY_HEADER + len) as u64).next_multiple_of(LINE)
    }

    /// From where the next message goes up to [`Self::line_end_of`]. What is written there and is not
    /// appended must be made zero.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        let start = self.tail + ENTRY_HEADER as u64;
        // SAFETY: as in `append`.
        unsafe { &mut *bytes(&self.ring, start, (self.line_end_of(len) - start) as usize) }
    }

    /// Zeroes from the line of `from` on, where that is still to do, up to `until`. Readers have
    /// been told that what was there is gone.
    pub fn zero(&mut self, from: u64, until: u64) {
        let from = self.zeroed.max(from & !(LINE - 1));
        // SAFETY: as in `append`.
        unsafe { &mut *bytes(&self.ring, from, (until - from) as usize) }.fill(0);
        self.zeroed = until;
    }

    #[inline]
    pub fn read(&self, position: u64, len: usize) -> &[u8] {
        // SAFETY: inside the mapping, which only we write, and not during this borrow.
        unsafe { &*bytes(&self.ring, position, len) }
    }
}

/// What a stream has at a position.
pub enum Read {
    /// It has been copied, and the next is this much further on.
    Message(u64),
    /// Nothing yet.
    Empty,
    /// Nothing: it is no longer held, or the writer has ended.
    Halted,
    Corrupt,
}

pub struct BroadcastReader(Mirror);

impl BroadcastReader {
    pub fn open(file: &OwnedFd, lock: bool) -> Result<Self, MemoryError> {
        Mirror::open(file, HISTORY_SIZES, lock).map(Self)
    }

    /// Copies the message at `position` into the `room` for its length. What is read may be torn or
    /// from a later lap, until the floor says otherwise. One whose flag is not `flag` counts as corrupt.
    #[inline(always)]
    pub fn read<'a>(
        &self,
        control: &ControlBlock,
        position: u64,
        flag: u64,
        room: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Read {
        // Only a relaxed load is sure to work on memory that cannot be written.
        let header = u64::from_le(word(&self.0, position).load(Relaxed));
        fence(Acquire);
        let Some((len, stride)) = Entry::parse(header ^ flag, self.0.size()) else {
            return match (control.floor() > position, header, control.last()) {
                (false, 0, 0) => Read::Empty,
                (false, 1.., _) => Read::Corrupt,
                _ => Read::Halted,
            };
        };
        let from = bytes(&self.0, position + ENTRY_HEADER as u64, len);
        // SAFETY: inside the mapping. The writer can change these bytes under the borrow, but not
        // where they are, and the copy is then thrown away.
        copy_bytes(room(len), unsafe { &*from });
        if control.floor() > position { Read::Halted } else { Read::Message(stride) }
    }
}
