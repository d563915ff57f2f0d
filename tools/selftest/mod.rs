//! `spinwire selftest`: tries every verbs feature between two hosts, and writes one report.

mod connector;
mod end;
mod listener;
mod outcome;
mod process;
mod steps;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use clap::builder::PossibleValuesParser;
use clap::{ArgGroup, Args};
use connector::Connector;
use end::{End, Host};
use listener::{Order, SELFTEST};
use outcome::{Outcome, Status};
use serde_json::json;
use spinwire::LinkKind;
use spinwire_control::settings::Values;
use steps::{Program, STEPS};
use tempfile::NamedTempFile;

use crate::exit::{bad_input, note, print, verdict};
use crate::line::Line;
use crate::link_options::{LinkOptions, blame, listening_address};
use crate::span::{MILLISECOND, SECOND, duration_within};

#[derive(Args)]
#[command(group(ArgGroup::new("end").required(true)))]
pub struct Selftest {
    /// Serve one connector, which chooses the steps and writes the report
    #[arg(long, group = "end", value_name = "ADDR")]
    #[arg(conflicts_with_all = ["report", "only", "duration", "step_timeout"])]
    listen: Option<String>,
    /// Run the steps against a listener
    #[arg(long, group = "end", value_name = "ADDR")]
    connect: Option<String>,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "spinwire-selftest.json")]
    report: PathBuf,
    /// Run these steps alone, after the path query
    #[arg(long, value_name = "STEP,...", value_delimiter = ',', ignore_case = true)]
    #[arg(value_parser = PossibleValuesParser::new(STEPS.iter().map(|step| step.name)))]
    only: Vec<String>,
    /// How long each step sends for
    #[arg(long, default_value = "2s", value_parser = duration_within(MILLISECOND..=60 * SECOND))]
    duration: Duration,
    /// How long a step may take before it is killed
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    #[arg(value_parser = duration_within(SECOND..=180 * SECOND))]
    step_timeout: Duration,
    #[command(flatten)]
    link: LinkOptions,
}

pub fn run(selftest: Selftest) -> Result<ExitCode> {
    let settings = selftest.link.settings()?;
    if Values::of(&settings).link.is_some_and(|link| link != LinkKind::Verbs) {
        return Err(bad_input(anyhow!("selftest tries verbs alone; leave the link unset")));
    }
    if selftest.duration * 2 > selftest.step_timeout {
        return Err(bad_input(anyhow!("--step-timeout must be at least twice --duration")));
    }
    match (&selftest.listen, &selftest.connect) {
        (Some(address), _) => listener::serve(&settings, listening_address(address)?),
        (_, address) => lead(&selftest, address.as_deref().unwrap_or_default().trim()),
    }
    .map_err(blame)
}

fn lead(selftest: &Selftest, address: &str) -> Result<ExitCode> {
    let Selftest { report, only, duration, step_timeout: limit, link, .. } = selftest;
    let settings = link.settings_towards(&link.find(address)?)?;
    draft(report)
        .with_context(|| format!("cannot write {}", report.display()))
        .map_err(bad_input)?;

    let mut line = Line::dial(SELFTEST, &settings, &spinwire::HostPort(address.into()))?;
    line.tell(&Order::Describe(*limit))?;
    let (end, listener): (_, Host) = (End::new(&settings, *limit)?, line.hear()?);
    let host = address.rsplit_once(':').map_or(address, |(host, _)| host);
    let host = host.trim_matches(['[', ']']).into();
    let (service_level, duration, limit) = (end.service_level(), *duration, *limit);
    let mut connector = Connector { line, end, listener, host, service_level, duration, limit };

    let mut outcomes = Vec::new();
    save(report, &connector, &outcomes, false)?;
    for (place, step) in STEPS.iter().enumerate() {
        let is_named = only.iter().any(|name| name.eq_ignore_ascii_case(step.name));
        if !(only.is_empty() || is_named || step.program == Program::Path) {
            continue;
        }
        for &data_path in connector.data_paths(step) {
            let outcome = connector.run(place, data_path).with_context(|| {
                format!("in the step {}; {} has those before it", step.name, report.display())
            })?;
            print(&outcome)?;
            outcomes.push(outcome);
            save(report, &connector, &outcomes, false)?;
        }
    }
    save(report, &connector, &outcomes, true)?;

    let count = |status| outcomes.iter().filter(|outcome| outcome.status == status).count();
    let [ok, skip, fail] = [Status::Ok, Status::Skip, Status::Fail].map(count);
    let (summary, passed) = (format!("{ok} ok, {skip} skip, {fail} fail"), fail == 0);
    print(format_args!("\n{summary}; the report is in {}", report.display()))?;
    if let Err(error) = connector.line.ask::<()>(&Order::Finish { summary, passed }) {
        note(format_args!("warning: {error:#}"));
    }
    Ok(verdict(passed))
}

/// A new file beside `file`, which stays whole until this one takes its place.
fn draft(file: &Path) -> Result<NamedTempFile> {
    ensure!(
        file.symlink_metadata().ok().is_none_or(|it| it.is_file()),
        "it is not a plain file; name one"
    );
    let file = std::path::absolute(file)?;
    Ok(NamedTempFile::new_in(file.parent().unwrap_or(&file))?)
}

/// After every step, and to the disk, since a step on a new adapter may take its host down.
fn save(file: &Path, ends: &Connector, steps: &[Outcome], complete: bool) -> Result<()> {
    let report = json!({
        "format": 1,
        "complete": complete,
        "steps": steps,
        "connector": ends.end.host,
        "listener": ends.listener,
    });
    let write = || {
        let mut draft = draft(file)?;
        draft.write_all(format!("{report:#}\n").as_bytes())?;
        draft.as_file().sync_all()?;
        anyhow::Ok(draft.persist(file).map(drop)?)
    };
    write().with_context(|| format!("cannot write {}", file.display()))
}
