//! What can be wrong with a journal.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::format::VERSION;

/// Why a journal cannot be opened, read or written. The text names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum JournalError {
    /// A file or the folder cannot be used.
    #[error("cannot {action} {}: {error}; check the path, its owner and its disk", path.display())]
    #[non_exhaustive]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        path: PathBuf,
        /// The cause.
        error: io::Error,
    },
    /// The folder has no segment file.
    #[error("{} holds no journal; give the folder that a publisher or a recorder wrote to", .0.display())]
    Empty(PathBuf),
    /// Another publisher or subscriber is writing it.
    #[error("the journal in {} has a writer already; stop that one, or give another folder", .0.display())]
    Locked(PathBuf),
    /// A later release has written it.
    #[error("{} is in version {version} of the format, and this release reads {VERSION}; upgrade Spinwire", file.display())]
    #[non_exhaustive]
    Version {
        /// The segment.
        file: PathBuf,
        /// Its version.
        version: u32,
    },
    /// Bytes fail their checksum or are missing. A reader can go on after them.
    #[error("{} is damaged at byte {offset}{}; restore it, and any file that is missing after it", file.display(), lost(missed))]
    #[non_exhaustive]
    Damaged {
        /// The segment, or the last before one that is missing.
        file: PathBuf,
        /// Where in it the damage starts.
        offset: u64,
        /// The messages that are known to be lost.
        missed: Range<u64>,
    },
    /// The publisher was given another name than its journal has.
    #[error("the journal in {} is that of {name}; give that name or none, or another folder", folder.display())]
    #[non_exhaustive]
    OtherName {
        /// The folder.
        folder: PathBuf,
        /// The name in the journal.
        name: String,
    },
    /// The publisher was given a term that is over.
    #[error("the journal in {} has seen term {seen} already; give a higher term, or none", folder.display())]
    #[non_exhaustive]
    OldTerm {
        /// The folder.
        folder: PathBuf,
        /// The highest term in the journal.
        seen: u32,
    },
}

fn lost(missed: &Range<u64>) -> String {
    match missed.end - missed.start {
        0 => String::new(),
        _ => format!(": messages {} to {} are lost", missed.start, missed.end - 1),
    }
}

pub(super) fn cannot(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> JournalError {
    move |error| JournalError::Io { action, path: path.into(), error }
}
