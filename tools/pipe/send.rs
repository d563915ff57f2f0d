//! The connector's end.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use spinwire::{Completion, Envelope, Outcome, Peer, Selector, SendError, Worker};

use super::{ANSWER, CHUNK, CHUNK_BYTES, CHUNKS, GREETING, PROTOCOL, succeeded, tell_of_rail};
use crate::input::Input;

const LONGEST_ANSWER: usize = 1024;

pub fn run(mut worker: Worker, listener: &str) -> Result<()> {
    let peer = worker.dial(spinwire::HostPort(listener.into()))?;
    let outcome = stream(&mut worker, peer);
    match outcome {
        // The answer is in, so a listener that has left already is no error.
        Ok(()) => drop(worker.close(peer, Duration::from_secs(1))),
        Err(_) => worker.abort(peer),
    }
    outcome
}

fn stream(worker: &mut Worker, peer: Peer) -> Result<()> {
    worker.send_tagged(peer, GREETING, PROTOCOL)?;
    let answer =
        worker.post_receive(Selector::new(ANSWER).source(peer), vec![0; LONGEST_ANSWER])?;
    let mut input = Input::open(worker, CHUNKS, CHUNK_BYTES)?;

    let (mut next, mut sent, mut is_ended) = (None, 0, false);
    loop {
        let mut work = worker.poll();
        while let Some(completion) = worker.next_completion() {
            if completion.operation == answer {
                return judge(completion, is_ended.then_some(sent));
            }
            // If this send failed, so will the answer.
            input.recycle(completion.buffer);
        }
        while let Some(chunk) = next.take().or_else(|| input.take()) {
            let chunk: Vec<u8> = chunk?;
            let length = chunk.len() as u64;
            // Synchronous, so that a stalled reader holds up this end and nothing piles up there.
            match worker.post_send(peer, Envelope::new(CHUNK).synchronous(), chunk) {
                Ok(_) => (sent, is_ended, work) = (sent + length, length == 0, work + 1),
                Err(rejected) if rejected.error == SendError::Unusable => bail!(rejected.error),
                // Back-pressure clears, and a failure comes with the answer, which may say why.
                Err(rejected) => {
                    next = Some(Ok(rejected.buffer));
                    break;
                }
            }
        }
        while let Some(event) = worker.next_event() {
            tell_of_rail(worker, &event);
        }
        worker.idle(work);
    }
}

/// `sent` is the length of the whole input, if it has ended.
fn judge(answer: Completion, sent: Option<u64>) -> Result<()> {
    let answer = succeeded(answer).context("not all of the input is known to have arrived")?;
    let complaint = String::from_utf8_lossy(answer.data());
    ensure!(complaint.is_empty(), "the listener says: {}", complaint.escape_debug());
    match answer.outcome {
        Outcome::Received(status) if Some(status.immediate) == sent => Ok(()),
        _ => bail!("the listener ended without all of the input"),
    }
}
