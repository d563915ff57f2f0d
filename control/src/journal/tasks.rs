//! A journal's three jobs, and their threads.

use std::io;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use spinwire_dataplane::multicast::{JournalGuard, JournalStatus, JournalThread};

use super::syncer::Disk;
use super::{Replayer, Syncer, Writer};

pub struct Tasks {
    writer: Writer,
    disk: Arc<Disk>,
    syncer: Syncer,
    replayer: Replayer,
}

impl Tasks {
    pub(super) fn new(writer: Writer, disk: Arc<Disk>) -> Self {
        Self {
            writer,
            syncer: Syncer::new(disk.clone()),
            replayer: Replayer::new(disk.clone()),
            disk,
        }
    }

    /// For a simulator, in place of the threads. The disk takes nothing unless it `is_working`.
    pub fn step(&mut self, is_working: bool) {
        if is_working {
            self.writer.step();
            self.syncer.step();
        }
        self.replayer.step();
    }

    /// The threads take the caller's cores and blocked signals.
    pub(crate) fn spawn(self) -> io::Result<JournalGuard> {
        let Self { writer, disk, syncer, replayer } = self;
        let mut threads = Threads {
            all: Vec::new(),
            is_closing: Arc::default(),
            status: disk.status.clone(),
            process: std::process::id(),
        };
        threads.spawn(JournalThread::Syncer, "spinwire-sync", syncer, Syncer::step, drop)?;
        if !disk.is_recording {
            threads.spawn(
                JournalThread::Replayer,
                "spinwire-replay",
                replayer,
                Replayer::step,
                drop,
            )?;
        }
        threads.spawn(
            JournalThread::Writer,
            "spinwire-write",
            writer,
            Writer::step,
            |mut writer| {
                writer.close();
                Syncer::new(disk).prune_if_due();
            },
        )?;
        Ok(Box::new(AssertUnwindSafe(threads)))
    }
}

struct Threads {
    all: Vec<JoinHandle<()>>,
    is_closing: Arc<AtomicBool>,
    status: Arc<JournalStatus>,
    process: u32,
}

impl Threads {
    fn spawn<T: Send + 'static>(
        &mut self,
        which: JournalThread,
        name: &str,
        mut task: T,
        step: fn(&mut T) -> Duration,
        close: impl FnOnce(T) + Send + 'static,
    ) -> io::Result<()> {
        let is_closing = self.is_closing.clone();
        let thread = thread::Builder::new().name(name.into()).spawn(move || {
            while !is_closing.load(SeqCst) {
                match step(&mut task) {
                    Duration::ZERO => {}
                    Duration::MAX => thread::park(),
                    pause => thread::park_timeout(pause),
                }
            }
            close(task);
        })?;
        _ = self.status.threads[which as usize].set(thread.thread().clone());
        self.all.push(thread);
        Ok(())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        // A forked child has none of them.
        if self.process != std::process::id() {
            return std::mem::forget(std::mem::take(&mut self.all));
        }
        self.is_closing.store(true, SeqCst);
        self.all.iter().for_each(|thread| thread.thread().unpark());
        self.all.drain(..).for_each(|thread| drop(thread.join()));
    }
}
