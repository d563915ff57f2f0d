//! One subscriber: its place in the poll loop, and what it makes of the datagrams of its group.

mod arrivals;
mod buffer;
mod congestion;
mod context;
mod delivery;
mod fetcher;
mod local;
mod past;
mod path_mtu;
mod publishers;
mod reception;
mod recorder;
mod remote;
mod replay;
mod source;
mod stream;
mod trust;
mod verdict;

use std::sync::{Arc, Weak};

use buffer::ReceiveBuffer;
use context::Context;
pub use delivery::{Bookmark, Delivery, Start, Subscriber, Taken, first_wanted};
pub use local::{LocalPublisher, OpenReplay};
use publishers::Publishers;
pub use recorder::Recorder;
use replay::ReplaySource;
use source::Source;

use super::feeds::FeedReceiver;
use super::keepalive::Targets;
use super::liveness::TICK;
use super::rejections::{Rejection, Rejections};
use super::{FeedState, Resources};
use crate::base::{MILLISECOND, NEVER, Nanos};
use crate::link::Destination;
use crate::link::group::SharedPorts;
use crate::link::group::{Received, Role};
use crate::wire::group::{Header, Kind};

/// The longest that a publisher's address goes uncalled while nothing is heard from there.
const CALL_EVERY: Nanos = 20 * MILLISECOND;
/// Each try to join costs a publisher a signature, so a worker's subscribers make one in this time between them.
const JOIN_SLACK_EACH: Nanos = 2 * MILLISECOND;

/// What is made for a subscriber off its polling core.
pub enum Prepared {
    Local(LocalPublisher),
    Buffer { epoch: u64, buffer: Option<ReceiveBuffer> },
    Address { epoch: u64, feed: usize, address: Vec<u8>, resolved: Result<Destination, String> },
    Replay { epoch: u64, id: u64, source: Result<ReplaySource, String> },
}

#[derive(Default)]
pub struct SubscriberConfig {
    pub start: Start,
    pub is_observer: bool,
    pub recorder: Option<Recorder>,
}

pub struct Subscription {
    pub(super) shared: Option<Arc<dyn SharedPorts>>,
    pub(super) targets: Targets,
    publishers: Publishers,
    pub recorder: Option<Box<Recorder>>,
    receiver: FeedReceiver,
    cx: Context,
    /// Held by the program's [`Subscriber`].
    alive: Weak<()>,
    rejections: Rejections,
    ticked_at: Nanos,
    /// The feeds are read until then, or once if that is never. What publishers send to others would
    /// otherwise fill their queues, and leave no room for a beacon.
    hot_until: Nanos,
    call_at: Nanos,
    traffic_at: Nanos,
}

impl Subscription {
    pub fn new(with: Resources<Prepared>, config: SubscriberConfig) -> Self {
        let shared = with.shared.clone();
        let targets = Targets::new(&with, with.id, with.clock.now());
        let (cx, receiver) = Context::new(with, config.is_observer);
        let calls = cx.feeds.ports.iter().any(|port| port.to.is_some());
        Self {
            targets,
            publishers: Publishers::new(config.start),
            recorder: config.recorder.map(Box::new),
            receiver,
            alive: Weak::new(),
            rejections: Rejections::new(cx.group),
            shared,
            ticked_at: cx.now.saturating_sub(TICK),
            hot_until: 0,
            call_at: if calls { cx.now } else { NEVER },
            traffic_at: cx.now,
            cx,
        }
    }

    /// Makes the program's end, of which there is one.
    pub fn subscriber(&mut self) -> Subscriber {
        let alive = Arc::new(());
        self.alive = Arc::downgrade(&alive);
        let mut subscriber = Subscriber::new(alive, self.cx.inbox.waker.clone());
        subscriber.journal =
            self.recorder.as_mut().and_then(|it| Some((it.status.clone(), it.guard.take()?)));
        subscriber
    }

    pub fn is_abandoned(&self) -> bool {
        self.alive.strong_count() == 0
    }

