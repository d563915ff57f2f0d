//! One short run of a `perf` workload, by two ends that are started for it alone.

use std::collections::BTreeMap;
use std::process::Command;
use std::time::Duration;

use anyhow::Result;
use spinwire::Settings;
use spinwire_perf::{Partner, Plan, Report, Work, lead};

use super::remote::Remote;
use crate::link_options::pass_on;

/// One round. Rounds of one run share their pages and their neighbours, and so agree too well.
const RUN: Duration = Duration::from_millis(10);

/// Settings by name, as text.
pub type Overrides = BTreeMap<String, String>;

#[derive(Clone, PartialEq)]
pub struct Trial {
    pub work: Work,
    /// Of this end and the other.
    pub cores: [usize; 2],
    pub overrides: Overrides,
}

pub fn overridden(settings: &Settings, overrides: &Overrides) -> Result<Settings> {
    let mut settings = settings.clone();
    overrides.iter().try_for_each(|(name, value)| settings.set(name, value))?;
    Ok(settings)
}

/// As text. Nothing if there is no such setting.
pub fn value_of(settings: &Settings, name: &str) -> Option<String> {
    settings.entries().find(|entry| entry.name == name).map(|entry| entry.value)
}

impl Trial {
    pub fn on(&self, work: Work) -> Self {
        Self { work, ..self.clone() }
    }

    /// Without `remote`, the other end is a child.
    pub fn run(
        &self,
        settings: &Settings,
        remote: Option<&mut Remote>,
        warn: impl Fn(&str),
    ) -> Result<Report> {
        let settings = overridden(settings, &self.overrides)?;
        let partner = match remote {
            Some(remote) => Partner::Listener(remote.prepare(&self.overrides)?),
            None => Partner::Child(self.child(&settings)?.into()),
        };
        let plan = Plan { duration: RUN, cores: Some(self.cores), ..Plan::new(self.work) };
        lead(&plan, settings, partner, warn)
    }

    fn child(&self, settings: &Settings) -> Result<Command> {
        let [ours, theirs] = self.cores;
        let mut child = Command::new(std::env::current_exe()?);
        child.args(["perf", "latency", "--child", "--cores", &format!("{ours},{theirs}")]);
        pass_on(settings, &mut child);
        Ok(child)
    }
}
