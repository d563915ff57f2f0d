//! One end of a step, in a process of its own, so that a crash or a hang costs only that step.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::run::die_with_this_thread;
use crate::span::{MILLISECOND, SECOND};

/// Of each stream, the end is kept.
const LONGEST_TEXT: u64 = 64 << 10;
const LONGEST_JSON: u64 = 16 << 20;

pub struct Process {
    child: Child,
    command: String,
    output: File,
    errors: File,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Transcript {
    pub command: String,
    /// How it ended, unless that was with success.
    pub failure: Option<String>,
    /// As JSON if it is that, and else as text.
    pub output: Value,
    pub errors: String,
}

impl Transcript {
    /// Of a process that runs for at most `limit`.
    pub fn of(command: Command, limit: Duration) -> Self {
        let name = command.get_program().display().to_string();
        match Process::start(command) {
            Ok(process) => process.end(limit),
            Err(error) => Self { failure: Some(format!("{name}: {error}")), ..Self::default() },
        }
    }

    /// The failure, with the last words that may explain it.
    pub fn complaint(&self) -> Option<String> {
        let failure = self.failure.as_ref()?;
        let said = self.output.as_str().unwrap_or_default().lines().chain(self.errors.lines());
        let mut said =
            said.map(str::trim).filter(|it| !it.is_empty() && !it.starts_with(LISTENING));
        Some(said.next_back().map_or(failure.clone(), |last| format!("{failure}: {last}")))
    }
}

const LISTENING: &str = "listening on ";

impl Process {
    pub fn start(mut command: Command) -> io::Result<Self> {
        let (output, errors) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.stdin(Stdio::null()).stdout(output.try_clone()?).stderr(errors.try_clone()?);
        die_with_this_thread(&mut command);
        let words = [command.get_program()].into_iter().chain(command.get_args());
        let words = words.map(|word| word.display()).join(" ");
        Ok(Self { child: command.spawn()?, command: words, output, errors })
    }

    /// Asks `look` until it answers, the process has ended or `limit` has passed.
    pub fn watch<T>(&mut self, limit: Duration, look: impl Fn(&Self) -> Option<T>) -> Option<T> {
        let start = Instant::now();
        while self.status().is_none() && start.elapsed() < limit {
            if let Some(seen) = look(self) {
                return Some(seen);
            }
            std::thread::sleep(20 * MILLISECOND);
        }
        None
    }

    /// The port that one of our commands says it listens on.
    pub fn announced_port(&self) -> Option<u16> {
        let errors = tail(&self.errors, LONGEST_TEXT);
        let (address, _) = errors.split_once(LISTENING)?.1.split_once('\n')?;
        address.rsplit_once(':')?.1.parse().ok()
    }

    /// Waits for `limit`, and then kills it.
    pub fn end(mut self, limit: Duration) -> Transcript {
        self.watch(limit, |_| None::<()>);
        let failure = match self.status() {
            Some(status) => (!status.success()).then(|| status.to_string()),
            None => Some("killed, as its time was up".into()),
        };
        let json = serde_json::from_str(&tail(&self.output, LONGEST_JSON));
        let output = json.unwrap_or_else(|_| tail(&self.output, LONGEST_TEXT).into());
        let errors = tail(&self.errors, LONGEST_TEXT);
        Transcript { command: self.command.clone(), failure, output, errors }
    }

    fn status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().ok().flatten()
    }
}

impl Drop for Process {
    /// One that is stuck in a driver cannot die, and is left behind.
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.watch(5 * SECOND, |_| None::<()>);
    }
}

/// Leaves the file's offset, which the writer shares, where it is.
fn tail(file: &File, most: u64) -> String {
    let length = file.metadata().map_or(0, |it| it.len());
    let mut bytes = vec![0; length.min(most) as usize];
    match file.read_exact_at(&mut bytes, length.saturating_sub(most)) {
        Ok(()) => String::from_utf8_lossy(&bytes).into(),
        Err(error) => format!("cannot be read: {error}"),
    }
}
