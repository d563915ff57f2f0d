//! `spinwire pub`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use spinwire::{Group, PublisherOptions, SendError};

use super::broadcast::{Broadcast, Publishing};
use super::lines::Lines;
use super::{Retention, interrupt};
use crate::exit::bad_input;
use crate::input::Input;
use crate::link_options::blame;

const CHUNKS: usize = 4;
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Pub {
    /// A multicast address and a port, such as 239.1.2.3:7500 or '[ff15::1]:7500'
    group: Group,
    /// Keep the feed in this folder, carry on its numbers, and serve late and slow subscribers from it.
    /// On the journal of `record`, this takes the feed over
    #[arg(long, value_name = "DIR")]
    journal: Option<PathBuf>,
    /// Give subscribers a line only once it is on disk
    #[arg(long, requires = "journal")]
    only_synced: bool,
    /// Publish in this term [default: the journal's, or the next on taking over]
    #[arg(long, value_name = "N", requires = "journal")]
    term: Option<u32>,
    #[command(flatten)]
    retention: Retention,
    #[command(flatten)]
    publishing: Publishing,
}

impl Pub {
    pub fn run(self) -> Result<ExitCode> {
        let publish = || self.publishing.run(self.group, |it| self.adapt(it), publish_input);
        interrupt::deferred(publish).map(|()| ExitCode::SUCCESS).map_err(blame)
    }

    fn adapt(&self, options: PublisherOptions) -> PublisherOptions {
        let options = self
            .journal
            .iter()
            .fold(options, |it, folder| it.journal(self.retention.options(folder)));
        let options = self.term.into_iter().fold(options, PublisherOptions::term);
        if self.only_synced { options.release_only_synced() } else { options }
    }
}

fn publish_input(feed: &mut Broadcast) -> Result<()> {
    let (longest, earlier) =
        (feed.station.worker.publisher_info(feed.publisher)?.max_message, feed.last);
    let too_long = |last: u64| {
        bad_input(anyhow!(
            "line {} is longer than {longest} bytes, so only the lines before it are published; \
             give --history four times the longest line or more",
            last - earlier + 1
        ))
    };
    let mut input = Input::open(&feed.station.worker, CHUNKS, CHUNK_BYTES)?;
    let (mut lines, mut has_ended) = (Lines::default(), false);
    while !has_ended || !lines.is_empty() {
        let (mut work, before) = (feed.station.worker.poll(), feed.last);
        if lines.is_empty()
            && let Some(chunk) = input.take().transpose()?
        {
            lines.add(&chunk);
            (has_ended, work) = (chunk.is_empty(), work + 1);
            input.recycle(chunk);
        }
        if !lines.is_empty() {
            let published = feed.station.worker.batch(|sender| {
                lines
                    .drain(|line| sender.publish(feed.publisher, line).map(|last| feed.last = last))
            });
            match published {
                Ok(()) | Err(SendError::Busy) => {}
                Err(SendError::ExceedsHistory { .. }) => return Err(too_long(feed.last)),
                Err(error) => return Err(error.into()),
            }
        }
        if lines.is_empty() && lines.unfinished() > longest {
            return Err(too_long(feed.last));
        }
        feed.attend()?;
        feed.station.worker.idle(work + usize::from(feed.last > before));
    }
    Ok(())
}
