//! A publisher's subscribers: who they are, how far they have come, and whether they are alive.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use zerocopy::FromZeros;

use super::History;
use super::sender::Sender;
use super::window::SendWindow;
use crate::base::{Cause, Control, Failure, NEVER, Nanos, Request, new_failure};
use crate::link::shm::{ControlBlock, Doorbell, SlotField};
use crate::link::{Destination, LinkKind};
use crate::multicast::RingStatus;
use crate::multicast::feeds::SMALLEST_MTU;
use crate::multicast::liveness::{Liveness, heartbeat};
use crate::wire::group::{Admission, FAR, Header, Keepalive, Kind, Point, Report, name_from};

/// The most subscribers of one publisher. None is admitted either while this many events wait.
pub const MOST_MEMBERS: usize = 1 << 14;
const NO_KEY: &str = "is let go, as the key that let it in has been dropped; to let it back in, \
                      give it a key of this node's, or a credential made from one";
const UNREACHABLE: &str = "is let go, as beacons reach it but no datagram of 256 bytes does; check \
                           the MTU and the firewalls of the path to it";
/// The heartbeats for which one that does not keep up can hold the others.
const PATIENCE: Nanos = 2;

/// How one subscriber stands, as far as its publisher has heard.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubscriberInfo {
    /// A number that no other subscriber has.
    pub id: u64,
    /// The name of its node.
    pub name: Arc<str>,
    /// The link by which it receives.
    pub link: LinkKind,
    /// The sequence number of the first message that its program has yet to take.
    pub next: u64,
    /// How many published messages there are from that one on.
    pub lag: u64,
    /// What those take up in the history.
    pub lag_bytes: u64,
    /// How many messages it has lost to gaps.
    pub missed: u64,
}

pub enum SubscriberEvent {
    Joined(SubscriberInfo),
    Overrun(SubscriberInfo),
    Left(SubscriberInfo, Failure),
}

/// A subscriber on this host that has proved the key.
pub struct LocalSubscriber {
    pub id: u64,
    pub name: Arc<str>,
    /// The sequence number to start from.
    pub wanted: u64,
    /// Whether it was there before the publisher.
    pub is_early: bool,
    pub timeout: Nanos,
    pub slot: u8,
    pub doorbell: Doorbell,
    /// It is gone before its slot is given to another.
    pub status: Arc<RingStatus>,
    /// The one that it has been given, if the publisher's was [private](History::private).
    pub history: Option<Box<History>>,
}

/// A part of a welcome or a certificate, under the key of the report that asked for it.
pub struct Answer {
    pub kind: u8,
    pub key: u32,
    pub admission: Admission,
}

/// What a subscriber on the network has reported.
#[derive(Default)]
pub struct RemoteSubscriber {
    count: u64,
    /// The age in its latest keepalive.
    keepalive_age: Nanos,
    /// The id of the key of its latest report, and whether that has been dropped since.
    key: u32,
    has_lost_key: bool,
    /// Where it was told to start from now, and the flags of that admission.
    start: Option<(Point, u8)>,
    /// It has all before this, and has seen or been told of all before the next.
    pub received: u64,
    seen: u64,
    window: SendWindow,
    mtu: usize,
    pub knows_end: bool,
    /// On each feed, where there is no multicast.
    addresses: Vec<Option<Destination>>,
}

enum Path {
    Local { subscriber: LocalSubscriber, heartbeats: [u64; 2] },
    Remote(RemoteSubscriber),
}

pub struct Member {
    id: u64,
    name: Arc<str>,
    link: LinkKind,
    pub taken: Point,
    pub timeout: Nanos,
    heard_at: Nanos,
    /// One that is absent holds nobody. It is remembered while it has a slot, or while its reports
    /// could be played again.
    is_present: bool,
    missed: u64,
    is_overrun: bool,
    path: Path,
}

impl Member {
    fn new(id: u64, name: Arc<str>, link: LinkKind, path: Path) -> Self {
        let (taken, timeout, heard_at, is_present, missed, is_overrun) = Default::default();
        Self { id, name, link, taken, timeout, heard_at, is_present, missed, is_overrun, path }
    }

    pub fn remote(&self) -> Option<&RemoteSubscriber> {
        if let Path::Remote(remote) = &self.path { Some(remote) } else { None }
    }

    pub fn info(&self, head: Point) -> SubscriberInfo {
        SubscriberInfo {
            id: self.id,
            name: self.name.clone(),
            link: self.link,
            next: self.taken.sequence,
            lag: head.sequence.saturating_sub(self.taken.sequence),
            lag_bytes: head.position.saturating_sub(self.taken.position),
            missed: self.missed,
        }
    }

