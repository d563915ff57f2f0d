//! One publisher: its history, and the policy by which it gives that up.

mod beacons;
mod bucket;
mod history;
mod keys;
mod members;
mod repairs;
mod reports;
mod sender;
mod window;

use std::net::SocketAddr;
use std::sync::Arc;

pub use history::History;
use keys::Keys;
pub use members::{LocalSubscriber, SubscriberEvent, SubscriberInfo};
use members::{Member, Members};
use reports::ReportReader;
use sender::Sender;
use zerocopy::FromZeros;

use super::feeds::{FeedReceiver, split};
use super::keepalive::Targets;
use super::liveness::{LIVELY, Liveness, TICK};
use super::rejections::Rejections;
use super::{FeedState, GroupControl, GroupKeys, Resources};
use crate::base::{Clock, Counter, MICROSECOND, MILLISECOND, NEVER, Nanos, Request};
use crate::link::group::Role;
use crate::link::group::SharedPorts;
use crate::link::shm::Mailbox;
use crate::wire::group::{Beacon, Certificate, Entry, LONGEST_NAME};

/// How long those who subscribed first have to make themselves known. Until then a publisher that
/// waits keeps its first message, and none is taken to have delivered everything.
const STARTUP: Nanos = 100 * MILLISECOND;
/// The most that a pause of the publisher counts towards that.
const LONGEST_PAUSE: Nanos = 50 * MILLISECOND;
/// An empty read of a socket costs a tenth of a message's trip, so reports are read only this often.
const READ_EVERY: Nanos = 20 * MICROSECOND;
/// Reading a slot slows its reader, so a publisher that is held up does so only this often.
const REVIEW_EVERY: Nanos = 5 * MICROSECOND;
/// How far the ring is zeroed in one go, and how near to the end of that a message asks for more.
const ZERO_AHEAD: u64 = 1024;
const NEAR: u64 = 256;
/// Messages closer together than this are a stream, which its readers trail.
const DENSE: Nanos = 100;
/// Nothing answers the last beacon, so it is repeated blindly.
const LAST_BEACONS: usize = 3;
/// Idle publishers on shared ports send one beacon in this time between them, up to the longest rest.
const REST_EACH: Nanos = 4 * MILLISECOND;
const LONGEST_REST: Nanos = 4000 * MILLISECOND;

/// What a publisher does when its history is full of messages that a subscriber has yet to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// It waits for the slowest, and slows to the slowest path: publishing meets back-pressure.
    #[default]
    Wait,
    /// It goes on, and that subscriber gets a gap.
    NeverWait,
}

pub struct PublisherConfig {
    pub policy: Policy,
    /// Repairs take at most this share of the bytes of new data, and this rate besides.
    pub repair_percent: u8,
    pub repair_rate: u64,
    /// The most bytes a second, of data and repairs together.
    pub max_rate: Option<u64>,
    pub listening: Vec<SocketAddr>,
}

/// How a publisher stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublisherInfo {
    /// The name that it keeps across restarts.
    pub name: Arc<str>,
    /// A random number of 48 bits, new each time that it starts.
    pub epoch: u64,
    /// The sequence number of the oldest message that it holds.
    pub oldest: u64,
    /// The sequence number of its next message.
    pub next: u64,
    /// The longest message that it takes, in bytes.
    pub max_message: usize,
    /// Where it listens, if it fans out by unicast.
    pub listening: Vec<SocketAddr>,
    /// Its subscribers.
    pub subscribers: Vec<SubscriberInfo>,
    /// The network interfaces or RDMA ports on which it multicasts.
    pub interfaces: Vec<String>,
}

