//! A memory file that peers on this host map by its descriptor, through `/proc`. The kernel allows
//! that only to a process which could open the file anyway.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::fs::{self, Mode, OFlags};

use super::Span;
use crate::base::{MemoryError, SharedRegion, random_word};
use crate::wire::FileOffer;

const NAME: &str = "spinwire-shared";
/// The first page has these words, and the contents follow it.
const IDENTITY: usize = 0;
const IS_CLOSED: usize = 8;
const CONTENTS: usize = 4096;

pub struct SharedFile {
    mapping: SharedRegion,
    /// Only its owner keeps the descriptor.
    file: Option<OwnedFd>,
    /// Our own copy, which no peer can change.
    pub identity: u64,
}

impl SharedFile {
    pub fn create(len: usize) -> Result<Self, MemoryError> {
        let (mapping, file) = SharedRegion::create(NAME, len.saturating_add(CONTENTS), false)?;
        // The program has pointers into it, which must not come to mean something else in a child.
        mapping.keep_over_fork();
        let identity = random_word();
        mapping.word(IDENTITY).store(identity, Relaxed);
        Ok(Self { mapping, file: Some(file), identity })
    }

    pub fn offer(&self, id: u64, rights: u8) -> FileOffer {
        let descriptor = self.file.as_ref().map_or(u32::MAX, |it| it.as_raw_fd() as u32).into();
        let (id, identity, rights) = (id.into(), self.identity.into(), u32::from(rights).into());
        FileOffer { id, identity, descriptor, rights }
    }

    /// Maps what the process `pid` has offered. This may block.
    pub fn open(pid: i32, offer: &FileOffer) -> Option<Self> {
        // By a handle that opens nothing, until it is known to be no device or pipe.
        let path = format!("/proc/{pid}/fd/{}", offer.descriptor);
        let handle = fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
        let name = std::fs::read_link(&path).ok()?;
        name.to_str()?.strip_prefix("/memfd:")?.strip_prefix(NAME)?;
        let file = fs::open(path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty()).ok()?;
        // No more than its owner has paid for.
        let reserved = fs::fstat(&file).ok()?.st_blocks as usize * 512;
        let mapping = SharedRegion::open(&file, CONTENTS..=reserved, false).ok()?;
        let identity = offer.identity.get();
        (mapping.word(IDENTITY).load(Relaxed) == identity).then_some(Self {
            mapping,
            file: None,
            identity,
        })
    }

    #[inline(always)]
    pub fn contents(&self) -> Span<'_> {
        Span::of_mapping(&self.mapping).from(CONTENTS)
    }

    #[inline(always)]
    fn closed(&self) -> &AtomicU64 {
        self.mapping.word(IS_CLOSED)
    }

    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.mapping.is_inherited()
    }

    /// Tells the peers to begin no other access, and to unmap it.
    pub fn close(&self) {
        if !self.mapping.is_inherited() {
            self.closed().store(1, Release);
        }
    }

    #[inline(always)]
    pub fn is_closed(&self) -> bool {
        self.closed().load(Acquire) != 0
    }
}

impl Drop for SharedFile {
    fn drop(&mut self) {
        self.file.iter().for_each(|_| self.close());
    }
}
