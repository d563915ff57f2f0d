//! A saved table of service levels, in the format of `path-sl.tsv`.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Error;
use super::question::{LocalPort, Port, Question, Record, Reply, Source, UNICAST_LIDS};
use crate::text::{Lines, cells, number, quoted};

const COLUMNS: [&str; 3] = ["slid", "dlid", "sl"];

/// By source and destination LID.
type Levels = HashMap<(u16, u16), u8>;

/// The rows that start at one port.
pub struct Table {
    file: PathBuf,
    /// The port's first LID, and the one that it sends from.
    sources: [u16; 2],
    levels: Result<Levels, String>,
    replies: VecDeque<(u32, Reply)>,
}

/// One path of a table, with no need of a port.
pub fn look_up(file: &Path, source_lid: u16, lid: u16) -> Result<Record, Error> {
    let to = Port { gid: None, path_bits: 0, lid: Some(lid) };
    let record = Table::open(file, source_lid, 0)?.record(to);
    record.map_err(|why| Error::Unavailable(format!("cannot {}: {why}", Question::Path(to))))
}

impl Table {
    pub fn open(file: &Path, lid: u16, path_bits: u8) -> Result<Self, Error> {
        let sources = [lid, lid | u16::from(path_bits)];
        let levels = Ok(read(file, sources).map_err(Error::Table)?);
        Ok(Self { file: file.into(), sources, levels, replies: VecDeque::new() })
    }

    /// The row of the two ports' first LIDs stands for any pair that has none.
    fn record(&self, to: Port) -> Result<Record, String> {
        let (levels, [first, source_lid]) = (self.levels.as_ref()?, self.sources);
        let lids = to.lid.zip(to.destination_lid());
        let (their_first, lid) = lids.ok_or("a path table goes by LID; name the port by that")?;
        let level = levels.get(&(source_lid, lid)).or(levels.get(&(first, their_first)));
        let level = level.ok_or_else(|| {
            format!("{} has no row from LID {first} to it; {RENEW}", self.file.display())
        })?;
        Ok(Record { source_lid, lid, service_level: *level, ..Record::default() })
    }
}

const RENEW: &str = "make the table again for the subnet as it is now";

impl Source for Table {
    fn ask(&mut self, id: u32, question: Question) {
        let Question::Path(to) = question else { unreachable!("a table is asked only for paths") };
        self.replies.push_back((id, self.record(to).map_or_else(Reply::Refused, Reply::Granted)));
    }

    fn take_reply(&mut self, wait: Duration) -> Option<(u32, Reply)> {
        if self.replies.is_empty() {
            std::thread::sleep(wait);
        }
        self.replies.pop_front()
    }

    fn refresh(&mut self, port: &LocalPort) {
        self.sources = [port.lid, port.source_lid()];
        self.levels = read(&self.file, self.sources);
    }
}

fn read(file: &Path, sources: [u16; 2]) -> Result<Levels, String> {
    let mut lines = Lines::open(file).map_err(|error| error.to_string())?;
    let (mut levels, mut places) = (HashMap::new(), None);
    while let Some((line, line_number)) = lines.next_line().map_err(|error| error.to_string())? {
        let at_line = |problem| format!("{}, line {line_number}: {problem}", file.display());
        if cells(line).next().is_none() {
            continue;
        } else if let Some(named) = heading(line) {
            places = Some(named);
            continue;
        }
        let (from, to, level) = row(line, places).map_err(at_line)?;
        if sources.contains(&from)
            && levels.insert((from, to), level).is_some_and(|other| other != level)
        {
            return Err(at_line(format!(
                "an earlier row gives another SL from LID {from} to LID {to}; keep one of them"
            )));
        }
    }
    if levels.is_empty() {
        return Err(format!("{} has no row from LID {}; {RENEW}", file.display(), sources[0]));
    }
    Ok(levels)
}

/// Where each of the columns is, and how many there are in all.
type Places = ([usize; 3], usize);

fn heading(line: &str) -> Option<Places> {
    if line.starts_with(|first: char| first.is_ascii_digit()) {
        return None;
    }
    let [slid, dlid, sl] =
        COLUMNS.map(|name| cells(line).position(|it| it.eq_ignore_ascii_case(name)));
    Some(([slid?, dlid?, sl?], cells(line).count()))
}

fn row(line: &str, places: Option<Places>) -> Result<(u16, u16, u8), String> {
    let ([slid, dlid, sl], width) = places.unwrap_or(([0, 1, 2], 3));
    // With a cell too few or too many, there is no telling which is which.
    if cells(line).count() != width {
        return Err(format!(
            "{} is not a row of {width} cells; give slid, dlid and sl, and start a remark with #",
            quoted(line)
        ));
    }
    let cell = |place| cells(line).nth(place).unwrap_or_default();
    let lid = |place| {
        let lid = number(cell(place)).filter(|lid| UNICAST_LIDS.contains(lid));
        lid.ok_or_else(|| format!("{} is not a LID from 1 to 49151", quoted(cell(place))))
    };
    let level = number(cell(sl)).filter(|level| *level < 16);
    let level = level.ok_or_else(|| format!("{} is not an SL from 0 to 15", quoted(cell(sl))));
    Ok((lid(slid)?, lid(dlid)?, level?))
}
