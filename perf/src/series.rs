//! The rounds of one contender, on a machine whose speed changes.
//!
//! Two virtual cores may share a cache in one second and not in the next. So each round is sorted by
//! how long a cache line took between them, and figures are only ever set against those of the same
//! speed.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::latencies::Latencies;
use crate::plan::{Work, Workload};
use crate::tally::Tally;
use crate::units::tenths;

/// Beyond this every other round is let go, so that a run of days takes no more memory.
const MOST_ROUNDS: usize = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Speed {
    /// Two threads of one core.
    Twin,
    /// Two cores on one cache.
    Near,
    Far,
    /// The two ends share no memory to tell by.
    Any,
}

impl fmt::Display for Speed {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Round {
    pub figure: f64,
    /// One way between the two cores, before the round and after it.
    pub cache_line_ns: Option<[u64; 2]>,
}

impl Round {
    /// Nothing if the machine changed speed meanwhile.
    pub fn speed(&self) -> Option<Speed> {
        let Some(times) = self.cache_line_ns else { return Some(Speed::Any) };
        let [before, after] = times.map(|nanoseconds| match nanoseconds {
            ..50 => Speed::Twin,
            50..150 => Speed::Near,
            150.. => Speed::Far,
        });
        (before == after).then_some(before)
    }
}

/// The figures of the rounds at one speed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spread {
    pub rounds: usize,
    /// Their median.
    pub figure: f64,
    pub quartiles: [f64; 2],
}

pub fn spreads(rounds: &[Round]) -> BTreeMap<Speed, Spread> {
    let mut figures = BTreeMap::<_, Vec<f64>>::new();
    for round in rounds {
        round.speed().inspect(|&speed| figures.entry(speed).or_default().push(round.figure));
    }
    let spread = |mut figures: Vec<f64>| {
        figures.sort_by(f64::total_cmp);
        let [low, figure, high] = [1, 2, 3].map(|quarter| {
            let place = (figures.len() - 1) * quarter;
            tenths(figures[place / 4].midpoint(figures[place.div_ceil(4)]))
        });
        Spread { rounds: figures.len(), figure, quartiles: [low, high] }
    };
    figures.into_iter().map(|(speed, figures)| (speed, spread(figures))).collect()
}

#[derive(Serialize, Deserialize)]
pub struct AtSpeed {
    pub speed: Speed,
    #[serde(flatten)]
    pub spread: Spread,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub p999_ns: Option<f64>,
    /// The figure divided by the floor's at this speed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ratio: Option<f64>,
}

/// The JSON keys of a result. Those that a workload does not have are left out.
#[derive(Default, Serialize, Deserialize)]
pub struct Series {
    /// Over all rounds, whatever their speed.
    pub figure: f64,
    #[serde(flatten)]
    pub latencies: Option<Latencies>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub messages_per_s: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bytes_per_s: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ns_per_match: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub held_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub page_faults: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub unsent: Option<u64>,
    pub speeds: Vec<AtSpeed>,
    pub rounds: Vec<Round>,
}

impl Series {
    pub fn at(&self, speed: Speed) -> Option<&AtSpeed> {
        self.speeds.iter().find(|at| at.speed == speed)
    }

    pub fn set_against(&mut self, floor: &Self) {
        for at in &mut self.speeds {
            let ratio = floor.at(at.speed).map(|floor| at.spread.figure / floor.spread.figure);
            at.ratio = ratio.map(|ratio| (ratio * 1e3).round() / 1e3);
        }
    }
}

/// Gathers rounds into a [`Series`].
pub struct Recorder {
    work: Work,
    total: Tally,
    latencies: BTreeMap<Speed, Latencies>,
    rounds: Vec<Round>,
    seen: u64,
    /// Every so many rounds one is kept.
    stride: u64,
}

impl Recorder {
    pub fn new(work: Work) -> Self {
        let (latencies, rounds) = Default::default();
        Self { work, total: Tally::default(), latencies, rounds, seen: 0, stride: 1 }
    }

    pub fn add(&mut self, tally: &Tally, cache_line_ns: Option<[u64; 2]>) {
        self.total.add(tally);
        let round = Round { figure: tally.figure(self.work), cache_line_ns };
        if let Some(speed) = round.speed().filter(|_| self.work.workload.has_samples()) {
            self.latencies.entry(speed).or_default().add(&tally.latencies);
        }
        if self.seen.is_multiple_of(self.stride) {
            self.rounds.push(round);
        }
        self.seen += 1;
        if self.rounds.len() == MOST_ROUNDS {
            self.rounds = self.rounds.iter().copied().step_by(2).collect();
            self.stride *= 2;
        }
    }

    pub fn finish(self) -> Series {
        let Self { work, total, latencies, rounds, .. } = self;
        let speeds = spreads(&rounds).into_iter().map(|(speed, spread)| {
            let p999_ns = latencies.get(&speed).map(|latencies| latencies.percentile(99.9));
            AtSpeed { speed, spread, p999_ns, ratio: None }
        });
        let figure = total.figure(work);
        let mut series = Series { figure, speeds: speeds.collect(), rounds, ..Series::default() };
        let is_load = matches!(work.workload, Workload::Load(_));
        if work.workload.is_throughput() || is_load {
            let rate = total.messages_per_second();
            series.messages = Some(total.messages);
            series.messages_per_s = Some(rate.round() as u64);
            series.bytes_per_s = Some((rate * work.size as f64).round() as u64);
        }
        match work.workload {
            Workload::Match { .. } => series.ns_per_match = Some(figure),
            Workload::Unexpected { .. } => series.held_bytes = Some(total.held_bytes),
            Workload::Load(_) => series.unsent = Some(total.unsent),
            Workload::First | Workload::Cold(_) => series.page_faults = Some(total.page_faults),
            _ => {}
        }
        series.latencies = work.workload.has_samples().then_some(total.latencies);
        series
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::plan::Api;

    #[test]
    fn a_round_in_which_the_machine_changed_speed_is_left_out() {
        let rounds = [
            (80, 100.0, 80),
            (80, 90.0, 320),
            (320, 352.0, 320),
            (320, 400.0, 80),
            (80, 120.0, 75),
            (75, 80.0, 80),
        ]
        .map(|(before, figure, after)| Round { figure, cache_line_ns: Some([before, after]) });
        let near = Spread { rounds: 3, figure: 100.0, quartiles: [90.0, 110.0] };
        let far = Spread { rounds: 1, figure: 352.0, quartiles: [352.0; 2] };
        assert_eq!(spreads(&rounds), [(Speed::Near, near), (Speed::Far, far)].into());
    }

    #[test]
    fn a_long_run_counts_every_round_and_keeps_an_even_share_of_them() {
        let work =
            Work { workload: Workload::Rate(crate::Stream::in_batches(1)), api: Api::Am, size: 8 };
        let mut recorder = Recorder::new(work);
        let mut tally = Tally { elapsed: Duration::from_secs(1), ..Tally::default() };
        for messages in 0..20_000 {
            tally.messages = messages;
            recorder.add(&tally, None);
        }
        let series = recorder.finish();
        assert_eq!(series.messages, Some((0..20_000).sum()));
        assert!(series.rounds.iter().map(|round| round.figure as u32).eq((0..20_000).step_by(8)));
    }
}
