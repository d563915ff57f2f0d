//! `spinwire stat` and `spinwire top`: nodes as their records show them.

mod feeds;
mod findings;
mod lines;
mod prometheus;
mod sample;
mod screen;
mod text;
mod top;
mod view;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use itertools::Itertools;
use sample::Sample;
use serde_json::json;
use spinwire::Settings;
use spinwire_control::record::{self, Life};
use spinwire_control::settings::Values;
pub use top::Top;

use crate::exit::{bad_input, note, print};
use crate::span::{WEEK, duration_within};

/// A large record is renewed less often than once an interval, but within this many such naps.
const NAPS: usize = 8;
const NAP: Duration = Duration::from_millis(100);

/// Which nodes to show.
#[derive(Args)]
struct Choice {
    /// Only the nodes of this process, with their workers, links and peers
    pid: Option<u32>,
    /// Only the nodes of this job
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// The folder of the nodes' files [default: the stat_dir setting]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// A settings file, in place of SPINWIRE_CONFIG
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
}

#[derive(Args)]
pub struct Stat {
    #[command(flatten)]
    choice: Choice,
    /// How long to watch, for rates. With 0 there are none
    #[arg(long, value_name = "DURATION", default_value = "300ms", value_parser = duration_within(Duration::ZERO..=WEEK))]
    interval: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// Print Prometheus text, at once
    #[arg(long, conflicts_with_all = ["json", "interval"])]
    prometheus: bool,
    /// Remove your files of nodes that have died, and show nothing
    #[arg(long, conflicts_with_all = ["pid", "job", "interval", "json", "prometheus"])]
    clear: bool,
}

impl Choice {
    fn folder(&self) -> Result<PathBuf> {
        if let Some(folder) = &self.dir {
            return Ok(folder.clone());
        }
        let settings = self.config.as_ref().map_or_else(Settings::load, Settings::load_from);
        Ok(Values::of(&settings.map_err(bad_input)?).stat_dir.clone())
    }
}

pub fn run(stat: Stat) -> Result<ExitCode> {
    let (choice, folder) = (&stat.choice, stat.choice.folder()?);
    if stat.clear {
        let cleared = record::clear_dead(&folder)
            .with_context(|| format!("cannot clear {}", folder.display()));
        print(format_args!("dead nodes cleared: {}", cleared.map_err(bad_input)?))?;
        return Ok(ExitCode::SUCCESS);
    }

    let (mut earlier, mut latest) = (None, Sample::take(&folder, choice)?);
    if !stat.prometheus && !stat.interval.is_zero() && latest.has(Life::Running) {
        let first = &*earlier.insert(latest.clone());
        for nap in [stat.interval].into_iter().chain([NAP; NAPS]) {
            std::thread::sleep(nap);
            latest = Sample::take(&folder, choice)?;
            if latest.is_all_newer_than(first) {
                break;
            }
        }
    }
    latest.warnings.iter().for_each(|warning| note(format_args!("warning: {warning}")));

    let nodes = view::nodes(&latest, earlier.as_ref());
    match choice.pid {
        Some(pid) if nodes.is_empty() && !latest.warnings.is_empty() => {
            return Err(bad_input(anyhow!("no node of process {pid} can be read")));
        }
        Some(pid) if nodes.is_empty() => bail!(
            "process {pid} has no node to show: it has closed it, has set stat to false, or could \
             not make its file in {}; `spinwire stat` lists the nodes there",
            folder.display()
        ),
        _ if stat.json => print(json!({ "nodes": nodes }))?,
        _ if stat.prometheus => print(prometheus::text(&nodes))?,
        Some(_) => {
            let details = nodes.iter().map(|node| text::details(node, usize::MAX));
            print(details.map(|lines| lines.iter().join("\n")).join("\n\n"))?;
        }
        None if nodes.is_empty() => print(text::no_nodes(&folder, choice))?,
        None => print(text::overview(nodes, choice.job.is_some()).iter().join("\n"))?,
    }
    Ok(ExitCode::SUCCESS)
}
