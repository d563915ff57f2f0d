//! Short rounds, timed and checked as `spinwire perf` does it.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use quanta::Clock;

use crate::lines::Lines;

const ROUND: Duration = Duration::from_millis(10);
const PROBE_TRIPS: u64 = 1000;
/// A reader on the writer's heels takes each cache line from it half filled. Spinwire's rests when it
/// has caught up, so a peer's stream is run both with and without that, and the faster counts.
const REST: Duration = Duration::from_micros(8);
const PATIENCE: Duration = Duration::from_secs(10);

/// Carries numbers each way.
pub trait Transport {
    /// False is back-pressure.
    fn try_send(&mut self, number: u64) -> Result<bool>;
    /// Says whether more may be waiting.
    fn poll(&mut self, take: impl FnMut(u64)) -> Result<bool>;

    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        until(|| self.try_send(number))
    }

    /// Takes the messages with these numbers, and checks them.
    #[inline(always)]
    fn expect(&mut self, numbers: Range<u64>) -> Result<()> {
        self.expect_resting(numbers, Duration::ZERO)
    }

    /// Takes one message, with the processor's pause between polls or without.
    #[inline(always)]
    fn expect_one(&mut self, number: u64, pauses: bool) -> Result<()> {
        let mut found = None;
        until(|| {
            self.poll(|it| found = Some(it))?;
            if pauses && found.is_none() {
                std::hint::spin_loop();
            }
            Ok(found.is_some())
        })?;
        ensure!(found == Some(number), "a message was damaged or out of order");
        Ok(())
    }

    #[inline(always)]
    fn expect_resting(&mut self, numbers: Range<u64>, rest: Duration) -> Result<()> {
        let (mut next, mut is_intact) = (numbers.start, true);
        until(|| {
            let has_more = self.poll(|number| {
                is_intact &= number == next;
                next += 1;
            })?;
            if !has_more && !rest.is_zero() {
                let start = Instant::now();
                while start.elapsed() < rest {}
            }
            Ok(next >= numbers.end)
        })?;
        ensure!(is_intact, "a message was damaged or out of order");
        Ok(())
    }
}

#[inline(always)]
pub fn until(mut attempt: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut since = None;
    loop {
        for _ in 0..1 << 14 {
            if attempt()? {
                return Ok(());
            }
        }
        let waited = since.get_or_insert_with(Instant::now).elapsed();
        ensure!(waited < PATIENCE, "the other process died or stood still");
        std::thread::yield_now();
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Work {
    Latency,
    /// For a peer that does not copy.
    LargeLatency,
    Rate,
}

impl Work {
    pub fn named(name: &str) -> Option<Self> {
        [Self::Latency, Self::LargeLatency, Self::Rate].into_iter().find(|work| work.name() == name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Latency => "latency:8",
            Self::LargeLatency => "latency:4194304",
            Self::Rate => "rate:8",
        }
    }
}

pub struct End {
    lines: Lines,
    leads: bool,
    duration: Duration,
    timer: Timer,
}

struct Timer {
    clock: Clock,
    readings: Vec<u64>,
}

impl Timer {
    /// The mean of the middle half of the one-way times. The clock is read as each ping has left.
    fn ping_pong(
        &mut self,
        link: &mut impl Transport,
        leads: bool,
        count: u64,
        pauses: bool,
    ) -> Result<f64> {
        if !leads {
            (0..=count)
                .try_for_each(|at| link.expect_one(at, pauses).and_then(|()| link.send(at)))?;
            return Ok(0.0);
        }
        self.readings.resize(count as usize + 1, 1);
        for (number, reading) in (0..).zip(&mut self.readings) {
            link.send(number)?;
            *reading = self.clock.raw();
            link.expect_one(number, pauses)?;
        }
        let trips = self.readings.windows(2).map(|at| self.clock.delta_as_nanos(at[0], at[1]));
        let mut trips: Vec<u64> = trips.collect();
        trips.sort_unstable();
        let middle = &trips[trips.len() / 4..trips.len() - trips.len() / 4];
        Ok(middle.iter().sum::<u64>() as f64 / middle.len() as f64 / 2.0)
    }
}

impl End {
    pub fn new(lines: Lines, leads: bool, duration: Duration) -> Self {
        Self { lines, leads, duration, timer: Timer { clock: Clock::new(), readings: Vec::new() } }
    }

    /// Rounds of `work` for the whole duration, after a quarter as long that is not printed.
    pub fn play(&mut self, link: &mut impl Transport, work: Work) -> Result<()> {
        let (mut before, mut count) = (self.cache_line()?, 1000);
        let (start, warm_up) = (Instant::now(), self.duration / 4);
        loop {
            let age = start.elapsed();
            count = self.agree(if age < warm_up + self.duration { count } else { 0 })?;
            if count == 0 {
                return Ok(());
            }
            let begun = Instant::now();
            let figure = match work {
                Work::Latency | Work::LargeLatency => {
                    let eager = self.timer.ping_pong(link, self.leads, count, false)?;
                    eager.min(self.timer.ping_pong(link, self.leads, count, true)?)
                }
                Work::Rate => {
                    let eager = self.stream(link, count, Duration::ZERO)?;
                    eager.max(self.stream(link, count, REST)?)
                }
            };
            count = (count as f64 * ROUND.div_duration_f64(begun.elapsed())) as u64 + 1;
            let after = self.cache_line()?;
            if self.leads && age >= warm_up {
                println!("{} {figure:.1} {before:.0} {after:.0}", work.name());
            }
            before = after;
        }
    }

    fn cache_line(&mut self) -> Result<f64> {
        self.timer.ping_pong(&mut self.lines, self.leads, PROBE_TRIPS, false)
    }

    /// The leader's count, at both ends.
    fn agree(&mut self, count: u64) -> Result<u64> {
        if self.leads {
            return self.lines.send(count).map(|()| count);
        }
        let mut heard = None;
        until(|| self.lines.poll(|count| heard = Some(count)).map(|_| heard.is_some()))?;
        Ok(heard.unwrap_or(0))
    }

    /// Messages a second, from the first send until the receiver has reported the last.
    fn stream(&mut self, link: &mut impl Transport, count: u64, rest: Duration) -> Result<f64> {
        let start = Instant::now();
        if self.leads {
            (0..count).try_for_each(|number| link.send(number))?;
            self.lines.expect(0..1)?;
        } else {
            link.expect_resting(0..count, rest)?;
            self.lines.send(0)?;
        }
        Ok(count as f64 / start.elapsed().as_secs_f64())
    }
}
