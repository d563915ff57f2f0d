//! Turns rounds into a measurement: warm-up, pacing and interleaving with the floor.
//!
//! A round is a count of messages that both ends agree on beforehand, so the timed loops hold no
//! test for their end but that count.

use std::time::{Duration, Instant};

use anyhow::Result;

use crate::floor::Floor;
use crate::interval_log::IntervalLog;
use crate::leader::Leader;
use crate::order::Task;
use crate::plan::{Api, Load, Plan, Work, Workload};
use crate::report::{AgainstFloor, Measurement};
use crate::series::Recorder;
use crate::tally::Tally;

/// Short, so that the machine seldom changes speed during one.
const ROUND: Duration = Duration::from_millis(10);
/// Where that cannot be told, and the orders for a round take longer.
const ROUND_BETWEEN_HOSTS: Duration = Duration::from_millis(50);
const LONGEST_WARM_UP: Duration = Duration::from_millis(200);
const PROBE: Duration = Duration::from_micros(500);

/// Runs one task for a given time, learning how many messages fit.
struct Paced {
    task: Task,
    count_per_second: f64,
    least_count: u64,
}

impl Paced {
    fn new(task: Task) -> Self {
        Self { task, count_per_second: 0.0, least_count: 1 }
    }

    fn run(&mut self, leader: &mut Leader, duration: Duration) -> Result<Tally> {
        let mut tally = Tally::default();
        let start = Instant::now();
        loop {
            let span = duration.saturating_sub(start.elapsed()).min(ROUND_BETWEEN_HOSTS);
            let count = (self.count_per_second * span.as_secs_f64()) as u64 + self.least_count;
            let round_start = Instant::now();
            leader.round(self.task, count, &mut tally)?;
            self.count_per_second = count as f64 / round_start.elapsed().as_secs_f64();
            // A sliver of a round would be mostly start-up.
            if start.elapsed() + duration.min(ROUND_BETWEEN_HOSTS) / 4 >= duration {
                return Ok(tally);
            }
        }
    }
}

/// Spinwire or its floor.
struct Contender {
    paced: Paced,
    recorder: Recorder,
    /// Marks its intervals in the log.
    tag: String,
}

pub struct Bench<'a> {
    leader: &'a mut Leader,
    plan: &'a Plan,
    log: Option<IntervalLog>,
    probe: Paced,
}

impl<'a> Bench<'a> {
    pub fn new(leader: &'a mut Leader, plan: &'a Plan, log: Option<IntervalLog>) -> Self {
        let work = Work { workload: Workload::Latency, api: Api::Am, size: 8 };
        let probe = Paced::new(Task::Floor { floor: Floor::Probe, work });
        Self { leader, plan, log, probe: Paced { least_count: 20, ..probe } }
    }

    /// Measures the plan's work, and each further step of a sweep.
    pub fn run(mut self, floor: Option<Floor>) -> Result<Vec<Measurement>> {
        let (mut measurements, mut next) = (Vec::new(), Some(self.plan.work));
        while let Some(work) = next {
            let measurement = self.measure(work, floor)?;
            let goes_on = self.plan.sweep && !measurement.is_overloaded(self.plan.duration);
            next = work.doubled().filter(|_| goes_on);
            measurements.push(measurement);
        }
        Ok(measurements)
    }

    fn measure(&mut self, work: Work, floor: Option<Floor>) -> Result<Measurement> {
        let contender =
            |task, tag| Contender { paced: Paced::new(task), recorder: Recorder::new(work), tag };
        let step = if self.plan.sweep { work.step().0.to_string() } else { String::new() };
        let thorough = self.plan.verify;
        let mut ours = contender(Task::Spinwire { work, thorough }, step);
        let task_of = |floor| match floor {
            Floor::Unicast => Task::Spinwire { work: work.by_unicast(), thorough },
            floor => Task::Floor { floor, work },
        };
        let mut bare = floor.map(|floor| contender(task_of(floor), "floor".into()));
        let cache_line_ns = match work.workload {
            Workload::Unexpected { .. } => self.weigh(work, &mut ours)?,
            Workload::Load(load) => self.load(work, load, &mut ours)?,
            _ => self.interleave(work, &mut ours, bare.as_mut())?,
        };
        self.log.as_mut().map(IntervalLog::flush).transpose()?;
        let mut series = ours.recorder.finish();
        let floor = floor
            .zip(bare)
            .map(|(name, bare)| AgainstFloor { name, series: bare.recorder.finish() })
            .inspect(|floor| series.set_against(&floor.series));
        Ok(Measurement { work, series, floor, cache_line_ns })
    }

