//! `spinwire doctor`: checks what decides latency and start-up, and changes nothing.

mod attach;
mod checks;
mod clocks;
mod cores;
mod encryption;
mod finding;
mod memory;
mod network;
mod report;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::mpsc;
use std::time::{Duration, Instant};

use anyhow::Result;
use checks::CHECKS;
use clap::Args;
use finding::Finding;
pub use finding::{Change, Status, word};
use report::Outcome;
pub use report::Report;
use spinwire::Settings;
use spinwire_control::settings::{Values, parse_duration};

use crate::exit::{print, verdict};
use crate::host::{CoreSet, Host};
use crate::link_options::LinkOptions;

#[derive(Args)]
pub struct Doctor {
    /// The cores that will poll, such as 2,4-7 [default: the cores setting, or the last two allowed]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreSet>,
    /// Judge the copy of a host's proc and sys in this folder, and try nothing
    #[arg(long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// How long the checks may take. Those that have not answered by then are unknown
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "1800ms")]
    timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
    /// This is the second process, which reads its parent's sample at this address.
    #[arg(long, hide = true)]
    read_parent: Option<usize>,
    #[command(flatten)]
    link: LinkOptions,
}

/// A host, and how Spinwire is to run on it.
pub struct Patient {
    host: Host,
    settings: Settings,
    polling: CoreSet,
}

pub fn run(doctor: Doctor) -> Result<ExitCode> {
    if let Some(address) = doctor.read_parent {
        return attach::read_parent(address).map(|()| ExitCode::SUCCESS);
    }
    let (host, settings) = (Host::at(doctor.root.as_deref())?, doctor.link.settings()?);
    let report = Patient::new(host, settings, doctor.cores).examine(doctor.timeout);
    if doctor.json { print(serde_json::to_string(&report)?) } else { print(&report) }?;
    Ok(verdict(report.count(Status::Fail) == 0))
}

impl Patient {
    /// Without `polling`, takes the cores that two pollers would, but leaves one if it can.
    pub fn new(host: Host, settings: Settings, polling: Option<CoreSet>) -> Self {
        let (allowed, set) = (host.allowed_cores(), &Values::of(&settings).cores);
        let polling = polling.unwrap_or_else(|| match set.is_empty() {
            true => {
                allowed.iter().rev().take(1 + usize::from(allowed.len() > 2)).copied().collect()
            }
            false => set.iter().copied().collect(),
        });
        Self { host, settings, polling }
    }

    /// A driver can block for good, so the checks run on a thread that is left behind if need be.
    pub fn examine(self, timeout: Duration) -> Report {
        let (start, cores) = (Instant::now(), self.polling.iter().copied().collect());
        let (sender, findings) = mpsc::channel();
        std::thread::spawn(move || {
            CHECKS.iter().try_for_each(|it| sender.send((it.examine)(&self)).ok())
        });
        let mut answers = std::iter::from_fn(|| {
            findings.recv_timeout(timeout.saturating_sub(start.elapsed())).ok()
        })
        .fuse();
        let late = || Finding::unknown(format!("no answer within {timeout:?}"), "raise --timeout");
        let checks = CHECKS.iter().map(|check| Outcome {
            name: check.name,
            why: check.why,
            finding: answers.next().unwrap_or_else(late),
        });
        Report { cores, checks: checks.collect() }
    }

    /// A virtual machine's word is good only for what is wrong.
    fn unless_hidden(&self, finding: Finding, advice: &str) -> Finding {
        if finding.status != Status::Ok || !self.host.is_virtual() {
            return finding;
        }
        let seen = finding.found;
        Finding::unknown(format!("the hypervisor hides it (inside, {seen})"), advice)
    }
}
