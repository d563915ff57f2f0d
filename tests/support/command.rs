//! Runs the project's programs as a user would.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsFd;
use std::process::{Child, ChildStderr, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::PATIENCE;

pub const KEY: &str = "a-key-that-only-these-tests-have";

/// A program that inherits none of the developer's settings, and stays on loopback.
pub fn program(path: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(path);
    for (name, _) in
        std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("SPINWIRE_"))
    {
        command.env_remove(name);
    }
    command.env("SPINWIRE_BIND", "127.0.0.1").env("SPINWIRE_KEY", KEY);
    command.env("SPINWIRE_MULTICAST_TTL", "0");
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// The program and arguments of `inner`, run as an ordinary user with so many KiB of locked memory.
pub fn under_memlock(limit: u32, inner: &Command) -> Command {
    let mut command = program("sh");
    command.args(["-c", &format!(r#"ulimit -l {limit} && exec "$@""#), "sh"]);
    if rustix::process::geteuid().is_root() {
        command.args(["setpriv", "--bounding-set", "-ipc_lock", "--inh-caps", "-ipc_lock"]);
    }
    command.arg(inner.get_program()).args(inner.get_args());
    command
}

/// The `spinwire` command with these words.
pub fn spinwire(arguments: &str) -> Command {
    let mut command = program(env!("CARGO_BIN_EXE_spinwire"));
    command.args(arguments.split_whitespace());
    command
}

/// A process that is killed if the test ends first.
pub struct Running {
    pub child: Child,
    errors: BufReader<ChildStderr>,
}

#[derive(Debug)]
pub struct Ended {
    pub code: Option<i32>,
    pub output: Vec<u8>,
    pub errors: String,
}

pub fn start(command: &mut Command) -> Running {
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    Running { errors: BufReader::new(child.stderr.take().unwrap()), child }
}

pub fn run(command: &mut Command) -> Ended {
    start(command).end()
}

/// Starts `command` as a listener on a free port, and gives its address.
pub fn listen(command: &mut Command) -> (Running, String) {
    let mut running = start(command.args(["--listen", "127.0.0.1:0"]));
    let line = running.next_error_line();
    let address = line.trim().strip_prefix("listening on ").unwrap_or_else(|| panic!("{line}"));
    (running, address.into())
}

/// A pipe whose `end`, 0 for reading or 1 for writing, an earlier program has left non-blocking.
pub fn nonblocking_pipe(end: usize) -> (PipeReader, PipeWriter) {
    let (reader, writer) = std::io::pipe().unwrap();
    rustix::io::ioctl_fionbio([reader.as_fd(), writer.as_fd()][end], true).unwrap();
    (reader, writer)
}

/// Reads all of a pipe, but only once its writer has had time to fill it.
pub fn read_late(mut pipe: PipeReader) -> Vec<u8> {
    super::until(|| rustix::io::ioctl_fionread(&pipe).unwrap() > 0);
    std::thread::sleep(Duration::from_millis(300));
    let mut bytes = Vec::new();
    pipe.read_to_end(&mut bytes).unwrap();
    bytes
}

/// A line of about a hundred bytes for each number.
pub fn numbered_lines(numbers: impl IntoIterator<Item = u64>) -> String {
    numbers.into_iter().map(|number| format!("{number:99}\n")).collect()
}

impl Running {
    /// Writes `data` to its input, and closes that. The count follows how much it has taken.
    pub fn feed(&mut self, data: Vec<u8>) -> Arc<AtomicUsize> {
        let (mut input, taken) = (self.child.stdin.take().unwrap(), Arc::new(AtomicUsize::new(0)));
        let count = taken.clone();
        std::thread::spawn(move || {
            data.chunks(100_003).try_for_each(|piece| {
                input.write_all(piece).map(|()| _ = count.fetch_add(piece.len(), Relaxed))
            })
        });
        taken
    }

    pub fn next_error_line(&mut self) -> String {
        let mut line = String::new();
        self.errors.read_line(&mut line).unwrap();
        line
    }

    /// Waits for it to end by itself, reading its output unless that has been taken.
    pub fn end(mut self) -> Ended {
        let reader = self.child.stdout.take().map(|mut pipe| {
            std::thread::spawn(move || {
                let mut output = Vec::new();
                pipe.read_to_end(&mut output).map(|_| output).unwrap()
            })
        });
        let begun = Instant::now();
        while self.child.try_wait().unwrap().is_none() {
            assert!(begun.elapsed() < 2 * PATIENCE, "the process did not end");
            std::thread::sleep(Duration::from_millis(10));
        }
        let mut errors = String::new();
        self.errors.read_to_string(&mut errors).unwrap();
        let output = reader.map(|reader| reader.join().unwrap()).unwrap_or_default();
        Ended { code: self.child.wait().unwrap().code(), output, errors }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    /// The output of a run that must have succeeded.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!(self.code, Some(0), "{}", self.errors);
        self.output
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_slice(&self.bytes()).unwrap()
    }

    #[track_caller]
    pub fn assert_fails(&self, code: i32, words: &str) {
        assert!(
            self.code == Some(code) && self.errors.contains(words),
            "{:?}: {}",
            self.code,
            self.errors
        );
    }
}
