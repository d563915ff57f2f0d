//! `spinwire sub`, and `record`, which has a journal in place of the output.
//!
//! `sub` writes on the thread that polls. While that blocks it takes no message, which is back-pressure,
//! and the control thread keeps it alive. A line is acknowledged once it is written.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use clap::Args;
use spinwire::{Cause, Delivery, Error, Group, Start, Subscriber, SubscriberOptions, Worker};
use spinwire_control::interface_advice;

use super::output::{Form, Output};
use super::{GLANCE, HINT_AFTER, Retention, Station, Venue, interrupt};
use crate::exit::{note, verdict};
use crate::link_options::blame;

/// The status of `record` when its primary has died and nothing else is wrong, so that a script can take over.
const PRIMARY_DIED: u8 = 3;
const DELIVERIES_IN_A_TURN: usize = 1024;
/// Time for a publisher to ask again, on a network that loses our word that we have everything.
const LINGER: Duration = Duration::from_millis(30);

#[derive(Args)]
pub struct Sub {
    /// Where to start with a publisher that is already running: now, oldest, or a line's number
    #[arg(long, value_name = "START", default_value = "now", value_parser = parse_start)]
    from: Start,
    #[command(flatten)]
    form: Form,
    #[command(flatten)]
    subscribing: Subscribing,
}

#[derive(Args)]
pub struct Record {
    /// The folder of the journal. One that has messages is carried on
    #[arg(long, value_name = "DIR")]
    journal: PathBuf,
    /// Where an empty journal starts: now, oldest, or a message's number
    #[arg(long, value_name = "START", default_value = "oldest", value_parser = parse_start)]
    from: Start,
    #[command(flatten)]
    retention: Retention,
    #[command(flatten)]
    subscribing: Subscribing,
}

#[derive(Args)]
struct Subscribing {
    /// A multicast address and a port, such as 239.1.2.3:7500 or '[ff15::1]:7500'
    group: Group,
    /// Never hold a publisher up
    #[arg(long)]
    observer: bool,
    /// When a publisher fails, wait for its restart or its standby
    #[arg(long)]
    follow: bool,
    /// Use no multicast, but call the publisher that listens there. Repeat it for more publishers or
    /// feeds
    #[arg(long, value_name = "ADDR", conflicts_with = "feed_b")]
    connect: Vec<String>,
    #[command(flatten)]
    venue: Venue,
}

pub fn parse_start(text: &str) -> Result<Start> {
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
        self.subscribing.run(self.from, |options| options, Some(self.form.open()?))
    }
}

impl Record {
    pub fn run(self) -> Result<ExitCode> {
        self.subscribing.run(
            self.from,
            |it| it.journal(self.retention.options(&self.journal)),
            None,
        )
    }
}

impl Subscribing {
    fn run(
        &self,
        from: Start,
        adapt: impl FnOnce(SubscriberOptions) -> SubscriberOptions,
        output: Option<Output>,
    ) -> Result<ExitCode> {
        let options = adapt(SubscriberOptions::new(self.group).start(from));
        let mut printer = Printer {
            output,
            publishers: BTreeMap::new(),
            is_resuming: matches!(from, Start::Sequence(_)),
            awaited: BTreeMap::new(),
            follows: self.follow,
            awaits_successor: false,
            is_whole: true,
            has_died: false,
        };
        interrupt::deferred(|| self.subscribe(options, &mut printer)).map_err(blame)?;
        Ok(match printer {
            Printer { has_died: true, is_whole: true, output: None, .. } => PRIMARY_DIED.into(),
            Printer { has_died, is_whole, .. } => verdict(is_whole && !has_died),
        })
    }

    fn subscribe(&self, options: SubscriberOptions, printer: &mut Printer) -> Result<()> {
        let found = self.connect.iter().map(|it| self.venue.link.find(it));
        let mut station = self.venue.start(found.collect::<Result<Vec<_>>>()?.concat())?;
        let options = if self.observer { options.observer() } else { options };
        let options = self.venue.feed_b.into_iter().fold(options, SubscriberOptions::feed_b);
        let options = self.connect.iter().fold(options, SubscriberOptions::connect_by_name);
        let mut subscriber = station.worker.subscribe(options)?;
        station.worker.acknowledge(&subscriber);
        self.await_publisher(&mut station, &mut subscriber, printer)?;
        match printer.follow(&mut station, &mut subscriber) {
            Ok(()) => {
                store(&mut station, &subscriber)?;
                linger(&mut station);
            }
            // As in `spinwire sub | head`.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {}
            Err(error) => return Err(error).context("cannot write to standard output"),
        }
        Ok(())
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
            if printer.take(&mut station.worker, subscriber)? {
                return Ok(());
            }
            let (waited, timeout) = (start.elapsed(), station.peer_timeout);
            ensure!(
                self.connect.is_empty() || waited < timeout,
                "no publisher answered at {} within {timeout:?}; {NEEDS}, and --listen. Raise \
                 --peer-timeout to wait longer",
                self.connect.join(" or ")
            );
            if hint_after.take_if(|after| waited >= *after).is_some() {
                let group = self.group;
                let advice = interface_advice(&station.worker.subscriber_interfaces(subscriber));
                note(format_args!("waiting for a publisher of {group}; {NEEDS}{advice}"));
            }
            station.notices.glance();
            interrupt::check()?;
            station.worker.idle(work);
        }
    }
}

