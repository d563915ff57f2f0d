//! Writes a routing in the formats of OpenSM's own dumps, down to the order of their records.

use std::io::{self, Write};
use std::path::Path;

use anyhow::Context;
use itertools::Itertools;

use super::{
    COORDINATES_FILE, FORWARDING_FILE, LANES_FILE, MULTICAST_FILE, PATH_SL_FILE, write_whole,
};
use crate::fabric::tables::{MulticastTables, NO_PORT, Sl, Tables, Vl};
use crate::fabric::topology::{Endpoint, Fabric, Kind, Peer, SwitchId, SwitchPort};
use crate::fabric::torus::Routing;

const RULE: &str = "#--------------------------------------------------------";

pub fn write(folder: &Path, routing: &Routing, multicast: &MulticastTables) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)
        .with_context(|| format!("cannot create {}", folder.display()))?;
    write_whole(&folder.join(COORDINATES_FILE), |out| coordinates(out, routing))?;
    write_whole(&folder.join(FORWARDING_FILE), |out| forwarding(out, routing))?;
    write_whole(&folder.join(LANES_FILE), |out| lanes(out, routing))?;
    write_whole(&folder.join(MULTICAST_FILE), |out| {
        multicast_trees(out, routing.layout.fabric, multicast)
    })?;
    write_whole(&folder.join(PATH_SL_FILE), |out| path_sls(out, routing))
}

/// OpenSM sorts GUIDs in network byte order, so on its usual hosts the last byte counts most.
fn dump_order(guid: u64) -> u64 {
    guid.swap_bytes()
}

fn switches_in_dump_order(fabric: &Fabric) -> impl Iterator<Item = (SwitchId, &Endpoint)> {
    let switches = fabric.switches.iter().map(|switch| &switch.endpoint).enumerate();
    switches.sorted_by_key(|(_, switch)| dump_order(switch.node_guid))
}

fn kind_name(kind: Kind) -> &'static str {
    match kind {
        Kind::Switch => "Switch",
        Kind::Adapter | Kind::AggregationNode => "Channel Adapter",
        Kind::Router => "Router",
    }
}

fn coordinates(out: &mut dyn Write, routing: &Routing) -> io::Result<()> {
    for (position, switch) in routing.layout.placed() {
        let Endpoint { node_guid, description, .. } =
            &routing.layout.fabric.switches[switch].endpoint;
        writeln!(out, "switch {position} GUID {node_guid:#06x} ({description})")?;
    }
    Ok(())
}

/// A large fabric has tens of millions of these lines, so each LID's is formatted only once.
fn forwarding(out: &mut dyn Write, routing: &Routing) -> io::Result<()> {
    const PORT_DIGITS: std::ops::Range<usize> = 7..10;
    let fabric = routing.layout.fabric;
    let owners = fabric.by_lid();
    let highest = owners.len() - 1;
    let entries = owners.iter().zip(0..).filter_map(|(owner, lid)| {
        let (Endpoint { kind, port_guid, description, .. }, _) = (*owner)?;
        let line = format!(
            "{lid:#06x} 000 # {} portguid {port_guid:#018x}: '{description}'\n",
            kind_name(*kind)
        );
        Some((routing.ports_towards(lid), line.into_bytes()))
    });
    let mut entries = entries.collect_vec();
    for (switch, Endpoint { lid, node_guid, description, .. }) in switches_in_dump_order(fabric) {
        writeln!(
            out,
            "Unicast lids [0-{highest}] of switch Lid {lid} guid {node_guid:#018x} ('{description}'):"
        )?;
        for (ports, line) in entries.iter_mut().filter(|(ports, _)| ports[switch] != NO_PORT) {
            line[PORT_DIGITS]
                .copy_from_slice(&[100, 10, 1].map(|unit| b'0' + ports[switch] / unit % 10));
            out.write_all(line)?;
        }
        writeln!(out, "{highest} lids dumped")?;
    }
    Ok(())
}

fn lanes(out: &mut dyn Write, routing: &Routing) -> io::Result<()> {
    let fabric = routing.layout.fabric;
    for (endpoint, at) in fabric.endpoints().sorted_by_key(|(it, _)| dump_order(it.port_guid)) {
        let (Endpoint { kind, port_guid, lid, description, .. }, SwitchPort { switch, .. }) =
            (endpoint, at);
        writeln!(out, "{} {port_guid:#018x}, base LID {lid}, \"{description}\"", kind_name(*kind))?;
        writeln!(out, "#in out : 0  1  2  3  4  5  6  7  8  9  10 11 12 13 14 15\n{RULE}")?;
        if *kind == Kind::Switch {
            let ports = 0..=fabric.switches[switch].port_count();
            for output in
                ports.clone().filter(|&port| fabric.switches[switch].peer(port) != Peer::None)
            {
                for input in ports.clone() {
                    lane_row(out, input, output, |sl| routing.vl(switch, input, output, sl))?;
                }
            }
        } else {
            lane_row(out, 0, 0, |sl| routing.lanes.host_vl(sl))?;
        }
        writeln!(out, "{RULE}\n")?;
    }
    Ok(())
}

/// The engine uses no VL of two digits.
fn lane_row(out: &mut dyn Write, input: u8, output: u8, vl: impl Fn(Sl) -> Vl) -> io::Result<()> {
    let cells: [_; 16] = std::array::from_fn(|sl| [b' ', b'0' + vl(sl as Sl), b' ']);
    write!(out, "{input:<3} {output:<3} :")?;
    out.write_all(cells.as_flattened())?;
    writeln!(out)
}

fn multicast_trees(
    out: &mut dyn Write,
    fabric: &Fabric,
    groups: &MulticastTables,
) -> io::Result<()> {
    for (switch, endpoint) in switches_in_dump_order(fabric) {
        let entries = groups.iter().filter_map(|(mlid, tree)| Some((mlid, tree.get(&switch)?)));
        for (index, (mlid, ports)) in entries.enumerate() {
            if index == 0 {
                writeln!(out, "\nSwitch {:#018x}\nLID    : Out Port(s)", endpoint.node_guid)?;
            }
            let ports =
                ports.iter().format_with("", |port, put| put(&format_args!(" {port:#05X} ")));
            writeln!(out, "{mlid:#06X} :{ports}")?;
        }
    }
    Ok(())
}

fn path_sls(out: &mut dyn Write, routing: &Routing) -> io::Result<()> {
    let hosts = routing.layout.fabric.hosts.iter().map(|host| host.endpoint.lid).enumerate();
    let hosts = hosts
        .sorted_by_key(|&(_, lid)| lid)
        .map(|(host, lid)| (host, format!("{lid}\t")))
        .collect_vec();
    let sl_cells: [_; 16] = std::array::from_fn(|sl| format!("{sl}\n"));
    let mut rows = String::from("slid\tdlid\tsl\n");
    for (source, source_cell) in &hosts {
        for (destination, destination_cell) in &hosts {
            if let Some(sl) = routing.path_sl(*source, *destination) {
                rows.extend(
                    [source_cell, destination_cell, &sl_cells[usize::from(sl)]].map(String::as_str),
                );
            }
        }
        out.write_all(rows.as_bytes())?;
        rows.clear();
    }
    out.write_all(rows.as_bytes())
}
