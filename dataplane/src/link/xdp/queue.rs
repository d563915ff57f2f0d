//! One queue of an interface, with the frames that all of a worker's ports there share.
//!
//! One thread at a time drives those ports, so the locks here are never contended.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustix::io::Errno;
use rustix::net::SendFlags;

use super::frame::{Headers, LONGEST_HEADERS};
use super::ring::{Ring, Which};
use crate::base::{SharedRegion, prefetch, prefetch_to_write};

/// The kernel keeps the start of each frame that it fills.
const HEADROOM: usize = 256;

/// What a queue's sockets were made with.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub frame: u32,
    pub is_zero_copy: bool,
    /// Whether the driver takes no interrupts, so that each empty poll must run it.
    pub busy_polls: bool,
}

impl Layout {
    /// A frame is half a page if packets of that `mtu` fit in one.
    pub fn for_mtu(mtu: usize) -> Self {
        let frame = if mtu + LONGEST_HEADERS + HEADROOM <= 2048 { 2048 } else { 4096 };
        Self { frame, is_zero_copy: false, busy_polls: false }
    }

    /// Under the usual limit on locked memory, of 8 MiB.
    pub const BYTES: usize = 5 << 20;
    const INCOMING_BYTES: u32 = 4 << 20;

    pub fn fill_ring(self) -> u32 {
        Self::INCOMING_BYTES / self.frame
    }

    pub fn receive_ring(self) -> u32 {
        self.fill_ring() / 2
    }

    pub fn transmit_ring(self) -> u32 {
        (1 << 20) / self.frame
    }

    /// Of a datagram in one frame. A driver keeps some room at the end of a page too.
    pub fn longest(self) -> usize {
        (self.frame as usize).min(3584) - HEADROOM - LONGEST_HEADERS
    }
}

pub struct Queue {
    pub layout: Layout,
    socket: OwnedFd,
    frames: SharedRegion,
    fill: Ring,
    filled: Mutex<u32>,
    transmit: Ring,
    completions: Ring,
    outgoing: Mutex<Outgoing>,
}