    fn join(&mut self, head: Point) -> Option<SubscriberEvent> {
        let is_new = !std::mem::replace(&mut self.is_present, true);
        is_new.then(|| SubscriberEvent::Joined(self.info(head)))
    }

    fn leave(&mut self, head: Point, cause: Cause, why: &str) -> Option<SubscriberEvent> {
        std::mem::take(&mut self.is_present).then(|| {
            let failure = new_failure(cause, format!("subscriber {} {why}", self.name));
            SubscriberEvent::Left(self.info(head), failure)
        })
    }

    /// Tells once of each time that it falls out of the history, which either end may see first.
    fn check_overrun(&mut self, head: Point, is_out: bool, missed: u64) -> Option<SubscriberEvent> {
        self.is_present.then_some(())?;
        let has_missed_more = missed > std::mem::replace(&mut self.missed, missed);
        let is_new = !std::mem::replace(&mut self.is_overrun, is_out);
        (is_new && (is_out || has_missed_more)).then(|| SubscriberEvent::Overrun(self.info(head)))
    }
}

/// What the members that are present come to, taken together.
pub struct Summary {
    pub locals: usize,
    pub remotes: usize,
    /// The least of each over all of them, or over those on the network.
    pub taken: u64,
    timeout: Nanos,
    pub mtu: usize,
    /// The volume at which those that keep up want no more, and until when the first of them counts.
    pub limit: u64,
    pub holds_until: Nanos,
}

const NOBODY: Summary = Summary {
    locals: 0,
    remotes: 0,
    taken: u64::MAX,
    timeout: u64::MAX,
    mtu: usize::MAX,
    limit: u64::MAX,
    holds_until: NEVER,
};

pub struct Members {
    pub summary: Summary,
    pub liveness: Liveness,
    pub events: VecDeque<SubscriberEvent>,
    /// Those that have yet to be sent.
    pub answers: Vec<Answer>,
    all: BTreeMap<u64, Member>,
}

impl Members {
    pub fn new(liveness: Liveness) -> Self {
        let (events, answers, all) = Default::default();
        Self { summary: NOBODY, liveness, events, answers, all }
    }

    pub fn present(&self) -> impl Iterator<Item = &Member> {
        self.all.values().filter(|member| member.is_present)
    }

    #[inline(always)]
    pub fn has_remotes(&self) -> bool {
        self.summary.remotes != 0
    }

    pub fn heartbeat(&self) -> Nanos {
        heartbeat(self.liveness.timeout.min(self.summary.timeout))
    }

    /// The pause between beacons, of at most `wanted`, that the members can bear. That is none while one
    /// on the network has not answered the last.
    pub fn bearable_pause(&self, wanted: Nanos) -> Nanos {
        let timeouts = self.present().map(|it| it.timeout.min(self.liveness.timeout));
        let pause = timeouts.map(|timeout| timeout / 5).fold(wanted, Nanos::min);
        let is_overdue = |it: &Member| self.liveness.now() - it.heard_at > pause / 2 * 3;
        let is_borne = !self.present().any(|it| it.remote().is_some() && is_overdue(it));
        if is_borne && pause > self.heartbeat() { pause } else { 0 }
    }

    /// Where `feed` sends without multicast: to the subscriber `to`, or else to each.
    pub fn addresses(&self, feed: usize, to: Option<u64>) -> impl Iterator<Item = &Destination> {
        let members = self.all.range(to.map_or(0..=u64::MAX, |id| id..=id));
        let members = members.filter(move |(_, member)| member.is_present || to.is_some());
        members.filter_map(move |(_, member)| member.remote()?.addresses.get(feed)?.as_ref())
    }

    /// Gives a subscriber its slot, unless the network has brought the same one first.
    pub fn add_local(&mut self, subscriber: LocalSubscriber, history: &History) {
        let LocalSubscriber { id, slot, timeout, wanted, is_early, .. } = subscriber;
        if self.all.contains_key(&id) {
            return;
        }
        let (taken, flags) = history.start_for(wanted, is_early);
        history.control.admit(slot, id, taken, flags);
        subscriber.doorbell.ring_for_mail();
        let name = subscriber.name.clone();
        let path = Path::Local { subscriber, heartbeats: [0; 2] };
        let member = Member::new(id, name, LinkKind::Shm, path);
        let mut member = Member { taken, timeout, heard_at: self.liveness.now(), ..member };
        self.events.extend(member.join(history.head()));
        self.all.insert(id, member);
    }

