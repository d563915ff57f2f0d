//! Requests on a schedule that waits for nobody.
//!
//! Each round trip is timed from the moment at which its request was due. So a stall at either end
//! counts against every request that it held up, and not only against the one that met it.

use std::time::Duration;

use anyhow::Result;
use quanta::Clock;
use spinwire::Outcome;

use super::inbox::Inbox;
use super::outbox::try_send;
use super::ping_pong::echo;
use super::{CHANNEL, LAST, selector};
use crate::order::{Done, Ready};
use crate::payload::{Payload, damaged};
use crate::plan::{Api, Load};
use crate::session::Session;
use crate::tally::Tally;

const SECOND: u64 = 1_000_000_000;
/// Sends between two polls, so that replies are timed promptly during a long burst.
const SENDS_IN_A_TURN: u64 = 32;

/// When each request is due, in nanoseconds from the start.
#[derive(Clone, Copy)]
struct Schedule {
    burst: u64,
    /// From one burst to the next. Whole nanoseconds would miss high rates, and adding up would drift.
    period: f64,
}

impl Schedule {
    fn new(Load { rate, burst }: Load) -> Self {
        Self { burst: burst.into(), period: f64::from(burst) * SECOND as f64 / rate as f64 }
    }

    #[inline(always)]
    fn due(self, request: u64) -> u64 {
        ((request / self.burst) as f64 * self.period) as u64
    }
}

/// The samples of a run, in equal parts by when their requests were due. All are made beforehand,
/// since even summing one up would be a stall.
struct Slices {
    tallies: Vec<Tally>,
    requests_in_each: u64,
}

impl Slices {
    fn new(schedule: Schedule, count: u64) -> Self {
        let wanted = (schedule.due(count) / (SECOND / 10)).clamp(8, 64);
        let requests_in_each = count.div_ceil(wanted).next_multiple_of(schedule.burst);
        let tallies = (0..count.div_ceil(requests_in_each)).map(|_| Tally::default()).collect();
        Self { tallies, requests_in_each }
    }

    #[inline(always)]
    fn of(&mut self, request: u64) -> &mut Tally {
        &mut self.tallies[(request / self.requests_in_each) as usize]
    }

    /// Counts requests that never left with the wait that they had had by `now`, in a few thousand
    /// steps. Leaving them out would flatter an overloaded run.
    fn give_up(&mut self, unsent: std::ops::Range<u64>, schedule: Schedule, now: u64) {
        let (mut first, step) = (unsent.start, (unsent.end - unsent.start).div_ceil(4096));
        while first < unsent.end {
            let slice_end = (first + 1).next_multiple_of(self.requests_in_each);
            let end = unsent.end.min(first + step).min(slice_end);
            let slice = self.of(first);
            slice.latencies.record_many(now.saturating_sub(schedule.due(end - 1)), end - first);
            slice.unsent += end - first;
            first = end;
        }
    }

    /// Shares out the time that the run took, which is no less than its schedule.
    fn close(mut self, count: u64, took: u64) -> Vec<Tally> {
        for tally in &mut self.tallies {
            let requests = tally.latencies.samples();
            tally.messages = requests - tally.unsent;
            tally.elapsed = Duration::from_nanos(took).mul_f64(requests as f64 / count as f64);
        }
        self.tallies
    }
}

#[inline(never)]
pub fn generate(
    session: &mut Session,
    api: Api,
    payload: Payload,
    load: Load,
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
) -> Result<()> {
    let (schedule, peer, mut request) = (Schedule::new(load), session.peer, payload.buffer());
    let mut slices = Slices::new(schedule, count);
    let mut inbox = Inbox::open(&mut session.worker, api, payload)?;
    let patience = schedule.due(count - 1).saturating_mul(2).saturating_add(SECOND);
    let Ready = session.hear()?;
    let start = clock.raw();
    let now = || clock.delta_as_nanos(start, clock.raw());
    let (mut sent, mut answered, mut limit, mut bad) = (0, 0, count, None);
    while answered < limit && bad.is_none() {
        let (moment, before) = (now(), sent);
        while sent < limit.min(before + SENDS_IN_A_TURN) && schedule.due(sent) <= moment {
            payload.write(&mut request, sent);
            if !try_send(&mut session.worker, api, peer, CHANNEL, &request)? {
                break;
            }
            sent += 1;
        }
        if moment > patience {
            limit = sent;
        }
        let work = inbox.poll(&mut session.worker, |_, reply| {
            let waited = now().saturating_sub(schedule.due(answered));
            if answered < sent && payload.is_intact(reply, answered) {
                slices.of(answered).latencies.record(waited);
            } else {
                bad.get_or_insert(answered);
            }
            answered += 1;
        })?;
        session.stay_awake(work + (sent - before) as usize)?;
    }
    bad.map_or(Ok(()), damaged)?;
    let took = now();
    slices.give_up(limit..count, schedule, took);
    tally.slices = slices.close(count, took.max(schedule.due(count)));
    inbox.close(&mut session.worker);
    while !try_send(&mut session.worker, api, peer, LAST, &[])? {
        session.poll()?;
    }
    session.hear().map(|Done| ())
}

#[inline(never)]
pub fn respond(session: &mut Session, api: Api, payload: Payload) -> Result<()> {
    session.tell(&Ready)?;
    match api {
        Api::Am | Api::Shared => echo(session, u64::MAX)?,
        Api::Tag => echo_tagged(session, payload.buffer())?,
    }
    session.tell(&Done)
}

fn echo_tagged(session: &mut Session, mut buffer: Vec<u8>) -> Result<()> {
    let any_tag = selector(session, 0).ignore(u64::MAX);
    loop {
        let receive = session.worker.post_receive(any_tag, buffer)?;
        let request = session.finish(receive)?;
        if matches!(request.outcome, Outcome::Received(status) if status.tag == u64::from(LAST)) {
            return Ok(());
        }
        while !try_send(&mut session.worker, Api::Tag, session.peer, CHANNEL, request.data())? {
            session.poll()?;
        }
        buffer = request.buffer;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_schedule_neither_drifts_nor_overflows_in_a_year() {
        let year = 365 * 86_400;
        for rate in [3, 7_000_001, 1_000_000_000] {
            let due = Schedule::new(Load { rate, burst: 1 }).due(rate * year);
            assert!(due.abs_diff(year * SECOND) < 16, "{rate} a second: {due}");
        }
        let bursts = Schedule::new(Load { rate: 1000, burst: 10 });
        assert_eq!([0, 9, 10].map(|request| bursts.due(request)), [0, 0, 10_000_000]);
    }

    #[test]
    fn requests_that_never_left_count_with_their_wait_so_far() {
        let (schedule, count) = (Schedule::new(Load { rate: 100_000, burst: 1 }), 100_000);
        let mut slices = Slices::new(schedule, count);
        slices.give_up(0..count, schedule, 3 * SECOND);
        let mut all = Tally::default();
        slices.close(count, 3 * SECOND).iter().for_each(|slice| all.add(slice));
        assert_eq!([all.latencies.samples(), all.unsent, all.messages], [count, count, 0]);
        assert!((all.latencies.percentile(50.0) - 2.5e9).abs() < 1e7);
    }
}
