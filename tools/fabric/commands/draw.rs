//! `spinwire fabric draw`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

use super::inputs::{Lids, Torus};
use crate::exit;
use crate::fabric::formats::write_whole;
use crate::fabric::load::Load;
use crate::fabric::picture::Picture;
use crate::fabric::torus;
use crate::fabric::trace::Trace;
use crate::fabric::wording::{counted, listed};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    torus: Torus,
    /// Mark the path from one host or switch to another
    #[arg(long, num_args = 2, value_names = ["SOURCE", "DESTINATION"], action = clap::ArgAction::Set)]
    path: Vec<String>,
    /// The SVG file to write, instead of standard output
    #[arg(long, value_name = "FILE")]
    out: Option<PathBuf>,
}

/// A fabric that OpenSM would refuse is drawn all the same: that is when a picture helps most.
pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let scenario = arguments.torus.read(Lids::Optional)?;
    let names = scenario.names();
    let ends =
        arguments.path.iter().map(|name| names.endpoint(name)).collect::<Result<Vec<_>, _>>()?;
    let fabric = scenario.remains();
    let layout = torus::place(&fabric, &scenario.config).context("OpenSM would place no switch")?;
    let routing = scenario.route(&fabric);

    let mut notes = vec![format!(
        "{}, {}",
        counted(fabric.switches.len(), "switch"),
        counted(fabric.host_count(), "host")
    )];
    let lists = [
        (
            "Taken out",
            listed(scenario.failures.iter().map(|failure| failure.name(&scenario.whole))),
        ),
        ("Alive, but unplaced", listed(layout.unplaced().map(|switch| layout.name(switch)))),
        (
            "Not between neighbours, so unused",
            listed(layout.stray_cables().map(|(at, _)| fabric.cable_name(at))),
        ),
    ];
    notes.extend(
        lists
            .iter()
            .filter(|(_, list)| !list.is_empty())
            .map(|(title, list)| format!("{title}: {list}")),
    );
    let trace = match (&routing, &ends[..]) {
        (Ok(routing), [(source, _), (destination, _)]) => {
            let (trace, sl) = Trace::in_torus(routing, source, destination)?;
            let hops = counted(trace.hops.len() - 1, "hop");
            notes.push(format!(
                "Path from {} to {}: SL {sl}, {hops}",
                source.label, destination.label
            ));
            Some(trace)
        }
        _ => None,
    };
    notes.extend(routing.as_ref().err().map(|refusal| format!("{refusal:#}")));
    let load = routing.as_ref().ok().map(|routing| Load::of(&fabric, routing));

    let picture = Picture { layout: &layout, load: load.as_ref(), trace: trace.as_ref(), notes };
    match &arguments.out {
        Some(path) => write_whole(path, |out| writeln!(out, "{picture}"))?,
        None => exit::print(&picture)?,
    }
    routing.map(|_| ExitCode::SUCCESS)
}