    pub fn state(&mut self) -> FeedState {
        let remotes = self.publishers.streams.iter_mut().filter_map(|it| it.source.remote());
        let each =
            remotes.filter_map(|it| it.is_encrypted.or(self.cx.wants_encryption.then_some(true)));
        let is_encrypted = each.min();
        let streams = &self.publishers.streams;
        let lags = streams
            .iter()
            .map(|it| it.source.extent().0.max(it.at.sequence).saturating_sub(it.place().next));
        FeedState {
            group: self.cx.group,
            role: Role::Subscriber,
            is_encrypted,
            name: streams.first().map(|it| it.name.clone()),
            term: streams.first().map_or(0, |it| it.incarnation.term.number()),
            next: streams.first().map_or(0, |it| it.place().next),
            lag: lags.max().unwrap_or(0),
            repairs: self.cx.requests,
            replayed: streams.iter().map(|it| it.replayed()).sum(),
            blocked: 0,
            synced: self.recorder.as_ref().map(|it| it.status.last_synced()),
        }
    }

    /// Puts the next delivery into `to`.
    #[inline(always)]
    pub fn take(&mut self, to: &mut Subscriber) -> Taken {
        match (&mut self.publishers.streams[..], &mut self.recorder) {
            ([stream], None) => stream.take(to, &self.cx),
            (_, Some(recorder)) => recorder.take(&mut self.publishers, &self.cx, to),
            _ => self.publishers.take_in_turn(&self.cx, to),
        }
    }

    pub fn acknowledge(&mut self) {
        match &self.recorder {
            Some(recorder) => recorder.review(&mut self.publishers, &self.cx),
            None => self.publishers.acknowledge(&self.cx, u64::MAX),
        }
    }

    /// Does a bounded amount of work and returns how much. Reporting comes before receiving, so that
    /// no message waits for a report.
    pub fn serve(&mut self, now: Nanos, is_rung: bool) -> usize {
        self.cx.now = self.cx.now.max(now);
        let is_tick = is_rung || self.cx.now >= self.ticked_at + TICK;
        let mut work = if is_tick { self.tick() } else { 0 };
        for stream in &mut self.publishers.streams {
            if let Some(remote) = stream.source.remote() {
                remote.serve(&mut self.cx, stream.at);
                work +=
                    stream.replay.as_mut().map_or(0, |replay| replay.serve(&mut self.cx, remote));
            }
        }
        if is_tick || self.wants_polls() {
            let count = self.receive(None);
            if count > 0 || self.hot_until == NEVER {
                self.hot_until = self.cx.now + if count > 0 { TICK } else { 0 };
            }
            if count == 0 {
                self.cx.drained_at = self.cx.now;
            }
            work += count;
        }
        work + self.publishers.advance_joins(&mut self.cx)
    }

    pub fn id(&self) -> u64 {
        self.cx.id
    }

    pub fn interfaces(&self) -> &[String] {
        self.cx.control.interfaces()
    }

    pub fn set_others_joining(&mut self, count: u64) {
        self.cx.join_slack = count * JOIN_SLACK_EACH;
    }

    /// A publisher on this host admits it without a word.
    pub fn is_joining(&self) -> bool {
        self.publishers.is_joining()
    }

    /// Takes a datagram from a shared port, and says whether that counts as work.
    pub fn on_datagram(&mut self, now: Nanos, received: Received) -> bool {
        self.cx.now = self.cx.now.max(now);
        self.cx.liveness.advance(self.cx.now);
        self.receive(Some(received));
        self.traffic_at == self.cx.now
    }

