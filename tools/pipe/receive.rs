//! The listener's end.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use spinwire::{Completion, Envelope, Event, Outcome, Peer, RingWriter, Selector, Worker};

use super::{ANSWER, CHUNK, CHUNK_BYTES, CHUNKS, GREETING, PROTOCOL, succeeded, tell_of_rail};
use crate::blocking::Blocking;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);
/// The longest that turning a connector away holds up the stream.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(1);
const BUSY: &str = "it is busy with another connector, and takes only one; start another listener";
const CUT_SHORT: &str = "the output is incomplete";

pub fn run(mut worker: Worker) -> Result<()> {
    let peer = loop {
        if let Event::Up { peer, .. } = worker.wait_event(Duration::MAX)? {
            break peer;
        }
    };
    let written = greet(&mut worker, peer).and_then(|()| stream(&mut worker, peer));
    let (count, complaint) = match &written {
        Ok(count) => (*count, String::new()),
        Err(error) => (0, format!("{error:#}")),
    };
    answer(&mut worker, peer, (count, &complaint), ANSWER_TIMEOUT);
    written.map(drop)
}

/// This end's status rests on what it wrote. A connector that misses the answer fails by itself.
fn answer(worker: &mut Worker, peer: Peer, (count, complaint): (u64, &str), timeout: Duration) {
    let envelope = Envelope::new(ANSWER).immediate(count);
    if worker.send_blocking(peer, envelope, complaint.into(), timeout).is_ok() {
        let _ = worker.close(peer, timeout);
    }
}

/// Only once it has greeted, as it is then ready for an answer.
fn refuse_latecomer(worker: &mut Worker) {
    if let Some(greeting) = worker.claim(GREETING) {
        answer(worker, greeting.status().source, (0, BUSY), REFUSAL_TIMEOUT);
    }
}

fn greet(worker: &mut Worker, peer: Peer) -> Result<()> {
    let greeting =
        worker.receive(Selector::new(GREETING).source(peer), vec![0; 64], Duration::MAX)?;
    ensure!(
        greeting.data() == PROTOCOL,
        "the other end is not `spinwire pipe` of this version; run the same at both"
    );
    Ok(())
}

/// Returns how many bytes it wrote, once that is all of them.
fn stream(worker: &mut Worker, peer: Peer) -> Result<u64> {
    let output = Blocking(File::from(io::stdout().as_fd().try_clone_to_owned()?));
    let (emptied_in, mut emptied) = worker.ring_in(CHUNKS);
    let (filled, filled_out) = mpsc::channel();
    std::thread::Builder::new().spawn(move || write_output(output, &filled_out, &emptied_in))?;

    let selector = Selector::new(CHUNK).source(peer);
    let posted = (0..CHUNKS).map(|_| worker.post_receive(selector, vec![0; CHUNK_BYTES]));
    let mut posted = posted.collect::<Result<VecDeque<_>, _>>()?;
    let (mut received, mut with_writer, mut is_ended) = (0, 0, false);
    while !is_ended || with_writer > 0 {
        let mut work = worker.poll();
        while let Some(buffer) = emptied.pop() {
            let buffer = buffer.context("cannot write to standard output")?;
            posted.push_back(worker.post_receive(selector, buffer)?);
            (with_writer, work) = (with_writer - 1, work + 1);
        }
        // Large chunks may complete in any order, but were matched in the order of posting.
        while !is_ended
            && let Some(chunk) = posted.front().and_then(|&oldest| worker.completion_of(oldest))
        {
            posted.pop_front();
            let chunk = succeeded(chunk).context(CUT_SHORT)?;
            ensure!(
                matches!(chunk.outcome, Outcome::Received(_)),
                "{CUT_SHORT}: a chunk was too long"
            );
            received += chunk.data().len() as u64;
            (with_writer, is_ended) = (with_writer + 1, chunk.data().is_empty());
            // A writer that has failed has said why.
            let _ = filled.send(chunk);
        }
        while let Some(event) = worker.next_event() {
            match event {
                Event::Down { peer: gone, failure, .. } if gone == peer && !is_ended => {
                    return Err(failure).context(CUT_SHORT);
                }
                _ => tell_of_rail(worker, &event),
            }
        }
        refuse_latecomer(worker);
        worker.idle(work);
    }
    Ok(received)
}

fn write_output(
    mut output: Blocking<File>,
    filled: &mpsc::Receiver<Completion>,
    emptied: &RingWriter<io::Result<Vec<u8>>>,
) {
    for chunk in filled {
        let written = output.write_all(chunk.data());
        let has_failed = written.is_err();
        assert!(
            emptied.push(written.map(|()| chunk.buffer)).is_ok(),
            "the ring has room for every buffer"
        );
        if has_failed {
            return;
        }
    }
}
