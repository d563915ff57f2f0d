//! Counting a port's members of a group among all users' processes.
//!
//! To the administrator a port is a member or not, so only its last process may leave. Each member
//! has a read lock on one byte of the shared folder, and one that is leaving locks the next byte.
//! Any user can take and see such locks, and none can block them, as a folder takes no write lock.
//! Each side locks before it looks, so of a joiner and a leaver at least one sees the other.

use std::fs::File;
use std::io;
use std::net::Ipv6Addr;
use std::path::Path;
use std::time::{Duration, Instant};

use libc::{F_RDLCK, F_UNLCK, F_WRLCK, c_int, off_t};
use nix::fcntl::{FcntlArg, fcntl};
use sha2::{Digest, Sha256};

use super::host_file::HostFile;

/// A leave takes a second at most. One that seems to take longer is a stopped process's.
const LONGEST_LEAVE: Duration = Duration::from_secs(2);

pub struct GroupLock {
    folder: File,
    member: off_t,
    /// It outlasts a crash, and so tells the next node what to leave.
    pub marker: HostFile,
    since: Instant,
}

fn prefix(port: Ipv6Addr) -> String {
    format!("group-{:x}-", port.to_bits())
}

/// The groups that this user's processes joined on `port`, and died without leaving.
pub fn abandoned(folder: &Path, port: Ipv6Addr) -> impl Iterator<Item = Ipv6Addr> {
    let gid = |name: String| u128::from_str_radix(&name, 16).ok().map(Ipv6Addr::from_bits);
    HostFile::abandoned(folder, &prefix(port)).into_iter().filter_map(gid)
}

fn one_byte(kind: c_int, at: off_t) -> libc::flock {
    libc::flock {
        l_type: kind as _,
        l_whence: libc::SEEK_SET as _,
        l_start: at,
        l_len: 1,
        l_pid: 0,
    }
}

impl GroupLock {
    pub fn hold(folder: &Path, port: Ipv6Addr, group: Ipv6Addr) -> io::Result<Self> {
        let name = format!("{}{:x}", prefix(port), group.to_bits());
        let hash = *Sha256::digest(&name).first_chunk().expect("a hash is longer");
        let this = Self {
            folder: File::open(folder)?,
            member: off_t::from_le_bytes(hash) & (off_t::MAX >> 1) & !1,
            marker: HostFile::hold(folder, &name)?,
            since: Instant::now(),
        };
        this.set(F_RDLCK, this.member)?;
        Ok(this)
    }

    /// Whether a join now could be undone by another process's leave.
    pub fn must_wait(&self) -> bool {
        self.since.elapsed() < LONGEST_LEAVE && self.is_held_by_another(self.member + 1)
    }

    /// Stops counting as a member, and returns whether the port has no other.
    pub fn start_leaving(&self) -> bool {
        self.set(F_RDLCK, self.member + 1).and_then(|()| self.set(F_UNLCK, self.member)).is_ok()
            && self.marker.is_last()
            && !self.is_held_by_another(self.member)
    }

    fn set(&self, kind: c_int, at: off_t) -> io::Result<()> {
        Ok(fcntl(&self.folder, FcntlArg::F_OFD_SETLK(&one_byte(kind, at))).map(drop)?)
    }

    fn is_held_by_another(&self, at: off_t) -> bool {
        let mut found = one_byte(F_WRLCK, at);
        let asked = fcntl(&self.folder, FcntlArg::F_OFD_GETLK(&mut found));
        asked.is_err() || c_int::from(found.l_type) != F_UNLCK
    }
}

impl Drop for GroupLock {
    /// Closing would not do, if a forked child has the descriptor too.
    fn drop(&mut self) {
        _ = self.set(F_UNLCK, self.member).and(self.set(F_UNLCK, self.member + 1));
    }
}
