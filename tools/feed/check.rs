//! `spinwire journal`.

use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use anyhow::Result;
use clap::Args;
use serde::Serialize;
use spinwire::{JournalError, JournalReader};

use crate::exit::{bad_input, note, print, verdict};

/// Further gaps and damage are only counted.
const MOST_ROWS: usize = 1000;

#[derive(Args)]
pub struct Check {
    /// The folder of the journal
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Default, Serialize)]
struct Contents {
    name: Option<String>,
    /// The highest that it has seen.
    term: u32,
    first: Option<u64>,
    last: Option<u64>,
    messages: u64,
    bytes: u64,
    first_time: Option<String>,
    last_time: Option<String>,
    /// The messages of each run of a publisher.
    runs: Vec<Run>,
    /// Those between the first and the last that it lacks, for a gap or for damage.
    missing: u64,
    gaps: Vec<Span>,
    damage: Vec<Damage>,
}

#[derive(Serialize)]
struct Span {
    first: u64,
    last: u64,
}

#[derive(Serialize)]
struct Run {
    term: u32,
    origin: u64,
    #[serde(flatten)]
    messages: Span,
}

#[derive(Serialize)]
struct Damage {
    file: String,
    offset: u64,
    lost: Option<Span>,
}

pub fn open(folder: &Path, from: u64) -> Result<JournalReader> {
    JournalReader::open(folder, from).map_err(bad_input)
}

impl Check {
    pub fn run(self) -> Result<ExitCode> {
        let contents = read(&mut open(&self.folder, 0)?)?;
        print(if self.json { serde_json::to_string_pretty(&contents)? } else { text(&contents)? })?;
        Ok(verdict(contents.damage.is_empty()))
    }
}

fn read(reader: &mut JournalReader) -> Result<Contents> {
    let (mut all, mut times, mut next) = (Contents::default(), None::<[SystemTime; 2]>, None);
    loop {
        let entry = match reader.read() {
            Ok(Some(entry)) => entry,
            Ok(None) => break,
            Err(ref error @ JournalError::Damaged { ref file, offset, ref missed, .. }) => {
                let lost = (!missed.is_empty())
                    .then(|| Span { first: missed.start, last: missed.end - 1 });
                next = Some(missed.end);
                if all.damage.len() < MOST_ROWS {
                    note(format_args!("error: {error}"));
                    all.damage.push(Damage { file: file.display().to_string(), offset, lost });
                }
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        let (sequence, term, origin) = (entry.sequence, entry.term, entry.origin);
        if let Some(first) =
            next.replace(sequence + 1).filter(|&it| it < sequence && all.gaps.len() < MOST_ROWS)
        {
            all.gaps.push(Span { first, last: sequence - 1 });
        }
        match all.runs.last_mut().filter(|run| run.origin == origin) {
            Some(run) => run.messages.last = sequence,
            None => all.runs.push(Run {
                term,
                origin,
                messages: Span { first: sequence, last: sequence },
            }),
        }
        (all.messages, all.bytes) = (all.messages + 1, all.bytes + entry.data.len() as u64);
        (all.first, all.last) = (all.first.or(Some(sequence)), Some(sequence));
        times.get_or_insert([entry.time; 2])[1] = entry.time;
    }
    all.missing =
        all.first.zip(all.last).map_or(0, |(first, last)| last + 1 - first - all.messages);
    let time =
        |which: usize| times.map(|it| humantime::format_rfc3339_millis(it[which]).to_string());
    Ok(Contents {
        name: reader.name(),
        term: reader.term(),
        first_time: time(0),
        last_time: time(1),
        ..all
    })
}

fn text(all: &Contents) -> Result<String> {
    let Contents { name, term, messages, bytes, .. } = all;
    let mut text = format!(
        "feed of {}, term {term}: {messages} messages, {bytes} bytes",
        name.as_deref().unwrap_or("?")
    );
    if let (Some(first), Some(last)) = (&all.first_time, &all.last_time) {
        write!(text, "\nstored from {first} to {last}")?;
    }
    for Run { term, origin, messages: Span { first, last } } in &all.runs {
        write!(text, "\nmessages {first} to {last}: term {term}, origin {origin}")?;
    }
    for Span { first, last } in &all.gaps {
        write!(text, "\nmessages {first} to {last}: never recorded")?;
    }
    text += if all.damage.is_empty() { "\nno damage" } else { "\ndamaged" };
    Ok(text)
}