    /// Once, since only the first round finds the memory untouched.
    fn weigh(&mut self, work: Work, ours: &mut Contender) -> Result<Option<[u64; 2]>> {
        let mut tally = Tally::default();
        self.leader.round(Task::Spinwire { work, thorough: true }, 1, &mut tally)?;
        ours.recorder.add(&tally, None);
        Ok(None)
    }

    fn load(&mut self, work: Work, load: Load, ours: &mut Contender) -> Result<Option<[u64; 2]>> {
        let count = |span: Duration| {
            let requests = (load.rate as f64 * span.as_secs_f64()).round() as u64;
            requests.max(1).next_multiple_of(load.burst.into())
        };
        let at_once = Work { workload: Workload::Load(Load { burst: 2, ..load }), ..work };
        self.check_every_byte(at_once)?;
        self.leader.round(ours.paced.task, count(self.warm_up()), &mut Tally::default())?;
        let (before, mut tally) = (self.cache_line()?, Tally::default());
        let mut from = Instant::now();
        self.leader.round(ours.paced.task, count(self.plan.duration), &mut tally)?;
        let cache_line = before.zip(self.cache_line()?).map(Into::into);
        for slice in &tally.slices {
            self.keep(ours, slice, cache_line, [from, from + slice.elapsed])?;
            from += slice.elapsed;
        }
        self.check_every_byte(at_once)?;
        Ok(cache_line)
    }

    /// Takes turns between the contenders, and probes the machine's speed after each.
    fn interleave(
        &mut self,
        work: Work,
        ours: &mut Contender,
        bare: Option<&mut Contender>,
    ) -> Result<Option<[u64; 2]>> {
        let mut contenders: Vec<_> = [Some(ours), bare].into_iter().flatten().collect();
        let is_cold = work.workload.cold().is_some();
        if !is_cold {
            self.check_every_byte(work)?;
            for contender in &mut contenders {
                contender.paced.run(self.leader, self.warm_up())?;
            }
        }
        let first = self.cache_line()?;
        let round = match first {
            _ if is_cold => Duration::ZERO,
            Some(_) => ROUND.min(self.plan.duration),
            None => ROUND_BETWEEN_HOSTS.min(self.plan.duration),
        };
        let (mut latest, start) = (first, Instant::now());
        loop {
            for contender in &mut contenders {
                let from = Instant::now();
                let tally = contender.paced.run(self.leader, round)?;
                let (until, after) = (Instant::now(), self.cache_line()?);
                // A cold message comes at the very end of its round.
                let before = if is_cold { after } else { latest };
                self.keep(contender, &tally, before.zip(after).map(Into::into), [from, until])?;
                latest = after;
            }
            if start.elapsed() + round / 2 >= self.plan.duration {
                break;
            }
        }
        let workload = if is_cold { Workload::Latency } else { work.workload };
        self.check_every_byte(Work { workload, ..work })?;
        Ok(first.zip(latest).map(Into::into))
    }

    fn keep(
        &mut self,
        contender: &mut Contender,
        tally: &Tally,
        cache_line: Option<[u64; 2]>,
        span: [Instant; 2],
    ) -> Result<()> {
        contender.recorder.add(tally, cache_line);
        self.log.as_mut().map_or(Ok(()), |log| log.add(&contender.tag, span, &tally.latencies))
    }

    fn warm_up(&self) -> Duration {
        (self.plan.duration / 4).min(LONGEST_WARM_UP)
    }

    fn check_every_byte(&mut self, work: Work) -> Result<()> {
        self.leader.round(Task::Spinwire { work, thorough: true }, 2, &mut Tally::default())
    }

    /// How long a cache line takes from one end to the other just now, if they share memory.
    fn cache_line(&mut self) -> Result<Option<u64>> {
        if !self.leader.has_floors() {
            return Ok(None);
        }
        Ok(Some(self.probe.run(self.leader, PROBE)?.latencies.percentile(50.0) as u64))
    }
}
