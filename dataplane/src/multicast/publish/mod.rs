//! One publisher: its history, and the policy by which it gives that up.

mod beacons;
mod bucket;
mod ending;
mod history;
mod holdup;
mod info;
mod intake;
mod journal;
mod keys;
mod member;
mod members;
mod repairs;
mod replays;
mod reports;
mod sender;
mod staging;
mod window;

use std::net::SocketAddr;
use std::sync::Arc;

pub use history::History;
use holdup::Holdup;
pub use info::{Policy, PublisherConfig, PublisherInfo, SubscriberEvent, SubscriberInfo};
use journal::Journal;
pub use journal::PublisherJournal;
use keys::Keys;
pub use member::LocalSubscriber;
use member::Member;
use members::Members;
use reports::ReportReader;
use sender::Sender;
use staging::Staging;
use zerocopy::FromZeros;

use super::feeds::{FeedReceiver, split};
use super::keepalive::Targets;
use super::liveness::{LIVELY, Liveness, TICK};
use super::rejections::Rejections;
use super::{FeedState, GroupControl, GroupKeys, JournalStatus, Resources};
use crate::base::{Clock, Failure, MICROSECOND, MILLISECOND, NEVER, Nanos, Request};
use crate::link::group::Role;
use crate::link::group::SharedPorts;
use crate::link::shm::Mailbox;
use crate::wire::group::{Beacon, Certificate, LONGEST_NAME};
use crate::wire::journal::Term;

/// How long those who subscribed first have to make themselves known. Until then a publisher that
/// waits keeps its first message, and none is taken to have delivered everything.
const STARTUP: Nanos = 100 * MILLISECOND;
/// The most that a pause of the publisher counts towards that.
const LONGEST_PAUSE: Nanos = 50 * MILLISECOND;
/// An empty read of a socket costs a tenth of a message's trip, so reports are read only this often.
const READ_EVERY: Nanos = 20 * MICROSECOND;
/// Reading a slot slows its reader, so a publisher that is held up does so only this often.
const REVIEW_EVERY: Nanos = 5 * MICROSECOND;
/// Idle publishers on shared ports send one beacon in this time between them, up to the longest rest.
const REST_EACH: Nanos = 4 * MILLISECOND;
const LONGEST_REST: Nanos = 4000 * MILLISECOND;

pub struct Publication {
    pub(super) shared: Option<Arc<dyn SharedPorts>>,
    pub(super) targets: Targets,
    /// Messages shorter than this are taken. Zero once it is ending, or has failed.
    takes_below: usize,
    history: History,
    members: Members,
    journal: Option<Box<Journal>>,
    staging: Option<Box<Staging>>,
    holdup: Holdup,
    failure: Option<Failure>,
    receiver: FeedReceiver,
    reader: ReportReader,
    rejections: Rejections,
    sender: Sender,
    name: Arc<str>,
    listening: Vec<SocketAddr>,
    certificate: Certificate,
    key_changes: Mailbox<GroupKeys>,
    inbox: Mailbox<LocalSubscriber>,
    control: Box<dyn GroupControl>,
    clock: Clock,
    marked_at: Nanos,
    reviewed_at: Nanos,
    ticked_at: Nanos,
    read_at: Nanos,
    /// What is left of [`STARTUP`].
    startup: Nanos,
    /// Whether the feeds may well hold more than was last read.
    has_unread: bool,
    is_winding_up: bool,
    /// The next message, and since when it has been that and no subscriber has been awaited.
    unchanged: (u64, Nanos),
    /// When its last rest ended.
    rested_until: Nanos,
}

