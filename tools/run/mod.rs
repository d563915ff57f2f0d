//! `spinwire run`: starts the ranks of a job on this host.
//!
//! It is two processes, so that if either is killed the other can clear the job away. The one that
//! the user started takes the signals and gives the exit status. Its child, the supervisor, starts
//! the ranks, serves PMI to them and passes on their output. All stay in the caller's process
//! group, so the terminal and job control work as for any command.

mod cores;
mod family;
mod output;
mod pmi;
mod ranks;
mod readiness;
mod signals;
mod supervisor;
mod sys;

use std::ffi::OsString;
use std::io::{self, PipeWriter, Write};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;
use clap::builder::RangedU64ValueParser;
use family::Family;
use nix::sys::signal::Signal;
use rustix::process::{Pid, WaitOptions, waitpid};
use signals::Signals;
pub use sys::is_ignored;

pub use self::sys::die_with_this_thread;
use crate::span::{WEEK, duration_within};

const MOST_RANKS: u64 = 4096;

#[derive(Args)]
#[command(after_help = "Each rank finds its number in PMI_RANK, and their count in PMI_SIZE.")]
pub struct Run {
    /// How many ranks to start, from 1 to 4096
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    #[arg(value_parser = RangedU64ValueParser::<usize>::new().range(1..=MOST_RANKS))]
    ranks: usize,
    /// Leave the ranks free to run on any core
    #[arg(long)]
    no_bind: bool,
    /// How long ranks have to end, after a signal or a failure, before they are killed
    #[arg(long, value_name = "DURATION", default_value = "5s")]
    #[arg(value_parser = duration_within(Duration::ZERO..=WEEK))]
    grace: Duration,
    /// The program that each rank runs, and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

pub fn run(run: Run) -> Result<ExitCode> {
    let signals = Signals::capture().context("cannot take over the signals")?;
    let (notices, to_supervisor) = io::pipe().context("cannot make a pipe")?;
    let job = format!("run-{}", std::process::id());
    let family = Family::found()?;
    match sys::fork().context("cannot start a process; check `ulimit -u`")? {
        Some(supervisor) => {
            drop(notices);
            relay(&signals, supervisor, to_supervisor)
        }
        None => {
            drop((to_supervisor, family));
            supervisor::supervise(&run, &job, &signals, notices)
        }
    }
}

/// Tells the supervisor of each signal until it ends, and gives its status.
fn relay(signals: &Signals, supervisor: Pid, mut notices: PipeWriter) -> Result<ExitCode> {
    loop {
        let notice = signals.next()?;
        if notice.signal != Signal::SIGCHLD {
            // If the supervisor has ended, that is the next thing we hear.
            let _ = notices.write_all(&notice.to_bytes());
        } else if let Some((_, status)) = waitpid(Some(supervisor), WaitOptions::NOHANG)? {
            let Some(code) = status.exit_status() else {
                bail!("the process that supervises the ranks was killed, so they were too");
            };
            return Ok(ExitCode::from(code as u8));
        }
    }
}
