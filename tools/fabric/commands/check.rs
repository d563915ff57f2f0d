//! `spinwire fabric check`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use serde::Serialize;

use super::inputs::{Lids, Topology};
use super::link_report::{Loads, Rates};
use super::report::{self, Report};
use crate::exit::{self, bad_input};
use crate::fabric::check::{check, unreachable_aggregation_pairs};
use crate::fabric::formats::dump_reader::Dumps;
use crate::fabric::load::Load;
use crate::fabric::tables::Sl;
use crate::fabric::topology::Fabric;
use crate::fabric::wording::{counted, listed, write_lines};

/// How many gaps the text shows; `--json` has all.
const MAX_GAPS: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cabling: Topology,
    /// A file or folder of dump_fts, ibroute or OpenSM output, or several. Without it only
    /// the links are checked
    #[arg(long, value_name = "PATH", num_args = 1..)]
    tables: Vec<PathBuf>,
    /// All traffic shares one VL, as without QoS, so a credit loop on one lane is real
    #[arg(long, requires = "tables")]
    one_lane: bool,
    /// The SL of the multicast groups
    #[arg(long, value_name = "SL", default_value_t = 0, value_parser = clap::value_parser!(Sl).range(..16))]
    multicast_sl: Sl,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Checked {
    switches: usize,
    hosts: usize,
    aggregation_nodes: usize,
    hosts_without_lid: Vec<String>,
    /// What the dumps lack.
    incomplete: Vec<String>,
    #[serde(flatten)]
    routes: Option<Routes>,
    #[serde(flatten)]
    rates: Rates,
}

#[derive(Serialize)]
struct Routes {
    table_files: Vec<String>,
    one_lane: bool,
    #[serde(flatten)]
    report: Report,
    aggregation_unreachable: u64,
    #[serde(flatten)]
    loads: Loads,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let lids = if arguments.tables.is_empty() { Lids::Optional } else { Lids::Required };
    let discovery = arguments.cabling.read_as_found(lids)?;
    let fabric = &discovery.fabric;
    let without_lid = fabric.hosts.iter().filter(|it| !it.is_aggregation_node() && !it.is_active());
    let mut checked = Checked {
        switches: fabric.switches.len(),
        hosts: fabric.host_count(),
        aggregation_nodes: fabric.hosts.len() - fabric.host_count(),
        hosts_without_lid: without_lid.map(|it| it.to_string()).collect(),
        incomplete: discovery.gap.iter().cloned().collect(),
        routes: None,
        rates: Rates::of(fabric),
    };
    let (mut broken, mut undecided_loop, mut lacking) = (false, false, discovery.gap.is_some());
    if !arguments.tables.is_empty() {
        let dumps = Dumps::read(&arguments.tables, &discovery, arguments.one_lane)?;
        let findings = check(fabric, &dumps, &dumps.forwarding.multicast, arguments.multicast_sl);
        let gaps = dumps.forwarding.gaps(fabric);
        lacking |= !gaps.is_empty() && findings.unreachable.unchecked > 0;
        checked.incomplete.extend(gaps);
        warn_of_skipped_lid(fabric, &dumps);
        let lanes_known = dumps.has_lanes() || arguments.one_lane;
        undecided_loop = findings.credit_loop.is_some() && !lanes_known;
        broken = findings.unreachable.pairs > 0
            || !checked.hosts_without_lid.is_empty()
            || (findings.credit_loop.is_some() && lanes_known);
        let report = Report::new(fabric, &findings);
        report.warn_of_multicast();
        checked.routes = Some(Routes {
            table_files: dumps.forwarding.files.iter().map(|it| it.display().to_string()).collect(),
            one_lane: !dumps.has_lanes(),
            report,
            aggregation_unreachable: unreachable_aggregation_pairs(fabric, &dumps),
            loads: Loads::of(fabric, &Load::of(fabric, &dumps)),
        });
    }
    report::print(&checked, arguments.json)?;
    if broken {
        Ok(ExitCode::FAILURE)
    } else if undecided_loop {
        Err(bad_input(anyhow!(
            "the credit loop is real unless QoS spreads it over several VLs; pass --one-lane if the subnet has no QoS, or else add opensm-sl2vl.dump and path-sl.tsv to the tables"
        )))
    } else if lacking {
        Err(bad_input(anyhow!("no verdict, as the dumps are incomplete; capture them again")))
    } else {
        Ok(ExitCode::SUCCESS)
    }
}

/// Capturing again would not help, so this leaves the verdict to the other routes.
fn warn_of_skipped_lid(fabric: &Fabric, dumps: &Dumps) {
    if let Some(lid) = dumps.forwarding.skipped_lid
        && let Some((_, host)) =
            fabric.active_hosts().find(|it| it.1.endpoint.lids().contains(&lid))
    {
        exit::note(format_args!(
            "warning: ibroute and dump_fts leave out the highest LID if it is a multiple of 64, as is {lid} of {host}; OpenSM's opensm-lfts.dump has its routes"
        ));
    }
}

impl fmt::Display for Checked {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} and {}", counted(self.switches, "switch"), counted(self.hosts, "host"))?;
        match self.routes.as_ref().map(|it| &it.table_files[..]) {
            None | Some([]) => f.write_str(".")?,
            Some(files @ ([_] | [_, _])) => write!(f, ", with the tables of {}.", listed(files))?,
            Some(files) => write!(f, ", with the tables of {} files.", files.len())?,
        }
        if self.aggregation_nodes > 0 {
            let nodes = counted(self.aggregation_nodes, "aggregation node");
            write!(f, "\nNot counted as hosts: {nodes}, for SHARP inside the switches.")?;
            if let Some(pairs @ 1..) = self.routes.as_ref().map(|it| it.aggregation_unreachable) {
                write!(f, " Routes between them and hosts that do not arrive: {pairs}.")?;
            }
        }
        if !self.hosts_without_lid.is_empty() {
            write!(f, "\nWithout a LID, and so out of reach: {}", listed(&self.hosts_without_lid))?;
        }
        if !self.incomplete.is_empty() {
            f.write_str("\nThe dumps are incomplete:")?;
            write_lines(f, &self.incomplete, MAX_GAPS)?;
        }
        match &self.routes {
            Some(Routes { report, loads, .. }) => write!(f, "\n{report}\n{loads}\n{}", self.rates),
            None => write!(
                f,
                "\n{}\nRoutes are not checked; for that, pass --tables with what dump_fts prints.",
                self.rates
            ),
        }
    }
}