impl Publication {
    pub fn new(
        with: Resources<LocalSubscriber>,
        history: History,
        mut config: PublisherConfig,
    ) -> Self {
        let now = with.clock.now();
        let targets = Targets::new(&with, 0, now);
        let (receiver, feeds) = split(with.feeds, with.pool, &with.seed, with.counters);
        let (term, first) =
            (config.journal.as_ref().map_or(0, |it| it.term.0).into(), history.next.into());
        let mut certificate =
            Certificate { epoch: with.id.into(), name: [0; LONGEST_NAME], term, first };
        let (journal, staging) =
            config.journal.take().map(|it| Journal::new(it, with.inbox.waker.clone())).unzip();
        let staging = staging.flatten().zip(journal.as_ref());
        certificate.name[..with.name.len()].copy_from_slice(with.name.as_bytes());
        let mut keys = Keys::new(with.id, with.seed);
        keys.set(with.keys, now, &*with.control);
        keys.renew(now, &*with.control);
        let mut beacon =
            Beacon { history: history.ring.size().ilog2() as u8, ..Beacon::new_zeroed() };
        (beacon.timeout, beacon.place) = (with.timeout.into(), with.place.into());
        let members =
            Members::new(Liveness::new(with.timeout, now), std::mem::take(&mut config.awaited));
        let mut sender = Sender::new(feeds, keys, with.id, beacon, &config, now);
        sender.is_clear = !with.wants_encryption;
        sender.send_beacon(&history, &members, 0);
        Self {
            targets,
            takes_below: history.longest() + 1,
            history,
            members,
            staging: staging
                .map(|(ring, journal)| Staging::new(ring, journal.status.clone()).into()),
            journal: journal.map(Box::new),
            holdup: Holdup::new(config.max_wait),
            failure: None,
            receiver,
            reader: ReportReader::default(),
            rejections: Rejections::new(with.group),
            sender,
            name: with.name,
            listening: config.listening,
            certificate,
            key_changes: with.key_changes,
            inbox: with.inbox,
            control: with.control,
            clock: with.clock,
            marked_at: now,
            reviewed_at: now,
            ticked_at: now,
            read_at: now,
            startup: STARTUP,
            has_unread: false,
            is_winding_up: false,
            unchanged: (0, now),
            rested_until: now,
            shared: with.shared,
        }
    }

    /// The longest message that it takes, unless it has ended.
    pub fn limit(&self) -> Option<usize> {
        self.takes_below.checked_sub(1)
    }

    pub fn failure(&self) -> Option<Failure> {
        self.failure.clone()
    }

    pub fn journal(&self) -> Option<&JournalStatus> {
        self.journal.as_ref().map(|journal| &*journal.status)
    }

    /// The sequence number of the next message that it takes.
    pub fn next(&self) -> u64 {
        self.staging.as_ref().map_or(self.history.next, |staging| staging.next())
    }

    pub fn uncork(&mut self) {
        if self.members.has_remotes() {
            self.after_append(false);
            self.sender.feeds.flush();
        }
    }

    /// Does a bounded amount of work and returns how much.
    pub fn serve(&mut self, now: Nanos, is_rung: bool) -> usize {
        let (now, mut work) = (self.sender.now.max(now), 0);
        self.sender.now = now;
        if self.failure.is_some() {
            return 0;
        }
        let pause = if self.members.has_remotes() { READ_EVERY } else { TICK };
        if is_rung || self.has_unread || now >= self.read_at + pause {
            self.members.liveness.advance(now);
            self.update_keys();
            work += self.read_reports(None);
            self.startup = self.startup.saturating_sub(LONGEST_PAUSE.min(now - self.read_at));
            (self.read_at, self.has_unread) = (now, work > 0);
            self.sender.feeds.reap();
        }
        if is_rung || now >= self.ticked_at + TICK {
            self.ticked_at = now;
            while let Some(mut subscriber) = self.inbox.take() {
                if let Some(mut fresh) = subscriber.history.take() {
                    self.history.move_into(&mut fresh);
                    self.control.request(Request::Discard(fresh));
                }
                // Whoever had the slot before must be gone first.
                self.review();
                self.members.add_local(subscriber, &self.history);
                work += 1;
            }
            self.review();
            self.review_rest();
            if now >= self.marked_at + TICK {
                self.history.ring.set_padded(self.members.summary.locals > 0);
            }
        }
        if self.failure.is_some() {
            return work;
        }
        work += self.release() + self.sender.serve(&self.history, &self.members);
        work + self
            .journal
            .as_mut()
            .map_or(0, |it| it.replays.serve(&mut self.sender, &self.members))
    }

    pub fn id(&self) -> u64 {
        self.sender.epoch
    }

