//! Reading records from outside. Each is unchecked input, so it is copied and never mapped.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use zerocopy::IntoBytes;

use super::layout::{Frame, Header, MAGIC, VERSION};
use super::{About, Column, Columns, State, folder};
use crate::text::printable;

/// Each is well above what a node writes, and bounds what a made-up record can cost its reader.
const LONGEST_BLOCK: u32 = 128 << 10;
const LONGEST_TEXT: usize = 1024;
const MOST_COLUMNS: usize = 1024;
/// A reader that was held up may find that both blocks changed under it.
const TRIES: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Life {
    Running,
    /// Its process is there, and its control thread has stopped renewing the record.
    Frozen,
    /// Its process ended without closing the node.
    Dead,
}

/// Text in it holds no control character, and the names of its columns are plain and distinct.
#[derive(Clone)]
pub struct Record {
    pub user: String,
    pub life: Life,
    /// Since it was last renewed.
    pub age: Duration,
    pub about: About,
    pub state: State,
}

#[derive(Debug, thiserror::Error)]
#[error("{} is left out: {reason}", path.display())]
pub struct Problem {
    pub path: PathBuf,
    pub reason: io::Error,
}

#[derive(Default)]
pub struct Reading {
    pub records: Vec<Record>,
    pub problems: Vec<Problem>,
}

impl Reading {
    /// The records in a folder: all, or those of one pid with those that its process has open.
    /// The latter are found in any folder, and in a container that has its own pids and files.
    pub fn take(within: &Path, pid: Option<u32>) -> io::Result<Self> {
        let mut reading = Self::default();
        for path in folder::list(within)?.filter(|it| pid.is_none() || folder::pid_in(it) == pid) {
            reading.add(folder::open(&path), path);
        }
        let descriptors = pid.and_then(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
        for link in descriptors.into_iter().flatten().flatten().map(|entry| entry.path()) {
            if link.read_link().is_ok_and(|path| folder::pid_in(&path).is_some()) {
                let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&link);
                reading.add(file, link);
            }
        }
        let mut seen = HashSet::new();
        reading
            .records
            .retain(|record| seen.insert((record.user.clone(), record.about.id.clone())));
        Ok(reading)
    }

    fn add(&mut self, file: io::Result<File>, path: PathBuf) {
        match file.and_then(|file| read(&file)) {
            Ok(record) => self.records.extend(record),
            Err(gone) if gone.kind() == ErrorKind::NotFound => {}
            Err(reason) if reason.raw_os_error() == Some(libc::ELOOP) => {
                self.problems.push(Problem { path, reason: io::Error::other("it is a link") });
            }
            Err(reason) => self.problems.push(Problem { path, reason }),
        }
    }
}

/// The inode of this process's PID namespace, or zero.
pub fn pid_namespace() -> u64 {
    fs::metadata("/proc/self/ns/pid").map_or(0, |namespace| namespace.ino())
}

/// Nothing for the record of a node that is just starting, or has just closed.
fn read(file: &File) -> io::Result<Option<Record>> {
    let found = file.metadata()?;
    if !found.is_file() || found.nlink() > 1 {
        return Err(io::Error::other("it is not a plain file with one name"));
    } else if !folder::is_ours(&found) && found.mode() & libc::S_IRWXO != 0 {
        return Err(io::Error::other("it is another user's and open to all, as no node's is"));
    } else if found.len() == 0 {
        return Ok(None);
    }
    let mut header = Header::default();
    file.read_exact_at(header.as_mut_bytes(), 0).map_err(|_| damaged())?;
    if header.magic == [0; 8] {
        return Ok(None);
    } else if header.magic != MAGIC {
        return Err(io::Error::other("it is not a node's record"));
    } else if header.version != VERSION {
        return Err(io::Error::other(format!(
            "its format is version {}, and this release reads {VERSION}; use the node's release",
            header.version
        )));
    }

    // Before the state is read, so that a dead node's is its last.
    let is_held = folder::is_held(file);
    let [description, first, second] = header.blocks.map(|at| u64::from(at.get()));
    let about: About = parse(&block(file, description).ok_or_else(damaged)?.1)?;
    let newest = || [first, second].into_iter().filter_map(|at| block(file, at)).max();
    let state = parse(&(0..TRIES).find_map(|_| newest()).ok_or_else(damaged)?.1)?;
    let Columns { node, worker, traffic } = &about.columns;
    if ![node, worker, traffic].into_iter().all(|columns| are_plain(columns)) {
        return Err(damaged());
    }

    let found = file.metadata()?;
    let age = folder::age(&found);
    let life = match is_held {
        true if age < folder::FRESH => Life::Running,
        true => Life::Frozen,
        false => Life::Dead,
    };
    let user = uzers::get_user_by_uid(found.uid());
    let user = user.map_or(found.uid().to_string(), |it| it.name().to_string_lossy().into());
    Ok((found.nlink() > 0).then_some(Record { user, life, age, about, state }))
}

/// The serial and the JSON of a block that is whole.
fn block(file: &File, at: u64) -> Option<(u64, Vec<u8>)> {
    let mut frame = Frame::default();
    file.read_exact_at(frame.as_mut_bytes(), at).ok()?;
    let mut json = vec![0; Some(frame.len.get()).filter(|len| *len <= LONGEST_BLOCK)? as usize];
    file.read_exact_at(&mut json, at + size_of::<Frame>() as u64).ok()?;
    frame.fits(&json).then_some((frame.serial.get(), json))
}

fn parse<T: DeserializeOwned>(json: &[u8]) -> io::Result<T> {
    let mut value = serde_json::from_slice(json).map_err(|_| damaged())?;
    disarm(&mut value);
    serde_json::from_value(value).map_err(|_| damaged())
}

/// Takes out of all text whatever could steer a terminal or start a line.
fn disarm(value: &mut Value) {
    match value {
        Value::String(text) => *text = printable(text, LONGEST_TEXT),
        Value::Array(items) => items.iter_mut().for_each(disarm),
        Value::Object(fields) => fields.values_mut().for_each(disarm),
        _ => {}
    }
}

fn are_plain(columns: &[Column]) -> bool {
    let is_plain = |byte: u8| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
    let mut seen = HashSet::new();
    columns.len() <= MOST_COLUMNS
        && columns.iter().all(|it| it.name.bytes().all(is_plain) && seen.insert(&it.name))
}

fn damaged() -> io::Error {
    io::Error::other("it is damaged; once its node has ended, `spinwire stat --clear` removes it")
}
