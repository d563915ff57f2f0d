//! Whether one saved result differs from another by more than their noise.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::machine::Machine;
use crate::noise::{Change, FEWEST_ROUNDS, Verdict, compare};
use crate::plan::{Work, Workload};
use crate::report::{Report, Setup};

/// The two results did not do the same work.
#[derive(Debug, thiserror::Error)]
#[error("the first is {0}, and the second is {1}; run both with the same workload and flags")]
pub struct Unlike(String, String);

#[derive(Serialize)]
pub struct Diff {
    work: String,
    /// The worst of the changes; nothing if there was no speed to compare at.
    pub verdict: Option<Verdict>,
    changes: Vec<Judged>,
    /// The steps of a sweep that could not be compared, as numbers of bytes or of requests a second.
    left_out: Vec<u64>,
    differences: Vec<Difference>,
}

#[derive(Serialize)]
struct Judged {
    #[serde(flatten)]
    work: Work,
    #[serde(flatten)]
    change: Change,
    verdict: Verdict,
}

/// In the hosts or the settings.
#[derive(Serialize)]
struct Difference {
    name: String,
    before: String,
    after: String,
}

impl Diff {
    pub fn between(before: &Report, after: &Report) -> Result<Self, Unlike> {
        let title = before.title();
        // A title rounds the rate of a load.
        if title != after.title() || !before.is_sweep && before.work() != after.work() {
            let [before, after] = [before, after].map(|report| match report.work().workload {
                Workload::Load(load) if !report.is_sweep => {
                    format!("{} (--rate {})", report.title(), load.rate)
                }
                _ => report.title(),
            });
            return Err(Unlike(before, after));
        }
        let (mut changes, mut left_out) = (Vec::new(), Vec::new());
        for old in &before.measurements {
            let new = after.measurements.iter().find(|new| new.work == old.work);
            let found = compare(&old.series.rounds, new.map_or(&[], |new| &new.series.rounds));
            left_out.extend(found.is_empty().then(|| old.work.step().0));
            changes.extend(found.into_iter().map(|change| Judged {
                work: old.work,
                change,
                verdict: change.verdict(old.work.workload),
            }));
        }
        let is_found = |verdict: &Verdict| changes.iter().any(|it| it.verdict == *verdict);
        let verdict = [Verdict::Worse, Verdict::Better, Verdict::Same].into_iter().find(is_found);
        Ok(Self {
            work: title,
            verdict,
            changes,
            left_out,
            differences: differences(before, after),
        })
    }
}

/// All that was saved of how and where a run was made.
fn circumstances(setup: &Setup) -> Vec<(String, String)> {
    let cores = setup.cores.map_or("any".into(), |[ours, theirs]| format!("{ours},{theirs}"));
    let flags = [
        ("--cores".into(), cores),
        ("--idle-peer".into(), setup.idle_peer.to_string()),
        ("--verify".into(), setup.verify.to_string()),
        ("encrypted".into(), setup.encrypted.to_string()),
    ];
    let theirs = setup.other_end.iter().flat_map(Machine::facts);
    let theirs = theirs.map(|(name, value)| (format!("other_end.{name}"), value));
    let facts = setup.machine.facts().chain(theirs);
    let steady = facts.filter(|(name, _)| !name.ends_with("load_average"));
    steady.map(|(name, value)| (name, value.into())).chain(flags).collect()
}

fn differences(before: &Report, after: &Report) -> Vec<Difference> {
    let mut values = BTreeMap::new();
    for (side, report) in [before, after].into_iter().enumerate() {
        for (name, value) in circumstances(&report.setup) {
            values.entry(name).or_insert_with(|| ["none"; 2].map(String::from))[side] = value;
        }
    }
    values.retain(|_, [before, after]| before != after);
    values.into_iter().map(|(name, [before, after])| Difference { name, before, after }).collect()
}

impl fmt::Display for Diff {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}\n", self.work)?;
        for Difference { name, before, after } in &self.differences {
            let [name, before, after] = [name, before, after].map(|text| text.escape_debug());
            writeln!(out, "{name} differs: {before}, then {after}")?;
        }
        if !self.differences.is_empty() {
            writeln!(out)?;
        }
        let Some(verdict) = self.verdict else {
            return write!(
                out,
                "no verdict: at no speed of the cores do both have {FEWEST_ROUNDS} rounds; run \
                 them again with a longer --duration (`perf unexpected` never has)"
            );
        };
        writeln!(
            out,
            "{:>14}  cores     rounds{:>14}{:>14}   change    noise",
            "", "before", "after"
        )?;
        for Judged { work, change, verdict } in &self.changes {
            let [before, after] = [change.before, change.after].map(|it| work.workload.show(it));
            let rounds = format!("{}, {}", change.rounds[0], change.rounds[1]);
            write!(out, "{:>14}{:>7}{rounds:>11}", work.step().1, change.speed)?;
            let (change, noise) = (100.0 * change.change, 100.0 * change.noise);
            let verdict = format!("{verdict:?}").to_lowercase();
            writeln!(out, "{before:>14}{after:>14}{change:>+8.1}%{noise:>8.1}%  {verdict}")?;
        }
        if !self.left_out.is_empty() {
            writeln!(out, "\nnot compared, for want of like rounds: {:?}", self.left_out)?;
        }
        out.write_str(match verdict {
            Verdict::Better => "\nthe second is better, by more than the noise",
            Verdict::Same => "\nno change exceeds the noise",
            Verdict::Worse => "\nthe second is worse, by more than the noise",
        })
    }
}