    /// Takes a datagram from a shared port, and says whether that counts as work.
    pub fn on_datagram(&mut self, now: Nanos, datagram: &mut [u8]) -> bool {
        self.sender.now = self.sender.now.max(now);
        self.members.liveness.advance(self.sender.now);
        if self.failure.is_none() {
            self.read_reports(Some(datagram));
        }
        self.sender.pause == 0
    }

    /// Spaces out the beacons of one that is idle, and is one of `crowd` on shared ports.
    pub fn rest_if_idle(&mut self, now: Nanos, crowd: usize) {
        self.sender.now = self.sender.now.max(now);
        self.members.liveness.advance(self.sender.now);
        let history = &mut self.history;
        if self.unchanged.0 != history.next || self.startup > 0 || history.has_ended {
            self.unchanged = (history.next, now);
        }
        self.sender.pause = 0;
        if now >= self.unchanged.1 + LIVELY && self.sender.is_idle(history) {
            self.sender.pause =
                self.members.bearable_pause(LONGEST_REST.min(crowd as Nanos * REST_EACH));
        }
        if self.sender.pause != 0 {
            (history.rested_at, self.rested_until) = (Some(history.head()), NEVER);
        } else {
            self.rested_until = self.rested_until.min(now);
            history.rested_at.take_if(|_| now >= self.rested_until + STARTUP);
        }
    }

    /// Reads `datagram`, or else those at its own ports. Returns how many there were.
    fn read_reports(&mut self, datagram: Option<&mut [u8]>) -> usize {
        let Self { history, members, sender, reader, control, .. } = self;
        sender.skip_unheard(history, members);
        let mut read = |feed, datagram: &mut [u8], from| {
            let parts = (&*history, &mut *members, &mut *sender);
            let replays = self.journal.as_mut().map(|journal| &mut journal.replays);
            if let Err(rejection) = reader.read(parts, replays, (feed, datagram, from), &**control)
            {
                self.rejections.add(rejection, &sender.feeds.counters, &**control);
            }
        };
        let count = match datagram {
            Some(datagram) => {
                read(0, datagram, None);
                1
            }
            None => self.receiver.receive(|it, from| read(it.feed, it.datagram, from)),
        };
        let has_joins = !members.answers.is_empty();
        self.targets.relist(sender.now, has_joins, |targets| sender.list_targets(members, targets));
        if count > 0 {
            members.sum_up(history, sender.now);
            sender.send_answers(&self.certificate, members);
        } else {
            reader.drained_at = sender.age();
        }
        count
    }

    /// Takes up the node's keys if they have changed, and renews the stream key if that is due.
    fn update_keys(&mut self) {
        let Self { sender, members, control, .. } = self;
        while let Some(keys) = self.key_changes.take() {
            sender.keys.set(keys, sender.now + members.liveness.timeout, &**control);
            members.on_keys(|id| sender.keys.accepts(id));
            sender.timer.soon(sender.now);
        }
        if sender.now >= sender.keys.renew_at {
            sender.keys.renew(sender.now, &**control);
            sender.timer.renewed_at = Some(sender.now);
            sender.send_beacon(&self.history, members, 0);
        }
    }

    fn review(&mut self) {
        self.reviewed_at = self.sender.now;
        self.members.liveness.advance(self.sender.now);
        self.history.control.beat(self.sender.now);
        self.members.review(&self.history, &*self.control);
        self.sender.skip_unheard(&self.history, &self.members);
        self.members.sum_up(&self.history, self.sender.now);
    }

    /// Sees to the journal, to a lack of room and to a successor.
    fn review_rest(&mut self) {
        let now = self.sender.now;
        if let Some(journal) = &mut self.journal {
            journal.review(&mut self.history, &mut self.members);
            journal.replays.review(&mut self.members, now, &*self.control);
        }
        let is_releasing =
            self.staging.is_none() && self.journal.as_ref().is_some_and(|it| !it.reads_history);
        if let Some(until) = self.holdup.wanted().filter(|_| !is_releasing) {
            let hold = self.keep_from();
            let has_room = match &mut self.staging {
                Some(staging) => staging.free(until),
                None => self.history.free(until, hold),
            };
            if has_room {
                self.holdup.end(now);
            } else if hold != 0 || self.startup == 0 {
                self.holdup.review(self.waits_for_journal(), &mut self.members, &self.history, now);
            }
        }
        let successor = self.members.successor;
        if successor != Term::NONE && successor.0 >= self.certificate.term.get() {
            self.fail(journal::superseded(&self.name, successor));
        } else if let Some(failure) = self.journal().and_then(|it| it.failure.get()) {
            self.fail(failure.clone());
        }
    }

