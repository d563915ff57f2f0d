//! The file of keys with which a capture can be decrypted. There is none unless the user asks.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use spinwire_dataplane::wire::Key;

use crate::Error;
use crate::notices::Notices;

#[derive(Clone, Default)]
pub struct KeyLog(Option<(Arc<File>, Notices)>);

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
        Ok(Self(Some((file.into(), notices.clone()))))
    }

    pub fn is_open(&self) -> bool {
        self.0.is_some()
    }

    /// Adds a line, in one write, so that processes can share the file. `id` is what datagrams under
    /// the key carry in the clear.
    pub fn add(&self, kind: &str, id: u64, key: impl FnOnce() -> Key) {
        if let Some((file, notices)) = &self.0
            && let line = format!("{kind} {id:016x} {}\n", hex::encode(key().0))
            && let Err(error) = (&**file).write_all(line.as_bytes())
        {
            notices.add(format!("the key log lacks some keys: {error}"));
        }
    }
}
