//! The rows of `ibnetdiscover -p`: one for each port, with both ends of its cable.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use itertools::Itertools;

use super::lines::{self, Address, CableLine, MAX_PORTS, NodeLine};
use super::records::Records;
use crate::fabric::formats::text::{at_line, number, quoted};
use crate::fabric::rate::Rate;
use crate::fabric::topology::{Kind, Port};
use crate::fabric::wording::listed;

/// `CA 4 1 0x41 4x HDR - SW 1 3 0x10 ( 'host' - 'switch' )`, `SW 1 2 0x10 4x SDR 'switch'`
pub struct Row {
    near: End,
    rate: Option<Rate>,
    far: Option<End>,
}

struct End {
    kind: Kind,
    address: Address,
    port: Port,
    /// That of the port. The rows have no node's GUID, and no LMC.
    guid: u64,
    description: String,
}

/// Says what the rows lack. A switch's rows have all that those of its hosts have, so a report of
/// the switches alone is whole.
pub fn add_all(
    records: &mut Records,
    path: &Path,
    rows: &[(Row, usize)],
) -> Result<Option<String>> {
    let add = |records: &mut Records, end: &End, far: Option<&End>, rate, line| {
        let &End { kind, address, port, guid, ref description } = end;
        let (id, far) = (&end.id(), far.map(|it| (it.id(), it.port)));
        let cable = far.as_ref().map(|&(ref far_id, far_port)| CableLine {
            port,
            port_guid: Some(guid),
            far_id,
            far_port,
            address,
            rate,
        });
        let node = NodeLine { kind, ports: port, id, description, address };
        records.add_port(&node, cable.as_ref(), line).map_err(|it| at_line(path, line, it))
    };
    for (Row { near, rate, far }, line) in rows {
        add(records, near, far.as_ref(), *rate, *line)?;
    }
    let mut unlisted = Vec::new();
    for (Row { near, rate, far }, line) in rows {
        if let Some(far) = far.as_ref().filter(|it| !records.has_cable(&it.id(), it.port)) {
            add(records, far, Some(near), *rate, *line)?;
            unlisted.extend((far.kind == Kind::Switch).then_some(far));
        }
    }
    let unlisted =
        listed(unlisted.iter().unique_by(|it| it.guid).map(|it| quoted(it.description.trim())));
    Ok((!unlisted.is_empty()).then(|| {
        format!("{} lacks rows that ibnetdiscover -p prints for {unlisted}", path.display())
    }))
}

impl End {
    /// As the usual output names the node.
    fn id(&self) -> String {
        let letter = match self.kind {
            Kind::Switch => 'S',
            Kind::Router => 'R',
            _ => 'H',
        };
        format!("{letter}-{:016x}", self.guid)
    }
}

/// The usual output has lines that begin with `Ca` and `Rt` too, but with an id in third place.
pub fn is_row(line: &str) -> bool {
    let mut words = line.split_whitespace();
    words.next().and_then(kind).is_some()
        && words.nth(1).is_some_and(|it| it.bytes().all(|it| it.is_ascii_digit()))
}

pub fn parse(mut rest: &str) -> Result<Row> {
    let mut near = end(&mut rest)?;
    let rate =
        Rate::parse(&[word(&mut rest), word(&mut rest)].map(Option::unwrap_or_default).concat());
    let Some(mut rest) = rest.trim_start().strip_prefix('-') else {
        ensure!(!rest.is_empty(), "the node's description is missing");
        near.description = rest.trim().trim_matches('\'').into();
        return Ok(Row { near, rate, far: None });
    };
    let mut far = end(&mut rest)?;
    let (own, other) =
        descriptions(rest).context("the descriptions, as in ( 'near' - 'far' ), are missing")?;
    (near.description, far.description) = (own.into(), other.into());
    Ok(Row { near, rate, far: Some(far) })
}

fn descriptions(text: &str) -> Option<(&str, &str)> {
    let both = text.trim().strip_prefix('(')?.rsplit_once(')')?.0.trim();
    let both = both.strip_prefix('\'')?.strip_suffix('\'')?;
    both.match_indices('\'').find_map(|(at, _)| {
        let after = both[at + 1..].trim_start().strip_prefix('-')?;
        Some((&both[..at], after.trim_start().strip_prefix('\'')?))
    })
}

fn end(rest: &mut &str) -> Result<End> {
    let name = word(rest).unwrap_or_default();
    let Some(kind) = kind(name) else { bail!("{} is not SW, CA or RT", quoted(name)) };
    let address = Address::new(number(word(rest), "LID")?, 0)?;
    let port = number(word(rest), "port number")?;
    ensure!((1..=MAX_PORTS).contains(&port), "ports are numbered 1 to {MAX_PORTS}, not {port}");
    let guid = lines::guid(word(rest).context("the GUID is missing")?)?;
    Ok(End { kind, address, port, guid, description: String::new() })
}

fn kind(word: &str) -> Option<Kind> {
    let kinds = [("SW", Kind::Switch), ("CA", Kind::Adapter), ("RT", Kind::Router)];
    kinds.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(word)).map(|(_, kind)| kind)
}

/// Takes a word off the front.
fn word<'a>(rest: &mut &'a str) -> Option<&'a str> {
    let text = rest.trim_start();
    let (word, after) = text.split_at(text.find(char::is_whitespace).unwrap_or(text.len()));
    *rest = after;
    Some(word).filter(|it| !it.is_empty())
}
