//! The tables in one file, between which there may be anything: prompts, banners, other output.

use std::path::Path;

use anyhow::{Result, anyhow};
use itertools::Itertools;
use spinwire_control::text::{Error, Lines};

use super::Forwarding;
use super::lines::{self, Layout, Line, Route};
use crate::exit::{self, bad_input};
use crate::fabric::formats::index::Index;
use crate::fabric::formats::messages;
use crate::fabric::formats::text::{at_line, content, quoted, without_escapes};
use crate::fabric::tables::NO_PORT;
use crate::fabric::topology::{Lid, SwitchId};

/// A file of a folder is given up after this many lines without a table: more than a table has.
const MAX_PREAMBLE: usize = 50_000;
/// `ibroute` and `dump_fts` ask a switch for this many entries at a time.
const BLOCK: Lid = 64;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It is meant to have tables.
    Named,
    /// It lies in the folder, and may be anything.
    Candidate,
}

struct Reader<'a> {
    path: &'a Path,
    index: &'a Index<'a>,
    tables: &'a mut Forwarding,
    role: Role,
    open: Option<Table>,
    found: bool,
}

struct Table {
    switch: SwitchId,
    layout: Layout,
    line: usize,
    routes: Vec<Route>,
    /// `ibroute` and `dump_fts` print titles, and OpenSM does not.
    titled: bool,
    /// A line that does not belong. If the table does not go on, it is just where that was cut.
    misfit: Option<anyhow::Error>,
}

pub fn read(path: &Path, index: &Index, tables: &mut Forwarding, role: Role) -> Result<()> {
    let mut reader = Reader { path, index, tables, role, open: None, found: false };
    let mut lines = match Lines::open(path) {
        Err(error) if role == Role::Candidate => {
            exit::note(format_args!("warning: {error}"));
            return Ok(());
        }
        opened => opened.map_err(bad_input)?,
    };
    // The start of a line that a message has interrupted.
    let mut begun = String::new();
    loop {
        let doubtful = role == Role::Candidate && !reader.found;
        let (text, number) = match lines.next_untrimmed() {
            Ok(Some((_, number))) if doubtful && number > MAX_PREAMBLE => break,
            Err(Error::AtLine { .. }) if doubtful => break,
            Ok(None) => break,
            Ok(Some(line)) => line,
            Err(error) => return Err(bad_input(error)),
        };
        let text = &*without_escapes(text);
        if let Some(start) = messages::start(text) {
            begun += &text[..start];
            reader.message(&text[start..]);
        } else if begun.is_empty() || text.starts_with("Unicast lids ") {
            // What stood before a message may have been a prompt, which nothing continues.
            begun.clear();
            reader.line(content(text), number)?;
        } else {
            reader.line(content(&(std::mem::take(&mut begun) + text)), number)?;
        }
    }
    reader.close(None)?;
    if reader.found {
        tables.files.push(path.into());
    }
    Ok(())
}

