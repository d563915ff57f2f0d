//! Standard input, read on a thread of its own so that a worker is polled however long it blocks.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::AsFd;
use std::sync::mpsc;

use anyhow::{Context, Result};
use spinwire::{RingReader, RingWriter, Worker};

use crate::blocking::Blocking;
use crate::exit::bad_input;

pub struct Input {
    filled: RingReader<io::Result<Vec<u8>>>,
    free: mpsc::Sender<Vec<u8>>,
}

impl Input {
    /// Reads at most `chunks` chunks of `chunk_bytes` ahead. Each one wakes `worker`.
    pub fn open(worker: &Worker, chunks: usize, chunk_bytes: usize) -> Result<Self> {
        let (filled_in, filled) = worker.ring_in(chunks);
        let (free, free_out) = mpsc::channel();
        (0..chunks).try_for_each(|_| free.send(Vec::new()))?;
        // `Stdin` takes a descriptor that is not open for reading for an empty one.
        let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        std::thread::Builder::new()
            .spawn(move || read(input, chunk_bytes, &free_out, &filled_in))?;
        Ok(Self { filled, free })
    }

    /// The next chunk, if it has come. An empty one is the end.
    pub fn take(&mut self) -> Option<Result<Vec<u8>>> {
        Some(self.filled.pop()?.context("cannot read standard input").map_err(bad_input))
    }

    /// Gives a chunk back to be filled again.
    pub fn recycle(&self, chunk: Vec<u8>) {
        // A reader that has ended needs no buffers.
        let _ = self.free.send(chunk);
    }
}

/// Fills buffers until the input ends or fails.
fn read(
    input: File,
    chunk_bytes: usize,
    free: &mpsc::Receiver<Vec<u8>>,
    filled: &RingWriter<io::Result<Vec<u8>>>,
) {
    let (mut input, mut landing) = (Blocking(input), vec![0; chunk_bytes]);
    for mut chunk in free {
        let read = input.read(&mut landing);
        let is_last = !matches!(read, Ok(1..));
        // A copy of what was read costs less than padding a short chunk out again for each read.
        let chunk = read.map(|length| {
            landing[..length].clone_into(&mut chunk);
            chunk
        });
        assert!(filled.push(chunk).is_ok(), "the ring has room for every buffer");
        if is_last {
            return;
        }
    }
}
