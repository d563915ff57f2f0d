//! Passing on what the ranks print, in whole lines.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Child;

use super::readiness::await_readable;
use crate::blocking::Blocking;

/// A longer line is passed on in parts.
const LONGEST_LINE: usize = 1 << 20;

/// Our standard output or error.
struct Sink {
    /// Rank 0 may share our terminal, and make it non-blocking.
    file: Blocking<File>,
    /// The rank whose last line here has no end yet.
    unfinished: Option<usize>,
}

impl Sink {
    fn write(&mut self, rank: usize, bytes: &[u8]) -> io::Result<()> {
        let Some(&last) = bytes.last() else { return Ok(()) };
        if self.unfinished.is_some_and(|other| other != rank) {
            self.unfinished = None;
            self.write(rank, b"\n")?;
        }
        self.unfinished = (last != b'\n').then_some(rank);
        self.file.write_all(bytes)
    }
}

struct Source {
    pipe: File,
    rank: usize,
    sink: usize,
    partial: Vec<u8>,
}

impl Source {
    /// Returns whether more may come.
    fn pass_on(&mut self, sink: &mut Sink, buffer: &mut [u8]) -> io::Result<bool> {
        let len = self.pipe.read(buffer)?;
        let line_end = buffer[..len].iter().rposition(|&byte| byte == b'\n');
        let held = self.partial.len();
        self.partial.extend(&buffer[..len]);
        let ready = match line_end {
            Some(end) => held + end + 1,
            None if len == 0 || held + len > LONGEST_LINE => held + len,
            None => 0,
        };
        sink.write(self.rank, self.partial.drain(..ready).as_slice())?;
        Ok(len > 0)
    }
}

pub struct Output {
    sources: Vec<Source>,
    sinks: [Sink; 2],
}

impl Output {
    /// Takes the pipes of the ranks, which come in their order.
    pub fn of<'a>(ranks: impl Iterator<Item = &'a mut Child>) -> io::Result<Self> {
        let sources = ranks.enumerate().flat_map(|(rank, child)| {
            let pipes =
                [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
            let source = move |(sink, pipe): (usize, OwnedFd)| Source {
                pipe: pipe.into(),
                rank,
                sink,
                partial: Vec::new(),
            };
            pipes.into_iter().flatten().enumerate().map(source)
        });
        let files = [
            io::stdout().as_fd().try_clone_to_owned()?,
            io::stderr().as_fd().try_clone_to_owned()?,
        ];
        let sinks = files.map(|file| Sink { file: Blocking(file.into()), unfinished: None });
        Ok(Self { sources: sources.collect(), sinks })
    }

    /// Runs until every pipe has ended. A pipe whose output cannot be written is closed, so that its
    /// rank learns of it as if it had written there itself.
    pub fn forward(mut self) -> io::Result<()> {
        let (mut buffer, mut outcome) = (vec![0; 64 << 10], Ok(()));
        while !self.sources.is_empty() {
            let pipes = self.sources.iter().map(|source| source.pipe.as_fd()).enumerate();
            for index in await_readable(pipes, None)?.into_iter().rev() {
                let source = &mut self.sources[index];
                match source.pass_on(&mut self.sinks[source.sink], &mut buffer) {
                    Ok(true) => continue,
                    Err(error) if error.kind() != ErrorKind::BrokenPipe => outcome = Err(error),
                    _ => {}
                }
                self.sources.swap_remove(index);
            }
        }
        outcome
    }
}
