//! Many workers that stream at once: all to one, or each to every other.
//!
//! The ranks are workers of the two processes. An incast has its receiver in the leader and its
//! senders in the follower. An all-to-all has half of its ranks in each.

use std::mem::take;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread;
use std::time::Instant;

use anyhow::Result;
use spinwire::{Event, Peer, Worker};

use super::CHANNEL;
use super::inbox::Inbox;
use super::outbox::try_send;
use crate::host;
use crate::order::{Done, Ready};
use crate::payload::{Payload, damaged};
use crate::plan::{Api, Group, Work, Workload};
use crate::session::Session;
use crate::tally::Tally;

/// Messages to one peer before the next has its turn.
const SENDS_IN_A_TURN: u64 = 64;

pub struct Rank {
    pub worker: Worker,
    /// With the messages sent to each in this round.
    targets: Vec<(Peer, u64)>,
    sources: u64,
    /// The messages taken in this round, by the sender's index.
    received: Vec<u64>,
    missing: u64,
    inbox: Inbox,
    scratch: Vec<u8>,
}

/// What the threads of one process share during a round.
struct Round {
    api: Api,
    payload: Payload,
    count: u64,
    has_begun: AtomicBool,
    is_over: AtomicBool,
    /// Ranks that still miss a message.
    waiting: AtomicUsize,
}

/// Makes this end's ranks, and connects each to those that it sends to or hears from.
fn assemble(
    session: &mut Session,
    is_incast: bool,
    ranks: usize,
    leads: bool,
) -> Result<Vec<Rank>> {
    let in_leader = if is_incast { 1 } else { ranks / 2 };
    let ours = if leads { 0..in_leader } else { in_leader..ranks };
    let workers = ours.clone().map(|_| session.node.worker()).collect::<Result<Vec<_>, _>>()?;
    let mut addresses = session.swap_addresses(&workers, ranks - ours.len())?;
    addresses.splice(ours.start..ours.start, workers.iter().map(Worker::address));
    let sends = |from, to| from != to && (!is_incast || to == 0);
    let connect = |(rank, mut worker): (usize, Worker)| {
        let (mut targets, mut sources, mut slots) = (Vec::new(), 0, 0);
        // Each starts with its neighbour, so that they do not all fall on the same rank at once.
        for other in (1..ranks).map(|step| (rank + step) % ranks) {
            if sends(rank, other) || sends(other, rank) {
                let peer = worker.connect(&addresses[other])?;
                targets.extend(sends(rank, other).then_some((peer, 0)));
                sources += u64::from(sends(other, rank));
                slots = slots.max(peer.index() + 1);
            }
        }
        let (received, (inbox, scratch)) = (vec![0; slots], Default::default());
        Ok(Rank { worker, targets, sources, received, missing: 0, inbox, scratch })
    };
    ours.zip(workers).map(connect).collect()
}

impl Rank {
    fn prepare(&mut self, round: &Round) -> Result<()> {
        self.targets.iter_mut().for_each(|(_, sent)| *sent = 0);
        self.received.fill(0);
        self.missing = self.sources * round.count;
        self.scratch = round.payload.buffer();
        if self.missing != 0 {
            self.inbox = Inbox::open(&mut self.worker, round.api, round.payload)?;
            round.waiting.fetch_add(1, Relaxed);
        }
        Ok(())
    }

