//! Ctrl-C and its kin. An end that just died would keep the others waiting for the peer timeout, so it
//! says goodbye first, and then dies of the signal, which has been left pending.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sys::signal::SigSet;
use nix::sys::signal::Signal::{SIGHUP, SIGINT, SIGTERM};
use nix::sys::signalfd::SignalFd;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use crate::run::is_ignored;

/// For a goodbye, which never comes while the output is blocked.
const GRACE: Duration = Duration::from_secs(2);

static IS_CAUGHT: AtomicBool = AtomicBool::new(false);

/// Runs `work`, which is to end once [`check`] fails. No other thread may have been started.
pub fn deferred<T>(work: impl FnOnce() -> anyhow::Result<T>) -> anyhow::Result<T> {
    signals().thread_block()?;
    std::thread::Builder::new().spawn(|| {
        watch(None)?;
        // In steps, so that a pause of the machine uses up only one.
        (0..20).for_each(|_| std::thread::sleep(GRACE / 20));
        io::Result::Ok(signals().thread_unblock()?)
    })?;
    let outcome = work();
    signals().thread_unblock()?;
    outcome
}

/// Costs a loop nothing, and may be late.
pub fn check() -> io::Result<()> {
    if IS_CAUGHT.load(Relaxed) { Err(io::ErrorKind::Interrupted.into()) } else { Ok(()) }
}

pub fn check_surely() -> io::Result<()> {
    watch(Some(&Timespec::default())).and_then(|()| check())
}

fn signals() -> SigSet {
    [SIGHUP, SIGINT, SIGTERM].into_iter().filter(|&signal| !is_ignored(signal)).collect()
}

fn watch(patience: Option<&Timespec>) -> io::Result<()> {
    let pending = SignalFd::new(&signals())?;
    let found = retry_on_intr(|| poll(&mut [PollFd::new(&pending, PollFlags::IN)], patience))?;
    IS_CAUGHT.fetch_or(found > 0, Relaxed);
    Ok(())
}
