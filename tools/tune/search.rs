//! Choosing by measurement. The present value stands until another beats it by more than the
//! noise, twice.

use std::time::{Duration, Instant};

use anyhow::Result;
use spinwire_control::settings::Values;
use spinwire_perf::{Change, Round, Verdict, Work, compare};

use super::knobs::{BULK, Kind, Knob, PING, batches_of};
use super::trial::Trial;

/// Runs of each side of a comparison.
const MOST_RUNS: usize = 31;
const TRUSTED_RUNS: usize = 10;
/// About as many comparisons as a whole search has.
const COMPARISONS: u32 = 24;
const BATCHES: [u32; 4] = [4, 16, 64, 256];

pub struct Search<'a> {
    run: &'a mut dyn FnMut(&Trial) -> Result<Vec<Round>>,
    start: Instant,
    budget: Duration,
    pub best: Trial,
    /// The usual ones, and those that decided a change.
    pub works: Vec<Work>,
}

/// A gain at one speed of the machine does not pay for a loss at another.
fn verdict(changes: &[Change], work: Work) -> Verdict {
    let is_found =
        |verdict: &Verdict| changes.iter().any(|it| it.verdict(work.workload) == *verdict);
    [Verdict::Worse, Verdict::Better].into_iter().find(is_found).unwrap_or(Verdict::Same)
}

impl<'a> Search<'a> {
    pub fn new(
        run: &'a mut dyn FnMut(&Trial) -> Result<Vec<Round>>,
        best: Trial,
        budget: Duration,
    ) -> Self {
        Self { run, start: Instant::now(), budget, best, works: vec![PING, batches_of(1), BULK] }
    }

    /// Whether there is time to go on choosing. The rest is for the fresh measurement.
    pub fn has_time(&self) -> bool {
        self.start.elapsed() < self.budget * 3 / 4
    }

    /// Takes turns, so that whatever else happens on the machine falls on both alike.
    fn compare(&mut self, sides: [&Trial; 2]) -> Result<Vec<Change>> {
        let (begun, mut rounds, mut changes) = (Instant::now(), [vec![], vec![]], vec![]);
        for runs in 1..=MOST_RUNS {
            for side in if runs % 2 == 0 { [0, 1] } else { [1, 0] } {
                rounds[side].extend((self.run)(sides[side])?);
            }
            changes = compare(&rounds[0], &rounds[1]);
            let is_enough = !changes.is_empty() && begun.elapsed() > self.budget / COMPARISONS;
            if is_enough || self.start.elapsed() > self.budget * 5 / 4 {
                break;
            }
        }
        // A speed that the machine seldom had gives a verdict by chance too often.
        let runs = |change: &Change| change.rounds[0].min(change.rounds[1]);
        let most = changes.iter().map(runs).max().unwrap_or(0);
        changes.retain(|change| runs(change) >= most.min(TRUSTED_RUNS));
        Ok(changes)
    }

    /// The best against `present`. A difference stands only if it shows again.
    pub fn review(&mut self, present: &Trial, work: Work) -> Result<Vec<Change>> {
        let (before, after) = (present.on(work), self.best.on(work));
        let changes = self.compare([&before, &after])?;
        if verdict(&changes, work) == Verdict::Same {
            Ok(changes)
        } else {
            self.compare([&before, &after])
        }
    }

