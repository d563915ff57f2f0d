//! A publisher's subscribers: who they are, how far they have come, and whether they are alive.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Acquire, Relaxed, SeqCst};

use zerocopy::FromZeros;

use super::member::{LocalSubscriber, Member, Path, RemoteSubscriber};
use super::sender::Sender;
use super::window::SendWindow;
use super::{History, SubscriberEvent};
use crate::base::{Cause, Control, NEVER, Nanos, Request};
use crate::link::shm::{ControlBlock, SlotField};
use crate::link::{Destination, LinkKind};
use crate::multicast::feeds::SMALLEST_MTU;
use crate::multicast::liveness::{Liveness, heartbeat};
use crate::wire::group::{Admission, FAR, Header, Keepalive, Kind, Point, Report, name_from};
use crate::wire::journal::Term;

/// The most subscribers of one publisher. None is admitted either while this many events wait.
pub const MOST_MEMBERS: usize = 1 << 14;
const NO_KEY: &str = "is let go, as the key that let it in has been dropped; to let it back in, \
                      give it a key of this node's, or a credential made from one";
const UNREACHABLE: &str = "is let go, as beacons reach it but no datagram of 256 bytes does; check \
                           the MTU and the firewalls of the path to it";
/// The heartbeats for which one that does not keep up can hold the others.
const PATIENCE: Nanos = 2;

/// A part of a welcome or a certificate, under the key of the report that asked for it.
pub struct Answer {
    pub kind: u8,
    pub key: u32,
    pub admission: Admission,
}

/// What the members that are present come to, taken together.
pub struct Summary {
    pub locals: usize,
    pub remotes: usize,
    /// The position from which on the history is kept for them.
    pub taken: u64,
    /// Whether it is also kept until it has been sent.
    pub awaits_sending: bool,
    /// The least of each over all of them, or over those on the network.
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
    awaits_sending: false,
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
    /// The term of a publisher that one of them follows instead.
    pub successor: Term,
    awaited: Vec<String>,
    all: BTreeMap<u64, Member>,
}

impl Members {
    pub fn new(liveness: Liveness, awaited: Vec<String>) -> Self {
        let (events, answers, successor, all) = Default::default();
        Self { summary: NOBODY, liveness, events, answers, successor, awaited, all }
    }

    pub fn present(&self) -> impl Iterator<Item = &Member> {
        self.all.values().filter(|member| member.is_present)
    }

    pub fn get(&mut self, id: u64) -> Option<&mut Member> {
        self.all.get_mut(&id).filter(|member| member.is_present)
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
        let LocalSubscriber { id, slot, timeout, wanted, is_early, is_observer, .. } = subscriber;
        if self.all.contains_key(&id) {
            return;
        }
        let (start, flags) = history.start_for(wanted, is_early);
        let taken = Point { sequence: history.owed(start, wanted), ..start };
        history.control.admit(slot, id, start, flags, taken.sequence);
        subscriber.doorbell.ring_for_mail();
        let name = subscriber.name.clone();
        let path = Path::Local { subscriber, heartbeats: [0; 2] };
        let member = Member::new(id, name, LinkKind::Shm, path, &self.awaited);
        let mut member = Member { taken, timeout, heard_at: self.liveness.now(), ..member };
        member.is_observer |= is_observer;
        self.events.extend(member.join(history));
        self.all.insert(id, member);
    }