    /// Brings what is known of the subscribers on this host up to date.
    fn refresh(&mut self) {
        self.sender.now = self.sender.now.max(self.clock.now());
        if self.sender.now >= self.reviewed_at + REVIEW_EVERY {
            self.review();
        }
    }

    /// Whether its feeds are worth a look on every poll.
    pub fn wants_polls(&self) -> bool {
        (self.members.has_remotes() || self.has_unread) && self.failure.is_none()
    }

    pub fn deadline(&self) -> Nanos {
        let Self { sender, history, members, .. } = self;
        let replay = self.journal.as_ref().map_or(NEVER, |it| it.replays.deadline(sender));
        // A reader of the ring does not call when it has made room.
        let release =
            self.staging.as_ref().and_then(|it| it.peek()).map_or(NEVER, |_| sender.now + TICK);
        let others = replay.min(release).min(self.holdup.deadline(sender.now));
        if self.failure.is_some() { NEVER } else { sender.deadline(history, members).min(others) }
    }

    pub fn traffic_at(&self) -> Nanos {
        self.sender.traffic_at
    }

    pub fn watch(&mut self) {
        if self.failure.is_none() {
            self.receiver.arm();
            self.control.watch();
            self.has_unread = true;
        }
    }

    pub fn next_event(&mut self) -> Option<SubscriberEvent> {
        self.members.events.pop_front()
    }

    /// For a program that waits for more, and so must not rest.
    pub fn subscribers(&mut self) -> usize {
        self.unchanged.0 = 0;
        self.members.summary.locals + self.members.summary.remotes
    }

    /// The slowest of those that it waits for, and the next message that this has to take.
    pub fn laggard(&self) -> Option<(SubscriberInfo, u64)> {
        let is_awaited = |it: &&Member| {
            if self.is_winding_up {
                self.is_owed(it)
            } else {
                self.sender.waits && it.holds(&self.history)
            }
        };
        let member =
            self.members.present().filter(is_awaited).min_by_key(|it| it.taken.sequence)?;
        let info = member.info(&self.history);
        (self.is_winding_up || info.lag > 0).then_some((info, member.taken.sequence))
    }

    pub fn each_subscriber(&self) -> impl Iterator<Item = SubscriberInfo> {
        self.members.present().map(|member| member.info(&self.history))
    }

    pub fn info(&mut self) -> PublisherInfo {
        self.review();
        PublisherInfo {
            name: self.name.clone(),
            epoch: self.sender.epoch,
            oldest: self.history.owed(self.history.floor(), 1),
            next: self.next(),
            max_message: self.history.longest(),
            listening: self.listening.clone(),
            interfaces: self.control.interfaces().into(),
            subscribers: self.each_subscriber().collect(),
            term: Term(self.certificate.term.get()).number(),
            blocked: std::time::Duration::from_nanos(self.holdup.total(self.sender.now)),
        }
    }

    pub fn state(&self) -> FeedState {
        let oldest = self.members.present().map(|it| it.taken.sequence).min();
        FeedState {
            group: self.rejections.group,
            role: Role::Publisher,
            is_encrypted: (!self.sender.feeds.ports.is_empty()).then_some(!self.sender.is_clear),
            name: Some(self.name.clone()),
            term: Term(self.certificate.term.get()).number(),
            next: self.next(),
            lag: oldest.map_or(0, |oldest| self.history.next.saturating_sub(oldest)),
            repairs: self.sender.repaired,
            replayed: self.members.present().fold(0, |sum, it| it.replayed.saturating_add(sum)),
            blocked: self.holdup.total(self.sender.now),
            synced: self.journal().map(JournalStatus::last_synced),
        }
    }

    /// Says whether there was such a subscriber.
    pub fn evict(&mut self, subscriber: u64) -> bool {
        let was_there = self.members.evict(subscriber, &self.history);
        self.review();
        was_there
    }
}
