//! How other threads reach the control thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread::{self, ThreadId};

use crossbeam_queue::SegQueue;
use rustix::event::{EventfdFlags, eventfd};
use spinwire_dataplane::base::SharedRegion;
use spinwire_dataplane::worker::{Control, Request};

use super::ControlThread;
use crate::Error;
use crate::address::WorkerId;

pub enum Message {
    Request(WorkerId, Request),
    Run(Box<dyn FnOnce(&mut ControlThread) + Send>),
}

pub struct Inbox {
    messages: SegQueue<Message>,
    eventfd: OwnedFd,
    /// Reads as zero in a forked child, which has our descriptors but no control thread.
    alive: SharedRegion,
    is_closed: AtomicBool,
    reader: OnceLock<ThreadId>,
}

impl Inbox {
    pub fn new() -> Result<Self, Error> {
        let eventfd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)
            .map_err(Error::system("make an event descriptor"))?;
        let alive = SharedRegion::wiped_on_fork(size_of::<u64>()).map_err(Error::memory)?;
        alive.word(0).store(1, Relaxed);
        Ok(Self {
            messages: SegQueue::new(),
            eventfd,
            alive,
            is_closed: AtomicBool::new(false),
            reader: OnceLock::new(),
        })
    }

    pub fn check_not_forked(&self) -> Result<(), Error> {
        if self.alive.word(0).load(Relaxed) == 0 { Err(Error::Forked) } else { Ok(()) }
    }

    /// Has the control thread do something, after all that was asked before.
    pub fn run(&self, task: impl FnOnce(&mut ControlThread) + Send + 'static) -> Result<(), Error> {
        self.check_not_forked()?;
        self.messages.push(Message::Run(Box::new(task)));
        self.ring();
        if self.is_closed.load(SeqCst) { Err(self.close()) } else { Ok(()) }
    }

    /// As [`run`](Self::run), but waits for the result.
    pub fn call<T: Send + 'static>(
        &self,
        task: impl FnOnce(&mut ControlThread) -> T + Send + 'static,
    ) -> Result<T, Error> {
        let (sender, receiver) = mpsc::sync_channel(1);
        self.run(move |thread| drop(sender.send(task(thread))))?;
        if self.is_on_control_thread() {
            return Err(Error::Stopped);
        }
        receiver.recv().map_err(|_| Error::Stopped)
    }

    /// The control thread calls this first.
    pub fn claim(&self) {
        self.reader.get_or_init(|| thread::current().id());
    }

    /// True in the drop of something that a worker has handed over.
    pub fn is_on_control_thread(&self) -> bool {
        self.reader.get() == Some(&thread::current().id())
    }

    /// Drops what will never be served, so that nobody waits for it.
    pub fn close(&self) -> Error {
        self.is_closed.store(true, SeqCst);
        while self.take().is_some() {}
        Error::Stopped
    }

    fn ring(&self) {
        // It fails only when the count is full, and then the thread wakes anyway.
        let _ = rustix::io::write(&self.eventfd, &1_u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        let _ = rustix::io::read(&self.eventfd, &mut [0; 8]);
    }

    pub fn take(&self) -> Option<Message> {
        self.messages.pop()
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.eventfd.as_fd()
    }
}

/// A worker's end of the inbox.
pub struct Requests {
    pub worker: WorkerId,
    pub inbox: Arc<Inbox>,
}

impl Control for Requests {
    fn request(&self, request: Request) {
        if self.inbox.check_not_forked().is_err() {
            // What it holds belongs to the parent.
            return std::mem::forget(request);
        }
        // These can wait for the thread's next look, which spares a polling core the system call.
        let can_wait = matches!(
            request,
            Request::Discard(_)
                | Request::Notice(_)
                | Request::Rail { .. }
                | Request::Dormant { .. }
                | Request::Awake { .. }
        );
        self.inbox.messages.push(Message::Request(self.worker, request));
        if !can_wait {
            self.inbox.ring();
        }
    }
}