    /// Reads `given`, or else its own ports, and returns how many datagrams those had. Each may be
    /// anything at all.
    #[inline]
    fn receive(&mut self, given: Option<Received>) -> usize {
        let Self { publishers, cx, .. } = self;
        let mut deliver = |Received { feed, datagram, stamp }: Received, _| {
            let mut read = || {
                let parts = Header::parse(datagram).ok_or_else(|| Rejection::of_header(datagram));
                let header = *parts?.0;
                let stream = publishers.streams.iter_mut().find(|it| it.epoch == header.epoch());
                match (header.kind(), stream.map(|it| (it.source.remote(), it.at, &mut it.replay)))
                {
                    (Kind::REPLAY, Some((Some(remote), _, Some(replay)))) => {
                        self.traffic_at = cx.now;
                        replay.on_datagram(cx, remote, datagram)
                    }
                    (Kind::DATA | Kind::REPAIR | Kind::PROBE, Some((Some(remote), at, _))) => {
                        let before = remote.reception.received();
                        remote.on_data(cx, feed, &header, datagram, at.position)?;
                        if let Some(stamp) = stamp {
                            let part = before..remote.reception.received();
                            remote.reception.arrivals.note(part, stamp, at.position);
                        }
                        self.traffic_at = cx.now;
                        Ok(())
                    }
                    // We read its ring, the replay is over, or it has yet to admit us.
                    (_, Some((None, ..)))
                    | (Kind::REPLAY, _)
                    | (Kind::DATA | Kind::REPAIR | Kind::PROBE, None) => Ok(()),
                    (Kind::BEACON, _) => publishers.on_beacon(cx, feed, &header, datagram),
                    (Kind::WELCOME, _) => publishers.on_welcome(cx, feed, &header, datagram),
                    (Kind::CERTIFICATE, _) => match publishers.remote(header.epoch()) {
                        Some(remote) => remote.on_certificate(cx, &header, datagram),
                        None => Ok(()),
                    },
                    (Kind::KEEPALIVE, _) => match publishers.remote(header.epoch()) {
                        Some(remote) => remote.on_keepalive(cx, &header, datagram),
                        None => Ok(()),
                    },
                    _ => Err(Rejection::Malformed),
                }
            };
            if let Err(rejection) = read() {
                self.rejections.add(rejection, &cx.feeds.counters, &*cx.control);
            }
        };
        given.into_iter().for_each(|received| deliver(received, None));
        if self.shared.is_some() { 0 } else { self.receiver.receive(deliver) }
    }

    fn tick(&mut self) -> usize {
        let (cx, mut work) = (&mut self.cx, 0);
        self.ticked_at = cx.now;
        cx.liveness.advance(cx.now);
        while let Some(prepared) = cx.inbox.take() {
            self.publishers.on_prepared(cx, prepared);
            work += 1;
        }
        while let Some(keys) = cx.key_changes.take() {
            if cx.set_keys(keys) {
                self.publishers.remotes().for_each(|remote| remote.on_dropped_key(cx));
            }
        }
        self.publishers.review(cx);
        self.recorder.iter().for_each(|recorder| recorder.review(&mut self.publishers, cx));
        // Each publisher's address and buffer come by mail, before it can admit us.
        self.targets.relist(cx.now, work > 0, |targets| {
            let timeouts = self.publishers.remotes().map(|remote| remote.list_targets(cx, targets));
            timeouts.fold(cx.liveness.timeout, Nanos::min)
        });
        cx.feeds.reap();
        // Where there is no multicast, a publisher sends only to those who have called.
        if cx.now >= self.call_at {
            self.call_at = cx.now + self.publishers.heartbeat(cx).min(CALL_EVERY);
            for feed in (0..cx.feeds.ports.len()).filter(|&feed| !self.publishers.is_heard(feed)) {
                let (port, has_answer) = (&mut cx.feeds.ports[feed], self.publishers.has_answer());
                if port.to.as_mut().is_none_or(|to| port.membership.aim(cx.now, has_answer, to)) {
                    cx.call(feed);
                }
            }
            cx.feeds.flush();
        }
        work
    }

    /// Whether its feeds are worth a look on every poll.
    pub fn wants_polls(&self) -> bool {
        self.cx.remotes > 0 || self.cx.now < self.hot_until
    }

    pub fn deadline(&self) -> Nanos {
        let tick = (self.ticked_at + self.publishers.heartbeat(&self.cx)).min(self.call_at);
        let rest = match self.publishers.review_by(&self.cx, self.ticked_at) {
            NEVER => self.call_at,
            review_by if self.shared.is_some() => review_by,
            _ => 0,
        };
        self.publishers.deadline(self.cx.now).min(tick.max(self.ticked_at + TICK).max(rest))
    }

    pub fn traffic_at(&self) -> Nanos {
        self.traffic_at
    }

    /// Asks the publishers on this host to ring. Says whether they can be relied on to.
    pub fn request_wakeup(&mut self, now: Nanos) -> bool {
        self.publishers.streams.iter_mut().fold(true, |is_ready, stream| match &mut stream.source {
            Source::Local(local) => local.request_wakeup(now) && is_ready,
            Source::Remote(_) => is_ready,
        })
    }

    pub fn watch(&mut self) {
        self.receiver.arm();
        self.cx.control.watch();
        self.hot_until = NEVER;
    }

    /// Tells every publisher that we have gone.
    pub fn leave(&mut self) {
        self.publishers.leave(&mut self.cx);
    }
}
