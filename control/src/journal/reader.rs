//! Reading a journal from any number on, also while it is written.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use spinwire_dataplane::wire::group::name_from;
use spinwire_dataplane::wire::journal::{Frame, Term};

use super::error::JournalError;
use super::folder::{self, SegmentName};
use super::format::{HEADER, Record};
use super::segment::Segment;

/// A message in a journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct JournalEntry<'a> {
    /// Its number. One is skipped where a recorder had a gap, or where old segments are gone.
    pub sequence: u64,
    /// When it was first stored, which is within about a millisecond of when it was published.
    pub time: SystemTime,
    /// The term of the publisher that first published it, or zero if that had no journal.
    pub term: u32,
    /// That publisher's epoch, as in a [`Bookmark`](spinwire_dataplane::multicast::Bookmark).
    pub origin: u64,
    /// Its bytes.
    pub data: &'a [u8],
}

/// Reads the messages of a journal in order. It takes no lock, and the journal may have a writer.
pub struct JournalReader {
    folder: PathBuf,
    segment: Segment,
    /// Where the next record starts, and the lowest number that it can have.
    offset: u64,
    next: u64,
    /// Messages before this one are passed over.
    from: u64,
    /// The one that was read last, which ends at `offset`.
    record: Record,
}

impl JournalReader {
    /// Starts at the message `from`, or at the first one after it that the journal has.
    pub fn open(folder: impl AsRef<Path>, from: u64) -> Result<Self, JournalError> {
        let folder = folder.as_ref();
        let choose = || match folder::last(folder, |name| name.first <= from)? {
            None => folder::first(folder, |_| true),
            name => Ok(name),
        };
        let mut segment =
            open_chosen(folder, choose)?.ok_or_else(|| JournalError::Empty(folder.into()))?;
        let start = (HEADER as u64, segment.name.first);
        let (offset, next) = segment.seek(from)?.map_or(start, |(at, it)| (at, it.sequence.get()));
        Ok(Self { folder: folder.into(), segment, offset, next, from, record: Record::default() })
    }

    /// The next message, or nothing if there is none yet. After [`JournalError::Damaged`], it goes on with
    /// what follows the damage.
    pub fn read(&mut self) -> Result<Option<JournalEntry<'_>>, JournalError> {
        Ok(self.advance()?.then(|| {
            let (frame, data) = self.current();
            let time = SystemTime::UNIX_EPOCH + Duration::from_nanos(frame.time.get());
            let (term, origin) = frame.origin();
            JournalEntry { sequence: frame.sequence.get(), time, term: term.number(), origin, data }
        }))
    }

    /// The name of the feed's publisher, unless the segment that is being read has lost it.
    pub fn name(&self) -> Option<String> {
        self.segment.header.map(|header| name_from(&header.name).to_string())
    }

    /// The highest term that the journal had seen by the segment that is being read.
    pub fn term(&self) -> u32 {
        self.segment.header.map_or(0, |header| Term(header.highest_term.get()).number())
    }

    #[inline]
    pub(super) fn sequence(&self) -> u64 {
        self.record.sequence.get()
    }

    /// The message that was last [advanced](Self::advance) to.
    #[inline]
    pub(super) fn current(&self) -> (Frame, &[u8]) {
        let Self { record, segment, .. } = self;
        let data = segment.message(self.offset - record.size() as u64, record);
        let origin = segment.header.as_ref().map(|it| it.origin()).unwrap_or_default();
        let frame = Frame::new(Frame::MESSAGE, record.sequence.get(), data.len(), origin);
        (Frame { time: record.time, ..frame }, data)
    }

    /// Says whether there is another message.
    #[inline]
    pub(super) fn advance(&mut self) -> Result<bool, JournalError> {
        loop {
            match self.segment.record(self.offset)?.filter(|it| it.sequence.get() >= self.next) {
                Some(record) => {
                    (self.offset, self.next) = (self.offset + record.size() as u64, record.next());
                    if record.is_message() && record.sequence.get() >= self.from {
                        self.record = record;
                        return Ok(true);
                    }
                }
                None if self.move_on()? => {}
                None => return Ok(false),
            }
        }
    }

    /// There is no record at the offset. Says whether there is another place to look.
    #[cold]
    fn move_on(&mut self) -> Result<bool, JournalError> {
        let (file, offset, mut search) = (self.segment.path.clone(), self.offset, self.offset + 1);
        while let Some((found, record)) = self.segment.find(search, u64::MAX)? {
            if record.sequence.get() >= self.next {
                self.offset = found;
                return self.lose(file, offset, record.sequence.get());
            }
            search = found + 1;
        }
        // In this order: once there is a later segment, this one is complete.
        let name = self.segment.name;
        let later = open_chosen(&self.folder, || folder::first(&self.folder, |it| it > name))?;
        if self.segment.refresh()? {
            return Ok(true);
        }
        let has_rest = offset < self.segment.len || self.segment.header.is_none();
        let Some(later) = later else {
            // What follows the last whole record is a torn write, or one that is under way.
            let end = self.segment.len.max(HEADER as u64);
            if self.segment.header.is_none() && offset <= end {
                self.offset = end + 1;
                return Err(JournalError::Damaged {
                    file,
                    offset: 0,
                    missed: self.next..self.next,
                });
            }
            return Ok(false);
        };
        let is_missing = later.name.first > self.next && !self.segment.is_removed();
        let offset = if self.segment.header.is_some() { offset } else { 0 };
        (self.segment, self.offset) = (later, HEADER as u64);
        if has_rest || is_missing {
            return self.lose(file, offset, self.segment.name.first);
        }
        self.next = self.next.max(self.segment.name.first);
        Ok(true)
    }

    /// Tells of damage that ends before the message `until`, unless it is all before those wanted.
    fn lose(&mut self, file: PathBuf, offset: u64, until: u64) -> Result<bool, JournalError> {
        let (first, until) = (self.next, until.max(self.next));
        self.next = until;
        if first < self.from && until <= self.from {
            return Ok(true);
        }
        Err(JournalError::Damaged { file, offset, missed: first.max(self.from)..until })
    }
}

/// Chooses again if the segment is removed meanwhile.
fn open_chosen(
    folder: &Path,
    choose: impl Fn() -> Result<Option<SegmentName>, JournalError>,
) -> Result<Option<Segment>, JournalError> {
    let mut gone = None;
    while let Some(name) = choose()? {
        match Segment::open(folder, name) {
            Err(JournalError::Io { error, .. })
                if error.kind() == ErrorKind::NotFound && gone.replace(name) != Some(name) => {}
            opened => return opened.map(Some),
        }
    }
    Ok(None)
}

impl std::fmt::Debug for JournalReader {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("JournalReader")
            .field("folder", &self.folder)
            .finish_non_exhaustive()
    }
}
