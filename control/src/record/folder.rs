//! The folder of records: their names, whether it can be trusted, and clearing the dead from it.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

/// A running node renews its record several times in this while.
pub const FRESH: Duration = Duration::from_secs(3);
const KEPT_FOR: Duration = Duration::from_secs(24 * 3600);
const MOST_KEPT: usize = 256;

/// With the node's random id in it, no name is used twice or can be planted beforehand.
pub fn file_name(pid: u32, id: &str) -> String {
    format!("spinwire-{pid}-{id}.stat")
}

/// The pid in a record's name, if it is one.
pub fn pid_in(path: &Path) -> Option<u32> {
    let stem = path.file_name()?.to_str()?.strip_prefix("spinwire-")?.strip_suffix(".stat")?;
    let (pid, id) = stem.split_once('-')?;
    id.bytes().all(|byte| byte.is_ascii_hexdigit()).then(|| pid.parse().ok())?
}

pub fn list(folder: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    Ok(fs::read_dir(folder)?.flatten().map(|it| it.path()).filter(|path| pid_in(path).is_some()))
}

/// Opens a record without following a link, or waiting for a pipe.
pub fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).custom_flags(libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

/// A node holds a lock on its record, which the kernel lifts when it dies. So no pid is trusted.
pub fn is_held(file: &File) -> bool {
    file.try_lock_shared().is_err()
}

/// Whether the node has left its record behind, as only one that dies does.
pub fn has_dead_record(folder: &Path, id: &str) -> bool {
    let is_its =
        |path: &PathBuf| pid_in(path).is_some_and(|pid| path.ends_with(file_name(pid, id)));
    let record = list(folder).ok().and_then(|mut all| open(&all.find(is_its)?).ok());
    record.is_some_and(|file| file.metadata().is_ok_and(|it| is_ours(&it)) && !is_held(&file))
}

pub fn is_ours(file: &Metadata) -> bool {
    file.uid() == rustix::process::geteuid().as_raw()
}

pub fn age(file: &Metadata) -> Duration {
    file.modified().ok().and_then(|time| time.elapsed().ok()).unwrap_or_default()
}

/// Refuses a path that another user has laid any step of, or could change.
pub fn vet(folder: &Path) -> io::Result<()> {
    // This also rules out a loop of links.
    folder.canonicalize()?;
    // In a user namespace, root's files show under some other number.
    let root = fs::metadata("/proc").map_or(0, |it| it.uid());
    for step in PathBuf::from_iter(std::path::absolute(folder)?.components()).ancestors() {
        let found = step.symlink_metadata()?;
        if !is_ours(&found) && ![0, root].contains(&found.uid()) {
            return Err(io::Error::other(format!("{} belongs to another user", step.display())));
        } else if found.is_symlink() {
            vet(&step.with_file_name("").join(step.read_link()?))?;
        } else if found.mode() & (libc::S_IWOTH | libc::S_ISVTX) == libc::S_IWOTH {
            let text = format!("anyone may replace what is in {}", step.display());
            return Err(io::Error::other(text));
        }
    }
    Ok(())
}

/// Removes this user's records of dead nodes that are a day old, or not among the newest.
pub fn clear_old(folder: &Path) -> io::Result<()> {
    vet(folder)?;
    // Fresh ones are most likely live, and a job's ranks should not each try all the others'.
    let mut stale = own_records(folder)?;
    stale.retain(|(age, _)| *age >= FRESH);
    stale.sort();
    let old = stale.iter().enumerate().filter(|(place, it)| *place >= MOST_KEPT || it.0 > KEPT_FOR);
    old.for_each(|(_, (_, path))| _ = remove_if_dead(path));
    Ok(())
}

/// Removes all of this user's records of dead nodes, and says how many.
pub fn clear_dead(folder: &Path) -> io::Result<usize> {
    vet(folder)?;
    Ok(own_records(folder)?.iter().filter(|(_, path)| remove_if_dead(path)).count())
}

fn own_records(folder: &Path) -> io::Result<Vec<(Duration, PathBuf)>> {
    let own = list(folder)?.filter_map(|path| {
        let found = path.symlink_metadata().ok()?;
        // A new file is locked before it is given any length.
        let is_being_made = found.len() == 0 && age(&found) < FRESH;
        (found.is_file() && is_ours(&found) && !is_being_made).then(|| (age(&found), path))
    });
    Ok(own.collect())
}

fn remove_if_dead(path: &Path) -> bool {
    open(path).is_ok_and(|file| !is_held(&file) && fs::remove_file(path).is_ok())
}
