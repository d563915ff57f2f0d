//! The worker's buffers for outgoing packets.
#![allow(unsafe_code)]

use super::{MemoryError, MemoryOptions, Region};

/// The largest datagram on any link: InfiniBand's largest MTU.
pub const MAX_PACKET: usize = 4096;
/// One cache line more than a packet, so that the headers do not all share a cache set.
const STRIDE: usize = MAX_PACKET + 64;

/// A buffer of a [`Pool`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PacketId(u32);

impl PacketId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// Counted buffers in one region, which every device registers, so that any rail can send any.
///
/// The transport holds a buffer until its acknowledgement, and a link until its send completion.
pub struct Pool {
    region: Region,
    entries: Box<[Entry]>,
    /// The head of the free list, or the capacity if that is empty. It is last in, first out, so
    /// that the buffers in use stay in the cache.
    first_free: u32,
    available: usize,
}

struct Entry {
    holders: u32,
    next_free: u32,
}

impl Pool {
    /// The bytes that each buffer takes.
    pub const STRIDE: usize = STRIDE;

    pub fn new(buffers: usize, options: MemoryOptions) -> Result<Self, MemoryError> {
        Ok(Self {
            region: Region::new(buffers * STRIDE, options)?,
            entries: (1..=buffers as u32)
                .map(|next_free| Entry { holders: 0, next_free })
                .collect(),
            first_free: 0,
            available: buffers,
        })
    }

    /// The memory to register. A link must be dropped before the pool that it registered.
    pub fn region(&self) -> &Region {
        &self.region
    }

    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    #[inline]
    pub fn available(&self) -> usize {
        self.available
    }

    /// A buffer with one holder.
    #[inline]
    pub fn take(&mut self) -> Option<PacketId> {
        let packet = PacketId(self.first_free);
        let entry = self.entries.get_mut(packet.index())?;
        (entry.holders, self.first_free) = (1, entry.next_free);
        self.available -= 1;
        Some(packet)
    }

    #[inline]
    pub fn retain(&mut self, packet: PacketId) {
        self.entries[packet.index()].holders += 1;
    }

    #[inline]
    pub fn release(&mut self, packet: PacketId) {
        let entry = &mut self.entries[packet.index()];
        entry.holders -= 1;
        if entry.holders == 0 {
            (entry.next_free, self.first_free) = (self.first_free, packet.0);
            self.available += 1;
        }
    }

    #[inline]
    pub fn bytes(&self, packet: PacketId) -> &[u8; MAX_PACKET] {
        // SAFETY: the region has a stride for each entry.
        unsafe { &*self.region.bytes().as_ptr().add(self.offset(packet)).cast() }
    }

    #[inline]
    pub fn bytes_mut(&mut self, packet: PacketId) -> &mut [u8; MAX_PACKET] {
        let offset = self.offset(packet);
        // SAFETY: as above.
        unsafe { &mut *self.region.bytes_mut().as_mut_ptr().add(offset).cast() }
    }

    /// It checks against the entries, as whoever has just taken the buffer has done already.
    #[inline]
    fn offset(&self, packet: PacketId) -> usize {
        assert!(packet.index() < self.entries.len());
        packet.index() * STRIDE
    }

    pub fn copy(&mut self, from: PacketId, to: PacketId, len: usize) {
        let start = from.index() * STRIDE;
        self.region.bytes_mut().copy_within(start..start + len, to.index() * STRIDE);
    }
}