    /// Makes sure of an entry for the sender of `report`. Says whether there was room.
    pub fn add_remote(&mut self, report: &Report, name: &[u8], link: LinkKind) -> bool {
        let id = report.subscriber.get();
        if self.all.len().max(self.events.len()) < MOST_MEMBERS {
            let path = || Path::Remote(RemoteSubscriber::default());
            self.all.entry(id).or_insert_with(|| Member::new(id, name_from(name), link, path()));
        }
        self.all.contains_key(&id)
    }

    /// A recent beacon shows that a report is no recording of one who has since gone. A slow member
    /// has those further back in its queue, and shows its life by how far it has read.
    pub fn is_fresh(&self, report: &Report, age: Nanos) -> bool {
        let member = || self.all.get(&report.subscriber.get()).filter(|it| it.is_present);
        age.saturating_sub(report.beacon_age.get()) < self.liveness.patience()
            || member().and_then(Member::remote).is_some_and(|it| report.seen.get() > it.seen)
    }

    /// Says whether the report is news from a member that stays. `from` is the feed and the address
    /// that a report by unicast came from.
    pub fn on_report(
        &mut self,
        history: &History,
        (header, report): (&Header, &Report),
        from: Option<(usize, Destination)>,
        &Sender { sent, volume, now, .. }: &Sender,
        is_early: bool,
    ) -> bool {
        let Some(member) = self.all.get_mut(&report.subscriber.get()) else { return false };
        let Path::Remote(remote) = &mut member.path else { return false };
        let (count, is_joining) = (report.count.get(), report.has(Report::JOINING));
        // Its copy on the other feed has the same count, but shows another address.
        if let Some((feed, from)) = from.filter(|_| count >= remote.count) {
            remote.addresses.resize_with(remote.addresses.len().max(feed + 1), || None);
            if count > remote.count || remote.addresses[feed].is_none() {
                remote.addresses[feed] = Some(from);
            }
        }
        if count <= remote.count {
            return false;
        }
        (remote.count, remote.key, remote.has_lost_key) = (count, header.key.get(), false);
        let admission = Admission {
            subscriber: report.subscriber,
            count: report.count,
            ..Admission::new_zeroed()
        };
        if report.has(Report::CHALLENGE) {
            self.answers.push(Answer { kind: Kind::CERTIFICATE, key: remote.key, admission });
        }
        if !member.is_present {
            member.heard_at = self.liveness.now();
        }
        if is_joining && report.has(Report::CHALLENGE) {
            return false;
        } else if remote.mtu == 0 {
            // This is its first report in earnest, and nothing sent earlier waits at its port.
            (remote.seen, remote.window) = (sent, SendWindow::starting_at(volume));
        }
        remote.received = header.position.get();
        remote.seen = remote.seen.max(report.seen.get().min(sent));
        remote.mtu = SMALLEST_MTU.max(report.mtu.into());
        let patience = PATIENCE * heartbeat(self.liveness.timeout.min(report.timeout.get()));
        remote.window.on_report(report, volume, now, patience);
        // One whose welcome is lost would never tell its program of the end.
        remote.knows_end = report.has(Report::KNOWS_END) && !is_joining;
        (member.timeout, member.heard_at) = (report.timeout.get(), self.liveness.now());
        member.taken = report.taken.get().unwrap_or(Point::FIRST);
        if is_joining {
            let wanted = report.taken.sequence.get();
            let rested_at = history.rested_at.filter(|it| it.position >= history.floor().position);
            let fresh = match rested_at {
                Some(start) if wanted >= FAR && !is_early => (start, 0),
                _ => history.start_for(wanted, is_early),
            };
            // "Now" is when it was first heard, however many answers are lost.
            let (start, flags) =
                if wanted >= FAR { *remote.start.get_or_insert(fresh) } else { fresh };
            (member.taken, remote.received) = (start, start.position);
            let admission = Admission { start: start.into(), flags, ..admission };
            self.answers.push(Answer { kind: Kind::WELCOME, key: remote.key, admission });
        }
        // What it has not seen yet may be waiting at its port, though we no longer hold it.
        let is_out = remote.received < history.floor().position.min(remote.seen);
        let (head, missed) = (history.head(), report.missed.get());
        if report.has(Report::LEAVING) {
            self.events.extend(member.check_overrun(head, false, missed));
            self.events.extend(member.leave(head, Cause::Closed, "has left"));
            return false;
        } else if report.has(Report::UNREACHABLE) {
            self.events.extend(member.leave(head, Cause::Unreachable, UNREACHABLE));
            return false;
        }
        self.events.extend(member.join(head));
        self.events.extend(member.check_overrun(head, is_out, missed));
        true
    }

