//! One rank's share of the pairs.
//!
//! Of each pair, one rank calls and the other echoes. The first message each way is large and
//! checked byte by byte, and the rest are small and timed. The connection then ends, so that a
//! rank holds only a few at a time, however large the job.

use std::collections::HashMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};
use spinwire::{Event, Job, Message, Peer, SendError, Sender, Worker};
use spinwire_control::settings::format_duration;

const CALL: u8 = 0;
const ECHO: u8 = 1;
/// Timed round trips to each rank, of which the best counts.
const TIMED_ROUNDS: u8 = 4;
const TIMED_SIZE: usize = 8;
/// Probes under way at once. One that is slow stops counting, so that dead ranks are awaited
/// side by side.
const WINDOW: usize = 2;
const SLOW: Duration = Duration::from_millis(250);
/// Details that a rank passes on.
const MOST_FAILURES: usize = 16;
pub const MOST_SLOWEST: usize = 5;

#[derive(Clone, Serialize, Deserialize)]
pub struct Pair {
    pub from: usize,
    pub from_host: String,
    pub to: usize,
    pub to_host: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Passed {
    #[serde(flatten)]
    pub pair: Pair,
    pub link: String,
    pub encrypted: bool,
    pub round_trip_ns: u64,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Failed {
    #[serde(flatten)]
    pub pair: Pair,
    pub error: String,
}

/// What one rank has found, of the pairs in which it calls.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Findings {
    pub host: String,
    pub passed: usize,
    /// Of those that passed.
    pub encrypted: usize,
    pub failed: usize,
    pub failures: Vec<Failed>,
    pub slowest: Vec<Passed>,
    pub notices: Vec<String>,
}

pub fn keep_slowest(pairs: &mut Vec<Passed>) {
    pairs.sort_by_key(|passed| std::cmp::Reverse(passed.round_trip_ns));
    pairs.truncate(MOST_SLOWEST);
}

struct Probe {
    pair: Pair,
    started: Instant,
    round: u8,
    /// When this round's call left, once it has.
    sent: Option<Instant>,
    best: Duration,
    is_damaged: bool,
}

struct Prober<'a> {
    job: &'a Job,
    worker: &'a mut Worker,
    size: usize,
    probes: HashMap<Peer, Probe>,
    findings: Findings,
    /// The time that the probes which passed have taken, together.
    time_passing: Duration,
}

/// Gives this rank's findings, and how much longer another rank's probes can take. The worker goes
/// on echoing whenever it is polled.
pub fn run(
    job: &Job,
    worker: &mut Worker,
    size: usize,
    peer_timeout: Duration,
) -> Result<(Findings, Duration)> {
    let (start, rank) = (Instant::now(), job.rank());
    // The library's own verdict comes sooner, and says more. This is for a rank that does not poll.
    let patience = peer_timeout * 3 / 2;
    worker.on_message(CALL, move |sender, call| echo(rank, sender, call));
    let findings = Findings { host: job.host(rank)?, ..Findings::default() };
    let mut prober = Prober {
        job,
        worker,
        size,
        probes: HashMap::new(),
        findings,
        time_passing: Duration::ZERO,
    };
    let mut steps = steps(rank, job.size());
    while !steps.is_empty() || !prober.probes.is_empty() {
        let slow = prober.slow();
        let prompt = prober.probes.values().filter(|probe| probe.started.elapsed() < slow).count();
        for step in steps.by_ref().take(WINDOW.saturating_sub(prompt)) {
            prober.start((rank + step) % job.size())?;
        }
        prober.turn(patience);
    }
    prober.findings.notices = job.node().notices();
    let longest = prober.slow() * (job.size() / 2 / WINDOW) as u32 + patience;
    Ok((prober.findings, longest.saturating_sub(start.elapsed())))
}

/// How far round the ring of ranks `rank` calls: halfway, so that every pair has one caller.
fn steps(rank: usize, size: usize) -> Range<usize> {
    let has_opposite_to_call = size.is_multiple_of(2) && rank < size / 2;
    1..size.div_ceil(2) + usize::from(has_opposite_to_call)
}

/// Differs with the rank that is called, the direction, the round and the place.
fn pattern(called: usize, channel: u8, round: u8, len: usize) -> Vec<u8> {
    let seed = (called as u64) << 32 | u64::from(channel) << 31;
    let word = |index: u64| (seed + index).wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32);
    let mut bytes = vec![0; len.next_multiple_of(8)];
    for (index, chunk) in (1..).zip(bytes.as_chunks_mut().0) {
        *chunk = word(index).to_le_bytes();
    }
    bytes.truncate(len);
    bytes[0] = round;
    bytes
}

/// An empty echo says that the call came damaged.
fn echo(rank: usize, sender: &mut Sender<'_>, call: Message<'_>) {
    let answer = match call.data() {
        data @ &[round, ..] if data == pattern(rank, CALL, round, data.len()) => {
            pattern(rank, ECHO, round, data.len())
        }
        _ => Vec::new(),
    };
    // Our own large call may hold all the room for copies until it is echoed, and so may everyone's
    // round the ring. A loan needs none.
    if sender.send(call.peer(), ECHO, &answer) == Err(SendError::Busy)
        && sender
            .post_active(call.peer(), ECHO, answer)
            .is_err_and(|it| it.error == SendError::Busy)
    {
        call.put_back();
    }
}

