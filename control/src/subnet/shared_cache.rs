//! The cache as a file, with a slot for each LID.
//!
//! It is read and written by system call and never mapped, so a file that is cut short or a full
//! file system does no harm. A slot that is torn, damaged or another port's fails its checksum.

use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use borsh::BorshDeserialize;
use sha2::{Digest, Sha256};

use super::host_file::HostFile;
use super::queries::{CacheEntry, SharedCache};
use super::question::{LocalPort, Port};

const VERSION: u8 = 1;
const BODY: usize = 24;
const SLOT: usize = 32;

/// Without a file, nothing is shared.
#[derive(Default)]
pub struct FileCache(Option<HostFile>);

impl FileCache {
    /// Only those share a cache who would get the same answers.
    pub fn open(folder: &Path, from: &LocalPort, service_id: Option<u64>) -> io::Result<Self> {
        let service = service_id.map_or("any".into(), |id| format!("{id:x}"));
        let LocalPort { gid, pkey, path_bits, .. } = from;
        let name = format!("paths{VERSION}-{:x}-{pkey:x}-{path_bits}-{service}", gid.to_bits());
        // Ranks start together, and the first has the file to itself while it empties it.
        for _ in 0..20 {
            match HostFile::hold(folder, &name) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                held => return held.map(|file| Self(Some(file))),
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        Err(io::Error::other("another process keeps the file locked"))
    }

    pub fn wipe(&self) {
        self.0.as_ref().map(|held| held.file.set_len(0));
    }
}

fn offset(port: Port) -> Option<u64> {
    Some(u64::from(port.destination_lid()?) * SLOT as u64)
}

fn checksum(port: Port, body: &[u8]) -> impl AsRef<[u8]> + use<> {
    let gid = port.gid.map_or([0; 16], |gid| gid.octets());
    Sha256::new().chain_update(gid).chain_update([port.path_bits]).chain_update(body).finalize()
}

impl SharedCache for FileCache {
    fn read(&mut self, port: Port) -> Option<CacheEntry> {
        let mut slot = [0; SLOT];
        self.0.as_ref()?.file.read_exact_at(&mut slot, offset(port)?).ok()?;
        let (mut body, sum) = slot.split_at(BODY);
        checksum(port, body)
            .as_ref()
            .starts_with(sum)
            .then(|| CacheEntry::deserialize(&mut body).ok())?
    }

    fn write(&mut self, port: Port, entry: CacheEntry) {
        let (Some(held), Some(offset)) = (&self.0, offset(port)) else { return };
        let mut slot = [0; SLOT];
        let (body, sum) = slot.split_at_mut(BODY);
        borsh::to_writer(&mut *body, &entry).expect("every entry fits");
        sum.copy_from_slice(&checksum(port, body).as_ref()[..SLOT - BODY]);
        // If it fails, the others ask for themselves.
        let _ = held.file.write_all_at(&slot, offset);
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{self, Permissions};
    use std::os::unix::fs::{PermissionsExt, symlink};
    use std::path::PathBuf;

    use tempfile::TempDir;

    use super::*;
    use crate::subnet::Record;

    const RECORD: Record = Record {
        source_lid: 3,
        lid: 9,
        service_level: 5,
        mtu: Some(2048),
        rate: Some(16),
        pkey: Some(0xffff),
    };
    const ENTRY: CacheEntry = CacheEntry::Answer { asked_at: u64::MAX, record: RECORD };

    fn port(gid: u128) -> Port {
        Port { gid: Some(gid.into()), path_bits: 0, lid: Some(9) }
    }

    fn open(folder: &TempDir, service_id: Option<u64>) -> io::Result<FileCache> {
        let from = LocalPort::example();
        FileCache::open(folder.path(), &from, service_id)
    }

    fn files(folder: &TempDir) -> Vec<PathBuf> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn a_note_reaches_only_those_who_ask_the_same() {
        let folder = TempDir::new().unwrap();
        let (mut one, mut other) = (open(&folder, None).unwrap(), open(&folder, None).unwrap());
        one.write(port(1), ENTRY);
        assert_eq!((other.read(port(1)), other.read(port(2))), (Some(ENTRY), None));
        assert_eq!(open(&folder, Some(1)).unwrap().read(port(1)), None);
        drop(one);
        assert_eq!(open(&folder, None).unwrap().read(port(1)), Some(ENTRY));
        other.wipe();
        assert_eq!(other.read(port(1)), None);
        drop(other);
        assert_eq!(files(&folder), [] as [PathBuf; 0]);
    }

    #[test]
    fn damage_reads_as_no_note_and_a_crash_leaves_none() {
        let folder = TempDir::new().unwrap();
        let mut cache = open(&folder, None).unwrap();
        cache.write(port(1), ENTRY);
        let path = files(&folder).remove(0);
        let whole = fs::read(&path).unwrap();
        for at in whole.len() - SLOT..whole.len() {
            let mut damaged = whole.clone();
            damaged[at] ^= 1;
            for bytes in [&damaged, &whole[..at]] {
                fs::write(&path, bytes).unwrap();
                assert_eq!(cache.read(port(1)), None);
            }
        }
        drop(cache);
        fs::write(&path, whole).unwrap();
        fs::set_permissions(&path, Permissions::from_mode(0o600)).unwrap();
        assert_eq!(open(&folder, None).unwrap().read(port(1)), None);
    }

    #[test]
    fn a_file_that_is_not_private_is_left_alone() {
        let folder = TempDir::new().unwrap();
        let path = open(&folder, None).map(|_held| files(&folder).remove(0)).unwrap();
        let other = folder.path().join("other");
        fs::write(&other, "kept").unwrap();
        fs::set_permissions(&other, Permissions::from_mode(0o600)).unwrap();
        for link in [symlink::<&Path, &Path>, fs::hard_link] {
            link(&other, &path).unwrap();
            assert!(open(&folder, None).is_err());
            fs::remove_file(&path).unwrap();
        }
        fs::set_permissions(&other, Permissions::from_mode(0o666)).unwrap();
        fs::rename(&other, &path).unwrap();
        assert!(open(&folder, None).is_err_and(|error| error.to_string().contains("not private")));
        assert_eq!(fs::read_to_string(&path).unwrap(), "kept");
    }
}