    /// Sends what the peers have room for and takes what has come. Returns how much that was.
    fn turn(&mut self, round: &Round) -> Result<usize> {
        let Self { worker, targets, received, missing, inbox, scratch, .. } = self;
        let payload = round.payload;
        let (mut work, mut bad) = (0, None);
        for (peer, sent) in targets {
            for number in *sent..round.count.min(*sent + SENDS_IN_A_TURN) {
                payload.write(scratch, number);
                if !try_send(worker, round.api, *peer, CHANNEL, scratch)? {
                    break;
                }
                *sent += 1;
                work += 1;
            }
        }
        work += inbox.poll(worker, |peer, data| {
            let number = &mut received[peer.index()];
            if *number == round.count || !payload.is_intact(data, *number) {
                return bad = Some(*number);
            }
            *number += 1;
            *missing -= 1;
            if *missing == 0 {
                round.waiting.fetch_sub(1, Relaxed);
            }
        })?;
        bad.map_or(Ok(()), damaged)?;
        match worker.next_event() {
            Some(Event::Down { failure, .. }) => Err(failure.into()),
            _ => Ok(work),
        }
    }
}

fn turn_all(ranks: &mut [Rank], round: &Round) -> Result<usize> {
    ranks.iter_mut().map(|rank| rank.turn(round)).sum()
}

/// A thread besides the pinned one.
fn assist(ranks: &mut [Rank], round: &Round) -> Result<()> {
    host::unpin()?;
    while !round.is_over.load(Relaxed) {
        if !round.has_begun.load(Relaxed) || turn_all(ranks, round)? == 0 {
            thread::yield_now();
        }
    }
    Ok(())
}

/// Each end says when its ranks have all their messages, and drives them until the other has too.
fn conduct(session: &mut Session, ranks: &mut [Rank], round: &Round) -> Result<()> {
    let mut their_word = Some(session.expect()?);
    let mut has_told = false;
    round.has_begun.store(true, Relaxed);
    while (their_word.is_some() || !has_told) && !round.is_over.load(Relaxed) {
        let work = turn_all(ranks, round)?;
        if !has_told && round.waiting.load(Relaxed) == 0 {
            session.tell(&Done)?;
            has_told = true;
        }
        if let Some(expected) = their_word.filter(|_| work == 0)
            && let Some(Done) = session.heard(expected)?
        {
            their_word = None;
        }
        session.stay_awake(work)?;
    }
    Ok(())
}

/// Either end's part: `count` messages from each sender to each of its targets. The leader has the
/// `tally`.
pub fn play(
    session: &mut Session,
    work: Work,
    group: Group,
    payload: Payload,
    count: u64,
    tally: Option<&mut Tally>,
) -> Result<()> {
    let (is_incast, leads) = (matches!(work.workload, Workload::Incast(_)), tally.is_some());
    let mut ranks = take(&mut session.ranks);
    if ranks.is_empty() {
        ranks = assemble(session, is_incast, group.ranks as usize, leads)?;
    }
    let (has_begun, is_over, waiting) = Default::default();
    let round = &Round { api: work.api, payload, count, has_begun, is_over, waiting };
    ranks.iter_mut().try_for_each(|rank| rank.prepare(round))?;
    let share = ranks.len().div_ceil(group.threads as usize);
    let (own, others) = ranks.split_at_mut(share);
    let ending = |outcome: Result<()>| {
        round.is_over.store(true, Relaxed);
        outcome
    };
    thread::scope(|scope| {
        let threads: Vec<_> = others
            .chunks_mut(share)
            .map(|its| scope.spawn(|| ending(assist(its, round))))
            .collect();
        let mut timed = || {
            // The follower says that it is ready, and the leader that the clock runs.
            if leads {
                let Ready = session.hear()?;
            }
            let start = Instant::now();
            session.tell(&Ready)?;
            if !leads {
                let Ready = session.hear()?;
            }
            conduct(session, own, round).map(|()| start)
        };
        let pairs = u64::from(group.ranks - 1) * if is_incast { 1 } else { group.ranks.into() };
        let counted = timed().map(|start| tally.map_or((), |it| it.count(pairs * count, start)));
        ending(counted)?;
        threads.into_iter().try_for_each(|thread| thread.join().expect("a rank's thread panicked"))
    })?;
    ranks.iter_mut().for_each(|rank| take(&mut rank.inbox).close(&mut rank.worker));
    session.ranks = ranks;
    Ok(())
}
