//! Journals: how they are kept, and reading one.

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::time::Duration;

use spinwire::{Error, JournalError, JournalOptions, JournalReader, Publisher};

use crate::foreign::{required, timeout, unused};
use crate::publisher::spinwire_publisher;
use crate::status::{Refusal, guarded, remember, spinwire_status};
use crate::subscriber::spinwire_subscriber;
use crate::worker::{spinwire_worker, with_worker};

/// Where and how a journal is kept. A field that is zero has its default.
#[repr(C)]
pub struct spinwire_journal_options {
    /// It is made if it is not there.
    pub folder: *const c_char,
    /// The least time from one sync to the next while nobody waits for one: 10 ms by default.
    pub sync_interval_ns: u64,
    /// The oldest segments are removed beyond this size or age. By default everything is kept.
    pub retain_bytes: u64,
    pub retain_ns: u64,
    /// 128 MiB by default.
    pub segment_bytes: u64,
    /// For a publisher: its term, as chosen by an election. By default the journal decides.
    pub term: u32,
    /// For a publisher: subscribers get a message only once it is on disk.
    pub release_only_synced: bool,
    /// For later versions. It must be zero.
    pub reserved: [u64; 4],
}

/// Names one message for good. A program stores it with its state, to go on from there.
#[repr(C)]
pub struct spinwire_bookmark {
    pub sequence: u64,
    /// The epoch of the publisher that first published it.
    pub origin: u64,
}

/// Reads the messages of a journal in order. It takes no lock, and the journal may have a writer.
pub struct spinwire_journal_reader(JournalReader);

/// A message in a journal, or a run of damaged ones. `data` lasts until the next call on the reader.
#[repr(C)]
pub struct spinwire_journal_entry {
    pub sequence: u64,
    /// When it was first stored, since 1970.
    pub time_ns: u64,
    /// The epoch and the term of the publisher that first published it.
    pub origin: u64,
    pub term: u32,
    pub data: *const c_void,
    pub len: usize,
    /// For damage: how many messages from `sequence` on are known to be lost.
    pub missed: u64,
    /// For later versions.
    pub reserved: [u64; 2],
}

unsafe fn path<'a>(folder: *const c_char) -> Result<&'a OsStr, Refusal> {
    required((!folder.is_null()).then_some(()), "folder")?;
    // SAFETY: passed on from the caller.
    Ok(OsStr::from_bytes(unsafe { CStr::from_ptr(folder) }.to_bytes()))
}

pub unsafe fn journal_options(given: &spinwire_journal_options) -> Result<JournalOptions, Refusal> {
    unused(&given.reserved, "journal")?;
    let number = |value| (value != 0).then_some(value).into_iter();
    let time = |value| number(value).map(Duration::from_nanos);
    // SAFETY: passed on from the caller.
    let options = JournalOptions::new(unsafe { path(given.folder) }?);
    let options = time(given.sync_interval_ns).fold(options, JournalOptions::sync_interval);
    let options = number(given.retain_bytes).fold(options, JournalOptions::retain_bytes);
    let options = time(given.retain_ns).fold(options, JournalOptions::retain_for);
    Ok(number(given.segment_bytes).fold(options, JournalOptions::segment_size))
}

/// Gives the number of the last message that the publisher's journal has on disk. SPINWIRE_NONE if it
/// keeps none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_publisher_synced(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(sequence, "sequence")?;
            out.write(worker.synced(Publisher::from_bits(publisher))?.ok_or(Refusal::NONE)?);
            Ok(())
        })
    }
}

/// Has the publisher's journal synced at once, and polls until every message is on disk.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sync_publisher(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    timeout_ns: i64,
) -> spinwire_status {
    let (publisher, timeout) = (Publisher::from_bits(publisher), timeout(timeout_ns));
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |worker| Ok(worker.sync_publisher(publisher, timeout)?)) }
}

/// As spinwire_publisher_synced, for the journal of a subscriber.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_subscriber_synced(
    subscriber: Option<&spinwire_subscriber>,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    guarded(|| {
        let synced = required(subscriber, "subscriber")?.subscriber.synced();
        required(sequence, "sequence")?.write(synced.ok_or(Refusal::NONE)?);
        Ok(())
    })
}

/// Polls until the subscriber's journal has on disk every message that it has delivered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sync_subscriber(
    worker: *mut spinwire_worker,
    subscriber: Option<&spinwire_subscriber>,
    timeout_ns: i64,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let subscriber = &required(subscriber, "subscriber")?.subscriber;
            Ok(worker.sync_subscriber(subscriber, timeout(timeout_ns))?)
        })
    }
}

/// Names the message that the subscriber has just delivered.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_subscriber_bookmark(
    subscriber: Option<&spinwire_subscriber>,
    bookmark: Option<&mut MaybeUninit<spinwire_bookmark>>,
) -> spinwire_status {
    guarded(|| {
        let spinwire::Bookmark { sequence, origin } =
            required(subscriber, "subscriber")?.subscriber.bookmark();
        required(bookmark, "bookmark")?.write(spinwire_bookmark { sequence, origin });
        Ok(())
    })
}

/// Starts reading at the message `from`, or at the first one after it that the journal has.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_open_journal(
    folder: *const c_char,
    from: u64,
    reader: Option<&mut MaybeUninit<Box<spinwire_journal_reader>>>,
) -> spinwire_status {
    guarded(|| {
        let out = required(reader, "reader")?;
        // SAFETY: passed on from the caller.
        let opened = JournalReader::open(unsafe { path(folder) }?, from).map_err(Error::from)?;
        out.write(Box::new(spinwire_journal_reader(opened)));
        Ok(())
    })
}

/// The next message, or SPINWIRE_NONE if there is none yet. SPINWIRE_FAILED is for damage: the entry
/// then has its range and no data, and the next call goes on after it.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_read_journal(
    reader: Option<&mut spinwire_journal_reader>,
    entry: Option<&mut MaybeUninit<spinwire_journal_entry>>,
) -> spinwire_status {
    let mut is_damaged = false;
    let status = guarded(|| {
        let (reader, out) = (required(reader, "reader")?, required(entry, "entry")?);
        let (sequence, time_ns, origin, term, len, missed, reserved) = Default::default();
        let data = std::ptr::null();
        let blank =
            spinwire_journal_entry { sequence, time_ns, origin, term, data, len, missed, reserved };
        out.write(match reader.0.read() {
            Ok(None) => return Err(Refusal::NONE),
            Ok(Some(it)) => spinwire_journal_entry {
                sequence: it.sequence,
                time_ns: it
                    .time
                    .duration_since(std::time::UNIX_EPOCH)
                    .unwrap_or_default()
                    .as_nanos() as u64,
                origin: it.origin,
                term: it.term,
                data: it.data.as_ptr().cast(),
                len: it.data.len(),
                ..blank
            },
            Err(ref error @ JournalError::Damaged { ref missed, .. }) => {
                remember(error);
                is_damaged = true;
                spinwire_journal_entry {
                    sequence: missed.start,
                    missed: missed.end - missed.start,
                    ..blank
                }
            }
            Err(error) => return Err(Error::from(error).into()),
        });
        Ok(())
    });
    if is_damaged { spinwire_status::SPINWIRE_FAILED } else { status }
}

/// Frees a reader, which may be null.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_journal_reader_free(reader: Option<Box<spinwire_journal_reader>>) {
    drop(reader);
}
