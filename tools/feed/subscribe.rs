//! `spinwire sub`.
//!
//! It writes on the thread that polls. While that blocks it takes no message, which is back-pressure,
//! and the control thread keeps it alive. A line is acknowledged once it is written.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{self, BufWriter, ErrorKind, Write};
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use spinwire::{Delivery, Start, Subscriber, SubscriberOptions};
use spinwire_control::interface_advice;

use super::{HINT_AFTER, Station, Venue, interrupt};
use crate::blocking::Blocking;
use crate::exit::{note, verdict};
use crate::link_options::blame;

const OUTPUT_BYTES: usize = 64 << 10;
const DELIVERIES_IN_A_TURN: usize = 1024;
/// Time for a publisher to ask again, on a network that loses our word that we have everything.
const LINGER: Duration = Duration::from_millis(30);

#[derive(Args)]
pub struct Sub {
    /// Where to start with a publisher that is already running: now, oldest, or a line's number
    #[arg(long, value_name = "START", default_value = "now", value_parser = parse_start)]
    from: Start,
    /// Use no multicast, but call the publisher that listens there. Repeat it for more publishers or
    /// feeds
    #[arg(long, value_name = "ADDR", conflicts_with = "feed_b")]
    connect: Vec<String>,
    #[command(flatten)]
    venue: Venue,
}

fn parse_start(text: &str) -> Result<Start> {
    Ok(match &*text.trim().to_lowercase() {
        "now" => Start::Now,
        "oldest" => Start::Oldest,
        number => {
            let number = number.parse().ok().filter(|&number| number > 0);
            Start::Sequence(number.context("write now, oldest, or a number from 1")?)
        }
    })
}

impl Sub {
    pub fn run(self) -> Result<ExitCode> {
        interrupt::deferred(|| self.subscribe()).map(verdict).map_err(blame)
    }

    /// Says whether nothing was missed.
    fn subscribe(&self) -> Result<bool> {
        let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        let found = self.connect.iter().map(|it| self.venue.link.find(it));
        let mut station = self.venue.start(found.collect::<Result<Vec<_>>>()?.concat())?;
        let options = SubscriberOptions::new(self.venue.group).start(self.from);
        let options = self.venue.feed_b.into_iter().fold(options, SubscriberOptions::feed_b);
        let options = self.connect.iter().fold(options, SubscriberOptions::connect_by_name);
        let mut subscriber = station.worker.subscribe(options)?;
        station.worker.acknowledge(&subscriber);
        let mut printer = Printer {
            output: BufWriter::with_capacity(OUTPUT_BYTES, Blocking(output)),
            publishers: BTreeSet::new(),
            is_resuming: matches!(self.from, Start::Sequence(_)),
            awaited: BTreeMap::new(),
            is_whole: true,
        };
        self.await_publisher(&mut station, &mut subscriber, &mut printer)?;
        match printer.follow(&mut station, &mut subscriber) {
            Ok(()) => linger(&mut station),
            // As in `spinwire sub | head`.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error).context("cannot write to standard output"),
        }
        Ok(printer.is_whole)
    }

    fn await_publisher(
        &self,
        station: &mut Station,
        subscriber: &mut Subscriber,
        printer: &mut Printer,
    ) -> Result<()> {
        const NEEDS: &str = "it needs the same group, key and link";
        let (start, mut hint_after) = (Instant::now(), Some(HINT_AFTER));
        loop {
            let work = station.worker.poll();
            if let Some(joined) = station.worker.next_delivery(subscriber) {
                return Ok(printer.print(joined)?);
            }
            let (waited, timeout) = (start.elapsed(), station.peer_timeout);
            ensure!(
                self.connect.is_empty() || waited < timeout,
                "no publisher answered at {} within {timeout:?}; {NEEDS}, and --listen. Raise \
                 --peer-timeout to wait longer",
                self.connect.join(" or ")
            );
            if hint_after.take_if(|after| waited >= *after).is_some() {
                let group = self.venue.group;
                let advice = interface_advice(&station.worker.subscriber_interfaces(subscriber));
                note(format_args!("waiting for a publisher of {group}; {NEEDS}{advice}"));
            }
            station.notices.glance();
            interrupt::check()?;
            station.worker.idle(work);
        }
    }
}

fn linger(station: &mut Station) {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        let work = station.worker.poll();
        station.worker.idle(work);
    }
}

struct Printer {
    output: BufWriter<Blocking<File>>,
    /// The epochs of those that have joined and not gone.
    publishers: BTreeSet<u64>,
    is_resuming: bool,
    /// What to say of those that have just joined, unless they have a message or a refusal at once.
    awaited: BTreeMap<u64, String>,
    is_whole: bool,
}

impl Printer {
    /// Prints until no publisher is left.
    fn follow(&mut self, station: &mut Station, subscriber: &mut Subscriber) -> io::Result<()> {
        let Station { worker, notices, .. } = station;
        loop {
            let (work, mut taken) = (worker.poll(), 0);
            while taken < DELIVERIES_IN_A_TURN
                && let Some(delivery) = worker.next_delivery(subscriber)
            {
                self.print(delivery)?;
                taken += 1;
            }
            self.output.flush()?;
            worker.acknowledge(subscriber);
            if self.publishers.is_empty() && taken < DELIVERIES_IN_A_TURN {
                return Ok(());
            }
            std::mem::take(&mut self.awaited).into_values().for_each(note);
            notices.glance();
            interrupt::check()?;
            worker.idle(work + taken);
        }
    }

    fn print(&mut self, delivery: Delivery<'_>) -> io::Result<()> {
        if let Delivery::Message { epoch, data, .. } = delivery {
            self.awaited.remove(&epoch);
            self.output.write_all(data)?;
            return self.output.write_all(b"\n");
        }
        // So that news stands in its place where both streams go to one file.
        self.output.flush()?;
        match delivery {
            Delivery::Joined { epoch, name, next, .. } => {
                self.publishers.insert(epoch);
                if next > 1 && self.is_resuming {
                    let text = format!("waiting for message {next} of publisher {name}");
                    self.awaited.insert(epoch, text);
                } else if next > 1 {
                    note(format_args!("joined publisher {name} at message {next}"));
                }
            }
            Delivery::Gap { epoch, name, missed, .. } => {
                self.awaited.remove(&epoch);
                self.is_whole = false;
                note(format_args!(
                    "error: gap: missed messages {} to {} of publisher {name}, which no longer \
                     holds them; they were lost on the way or taken too late, so give it a larger \
                     --history or a --max-rate",
                    missed.start,
                    missed.end - 1
                ));
            }
            Delivery::Ended { epoch, .. } => _ = self.publishers.remove(&epoch),
            Delivery::Failed { epoch, failure, .. } => {
                self.publishers.remove(&epoch);
                self.awaited.remove(&epoch);
                self.is_whole = false;
                note(format_args!("error: the output may be incomplete: {failure}"));
            }
            _ => {}
        }
        Ok(())
    }
}
