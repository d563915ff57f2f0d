//! Reading one segment, which may be growing, cut short or damaged. It needs no index: a record can be found
//! from any offset by its mark, so a number is found by bisection.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use spinwire_dataplane::wire::group::FAR;
use zerocopy::FromBytes;

use super::error::{JournalError, cannot};
use super::folder::SegmentName;
use super::format::{HEADER, Header, LONGEST_MESSAGE, MAGIC, RECORD, Record, VERSION};

/// What one read takes: in order, and in a search.
const READ_AHEAD: usize = 128 << 10;
const SEARCH_AHEAD: usize = 8 << 10;

pub struct Segment {
    pub name: SegmentName,
    pub path: PathBuf,
    /// Unless it is damaged or cut short. No record can be read then.
    pub header: Option<Header>,
    /// As last seen. What lies beyond may still be on its way into the file.
    pub len: u64,
    file: File,
    /// The first `filled` bytes are those from `start`.
    buffer: Vec<u8>,
    start: u64,
    filled: usize,
}

impl Segment {
    pub fn open(folder: &Path, name: SegmentName) -> Result<Self, JournalError> {
        let path = name.path(folder);
        let file = File::open(&path).map_err(cannot("open", &path))?;
        let (header, len, buffer, start, filled) = Default::default();
        let mut segment = Self { name, path, header, len, file, buffer, start, filled };
        segment.refresh()?;
        let header = Header::read_from_prefix(segment.bytes(0, HEADER, HEADER)?).ok();
        let header = header
            .map(|it| it.0)
            .filter(|it| it.magic == MAGIC && it.checksum == it.expected_checksum());
        if let Some(version) = header.map(|it| it.version.get()).filter(|&it| it != VERSION) {
            return Err(JournalError::Version { file: segment.path, version });
        }
        segment.header = header.filter(|header| header.first == name.first);
        Ok(segment)
    }

    /// Says whether its length has changed.
    pub fn refresh(&mut self) -> Result<bool, JournalError> {
        let len = self.file.metadata().map_err(cannot("read", &self.path))?.len();
        Ok(std::mem::replace(&mut self.len, len) != len)
    }

    pub fn is_removed(&self) -> bool {
        self.file.metadata().is_ok_and(|it| it.nlink() == 0)
    }

    /// At least `len` bytes from `offset`, unless the file ends first.
    #[inline]
    fn bytes(&mut self, offset: u64, len: usize, ahead: usize) -> Result<&[u8], JournalError> {
        if offset < self.start || offset + len as u64 > self.start + self.filled as u64 {
            self.fill(offset, len.max(ahead))?;
        }
        Ok(&self.buffer[(offset - self.start) as usize..self.filled])
    }

    fn fill(&mut self, offset: u64, len: usize) -> Result<(), JournalError> {
        let len = len.min(self.len.saturating_sub(offset) as usize);
        self.buffer.resize(self.buffer.len().max(len), 0);
        (self.start, self.filled) = (offset, 0);
        while self.filled < len {
            match self.file.read_at(&mut self.buffer[self.filled..len], offset + self.filled as u64)
            {
                Ok(0) => break,
                Ok(count) => self.filled += count,
                Err(error) if error.kind() == std::io::ErrorKind::Interrupted => {}
                Err(error) => return Err(cannot("read", &self.path)(error)),
            }
        }
        Ok(())
    }

    /// The record at `offset`, if it is whole and sound.
    #[inline]
    pub fn record(&mut self, offset: u64) -> Result<Option<Record>, JournalError> {
        self.check(offset, READ_AHEAD)
    }

    #[inline]
    fn check(&mut self, offset: u64, ahead: usize) -> Result<Option<Record>, JournalError> {
        let Some(mark) = self.header.as_ref().map(|header| header.mark) else { return Ok(None) };
        let Ok((record, _)) = Record::read_from_prefix(self.bytes(offset, RECORD, ahead)?) else {
            return Ok(None);
        };
        let size = record.size();
        let is_possible = record.mark == mark
            && (self.name.first..FAR).contains(&record.sequence.get())
            && size <= RECORD + LONGEST_MESSAGE
            && offset + size as u64 <= self.len;
        if !is_possible {
            return Ok(None);
        }
        let checked = self.bytes(offset, size, ahead)?.get(Record::UNCHECKED..size);
        Ok(checked.is_some_and(|it| record.checksum == crc_fast::crc32_iscsi(it)).then_some(record))
    }

    /// That of the record which was read last.
    #[inline]
    pub fn message(&self, offset: u64, record: &Record) -> &[u8] {
        &self.buffer[(offset - self.start) as usize..][RECORD..record.size()]
    }

    /// The first sound record that starts from `offset` on and before `end`, and where it does.
    pub fn find(
        &mut self,
        mut offset: u64,
        end: u64,
    ) -> Result<Option<(u64, Record)>, JournalError> {
        let Some(mark) = self.header.map(|header| header.mark) else { return Ok(None) };
        while offset < end {
            let bytes = self.bytes(offset, RECORD, SEARCH_AHEAD)?;
            if bytes.len() < RECORD {
                break;
            }
            let Some(place) = bytes.array_windows().position(|it| *it == mark) else {
                offset += (bytes.len() - mark.len() + 1) as u64;
                continue;
            };
            offset += place as u64;
            if offset < end
                && let Some(record) = self.check(offset, SEARCH_AHEAD)?
            {
                return Ok(Some((offset, record)));
            }
            offset += 1;
        }
        Ok(None)
    }

    /// The last sound record whose number is at most `sequence`, and where it starts.
    pub fn seek(&mut self, sequence: u64) -> Result<Option<(u64, Record)>, JournalError> {
        let (mut low, mut high, mut best) = (HEADER as u64, self.len, None);
        while low < high {
            let middle = low.midpoint(high);
            match self.find(middle, high)?.filter(|(_, it)| it.sequence.get() <= sequence) {
                Some((offset, record)) => {
                    (low, best) = (offset + record.size() as u64, Some((offset, record)))
                }
                None => high = middle,
            }
        }
        Ok(best)
    }
}
