//! The one writer of a journal's files: its lock, what it makes of a crash, and its segments.
//!
//! Each call that fails can be tried again.

use std::fs::{self, DirBuilder, File, OpenOptions, TryLockError};
use std::io::Write;
use std::os::fd::AsFd;
use std::os::unix::fs::{DirBuilderExt, FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

use spinwire_dataplane::multicast::Bookmark;
use spinwire_dataplane::wire::group::{LONGEST_NAME, name_from};
use spinwire_dataplane::wire::journal::Term;
use zerocopy::{FromZeros, IntoBytes};

use super::error::{JournalError, cannot};
use super::folder::{self, SegmentName};
use super::format::{HEADER, Header, MAGIC, Record, VERSION};
use super::segment::Segment;
use crate::fork::ClosedOnFork;

/// A segment has this name until its header is on disk.
const UNFINISHED: &str = "new-segment";

pub struct Appender {
    pub folder: PathBuf,
    // Before the folder, whose lock a forked child must not keep.
    _fork: ClosedOnFork,
    locked: File,
    /// The latest segment. Its header is zeros if there is none.
    pub header: Header,
    name: Option<SegmentName>,
    pub file: Option<Arc<File>>,
    /// When we began it, if we did.
    pub begun_at: Option<Instant>,
    /// Its length, and the records that are yet to follow.
    len: u64,
    unwritten: Vec<u8>,
    /// The number after the last message, or zero if there is no segment.
    pub next: u64,
}

impl Appender {
    /// Cuts off a torn write. Nothing can be appended until a segment has been [begun](Self::begin).
    pub fn open(folder: &Path) -> Result<Self, JournalError> {
        // The program may change its working folder.
        let folder = std::path::absolute(folder).map_err(cannot("find", folder))?;
        make(&folder).map_err(cannot("make the folder", &folder))?;
        let locked = File::open(&folder).map_err(cannot("open", &folder))?;
        let fork = ClosedOnFork::new([locked.as_fd()].into_iter());
        locked.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => JournalError::Locked(folder.clone()),
            TryLockError::Error(error) => cannot("lock", &folder)(error),
        })?;
        let (name, file, begun_at, len, unwritten, next) = Default::default();
        let header = Header::new_zeroed();
        let mut appender = Self {
            folder,
            _fork: fork,
            locked,
            header,
            name,
            file,
            begun_at,
            len,
            unwritten,
            next,
        };
        appender.recover()?;
        Ok(appender)
    }

    fn recover(&mut self) -> Result<(), JournalError> {
        let Some(name) = folder::last(&self.folder, |_| true)? else { return Ok(()) };
        let mut segment = Segment::open(&self.folder, name)?;
        let Some(header) = segment.header else {
            let missed = name.first..name.first;
            return Err(JournalError::Damaged { file: segment.path, offset: 0, missed });
        };
        let last = segment.seek(u64::MAX)?;
        let end = |(offset, record): (u64, Record)| (offset + record.size() as u64, record.next());
        (self.len, self.next) = last.map_or((HEADER as u64, name.first), end);
        let file = OpenOptions::new().write(true).open(&segment.path).and_then(|file| {
            if segment.len > self.len {
                file.set_len(self.len)?;
            }
            file.sync_data().map(|()| file)
        });
        self.file = Some(file.map_err(cannot("write", &segment.path))?.into());
        (self.header, self.name) = (header, Some(name));
        Ok(())
    }

    pub fn feed_name(&self) -> Option<Arc<str>> {
        self.name.map(|_| name_from(&self.header.name))
    }

    pub fn has_messages_in_segment(&self) -> bool {
        self.next > self.header.first.get()
    }

    pub fn last(&self) -> Option<Bookmark> {
        let Header { epoch, previous_epoch, .. } = self.header;
        let origin = if self.has_messages_in_segment() { epoch } else { previous_epoch }.get();
        (origin != 0).then(|| Bookmark { sequence: self.next - 1, origin })
    }

    /// That of the latest segment, with what is yet to be written.
    #[inline]
    pub fn size(&self) -> u64 {
        self.len + self.unwritten.len() as u64
    }

    #[inline]
    pub fn unwritten(&self) -> usize {
        self.unwritten.len()
    }

    /// Begins a segment. The last must be on disk, so that no crash leaves a hole. `first` is for a journal
    /// that has none.
    pub fn begin(
        &mut self,
        (term, epoch): (Term, u64),
        name: &[u8],
        flags: u32,
        first: u64,
    ) -> Result<(), JournalError> {
        let first = if self.next == 0 { first } else { self.next };
        let mut header = Header {
            magic: MAGIC,
            checksum: 0.into(),
            version: VERSION.into(),
            mark: crate::key::random().map_err(cannot("draw a mark for", &self.folder))?,
            flags: flags.into(),
            first: first.into(),
            term: term.0.into(),
            epoch: epoch.into(),
            highest_term: term.0.max(self.header.highest_term.get()).into(),
            previous_epoch: self.last().map_or(0, |last| last.origin).into(),
            name: [0; LONGEST_NAME],
        };
        header.name.iter_mut().zip(name).for_each(|(to, from)| *to = *from);
        header.checksum = header.expected_checksum().into();
        let name = SegmentName { first, serial: self.name.map_or(1, |last| last.serial + 1) };
        let (unfinished, path) = (self.folder.join(UNFINISHED), name.path(&self.folder));
        _ = fs::remove_file(&unfinished);
        let file = OpenOptions::new().write(true).create_new(true).mode(0o600).open(&unfinished);
        let file = file.and_then(|mut file| {
            file.write_all(header.as_bytes())?;
            file.sync_data()?;
            fs::rename(&unfinished, &path)?;
            self.locked.sync_all().map(|()| file)
        });
        self.file = Some(file.map_err(cannot("write", &path))?.into());
        (self.header, self.name, self.begun_at) = (header, Some(name), Some(Instant::now()));
        (self.len, self.next) = (HEADER as u64, first);
        Ok(())
    }

    #[inline]
    pub fn append(&mut self, sequence: u64, time: u64, message: &[u8]) {
        self.add(message.len() as u32, sequence, time, message);
        self.next = sequence + 1;
    }

    pub fn append_closing(&mut self, time: u64) {
        if self.begun_at.is_some() {
            self.add(Record::CLOSING, self.next, time, &[]);
        }
    }

    #[inline]
    fn add(&mut self, len: u32, sequence: u64, time: u64, message: &[u8]) {
        let (len, sequence, time) = (len.into(), sequence.into(), time.into());
        let record = Record { mark: self.header.mark, checksum: 0.into(), len, sequence, time };
        let start = self.unwritten.len();
        self.unwritten.extend_from_slice(record.as_bytes());
        self.unwritten.extend_from_slice(message);
        let (unchecked, checked) = self.unwritten[start..].split_at_mut(Record::UNCHECKED);
        unchecked[record.mark.len()..]
            .copy_from_slice(&crc_fast::crc32_iscsi(checked).to_le_bytes());
    }

    pub fn write(&mut self) -> Result<(), JournalError> {
        if let (Some(file), Some(name), false) = (&self.file, self.name, self.unwritten.is_empty())
        {
            let written = file.write_all_at(&self.unwritten, self.len);
            written.map_err(|error| cannot("write", &name.path(&self.folder))(error))?;
            self.len = self.size();
            self.unwritten.clear();
        }
        Ok(())
    }
}

/// Makes the folders that are missing, so that they outlast a crash.
fn make(folder: &Path) -> std::io::Result<()> {
    let missing = folder.ancestors().take_while(|it| !it.exists()).count();
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    folder.ancestors().skip(1).take(missing).try_for_each(|parent| File::open(parent)?.sync_all())
}
