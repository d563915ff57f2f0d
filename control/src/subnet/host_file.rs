//! A file that one user's processes on a host hold together. The kernel counts the holders, so a
//! crash counts as letting go, and no call here waits for another process.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::process::geteuid;

pub struct HostFile {
    pub file: File,
    /// For the last holder to remove.
    path: Option<PathBuf>,
}

fn full_name(name: &str) -> String {
    format!("spinwire-{}-{name}", geteuid().as_raw())
}

fn open_private(path: &Path, create: bool) -> io::Result<File> {
    let file = (File::options().read(true).write(true).create(create).mode(0o600))
        .custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK)
        .open(path)?;
    let found = file.metadata()?;
    let is_private = found.uid() == geteuid().as_raw() && found.mode() & 0o077 == 0;
    if !found.is_file() || !is_private || found.nlink() > 1 {
        return Err(io::Error::other(format!("{path:?} is not private to this user")));
    }
    Ok(file)
}

impl HostFile {
    /// Opens or makes the file, which is emptied if nobody holds it. `WouldBlock` means that
    /// another process has it to itself for a moment.
    pub fn hold(folder: &Path, name: &str) -> io::Result<Self> {
        let path = folder.join(full_name(name));
        let file = open_private(&path, true)?;
        if file.try_lock().is_ok() {
            file.set_len(0)?;
        }
        file.try_lock_shared()?;
        if file.metadata()?.nlink() == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        Ok(Self { file, path: Some(path) })
    }

    /// What follows `prefix` in the name of each file that nobody holds.
    pub fn abandoned(folder: &Path, prefix: &str) -> Vec<String> {
        let prefix = full_name(prefix);
        let rest = |entry: fs::DirEntry| {
            let rest = entry.file_name().to_str()?.strip_prefix(&prefix)?.to_owned();
            open_private(&entry.path(), false).ok()?.try_lock().ok().map(|()| rest)
        };
        fs::read_dir(folder).into_iter().flatten().flatten().filter_map(rest).collect()
    }

    /// Has the file stay behind, as after a crash.
    pub fn abandon(&mut self) {
        self.path = None;
    }

    /// Whether nobody else holds it. If so, nobody can until this is dropped. If not, we no longer do.
    pub fn is_last(&self) -> bool {
        self.file.try_lock().is_ok()
    }
}

impl Drop for HostFile {
    fn drop(&mut self) {
        if let Some(path) = &self.path
            && self.is_last()
            && self.file.metadata().is_ok_and(|found| found.nlink() > 0)
        {
            let _ = fs::remove_file(path);
        }
    }
}
