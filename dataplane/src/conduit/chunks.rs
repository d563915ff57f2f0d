//! The part of a large message that is yet to go through a conduit.

use zerocopy::IntoBytes;

use crate::wire::{CHUNK_HEADER, ChunkHeader};

pub struct Chunks<'a, Read> {
    pub message: u64,
    pub offset: &'a mut usize,
    pub end: usize,
    /// Copies the message's bytes from an offset on.
    pub read: Read,
    /// The same bytes, if they are in one piece.
    pub contiguous: Option<&'a [u8]>,
}

impl<'a, Read: Fn(usize, &mut [u8])> Chunks<'a, Read> {
    pub fn left(&self) -> usize {
        self.end - *self.offset
    }

    /// Writes the next chunk. If it `may_leave` the bytes where they are, it may return them instead.
    #[inline]
    pub fn write(&mut self, body: &mut [u8], may_leave: bool) -> Option<&'a [u8]> {
        let ((header, bytes), offset) = (body.split_at_mut(CHUNK_HEADER), *self.offset);
        let chunk = ChunkHeader { message: self.message.into(), offset: (offset as u64).into() };
        header.copy_from_slice(chunk.as_bytes());
        *self.offset += bytes.len();
        let source = self.contiguous.filter(|_| may_leave).map(|all| &all[offset..*self.offset]);
        if source.is_none() {
            (self.read)(offset, bytes);
        }
        source
    }
}
