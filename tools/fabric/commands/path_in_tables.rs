//! `spinwire fabric path --tables`.

use std::fmt;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow, bail};
use itertools::Itertools;
use serde::Serialize;

use super::inputs::{Lids, Topology};
use super::report;
use crate::exit::{self, bad_input};
use crate::fabric::check::{Fault, lane};
use crate::fabric::formats::dump_reader::Dumps;
use crate::fabric::load::Load;
use crate::fabric::names::Names;
use crate::fabric::tables::{DROP_VL, Sl, Tables, Vl, bits};
use crate::fabric::topology::{Fabric, Lid, Peer, Port, SwitchPort};
use crate::fabric::trace::Trace;
use crate::fabric::wording::counted;

#[derive(Serialize)]
struct Path {
    source: String,
    destination: String,
    slid: Lid,
    dlid: Lid,
    /// None, as are the VLs, if the dumps do not tell.
    sl: Option<Sl>,
    source_rate: Option<String>,
    arrives: bool,
    cause: Option<String>,
    hops: Vec<Hop>,
}

#[derive(Serialize)]
struct Hop {
    switch: String,
    guid: String,
    in_port: Port,
    port: Port,
    vl: Option<Vl>,
    /// Of the link that leaves by `port`, as is the load.
    rate: Option<String>,
    pairs: Option<u64>,
}

pub fn run(
    cabling: &Topology,
    tables: &[PathBuf],
    ends: [&str; 2],
    json: bool,
) -> Result<ExitCode> {
    let discovery = cabling.read_as_found(Lids::Required)?;
    let fabric = &discovery.fabric;
    if let Some(gap) = &discovery.gap {
        exit::note(format_args!("warning: the topology is incomplete: {gap}"));
    }
    let names = Names { fabric, layout: None };
    let ((source, entry), (destination, last)) =
        (names.endpoint(ends[0])?, names.endpoint(ends[1])?);
    if let Some(end) = [source, destination].iter().find(|it| it.lid == 0) {
        bail!("there is no path: {} has no LID", end.label);
    }
    // Each LID of a port may have a route of its own.
    let named_lid = ends[1].trim().parse().ok().filter(|lid| destination.lids().contains(lid));
    let dlid = named_lid.unwrap_or(destination.lid);

    let dumps = Dumps::read(tables, &discovery, false)?;
    let mut trace = Trace::follow(fabric, dumps.ports_towards(dlid), entry, last);
    let (sl, vls) = lanes(fabric, &dumps, &mut trace, [entry, last], dlid).unzip();
    let in_doubt = trace.fault.is_some_and(|fault| dumps.is_in_doubt(fault, dlid));
    let cause = trace.fault.map(|fault| match fault {
        Fault::NoEntry(at) if in_doubt => {
            format!(
                "the dumps are incomplete, and lack LID {dlid} at {}",
                fabric.switches[at.switch]
            )
        }
        Fault::Uncabled(at) if in_doubt => {
            format!("the topology is incomplete, and lacks {}", fabric.port_name(at))
        }
        _ => format!("there is no path: {}", fault.explain(fabric)),
    });

    let load = Load::of(fabric, &dumps);
    let rate = |at| fabric.rate(at).map(|it| it.to_string());
    let hops = trace.hops.iter().enumerate().map(|(index, hop)| {
        let switch = &fabric.switches[hop.output.switch];
        let onward = matches!(fabric.peer(hop.output), Peer::Switch(_));
        Hop {
            switch: switch.to_string(),
            guid: format!("{:#018x}", switch.endpoint.node_guid),
            in_port: hop.input,
            port: hop.output.port,
            vl: vls.as_ref().and_then(|vls| vls.get(index).copied()),
            rate: rate(hop.output),
            pairs: onward.then(|| load.pairs_leaving(hop.output)),
        }
    });
    let path = Path {
        source: source.label.to_string(),
        destination: destination.label.to_string(),
        slid: source.lid,
        dlid,
        sl,
        source_rate: rate(entry),
        arrives: cause.is_none(),
        cause,
        hops: hops.collect(),
    };
    report::print(&path, json)?;
    match path.cause {
        None => Ok(ExitCode::SUCCESS),
        Some(cause) if in_doubt => Err(bad_input(anyhow!(cause))),
        Some(cause) => Err(anyhow!(cause)),
    }
}

/// The SL of a path between hosts and its VL at each hop. Ends the trace where a lane drops it.
fn lanes(
    fabric: &Fabric,
    dumps: &Dumps,
    trace: &mut Trace,
    ends: [SwitchPort; 2],
    dlid: Lid,
) -> Option<(Sl, Vec<Vl>)> {
    let [Peer::Host(source), Peer::Host(destination)] = ends.map(|at| fabric.peer(at)) else {
        return None;
    };
    let sl =
        bits(dumps.path_sls(source, destination, dlid)).next().filter(|_| dumps.has_lanes())?;
    let mut vls = Vec::new();
    let dropped = if dumps.host_vl(source, sl) == Some(DROP_VL) {
        Err(Fault::DroppedBySender)
    } else {
        trace.hops.iter().try_for_each(|hop| {
            let entry = SwitchPort { port: hop.input, ..hop.output };
            lane(dumps, entry, hop.output, sl).map(|vl| vls.push(vl))
        })
    };
    if let Err(fault) = dropped {
        trace.hops.truncate(vls.len());
        trace.fault = Some(fault);
    }
    Some((sl, vls))
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { source, destination, slid, dlid, sl, source_rate, arrives, hops, .. } = self;
        let facts = [
            sl.map(|sl| format!("SL {sl}")),
            Some(match arrives {
                true => format!("{} between switches", counted(hops.len() - 1, "hop")),
                false => "followed in part".into(),
            }),
            source_rate.as_ref().map(|rate| format!("sent at {rate}")),
        ];
        let facts = facts.iter().flatten().join(", ");
        write!(f, "{source} (LID {slid}) to {destination} (LID {dlid}): {facts}")?;
        if hops.is_empty() {
            return Ok(());
        }
        let width =
            hops.iter().map(|hop| hop.switch.chars().count()).fold("switch".len(), usize::max);
        let title = if sl.is_some() { "  VL" } else { "" };
        write!(f, "\n{:width$}   in  out{title}  rate         load", "switch")?;
        for Hop { switch, in_port, port, vl, rate, pairs, .. } in hops {
            let vl = vl.map(|vl| format!("  {vl:2}")).unwrap_or_default();
            let rate = rate.as_deref().unwrap_or("-");
            let load = pairs.map_or("arrives".into(), |pairs| pairs.to_string());
            write!(f, "\n{switch:width$}  {in_port:3}  {port:3}{vl}  {rate:8} {load:>8}")?;
        }
        Ok(())
    }
}
