//! `spinwire fabric path`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;

use super::inputs::{Lids, Torus};
use super::{path_in_tables, report};
use crate::fabric::tables::{Sl, Vl};
use crate::fabric::topology::{Lid, Port};
use crate::fabric::torus::geometry::Position;
use crate::fabric::trace::Trace;
use crate::fabric::wording::counted;

#[derive(clap::Args)]
#[command(mut_arg("torus", |it| it.required(false)))]
#[command(group = clap::ArgGroup::new("routes").args(["torus", "tables"]).required(true))]
pub struct Arguments {
    /// The sending host or switch
    source: String,
    /// The receiving host or switch
    destination: String,
    #[command(flatten)]
    torus: Torus,
    /// Follow these tables, on any topology: a file or folder of dump_fts, ibroute or OpenSM
    /// output; may be repeated
    #[arg(long, value_name = "PATH")]
    #[arg(conflicts_with_all = ["fail_switch", "fail_link", "qos_level", "switch_vls", "host_vls"])]
    tables: Vec<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Path {
    source: String,
    destination: String,
    slid: Lid,
    dlid: Lid,
    sl: Sl,
    hops: Vec<Hop>,
}

#[derive(Serialize)]
struct Hop {
    switch: String,
    guid: String,
    position: Position,
    in_port: Port,
    port: Port,
    direction: Option<String>,
    vl: Vl,
    crosses_dateline: bool,
}

pub fn run(arguments: &Arguments) -> anyhow::Result<ExitCode> {
    if !arguments.tables.is_empty() {
        let Arguments { source, destination, torus, tables, json } = arguments;
        return path_in_tables::run(&torus.cabling, tables, [source, destination], *json);
    }
    let scenario = arguments.torus.read(Lids::Optional)?;
    let fabric = scenario.remains();
    let routing = scenario.route(&fabric)?;
    let names = scenario.names();
    let (source, _) = names.endpoint(&arguments.source)?;
    let (destination, _) = names.endpoint(&arguments.destination)?;
    let (trace, sl) = Trace::in_torus(&routing, source, destination)?;
    let layout = &routing.layout;
    let hops = trace.hops.iter().map(|hop| {
        let switch = &fabric.switches[hop.output.switch];
        let position = layout.position(hop.output.switch).unwrap_or_default();
        let way = layout.direction(hop.output);
        Hop {
            switch: switch.to_string(),
            guid: format!("{:#018x}", switch.endpoint.node_guid),
            position,
            in_port: hop.input,
            port: hop.output.port,
            direction: way.map(|way| way.to_string()),
            vl: routing.vl(hop.output.switch, hop.input, hop.output.port, sl),
            crosses_dateline: way
                .is_some_and(|way| layout.shape.step_crosses_dateline(position, way)),
        }
    });
    let path = Path {
        source: source.label.to_string(),
        destination: destination.label.to_string(),
        slid: source.lid,
        dlid: destination.lid,
        sl,
        hops: hops.collect(),
    };
    report::print(&path, arguments.json)?;
    Ok(ExitCode::SUCCESS)
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { source, destination, slid, dlid, sl, hops } = self;
        let between = counted(hops.len() - 1, "hop");
        writeln!(
            f,
            "{source} (LID {slid}) to {destination} (LID {dlid}): SL {sl}, {between} between switches"
        )?;
        let width =
            hops.iter().map(|hop| hop.switch.chars().count()).fold("switch".len(), usize::max);
        write!(f, "{:width$}  position   in  out  SL  VL  way", "switch")?;
        for Hop { switch, position, in_port, port, direction, vl, crosses_dateline, .. } in hops {
            let (position, way) = (position.to_string(), direction.as_deref().unwrap_or("arrives"));
            let dateline = if *crosses_dateline { ", across the dateline" } else { "" };
            write!(
                f,
                "\n{switch:width$}  {position:9} {in_port:3}  {port:3}  {sl:2}  {vl:2}  {way}{dateline}"
            )?;
        }
        Ok(())
    }
}
