//! Reads the output of `ibnetdiscover` into a fabric.

mod lines;
mod ports;
mod records;

use std::path::Path;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use lines::Line;
use records::Records;

use super::messages::Skipped;
use super::text::for_each_line;
use crate::exit::bad_input;
use crate::fabric::topology::{Fabric, Kind};

pub struct Discovery {
    /// Ports that no subnet manager has reached yet have LID 0.
    pub fabric: Fabric,
    /// What the file lacks. Only a report of ports can be read all the same.
    pub gap: Option<String>,
}

pub fn read(path: &Path) -> Result<Discovery> {
    let (mut records, mut rows, mut has_list) = (Records::default(), Vec::new(), false);
    let (mut messages, mut foreign) = (Skipped::default(), Skipped::default());
    let read = for_each_line(path, |line, number| {
        match lines::parse(line)? {
            Line::Guids(guids) => records.next_guids = Some(guids),
            Line::Device(device) => records.next_device = device,
            Line::Node(node) => records.add_node(&node, number)?,
            Line::Cable(cable) => records.add_cable(&cable, number)?,
            Line::Row(row) => rows.push((row, number)),
            Line::Listed => has_list = true,
            Line::Message => messages.add(number),
            Line::Foreign => foreign.add(number),
            Line::Other => {}
        }
        Ok(())
    });
    messages.warn(path, "of ibnetdiscover's warnings; any node that did not answer it is missing");
    foreign.warn(path, "that ibnetdiscover did not print");
    read?;
    let gap = if records.is_empty() { ports::add_all(&mut records, path, &rows)? } else { None };
    let advice = match records.is_empty() {
        true if has_list => {
            "a list of nodes has no cables, so run ibnetdiscover without -l, -H or -S"
        }
        true => "it is incomplete, or is not what ibnetdiscover prints, with or without -p",
        false => "it is incomplete, or ibnetdiscover ran on a port that has no link to one",
    };
    let mut fabric = records.into_fabric(path)?;
    if fabric.switches.is_empty() {
        return Err(bad_input(anyhow!("{} has no switch; {advice}", path.display())));
    } else if rows.is_empty() && fabric.hosts.is_empty() && fabric.cables().next().is_none() {
        return Err(bad_input(anyhow!(
            "{} has no cable; it is incomplete, or no link was up",
            path.display()
        )));
    }
    label_uniquely(&mut fabric);
    Ok(Discovery { fabric, gap })
}

/// Unmanaged switches all carry their maker's description, and so do both ports of an adapter.
fn label_uniquely(fabric: &mut Fabric) {
    let uses = fabric.endpoints().map(|(endpoint, _)| endpoint.label.clone()).counts();
    for endpoint in fabric.endpoints_mut() {
        let guid =
            if endpoint.kind == Kind::Switch { endpoint.node_guid } else { endpoint.port_guid };
        if endpoint.label.is_empty() {
            endpoint.label = format!("{guid:#018x}").into();
        } else if uses[&endpoint.label] > 1 {
            endpoint.label = format!("{} ({guid:#018x})", endpoint.label).into();
        }
    }
}
