//! Copies between this process's memory and a peer's: cross-memory attach.
#![allow(unsafe_code)]

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, SeqCst};
use std::sync::atomic::fence;

use super::Claims;
use super::segment::{CLOSED, Direction, IDENTITY, RELEASED, WITHDRAWN};
use crate::base::{MILLISECOND, Nanos, SharedRegion};

/// No process ends and has its id given to another within this time.
const TRUSTED_FOR: Nanos = MILLISECOND;

#[derive(Clone)]
pub struct RemoteMemory {
    /// For the messages that we send, and for those that we receive.
    pub claims_out: Claims,
    pub claims_in: Claims,
    pid: Option<i32>,
    region: Arc<SharedRegion>,
    outgoing: Direction,
    incoming: Direction,
    trusted_until: Nanos,
}

impl RemoteMemory {
    pub(super) fn new(
        pid: Option<i32>,
        region: &Arc<SharedRegion>,
        outgoing: Direction,
        incoming: Direction,
    ) -> Self {
        let [claims_out, claims_in] = [outgoing, incoming].map(|it| Claims::new(region, it.claims));
        let region = region.clone();
        Self { claims_out, claims_in, pid, region, outgoing, incoming, trusted_until: 0 }
    }

    pub fn read(&mut self, address: u64, to: &mut [u8], now: Nanos) -> io::Result<()> {
        self.confirm_identity(now)?;
        self.read_unconfirmed(address, to)
    }

    pub fn write(&mut self, address: u64, from: &[u8], now: Nanos) -> io::Result<()> {
        let (local, _) = vectors(from.as_ptr().cast_mut(), address, from.len());
        let remote = self.aim(address, from.len(), now)?;
        // SAFETY: the kernel only reads the local bytes and the target, and checks the latter itself.
        let copied = unsafe { libc::process_vm_writev(self.pid()?, &local, 1, remote, 1, 0) };
        whole(copied, from.len())
    }

    /// For bytes that cannot be discarded afterwards, should the peer have taken its buffer back.
    pub fn read_revocably(&mut self, address: u64, to: &mut [u8], now: Nanos) -> io::Result<()> {
        let (local, _) = vectors(to.as_mut_ptr(), address, to.len());
        let remote = self.aim(address, to.len(), now)?;
        // SAFETY: the kernel writes only to `to`, and checks the target itself.
        let copied = unsafe { libc::process_vm_readv(self.pid()?, &local, 1, remote, 1, 0) };
        whole(copied, to.len())
    }

    /// The kernel reads this target from shared memory as the call begins. So the peer can
    /// [revoke](Self::revoke) a copy that has not begun, wherever this thread is stopped.
    fn aim(&mut self, address: u64, len: usize, now: Nanos) -> io::Result<*const libc::iovec> {
        self.confirm_identity(now)?;
        let [start, length, revoked] =
            [0, 8, 16].map(|at| self.region.word(self.outgoing.target + at));
        start.store(address, SeqCst);
        length.store(len as u64, SeqCst);
        if revoked.load(SeqCst) != 0 {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        Ok(start.as_ptr().cast())
    }

    /// From now on the peer begins no such copy.
    pub fn revoke(&self) {
        self.region.word(self.incoming.target + 16).store(1, SeqCst);
        self.region.word(self.incoming.target + 8).store(0, SeqCst);
    }

    /// Whether the peer has taken its buffers back, so that what we just read may be anything.
    pub fn is_withdrawn(&self) -> bool {
        fence(SeqCst);
        self.region.word(self.outgoing.main.signals).load(Acquire) & (CLOSED | WITHDRAWN) != 0
    }

    /// Whether the peer reads none of the buffers that it was lent any more.
    pub fn has_released(&self) -> bool {
        self.region.word(self.outgoing.main.signals).load(Acquire) & RELEASED != 0
    }

    /// Whether the peer's process has ended or let go of the segment, so that it copies no more.
    pub fn is_gone(&self) -> bool {
        let gone =
            |error: io::Error| matches!(error.raw_os_error(), Some(libc::ESRCH | libc::EFAULT));
        self.find_identity().is_err_and(gone)
    }

    /// Whether every thread of the peer is stopped. A thread never stops in the middle of a copy.
    pub fn is_stopped(&self) -> bool {
        let is_stopped = |task: io::Result<std::fs::DirEntry>| {
            let stat = task.and_then(|task| std::fs::read(task.path().join("stat")));
            let stat = stat.unwrap_or_default();
            let after_name = stat.rsplit(|&byte| byte == b')').next();
            matches!(after_name, Some([b' ', b'T' | b't' | b'Z', ..]))
        };
        let tasks = self.pid().and_then(|pid| std::fs::read_dir(format!("/proc/{pid}/task")));
        tasks.is_ok_and(|mut tasks| tasks.all(is_stopped))
    }

    /// A process id alone might by now name a stranger.
    pub fn confirm_identity(&mut self, now: Nanos) -> io::Result<()> {
        if now >= self.trusted_until {
            self.find_identity()?;
            self.trusted_until = now + TRUSTED_FOR;
        }
        Ok(())
    }

    fn find_identity(&self) -> io::Result<()> {
        let mapped_at = self.region.word(self.incoming.mapped_at).load(Acquire);
        let address = mapped_at.wrapping_add(IDENTITY as u64);
        let mut found = [0; 8];
        self.read_unconfirmed(address, &mut found)?;
        if u64::from_ne_bytes(found) != self.region.word(IDENTITY).load(Acquire) {
            return Err(io::Error::from_raw_os_error(libc::ESRCH));
        }
        Ok(())
    }

    fn read_unconfirmed(&self, address: u64, to: &mut [u8]) -> io::Result<()> {
        let (local, remote) = vectors(to.as_mut_ptr(), address, to.len());
        // SAFETY: the kernel writes only to `to`, and checks the remote bytes itself.
        let copied = unsafe { libc::process_vm_readv(self.pid()?, &local, 1, &remote, 1, 0) };
        whole(copied, to.len())
    }

    pub fn pid(&self) -> io::Result<i32> {
        self.pid.ok_or_else(|| io::Error::other("the peer is in another PID namespace"))
    }
}

fn vectors(local: *mut u8, remote: u64, iov_len: usize) -> (libc::iovec, libc::iovec) {
    let remote = std::ptr::without_provenance_mut(remote as usize);
    (libc::iovec { iov_base: local.cast(), iov_len }, libc::iovec { iov_base: remote, iov_len })
}

fn whole(copied: isize, len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
