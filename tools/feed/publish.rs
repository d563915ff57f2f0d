//! `spinwire pub`.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use clap::Args;
use spinwire::{Error, Policy, Publisher, PublisherOptions, SendError};
use spinwire_control::interface_advice;
use spinwire_control::settings::parse_size;

use super::audience::Audience;
use super::lines::Lines;
use super::{GLANCE, HINT_AFTER, Station, Venue, interrupt};
use crate::exit::{bad_input, note};
use crate::input::Input;
use crate::link_options::{blame, listening_address};

const CHUNKS: usize = 4;
const CHUNK_BYTES: usize = 64 << 10;

#[derive(Args)]
pub struct Pub {
    /// Hold the input until this many subscribers are there
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=16_384))]
    wait_for: u16,
    /// Do not wait for a slow subscriber: it gets a gap once it falls out of the history
    #[arg(long)]
    never_wait: bool,
    /// The name by which subscribers know this publisher [default: the node's]
    #[arg(long)]
    name: Option<String>,
    /// What is held for repair and for slow or late subscribers: a power of two from 64KiB to 1GiB.
    /// A line may take a quarter of it [default: 8MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    history: Option<usize>,
    /// The most bytes a second to send on the network, such as 2MiB [default: no cap]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_rate: Option<usize>,
    /// Use no multicast, but send a copy to each subscriber that connects here. Repeat it for more
    /// feeds
    #[arg(long, value_name = "ADDR", conflicts_with = "feed_b")]
    listen: Vec<String>,
    #[command(flatten)]
    venue: Venue,
}

impl Pub {
    pub fn run(self) -> Result<ExitCode> {
        interrupt::deferred(|| self.publish()).map(|()| ExitCode::SUCCESS).map_err(blame)
    }

    fn publish(&self) -> Result<()> {
        let mut station = self
            .venue
            .start(self.listen.iter().map(|it| listening_address(it)).collect::<Result<_>>()?)?;
        let publisher = station.worker.publisher(self.options(&station))?;
        let listening = station.worker.publisher_info(publisher)?.listening;
        for (bound, _) in listening.iter().zip(&station.unicast).filter(|(_, it)| it.port() == 0) {
            note(format_args!("listening on {bound}"));
        }
        let patience = if self.never_wait { station.peer_timeout } else { Duration::MAX };
        let mut broadcast =
            Broadcast { station, publisher, audience: Audience::default(), lines: 0 };
        let outcome = broadcast.gather(self.wait_for.into()).and_then(|()| {
            // The lines before a bad one are still owed.
            broadcast.publish_input().and(broadcast.flush(patience))?;
            // The signal may be what ended the input.
            Ok(interrupt::check_surely()?)
        });
        if outcome.is_err() {
            // Or subscribers would take a part of the input for all of it.
            broadcast.station.worker.abort_publisher(publisher);
            return outcome;
        }
        broadcast.end()
    }

    fn options(&self, station: &Station) -> PublisherOptions {
        let policy = if self.never_wait { Policy::NeverWait } else { Policy::Wait };
        let options = PublisherOptions::new(self.venue.group).policy(policy);
        let options = self.name.iter().fold(options, PublisherOptions::name);
        let options = self.history.into_iter().fold(options, PublisherOptions::history);
        let options = self.max_rate.iter().fold(options, |it, &rate| it.max_rate(rate as u64));
        let options = self.venue.feed_b.into_iter().fold(options, PublisherOptions::feed_b);
        station.unicast.iter().copied().fold(options, PublisherOptions::listen)
    }
}

fn is_in_time(waited: Result<(), Error>) -> Result<bool, Error> {
    match waited {
        Err(Error::TimedOut(_)) => Ok(false),
        waited => waited.map(|()| true),
    }
}

struct Broadcast {
    station: Station,
    publisher: Publisher,
    audience: Audience,
    /// Published so far, which is also the sequence number of the last.
    lines: u64,
}

impl Broadcast {
    /// Waits until `wanted` subscribers are there at once.
    fn gather(&mut self, wanted: usize) -> Result<()> {
        let Station { worker, notices, .. } = &mut self.station;
        let (mut present, mut hint_at) = (Vec::new(), Some(Instant::now() + HINT_AFTER));
        while present.len() < wanted {
            if hint_at.take_if(|due| Instant::now() >= *due).is_some() {
                note(format_args!(
                    "waiting for subscribers, with {} of {wanted} there; they need the same group, \
                     key and link{}",
                    present.len(),
                    interface_advice(&worker.publisher_info(self.publisher)?.interfaces)
                ));
            }
            is_in_time(worker.wait_for_subscribers(self.publisher, wanted, GLANCE))?;
            // Those who came and went before the first line are owed nothing.
            while worker.next_event().is_some() {}
            present = worker.publisher_info(self.publisher)?.subscribers;
            notices.glance();
            interrupt::check()?;
        }
        self.audience = Audience::of(present);
        Ok(())
    }

    fn publish_input(&mut self) -> Result<()> {
        let longest = self.station.worker.publisher_info(self.publisher)?.max_message;
        let mut input = Input::open(&self.station.worker, CHUNKS, CHUNK_BYTES)?;
        let (mut lines, mut has_ended) = (Lines::default(), false);
        while !has_ended || !lines.is_empty() {
            let (mut work, before) = (self.station.worker.poll(), self.lines);
            if lines.is_empty()
                && let Some(chunk) = input.take().transpose()?
            {
                lines.add(&chunk);
                (has_ended, work) = (chunk.is_empty(), work + 1);
                input.recycle(chunk);
            }
            if !lines.is_empty() {
                match self.publish_lines(&mut lines) {
                    Ok(()) | Err(SendError::Busy) => {}
                    Err(SendError::ExceedsHistory { .. }) => return Err(self.too_long(longest)),
                    Err(error) => return Err(error.into()),
                }
            }
            if lines.is_empty() && lines.unfinished() > longest {
                return Err(self.too_long(longest));
            }
            self.attend()?;
            self.station.worker.idle(work + usize::from(self.lines > before));
        }
        Ok(())
    }

    fn publish_lines(&mut self, lines: &mut Lines) -> Result<(), SendError> {
        self.station.worker.batch(|sender| {
            lines.drain(|line| sender.publish(self.publisher, line).map(|last| self.lines = last))
        })
    }

    fn too_long(&self, longest: usize) -> anyhow::Error {
        bad_input(anyhow!(
            "line {} is longer than {longest} bytes, so only the lines before it are published; \
             give --history four times the longest line or more",
            self.lines + 1
        ))
    }

    fn attend(&mut self) -> Result<()> {
        while let Some(event) = self.station.worker.next_event() {
            self.audience.hear(event);
        }
        self.station.notices.glance();
        Ok(interrupt::check()?)
    }

    /// Waits for the subscribers to take every line, for at most `patience`.
    fn flush(&mut self, patience: Duration) -> Result<()> {
        let start = Instant::now();
        while !is_in_time(self.station.worker.flush_publisher(self.publisher, GLANCE))?
            && start.elapsed() < patience
        {
            self.attend()?;
        }
        Ok(())
    }

    fn end(mut self) -> Result<()> {
        let Station { worker, peer_timeout, .. } = &mut self.station;
        let present = worker.publisher_info(self.publisher)?.subscribers;
        // Whoever still lags has had all the time that it gets.
        let is_delivered = present.iter().all(|subscriber| subscriber.lag == 0);
        let patience = if is_delivered { *peer_timeout } else { GLANCE };
        is_in_time(worker.close_publisher(self.publisher, patience))?;
        self.attend()?;
        self.audience.judge(self.lines, present)
    }
}
