//! `spinwire pipe`: carries the connector's standard input to the listener's standard output.
//!
//! The connector sends a greeting, then chunks, then an empty chunk. The listener answers once,
//! with the count of bytes that it wrote or with why it could not. At each end a thread does the
//! blocking I/O, so that the worker is always polled and a dead peer is noticed.

mod receive;
mod send;

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use spinwire::{Completion, Event, Node, Outcome, Worker};

use crate::exit::note;
use crate::key::NewKey;
use crate::link_options::{LinkOptions, blame, frugal, listening_address};

/// The tags of the three kinds of message.
const GREETING: u64 = 0;
const CHUNK: u64 = 1;
const ANSWER: u64 = 2;

const PROTOCOL: &[u8] = b"spinwire pipe 1";
/// Each end holds this many chunks of this size, and no more.
const CHUNKS: usize = 16;
const CHUNK_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Pipe {
    /// Write what one connector sends to standard output
    #[arg(long, value_name = "ADDR", required_unless_present = "connect")]
    listen: Option<String>,
    /// Send standard input to a listener
    #[arg(long, value_name = "ADDR", conflicts_with = "listen")]
    connect: Option<String>,
    #[command(flatten)]
    link: LinkOptions,
}

pub fn run(pipe: Pipe) -> Result<ExitCode> {
    carry(&pipe).map(|()| ExitCode::SUCCESS).map_err(blame)
}

fn carry(Pipe { listen, connect, link }: &Pipe) -> Result<()> {
    let (node, outcome);
    if let Some(address) = listen {
        let address = listening_address(address)?;
        let settings = frugal(link.settings()?);
        let new_key = NewKey::if_missing(&settings)?;
        node = Node::listen(settings, address)?;
        let worker = node.worker()?;
        if address.port() == 0 {
            note(format_args!("listening on {}", node.local_addr()));
        }
        new_key.announce();
        outcome = receive::run(worker);
    } else {
        let address = connect.as_deref().expect("one is required").trim();
        let settings = frugal(link.settings_towards(&link.find(address)?)?);
        NewKey::if_missing(&settings)?.announce();
        node = Node::start(settings)?;
        outcome = send::run(node.worker()?, address);
    }
    node.notices().iter().for_each(|notice| note(format_args!("warning: {notice}")));
    outcome
}

/// A pipe may run for hours, so news of a rail does not wait for its end.
fn tell_of_rail(worker: &mut Worker, event: &Event) {
    let (peer, rail, state) = match *event {
        Event::RailDown { peer, rail, .. } => (peer, rail, "down; its traffic takes the others"),
        Event::RailUp { peer, rail, .. } => (peer, rail, "back"),
        _ => return,
    };
    let device = worker.rails(peer).into_iter().nth(rail).and_then(|rail| rail.device);
    let place = device.map(|device| format!(" on {device}")).unwrap_or_default();
    note(format_args!("rail {rail}{place} is {state}"));
}

fn succeeded(completion: Completion) -> Result<Completion> {
    match completion.outcome {
        Outcome::Failed(failure) => Err(failure.into()),
        _ => Ok(completion),
    }
}