    /// Among many comparisons one may be won by chance, so a win has to be repeated.
    fn wins(&mut self, holder: &Trial, rival: &Trial) -> Result<bool> {
        for _ in 0..2 {
            if !self.has_time()
                || verdict(&self.compare([holder, rival])?, rival.work) != Verdict::Better
            {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn cores(&mut self, candidates: &[[usize; 2]]) -> Result<()> {
        self.best.cores = candidates[0];
        for &cores in &candidates[1..] {
            let holder = self.best.on(PING);
            if self.wins(&holder, &Trial { cores, ..holder.clone() })? {
                self.best.cores = cores;
            }
        }
        Ok(())
    }

    pub fn turn(&mut self, knob: &Knob, values: &Values) -> Result<()> {
        let present = (knob.present)(values);
        let mut held = present;
        for &rung in knob.rungs.iter().filter(|&&rung| rung > present) {
            if !self.step(knob, &mut held, rung)? && knob.kind == Kind::Threshold {
                break;
            }
        }
        if knob.kind == Kind::Threshold && held == present {
            for &rung in knob.rungs.iter().rev().filter(|&&rung| rung < present) {
                if !self.step(knob, &mut held, rung)? {
                    break;
                }
            }
        }
        Ok(())
    }

    fn step(&mut self, knob: &Knob, held: &mut usize, rung: usize) -> Result<bool> {
        let [work, guard] = (knob.trial)([*held, rung]);
        let (holder, mut rival) = (self.best.on(work), self.best.on(work));
        rival.overrides.insert(knob.name.into(), rung.to_string());
        if !self.wins(&holder, &rival)?
            || verdict(&self.compare([&holder.on(guard), &rival.on(guard)])?, guard)
                == Verdict::Worse
        {
            return Ok(false);
        }
        (self.best, *held) = (rival, rung);
        if !self.works.contains(&work) {
            self.works.push(work);
        }
        Ok(true)
    }

    /// The smallest batch that no larger one beats.
    pub fn batch(&mut self) -> Result<u32> {
        BATCHES.into_iter().try_fold(1, |held, batch| {
            let [holder, rival] = [held, batch].map(|size| self.best.on(batches_of(size)));
            Ok(if self.wins(&holder, &rival)? { batch } else { held })
        })
    }
}

#[cfg(test)]
mod tests {
    use spinwire_perf::{Stream, Workload};

    use super::super::knobs::KNOBS;
    use super::*;

    /// What is chosen on a noisy machine that flips between two speeds, where work costs `cost`.
    fn chosen(seed: u64, cost: impl Fn(&Trial, &dyn Fn(&str, f64) -> f64) -> f64) -> String {
        let (mut random, mut is_far) = (fastrand::Rng::with_seed(seed), false);
        let mut run = |trial: &Trial| {
            is_far ^= random.u8(..8) == 0;
            let value = |name: &str, usual| {
                trial.overrides.get(name).map_or(usual, |it| it.parse().unwrap())
            };
            let line = if is_far { 350 } else { 80 };
            let time = cost(trial, &value) * line as f64 * (1.0 + 0.2 * random.f64());
            let figure = if trial.work.workload.is_throughput() { 1e9 / time } else { time };
            Ok(vec![Round { figure, cache_line_ns: Some([line; 2]) }])
        };
        let present = Trial { work: PING, cores: [0, 1], overrides: Default::default() };
        let mut search = Search::new(&mut run, present, Duration::from_hours(1));
        search.cores(&[[2, 3], [2, 4]]).unwrap();
        KNOBS.iter().for_each(|knob| search.turn(knob, &Values::default()).unwrap());
        let batch = search.batch().unwrap();
        format!("{:?} {:?} {batch}", search.best.cores, search.best.overrides)
    }

    #[test]
    fn noise_and_changes_of_speed_move_nothing() {
        (0..50).for_each(|seed| assert_eq!(chosen(seed, |_, _| 1.0), "[2, 3] {} 1", "seed {seed}"));
    }

    #[test]
    fn real_gains_are_found_and_one_that_costs_elsewhere_is_not_taken() {
        let cost = |trial: &Trial, value: &dyn Fn(&str, f64) -> f64| {
            let Work { workload, size, .. } = trial.work;
            let factors = [
                // Eager messages pay up to 4 KiB.
                (size as f64 <= value("eager_limit", 32768.0)) == (size > 4096),
                trial.cores != [2, 4],
                value("ring_size", 0.0) < 4e6,
                matches!(workload, Workload::Rate(Stream { batch: ..16, .. })),
                (value("send_buffers", 0.0) > 2048.0) == (trial.work == PING),
            ];
            factors.map(|is_slow| if is_slow { 2.0 } else { 1.0 }).iter().product()
        };
        assert_eq!(chosen(1, cost), r#"[2, 4] {"eager_limit": "4096", "ring_size": "4194304"} 16"#);
    }
}
