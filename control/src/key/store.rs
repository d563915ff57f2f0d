//! A node's keys: read when they are first needed, and again whenever their file has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::Duration;

use super::{GivenKeys, Keyring, file};
use crate::notices::Notices;
use crate::sync::lock;
use crate::{Error, Settings};

/// A changed file must read the same after this long, or it is still being written.
const SETTLING: Duration = Duration::from_millis(100);

pub struct KeyStore {
    given: Option<GivenKeys>,
    named_file: Option<PathBuf>,
    notices: Notices,
    /// Held while the file is read, so that an earlier reading never replaces a later one.
    path: Mutex<Option<PathBuf>>,
    current: Mutex<Option<Keyring>>,
}

impl KeyStore {
    pub fn new(given: Option<GivenKeys>, named_file: Option<PathBuf>, notices: Notices) -> Self {
        Self { given, named_file, notices, path: Mutex::default(), current: Mutex::default() }
    }

    /// For a command that has no node yet.
    pub fn of(settings: &Settings) -> Self {
        settings.key_store(Notices::default())
    }

    /// The keys that a node would start with. It makes no file.
    pub fn read(&self) -> Result<Keyring, Error> {
        self.given.as_ref().map_or_else(|| file::read(&self.file()?), GivenKeys::checked)
    }

    /// If that makes the key file, gives the notice of it.
    pub fn make_if_missing(&self) -> Result<Option<String>, Error> {
        if self.given.is_some() {
            return Ok(None);
        }
        let path = self.file()?;
        match fs::exists(&path).and_then(|exists| Ok(!exists && file::create(&path)?)) {
            Ok(is_new) => Ok(is_new.then(|| {
                format!(
                    "made a new key in {path:?}; copy that file to each host that is to connect"
                )
            })),
            Err(error) => Err(Error::KeyFile { path, error }),
        }
    }

    /// It is absolute, as the program may change its working directory later.
    fn file(&self) -> Result<PathBuf, Error> {
        let named = self.named_file.clone().map_or_else(file::default_path, Ok)?;
        Ok(std::path::absolute(&named).unwrap_or(named))
    }

    /// The keys as they were last read, if they have been needed. This never blocks for long.
    pub fn current(&self) -> Option<Keyring> {
        lock(&self.current).clone()
    }

    /// Whether [`Self::load`] is worth calling from time to time.
    pub fn has_file(&self) -> bool {
        self.given.is_none() && lock(&self.current).is_some()
    }

    /// What changes whenever the file does. It opens the file, so that NFS asks its server.
    pub(super) fn stamp(&self) -> Option<impl PartialEq + use<>> {
        let path = lock(&self.path).clone()?;
        let it = fs::File::open(path).ok()?.metadata().ok()?;
        Some((it.dev(), it.ino(), it.len(), it.ctime(), it.ctime_nsec()))
    }

    /// The keys as they are now. A missing file is made at first. Later, a file that cannot be used
    /// leaves the keys as they were.
    pub fn load(&self) -> Result<Keyring, Error> {
        let mut path = lock(&self.path);
        let ring = match (&self.given, self.current().zip(path.as_deref())) {
            (Some(given), _) => given.checked()?,
            (None, Some((ring, path))) => self.read_again(ring, path),
            (None, None) => {
                self.make_if_missing()?.into_iter().for_each(|notice| self.notices.add(notice));
                file::read(path.insert(self.file()?))?
            }
        };
        ring.warning().into_iter().for_each(|warning| self.notices.add(warning));
        Ok(lock(&self.current).insert(ring).clone())
    }

    fn read_again(&self, ring: Keyring, path: &Path) -> Keyring {
        let reading = || file::read(path).map_err(|error| error.to_string());
        let first = reading();
        if first.as_ref() == Ok(&ring) {
            return ring;
        }
        std::thread::sleep(SETTLING);
        let trouble = match first {
            _ if reading() != first => return ring,
            Err(error) => error,
            Ok(changed) => match changed.why_spoilt(&ring) {
                None => return changed,
                Some(why) => format!("in {path:?}, {why}"),
            },
        };
        self.notices.add(format!("the earlier keys stay in use: {trouble}"));
        ring
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    fn store(path: &Path) -> KeyStore {
        KeyStore::new(None, Some(path.into()), Notices::default())
    }

    #[test]
    fn those_who_start_together_share_one_private_key_and_its_maker_says_so() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("spinwire/key");
        let stores = [(); 8].map(|()| store(&path));
        let rings = std::thread::scope(|scope| {
            stores
                .each_ref()
                .map(|it| scope.spawn(|| it.load()))
                .map(|it| it.join().unwrap().unwrap())
        });
        assert!(rings.iter().all(|ring| *ring == rings[0]));
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(path.parent().unwrap()).unwrap().count(), 1);
        let notices: Vec<_> = stores.iter().flat_map(|store| store.notices.all()).collect();
        assert!(notices.len() == 1 && notices[0].contains(&format!("made a new key in {path:?}")));

        let text = fs::read_to_string(&path).unwrap();
        let pasted = GivenKeys::new(&text, "a variable").checked().unwrap();
        assert_eq!(pasted.accepts(""), rings[0].accepts(""));

        let on_windows = format!("\u{feff}{}\r\n", text.trim());
        let wide = on_windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in [on_windows.into_bytes(), wide] {
            fs::write(&path, bytes).unwrap();
            assert_eq!(store(&path).load().unwrap(), rings[0]);
        }
        fs::write(&path, [0xfe; 40]).unwrap();
        assert!(store(&path).load().unwrap_err().to_string().contains("not text"));

        fs::set_permissions(&path, fs::Permissions::from_mode(0o644)).unwrap();
        assert!(store(&path).load().unwrap_err().to_string().contains("chmod 600"));
    }

    #[test]
    fn a_change_is_taken_up_unless_it_spoils_the_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("key");
        let store = store(&path);
        let (first, old) = (store.load().unwrap(), fs::read_to_string(&path).unwrap());
        let fused = format!("{}{}\n", old.trim(), "n".repeat(32));
        for (spoilt, cause) in [
            ("".into(), "0 characters"),
            (format!("cut sho\n{old}"), "line 1"),
            (fused, "no final line end"),
        ] {
            fs::write(&path, spoilt).unwrap();
            assert_eq!(store.load().unwrap(), first);
            assert!(store.notices.all().last().unwrap().contains(cause));
        }
        fs::write(&path, format!("{}\n{old}", "n".repeat(32))).unwrap();
        let second = store.load().unwrap();
        assert_eq!(second.accepts("")[1..], first.accepts(""));
        fs::remove_file(&path).unwrap();
        assert!(store.load().unwrap() == second && !path.exists());
    }
}
