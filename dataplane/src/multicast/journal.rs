//! What a publisher or a subscriber shares with the threads of its journal. It never waits for them.

use std::ops::Range;
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{OnceLock, Weak};
use std::thread::Thread;

use crossbeam_queue::SegQueue;

use crate::base::Failure;
use crate::link::shm::{ByteRing, Waker};

/// Dropping it waits until the journal is written, synced and unlocked.
pub type JournalGuard = Box<dyn Send + Sync + UnwindSafe + RefUnwindSafe>;

#[derive(Clone, Copy)]
pub enum JournalThread {
    Writer,
    Syncer,
    Replayer,
}

/// The journal is to fill `ring` with [frames](super::FrameWriter) that cover `range`.
pub struct ReplayRequest {
    pub range: Range<u64>,
    pub ring: ByteRing,
    /// For when there is more in it.
    pub waker: Waker,
    /// It is given up once this is gone.
    pub owner: Weak<()>,
}

#[derive(Default)]
pub struct JournalStatus {
    /// The position up to which the writer is done with the ring that it reads.
    pub copied: AtomicU64,
    /// The first messages that are not yet in a file, and not yet on disk.
    pub written: AtomicU64,
    pub synced: AtomicU64,
    pub oldest: AtomicU64,
    /// The worker wants waking when `copied` moves, and when `synced` does.
    pub wants_room: AtomicBool,
    pub wants_sync: AtomicBool,
    /// The writer has stopped looking for messages.
    pub is_asleep: AtomicBool,
    /// A write fails, and is being tried again. Each time that this starts has its reason in the queue.
    pub is_stalled: AtomicBool,
    pub stalls: SegQueue<Failure>,
    /// Nothing more will be written.
    pub failure: OnceLock<Failure>,
    pub replays: SegQueue<ReplayRequest>,
    pub threads: [OnceLock<Thread>; 3],
}

impl JournalStatus {
    pub fn wake(&self, thread: JournalThread) {
        self.threads[thread as usize].get().into_iter().for_each(Thread::unpark);
    }

    /// There is a new message.
    #[inline]
    pub fn wake_if_asleep(&self) {
        if self.is_asleep.load(Relaxed) && self.is_asleep.swap(false, SeqCst) {
            self.wake(JournalThread::Writer);
        }
    }

    pub fn ask_for_room(&self) {
        self.wants_room.store(true, SeqCst);
        self.wake(JournalThread::Writer);
    }

    /// Says whether all before `next` is on disk, and hurries that if not.
    pub fn is_synced(&self, next: u64) -> bool {
        if self.synced.load(SeqCst) >= next {
            return true;
        }
        self.wants_sync.store(true, SeqCst);
        let is_written = self.written.load(SeqCst) >= next;
        if !self.is_stalled.load(Relaxed) {
            self.wake(if is_written { JournalThread::Syncer } else { JournalThread::Writer });
        }
        self.synced.load(SeqCst) >= next
    }

    /// The same, or that there is no use in waiting for it.
    pub fn is_settled(&self, next: u64) -> bool {
        self.is_synced(next) || self.is_stalled.load(Relaxed) || self.failure.get().is_some()
    }

    /// The last message that is on disk, or the one before the first.
    pub fn last_synced(&self) -> u64 {
        self.synced.load(SeqCst).saturating_sub(1)
    }

    pub fn request_replay(&self, request: ReplayRequest) {
        self.replays.push(request);
        self.wake(JournalThread::Replayer);
    }
}
