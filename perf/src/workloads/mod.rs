//! Both parts of each workload.

mod access;
mod cold;
mod fanout;
mod group;
mod handoff;
mod inbox;
mod load;
mod outbox;
mod ping_pong;
mod shared;
mod stream;
mod waiting;

use std::time::Instant;

use anyhow::{Result, bail};
use quanta::Clock;
use spinwire::{Envelope, Selector};

pub use cold::Fresh;
pub use fanout::Fan;
pub use group::Rank;
pub use handoff::handoff;

use crate::order::{Done, Ready};
use crate::payload::Payload;
use crate::plan::{Stream, Work, Workload};
use crate::session::Session;
use crate::tally::Tally;

const CHANNEL: u8 = 0;
/// The channel, or the tag, of the message that ends a round whose count is not known beforehand.
const LAST: u8 = 1;
const CONTEXT: u32 = 1;
const LEADER_ALONE: &str = "the follower has no part in a handoff";

#[inline]
fn envelope(tag: u64) -> Envelope {
    Envelope::new(tag).context(CONTEXT)
}

#[inline]
fn selector(session: &Session, tag: u64) -> Selector {
    Selector::new(tag).context(CONTEXT).source(session.peer)
}

/// How many messages are under way at once: enough to keep the link busy, and few enough to stay
/// in the cache.
fn window(payload: Payload) -> usize {
    ((256 << 10) / payload.size.max(1)).clamp(2, 512)
}

/// Has `count` buffers at hand, so that none is made while the clock runs.
fn stock(session: &mut Session, payload: Payload, count: usize) {
    session.buffers.retain(|buffer| buffer.len() == payload.size);
    session.buffers.resize_with(count, || payload.buffer());
}

#[inline]
fn take_buffer(session: &mut Session) -> Vec<u8> {
    session.buffers.pop().expect("stocked before the round")
}

/// The leader's part of a round that it has just ordered.
pub fn lead(
    session: &mut Session,
    work: Work,
    thorough: bool,
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
) -> Result<()> {
    let payload = Payload { size: work.size, thorough };
    let Stream { batch, lone } = match work.workload {
        Workload::Latency => {
            return ping_pong::lead(session, work.api, payload, count, clock, tally);
        }
        Workload::Match { depth } | Workload::Unexpected { depth } => {
            return waiting::receive(session, payload, depth, count, tally);
        }
        Workload::Load(load) => {
            return load::generate(session, work.api, payload, load, count, clock, tally);
        }
        Workload::Incast(group) | Workload::Alltoall(group) => {
            return group::play(session, work, group, payload, count, Some(tally));
        }
        Workload::First | Workload::Cold(_) => {
            return cold::lead(session, work, payload, clock, tally);
        }
        Workload::Fanout(fanout) => {
            return fanout::lead(session, fanout, payload, count, clock, tally);
        }
        Workload::Put(_) | Workload::Get(_) | Workload::Atomic(_) => {
            return access::lead(session, work.workload, payload, count, clock, tally);
        }
        Workload::Handoff => bail!(LEADER_ALONE),
        Workload::Rate(stream) => stream,
        Workload::Bandwidth => Stream::in_batches(1),
    };
    let mut outbox = stream::outbox(session, work.api, payload, batch);
    let Ready = session.hear()?;
    let start = Instant::now();
    if lone {
        stream::send_lone(session, &mut outbox, count)?;
    } else {
        stream::send(session, &mut outbox, count, batch)?;
    }
    let Done = session.hear()?;
    tally.count(count, start);
    outbox.close(session)
}

pub fn follow(session: &mut Session, work: Work, thorough: bool, count: u64) -> Result<()> {
    let payload = Payload { size: work.size, thorough };
    match work.workload {
        Workload::Latency => ping_pong::follow(session, work.api, payload, count),
        Workload::Rate(_) | Workload::Bandwidth => stream::receive(session, work, payload, count),
        Workload::Match { depth } | Workload::Unexpected { depth } => {
            waiting::send(session, payload, depth, count)
        }
        Workload::Load(_) => load::respond(session, work.api, payload),
        Workload::Incast(group) | Workload::Alltoall(group) => {
            group::play(session, work, group, payload, count, None)
        }
        Workload::First | Workload::Cold(_) => cold::follow(session, work, payload),
        Workload::Fanout(fanout) => fanout::follow(session, fanout, payload, count),
        Workload::Put(target) | Workload::Get(target) | Workload::Atomic(target) => {
            access::follow(session, work.workload, target, payload, count)
        }
        Workload::Handoff => bail!(LEADER_ALONE),
    }
}
