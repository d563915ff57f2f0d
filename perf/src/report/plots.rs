//! The plots that a set of results has. Results of one kind share a plot.

use std::collections::BTreeMap;

use anyhow::{Context, Result};

use super::chart::{Axis, Chart, Line, Scale};
use super::{Measurement, Named};
use crate::latencies::Latencies;
use crate::plan::Workload;
use crate::series::Series;
use crate::units;

/// The first of [`charts`], as an SVG file.
pub fn plot(results: &[Named]) -> Result<String> {
    charts(results).into_iter().next().context("there is nothing to plot")?.svg()
}

/// Percentiles, then sweeps of size, then sweeps of rate, then the rounds of each run.
pub(super) fn charts(results: &[Named]) -> Vec<Chart> {
    let mut charts = Vec::<Chart>::new();
    let kinds = [percentiles, size_sweep, rate_sweep, rounds];
    for chart in kinds.into_iter().flat_map(|kind| results.iter().filter_map(kind)) {
        match charts.iter_mut().find(|other| other.title == chart.title) {
            Some(shared) => shared.lines.extend(chart.lines),
            None => charts.push(chart),
        }
    }
    charts
}

fn figure_axis(workload: Workload, scale: Scale) -> Axis {
    let title = match workload {
        Workload::Load(_) => "round trip from the scheduled moment",
        Workload::Match { .. } => "time a match",
        Workload::Unexpected { .. } => "memory held",
        _ if workload.is_throughput() => "delivered",
        Workload::Put(_) | Workload::Get(_) | Workload::Atomic(_) => "a whole access",
        _ => "half a round trip",
    };
    Axis { title, scale, show: Box::new(move |figure| workload.show(figure)) }
}

/// The result's own series and its floor's, with their labels.
fn contenders(result: &Named) -> impl Iterator<Item = (String, &Series)> {
    let (name, Measurement { series, floor, .. }) = (&result.name, &result.report.measurements[0]);
    let floor = floor.iter().map(move |floor| (format!("floor beside {name}"), &floor.series));
    [(name.clone(), series)].into_iter().chain(floor)
}

/// From the median up, as far as ten samples remain, against one over the share that remains.
fn tail(latencies: &Latencies) -> Vec<(f64, f64)> {
    let end = (latencies.samples() as f64 / 10.0).max(10.0);
    let rarities = (0..).map(|step| 10f64.powf(f64::from(step) / 24.0));
    let rarities = rarities.take_while(|&rarity| rarity <= end);
    rarities.map(|rarity| (rarity, latencies.percentile(100.0 - 100.0 / rarity))).skip(7).collect()
}

fn percentiles(result: &Named) -> Option<Chart> {
    let workload = result.report.work().workload;
    let line = |(label, series): (String, &Series)| {
        let points = tail(series.latencies.as_ref()?);
        Some(Line { label, points, is_joined: true, has_dots: false })
    };
    let percent = |rarity: f64| {
        let decimals = (rarity.log10().round() as usize).saturating_sub(2);
        format!("{:.decimals$}%", 100.0 - 100.0 / rarity)
    };
    let kind = if matches!(workload, Workload::Load(_)) { "Load" } else { "Latency" };
    (!result.report.is_sweep && workload.has_samples()).then(|| Chart {
        title: format!("{kind} by percentile"),
        x: Axis { title: "percentile", scale: Scale::Powers(10.0), show: Box::new(percent) },
        y: figure_axis(workload, Scale::Decimal),
        lines: contenders(result).filter_map(line).collect(),
    })
}

/// A line for each speed of the machine, so that a change of speed does not pass for one of size.
fn size_sweep(Named { name, report }: &Named) -> Option<Chart> {
    let workload = report.work().workload;
    let mut by_speed = BTreeMap::<_, Vec<_>>::new();
    for Measurement { work, series, .. } in &report.measurements {
        for at in &series.speeds {
            by_speed.entry(at.speed).or_default().push((work.size as f64, at.spread.figure));
        }
    }
    let lines = by_speed.into_iter().map(|(speed, points)| Line {
        label: format!("{name}, {speed} cores"),
        points,
        is_joined: true,
        has_dots: true,
    });
    let size = Box::new(|bytes| units::size(bytes as usize));
    (report.is_sweep && !matches!(workload, Workload::Load(_))).then(|| Chart {
        title: format!("Size sweep of {}", workload.name()),
        x: Axis { title: "message size", scale: Scale::Powers(4.0), show: size },
        y: figure_axis(workload, Scale::Decimal),
        lines: lines.collect(),
    })
}

fn rate_sweep(Named { name, report }: &Named) -> Option<Chart> {
    let workload = report.work().workload;
    let line = |percent| {
        let points = report.measurements.iter().filter_map(|Measurement { series, .. }| {
            Some((series.messages_per_s? as f64, series.latencies.as_ref()?.percentile(percent)))
        });
        let label = format!("{name}, p{percent}");
        Line { label, points: points.collect(), is_joined: true, has_dots: true }
    };
    let rate = Box::new(units::messages_per_second);
    (report.is_sweep && matches!(workload, Workload::Load(_))).then(|| Chart {
        title: "Latency against throughput".into(),
        x: Axis { title: "requests answered", scale: Scale::Decimal, show: rate },
        y: figure_axis(workload, Scale::Decimal),
        lines: [50.0, 99.0, 99.9].map(line).into(),
    })
}

fn rounds(result: &Named) -> Option<Chart> {
    let workload = result.report.work().workload;
    let line = |(label, series): (String, &Series)| {
        let points = series.rounds.iter().zip(1..).map(|(round, at)| (at.into(), round.figure));
        Line { label, points: points.collect(), is_joined: false, has_dots: true }
    };
    (!result.report.is_sweep).then(|| Chart {
        title: format!("Rounds of {}", workload.name()),
        x: Axis { title: "round", scale: Scale::Linear, show: Box::new(|at| at.to_string()) },
        y: figure_axis(workload, Scale::Decimal),
        lines: contenders(result).map(line).collect(),
    })
}