impl Probe {
    fn message(&self, channel: u8, size: usize) -> Vec<u8> {
        pattern(self.pair.to, channel, self.round, if self.round == 0 { size } else { TIMED_SIZE })
    }

    fn take_echo(&mut self, data: &[u8], size: usize) {
        let took = self.sent.take().map(|sent| sent.elapsed());
        self.is_damaged |= took.is_none() || data != self.message(ECHO, size);
        self.best = took.filter(|_| self.round > 0).map_or(self.best, |took| took.min(self.best));
        self.round = self.round.saturating_add(1);
    }

    /// Makes the next call if it is due, and gives the outcome once there is one.
    fn advance(
        &mut self,
        worker: &mut Worker,
        peer: Peer,
        size: usize,
        patience: Duration,
    ) -> Option<Result<(), String>> {
        if self.is_damaged {
            return Some(Err(
                "a message arrived damaged; set checksum to true, and check both hosts' memory"
                    .into(),
            ));
        } else if self.round > TIMED_ROUNDS {
            return Some(Ok(()));
        } else if self.started.elapsed() > patience {
            return Some(Err(format!(
                "{} gave no echo within {}; check that it runs, or raise --peer-timeout",
                worker.describe(peer),
                format_duration(patience),
            )));
        } else if self.sent.is_none() {
            let (call, now) = (self.message(CALL, size), Instant::now());
            match worker.send(peer, CALL, &call) {
                Ok(_) => self.sent = Some(now),
                Err(SendError::Busy) => {}
                Err(error) => return Some(Err(error.to_string())),
            }
        }
        None
    }
}

impl Prober<'_> {
    /// On an overloaded host all probes take long, and starting more would make that worse.
    fn slow(&self) -> Duration {
        SLOW.max(4 * self.time_passing / self.findings.passed.max(1) as u32)
    }

    fn start(&mut self, to: usize) -> Result<()> {
        let (from, from_host) = (self.job.rank(), self.findings.host.clone());
        let pair = Pair { from, from_host, to, to_host: self.job.host(to)? };
        let (started, best) = (Instant::now(), Duration::MAX);
        let probe = Probe { pair, started, round: 0, sent: None, best, is_damaged: false };
        self.probes.insert(self.job.peer(self.worker, to)?, probe);
        Ok(())
    }

    fn turn(&mut self, patience: Duration) {
        let Self { worker, probes, size, .. } = self;
        let work = worker.poll_with(|_, echo| {
            if let Some(probe) = probes.get_mut(&echo.peer()) {
                probe.take_echo(echo.data(), *size);
            }
        });
        // The loans of echoes.
        while worker.next_completion().is_some() {}
        let mut ended = Vec::new();
        while let Some(event) = worker.next_event() {
            if let Event::Down { peer, failure, .. } = event {
                ended.push((peer, Err(failure.to_string())));
            }
        }
        for (&peer, probe) in probes {
            ended.extend(
                probe.advance(worker, peer, *size, patience).map(|outcome| (peer, outcome)),
            );
        }
        worker.idle(work + ended.len());
        ended.into_iter().for_each(|(peer, outcome)| self.finish(peer, outcome));
    }

    fn finish(&mut self, peer: Peer, outcome: Result<(), String>) {
        let Some(Probe { pair, started, best, .. }) = self.probes.remove(&peer) else { return };
        let findings = &mut self.findings;
        match outcome {
            Ok(()) => {
                let link = self.worker.link(peer).map(|link| link.to_string()).unwrap_or_default();
                let (encrypted, round_trip_ns) =
                    (self.worker.is_encrypted(peer), best.as_nanos() as u64);
                findings.passed += 1;
                findings.encrypted += usize::from(encrypted);
                self.time_passing += started.elapsed();
                findings.slowest.push(Passed { pair, link, encrypted, round_trip_ns });
                keep_slowest(&mut findings.slowest);
            }
            Err(error) => {
                findings.failed += 1;
                findings.failures.push(Failed { pair, error });
                findings.failures.truncate(MOST_FAILURES);
            }
        }
        self.worker.abort(peer);
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn every_pair_has_exactly_one_caller() {
        for size in 1..12 {
            let calls = (0..size)
                .flat_map(|rank| steps(rank, size).map(move |step| (rank, (rank + step) % size)));
            let pairs = calls.map(|(from, to)| (from.min(to), from.max(to))).sorted();
            assert!(
                pairs.eq((0..size).array_combinations().map(|[low, high]| (low, high))),
                "{size}"
            );
        }
    }

    #[test]
    fn an_echo_that_is_changed_cut_reflected_or_of_another_rank_is_damaged() {
        let is_damaged = |echo: &[u8]| {
            let pair = Pair { from: 0, from_host: "a".into(), to: 3, to_host: "b".into() };
            let (started, best) = (Instant::now(), Duration::MAX);
            let mut probe =
                Probe { pair, started, round: 0, sent: Some(started), best, is_damaged: false };
            probe.take_echo(echo, 100);
            probe.is_damaged
        };
        let mut echo = pattern(3, ECHO, 0, 100);
        assert!(!is_damaged(&echo) && is_damaged(&echo[..99]) && is_damaged(&[]));
        assert!(is_damaged(&pattern(3, CALL, 0, 100)) && is_damaged(&pattern(2, ECHO, 0, 100)));
        echo[57] ^= 4;
        assert!(is_damaged(&echo));
    }
}
