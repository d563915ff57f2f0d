//! `spinwire fabric init`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::anyhow;
use serde::Serialize;

use super::inputs::{Lids, Topology};
use crate::exit::{self, bad_input};
use crate::fabric::formats::{torus_config, write_whole};
use crate::fabric::survey::cabling::Cabling;
use crate::fabric::survey::{NoTorus, Survey, survey};
use crate::fabric::torus::geometry::Shape;
use crate::fabric::wording::{counted, listed};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    cabling: Topology,
    /// The torus-2QoS.conf to write, instead of standard output
    #[arg(long, visible_alias = "out", value_name = "FILE")]
    torus: Option<PathBuf>,
    /// Replace the file if it exists
    #[arg(long, requires = "torus")]
    force: bool,
    /// Print one JSON object, which includes the file's text
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Found {
    #[serde(flatten)]
    shape: Shape,
    config: String,
    #[serde(flatten)]
    cabling: Cabling,
    obstacle: Option<String>,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    let fabric = arguments.cabling.read(Lids::Optional)?;
    // An empty file, as `mktemp` leaves one, has nothing to lose.
    if let Some(path) =
        arguments.torus.as_ref().filter(|path| path.metadata().is_ok_and(|it| it.len() > 0))
        && !arguments.force
    {
        return Err(bad_input(anyhow!("{} exists; pass --force to replace it", path.display())));
    }
    let check = format!(
        "spinwire fabric check --topology {} --tables FILE, where FILE is what dump_fts prints",
        arguments.cabling.topology.display()
    );
    let survey = survey(&fabric).map_err(|found| {
        let shape = match found {
            NoTorus::Tree => "is a tree, not a torus",
            NoTorus::Irregular => "resembles no torus or mesh of one to three dimensions",
        };
        anyhow!(
            "the cabling of {} {shape}, so torus-2QoS is not for it\nTo check its links and routes, run: {check}",
            counted(fabric.switches.len(), "switch")
        )
    })?;
    let found = Found {
        shape: survey.config.shape,
        config: torus_config::text(&survey.config, &fabric).to_string(),
        cabling: Cabling::of(&survey.layout),
        obstacle: survey.obstacle.clone(),
    };
    if let Some(path) = &arguments.torus {
        write_whole(path, |out| writeln!(out, "{}", found.config))?;
    }
    if arguments.json {
        exit::print(serde_json::to_string(&found)?)?;
    } else if arguments.torus.is_none() {
        exit::print(&found.config)?;
    }
    remark(&survey, &found.cabling);
    if survey.may_be_tree {
        exit::note(format_args!(
            "warning: this cabling is also that of a small tree, which is no torus and needs no such file; for a tree, run: {check}"
        ));
    }
    Ok(exit::verdict(found.cabling.miscabled.is_empty() && found.obstacle.is_none()))
}

fn remark(survey: &Survey, cabling: &Cabling) {
    let Survey { layout, config, obstacle, .. } = survey;
    exit::note(format_args!(
        "Found {} in a {}.",
        counted(layout.order.len(), "switch"),
        layout.shape
    ));
    cabling.miscabled.iter().for_each(|fault| exit::note(format_args!("miscabled: {fault}")));
    cabling.missing.iter().for_each(|fault| exit::note(format_args!("missing: {fault}")));
    let in_every_seed = config.seeds[0]
        .guids()
        .filter(|&guid| config.seeds.iter().all(|seed| seed.guids().any(|it| it == guid)));
    let vital = listed(
        in_every_seed
            .filter_map(|guid| layout.fabric.switch_with_guid(guid))
            .map(|it| layout.name(it)),
    );
    if !vital.is_empty() {
        exit::note(format_args!(
            "warning: the fabric is too small for a spare seed that does without {vital}"
        ));
    }
    if let Some(obstacle) = obstacle {
        exit::note(format_args!("error: {obstacle}"));
    }
}
