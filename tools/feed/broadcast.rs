//! What `pub` and `replay --to` share: a publisher's options, and its life from the first subscriber to the
//! verdict.

use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use spinwire::{Error, Event, Group, Policy, Publisher, PublisherOptions};
use spinwire_control::interface_advice;
use spinwire_control::settings::{parse_duration, parse_size};

use super::audience::Audience;
use super::{GLANCE, HINT_AFTER, Station, Venue, interrupt};
use crate::exit::note;
use crate::link_options::listening_address;

#[derive(Args)]
pub struct Publishing {
    /// Hold the input until this many subscribers are there
    #[arg(long, value_name = "N", default_value_t = 0)]
    #[arg(value_parser = clap::value_parser!(u16).range(..=16_384))]
    wait_for: u16,
    /// Do not wait for a slow subscriber: it gets a gap once it falls out of the history
    #[arg(long)]
    never_wait: bool,
    /// Wait only for subscribers whose node has this name, and for no other. Repeat it for more
    #[arg(long, value_name = "NAME", conflicts_with = "never_wait")]
    only_for: Vec<String>,
    /// Wait no longer than this for a subscriber, such as 50ms [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = parse_duration, conflicts_with = "never_wait")]
    max_wait: Option<Duration>,
    /// The name by which subscribers know this publisher [default: the journal's, or the node's]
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

impl Publishing {
    /// `adapt` adds to the options, and `publish` publishes every message.
    pub fn run(
        &self,
        group: Group,
        adapt: impl FnOnce(PublisherOptions) -> PublisherOptions,
        publish: impl FnOnce(&mut Broadcast) -> Result<()>,
    ) -> Result<()> {
        let mut station = self
            .venue
            .start(self.listen.iter().map(|it| listening_address(it)).collect::<Result<_>>()?)?;
        let publisher = station.worker.publisher(adapt(self.options(group, &station)))?;
        let info = station.worker.publisher_info(publisher)?;
        for (bound, _) in
            info.listening.iter().zip(&station.unicast).filter(|(_, it)| it.port() == 0)
        {
            note(format_args!("listening on {bound}"));
        }
        let patience = self.max_wait.unwrap_or(if self.never_wait {
            station.peer_timeout
        } else {
            Duration::MAX
        });
        let (audience, last, has_journal) = (Audience::default(), info.next - 1, info.term != 0);
        let mut broadcast =
            Broadcast { station, publisher, audience, last, has_journal, held_at: None };
        let outcome = broadcast.gather(self.wait_for.into()).and_then(|()| {
            // The lines before a bad one are still owed.
            publish(&mut broadcast).and(broadcast.flush(patience))?;
            // The signal may be what ended the input.
            Ok(interrupt::check_surely()?)
        });
        if outcome.is_err() {
            broadcast.tell_of_unstored();
            // Or subscribers would take a part of the input for all of it.
            broadcast.station.worker.abort_publisher(publisher);
            return outcome;
        }
        broadcast.end()
    }

    fn options(&self, group: Group, station: &Station) -> PublisherOptions {
        let policy = if self.never_wait { Policy::NeverWait } else { Policy::Wait };
        let options = PublisherOptions::new(group).policy(policy);
        let options = self.name.iter().fold(options, PublisherOptions::name);
        let options = self.only_for.iter().fold(options, PublisherOptions::wait_only_for);
        let options = self.max_wait.into_iter().fold(options, PublisherOptions::max_wait);
        let options = self.history.into_iter().fold(options, PublisherOptions::history);
        let options = self.max_rate.iter().fold(options, |it, &rate| it.max_rate(rate as u64));
        let options = self.venue.feed_b.into_iter().fold(options, PublisherOptions::feed_b);
        station.unicast.iter().copied().fold(options, PublisherOptions::listen)
    }
}

/// Less than a signal leaves the process.
const LAST_SYNC: Duration = Duration::from_secs(1);

fn is_in_time(waited: Result<(), Error>) -> Result<bool, Error> {
    match waited {
        Err(Error::TimedOut(_)) => Ok(false),
        waited => waited.map(|()| true),
    }
}

pub struct Broadcast {
    pub(super) station: Station,
    pub publisher: Publisher,
    /// The sequence number of the last message.
    pub last: u64,
    audience: Audience,
    has_journal: bool,
    /// That number when the publisher was last held up, and whether the user has heard of it.
    held_at: Option<(u64, bool)>,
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

    pub fn attend(&mut self) -> Result<()> {
        while let Some(event) = self.station.worker.next_event() {
            match event {
                Event::PublisherFailed { failure, .. } => return Err(failure.into()),
                // A write that fails has a notice of its own.
                Event::JournalStalled { .. } => self.held("waiting for the journal's disk"),
                Event::Held { subscriber, .. } => self.held(format_args!(
                    "waiting for subscriber {}; --max-wait limits that",
                    subscriber.name
                )),
                event => self.audience.hear(event),
            }
        }
        self.station.notices.glance();
        Ok(interrupt::check()?)
    }

    /// Tells of a standstill, once. What is only slow is what back-pressure is for.
    fn held(&mut self, why: impl std::fmt::Display) {
        let earlier = self.held_at.filter(|&(last, _)| last == self.last);
        if earlier.is_some_and(|(_, is_told)| !is_told) {
            note(why);
        }
        self.held_at = Some((self.last, earlier.is_some()));
    }

    /// Waits for the subscribers to take every line, for at most `patience`.
    fn flush(&mut self, patience: Duration) -> Result<()> {
        let (start, mut hint_after) = (Instant::now(), Some(HINT_AFTER));
        while !is_in_time(self.station.worker.flush_publisher(self.publisher, GLANCE))?
            && start.elapsed() < patience
        {
            if self.has_journal && hint_after.take_if(|after| start.elapsed() >= *after).is_some() {
                let present = self.station.worker.publisher_info(self.publisher)?.subscribers;
                for it in present.iter().filter(|it| it.lag > 0 && !it.is_observer) {
                    note(format_args!(
                        "waiting for subscriber {}; --max-wait limits that",
                        it.name
                    ));
                }
            }
            self.attend()?;
        }
        while !is_in_time(self.station.worker.sync_publisher(self.publisher, GLANCE))? {
            self.attend()?;
        }
        Ok(())
    }

    /// For a feed that ends early.
    fn tell_of_unstored(&mut self) {
        let worker = &mut self.station.worker;
        if worker.sync_publisher(self.publisher, LAST_SYNC).is_err()
            && let Ok(Some(synced)) = worker.synced(self.publisher)
            && synced < self.last
        {
            note(format_args!(
                "error: messages {} to {} have not reached the journal's disk",
                synced + 1,
                self.last
            ));
        }
    }

    fn end(mut self) -> Result<()> {
        let Station { worker, peer_timeout, .. } = &mut self.station;
        let present = worker.publisher_info(self.publisher)?.subscribers;
        // Whoever still lags has had all the time that it gets.
        let is_delivered = present.iter().all(|it| it.lag == 0 || it.is_observer);
        let patience = if is_delivered { *peer_timeout } else { GLANCE };
        is_in_time(worker.close_publisher(self.publisher, patience))?;
        self.attend()?;
        if !self.audience.has_had_any && self.last > 0 && !self.has_journal {
            note("warning: nobody subscribed; --wait-for N holds the input until N have");
        }
        self.audience.judge(self.last, present)
    }
}
