//! `spinwire replay`.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail};
use clap::Args;
use spinwire::{Bookmark, Group, JournalEntry, JournalReader, SendError, Start};

use super::broadcast::{Broadcast, Publishing};
use super::check::open;
use super::output::Form;
use super::subscribe::parse_start;
use super::{GLANCE, interrupt};
use crate::exit::{bad_input, note, verdict};
use crate::link_options::blame;

/// A sleep may be this much too long, so the end of a pause is spun.
const SLEEP_SLACK: Duration = Duration::from_micros(200);

#[derive(Args)]
pub struct Replay {
    /// The folder of the journal
    #[arg(value_name = "DIR")]
    folder: PathBuf,
    /// Start with this message
    #[arg(long, value_name = "oldest|N", default_value = "oldest", value_parser = parse_from)]
    from: u64,
    /// Publish the messages to this group, numbered anew from 1, in place of printing them
    #[arg(long, value_name = "GROUP", conflicts_with = "json")]
    to: Option<Group>,
    /// With --to: so many times the recorded pace, or max
    #[arg(long, value_name = "FACTOR", default_value = "1", value_parser = parse_speed, requires = "to")]
    speed: f64,
    #[command(flatten)]
    form: Form,
    #[command(flatten, next_help_heading = "With --to")]
    publishing: Publishing,
}

/// Zero is the oldest.
fn parse_from(text: &str) -> Result<u64> {
    match parse_start(text) {
        Ok(Start::Oldest) => Ok(0),
        Ok(Start::Sequence(number)) => Ok(number),
        _ => bail!("write oldest, or a number from 1"),
    }
}

fn parse_speed(text: &str) -> Result<f64> {
    let text = text.trim().to_lowercase();
    let speed =
        if text == "max" { Some(f64::INFINITY) } else { text.trim_end_matches('x').parse().ok() };
    speed.filter(|&speed| speed > 0.0).context("write a number above 0, or max")
}

impl Replay {
    pub fn run(self) -> Result<ExitCode> {
        // To resume just after the last message is no mistake.
        if self.from > 1 && matches!(open(&self.folder, self.from - 1)?.read(), Ok(None)) {
            bail!(
                "the journal ends before message {}; `spinwire journal` gives its last",
                self.from - 1
            );
        }
        let reader = open(&self.folder, self.from)?;
        let next = (self.from != 0).then_some(self.from);
        let mut messages = Messages { reader, next, is_whole: true };
        match self.to {
            Some(group) => {
                let publish = |feed: &mut Broadcast| self.publish(&mut messages, feed);
                interrupt::deferred(|| self.publishing.run(group, |it| it, publish))
                    .map_err(blame)?;
            }
            None => match self.print(&mut messages) {
                // As in `spinwire replay | head`.
                Err(error)
                    if error
                        .downcast_ref()
                        .is_some_and(|it: &io::Error| it.kind() == ErrorKind::BrokenPipe) => {}
                printed => printed?,
            },
        }
        Ok(verdict(messages.is_whole))
    }

    fn print(&self, messages: &mut Messages) -> Result<()> {
        const CANNOT: &str = "cannot write to standard output";
        let mut output = self.form.open()?;
        let read = messages.each(|JournalEntry { sequence, origin, time, data, .. }| {
            output.print(data, || (Bookmark { sequence, origin }, Some(time))).context(CANNOT)
        });
        output.flush().context(CANNOT).and(read)
    }

    fn publish(&self, messages: &mut Messages, feed: &mut Broadcast) -> Result<()> {
        let (start, mut due, mut latest) = (Instant::now(), 0.0, None);
        messages.each(|JournalEntry { sequence, time, data, .. }| {
            // The wall clock may have been set back.
            let pause =
                time.duration_since(latest.replace(time).unwrap_or(time)).unwrap_or_default();
            due += pause.as_secs_f64() / self.speed;
            let due = Duration::try_from_secs_f64(due).unwrap_or(Duration::MAX);
            while let Some(left) = due.checked_sub(start.elapsed()) {
                let work = feed.station.worker.poll();
                feed.attend()?;
                if work == 0 && left > SLEEP_SLACK {
                    std::thread::sleep((left - SLEEP_SLACK).min(GLANCE / 100));
                }
            }
            loop {
                match feed.station.worker.publish(feed.publisher, data) {
                    Ok(last) => feed.last = last,
                    Err(SendError::Busy) => {
                        let work = feed.station.worker.poll();
                        feed.attend()?;
                        feed.station.worker.idle(work);
                        continue;
                    }
                    Err(error @ SendError::ExceedsHistory { .. }) => {
                        return Err(bad_input(
                            anyhow!(error).context(format!("message {sequence}")),
                        ));
                    }
                    Err(error) => return Err(error.into()),
                }
                return Ok(interrupt::check()?);
            }
        })
    }
}

struct Messages {
    reader: JournalReader,
    next: Option<u64>,
    is_whole: bool,
}

impl Messages {
    /// Goes on past a gap, and ends at damage.
    fn each(&mut self, mut take: impl FnMut(JournalEntry) -> Result<()>) -> Result<()> {
        while let Some(entry) = self.reader.read()? {
            if let Some(next) =
                self.next.replace(entry.sequence + 1).filter(|&it| it < entry.sequence)
            {
                note(format_args!(
                    "error: gap: the journal lacks messages {next} to {}",
                    entry.sequence - 1
                ));
                self.is_whole = false;
            }
            take(entry)?;
        }
        Ok(())
    }
}
