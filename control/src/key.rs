//! The secrets that control messages prove, and the file that keeps the shared key.

use std::fmt;
use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use encoding_rs_io::DecodeReaderBytes;
use hmac::{Hmac, Mac};
use rustix::rand::{GetRandomFlags, getrandom};
use sha2::Sha256;

use crate::Error;

pub const TAG_LEN: usize = 32;
const SHORTEST_KEY: usize = 32;

/// An address's secret, or the shared key.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(Arc<[u8]>);

impl Secret {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }

    /// The bytes, if they are as many as an address holds.
    pub fn of_address(&self) -> Option<[u8; 16]> {
        self.0[..].try_into().ok()
    }

    fn hash(&self, bytes: &[u8]) -> Hmac<Sha256> {
        Hmac::new_from_slice(&self.0).map(|mac: Hmac<_>| mac.chain_update(bytes)).expect("any key")
    }

    pub fn tag(&self, bytes: &[u8]) -> [u8; TAG_LEN] {
        self.hash(bytes).finalize().into_bytes().into()
    }

    /// Checks a tag, or its first bytes, in constant time.
    pub fn verifies(&self, bytes: &[u8], tag: &[u8]) -> bool {
        self.hash(bytes).verify_truncated_left(tag).is_ok()
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}

/// A key as the user gave it. It is checked only when it is needed.
#[derive(Clone, Debug)]
pub struct GivenKey {
    secret: Secret,
    length: usize,
    from: String,
}

impl GivenKey {
    pub fn new(text: &str, from: impl Into<String>) -> Self {
        let text = text.trim();
        let length = text.chars().count();
        Self { secret: Secret::new(text.as_bytes()), length, from: from.into() }
    }

    pub fn checked(self) -> Result<Secret, Error> {
        if self.length < SHORTEST_KEY {
            return Err(Error::ShortKey { from: self.from, length: self.length });
        }
        Ok(self.secret)
    }
}

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    // The kernel never cuts short a request of up to 256 bytes.
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))?;
    Ok(bytes)
}

/// The key in `path`, or else in the user's config folder. A missing file is made.
pub fn from_file(path: Option<&Path>) -> Result<GivenKey, Error> {
    let path = path.map_or_else(default_path, |path| Ok(path.to_owned()))?;
    let failed = |error| Error::KeyFile { path: path.clone(), error };
    if !fs::exists(&path).map_err(failed)? {
        create(&path).map_err(failed)?;
    }
    let file = File::open(&path).map_err(failed)?;
    if file.metadata().map_err(failed)?.mode() & 0o077 != 0 {
        return Err(Error::ExposedKey { path });
    }
    let text = io::read_to_string(DecodeReaderBytes::new(file)).map_err(failed)?;
    Ok(GivenKey::new(&text, format!("{path:?}")))
}

fn default_path() -> Result<PathBuf, Error> {
    let name = PathBuf::from("spinwire/key");
    match dirs::config_dir() {
        Some(folder) => Ok(folder.join(name)),
        None => Err(Error::KeyFile { path: name, error: io::Error::other("HOME is not set") }),
    }
}

/// Processes that start together all end up with the one key that reached the name first.
fn create(path: &Path) -> io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut draft = tempfile::NamedTempFile::new_in(folder)?;
    writeln!(draft, "{}", random::<32>()?.map(|byte| format!("{byte:02x}")).concat())?;
    draft.as_file().sync_all()?;
    match draft.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != ErrorKind::AlreadyExists => Err(failure.error),
        _ => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn those_who_start_together_share_one_private_key() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("spinwire/key");
        let load = || from_file(Some(&path)).unwrap().checked().unwrap();
        let keys = std::thread::scope(|scope| {
            [(); 8].map(|()| scope.spawn(load)).map(|thread| thread.join().unwrap())
        });
        assert!(keys.iter().all(|key| *key == keys[0]));
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);

        let pasted = GivenKey::new(&fs::read_to_string(&path).unwrap(), "a variable");
        assert_eq!(pasted.checked().unwrap(), keys[0]);

        let saved_on_windows = format!("\u{feff}{}\r\n", fs::read_to_string(&path).unwrap().trim());
        fs::write(&path, saved_on_windows).unwrap();
        assert_eq!(load(), keys[0]);

        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(from_file(Some(&path)).unwrap_err().to_string().contains("chmod 600"));
    }

    #[test]
    fn a_short_key_is_refused_without_being_shown() {
        let key = GivenKey::new("hunter2", "SPINWIRE_KEY");
        let shown = format!("{key:?} {}", key.clone().checked().unwrap_err());
        assert!(shown.contains("SPINWIRE_KEY has 7 characters") && !shown.contains("hunter2"));
    }
}
