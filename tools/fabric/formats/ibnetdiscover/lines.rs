//! The lines that `ibnetdiscover` prints, each on its own.

use anyhow::{Context, Result, ensure};

use super::ports::{self, Row};
use crate::fabric::formats::messages;
use crate::fabric::formats::text::{number, quoted};
use crate::fabric::rate::Rate;
use crate::fabric::topology::{Kind, Lid, MAX_UNICAST_LID, Port};

/// What some adapters show until a subnet manager gives them a LID; others show 0.
const PERMISSIVE_LID: u64 = 0xFFFF;
const MAX_LMC: u8 = 7;
pub const MAX_PORTS: Port = 254;

pub enum Line<'a> {
    /// `switchguid=0x10(10)`, `caguid=0x40`: the GUID of the next node, and of its port 0.
    Guids(Guids),
    /// `Switch 36 "S-0010" # "name" enhanced port 0 lid 1 lmc 0`, `Ca 2 "H-0040" # "name"`
    Node(NodeLine<'a>),
    /// `[3] "H-0040"[1](41) # "name" lid 4 4xEDR`, `[1](41) "S-0010"[3] # lid 4 lmc 0 "name" …`
    Cable(CableLine<'a>),
    /// `devid=0xcf09`: the model of the next node.
    Device(Option<u16>),
    /// A row of `ibnetdiscover -p`.
    Row(Row),
    /// `Switch : 0x10 ports 36 …`, of `ibnetdiscover -l`, `ibswitches` or `ibhosts`.
    Listed,
    /// Vendor ids, the headings of grouped output, and the progress that `-s` shows.
    Other,
    /// A warning or an error of the tool.
    Message,
    /// A prompt, a banner or the like. If it is a record that is mangled, its cables tell.
    Foreign,
}

#[derive(Clone, Copy)]
pub struct Guids {
    pub node: u64,
    pub port: Option<u64>,
}

pub struct NodeLine<'a> {
    pub kind: Kind,
    pub ports: Port,
    pub id: &'a str,
    pub description: &'a str,
    pub address: Address,
}

pub struct CableLine<'a> {
    pub port: Port,
    pub port_guid: Option<u64>,
    pub far_id: &'a str,
    pub far_port: Port,
    /// Only a host's lines have one.
    pub address: Address,
    pub rate: Option<Rate>,
}

/// LID 0 means that none is assigned.
#[derive(Clone, Copy, Default)]
pub struct Address {
    pub lid: Lid,
    pub lmc: u8,
}

pub fn parse(line: &str) -> Result<Line<'_>> {
    // A prompt may begin with a bracket or with `switch` too, but has no id in quotes.
    let has_id = line.contains('"');
    let in_brackets = line.strip_prefix('[').and_then(|it| it.split_once(']'));
    if has_id && in_brackets.is_some_and(|(port, _)| port.trim().parse::<u64>().is_ok()) {
        return cable(line).map(Line::Cable);
    } else if ports::is_row(line) {
        return ports::parse(line).map(Line::Row);
    }
    // Some terminals' logs drop the tabs, which leaves `Switch36`.
    let ends_word = |it: char| it.is_whitespace() || it == '=' || it.is_ascii_digit();
    let (keyword, rest) = line.split_at(line.find(ends_word).unwrap_or(line.len()));
    Ok(match keyword.to_ascii_lowercase().as_str() {
        "switch" | "ca" | "router" if rest.trim_start().starts_with(':') => Line::Listed,
        "switch" if has_id => Line::Node(node(Kind::Switch, rest)?),
        "ca" | "hca" if has_id => Line::Node(node(Kind::Adapter, rest)?),
        "rt" if has_id => Line::Node(node(Kind::Router, rest)?),
        "switchguid" | "caguid" | "hcaguid" | "rtguid" | "routerguid" => Line::Guids(guids(rest)?),
        "devid" => Line::Device(number(rest.split(['=', '#']).nth(1).map(str::trim), "").ok()),
        "vendid" | "sysimgguid" | "chassis" | "non-chassis" | "hostname:" => Line::Other,
        // The simulator greets each of its clients with a warning.
        _ if line.contains("sim_connect: attached") => Line::Other,
        _ if messages::start(line).is_some() => Line::Message,
        "dr" => Line::Other,
        _ => Line::Foreign,
    })
}

