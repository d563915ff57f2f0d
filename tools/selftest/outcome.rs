//! What a step has shown.

use std::fmt;

use console::style;
use serde::Serialize;
use serde_json::{Value, json};

use super::process::Transcript;
use super::steps::{Program, Shows, Step, Unit};
use crate::host::printable;

/// Faults that the protocol mends, so that the data alone would not show them.
const HIDDEN_FAULTS: [&str; 7] = [
    "dropped_malformed",
    "dropped_checksum",
    "dropped_forged",
    "group_malformed",
    "link_send_errors",
    "verbs_queue_restarts",
    "read_failures",
];

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Ok,
    Skip,
    Fail,
}

#[derive(Serialize)]
pub struct Outcome {
    #[serde(skip)]
    step: &'static Step,
    name: &'static str,
    data_path: Option<&'static str>,
    pub status: Status,
    found: String,
    figure: Option<f64>,
    unit: Option<Unit>,
    connector: Option<Transcript>,
    listener: Option<Transcript>,
}

impl Outcome {
    pub fn new(step: &'static Step, data_path: Option<&'static str>) -> Self {
        let unit = if let Shows::Figure(unit) = step.shows { Some(unit) } else { None };
        let (found, figure, connector, listener) = Default::default();
        let (name, status) = (step.name, Status::Fail);
        Self { step, name, data_path, status, found, figure, unit, connector, listener }
    }

    pub fn with(self, status: Status, found: impl Into<String>) -> Self {
        Self { status, found: found.into(), ..self }
    }

    pub fn judge(mut self, connector: Option<Transcript>, listener: Option<Transcript>) -> Self {
        let complaints = [("here", &connector), ("at the listener", &listener)]
            .map(|(end, it)| Some(format!("{end}, {}", it.as_ref()?.complaint()?)));
        let complaints = Vec::from_iter(complaints.into_iter().flatten());
        let (status, found) = match &connector {
            Some(ours) if complaints.is_empty() => self.read(&ours.output),
            _ => (Status::Fail, complaints.join("; ")),
        };
        Self { connector, listener, ..self.with(status, found) }
    }

    fn read(&mut self, output: &Value) -> (Status, String) {
        let total = |name: &str| -> u64 {
            [0, 1].iter().filter_map(|end| output["counters"][end][name].as_u64()).sum()
        };
        if let Some(fault) = HIDDEN_FAULTS.into_iter().find(|name| total(name) != 0) {
            return (Status::Fail, format!("the data arrived, but {fault} is {}", total(fault)));
        }
        let resent = total("packets_resent") + total("group_packets_resent");
        match self.step.shows {
            Shows::Path => {
                let source = output["source"].as_str().unwrap_or_default();
                (Status::Ok, format!("service level {}, from {source}", output["sl"]))
            }
            Shows::Feature(counter) if total(counter) == 0 => {
                (Status::Fail, format!("the data came another way: {counter} is 0"))
            }
            Shows::Repair(counter) if total(counter) == 0 => {
                (Status::Skip, "the data is intact, but nothing was lost".into())
            }
            Shows::Repair(counter) => (Status::Ok, format!("intact; {counter} {}", total(counter))),
            Shows::Feature(counter) => {
                (Status::Ok, format!("intact; {counter} {}, {resent} resent", total(counter)))
            }
            Shows::Figure(unit) => {
                self.figure = figure(self.step.program, unit, output);
                let unread = (Status::Fail, "its output has no figure".into());
                self.figure.map_or(unread, |figure| (Status::Ok, unit.show(figure)))
            }
        }
    }
}

/// All three give the median of half a round trip.
fn figure(program: Program, unit: Unit, output: &Value) -> Option<f64> {
    const MICROSECOND: f64 = 1e3;
    const MEBIBYTE: f64 = 1_048_576.0;
    // The cell of the last row of numbers.
    let cell = |column: usize| {
        output.as_str()?.lines().rev().find_map(|row| {
            let cells = row.split([',', ' ', '\t']).filter(|cell| !cell.is_empty());
            let numbers: Result<Vec<f64>, _> = cells.map(str::parse).collect();
            numbers.ok()?.get(column).copied()
        })
    };
    let figure = match (program, unit) {
        (Program::IbSendLat, _) => cell(4)? * MICROSECOND,
        (Program::UcxPerftest, Unit::Latency) => cell(1)? * MICROSECOND,
        (Program::UcxPerftest, Unit::Bandwidth) => cell(5)? * MEBIBYTE,
        (Program::UcxPerftest, Unit::Rate) => cell(7)?,
        _ => output[json!(unit).as_str()?].as_f64()?,
    };
    Some(figure).filter(|figure| figure.is_finite() && *figure > 0.0)
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Status::Ok => style("ok  ").green(),
            Status::Skip => style("skip").yellow(),
            Status::Fail => style("fail").red().bold(),
        };
        let (name, data_path) = (self.name, self.data_path.unwrap_or_default());
        write!(out, "{status}  {name:<20}{data_path:<12}{}", printable(&self.found))
    }
}

#[cfg(test)]
mod tests {
    use super::super::steps::STEPS;
    use super::*;

    fn judged(name: &str, output: Value) -> (Status, Option<f64>) {
        let step = STEPS.iter().find(|step| step.name == name).unwrap();
        let transcript = Transcript { output, ..Transcript::default() };
        let outcome = Outcome::new(step, None).judge(Some(transcript), None);
        (outcome.status, outcome.figure)
    }

    #[test]
    fn intact_data_passes_only_by_the_way_in_question_and_without_a_hidden_fault() {
        for (name, theirs, status) in [
            ("read", json!({"transfers_read": 3}), Status::Ok),
            ("read", json!({"transfers_pipelined": 3}), Status::Fail),
            ("read", json!({"transfers_read": 3, "verbs_queue_restarts": 1}), Status::Fail),
            ("loss", json!({"packets_repaired": 1}), Status::Ok),
            ("loss", json!({"packets_resent": 1}), Status::Skip),
        ] {
            assert!(judged(name, json!({"counters": [{}, theirs]})).0 == status, "{theirs}");
        }
    }

    #[test]
    fn the_other_programs_figures_come_in_our_units() {
        let perftest = " #bytes #iterations t_min[usec] t_max[usec] t_typical[usec] t_avg[usec]\n \
                        8       100     0.75   9.00   1.25  \t  1.50\n-----\n";
        let ucx = "iterations,50.0_percentile_lat,avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,\
                   overall_mr\n100,1.500,2.000,2.250,3.00,4.00,500000,600000\n";
        for (name, output, figure) in [
            ("latency-ib_send_lat", perftest, Some(1250.0)),
            ("latency-ucx", ucx, Some(1500.0)),
            ("rate-ucx", ucx, Some(600_000.0)),
            ("bandwidth-ucx", ucx, Some(4_194_304.0)),
            ("rate-ucx", "iterations,overall_mr\n", None),
        ] {
            assert_eq!(judged(name, output.into()).1, figure, "{name}");
        }
    }
}