    /// Makes sure of an entry for the sender of `report`. Says whether there was room.
    pub fn add_remote(&mut self, report: &Report, name: &[u8], link: LinkKind) -> bool {
        let id = report.subscriber.get();
        if self.all.len().max(self.events.len()) < MOST_MEMBERS {
            let path = || Path::Remote(RemoteSubscriber::default());
            self.all
                .entry(id)
                .or_insert_with(|| Member::new(id, name_from(name), link, path(), &self.awaited));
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
        if member.is_evicted {
            let admission = Admission { flags: Admission::EVICTED, ..admission };
            self.answers.push(Answer { kind: Kind::WELCOME, key: remote.key, admission });
            member.heard_at = self.liveness.now();
            return false;
        } else if report.has(Report::CHALLENGE) {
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
        member.replayed = report.replayed.get();
        member.is_observer |= report.has(Report::OBSERVER);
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
            member.taken = Point { sequence: history.owed(start, wanted), ..start };
            remote.received = start.position;
            let admission = Admission { start: start.into(), flags, ..admission };
            self.answers.push(Answer { kind: Kind::WELCOME, key: remote.key, admission });
        }
        // What it has not seen yet may be waiting at its port, though we no longer hold it.
        let is_out = remote.received < history.floor().position.min(remote.seen);
        let missed = report.missed.get();
        if report.has(Report::LEAVING) {
            self.events.extend(member.check_overrun(history, false, missed));
            self.events.extend(member.leave(history, Cause::Closed, "has left"));
            return false;
        } else if report.has(Report::UNREACHABLE) {
            self.events.extend(member.leave(history, Cause::Unreachable, UNREACHABLE));
            return false;
        }
        self.events.extend(member.join(history));
        self.events.extend(member.check_overrun(history, is_out, missed));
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
    pub fn on_dropped_key(&mut self, report: &Report, history: &History) {
        let is_last = |it: &RemoteSubscriber| it.has_lost_key && report.count.get() > it.count;
        if let Some(member) = self.all.get_mut(&report.subscriber.get())
            && member.remote().is_some_and(is_last)
            && report.has(Report::LEAVING)
        {
            self.events.extend(member.leave(history, Cause::Refused, NO_KEY));
        }
    }

    /// Reads the slots, and lets go of those who have left or are silent.
    pub fn review(&mut self, history: &History, control: &dyn Control) {
        let (events, liveness) = (&mut self.events, &self.liveness);
        self.all.retain(|_, member| {
            if let Path::Local { subscriber, heartbeats } = &mut member.path {
                let (slot, is_gone) = (subscriber.slot, subscriber.status.is_gone());
                let read = |field| history.control.slot(slot, field).load(Acquire);
                let (has_left, taken) =
                    (read(SlotField::Left) != 0, history.control.progress(slot));
                member.replayed = read(SlotField::Replayed);
                self.successor = self.successor.max(Term(read(SlotField::Successor)));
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
                    events.extend(member.check_overrun(history, false, read(SlotField::Missed)));
                    events.extend(member.leave(history, cause, why));
                    return false;
                }
                if let Some(taken) = taken.filter(|taken| is_alive || *taken != member.taken) {
                    (member.taken, member.heard_at) = (taken, liveness.now());
                    events.extend(member.join(history));
                }
                let is_out = member.taken.position < history.floor().position;
                events.extend(member.check_overrun(history, is_out, read(SlotField::Missed)));
            }
            member.is_demoted &= member.taken.sequence < history.resume().sequence;
            let has_lapsed = liveness.has_lapsed(member.heard_at);
            if has_lapsed && member.is_present {
                events.extend(match member.remote().is_some_and(|it| it.has_lost_key) {
                    true => member.leave(history, Cause::Refused, NO_KEY),
                    false => member.leave(history, Cause::Dead, &liveness.verdict()),
                });
            }
            !has_lapsed || member.remote().is_none()
        });
    }

    pub fn sum_up(&mut self, history: &History, now: Nanos) {
        let (mut all, mut furthest) = (NOBODY, 0);
        for member in self.present() {
            let (holds, paces) =
                (member.holds(history), member.is_awaited() && member.keeps_up(now));
            all.taken = all.taken.min(if holds { member.taken.position } else { u64::MAX });
            all.timeout = all.timeout.min(member.timeout);
            let Some(remote) = member.remote() else {
                all.locals += 1;
                continue;
            };
            (all.remotes, all.mtu) = (all.remotes + 1, all.mtu.min(remote.mtu));
            let window = &remote.window;
            furthest = furthest.max(window.limit());
            all.awaits_sending |= holds || paces;
            if paces {
                (all.limit, all.holds_until) =
                    (all.limit, all.holds_until).min((window.limit(), window.counts_until));
            }
        }
        // If none keeps up, the foremost sets the pace.
        all.limit = all.limit.min(furthest);
        self.summary = all;
    }

    /// Says whether there was such a subscriber.
    pub fn evict(&mut self, id: u64, history: &History) -> bool {
        let Some(member) = self.all.get_mut(&id).filter(|it| it.is_present) else { return false };
        member.is_evicted = true;
        if let Path::Local { subscriber, .. } = &member.path {
            let flags = history.control.slot(subscriber.slot, SlotField::Flags);
            flags.fetch_or(Admission::EVICTED.into(), Relaxed);
            subscriber.doorbell.ring_for_mail();
        }
        self.events.extend(member.leave(history, Cause::Aborted, "is evicted"));
        true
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
