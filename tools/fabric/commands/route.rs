//! `spinwire fabric route`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::inputs::{Lids, Torus};
use super::report::{self, Report};
use crate::exit;
use crate::fabric::check::check;
use crate::fabric::formats::{dump_writer, groups};
use crate::fabric::torus::config::Config;
use crate::fabric::torus::geometry::Shape;
use crate::fabric::torus::layout::Layout;
use crate::fabric::wording::{counted, listed};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    torus: Torus,
    /// Write the tables to this folder, in the formats of OpenSM's dumps
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Multicast groups: on each line an MLID and the LID of one member
    #[arg(long, value_name = "FILE")]
    groups: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Routed {
    #[serde(flatten)]
    shape: Shape,
    switches: usize,
    hosts: usize,
    multicast_root: String,
    unplaced: Vec<String>,
    #[serde(flatten)]
    report: Report,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let lids_matter = arguments.out.is_some() || arguments.groups.is_some();
    let scenario =
        arguments.torus.read(if lids_matter { Lids::Required } else { Lids::Optional })?;
    let fabric = scenario.remains();
    let groups = arguments.groups.as_ref().map(|path| groups::read(path, &scenario.whole, &fabric));
    let groups = groups.transpose()?.unwrap_or_default();
    if let Some(path) = &arguments.groups
        && groups.is_empty()
    {
        exit::note(format_args!(
            "warning: {} has no member, so there are no multicast tables",
            path.display()
        ));
    }

    let routing = scenario.route(&fabric)?;
    let multicast = routing.multicast(&groups);
    let report =
        Report::new(&fabric, &check(&fabric, &routing, &multicast, scenario.lanes.base_sl()));
    let layout = &routing.layout;
    for warning in warnings(layout, &scenario.config) {
        exit::note(format_args!("warning: {warning}"));
    }
    report.warn_of_multicast();
    if let Some(folder) = &arguments.out {
        dump_writer::write(folder, &routing, &multicast)?;
    }
    let routed = Routed {
        shape: layout.shape,
        switches: layout.order.len(),
        hosts: fabric.host_count(),
        multicast_root: fabric.switches[routing.multicast_root()].to_string(),
        unplaced: layout.unplaced().map(|switch| layout.name(switch)).collect(),
        report,
    };
    report::print(&routed, arguments.json)?;
    Ok(ExitCode::SUCCESS)
}

/// What OpenSM accepts in silence, but an operator should know.
fn warnings(layout: &Layout, config: &Config) -> Vec<String> {
    let fabric = layout.fabric;
    let mut warnings = Vec::new();
    for switch in layout.unplaced() {
        let (switch, hosts) = (&fabric.switches[switch], fabric.host_ports(switch).count());
        warnings.push(format!(
            "OpenSM would leave {switch} unplaced, although it is alive, and not route to its {}",
            counted(hosts, "host")
        ));
    }
    let unused = listed(layout.stray_cables().map(|(near, _)| fabric.cable_name(near)));
    if !unused.is_empty() {
        warnings.push(format!("these cables do not join neighbours, and carry nothing: {unused}"));
    }
    for (seed, number) in config.seeds.iter().zip(1..) {
        let misfit = seed.sites(layout.shape).find_map(|(guid, wanted)| {
            let switch = fabric.switch_with_guid(guid)?;
            (layout.position(switch)? != wanted).then_some((switch, wanted))
        });
        if let Some((switch, wanted)) = misfit {
            warnings.push(format!("seed {number} would move {} to {wanted}, so path SLs may change if it comes into use", layout.name(switch)));
        }
    }
    warnings
}

impl fmt::Display for Routed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (switches, hosts) = (counted(self.switches, "switch"), counted(self.hosts, "host"));
        writeln!(
            f,
            "Routed the {}: {switches}, {hosts}, multicast root {}.",
            self.shape, self.multicast_root
        )?;
        self.report.fmt(f)
    }
}
