//! Buffers in shared memory, which are lent to a peer on this host in place of a copy.
//!
//! The file starts with a word for each buffer. A loan has a ticket, which the borrower writes there
//! when it is done. So lending writes nothing that the borrower's core holds, and a return needs no
//! message.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, PoisonError};

use super::{Buffer, SharedFile, Span};
use crate::base::MemoryError;
use crate::link::shm::RemoteMemory;
use crate::wire::SharedMessage;

/// The states of a buffer that is not lent. Any other is the ticket of its loan.
const FREE: u64 = 0;
const HELD: u64 = 1;
/// Buffers that one look finds at most. Their words share a few cache lines, which it fetches once.
const BATCH: usize = 64;

pub struct PoolMemory {
    pub file: SharedFile,
    states: Box<[AtomicU64]>,
    /// Where the first buffer starts, and how far apart they are.
    first: usize,
    stride: usize,
    /// Borrowers whose connections have ended.
    ended: Mutex<Vec<(u32, RemoteMemory)>>,
}

impl PoolMemory {
    fn is_available(&self, index: usize) -> bool {
        match self.states[index].load(Acquire) {
            FREE => true,
            HELD => false,
            ticket => self.file.contents().word(8 * index).load(Acquire) == ticket,
        }
    }

    /// The buffers that `borrower` has: the high half of a ticket names it.
    fn loans(&self, borrower: u32) -> impl Iterator<Item = (&AtomicU64, u64)> {
        self.states.iter().enumerate().filter_map(move |(index, state)| {
            let ticket = state.load(Relaxed);
            (ticket >> 32 == borrower.into() && !self.is_available(index))
                .then_some((state, ticket))
        })
    }

    /// Has the buffers of a borrower whose connection has ended come back once it can read no more.
    pub fn await_end(&self, borrower: u32, peer: RemoteMemory) {
        self.ended.lock().unwrap_or_else(PoisonError::into_inner).push((borrower, peer));
        self.reclaim();
    }

    #[cold]
    fn reclaim(&self) {
        let Ok(mut ended) = self.ended.try_lock() else { return };
        ended.retain(|(borrower, peer)| {
            let is_reading =
                self.loans(*borrower).next().is_some() && !peer.has_released() && !peer.is_gone();
            for (state, ticket) in self.loans(*borrower).filter(|_| !is_reading) {
                let _ = state.compare_exchange(ticket, FREE, Release, Relaxed);
            }
            is_reading
        });
    }
}

/// Buffers of one size in the library's shared memory, for messages that are not to be copied.
///
/// A peer on this host that is sent one of them maps them all. The memory is freed when the pool and
/// its buffers have been dropped, and those peers have read their messages.
pub struct SharedPool {
    pub(crate) memory: Arc<PoolMemory>,
    len: usize,
    /// Buffers that are known to be back, and where the next look for more starts.
    found: Vec<usize>,
    cursor: usize,
}

impl SharedPool {
    fn create(len: usize, count: usize) -> Result<Self, MemoryError> {
        let round = |size: usize, to| size.checked_next_multiple_of(to).unwrap_or(usize::MAX);
        let (first, stride) = (round(count.saturating_mul(8), 4096), round(len, 64));
        let file = SharedFile::create(first.saturating_add(stride.saturating_mul(count)))?;
        let states = (0..count).map(|_| AtomicU64::new(FREE)).collect();
        let memory = Arc::new(PoolMemory { file, states, first, stride, ended: Mutex::default() });
        Ok(Self { memory, len, found: Vec::with_capacity(BATCH), cursor: 0 })
    }

    /// A buffer at its full length, with the bytes of its last message. Nothing while all are out: poll,
    /// and try again. Nothing in a forked child either, since the buffers are its parent's.
    #[inline]
    pub fn take(&mut self) -> Option<SharedBuffer> {
        if self.memory.file.is_inherited() {
            return None;
        } else if self.found.is_empty() {
            self.look();
        }
        if self.found.is_empty() {
            self.memory.reclaim();
            self.look();
        }
        Some(SharedBuffer { index: self.found.pop()?, len: self.len, pool: self.memory.clone() })
    }

    fn look(&mut self) {
        let count = self.memory.states.len();
        for index in (self.cursor..count).chain(0..self.cursor) {
            if self.found.len() == BATCH {
                self.cursor = index;
                break;
            } else if self.memory.is_available(index) {
                self.memory.states[index].store(HELD, Relaxed);
                self.found.push(index);
            }
        }
    }

    /// How many buffers could be taken now.
    pub fn available(&self) -> usize {
        self.memory.reclaim();
        let all = 0..self.memory.states.len();
        self.found.len() + all.filter(|&index| self.memory.is_available(index)).count()
    }
}

/// One buffer of a [`SharedPool`]. It goes back there when it is dropped, or when the peer that it was
/// sent to is done with it or dead.
pub struct SharedBuffer {
    pub(crate) pool: Arc<PoolMemory>,
    index: usize,
    len: usize,
}

impl SharedBuffer {
    /// Shortens the message to `len` bytes, if it is longer.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    #[inline]
    fn offset(&self) -> usize {
        self.pool.first + self.index * self.pool.stride
    }

    #[inline]
    fn span(&self) -> Span<'_> {
        self.pool.file.contents().from(self.offset())
    }

    #[inline]
    pub(crate) fn describe(&self, ticket: u64) -> SharedMessage {
        let [pool, offset, len, index, ticket] = [
            self.pool.file.identity,
            self.offset() as u64,
            self.len as u64,
            self.index as u64,
            ticket,
        ]
        .map(Into::into);
        SharedMessage { pool, offset, len, index, ticket }
    }

    /// It comes back when its word shows `ticket`, whose high half is not zero.
    #[inline]
    pub(crate) fn lend(mut self, ticket: u64) {
        self.pool.states[std::mem::replace(&mut self.index, usize::MAX)].store(ticket, Relaxed);
    }

    /// The bytes for a send, which must keep this until it has ended.
    pub(crate) fn for_sending(&self) -> Buffer {
        // SAFETY: the send keeps the buffer, so nothing writes it.
        unsafe { Buffer::borrowed(self.span().as_ptr(), self.len) }
    }
}

impl Drop for SharedBuffer {
    #[inline]
    fn drop(&mut self) {
        self.pool.states.get(self.index).into_iter().for_each(|state| state.store(FREE, Release));
    }
}

impl Deref for SharedBuffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.span().as_bytes()[..self.len]
    }
}

impl DerefMut for SharedBuffer {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: inside the file, and a buffer that is held has one holder and no borrower.
        unsafe { std::slice::from_raw_parts_mut(self.span().as_ptr(), self.len) }
    }
}

impl std::fmt::Debug for SharedPool {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SharedPool").field("len", &self.len).finish_non_exhaustive()
    }
}

impl std::fmt::Debug for SharedBuffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("SharedBuffer").field("len", &self.len).finish_non_exhaustive()
    }
}

/// Not a method, since the `spinwire` crate exports [`SharedPool`] with all of those.
pub fn new_shared_pool(len: usize, count: usize) -> Result<SharedPool, MemoryError> {
    SharedPool::create(len, count)
}
