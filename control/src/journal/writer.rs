//! Copies messages from a publisher's history, or from a subscriber's ring, into the files.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};
use std::time::{Duration, Instant, SystemTime};

use spinwire_dataplane::link::shm::{BroadcastReader, ByteRing, ControlBlock, Read};
use spinwire_dataplane::multicast::{FrameReader, JournalThread};
use spinwire_dataplane::wire::group::{Entry, Point};
use spinwire_dataplane::wire::journal::{Frame, Term};

use super::appender::Appender;
use super::error::JournalError;
use super::format::Header;
use super::syncer::Disk;
use crate::sync::lock;

/// What one write takes, at most. It stays in the core's own cache.
const BATCH: usize = 256 << 10;
/// While messages come, it looks this often, so that the publisher need not wake it.
const LOOK_EVERY: Duration = Duration::from_millis(1);
const LIVELY: Duration = Duration::from_millis(100);
const LONGEST_SLEEP: Duration = Duration::from_millis(1000);
const RETRY_EVERY: Duration = Duration::from_millis(50);

pub enum Source {
    History { ring: BroadcastReader, control: ControlBlock, at: Point, origin: (Term, u64) },
    Recording { ring: ByteRing, frames: FrameReader },
}

impl Source {
    /// Puts the next message at the start of `body`.
    #[inline]
    fn next(&mut self, body: &mut Vec<u8>) -> Result<Option<Frame>, &'static str> {
        fn room<'a>(body: &'a mut Vec<u8>, len: &mut usize) -> impl FnOnce(usize) -> &'a mut [u8] {
            move |wanted| {
                *len = wanted;
                body.resize(body.len().max(wanted), 0);
                &mut body[..wanted]
            }
        }
        let mut len = 0;
        match self {
            Self::Recording { ring, frames } => Ok(frames.read_ring(ring, room(body, &mut len))),
            Self::History { ring, control, at, origin } => {
                let mut read = ring.read(control, at.position, 0, room(body, &mut len));
                if let Read::Corrupt = read {
                    read = ring.read(control, at.position, Entry::TIMED, room(body, &mut len));
                    // A record has the time at which it was stored instead.
                    len = len.saturating_sub(Entry::TIME);
                }
                match read {
                    Read::Message(stride) => {
                        *at = Point { position: at.position + stride, sequence: at.sequence + 1 };
                        Ok(Some(Frame::new(Frame::MESSAGE, at.sequence - 1, len, *origin)))
                    }
                    Read::Empty | Read::Halted => Ok(None),
                    Read::Corrupt => {
                        Err("the history holds what is no message; restart the publisher")
                    }
                }
            }
        }
    }

    fn position(&self) -> u64 {
        match self {
            Self::History { at, .. } => at.position,
            Self::Recording { frames, .. } => frames.at,
        }
    }
}

pub struct Writer {
    appender: Appender,
    source: Source,
    disk: Arc<Disk>,
    /// What has been read, and waits for a new segment.
    pending: Option<Frame>,
    body: Vec<u8>,
    busy_at: Instant,
}

fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |since| since.as_nanos() as u64)
}

impl Writer {
    pub fn new(appender: Appender, source: Source, disk: Arc<Disk>) -> Self {
        Self { appender, source, disk, pending: None, body: Vec::new(), busy_at: Instant::now() }
    }

    /// Returns how long it can wait to be woken.
    pub fn step(&mut self) -> Duration {
        let (disk, before) = (self.disk.clone(), self.source.position());
        if disk.status.failure.get().is_some() {
            return Duration::MAX;
        }
        let outcome = self.copy();
        if !disk.status.is_stalled.swap(outcome.is_err(), Relaxed)
            && let Err(error) = &outcome
        {
            disk.stall(format!("the journal waits, and tries again: {error}"));
        }
        match outcome {
            Err(_) => RETRY_EVERY,
            Ok(is_full) => {
                if self.source.position() != before {
                    self.busy_at = Instant::now();
                    disk.status.is_asleep.store(false, Relaxed);
                }
                if is_full { Duration::ZERO } else { self.rest() }
            }
        }
    }