fn guids(text: &str) -> Result<Guids> {
    let text = text.split('#').next().unwrap_or_default().trim_start_matches(['=', ' ', '\t']);
    let (node, mut rest) = text.split_at(text.find('(').unwrap_or(text.len()));
    Ok(Guids { node: guid(node)?, port: enclosed(&mut rest, '(', ')').map(guid).transpose()? })
}

fn node(kind: Kind, text: &str) -> Result<NodeLine<'_>> {
    let (ports, mut rest) = text.split_at(text.find('"').unwrap_or_default());
    let ports = number(ports.split_whitespace().next(), "number of ports")?;
    ensure!((1..=MAX_PORTS).contains(&ports), "a node has 1 to {MAX_PORTS} ports, not {ports}");
    let id = enclosed(&mut rest, '"', '"').context("the node's id lacks its closing quote")?;
    // A description may hold any character, quotes included, so it runs to the last quote.
    let (description, after) = match rest.split_once('"') {
        Some((_, quoted)) => {
            quoted.rsplit_once('"').context("the description lacks its closing quote")?
        }
        None => (id, rest),
    };
    Ok(NodeLine { kind, ports, id, description, address: address(after)? })
}

fn cable(mut rest: &str) -> Result<CableLine<'_>> {
    let (port, port_guid) = port(&mut rest)?;
    let far_id =
        enclosed(&mut rest, '"', '"').context("the far node's id, in double quotes, is missing")?;
    let (far_port, _) = self::port(&mut rest)?;
    let address = address(rest.split('"').next().unwrap_or_default())?;
    let rate = rest.rsplit('"').next().unwrap_or_default().split_whitespace().find_map(Rate::parse);
    Ok(CableLine { port, port_guid, far_id, far_port, address, rate })
}

/// `[3]`, then perhaps `[ext 7]`, the label on a chassis, and `(41)`, the port's GUID.
fn port(rest: &mut &str) -> Result<(Port, Option<u64>)> {
    let port = number(enclosed(rest, '[', ']').map(str::trim), "port number")?;
    enclosed(rest, '[', ']');
    Ok((port, enclosed(rest, '(', ')').map(guid).transpose()?))
}

fn address(text: &str) -> Result<Address> {
    let value = |key: &str| {
        let mut words =
            text.split(|it: char| it.is_whitespace() || it == '#').filter(|it| !it.is_empty());
        words.find(|word| word.eq_ignore_ascii_case(key)).map_or(Some("0"), |_| words.next())
    };
    Address::new(number(value("lid"), "LID")?, number(value("lmc"), "LMC")?)
}

impl Address {
    pub fn new(lid: u64, lmc: u8) -> Result<Self> {
        ensure!(lmc <= MAX_LMC, "LMC {lmc} is over {MAX_LMC}");
        if lid == PERMISSIVE_LID {
            return Ok(Self { lid: 0, lmc });
        }
        let last = lid.saturating_add((1 << lmc) - 1);
        ensure!(
            last <= MAX_UNICAST_LID.into(),
            "LID {last} is beyond InfiniBand's {MAX_UNICAST_LID} unicast LIDs"
        );
        Ok(Self { lid: lid as Lid, lmc })
    }
}

/// In hexadecimal, with or without `0x`.
pub fn guid(text: &str) -> Result<u64> {
    let digits = text.trim().trim_start_matches("0x").trim_start_matches("0X");
    u64::from_str_radix(digits, 16).ok().with_context(|| format!("{} is not a GUID", quoted(text)))
}

/// Takes a bracketed piece off the front, if there is one.
fn enclosed<'a>(rest: &mut &'a str, open: char, close: char) -> Option<&'a str> {
    let (inside, after) = rest.trim_start().strip_prefix(open)?.split_once(close)?;
    *rest = after;
    Some(inside)
}
