//! A thread that polls one worker.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use spinwire_dataplane::link::shm::Doorbell;

use crate::cores::float_this_thread;
use crate::{Error, SetupError, Worker};

/// A thread that polls one worker until it is stopped or dropped.
///
/// Handlers run on that thread. Others reach it through [`Worker::ring_in`] and [`Worker::ring_out`].
///
/// If a handler or the duty has panicked, dropping the poller panics with the same payload, unless
/// the thread that drops it is unwinding already.
pub struct Poller {
    core: usize,
    is_pinned: bool,
    stop: Arc<AtomicBool>,
    doorbell: Doorbell,
    thread: Option<JoinHandle<Worker>>,
}

/// Why a [`Poller`] could not start, with the worker that it was given.
#[derive(thiserror::Error)]
#[error("{}", .0.0)]
// The mutex lets it pass between threads as other errors do.
pub struct NotSpawned(Box<(Error, Mutex<Worker>)>);

impl NotSpawned {
    fn new(error: Error, worker: Worker) -> Self {
        Self(Box::new((error, Mutex::new(worker))))
    }

    /// The reason, and the worker with its connections.
    pub fn into_parts(self) -> (Error, Worker) {
        let (error, worker) = *self.0;
        (error, worker.into_inner().unwrap_or_else(PoisonError::into_inner))
    }
}

impl std::fmt::Debug for NotSpawned {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_tuple("NotSpawned").field(&self.0.0).finish_non_exhaustive()
    }
}

impl From<NotSpawned> for Error {
    fn from(refusal: NotSpawned) -> Self {
        refusal.into_parts().0
    }
}

impl Poller {
    /// Moves `worker` to a new thread that is pinned to `core`, or to the allowed core that the polling
    /// threads of this and other processes use least.
    ///
    /// The thread calls `duty` before each poll, for the program's own share of the loop: draining
    /// rings, taking events. It must not block, and returns how much it did, for the idle policy.
    pub fn spawn(
        worker: Worker,
        core: Option<usize>,
        duty: impl FnMut(&mut Worker) -> usize + Send + 'static,
    ) -> Result<Self, NotSpawned> {
        Self::start(worker, true, move |worker| worker.pin(core), duty)
    }

    /// As [`spawn`](Self::spawn), and the kernel runs the thread on any of the allowed cores.
    pub fn spawn_unpinned(
        mut worker: Worker,
        duty: impl FnMut(&mut Worker) -> usize + Send + 'static,
    ) -> Result<Self, NotSpawned> {
        if worker.doorbell().is_inherited() {
            return Err(NotSpawned::new(SetupError::Forked.into(), worker));
        }
        worker.unpin();
        Self::start(worker, false, |_| Ok(float_this_thread()), duty)
    }

    fn start(
        worker: Worker,
        is_pinned: bool,
        place: impl FnOnce(&mut Worker) -> Result<usize, Error> + Send + 'static,
        mut duty: impl FnMut(&mut Worker) -> usize + Send + 'static,
    ) -> Result<Self, NotSpawned> {
        let (stop, doorbell) = (Arc::new(AtomicBool::new(false)), worker.doorbell());
        let (report, pinned) = mpsc::sync_channel(1);
        // Sent after the thread, since a thread that cannot start drops all that it was given.
        let (hand_over, handed) = mpsc::sync_channel::<Worker>(1);
        let stopped = stop.clone();
        let run = move || {
            let mut worker = handed.recv().expect("a thread that has started is sent its worker");
            let placed = place(&mut worker);
            let is_placed = placed.is_ok();
            let _ = report.send(placed);
            while is_placed && !stopped.load(Relaxed) {
                let work = duty(&mut worker) + worker.poll();
                worker.idle(work);
            }
            worker.unpin();
            worker
        };
        let thread = match thread::Builder::new().name("spinwire-poller".into()).spawn(run) {
            Ok(thread) => thread,
            Err(error) => return Err(NotSpawned::new(Error::Thread(error), worker)),
        };
        hand_over.send(worker).expect("the thread waits for it");
        match pinned.recv().expect("the thread reports before it runs anything else") {
            Ok(core) => Ok(Self { core, is_pinned, stop, doorbell, thread: Some(thread) }),
            Err(error) => Err(NotSpawned::new(error, thread.join().expect("it ran no handler"))),
        }
    }

    /// The core that the thread is pinned to, or else the one on which it started.
    pub fn core(&self) -> usize {
        self.core
    }

    /// Whether the thread is pinned to its [core](Self::core).
    pub fn is_pinned(&self) -> bool {
        self.is_pinned
    }

    /// Whether the thread still polls, which it does unless a handler or the duty has panicked,
    /// or this process is a fork of the one that has it.
    pub fn is_running(&self) -> bool {
        !self.doorbell.is_inherited()
            && self.thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Stops the thread and gives the worker back, with its connections.
    ///
    /// # Panics
    ///
    /// With the thread's panic, if it had one, and in a forked child, which can only drop it.
    pub fn stop(mut self) -> Worker {
        assert!(
            !self.doorbell.is_inherited(),
            "the poller's thread is in the process that forked this one"
        );
        let ended = self.join().expect("only stop and drop join the thread");
        ended.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }

    fn join(&mut self) -> Option<thread::Result<Worker>> {
        self.stop.store(true, Relaxed);
        self.doorbell.wake();
        self.thread.take().map(JoinHandle::join)
    }
}

impl Drop for Poller {
    fn drop(&mut self) {
        if self.doorbell.is_inherited() {
            // The thread is the parent's.
            std::mem::forget(self.thread.take());
        }
        if let Some(Err(panic)) = self.join()
            && !thread::panicking()
        {
            std::panic::resume_unwind(panic);
        }
    }
}

impl std::fmt::Debug for Poller {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Poller").field("core", &self.core).finish_non_exhaustive()
    }
}
