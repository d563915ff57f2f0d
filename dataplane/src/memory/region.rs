//! Memory that peers may access.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use super::{Buffer, SharedFile, Span, Transfer};

enum Storage {
    Program(Buffer),
    Library(SharedFile),
}

/// What a [`Region`] shares with its worker.
pub struct Memory {
    storage: Storage,
    is_closed: AtomicBool,
    /// Reads and writes. Only the worker counts them.
    served: [AtomicU64; 2],
}

// SAFETY: the bytes are reached only through spans, which allow for other threads.
unsafe impl Sync for Memory {}

impl Memory {
    #[inline]
    pub fn span(&self) -> Span<'_> {
        match &self.storage {
            Storage::Program(buffer) => Span::of_buffer(buffer).expect("it is in one piece"),
            Storage::Library(file) => file.contents(),
        }
    }

    pub fn file(&self) -> Option<&SharedFile> {
        if let Storage::Library(file) = &self.storage { Some(file) } else { None }
    }

    pub fn is_lent(&self) -> bool {
        matches!(&self.storage, Storage::Program(buffer) if buffer.is_lent())
    }

    /// No access begins after this.
    pub fn close(&self) {
        self.is_closed.store(true, Release);
        self.file().into_iter().for_each(SharedFile::close);
    }

    #[inline]
    pub fn is_closed(&self) -> bool {
        self.is_closed.load(Acquire)
    }

    #[inline]
    pub fn count_served(&self, is_write: bool) {
        let count = &self.served[usize::from(is_write)];
        count.store(count.load(Relaxed) + 1, Release);
    }
}

/// A large put on its way into a region, which it keeps alive.
pub struct Pull {
    /// Declared, and so dropped, first. Its buffer must not leave this.
    pub(crate) transfer: Transfer,
    _memory: Arc<Memory>,
}

impl Pull {
    /// Of the `len` bytes at `address` of the peer's, to a place that is inside the memory.
    pub fn new((id, address): (u64, u64), memory: &Arc<Memory>, offset: u64, len: u64) -> Self {
        let span = memory.span().part(offset, len).expect("the range was checked");
        // SAFETY: the memory outlives the buffer, and only the kernel or a device writes to that.
        let room = unsafe { Buffer::borrowed(span.as_ptr(), span.len()) };
        Self { transfer: Transfer::direct(id, address, room), _memory: memory.clone() }
    }
}

/// Memory that peers can put to, get from and change atomically, once they have a key to it.
///
/// Peers may change it at any moment, so it is reached by copies and atomics, and never as a slice.
/// Any thread may do that. Dropping a region makes its keys useless, and frees the memory once the
/// worker has noticed. A forked child shares the library's memory with its parent.
pub struct Region {
    pub(crate) memory: Arc<Memory>,
    pub(crate) keys: Keys,
}

/// A region's keys, and the flag by which their worker learns of its drop.
pub(crate) struct Keys {
    pub worker: Arc<AtomicBool>,
    pub granted: Vec<u64>,
    memory: Arc<Memory>,
}

impl Drop for Keys {
    fn drop(&mut self) {
        self.memory.close();
        if !self.granted.is_empty() {
            self.worker.store(true, Release);
        }
    }
}

/// How many whole accesses a worker has done for its peers. An atomic is a write, unless it is a load.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Served {
    /// Gets and atomic loads.
    pub reads: u64,
    /// Puts and other atomics.
    pub writes: u64,
}

impl Region {
    fn new(storage: Storage, worker: Arc<AtomicBool>) -> Self {
        let (is_closed, served) = Default::default();
        let memory = Arc::new(Memory { storage, is_closed, served });
        Self { keys: Keys { worker, granted: Vec::new(), memory: memory.clone() }, memory }
    }

    /// Nothing if the buffer is in several pieces.
    pub(crate) fn of_buffer(buffer: Buffer, worker: Arc<AtomicBool>) -> Option<Self> {
        buffer.start().is_some().then(|| Self::new(Storage::Program(buffer), worker))
    }

    pub(crate) fn of_file(file: SharedFile, worker: Arc<AtomicBool>) -> Self {
        Self::new(Storage::Library(file), worker)
    }

    /// Whether the worker has a key to it, or a large access.
    pub(crate) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.memory) > 2
    }

    /// The vector that was registered, once the worker has let go of it.
    pub(crate) fn into_vec(self) -> Vec<u8> {
        drop(self.keys);
        match Arc::into_inner(self.memory).map(|it| it.storage) {
            Some(Storage::Program(buffer)) => buffer.into_vec(),
            _ => Vec::new(),
        }
    }

    /// Its size in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.memory.span().len()
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it starts. Memory of the library's starts on a page.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.memory.span().as_ptr()
    }

    /// Fills `to` with the bytes at `offset`. Panics if they reach past the end.
    #[inline]
    pub fn read(&self, offset: usize, to: &mut [u8]) {
        self.memory.span().from(offset).read(to);
    }

    /// Replaces the bytes at `offset`. Panics if they reach past the end.
    #[inline]
    pub fn write(&self, offset: usize, from: &[u8]) {
        self.memory.span().from(offset).write(from);
    }

    /// The number at `offset`, on which this program's atomics agree with those of its peers. Panics if
    /// it is not aligned, or reaches past the end.
    #[inline]
    pub fn atomic_u64(&self, offset: usize) -> &AtomicU64 {
        self.memory.span().word(offset)
    }

    /// As [`atomic_u64`](Self::atomic_u64), for 32 bits.
    #[inline]
    pub fn atomic_u32(&self, offset: usize) -> &AtomicU32 {
        self.memory.span().half_word(offset)
    }

    /// The accesses that have taken effect, apart from those of peers that have mapped the region.
    pub fn served(&self) -> Served {
        let [reads, writes] = self.memory.served.each_ref().map(|count| count.load(Acquire));
        Served { reads, writes }
    }
}

impl std::fmt::Debug for Region {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Region").field("len", &self.len()).finish_non_exhaustive()
    }
}
