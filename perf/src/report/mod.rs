//! A result, as it is saved. Text, plots and pages are made from this alone.

mod chart;
mod page;
mod plots;
mod text;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};

pub use page::page;
pub use plots::plot;

use crate::clock::ClockCheck;
use crate::floor::Floor;
use crate::machine::Machine;
use crate::plan::Work;
use crate::series::{Round, Series};

/// Rises when a key changes its meaning or goes. A new key leaves it as it is.
const FORMAT: u64 = 1;
/// More steps than any sweep has.
const LONGEST_SWEEP: usize = 64;

pub struct Report {
    pub(crate) setup: Setup,
    pub(crate) is_sweep: bool,
    /// One, or one for each step of a sweep.
    pub(crate) measurements: Vec<Measurement>,
}

/// A report and what to call it in a plot.
pub struct Named {
    pub name: String,
    pub report: Report,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub link: String,
    /// Results without the key are of a release that had no encryption.
    #[serde(default)]
    pub encrypted: bool,
    pub cores: Option<[usize; 2]>,
    pub idle_peer: bool,
    #[serde(default)]
    pub verify: bool,
    pub started_unix_s: u64,
    pub duration_ns: u64,
    /// Of the reporting process and the other.
    pub peak_resident_bytes: [u64; 2],
    #[serde(default)]
    pub counters: [BTreeMap<String, u64>; 2],
    pub clock: ClockCheck,
    #[serde(flatten)]
    pub machine: Machine,
    /// Of a listener.
    pub other_end: Option<Machine>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Measurement {
    #[serde(flatten)]
    pub work: Work,
    #[serde(flatten)]
    pub series: Series,
    pub floor: Option<AgainstFloor>,
    /// From one core to the other, before and after.
    pub cache_line_ns: Option<[u64; 2]>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct AgainstFloor {
    pub name: Floor,
    #[serde(flatten)]
    pub series: Series,
}

impl Measurement {
    /// Whether a load of this `duration` built a backlog that it could not work off.
    pub fn is_overloaded(&self, duration: Duration) -> bool {
        let Series { unsent: Some(unsent), latencies: Some(latencies), .. } = &self.series else {
            return false;
        };
        *unsent != 0 || latencies.percentile(50.0) > duration.as_nanos() as f64 / 10.0
    }
}

impl Report {
    /// The rounds of a run that is no sweep.
    pub fn rounds(&self) -> &[Round] {
        &self.measurements[0].series.rounds
    }

    pub(crate) fn work(&self) -> Work {
        self.measurements[0].work
    }

    /// Reads what `--json` printed.
    pub fn from_json(text: &str) -> Result<Self> {
        // The cause may quote the file.
        Self::parse(text).map_err(|error| anyhow!(printable(&format!("{error:#}"))))
    }

    fn parse(text: &str) -> Result<Self> {
        const NOT_OURS: &str = "it is not what `spinwire perf --json` prints";
        let saved: Value = serde_json::from_str(text).context(NOT_OURS)?;
        match saved["format"].as_u64() {
            Some(FORMAT) => {}
            Some(other) => bail!(
                "it has format {other}, and this version reads format {FORMAT}; use a newer spinwire"
            ),
            None => bail!("{NOT_OURS}: its `format` is missing, or no whole number"),
        }
        let sweep = saved["sweep"].as_array();
        let steps = sweep.map_or(std::slice::from_ref(&saved), Vec::as_slice);
        ensure!((1..=LONGEST_SWEEP).contains(&steps.len()), "its sweep has {} steps", steps.len());
        let measurements = steps.iter().map(read_measurement).collect::<Result<_>>();
        Ok(Self {
            setup: Setup::deserialize(&saved).context(NOT_OURS)?,
            is_sweep: sweep.is_some(),
            measurements: measurements.context(NOT_OURS)?,
        })
    }
}

/// Markup can be escaped, but XML has no way to write a control character.
fn printable(text: &str) -> String {
    text.replace(|it: char| it.is_control() && it != '\n', "\u{fffd}")
}

fn read_measurement(saved: &Value) -> Result<Measurement> {
    let measurement = Measurement::deserialize(saved)?;
    let Measurement { work, series, floor, .. } = &measurement;
    for series in [Some(series), floor.as_ref().map(|floor| &floor.series)].into_iter().flatten() {
        let has_samples = series.latencies.as_ref().is_some_and(|it| it.samples() != 0);
        ensure!(
            has_samples == work.workload.has_samples(),
            "its `histogram` is missing or damaged"
        );
    }
    Ok(measurement)
}

impl Serialize for Report {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        #[derive(Serialize)]
        struct Saved<'a, T> {
            format: u64,
            #[serde(flatten)]
            results: T,
            #[serde(flatten)]
            setup: &'a Setup,
        }
        let (format, setup, work) = (FORMAT, &self.setup, self.work());
        if !self.is_sweep {
            return Saved { format, results: &self.measurements[0], setup }.serialize(serializer);
        }
        let results =
            json!({"workload": work.workload.name(), "api": work.api, "sweep": self.measurements});
        Saved { format, results, setup }.serialize(serializer)
    }
}
