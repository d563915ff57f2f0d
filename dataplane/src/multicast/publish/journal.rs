//! A publisher's side of its journal.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use super::member::Member;
use super::members::Members;
use super::replays::Replays;
use super::{History, SubscriberEvent};
use crate::base::{Cause, Failure, Nanos, new_failure};
use crate::link::shm::Waker;
use crate::multicast::{JournalGuard, JournalStatus};
use crate::wire::journal::Term;

/// What the control side has opened.
pub struct PublisherJournal {
    pub term: Term,
    pub status: Arc<JournalStatus>,
    /// The ring that the journal reads, if only what is synced is to be released.
    pub staging: Option<History>,
    pub guard: JournalGuard,
}

pub struct Journal {
    pub status: Arc<JournalStatus>,
    pub replays: Replays,
    pub reads_history: bool,
    /// How far those who still need it have come between them, and since when.
    draining: Option<(u64, Nanos)>,
    _guard: JournalGuard,
}

impl Journal {
    pub fn new(opened: PublisherJournal, waker: Waker) -> (Self, Option<History>) {
        let PublisherJournal { status, staging, guard, .. } = opened;
        let (replays, reads_history) = (Replays::new(status.clone(), waker), staging.is_none());
        (Self { status, replays, reads_history, draining: None, _guard: guard }, staging)
    }

    /// The position from which on the history is kept for it.
    pub fn keep_from(&self) -> u64 {
        if self.reads_history { self.status.copied.load(Acquire) } else { u64::MAX }
    }

    /// Takes up what its threads have to tell.
    pub fn review(&mut self, history: &mut History, members: &mut Members) {
        history.set_oldest(self.status.oldest.load(Relaxed));
        while let Some(stall) = self.status.stalls.pop() {
            members.events.push_back(SubscriberEvent::JournalStalled(stall));
        }
    }

    /// For a publisher that is winding up: whether no subscriber needs a replay any more. Those that take
    /// nothing for a timeout are given up.
    pub fn is_drained(&mut self, history: &History, members: &mut Members) -> bool {
        let needs_it = |it: &&Member| it.is_awaited() && history.is_ahead_of(it.taken);
        let progress = members
            .present()
            .filter(needs_it)
            .map(|it| it.taken.sequence)
            .reduce(u64::wrapping_add);
        let Some(progress) = progress else { return true };
        self.draining.take_if(|(earlier, _)| *earlier != progress);
        let (_, since) = *self.draining.get_or_insert((progress, members.liveness.now()));
        while members.liveness.has_lapsed(since)
            && let Some(id) = { members.present().find(needs_it).map(|it| it.id) }
            && let Some(member) = members.get(id)
        {
            member.is_demoted = true;
            let text = format!(
                "subscriber {} takes nothing, and needs the journal; close the publisher to wait for it",
                member.name
            );
            let event = SubscriberEvent::Left(member.info(history), new_failure(Cause::Dead, text));
            members.events.push_back(event);
        }
        false
    }
}

pub fn superseded(name: &str, by: Term) -> Failure {
    let text = format!(
        "publisher {name} is superseded: its subscribers follow a later one of that name, in term {}; \
         stop this one, or make it the standby. To begin a new feed, give it another name",
        by.number()
    );
    new_failure(Cause::Superseded, text)
}
