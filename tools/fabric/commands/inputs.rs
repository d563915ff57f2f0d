//! The arguments that the subcommands share, and the fabric that they describe.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use clap::value_parser;

use crate::exit::{self, bad_input};
use crate::fabric::failure::Failure;
use crate::fabric::formats::ibnetdiscover::{self, Discovery};
use crate::fabric::names::Names;
use crate::fabric::topology::Fabric;
use crate::fabric::torus::config::Config;
use crate::fabric::torus::{self, Lanes, Routing};
use crate::fabric::wording::listed;

const MAX_CONFIG_BYTES: u64 = 1 << 20;

#[derive(clap::Args)]
pub struct Topology {
    /// The cabling, as printed by ibnetdiscover or ibnetdiscover -p
    #[arg(long, value_name = "FILE")]
    pub topology: PathBuf,
}

#[derive(clap::Args)]
#[command(
    after_help = "A switch or host is named by its node description or the first word of it, \
    its GUID (0x…), its LID, or, for a switch, its coordinates (x,y,z)."
)]
pub struct Torus {
    #[command(flatten)]
    pub cabling: Topology,
    /// OpenSM's torus-2QoS.conf; `spinwire fabric init` writes one
    #[arg(long, value_name = "FILE", required = true)]
    torus: Option<PathBuf>,
    /// Take this switch out, with its hosts; may be repeated
    #[arg(long, value_name = "SWITCH")]
    fail_switch: Vec<String>,
    /// Take out the cable on this port; may be repeated
    #[arg(long, value_name = "SWITCH:PORT")]
    fail_link: Vec<String>,
    /// The QoS level that OpenSM's policy gives the traffic
    #[arg(long, value_name = "0|1", default_value_t = 0, value_parser = value_parser!(u8).range(..=1))]
    qos_level: u8,
    /// The fewest data VLs on any link between switches
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u8).range(1..=15))]
    switch_vls: u8,
    /// The fewest data VLs on any host's link
    #[arg(long, value_name = "N", default_value_t = 8, value_parser = value_parser!(u8).range(1..=15))]
    host_vls: u8,
}

/// Whether a command reads or writes tables, which are of no use with LIDs that are made up.
#[derive(Clone, Copy, PartialEq)]
pub enum Lids {
    Required,
    Optional,
}

pub struct Scenario {
    /// As the topology has it, before the failures.
    pub whole: Fabric,
    pub failures: Vec<Failure>,
    pub config: Config,
    pub lanes: Lanes,
}

impl Topology {
    /// For the model of a torus, which needs every cable.
    pub fn read(&self, lids: Lids) -> Result<Fabric> {
        let Discovery { mut fabric, gap } = ibnetdiscover::read(&self.topology)?;
        if let Some(gap) = gap {
            return Err(bad_input(anyhow!("the topology is incomplete: {gap}")));
        }
        let without_lid = listed(without_lid(&fabric));
        if lids == Lids::Required && !without_lid.is_empty() {
            return Err(self.lacks_lids(&without_lid));
        } else if !without_lid.is_empty() {
            exit::note(format_args!(
                "warning: using made-up LIDs, as no unicast LID is assigned to {without_lid}"
            ));
            fabric.make_up_lids();
        }
        Ok(fabric)
    }

    /// For dumps of a running subnet, where some ports may be waiting for their LID.
    pub fn read_as_found(&self, lids: Lids) -> Result<Discovery> {
        let discovery = ibnetdiscover::read(&self.topology)?;
        if lids == Lids::Required && discovery.fabric.active_hosts().next().is_none() {
            let without_lid = listed(without_lid(&discovery.fabric));
            if !without_lid.is_empty() {
                return Err(self.lacks_lids(&without_lid));
            }
        }
        Ok(discovery)
    }

    fn lacks_lids(&self, ports: &str) -> anyhow::Error {
        bad_input(anyhow!(
            "{} has no unicast LID for {ports}; run ibnetdiscover again once a subnet manager has assigned them",
            self.topology.display()
        ))
    }
}

fn without_lid(fabric: &Fabric) -> impl Iterator<Item = &str> {
    fabric.endpoints().filter(|(it, _)| it.lid == 0).map(|(it, _)| &*it.label)
}

impl Torus {
    pub fn read(&self, lids: Lids) -> Result<Scenario> {
        let whole = self.cabling.read(lids)?;
        let config = read_config(self.torus.as_deref().context("--torus is missing")?)?;
        let lanes = Lanes {
            switch_vls: self.switch_vls,
            host_vls: self.host_vls,
            qos_level: self.qos_level,
        };
        let mut scenario = Scenario { whole, failures: Vec::new(), config, lanes };
        if !self.fail_switch.is_empty() || !self.fail_link.is_empty() {
            let names = scenario.names();
            let switches =
                self.fail_switch.iter().map(|name| names.switch(name).map(Failure::Switch));
            let links = self.fail_link.iter().map(|name| names.cable(name).map(Failure::Link));
            scenario.failures = switches.chain(links).collect::<Result<_>>()?;
        }
        Ok(scenario)
    }
}

impl Scenario {
    pub fn names(&self) -> Names<'_> {
        Names { fabric: &self.whole, layout: torus::place(&self.whole, &self.config).ok() }
    }

    /// The fabric after the failures, with a warning of the switches that they cut off.
    pub fn remains(&self) -> Fabric {
        let rest = self.whole.without(&self.failures);
        let left: std::collections::HashSet<_> =
            rest.switches.iter().map(|it| it.endpoint.node_guid).collect();
        let cut_off = self.whole.switches.iter().enumerate().filter(|&(id, switch)| {
            !left.contains(&switch.endpoint.node_guid)
                && !self.failures.contains(&Failure::Switch(id))
        });
        let cut_off = listed(cut_off.map(|(_, switch)| switch));
        if !cut_off.is_empty() {
            exit::note(format_args!(
                "warning: left out, as no cable joins them to the rest: {cut_off}"
            ));
        }
        rest
    }

    pub fn route<'f>(&self, fabric: &'f Fabric) -> Result<Routing<'f>> {
        Routing::compute(fabric, &self.config, self.lanes)
            .context("OpenSM would refuse to route this fabric")
    }
}

/// Bytes are taken as they are, because OpenSM would.
fn read_config(path: &Path) -> Result<Config> {
    let mut bytes = Vec::new();
    let read =
        File::open(path).and_then(|file| file.take(MAX_CONFIG_BYTES + 1).read_to_end(&mut bytes));
    if read.map_err(bad_input).with_context(|| format!("cannot read {}", path.display()))? as u64
        > MAX_CONFIG_BYTES
    {
        return Err(bad_input(anyhow!("{} is over 1 MiB; is it the right file?", path.display())));
    }
    Config::parse(&String::from_utf8_lossy(&bytes))
        .with_context(|| format!("OpenSM would refuse {}", path.display()))
}