    pub fn on_keepalive(&mut self, Keepalive { subscriber, age }: Keepalive) {
        if let Some(member) = self.all.get_mut(&subscriber.get()).filter(|it| it.is_present)
            && let Path::Remote(remote) = &mut member.path
            && age.get() > remote.keepalive_age
        {
            (remote.keepalive_age, member.heard_at) = (age.get(), self.liveness.now());
        }
    }

    /// One whose key is no longer accepted may have another, and has until its timeout to show that.
    pub fn on_keys(&mut self, accepts: impl Fn(u32) -> bool) {
        for member in self.all.values_mut() {
            if let Path::Remote(remote) = &mut member.path {
                remote.has_lost_key = !accepts(remote.key);
            }
        }
    }

    /// All that a report under a dropped key can do is to spare us that wait.
    pub fn on_dropped_key(&mut self, report: &Report, head: Point) {
        let is_last = |it: &RemoteSubscriber| it.has_lost_key && report.count.get() > it.count;
        if let Some(member) = self.all.get_mut(&report.subscriber.get())
            && member.remote().is_some_and(is_last)
            && report.has(Report::LEAVING)
        {
            self.events.extend(member.leave(head, Cause::Refused, NO_KEY));
        }
    }

    /// Reads the slots, and lets go of those who have left or are silent.
    pub fn review(&mut self, history: &History, control: &dyn Control) {
        let (head, events, liveness) = (history.head(), &mut self.events, &self.liveness);
        self.all.retain(|_, member| {
            if let Path::Local { subscriber, heartbeats } = &mut member.path {
                let (slot, is_gone) = (subscriber.slot, subscriber.status.is_gone());
                let read = |field| history.control.slot(slot, field).load(Acquire);
                let (has_left, taken) =
                    (read(SlotField::Left) != 0, history.control.progress(slot));
                // Its control thread gives the second, also while its worker is in a handler.
                let latest = [read(SlotField::Heartbeat), subscriber.doorbell.pulse()];
                let is_alive = std::mem::replace(heartbeats, latest) != latest;
                if is_gone || has_left {
                    control.request(Request::Discard(Box::new(subscriber.doorbell.clone())));
                    member.taken = taken.unwrap_or(member.taken);
                    let gone = "is dead: its process is gone, or cannot map the ring";
                    let (cause, why) = match has_left || subscriber.status.has_left() {
                        _ if subscriber.status.is_refused() => (Cause::Refused, NO_KEY),
                        true => (Cause::Closed, "has left"),
                        false => (Cause::Dead, gone),
                    };
                    events.extend(member.check_overrun(head, false, read(SlotField::Missed)));
                    events.extend(member.leave(head, cause, why));
                    return false;
                }
                if let Some(taken) = taken.filter(|taken| is_alive || *taken != member.taken) {
                    (member.taken, member.heard_at) = (taken, liveness.now());
                    events.extend(member.join(head));
                }
                let is_out = member.taken.position < history.floor().position;
                events.extend(member.check_overrun(head, is_out, read(SlotField::Missed)));
            }
            let has_lapsed = liveness.has_lapsed(member.heard_at);
            if has_lapsed && member.is_present {
                events.extend(match member.remote().is_some_and(|it| it.has_lost_key) {
                    true => member.leave(head, Cause::Refused, NO_KEY),
                    false => member.leave(head, Cause::Dead, &liveness.verdict()),
                });
            }
            !has_lapsed || member.remote().is_none()
        });
    }

    pub fn sum_up(&mut self, now: Nanos) {
        let (mut all, mut furthest) = (NOBODY, 0);
        for member in self.present() {
            all.taken = all.taken.min(member.taken.position);
            all.timeout = all.timeout.min(member.timeout);
            let Some(remote) = member.remote() else {
                all.locals += 1;
                continue;
            };
            (all.remotes, all.mtu) = (all.remotes + 1, all.mtu.min(remote.mtu));
            let window = &remote.window;
            furthest = furthest.max(window.limit());
            if now < window.counts_until {
                (all.limit, all.holds_until) =
                    (all.limit, all.holds_until).min((window.limit(), window.counts_until));
            }
        }
        // If none keeps up, the foremost sets the pace.
        all.limit = all.limit.min(furthest);
        self.summary = all;
    }

    /// Rings the doorbells of those on this host that sleep.
    #[cold]
    pub fn wake(&self, control: &ControlBlock) {
        control.set_sleepers(false);
        for member in self.all.values() {
            if let Path::Local { subscriber, .. } = &member.path
                && let asleep = control.slot(subscriber.slot, SlotField::Asleep)
                && asleep.load(Relaxed) != 0
                && asleep.swap(0, SeqCst) != 0
            {
                subscriber.doorbell.ring_for_mail();
            }
        }
    }
}
