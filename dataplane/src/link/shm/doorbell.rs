//! One cache line by which peers and the control thread call a worker to what it is not polling.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};
use std::time::Duration;

use rustix::thread::futex;

use crate::base::{MemoryError, SharedRegion};

const SIZE: usize = 4096;
/// The word of calls. The low bits stand for peers, by index modulo [`PEER_BITS`].
/// Not at the start of the page, where each load would be taken to depend on the gate's store.
const CALLS: usize = 1024;
/// The futex: 1 while the worker sleeps or is about to.
const ASLEEP: usize = CALLS + 8;

/// Moved on by the worker's control thread for as long as that runs. It has a line of its own.
const PULSE: usize = 2048;

const PEER_BITS: usize = 48;
const FIRST_PORT_BIT: usize = PEER_BITS;
const WAKE_BIT: usize = 62;
const MAIL_BIT: usize = 63;

/// What a worker was called for. Peers can write this, so it is only ever a reason to look.
#[derive(Clone, Copy)]
pub struct Calls(u64);

impl Calls {
    pub fn mail(self) -> bool {
        self.0 >> MAIL_BIT != 0
    }

    pub fn port(self, port: usize) -> bool {
        self.0 >> (FIRST_PORT_BIT + port) & 1 != 0
    }

    pub fn any_peer(self) -> bool {
        self.0 & ((1 << PEER_BITS) - 1) != 0
    }

    /// Whether the peer with `index` may have called.
    pub fn peer(self, index: usize) -> bool {
        self.0 >> (index % PEER_BITS) & 1 != 0
    }
}

#[derive(Clone)]
pub struct Doorbell(Arc<SharedRegion>);

impl Doorbell {
    /// The most ports that a worker can have.
    pub const MAX_PORTS: usize = WAKE_BIT - FIRST_PORT_BIT;

    pub fn create() -> Result<(Self, OwnedFd), MemoryError> {
        let (region, file) = SharedRegion::create("spinwire-doorbell", SIZE, false)?;
        Ok((Self(Arc::new(region)), file))
    }

    pub fn open(file: &OwnedFd) -> Result<Self, MemoryError> {
        Ok(Self(Arc::new(SharedRegion::open(file, SIZE..=SIZE, false)?)))
    }

    pub fn ring_for_mail(&self) {
        self.ring(MAIL_BIT);
    }

    pub fn ring_for_port(&self, port: usize) {
        self.ring(FIRST_PORT_BIT + port);
    }

    pub fn ring_for_peer(&self, index: u32) {
        self.ring(index as usize % PEER_BITS);
    }

    /// For a caller that has left work where the worker's program looks for it.
    #[inline]
    pub fn wake(&self) {
        if !self.is_inherited() {
            self.ring(WAKE_BIT);
        }
    }

    pub fn beat(&self) {
        self.0.word(PULSE).fetch_add(1, Relaxed);
    }

    /// Changes while the worker's process runs.
    pub fn pulse(&self) -> u64 {
        self.0.word(PULSE).load(Relaxed)
    }

    /// Whether this is a forked child, where the doorbell is not mapped.
    pub fn is_inherited(&self) -> bool {
        self.0.is_inherited()
    }

    fn ring(&self, bit: usize) {
        self.0.word(CALLS).fetch_or(1 << bit, SeqCst);
        let asleep = self.0.half_word(ASLEEP);
        if asleep.load(SeqCst) != 0 && asleep.swap(0, SeqCst) != 0 {
            self.wake_sleepers();
        }
    }

    /// Ends a sleep, and leaves no call.
    pub fn end_sleep(&self) {
        self.0.half_word(ASLEEP).store(0, SeqCst);
        self.wake_sleepers();
    }

    fn wake_sleepers(&self) {
        // It fails only on a bad address, and the sleep is bounded anyway.
        let _ = futex::wake(self.0.half_word(ASLEEP), futex::Flags::empty(), i32::MAX as u32);
    }

    #[inline]
    pub fn has_rung(&self) -> bool {
        self.0.word(CALLS).load(Relaxed) != 0
    }

    pub fn answer(&self) -> Calls {
        Calls(self.0.word(CALLS).swap(0, Acquire))
    }

    /// Sleeps until someone rings, for at most `limit`.
    pub fn wait(&self, limit: Duration) {
        if self.announce_sleep() {
            self.sleep(limit);
        }
    }

    /// Has the next ring end a [`Self::sleep`], which any thread may do. False if it has rung already.
    pub fn announce_sleep(&self) -> bool {
        let asleep = self.0.half_word(ASLEEP);
        asleep.store(1, SeqCst);
        let is_quiet = self.0.word(CALLS).load(SeqCst) == 0;
        if !is_quiet {
            asleep.store(0, Relaxed);
        }
        is_quiet
    }

    pub fn is_sleep_announced(&self) -> bool {
        self.0.half_word(ASLEEP).load(SeqCst) != 0
    }

    pub fn sleep(&self, limit: Duration) {
        let (asleep, limit) = (self.0.half_word(ASLEEP), futex::Timespec::try_from(limit).ok());
        // Woken, timed out or interrupted: the caller polls in each case.
        let _ = futex::wait(asleep, futex::Flags::empty(), 1, limit.as_ref());
        asleep.store(0, Relaxed);
    }
}
