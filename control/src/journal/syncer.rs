//! Syncs what has been written, and removes old segments.

use std::fs::{self, File};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use spinwire_dataplane::base::{Cause, new_failure};
use spinwire_dataplane::link::shm::Waker;
use spinwire_dataplane::multicast::JournalStatus;

use super::error::{JournalError, cannot};
use super::{JournalOptions, folder};
use crate::notices::Notices;
use crate::sync::lock;

const PRUNE_EVERY: Duration = Duration::from_millis(250);

/// What the writer and the syncer share.
pub struct Disk {
    pub options: JournalOptions,
    pub status: Arc<JournalStatus>,
    pub waker: Waker,
    pub notices: Notices,
    /// Whether the worker is woken after each sync, to acknowledge it.
    pub is_recording: bool,
    /// The latest segment. The lock is held while it is synced, since the kernel tells of a failure only once.
    pub file: Mutex<Option<Arc<File>>>,
}

impl Disk {
    /// Says whether all that had been written is on disk.
    pub fn sync(&self) -> bool {
        let (file, status) = (lock(&self.file), &self.status);
        let written = status.written.load(SeqCst);
        match file.as_ref().map_or(Ok(()), |file| file.sync_data()) {
            _ if status.failure.get().is_some() => {}
            Ok(()) => status.synced.store(written, SeqCst),
            // The pages may have been dropped, so a second try could succeed in vain.
            Err(error) => self.fail(cannot("sync", &self.options.folder)(error)),
        }
        if status.wants_sync.swap(false, SeqCst) || self.is_recording {
            self.waker.wake();
        }
        status.failure.get().is_none()
    }

    pub fn fail(&self, why: impl ToString) {
        _ = self.status.failure.set(new_failure(Cause::Storage, why.to_string()));
        self.waker.wake();
    }

    pub fn notice(&self, text: String) {
        self.notices.add(text);
    }

    pub fn stall(&self, why: String) {
        // A recorder has no events, and makes the notice itself.
        if !self.is_recording {
            self.notice(why.clone());
        }
        self.status.stalls.push(new_failure(Cause::Storage, why));
        self.waker.wake();
    }
}

pub struct Syncer {
    disk: Arc<Disk>,
    synced_at: Instant,
    /// When it last looked for old segments, and the file that was the latest then.
    pruned: (Instant, Option<Arc<File>>),
}

impl Syncer {
    pub fn new(disk: Arc<Disk>) -> Self {
        let now = Instant::now();
        Self { disk, synced_at: now, pruned: (now, None) }
    }

    /// Returns how long it can wait to be woken.
    pub fn step(&mut self) -> Duration {
        let Disk { status, options, .. } = &*self.disk.clone();
        let mut pause = Duration::MAX;
        if status.written.load(SeqCst) > status.synced.load(SeqCst)
            && status.failure.get().is_none()
        {
            pause = options.sync_interval.saturating_sub(self.synced_at.elapsed());
            if pause.is_zero() || status.wants_sync.load(SeqCst) {
                (self.synced_at, pause) = (Instant::now(), Duration::ZERO);
                self.disk.sync();
            }
        }
        if options.retain_bytes.is_some() || options.retain_for.is_some() {
            self.prune_if_due();
            pause = pause.min(PRUNE_EVERY);
        }
        pause
    }

    pub fn prune_if_due(&mut self) {
        let latest = lock(&self.disk.file).clone();
        let has_rolled =
            latest.as_ref().map(Arc::as_ptr) != self.pruned.1.as_ref().map(Arc::as_ptr);
        if has_rolled
            || self.disk.options.retain_for.is_some() && self.pruned.0.elapsed() >= PRUNE_EVERY
        {
            self.pruned = (Instant::now(), latest);
            prune(&self.disk.options, &self.disk.status.oldest)
                .unwrap_or_else(|error| self.disk.notice(format!("an old segment stays: {error}")));
        }
    }
}

/// The latest segment stays, since it has the numbering.
pub fn prune(options: &JournalOptions, oldest: &AtomicU64) -> Result<(), JournalError> {
    let JournalOptions { folder, retain_bytes, retain_for, .. } = options;
    if retain_bytes.is_none() && retain_for.is_none() {
        return Ok(());
    }
    let names = folder::all(folder)?;
    let about = |name: &folder::SegmentName| fs::metadata(name.path(folder)).ok();
    let sizes = retain_bytes.iter().flat_map(|_| names.iter().filter_map(about));
    let mut total: u64 = sizes.map(|it| it.len()).sum();
    for [name, next] in names.array_windows() {
        let Some(file) = about(name) else { continue };
        let age = file.modified().ok().and_then(|time| time.elapsed().ok());
        let is_old = retain_for.is_some_and(|most| age > Some(most));
        if !is_old && retain_bytes.is_none_or(|most| total <= most) {
            break;
        }
        oldest.store(next.first, Relaxed);
        let path = name.path(folder);
        fs::remove_file(&path).map_err(cannot("remove", &path))?;
        total = total.saturating_sub(file.len());
    }
    Ok(())
}
