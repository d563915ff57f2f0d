//! The calls of `run` that the compiler cannot check.
#![allow(unsafe_code)]

use std::os::fd::RawFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{io, mem, ptr};

use nix::sys::signal::{SigHandler, SigSet, Signal, signal};
use nix::unistd::ForkResult;
use rustix::process::{self, Pid, Resource, Rlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Gives the child's id in the parent, and nothing in the child.
pub fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: `run` calls this before it starts any thread.
    Ok(match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Pid::from_raw(child.as_raw()),
        ForkResult::Child => None,
    })
}

pub fn is_ignored(signal: Signal) -> bool {
    // SAFETY: zeros are a valid action, and with no new one given the call only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal as i32, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Undoes an inherited order to discard the status of children.
pub fn keep_children_for_waiting() -> io::Result<()> {
    // SAFETY: the default runs no code of ours.
    unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
    Ok(())
}

/// Has the kernel kill the process of `command` when the thread that starts it ends.
pub fn die_with_this_thread(command: &mut Command) {
    let parent = process::getpid();
    let prepare = move || {
        process::set_parent_process_death_signal(Some(process::Signal::KILL))?;
        if process::getppid() == Some(parent) {
            Ok(())
        } else {
            Err(io::ErrorKind::Interrupted.into())
        }
    };
    // SAFETY: it makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
}

/// What a rank's process does to itself before it becomes the program.
pub struct Birth {
    pub cores: Option<CpuSet>,
    pub blocked_signals: SigSet,
    pub open_files: Rlimit,
    /// The rank's PMI socket, and the number that it is to have.
    pub socket: (RawFd, RawFd),
}

impl Birth {
    pub fn arrange(self, command: &mut Command) {
        die_with_this_thread(command);
        let prepare = move || {
            // SAFETY: both numbers are open, and the second is kept for this use alone.
            if unsafe { libc::dup2(self.socket.0, self.socket.1) } < 0 {
                return Err(io::Error::last_os_error());
            }
            self.cores.as_ref().map_or(Ok(()), |cores| sched_setaffinity(None, cores))?;
            process::setrlimit(Resource::Nofile, self.open_files)?;
            Ok(self.blocked_signals.thread_set_mask()?)
        };
        // SAFETY: it makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(prepare) };
    }
}
