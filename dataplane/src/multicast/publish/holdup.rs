//! The times for which a publisher has no room: who is to blame, and for how long that is borne.

use super::member::Member;
use super::members::Members;
use super::{History, SubscriberEvent};
use crate::base::{Cause, MILLISECOND, NEVER, Nanos, new_failure};
use crate::multicast::liveness::TICK;

/// Shorter waits are ordinary back-pressure.
const TELL_AFTER: Nanos = 10 * MILLISECOND;
const TELL_EVERY: Nanos = 1000 * MILLISECOND;
const SLOW_DISK: &str = "the journal's disk does not keep up, and holds the publisher up; give it a \
                         faster disk, or a larger history to ride out the pauses";

pub struct Holdup {
    /// The position up to which room is wanted, and since when.
    wanted: Option<(u64, Nanos)>,
    earlier: Nanos,
    tell_at: Nanos,
    /// Up to when the wait has been put down to somebody.
    blamed_at: Nanos,
    max_wait: Nanos,
}

impl Holdup {
    pub fn new(max_wait: Nanos) -> Self {
        Self { wanted: None, earlier: 0, tell_at: 0, blamed_at: 0, max_wait }
    }

    pub fn begin(&mut self, until: u64, now: Nanos) {
        self.wanted.get_or_insert((until, now));
    }

    pub fn end(&mut self, now: Nanos) {
        (self.earlier, self.wanted) = (self.total(now), None);
    }

    #[inline]
    pub fn wanted(&self) -> Option<u64> {
        self.wanted.map(|(until, _)| until)
    }

    pub fn total(&self, now: Nanos) -> Nanos {
        self.earlier + self.wanted.map_or(0, |(_, since)| now - since)
    }

    pub fn deadline(&self, now: Nanos) -> Nanos {
        let Some((_, since)) = self.wanted else { return NEVER };
        let is_ahead = |&at: &Nanos| at > now;
        let times = [self.tell_at.max(since + TELL_AFTER), since.saturating_add(self.max_wait)];
        times.into_iter().filter(is_ahead).min().unwrap_or(NEVER).max(now + TICK)
    }

    /// There is still no room, for the journal's sake or else for a subscriber's.
    pub fn review(
        &mut self,
        is_journal: bool,
        members: &mut Members,
        history: &History,
        now: Nanos,
    ) {
        let Some((_, since)) = self.wanted else { return };
        let tells = now >= self.tell_at.max(since + TELL_AFTER);
        let waited = now - since.max(std::mem::replace(&mut self.blamed_at, now));
        let is_holder = |it: &&Member| it.holds(history) || it.is_awaited() && it.keeps_up(now);
        // Where no program holds the history, the slowest path does.
        let place = |it: &&Member| match it.remote() {
            Some(remote) if !it.holds(history) => remote.received,
            _ => it.taken.position,
        };
        let holder = members.present().filter(|it| !is_journal && is_holder(it)).min_by_key(place);
        let (mut event, mut demotion) = (None, None);
        if let Some(member) = holder.map(|it| it.id).and_then(|id| members.get(id)) {
            member.held += waited;
            event = tells.then(|| SubscriberEvent::Held(member.info(history)));
            member.is_demoted = now - since >= self.max_wait;
            demotion = member.is_demoted.then(|| SubscriberEvent::Demoted(member.info(history)));
        } else if is_journal && tells {
            event = Some(SubscriberEvent::JournalStalled(new_failure(Cause::Storage, SLOW_DISK)));
        }
        if event.is_some() {
            self.tell_at = now + TELL_EVERY;
        }
        members.events.extend(event.into_iter().chain(demotion));
        members.sum_up(history, now);
    }
}