struct Outgoing {
    free: Vec<u64>,
    /// The positions in the two rings.
    sent: u32,
    completed: u32,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Queue {
    /// `socket` is bound, with `memory` for its frames, and has never been used.
    pub fn new(layout: Layout, socket: OwnedFd, memory: &OwnedFd) -> io::Result<Arc<Self>> {
        let frames = SharedRegion::open(memory, Layout::BYTES..=Layout::BYTES, false)
            .map_err(io::Error::other)?;
        let mut all = (0..Layout::BYTES as u64).step_by(layout.frame as usize);
        let incoming = Vec::from_iter(all.by_ref().take(layout.fill_ring() as usize));
        let queue = Self {
            layout,
            frames,
            fill: Ring::map(&socket, Which::Fill, layout.fill_ring())?,
            filled: Mutex::new(0),
            transmit: Ring::map(&socket, Which::Transmit, layout.transmit_ring())?,
            completions: Ring::map(&socket, Which::Completion, layout.transmit_ring())?,
            outgoing: Mutex::new(Outgoing { free: all.collect(), sent: 0, completed: 0 }),
            socket,
        };
        queue.refill(&incoming);
        Ok(Arc::new(queue))
    }

    pub fn socket(&self) -> &OwnedFd {
        &self.socket
    }

    /// Lends out `len` bytes of a frame that a ring has given us and will give to nobody else.
    #[inline(always)]
    fn with_frame<R>(&self, address: u64, len: usize, work: impl FnOnce(&mut [u8]) -> R) -> R {
        assert!((address as usize).saturating_add(len) <= Layout::BYTES);
        // SAFETY: inside the frames, and each frame is with the kernel or with one user.
        work(unsafe {
            std::slice::from_raw_parts_mut(self.frames.as_ptr().add(address as usize), len)
        })
    }

    /// Shows `read` the frame at this position of a receive ring, and returns its address.
    #[inline(always)]
    pub(super) fn read(&self, ring: &Ring, position: u32, read: impl FnOnce(&mut [u8])) -> u64 {
        let address = ring.address(position);
        self.with_frame(address, ring.length(position).load(Relaxed) as usize, read);
        address
    }

    /// The likely address of the packet after the one at `address`, as frames are given back in order.
    #[inline(always)]
    pub(super) fn successor(&self, address: u64) -> u64 {
        (address + u64::from(self.layout.frame)) % u64::from(Layout::INCOMING_BYTES)
    }

    /// Starts to fetch a small packet, so that it travels beside its entry in the ring and not after it.
    #[inline(always)]
    pub(super) fn fetch_packet(&self, address: u64) {
        // To write, as it is decrypted in place.
        let start = self.frames.as_ptr().wrapping_add(address as usize);
        prefetch_to_write(start);
        prefetch_to_write(start.wrapping_add(64));
    }

    /// Has the page of a coming packet translated, by a line that the kernel will not need to take back.
    #[inline(always)]
    pub(super) fn fetch_page(&self, address: u64) {
        let frame = self.frames.as_ptr().addr() + (address as usize).saturating_sub(HEADROOM / 2);
        prefetch(frame..frame + 1);
    }

    /// Gives frames that have been read back to the kernel. The ring has room for them all.
    pub(super) fn refill(&self, addresses: &[u64]) {
        let mut filled = lock(&self.filled);
        for &address in addresses {
            self.fill.set_address(*filled, address & !u64::from(self.layout.frame - 1));
            *filled = filled.wrapping_add(1);
        }
        self.fill.produce(*filled);
    }

    /// Whether a driver has stopped receiving until a system call wakes it.
    #[inline(always)]
    pub(super) fn needs_polling(&self) -> bool {
        self.layout.busy_polls || self.layout.is_zero_copy && self.fill.needs_wakeup()
    }

    /// Has a datagram leave by the next [`kick`](Self::kick), unless no frame is free.
    #[inline]
    pub(super) fn write(&self, headers: &Headers, datagram: &[u8]) -> bool {
        let Outgoing { free, sent, completed } = &mut *lock(&self.outgoing);
        // In batches, but soon enough that few frames are in use and those stay in the cache.
        if sent.wrapping_sub(*completed) >= 16 {
            let until = self.completions.produced();
            while *completed != until {
                free.push(self.completions.address(*completed));
                *completed = completed.wrapping_add(1);
            }
            self.completions.consume(until);
        }
        let Some(address) = free.pop() else { return false };
        let len = self.with_frame(address, self.layout.frame as usize, |frame| {
            headers.write(frame, datagram)
        });
        self.transmit.set_address(*sent, address);
        self.transmit.length(*sent).store(len as u32, Relaxed);
        *sent = sent.wrapping_add(1);
        self.transmit.produce(*sent);
        true
    }

    /// Has the kernel send what has been written. Says whether some is left for a later call.
    #[inline]
    pub(super) fn kick(&self) -> Result<bool, Errno> {
        if self.layout.is_zero_copy {
            // The driver's flag must be read after our write.
            std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
            if !(self.layout.busy_polls || self.transmit.needs_wakeup()) {
                return Ok(false);
            }
        }
        // Without zero copy, one call takes 32 frames at most.
        loop {
            let before = self.transmit.consumed();
            match rustix::net::send(&self.socket, &[], SendFlags::DONTWAIT) {
                Ok(_) | Err(Errno::AGAIN | Errno::BUSY | Errno::NOBUFS) => {}
                Err(error) => return Err(error),
            }
            let after = self.transmit.consumed();
            let is_left = !self.layout.is_zero_copy && after != self.transmit.produced();
            if !is_left || after == before {
                return Ok(is_left);
            }
        }
    }
}