impl Reader<'_> {
    fn message(&mut self, text: &str) {
        // It names its switch, because it may come out ahead of that switch's table.
        if text.starts_with("SubnGet(LFT)")
            && let Some((_, rest)) = text.rsplit_once("Node GUID ")
            && let Ok(at) = self.index.with_guid(rest.split_whitespace().next())
        {
            self.tables.coverage[at.switch].failed_query = true;
        }
    }

    fn line(&mut self, text: &str, number: usize) -> Result<()> {
        // Unlike the warnings, these are part of the output, so they never split a line.
        if text.is_empty() || text.starts_with("ibdebug: ") {
            return Ok(());
        }
        let path = self.path;
        let here = |cause| at_line(path, number, cause);
        let line = lines::parse(text).map_err(here)?;
        if let Line::Heading { guid, layout } = line {
            self.close(None)?;
            let switch = match self.index.with_guid(guid) {
                // A folder may also have the tables of a site's other subnet.
                Err(_) if self.role == Role::Candidate => {
                    self.tables.strangers.insert(guid.unwrap_or_default().into());
                    return Ok(());
                }
                found => found.map_err(here)?.switch,
            };
            let routes = Vec::new();
            self.open =
                Some(Table { switch, layout, line: number, routes, titled: false, misfit: None });
            self.found = true;
            return Ok(());
        }
        let Some(table) = &mut self.open else { return Ok(()) };
        if matches!(line, Line::Entry | Line::End { .. })
            && let Some(misfit) = table.misfit.take()
        {
            return Err(misfit);
        }
        match line {
            Line::End { entries } => return self.close(Some(entries)),
            Line::Title => table.titled = true,
            Line::Entry => table.misfit = table.add(text, self.tables).err().map(here),
            _ => {
                let cause = || here(anyhow!("{} is not a forwarding entry", quoted(text)));
                table.misfit.get_or_insert_with(cause);
            }
        }
        Ok(())
    }

    /// `end` is None for a table without a closing line, or else has the count on that line.
    fn close(&mut self, end: Option<Option<usize>>) -> Result<()> {
        let Some(mut table) = self.open.take() else { return Ok(()) };
        if end.is_none() {
            table.routes.pop_if(|last| !last.whole);
        }
        let repeated = table.cut_at_repetition();
        let last = table.routes.last().map_or(0, |it| it.lid);
        let (lids, flaw) = match (&table.layout, end) {
            (Layout::MulticastMarks | Layout::MulticastPorts, _) => return Ok(()),
            _ if repeated.is_some() => {
                (0..=0, repeated.map(|lid| format!("has LID {lid} more than once")))
            }
            (Layout::EveryLid, _) => (0..=last, None),
            // On some switches `ibroute` fails after the last LID, with the table whole.
            (Layout::Unicast(lids), None) if last < *lids.end() => {
                (*lids.start()..=last, Some(format!("breaks off after LID {last}")))
            }
            (_, Some(Some(count))) if count > table.routes.len() => {
                (0..=0, Some(format!("has only {} of its {count} entries", table.routes.len())))
            }
            // The tools stop one block short if the highest LID is the first of its block.
            (Layout::Unicast(lids), _)
                if table.titled && lids.end().is_multiple_of(BLOCK) && last < *lids.end() =>
            {
                self.tables.skipped_lid = Some(*lids.end());
                (*lids.start()..=*lids.end() - 1, None)
            }
            (Layout::Unicast(lids), _) => (lids.clone(), None),
        };
        let origin = format!("{}, line {}", self.path.display(), table.line);
        let coverage = &mut self.tables.coverage[table.switch];
        if std::mem::take(&mut coverage.failed_query) {
            coverage.flaw = Some("is unsound, as the switch did not answer every query".into());
            coverage.origin.get_or_insert(origin);
            return Ok(());
        }
        for Route { lid, port, .. } in table.routes {
            let row = self.tables.ports.get_mut(usize::from(lid));
            let Some(entry) = row.and_then(|row| row.get_mut(table.switch)) else { continue };
            if let Some(earlier) =
                coverage.origin.as_ref().filter(|_| ![NO_PORT, port].contains(entry))
            {
                return Err(bad_input(anyhow!(
                    "{origin}: {} sends LID {lid} to port {port}, but to port {entry} by {earlier}; give the dumps of one moment only",
                    self.index.fabric.switches[table.switch]
                )));
            }
            *entry = port;
        }
        coverage.lids.push(lids);
        (coverage.origin, coverage.flaw) = (Some(origin), flaw);
        Ok(())
    }
}

impl Table {
    /// No tool prints a LID twice, so from there on the table is garbled, or is another's.
    fn cut_at_repetition(&mut self) -> Option<Lid> {
        if self.routes.is_sorted_by(|one, next| one.lid < next.lid) {
            return None;
        }
        let (again, lid) =
            self.routes.iter().map(|it| it.lid).enumerate().duplicates_by(|it| it.1).next()?;
        self.routes.truncate(again);
        self.routes.retain(|it| it.lid != lid);
        Some(lid)
    }

    fn add(&mut self, text: &str, tables: &mut Forwarding) -> Result<()> {
        if matches!(self.layout, Layout::MulticastMarks | Layout::MulticastPorts) {
            let (mlid, ports) = lines::group(text, &self.layout)?;
            if !ports.is_empty() {
                tables.multicast.entry(mlid).or_default().insert(self.switch, ports);
            }
            return Ok(());
        }
        let route = lines::route(text)?;
        if let Some(owner @ None) = tables.owners.get_mut(usize::from(route.lid)) {
            *owner = lines::owner(text);
        }
        self.routes.push(route);
        Ok(())
    }
}
