//! One of an AF_XDP socket's rings, of which the kernel has the other end.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::net::sockopt::xdp_mmap_offsets;
use rustix::net::xdp::{self, XdpRingFlags};

use crate::base::{MemoryError, SharedRegion};

#[derive(Clone, Copy)]
pub enum Which {
    Receive,
    Transmit,
    Fill,
    Completion,
}

/// Its user keeps its own position, which counts entries from the start of time.
pub struct Ring {
    memory: SharedRegion,
    /// Offsets in the memory.
    produced: usize,
    consumed: usize,
    flags: usize,
    entries: usize,
    /// An entry is a frame's address, and in the first two rings a word with its length.
    stride: usize,
    mask: u32,
}

impl Ring {
    /// `size` is the power of two that the socket was given.
    pub fn map(socket: &OwnedFd, which: Which, size: u32) -> io::Result<Self> {
        let all = xdp_mmap_offsets(socket)?;
        let (at, page, stride) = match which {
            Which::Receive => (all.rx, xdp::XDP_PGOFF_RX_RING, 16),
            Which::Transmit => (all.tx, xdp::XDP_PGOFF_TX_RING, 16),
            Which::Fill => (all.fr, xdp::XDP_UMEM_PGOFF_FILL_RING, 8),
            Which::Completion => (all.cr, xdp::XDP_UMEM_PGOFF_COMPLETION_RING, 8),
        };
        let flags = at.flags.ok_or(io::ErrorKind::Unsupported)?;
        let [produced, consumed, flags, entries] =
            [at.producer, at.consumer, flags, at.desc].map(|it| it as usize);
        let memory = SharedRegion::of_part(socket, page, entries + stride * size as usize)
            .map_err(|error| match error {
                MemoryError::Reserve { source, .. } => source,
                other => io::Error::other(other),
            })?;
        Ok(Self { memory, produced, consumed, flags, entries, stride, mask: size - 1 })
    }

    #[inline(always)]
    pub fn produced(&self) -> u32 {
        self.memory.half_word(self.produced).load(Acquire)
    }

    #[inline]
    pub fn consumed(&self) -> u32 {
        self.memory.half_word(self.consumed).load(Acquire)
    }

    #[inline]
    pub fn produce(&self, until: u32) {
        self.memory.half_word(self.produced).store(until, Release);
    }

    #[inline]
    pub fn consume(&self, until: u32) {
        self.memory.half_word(self.consumed).store(until, Release);
    }

    /// Whether the kernel waits for a system call before it looks at this ring again.
    #[inline]
    pub fn needs_wakeup(&self) -> bool {
        self.memory.half_word(self.flags).load(Relaxed) & XdpRingFlags::XDP_RING_NEED_WAKEUP.bits()
            != 0
    }

    #[inline]
    fn entry(&self, position: u32) -> usize {
        self.entries + self.stride * (position & self.mask) as usize
    }

    #[inline]
    pub fn address(&self, position: u32) -> u64 {
        self.memory.word(self.entry(position)).load(Relaxed)
    }

    #[inline]
    pub fn set_address(&self, position: u32, address: u64) {
        self.memory.word(self.entry(position)).store(address, Relaxed);
    }

    #[inline]
    pub fn length(&self, position: u32) -> &AtomicU32 {
        self.memory.half_word(self.entry(position) + 8)
    }
}
