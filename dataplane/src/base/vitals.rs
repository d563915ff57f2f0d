//! What a worker and the control thread show each other of one connection.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

/// Why packets are going unacknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Blockage {
    /// Nothing that we send is answered, on any rail.
    Silence,
    /// Pings are answered, but datagrams of this many bytes are not.
    LosesLarge(usize),
}

/// What a worker knows of a peer's health. It writes this when its doorbell rings for mail, and
/// once a millisecond while it polls a port.
#[derive(Default)]
pub struct Vitals {
    heard: AtomicU64,
    progress: AtomicU64,
    awaited: AtomicBool,
    blockage: AtomicU32,
    moving: AtomicBool,
    /// The control thread's part.
    wants_check: AtomicBool,
    watched: AtomicBool,
    pub proven_name: Option<Arc<str>>,
}

impl Vitals {
    pub fn new(proven_name: Option<Arc<str>>) -> Self {
        Self { proven_name, ..Self::default() }
    }

    pub fn record(&self, heard: u64, progress: u64, awaited: bool, blockage: Option<Blockage>) {
        self.heard.store(heard, Relaxed);
        self.progress.store(progress, Relaxed);
        self.awaited.store(awaited, Relaxed);
        let code = match blockage {
            None => 0,
            Some(Blockage::Silence) => 1,
            Some(Blockage::LosesLarge(size)) => size as u32,
        };
        self.blockage.store(code, Relaxed);
    }

    pub fn set_moving(&self, moving: bool) {
        self.moving.store(moving, Relaxed);
    }

    /// Whether another address of the peer is being tried, and has yet to answer.
    pub fn is_moving(&self) -> bool {
        self.moving.load(Relaxed)
    }

    /// A watched peer never goes dormant.
    pub fn set_watched(&self, watched: bool) {
        self.watched.store(watched, Relaxed);
    }

    pub fn is_watched(&self) -> bool {
        self.watched.load(Relaxed)
    }

    /// Has the worker ping the peer on every rail, since heartbeats take only some of them.
    pub fn ask_for_check(&self) {
        self.wants_check.store(true, Relaxed);
    }

    pub fn take_check(&self) -> bool {
        self.wants_check.load(Relaxed) && self.wants_check.swap(false, Relaxed)
    }

    /// Changes whenever something arrives on the data link. Zero until something has.
    pub fn heard(&self) -> u64 {
        self.heard.load(Relaxed)
    }

    /// Changes whenever the peer shows that what we send arrives. Zero until it has.
    pub fn progress(&self) -> u64 {
        self.progress.load(Relaxed)
    }

    /// Whether a message, a transfer or a receive waits on the peer.
    pub fn is_awaited(&self) -> bool {
        self.awaited.load(Relaxed)
    }

    /// Set as soon as an answer is overdue. It means trouble only if `progress` also stands still.
    pub fn blockage(&self) -> Option<Blockage> {
        match self.blockage.load(Relaxed) {
            0 => None,
            1 => Some(Blockage::Silence),
            size => Some(Blockage::LosesLarge(size as usize)),
        }
    }
}
