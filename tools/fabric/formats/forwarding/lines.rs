//! The lines of the forwarding tables that `ibroute`, `dump_fts` and OpenSM print, each on its own.

use std::ops::RangeInclusive;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use crate::fabric::formats::text::{number, quoted};
use crate::fabric::tables::NO_PORT;
use crate::fabric::topology::{Lid, MULTICAST_LIDS, Port};

/// How far after the start of its row `ibroute -M` marks port 0. Each port has two columns.
const FIRST_MARK: usize = 12;

pub enum Line<'a> {
    /// The start of a switch's table.
    Heading {
        guid: Option<&'a str>,
        layout: Layout,
    },
    /// `0x0004 003 …`, which reads by the layout of its table.
    Entry,
    /// `7 valid lids dumped`. Only that form counts the entries; OpenSM gives its highest LID.
    End {
        entries: Option<usize>,
    },
    /// The titles of the columns.
    Title,
    Other,
}

#[derive(Clone, PartialEq)]
pub enum Layout {
    /// `Unicast lids [0x0-0x6] of switch …`, which lists those of the LIDs that have a route.
    Unicast(RangeInclusive<Lid>),
    /// `dump_ucast_routes: Switch …` of `opensm.fdbs`, which lists every LID and has no end.
    EveryLid,
    /// `Multicast mlids [0xc000-0xc3ff] of switch …`, with an `x` or a bit for each port.
    MulticastMarks,
    /// `Switch …` of `opensm.mcfdbs`, with the numbers of the ports.
    MulticastPorts,
}

pub fn parse(line: &str) -> Result<Line<'_>> {
    if line.starts_with("0x") || line.starts_with("0X") {
        return Ok(Line::Entry);
    }
    let words = line.split_whitespace().collect_vec();
    let guid = words.iter().copied().skip_while(|&word| word != "guid").nth(1);
    Ok(match words[..] {
        // A heading that lacks its description may be cut within the GUID.
        ["Unicast" | "Multicast", ..] if guid == words.last().copied() && !line.ends_with(':') => {
            Line::Other
        }
        ["Unicast", "lids", lids, _, ..] if guid.is_some() => {
            Line::Heading { guid, layout: Layout::Unicast(range(lids)?) }
        }
        ["Multicast", "mlids", ..] if guid.is_some() => {
            Line::Heading { guid, layout: Layout::MulticastMarks }
        }
        [function, "Switch", guid] if function.ends_with("dump_ucast_routes:") && whole(guid) => {
            Line::Heading { guid: Some(guid), layout: Layout::EveryLid }
        }
        ["Switch", guid] if whole(guid) => {
            Line::Heading { guid: Some(guid), layout: Layout::MulticastPorts }
        }
        [count, "valid", "lids", "dumped"] => Line::End { entries: count.parse().ok() },
        [.., "lids" | "mlids", "dumped"] => Line::End { entries: None },
        ["Lid" | "LID" | "Port" | "MLid" | "Ports:", ..]
        | ["PLFT_NUM:", "0"]
        | ["Switch", "multicast", ..] => Line::Title,
        // The tens of the ports' numbers, over a multicast table.
        ["0", "1", ..] => Line::Title,
        _ => Line::Other,
    })
}

fn whole(guid: &str) -> bool {
    guid.starts_with("0x") && guid.len() == 18
}

fn range(word: &str) -> Result<RangeInclusive<Lid>> {
    let mut ends = word.trim_matches(['[', ']']).split('-');
    Ok(number(ends.next(), "first LID")?..=number(ends.next(), "last LID")?)
}

pub struct Route {
    pub lid: Lid,
    pub port: Port,
    /// Whether the port has its three digits, and so is not cut short.
    pub whole: bool,
}

pub fn route(line: &str) -> Result<Route> {
    let mut words = line.split_ascii_whitespace();
    let lid = number(words.next(), "LID")?;
    Ok(match words.find(|&word| word != ":") {
        Some("UNREACHABLE") => Route { lid, port: NO_PORT, whole: true },
        word => Route { lid, port: number(word, "port")?, whole: word.map(str::len) == Some(3) },
    })
}

/// The port that had the LID when the table was dumped, if the entry tells.
pub fn owner(line: &str) -> Option<u64> {
    let guid = line.split_once("portguid ")?.1.split([':', ')']).next().filter(|it| whole(it));
    number(guid, "GUID").ok()
}

pub fn group(line: &str, layout: &Layout) -> Result<(Lid, Vec<Port>)> {
    let mut words = line.split_ascii_whitespace().filter(|&word| word != ":").peekable();
    let mlid = number(words.next(), "MLID")?;
    ensure!(MULTICAST_LIDS.contains(&mlid), "MLID {mlid:#x} is not within 0xC000 to 0xFFFE");
    let ports = match words.peek().copied() {
        _ if *layout == Layout::MulticastPorts => {
            words.map(|word| number(Some(word), "port")).try_collect()?
        }
        None | Some("x") => marked_ports(line)?,
        Some(mask) => masked_ports(mask)
            .with_context(|| format!("{} is neither an x nor a mask of ports", quoted(mask)))?,
    };
    Ok((mlid, ports))
}

fn marked_ports(line: &str) -> Result<Vec<Port>> {
    let port = |(column, _): (usize, _)| match column.checked_sub(FIRST_MARK) {
        Some(offset) if offset.is_multiple_of(2) => Ok(Port::try_from(offset / 2)?),
        _ => bail!("an x stands under no port; keep the spaces as ibroute prints them"),
    };
    line.match_indices('x').filter(|&(column, _)| column != 1).map(port).collect()
}

/// `ibroute -M -n` prints four digits for each 16 ports, the lowest ports first.
fn masked_ports(mask: &str) -> Option<Vec<Port>> {
    let mut ports = Vec::new();
    for first in (0..mask.len()).step_by(4) {
        let set = u16::from_str_radix(mask.get(first..first + 4)?, 16).ok()?;
        let first = Port::try_from(4 * first).ok()?;
        ports.extend(crate::fabric::tables::bits(set).map(|bit| first + bit));
    }
    Some(ports)
}
