//! Records that wait in order, outside any ring or packet.

use super::{Record, RecordHeader};

#[derive(Default)]
pub struct RecordQueue {
    bytes: Vec<u8>,
    /// The bytes at the start that have been popped.
    popped: usize,
}

impl RecordQueue {
    /// In bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.len() - self.popped
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a record, and returns its body for the caller to fill.
    pub fn push(&mut self, kind: u8, label: u32, len: usize) -> &mut [u8] {
        if self.popped > self.len() {
            self.bytes.drain(..std::mem::take(&mut self.popped));
        }
        let start = self.bytes.len();
        self.bytes.resize(start + RecordHeader::size_for(len), 0);
        Record::lay_out(&mut self.bytes[start..], kind, label, len)
    }

    pub fn front(&self) -> Option<Record<'_>> {
        Record::parse(&self.bytes[self.popped..])
    }

    /// Removes the front, and returns the bytes that it took up.
    pub fn pop(&mut self) -> usize {
        let stride = self.front().map_or(0, |record| record.header.stride());
        self.popped += stride;
        stride
    }

    /// Frees most of the memory of a queue that is empty.
    pub fn trim(&mut self) {
        if self.is_empty() {
            self.bytes.truncate(0);
            self.bytes.shrink_to(256);
            self.popped = 0;
        }
    }
}
