//! Opening a journal for a publisher, or for a subscriber that records.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use spinwire_dataplane::link::shm::{BroadcastReader, ByteRing, ControlBlock, Waker};
use spinwire_dataplane::multicast::{
    FrameReader, History, JournalGuard, JournalStatus, PublisherJournal, Recorder, Start,
};
use spinwire_dataplane::wire::group::Point;
use spinwire_dataplane::wire::journal::Term;

use super::appender::Appender;
use super::format::Header;
use super::syncer::{Disk, prune};
use super::writer::{Source, Writer};
use super::{JournalError, JournalOptions, Tasks, folder};
use crate::Error;
use crate::notices::Notices;

/// One that is locked and recovered, and has yet to be given its messages.
pub struct Journal {
    appender: Appender,
    options: JournalOptions,
    pub(crate) notices: Notices,
}

impl Journal {
    pub fn open(options: &JournalOptions) -> Result<Self, Error> {
        options.check()?;
        let appender = Appender::open(&options.folder)?;
        let mut options = options.clone();
        options.folder.clone_from(&appender.folder);
        Ok(Self { appender, options, notices: Notices::default() })
    }

    /// The name that its publisher has to have, if it has had one.
    pub fn name(&self, given: Option<&str>) -> Result<Option<Arc<str>>, JournalError> {
        match self.appender.feed_name() {
            Some(name) if given.is_some_and(|given| *given != *name) => {
                Err(JournalError::OtherName {
                    folder: self.options.folder.clone(),
                    name: name.to_string(),
                })
            }
            name => Ok(name),
        }
    }

    /// A publisher that was the last to write it restarts in its term, and any other takes over in the next.
    fn next_term(&self, given: Option<u32>) -> Result<Term, JournalError> {
        let header = &self.appender.header;
        let highest = Term(header.highest_term.get());
        let is_restart = highest != Term::NONE && header.flags.get() & Header::RECORDED == 0;
        let least = highest.number().checked_add((!is_restart).into());
        match given.or(least).filter(|&number| least.is_some_and(|least| number >= least)) {
            Some(number) => Ok(Term::numbered(number).max(Term(highest.0.saturating_add(1)))),
            None => Err(JournalError::OldTerm {
                folder: self.options.folder.clone(),
                seen: highest.number(),
            }),
        }
    }

    /// Begins a publisher's term, and has `history` carry on the numbers. `files` are those of that, or of
    /// `staging` if only what is synced is to be released. `start` runs the tasks.
    pub fn publish(
        mut self,
        (name, epoch, term): (&str, u64, Option<u32>),
        (history, files): (&mut History, &[OwnedFd; 2]),
        mut staging: Option<History>,
        waker: Waker,
        start: impl FnOnce(Tasks) -> Result<JournalGuard, Error>,
    ) -> Result<PublisherJournal, Error> {
        let term = self.next_term(term)?;
        let ring = BroadcastReader::open(&files[0], false).map_err(Error::memory)?;
        let control = ControlBlock::open(&files[1], false).map_err(Error::memory)?;
        // First, since the disk may be full. The syncer tells of a segment that cannot be removed.
        _ = prune(&self.options, &0.into());
        self.appender.begin((term, epoch), name.as_bytes(), 0, Point::FIRST.sequence)?;
        if staging.is_some() {
            self.options.sync_interval = Duration::ZERO;
        }
        let at = Point { position: 0, sequence: self.appender.next };
        let (tasks, status) =
            self.into_tasks(Source::History { ring, control, at, origin: (term, epoch) }, waker)?;
        for history in staging.iter_mut().chain([history]) {
            history.start_at(at.sequence, status.oldest.load(SeqCst));
        }
        Ok(PublisherJournal { term, status, staging, guard: start(tasks)? })
    }

    /// Where its subscriber has to start, unless it is empty.
    pub fn start(&self) -> Option<Start> {
        let next = (self.appender.next != 0).then_some(Start::Sequence(self.appender.next));
        self.appender.last().map(Start::After).or(next)
    }

    pub fn record(
        self,
        waker: Waker,
        start: impl FnOnce(Tasks) -> Result<JournalGuard, Error>,
    ) -> Result<Recorder, Error> {
        let (ring, _) = ByteRing::create().map_err(Error::memory)?;
        let (name, last) = (self.appender.feed_name(), self.appender.last());
        let source = Source::Recording { ring: ring.clone(), frames: FrameReader::default() };
        let (tasks, status) = self.into_tasks(source, waker)?;
        Ok(Recorder::new((status, start(tasks)?), ring, name, last))
    }

    fn into_tasks(
        self,
        source: Source,
        waker: Waker,
    ) -> Result<(Tasks, Arc<JournalStatus>), JournalError> {
        let Self { appender, options, notices } = self;
        let oldest = folder::first(&options.folder, |_| true)?.map_or(0, |name| name.first);
        let (written, synced) = (appender.next.into(), appender.next.into());
        let status = Arc::new(JournalStatus {
            written,
            synced,
            oldest: oldest.into(),
            ..Default::default()
        });
        let (file, is_recording) =
            (Mutex::new(appender.file.clone()), matches!(source, Source::Recording { .. }));
        let disk =
            Arc::new(Disk { options, status: status.clone(), waker, notices, is_recording, file });
        Ok((Tasks::new(Writer::new(appender, source, disk.clone()), disk), status))
    }
}