    fn rest(&mut self) -> Duration {
        if self.busy_at.elapsed() < LIVELY {
            return LOOK_EVERY;
        }
        // The publisher has no fence between a message and its look at this, so one more look follows.
        let was_asleep = self.disk.status.is_asleep.swap(true, SeqCst);
        if let Source::History { control, .. } = &self.source {
            control.set_sleepers(true);
        }
        if was_asleep { LONGEST_SLEEP } else { LOOK_EVERY }
    }

    /// Says whether there may well be more at once.
    fn copy(&mut self) -> Result<bool, JournalError> {
        self.write()?;
        let (options, header) = (&self.disk.options, self.appender.header);
        let (full, ripe) = (options.full_segment(), options.retain_for.map(|age| age / 4));
        let is_ripe =
            ripe.is_some_and(|ripe| self.appender.begun_at.is_some_and(|it| it.elapsed() > ripe));
        match self.pending {
            Some(frame) if frame.kind == Frame::JOINED => {
                let name = self.body[..frame.len.get() as usize].to_vec();
                self.roll(frame.origin(), &name, frame.sequence.get())?;
                self.pending = None;
            }
            Some(frame) => self.roll(frame.origin(), &header.name, 0)?,
            // Or the last messages of a feed that has fallen silent would stay for good.
            None if is_ripe && self.appender.has_messages_in_segment() => {
                self.roll(header.origin(), &header.name, 0)?
            }
            None => {}
        }

        let (time, origin, before) = (now(), self.appender.header.origin(), self.source.position());
        while self.appender.unwritten() < BATCH {
            let next = self
                .pending
                .take()
                .map_or_else(|| self.source.next(&mut self.body), |it| Ok(Some(it)));
            let Ok(Some(frame)) = next.inspect_err(|why| self.disk.fail(why)) else { break };
            if frame.kind != Frame::MESSAGE
                || frame.origin() != origin
                || self.appender.size() >= full
            {
                self.pending = Some(frame);
                break;
            }
            let time = if frame.time == 0 { time } else { frame.time.get() };
            self.appender.append(
                frame.sequence.get(),
                time,
                &self.body[..frame.len.get() as usize],
            );
        }
        let status = &self.disk.status;
        status.copied.store(self.source.position(), Release);
        if self.source.position() != before && status.wants_room.swap(false, SeqCst) {
            self.disk.waker.wake();
        }
        let is_full = self.appender.unwritten() >= BATCH || self.pending.is_some();
        self.write().map(|()| is_full)
    }

    fn write(&mut self) -> Result<(), JournalError> {
        self.appender.write()?;
        let status = &self.disk.status;
        let before = status.written.swap(self.appender.next, SeqCst);
        // Otherwise the syncer knows that it has work.
        let is_awaited = || status.synced.load(SeqCst) >= before || status.wants_sync.load(SeqCst);
        if before != self.appender.next && is_awaited() {
            status.wake(JournalThread::Syncer);
        }
        Ok(())
    }

    fn roll(&mut self, origin: (Term, u64), name: &[u8], first: u64) -> Result<(), JournalError> {
        if self.disk.sync() {
            let flags = if self.disk.is_recording { Header::RECORDED } else { 0 };
            self.appender.begin(origin, name, flags, first)?;
            lock(&self.disk.file).clone_from(&self.appender.file);
            self.disk.status.wake(JournalThread::Syncer);
        }
        Ok(())
    }

    /// Stores what is left, as far as the disk takes it.
    pub fn close(&mut self) {
        loop {
            let before = self.source.position();
            let is_full = self.disk.status.failure.get().is_none()
                && self.copy().is_ok_and(|is_full| is_full);
            if !is_full && self.source.position() == before {
                break;
            }
        }
        if self.disk.status.failure.get().is_none() {
            self.appender.append_closing(now());
            _ = self.write();
            self.disk.sync();
        }
    }
}
