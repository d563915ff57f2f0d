//! `spinwire tune`: measures, and writes a settings file and scripts. It changes nothing else.

mod folder;
mod knobs;
mod outcome;
mod placing;
mod remote;
mod scripts;
mod search;
mod session;
mod settings_file;
mod trial;

use std::fmt;
use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::Result;
use clap::Args;
use folder::{APPLY, Folder, SETTINGS, UNDO};
use itertools::Itertools;
use outcome::Outcome;
use remote::Remote;
use serde::Serialize;
use spinwire::{Origin, Settings};
use spinwire_control::settings::filed;

use crate::doctor::Patient;
use crate::exit::{note, print};
use crate::host::{CoreSet, Host, printable};
use crate::jitter::allowed_among;
use crate::link_options::{LinkOptions, blame, listening_address};
use crate::span::{SECOND, duration_within};

const DOCTOR_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Tune {
    /// The folder for spinwire.toml, tune-host.sh and undo-host.sh
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
    /// If they exist, move them aside to numbered names
    #[arg(long)]
    force: bool,
    /// The cores to choose from, such as 2,4-7 [default: all that are allowed]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreSet>,
    /// The time to plan for. On a slow host the measuring may take a quarter more
    #[arg(long, default_value = "40s", value_parser = duration_within(SECOND..=3600 * SECOND))]
    duration: Duration,
    /// Serve one connector, which leads the measuring. Each end writes its own files
    #[arg(long, value_name = "ADDR", conflicts_with = "connect")]
    listen: Option<String>,
    /// Measure against a listener, and start no second process
    #[arg(long, value_name = "ADDR")]
    connect: Option<String>,
    /// Measure nothing, and write the scripts for the copy of a host's proc and sys in this folder.
    /// Then --cores names those that will poll
    #[arg(long, value_name = "DIR", conflicts_with_all = ["listen", "connect", "duration"])]
    root: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    link: LinkOptions,
}

#[derive(Serialize)]
struct Summary {
    #[serde(flatten)]
    outcome: Option<Outcome>,
    /// The commands that the script stands for.
    host_changes: Vec<String>,
    files: Vec<String>,
}

pub fn run(tune: Tune) -> Result<ExitCode> {
    let (host, settings) = (Host::at(tune.root.as_deref())?, tune.link.settings()?);
    let choice = host.is_live().then(|| allowed_among(tune.cores.clone())).transpose()?;
    let names = if host.is_live() { &[SETTINGS, APPLY, UNDO][..] } else { &[APPLY, UNDO] };
    let folder = Folder::prepare(&tune.out, names, tune.force)?;

    let (mut outcome, mut polling, mut files) = (None, tune.cores.clone(), Vec::new());
    if let Some(cores) = choice {
        let (found, cores) = tune.measure(&settings, &cores).map_err(blame)?;
        let filed = filed(&settings);
        let cores = settings_file::cores(&filed, &cores);
        files.push((SETTINGS, settings_file::text(&filed, &found, &cores)));
        warn_of_overruled(&settings, &found);
        // The scripts must serve the cores that the file puts in force.
        polling = (!found.is_refuted()).then(|| cores.into_iter().collect());
        outcome = Some(found);
    }
    let chosen = outcome.iter().filter(|it| !it.is_refuted()).flat_map(|it| &it.settings);
    let chosen =
        chosen.filter(|it| it.after != it.before).map(|it| (it.name.clone(), it.after.clone()));
    let tuned = trial::overridden(&settings, &chosen.collect())?;
    let report = Patient::new(host, tuned, polling).examine(DOCTOR_TIMEOUT);
    files.extend([(UNDO, scripts::undo(&report)), (APPLY, scripts::apply(&report))]);

    let written = files.iter().map(|(name, text)| folder.write(name, text));
    let (files, failures): (Vec<_>, Vec<_>) =
        written.map_ok(|it| it.display().to_string()).partition_result();
    let host_changes = scripts::changes(&report).map(|change| change.command()).collect();
    let summary = Summary { outcome, host_changes, files };
    if tune.json { print(serde_json::to_string(&summary)?) } else { print(summary) }?;
    failures.into_iter().next().map_or(Ok(ExitCode::SUCCESS), Err)
}

impl Tune {
    /// The outcome, and the cores in it that are this host's.
    fn measure(&self, settings: &Settings, cores: &CoreSet) -> Result<(Outcome, Vec<usize>)> {
        let (outcome, ours) = if let Some(address) = &self.listen {
            (remote::serve(settings, listening_address(address)?, cores)?, 1..2)
        } else if let Some(address) = &self.connect {
            let settings = self.link.settings_towards(&self.link.find(address)?)?;
            let mut remote = Remote::dial(&settings, spinwire::HostPort(address.clone()))?;
            let outcome = session::lead(&settings, cores, Some(&mut remote), self.duration)?;
            remote.finish(outcome.clone())?;
            (outcome, 0..1)
        } else {
            let settings = self.link.settings_towards(&[(Ipv4Addr::LOCALHOST, 0).into()])?;
            // One core is left to the control thread and the interrupts.
            let pollers = 1 + usize::from(spinwire::allowed_cores().len() > 2);
            (session::lead(&settings, cores, None, self.duration)?, 0..pollers)
        };
        let ours = outcome.cores[ours].iter().copied().dedup().collect();
        Ok((outcome, ours))
    }
}

fn warn_of_overruled(settings: &Settings, outcome: &Outcome) {
    let changed = outcome.settings.iter().filter(|it| it.after != it.before);
    let changed = changed.map(|it| it.name.as_str()).chain(["cores"]).collect_vec();
    for entry in settings.entries().filter(|entry| changed.contains(&entry.name)) {
        if let Origin::Environment(variable) = entry.origin {
            note(format_args!("warning: {variable} overrules the file; unset it"));
        }
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.outcome.iter().try_for_each(|outcome| writeln!(out, "{outcome}"))?;
        if !self.host_changes.is_empty() {
            writeln!(out, "changes to the host, which were neither made nor measured:")?;
            self.host_changes.iter().try_for_each(|it| writeln!(out, "  {}", printable(it)))?;
        }
        write!(out, "wrote {}", self.files.iter().map(|file| printable(file)).join(", "))
    }
}
