//! A result for the terminal.

use std::fmt;
use std::time::Duration;

use super::{Measurement, Report};
use crate::plan::{Api, Workload};
use crate::series::{AtSpeed, Series};
use crate::units::{self, messages_per_second, nanoseconds};

impl Report {
    /// What was measured, in one line. Two results are alike if this is, but for a sweep's steps.
    pub(crate) fn title(&self) -> String {
        let work = self.work();
        let kind = match work.api {
            _ if matches!(work.workload, Workload::Fanout(_)) => "published",
            Api::Am => "active",
            Api::Tag => "tagged",
            Api::Shared => "shared",
        };
        let carried = match work.workload.target() {
            Some(target) if target.registered => format!("{}, the program's memory", work.workload),
            Some(_) => format!("{}, the library's memory", work.workload),
            None => format!("{}, {kind} messages", work.workload),
        };
        let carried = format!("{carried} over {}", self.setup.link.escape_debug());
        let size = units::size(work.size);
        match (work.workload, self.is_sweep) {
            (Workload::Handoff, _) => "handoff, to a poller and back through its rings".into(),
            (Workload::Load(_), true) => format!("{carried}, {size}, by rate"),
            (Workload::Load(_), false) => format!("{carried}, {size}, {}", work.step().1),
            (_, true) => format!("{carried}, by size"),
            (_, false) => format!("{carried}, {size}"),
        }
    }

    fn write_size_sweep(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{:>10}{SPREAD_TITLES}", "size")?;
        for Measurement { work, series, .. } in &self.measurements {
            let (size, workload) = (work.step().1, work.workload);
            if series.speeds.is_empty() {
                writeln!(out, "{size:>10}{:>7}{:>24}", "mixed", workload.show(series.figure))?;
            }
            series
                .speeds
                .iter()
                .try_for_each(|at| writeln!(out, "{size:>10}{}", row(at, workload)))?;
        }
        Ok(())
    }

    fn write_rate_sweep(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:>14}{:>14}", "offered", "answered")?;
        ["p50", "p99", "p99.9", "max"].iter().try_for_each(|title| write!(out, "{title:>10}"))?;
        for step @ Measurement { work, series, .. } in &self.measurements {
            write!(out, "\n{:>14}{:>14}", work.step().1, answered(series))?;
            for (latencies, percent) in series.latencies.iter().cycle().zip([50., 99., 99.9, 100.])
            {
                write!(out, "{:>10}", nanoseconds(latencies.percentile(percent)))?;
            }
            if step.is_overloaded(Duration::from_nanos(self.setup.duration_ns)) {
                write!(out, "  overloaded")?;
            }
        }
        writeln!(out)
    }
}

const SPREAD_TITLES: &str = "  cores  rounds          median  middle half";

fn row(AtSpeed { speed, spread, .. }: &AtSpeed, workload: Workload) -> String {
    let [figure, low, high] =
        [spread.figure, spread.quartiles[0], spread.quartiles[1]].map(|it| workload.show(it));
    format!("{speed:>7}{:>8}{figure:>16}  {low} to {high}", spread.rounds)
}

fn answered(series: &Series) -> String {
    messages_per_second(series.messages_per_s.unwrap_or(0) as f64)
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let setup = &self.setup;
        write!(out, "{}", self.title())?;
        if setup.encrypted {
            write!(out, ", encrypted")?;
        }
        if let Some([ours, theirs]) = setup.cores {
            write!(out, ", cores {ours} and {theirs}")?;
        }
        writeln!(out, "\n")?;
        match self.work().workload {
            _ if !self.is_sweep => write!(out, "{}", self.measurements[0]),
            Workload::Load(_) => self.write_rate_sweep(out),
            _ => self.write_size_sweep(out),
        }?;
        if self.work().workload.has_samples() {
            let (read, step, drift) =
                (setup.clock.read_ns, setup.clock.step_ns, setup.clock.drift_ppm);
            write!(out, "\nclock: {read} ns a reading, not subtracted; steps of {step} ns; ")?;
            write!(out, "{drift:+} ppm from the monotonic clock")?;
        }
        let [ours, theirs] = setup.peak_resident_bytes.map(|bytes| units::mebibytes(bytes as f64));
        writeln!(out, "\npeak resident memory: {ours} here, {theirs} at the other end")?;
        write!(out, "host: {}", setup.machine.summary())?;
        setup.other_end.iter().try_for_each(|other| write!(out, "\nother end: {}", other.summary()))
    }
}

impl fmt::Display for Measurement {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, series, .. } = self;
        let figure = work.workload.show(series.figure);
        match (work.workload, &series.latencies) {
            (Workload::Unexpected { depth }, _) => {
                return writeln!(out, "{figure} held by {depth} unexpected messages");
            }
            (Workload::Match { .. }, _) => writeln!(out, "{figure} a match"),
            (Workload::Load(_), Some(latencies)) => {
                let (samples, answered) = (latencies.samples(), answered(series));
                writeln!(out, "round trip from the scheduled moment, {samples} samples")?;
                writeln!(out, "{latencies}\n\n{answered} answered")
            }
            (workload, Some(latencies)) if workload.target().is_some() => {
                writeln!(out, "a whole access, {} samples\n{latencies}", latencies.samples())
            }
            (_, Some(latencies)) => {
                writeln!(out, "half a round trip, {} samples\n{latencies}", latencies.samples())
            }
            (_, None) => writeln!(out, "{figure}, from {} messages", series.messages.unwrap_or(0)),
        }?;
        if let Some(unsent @ 1..) = series.unsent {
            writeln!(out, "overloaded: {unsent} requests never left, and count with their wait")?;
        }
        if let Some(faults) = series.page_faults {
            writeln!(out, "\npage faults at both ends: {faults}")?;
        }
        let steady: usize = series.speeds.iter().map(|at| at.spread.rounds).sum();
        writeln!(out, "\n{steady} of {} rounds ran at one speed", series.rounds.len())?;
        writeln!(out, "{SPREAD_TITLES}")?;
        series.speeds.iter().try_for_each(|at| writeln!(out, "{}", row(at, work.workload)))?;
        self.write_floor(out)
    }
}

impl Measurement {
    fn write_floor(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(floor) = &self.floor else { return Ok(()) };
        writeln!(out, "\nagainst {}", floor.name.description())?;
        writeln!(out, "  cores  rounds           floor        spinwire   ratio")?;
        for bare in &floor.series.speeds {
            let Some(ours) = self.series.at(bare.speed) else { continue };
            let mut line = |title: &dyn fmt::Display, rounds: &str, floor: f64, ours: f64| {
                let [shown_floor, shown] = [floor, ours].map(|it| self.work.workload.show(it));
                writeln!(
                    out,
                    "{title:>7}{rounds:>8}{shown_floor:>16}{shown:>16}{:>8.2}",
                    ours / floor
                )
            };
            let rounds = bare.spread.rounds.to_string();
            line(&bare.speed, &rounds, bare.spread.figure, ours.spread.figure)?;
            // A handful of cold samples has no such percentile.
            if let (Some(floor), Some(ours), None) =
                (bare.p999_ns, ours.p999_ns, self.work.workload.cold())
            {
                line(&"", "p99.9", floor, ours)?;
            }
        }
        Ok(())
    }
}