/// Waits until the journal, if there is one, is on disk.
fn store(station: &mut Station, subscriber: &Subscriber) -> Result<()> {
    loop {
        match station.worker.sync_subscriber(subscriber, GLANCE) {
            Err(Error::TimedOut(_)) => station.notices.glance(),
            synced => break synced?,
        }
        interrupt::check()?;
    }
    station.worker.acknowledge(subscriber);
    Ok(())
}

fn linger(station: &mut Station) {
    let start = Instant::now();
    while start.elapsed() < LINGER {
        let work = station.worker.poll();
        station.worker.idle(work);
    }
}

struct Printer {
    output: Option<Output>,
    /// By epoch, whether each that has joined and not gone has a journal.
    publishers: BTreeMap<u64, bool>,
    follows: bool,
    awaits_successor: bool,
    is_resuming: bool,
    /// What to say of those that have just joined, unless they have a message or a refusal at once.
    awaited: BTreeMap<u64, String>,
    /// Whether nothing has gone wrong but the death of the last publisher, which `has_died` tells.
    is_whole: bool,
    has_died: bool,
}

impl Printer {
    /// Prints until no publisher is left.
    fn follow(&mut self, station: &mut Station, subscriber: &mut Subscriber) -> io::Result<()> {
        let Station { worker, notices, .. } = station;
        loop {
            let (work, mut taken) = (worker.poll(), 0);
            while taken < DELIVERIES_IN_A_TURN && self.take(worker, subscriber)? {
                taken += 1;
            }
            self.flush()?;
            worker.acknowledge(subscriber);
            if self.publishers.is_empty() && !self.awaits_successor && taken < DELIVERIES_IN_A_TURN
            {
                return Ok(());
            }
            std::mem::take(&mut self.awaited).into_values().for_each(note);
            notices.glance();
            interrupt::check()?;
            worker.idle(work + taken);
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.as_mut().map_or(Ok(()), Output::flush)
    }

    /// Says whether there was a delivery.
    fn take(&mut self, worker: &mut Worker, subscriber: &mut Subscriber) -> io::Result<bool> {
        match worker.next_delivery(subscriber) {
            None => return Ok(false),
            Some(Delivery::Message { epoch, .. }) => {
                self.awaited.remove(&epoch);
                let about = || (subscriber.bookmark(), subscriber.stored_at());
                self.output.iter_mut().try_for_each(|it| it.print(subscriber.data(), about))?;
            }
            Some(news) => self.tell(news)?,
        }
        Ok(true)
    }

    fn tell(&mut self, delivery: Delivery<'_>) -> io::Result<()> {
        // So that news stands in its place where both streams go to one file.
        self.flush()?;
        match delivery {
            Delivery::Joined { epoch, name, next, term, restarted, .. } => {
                self.publishers.insert(epoch, term != 0);
                self.awaits_successor = false;
                self.is_whole &= !std::mem::take(&mut self.has_died);
                if restarted && term != 0 {
                    note(format_args!(
                        "publisher {name} is back, in term {term}; reading on from message {next}"
                    ));
                } else if next > 1 && self.is_resuming {
                    let text = format!("waiting for message {next} of publisher {name}");
                    self.awaited.extend((term == 0).then_some((epoch, text)));
                } else if next > 1 {
                    note(format_args!("joined publisher {name} at message {next}"));
                }
            }
            Delivery::Gap { epoch, name, missed, .. } => {
                self.awaited.remove(&epoch);
                self.is_whole = false;
                let advice = match self.publishers.get(&epoch) {
                    Some(true) => {
                        "it has gone, or they are not in its journal; see `spinwire journal` there"
                    }
                    _ => {
                        "they were lost on the way or taken too late, so give it a larger --history or a --max-rate"
                    }
                };
                note(format_args!(
                    "error: gap: missed messages {} to {} of publisher {name}, which no longer \
                     holds them; {advice}",
                    missed.start,
                    missed.end - 1
                ));
            }
            Delivery::Ended { epoch, .. } => _ = self.publishers.remove(&epoch),
            Delivery::Failed { epoch, failure, .. } => {
                let (has_journal, cause) =
                    (self.publishers.remove(&epoch) == Some(true), failure.cause());
                self.awaited.remove(&epoch);
                let is_gone = matches!(cause, Cause::Dead | Cause::Unreachable | Cause::Restarted);
                self.awaits_successor = cause == Cause::Superseded || self.follows && is_gone;
                if cause == Cause::Superseded || self.awaits_successor && has_journal {
                    note(format_args!("warning: {failure}"));
                } else {
                    self.has_died = cause == Cause::Dead && self.publishers.is_empty();
                    self.is_whole &= self.has_died;
                    note(format_args!("error: the output may be incomplete: {failure}"));
                }
            }
            _ => {}
        }
        Ok(())
    }
}
