//! The file of keys with which a capture can be decrypted. There is none unless the user asks.

use std::collections::HashSet;
use std::fs::{File, OpenOptions};
use std::hash::BuildHasher;
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::{Arc, Mutex};

use spinwire_dataplane::wire::Key;

use crate::Error;
use crate::notices::Notices;
use crate::sync::lock;

/// Past so many, a line may be written again.
const MOST_REMEMBERED: usize = 1 << 20;

#[derive(Clone, Default)]
pub struct KeyLog(Option<Arc<Open>>);

struct Open {
    file: File,
    notices: Notices,
    /// Hashes of the latest lines.
    written: Mutex<HashSet<u64>>,
}

impl KeyLog {
    pub fn open(path: Option<&Path>, notices: &Notices) -> Result<Self, Error> {
        let Some(path) = path else { return Ok(Self::default()) };
        let opened = OpenOptions::new().append(true).create(true).mode(0o600).open(path);
        let private = opened.and_then(|file| match file.metadata()?.mode() & 0o077 {
            0 => Ok(file),
            _ => Err(io::Error::other("other users have access to it; run `chmod 600` on it")),
        });
        let file = private.map_err(|error| Error::KeyLog { path: path.into(), error })?;
        notices
            .add(format!("key_log is set: whoever reads {path:?} can decrypt this node's traffic"));
        Ok(Self(Some(Open { file, notices: notices.clone(), written: Mutex::default() }.into())))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Adds a line unless it has it, in one write, so that processes can share the file. `id` is what
    /// datagrams under the key carry in the clear.
    pub fn add(&self, kind: &str, id: u64, key: impl FnOnce() -> Key) {
        let Some(Open { file, notices, written }) = self.0.as_deref() else { return };
        let line = format!("{kind} {id:016x} {}\n", hex::encode(key().0));
        let mut written = lock(written);
        if written.len() == MOST_REMEMBERED {
            written.clear();
        }
        let hash = written.hasher().hash_one(&line);
        if written.insert(hash)
            && let Err(error) = { file }.write_all(line.as_bytes())
        {
            notices.add(format!("the key log lacks some keys: {error}"));
        }
    }
}
