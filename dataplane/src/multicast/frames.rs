//! Messages of any length in a stream of bytes, each behind its [`Frame`]. Replays and recordings are such.

use zerocopy::IntoBytes;

use crate::link::shm::ByteRing;
use crate::wire::journal::Frame;

const FRAME: usize = size_of::<Frame>();
/// A longer message is taken out as it comes, since it may not fit the stream's buffer.
const LONG: usize = ByteRing::SIZE / 4;

pub struct FrameWriter {
    ring: ByteRing,
    at: u64,
    /// There is known to be room up to here.
    limit: u64,
    /// What is in the ring of a frame that did not fit.
    done: usize,
}

impl FrameWriter {
    pub fn new(ring: ByteRing) -> Self {
        Self { ring, at: 0, limit: 0, done: 0 }
    }

    /// Says whether all of it is in. If not, the next call must be for the same.
    #[inline]
    pub fn put(&mut self, frame: &Frame, body: &[u8]) -> bool {
        if self.done != 0 || self.at + (FRAME + body.len()) as u64 > self.limit {
            return self.put_part(frame, body);
        }
        self.ring.write(self.at, frame.as_bytes());
        self.ring.write(self.at + FRAME as u64, body);
        self.at += (FRAME + body.len()) as u64;
        true
    }

    fn put_part(&mut self, frame: &Frame, body: &[u8]) -> bool {
        self.limit = self.ring.consumed().min(self.at) + ByteRing::SIZE as u64;
        let mut skip = self.done;
        for part in [frame.as_bytes(), body] {
            let rest = part.get(skip..).unwrap_or_default();
            let len = rest.len().min(self.limit.saturating_sub(self.at) as usize);
            self.ring.write(self.at, &rest[..len]);
            (self.at, self.done) = (self.at + len as u64, self.done + len);
            skip = skip.saturating_sub(part.len());
        }
        let is_whole = self.done == FRAME + body.len();
        if is_whole {
            self.done = 0;
        }
        is_whole
    }

    pub fn position(&self) -> u64 {
        self.at
    }

    /// Shows the reader what has been put.
    #[inline]
    pub fn commit(&self) {
        self.ring.set_written(self.at);
    }
}

#[derive(Default)]
pub struct FrameReader {
    /// All before this position has been taken out.
    pub at: u64,
    /// The stream is known to reach this far.
    end: u64,
    /// The start of a long message.
    long: Option<(Frame, Vec<u8>)>,
}

impl FrameReader {
    /// Copies the next message into the `room` for its length, if all of it has come.
    #[inline]
    pub fn read_ring<'a>(
        &mut self,
        ring: &ByteRing,
        room: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Option<Frame> {
        let before = self.at;
        let frame = self.read(|| ring.written(), |at, to| ring.read(at, to), room);
        // Not for each message, since the writer reads that word.
        if (before ^ self.at) >> 15 != 0 || frame.is_none() && before != self.at {
            ring.set_consumed(self.at);
        }
        frame
    }

    /// The same from a stream that has come as far as `end`, and that `copy` reads.
    #[inline]
    pub fn read<'a>(
        &mut self,
        end: impl Fn() -> u64,
        copy: impl Fn(u64, &mut [u8]),
        room: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Option<Frame> {
        if self.long.is_none() {
            self.has(FRAME, &end).then_some(())?;
            let mut frame = Frame::default();
            copy(self.at, frame.as_mut_bytes());
            let len = frame.len.get() as usize;
            if len <= LONG {
                self.has(FRAME + len, &end).then_some(())?;
                copy(self.at + FRAME as u64, room(len));
                self.at += (FRAME + len) as u64;
                return Some(frame);
            }
            (self.at, self.long) = (self.at + FRAME as u64, Some((frame, Vec::new())));
        }
        self.has(usize::MAX, &end);
        let (frame, bytes) = self.long.as_mut()?;
        let (had, len) = (bytes.len(), frame.len.get() as usize);
        bytes.resize(len.min(had + (self.end - self.at) as usize), 0);
        copy(self.at, &mut bytes[had..]);
        self.at += (bytes.len() - had) as u64;
        let (frame, bytes) = self.long.take_if(|(_, bytes)| bytes.len() == len)?;
        room(len).copy_from_slice(&bytes);
        Some(frame)
    }

    #[inline]
    fn has(&mut self, len: usize, end: impl Fn() -> u64) -> bool {
        if self.end - self.at < len as u64 {
            self.end = end().clamp(self.at, self.at + ByteRing::SIZE as u64);
        }
        self.end - self.at >= len as u64
    }

    /// Changes whenever bytes have come.
    pub fn end(&self) -> u64 {
        self.end
    }
}