pub struct Publication {
    pub(super) shared: Option<Arc<dyn SharedPorts>>,
    pub(super) targets: Targets,
    history: History,
    members: Members,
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
        config: PublisherConfig,
    ) -> Self {
        let now = with.clock.now();
        let targets = Targets::new(&with, 0, now);
        let (receiver, feeds) = split(with.feeds, with.pool, &with.seed, with.counters);
        let mut certificate = Certificate { epoch: with.id.into(), name: [0; LONGEST_NAME] };
        certificate.name[..with.name.len()].copy_from_slice(with.name.as_bytes());
        let mut keys = Keys::new(with.id, with.seed);
        keys.set(with.keys, now, &*with.control);
        keys.renew(now, &*with.control);
        let mut beacon =
            Beacon { history: history.ring.size().ilog2() as u8, ..Beacon::new_zeroed() };
        (beacon.timeout, beacon.place) = (with.timeout.into(), with.place.into());
        let members = Members::new(Liveness::new(with.timeout, now));
        let mut sender = Sender::new(feeds, keys, with.id, beacon, &config, now);
        sender.is_clear = !with.wants_encryption;
        sender.send_beacon(&history, &members, 0);
        Self {
            targets,
            history,
            members,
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
            read_at: now,
            startup: STARTUP,
            has_unread: false,
            is_winding_up: false,
            unchanged: (0, now),
            rested_until: now,
            shared: with.shared,
        }
    }

    /// Publishes the `len` bytes that `fill` writes, and returns their sequence number. Zero is a
    /// refusal, so that the result stays in a register. While `is_corked`, packets wait to be filled.
    #[inline(always)]
    pub fn publish(&mut self, len: usize, is_corked: bool, fill: impl FnOnce(&mut [u8])) -> u64 {
        if len >= self.history.takes_below {
            return 0;
        }
        let end = self.history.ring.end_of(len);
        if end >= self.history.ring.zeroed() && !self.make_room(end) {
            return 0;
        }
        self.history.ring.append(len, end, fill);
        let sequence = self.history.next;
        self.history.next = sequence + 1;
        self.sender.feeds.counters.bump(Counter::GroupMessagesPublished);
        let is_near = end + NEAR >= self.history.ring.zeroed();
        if is_near | self.members.has_remotes() | self.history.control.has_sleepers() {
            self.after_append(is_corked);
        }
        sequence
    }

    /// The longest message that it takes, unless it has ended.
    pub fn limit(&self) -> Option<usize> {
        self.history.takes_below.checked_sub(1)
    }

    /// Frees the ring for a message that ends at `end`, and for the header after it.
    #[cold]
    #[inline(never)]
    fn make_room(&mut self, end: u64) -> bool {
        let until = (end + 1).next_multiple_of(64);
        let has_room = self.history.free(until, self.keep_from()) || {
            // A program may well try again without a poll, and keep a rescue out by that.
            self.serve(self.clock.now(), false);
            self.refresh();
            self.history.free(until, self.keep_from())
        };
        if has_room {
            self.history.ring.zero(end, until);
        } else {
            self.sender.is_blocked = true;
            self.sender.feeds.counters.bump(Counter::SendsRefused);
        }
        has_room
    }

    /// The position from which on the history must be kept.
    fn keep_from(&self) -> u64 {
        match self.sender.waits {
            false => u64::MAX,
            true if self.startup > 0 => 0,
            true if self.members.has_remotes() => self.members.summary.taken.min(self.sender.sent),
            true => self.members.summary.taken,
        }
    }

    /// All that comes after a message is in the ring, so that no reader there waits for it.
    #[inline(never)]
    fn after_append(&mut self, is_corked: bool) {
        if self.history.control.has_sleepers() {
            self.members.wake(&self.history.control);
        }
        let (tail, zeroed) = (self.history.ring.tail(), self.history.ring.zeroed());
        let is_unsent = self.members.has_remotes() && self.sender.sent < tail;
        if is_unsent {
            self.sender.send_data(&self.history, &self.members, is_corked, usize::MAX);
        }
        let marked = self.history.mark();
        if tail + NEAR >= zeroed && self.history.free(zeroed + ZERO_AHEAD, self.keep_from()) {
            self.history.ring.zero(zeroed, zeroed + ZERO_AHEAD);
        }
        if marked.is_some() || is_unsent && !is_corked {
            self.serve(self.clock.now(), false);
        }
        if let Some(messages) = marked {
            let is_dense = self.sender.now - self.marked_at < messages * DENSE;
            self.history.ring.set_padded(self.members.summary.locals > 0 && !is_dense);
            self.marked_at = self.sender.now;
        }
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
        let pause = if self.members.has_remotes() { READ_EVERY } else { TICK };
        if is_rung || self.has_unread || now >= self.read_at + pause {
            self.members.liveness.advance(now);
            self.update_keys();
            work += self.read_reports(None);
            self.startup = self.startup.saturating_sub(LONGEST_PAUSE.min(now - self.read_at));
            (self.read_at, self.has_unread) = (now, work > 0);
            self.sender.feeds.reap();
        }
        if is_rung || now >= self.reviewed_at + TICK {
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
            if now >= self.marked_at + TICK {
                self.history.ring.set_padded(self.members.summary.locals > 0);
            }
        }
        work + self.sender.serve(&self.history, &self.members)
    }

    pub fn state(&self) -> FeedState {
        let is_encrypted = (!self.sender.feeds.ports.is_empty()).then_some(!self.sender.is_clear);
        FeedState { group: self.rejections.group, role: Role::Publisher, is_encrypted }
    }

    pub fn id(&self) -> u64 {
        self.sender.epoch
    }

    /// Takes a datagram from a shared port, and says whether that counts as work.
    pub fn on_datagram(&mut self, now: Nanos, datagram: &mut [u8]) -> bool {
        self.sender.now = self.sender.now.max(now);
        self.members.liveness.advance(self.sender.now);
        self.read_reports(Some(datagram));
        self.sender.pause == 0
    }

    /// Spaces out the beacons of one that is idle, and is one of `crowd` on shared ports.
    pub fn rest_if_idle(&mut self, now: Nanos, crowd: usize) {
        self.sender.now = self.sender.now.max(now);
        self.members.liveness.advance(self.sender.now);
        let history = &mut self.history;
        if self.unchanged.0 != history.next || self.startup > 0 || history.has_ended() {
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
        let mut read = |feed, datagram: &mut [u8], from: Option<_>| {
            let (parts, from) =
                ((&*history, &mut *members, &mut *sender), from.map(|it| (feed, it)));
            if let Err(rejection) = reader.read(parts, datagram, from, &**control) {
                self.rejections.add(rejection, &sender.feeds.counters, &**control);
            }
        };
        let count = match datagram {
            Some(datagram) => {
                read(0, datagram, None);
                1
            }
            None => self.receiver.receive(read),
        };
        let has_joins = !members.answers.is_empty();
        self.targets.relist(sender.now, has_joins, |targets| sender.list_targets(members, targets));
        if count > 0 {
            members.sum_up(sender.now);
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
        self.members.sum_up(self.sender.now);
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
        self.members.has_remotes() || self.has_unread
    }

    pub fn deadline(&self) -> Nanos {
        self.sender.deadline(&self.history, &self.members)
    }

    pub fn traffic_at(&self) -> Nanos {
        self.sender.traffic_at
    }

    pub fn watch(&mut self) {
        self.receiver.arm();
        self.control.watch();
        self.has_unread = true;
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
        let is_awaited =
            |it: &&Member| if self.is_winding_up { self.is_owed(it) } else { self.sender.waits };
        let member =
            self.members.present().filter(is_awaited).min_by_key(|it| it.taken.sequence)?;
        let info = member.info(self.history.head());
        (self.is_winding_up || info.lag > 0).then_some((info, member.taken.sequence))
    }

    pub fn info(&mut self) -> PublisherInfo {
        self.review();
        PublisherInfo {
            name: self.name.clone(),
            epoch: self.sender.epoch,
            oldest: self.history.floor().sequence,
            next: self.history.next,
            max_message: Entry::longest(self.history.ring.size()) as usize,
            listening: self.listening.clone(),
            interfaces: self.control.interfaces().into(),
            subscribers: self.members.present().map(|it| it.info(self.history.head())).collect(),
        }
    }

    /// Whether every subscriber has taken every message, and has heard of the end if there is one.
    pub fn is_delivered(&mut self) -> bool {
        self.refresh();
        let mut remotes = self.members.present().filter_map(Member::remote);
        self.startup == 0
            && self.members.summary.taken >= self.history.ring.tail()
            && self.members.present().all(|it| it.taken.sequence >= self.history.next)
            && (!self.history.has_ended() || remotes.all(|remote| remote.knows_end))
    }

    /// Ends, and says whether every living subscriber can do without the publisher from now on,
    /// whenever its program takes the messages.
    pub fn wind_up(&mut self) -> bool {
        self.end();
        self.refresh();
        self.is_winding_up = true;
        self.startup == 0 && !self.members.present().any(|it| self.is_owed(it))
    }

    fn is_owed(&self, member: &Member) -> bool {
        // The ring outlasts its writer.
        let Some(remote) = member.remote() else { return false };
        // Such a one can receive no more until its program takes something.
        let is_stuck = remote.received < self.history.floor().position
            || remote.received >= member.taken.position + self.history.ring.size();
        let lacks_data = remote.received < self.history.ring.tail();
        !remote.knows_end || lacks_data && (self.sender.waits || !is_stuck)
    }

    /// Takes no more messages, and tells the subscribers so. Repair goes on.
    pub fn end(&mut self) {
        if std::mem::take(&mut self.history.takes_below) != 0 {
            self.history.control.set_last(self.history.next);
            self.members.wake(&self.history.control);
            self.refresh();
            self.sender.timer.soon(self.sender.now);
        }
    }

    /// Tells subscribers that nothing more will come. Unless it has ended, that is a failure.
    pub fn close(&mut self) {
        self.sender.sent = self.history.ring.tail();
        for _ in 0..LAST_BEACONS {
            self.sender.send_beacon(&self.history, &self.members, Beacon::CLOSED);
        }
    }
}
