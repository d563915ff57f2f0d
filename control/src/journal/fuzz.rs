//! The reader and the recovery, on any bytes.

use std::fs;

use zerocopy::{FromBytes, IntoBytes};

use super::appender::Appender;
use super::folder::SegmentName;
use super::format::{HEADER, Header, MAGIC, RECORD, Record, VERSION};
use super::{JournalError, JournalReader};

/// The first byte says where to start and how to cut the rest into two segments. Checksums are mended,
/// or nothing would get past them.
pub fn fuzz(bytes: &[u8]) {
    let Some((&how, bytes)) = bytes.split_first() else { return };
    let folder = tempfile::tempdir_in("/dev/shm").expect("a folder");
    let (front, back) = bytes.split_at(bytes.len() * usize::from(how & 7) / 7);
    for (serial, part) in [front, back].into_iter().enumerate().filter(|(_, part)| !part.is_empty())
    {
        let mut part = part.to_vec();
        let name = SegmentName { first: mend(&mut part).unwrap_or(1), serial: serial as u64 };
        fs::write(name.path(folder.path()), part).expect("room");
    }
    let read = |from| {
        let Ok(mut reader) = JournalReader::open(folder.path(), from) else { return };
        let (mut next, mut steps) = (from, 0);
        loop {
            match reader.read() {
                Ok(Some(entry)) => {
                    assert!(std::mem::replace(&mut next, entry.sequence + 1) <= entry.sequence)
                }
                Err(JournalError::Damaged { missed, .. }) => assert!(missed.start <= missed.end),
                _ => break,
            }
            steps += 1;
            assert!(steps <= bytes.len() + 2, "the reader goes round");
        }
    };
    read(u64::from(how >> 3));
    drop(Appender::open(folder.path()));
    read(0);
}

/// Gives the segment's first number.
fn mend(segment: &mut [u8]) -> Option<u64> {
    let (header, _) = Header::mut_from_prefix(segment).ok()?;
    (header.magic, header.version) = (MAGIC, VERSION.into());
    header.first = (header.first.get() % 64 + 1).into();
    header.checksum = header.expected_checksum().into();
    let (header, mut offset) = (*header, HEADER);
    while let Ok((mut record, _)) = Record::read_from_prefix(&segment[offset..]) {
        // An odd time leaves it as it is.
        if record.time.get().is_multiple_of(2) {
            record.len = if record.is_message() { record.len % 64 } else { record.len };
            (record.mark, record.sequence) = (header.mark, record.sequence % 128);
            let Some(whole) = segment.get_mut(offset..offset + record.size()) else { break };
            whole[..RECORD].copy_from_slice(record.as_bytes());
            record.checksum = crc_fast::crc32_iscsi(&whole[Record::UNCHECKED..]).into();
            whole[..RECORD].copy_from_slice(record.as_bytes());
            offset += record.size() - RECORD;
        }
        offset += RECORD;
    }
    Some(header.first.get())
}
