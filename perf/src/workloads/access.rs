//! One put, get or atomic at a time on the follower's region, each timed until it has ended.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use anyhow::{Result, ensure};
use quanta::Clock;
use spinwire::{Atomic, RegionKey, Rights};

use crate::order::Done;
use crate::payload::Payload;
use crate::plan::{Target, Workload};
use crate::session::Session;
use crate::tally::Tally;

/// The connection's own timeout ends a wait for a follower that has died.
const NO_TIMEOUT: Duration = Duration::MAX;
/// What the region holds as a round starts.
const FIRST: u64 = 0;

/// The clock is read once an access, so the samples add up to the whole run.
#[inline(always)]
fn time(
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
    mut access: impl FnMut(u64) -> Result<()>,
) -> Result<()> {
    access(FIRST)?;
    let mut previous = clock.raw();
    for number in 1..=count {
        access(number)?;
        let now = clock.raw();
        tally.latencies.record(clock.delta_as_nanos(previous, now));
        previous = now;
    }
    Ok(())
}

#[inline(never)]
pub fn lead(
    session: &mut Session,
    workload: Workload,
    payload: Payload,
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
) -> Result<()> {
    let (at, mut bytes) = (RegionKey::from_bits(session.hear()?).at(0), payload.buffer());
    let Session { worker, peer, .. } = session;
    match workload {
        // A large one is lent, as a program would.
        Workload::Put(_) if payload.size > 16 << 10 => time(count, clock, tally, |number| {
            payload.write(&mut bytes, number);
            let put = worker.post_put(*peer, at, std::mem::take(&mut bytes))?;
            bytes = worker.wait(put, NO_TIMEOUT)?.buffer;
            Ok(())
        }),
        Workload::Put(_) => time(
            count,
            clock,
            tally,
            #[inline(always)]
            |number| {
                payload.write(&mut bytes, number);
                worker.put(*peer, at, &bytes)?;
                Ok(worker.flush_remote(*peer, NO_TIMEOUT)?)
            },
        ),
        Workload::Get(_) if payload.size > 16 << 10 => time(count, clock, tally, |number| {
            bytes[0] ^= 1;
            let get = worker.post_get(*peer, at, std::mem::take(&mut bytes))?;
            bytes = worker.wait(get, NO_TIMEOUT)?.buffer;
            payload.check(&bytes, FIRST).map_err(|error| error.context(format!("get {number}")))
        }),
        Workload::Get(_) => time(
            count,
            clock,
            tally,
            #[inline(always)]
            |_| {
                bytes.iter_mut().take(1).for_each(|first| *first ^= 1);
                worker.get(*peer, at, &mut bytes, NO_TIMEOUT)?;
                payload.check(&bytes, FIRST)
            },
        ),
        _ => time(
            count,
            clock,
            tally,
            #[inline(always)]
            |number| {
                let old = worker.fetch_atomic(*peer, at, Atomic::add(1_u64), NO_TIMEOUT)?;
                ensure!(old == number, "atomic {number} fetched {old}");
                Ok(())
            },
        ),
    }?;
    session.tell(&Done)?;
    session.hear().map(|Done| ())
}

pub fn follow(
    session: &mut Session,
    workload: Workload,
    target: Target,
    payload: Payload,
    count: u64,
) -> Result<()> {
    // It is kept from round to round, so that the leader maps it only once.
    let (region, key) = match session.region.take().filter(|it| it.0.len() == payload.size) {
        Some(kept) => kept,
        None => {
            let mut region = match target.registered {
                true => session.worker.register(payload.buffer())?,
                false => session.worker.allocate(payload.size)?,
            };
            let key = session.worker.grant(&mut region, Rights::ALL)?;
            (region, key)
        }
    };
    let mut bytes = payload.buffer();
    payload.write(&mut bytes, FIRST);
    region.write(0, &bytes);
    session.tell(&key.to_bits())?;
    let Done = session.hear()?;
    match workload {
        Workload::Put(_) => {
            region.read(0, &mut bytes);
            payload.check(&bytes, count)?;
        }
        Workload::Atomic(_) => {
            ensure!(region.atomic_u64(0).load(SeqCst) == count + 1, "an atomic was lost")
        }
        _ => {}
    }
    session.region = Some((region, key));
    session.tell(&Done)
}
