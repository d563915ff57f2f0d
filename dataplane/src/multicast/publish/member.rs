//! One subscriber, as its publisher knows it.

use std::sync::Arc;

use super::window::SendWindow;
use super::{History, SubscriberEvent, SubscriberInfo};
use crate::base::{Cause, Nanos, new_failure};
use crate::link::shm::Doorbell;
use crate::link::{Destination, LinkKind};
use crate::multicast::RingStatus;
use crate::wire::group::Point;

/// A subscriber on this host that has proved the key.
pub struct LocalSubscriber {
    pub id: u64,
    pub name: Arc<str>,
    /// The sequence number to start from.
    pub wanted: u64,
    /// Whether it was there before the publisher.
    pub is_early: bool,
    pub is_observer: bool,
    pub timeout: Nanos,
    pub slot: u8,
    pub doorbell: Doorbell,
    /// It is gone before its slot is given to another.
    pub status: Arc<RingStatus>,
    /// The one that it has been given, if the publisher's was [private](History::private).
    pub history: Option<Box<History>>,
}

/// What a subscriber on the network has reported.
#[derive(Default)]
pub struct RemoteSubscriber {
    pub count: u64,
    /// The age in its latest keepalive.
    pub keepalive_age: Nanos,
    /// The id of the key of its latest report, and whether that has been dropped since.
    pub key: u32,
    pub has_lost_key: bool,
    /// Where it was told to start from now, and the flags of that admission.
    pub start: Option<(Point, u8)>,
    /// It has all before this, and has seen or been told of all before the next.
    pub received: u64,
    pub seen: u64,
    pub window: SendWindow,
    pub mtu: usize,
    pub knows_end: bool,
    /// On each feed, where there is no multicast.
    pub addresses: Vec<Option<Destination>>,
}

pub enum Path {
    Local { subscriber: LocalSubscriber, heartbeats: [u64; 2] },
    Remote(RemoteSubscriber),
}

pub struct Member {
    pub id: u64,
    pub name: Arc<str>,
    pub link: LinkKind,
    pub taken: Point,
    pub timeout: Nanos,
    pub heard_at: Nanos,
    /// One that is absent holds nobody. It is remembered while it has a slot, or while its reports
    /// could be played again.
    pub is_present: bool,
    pub missed: u64,
    pub is_overrun: bool,
    pub replayed: u64,
    pub repairs: u64,
    pub held: Nanos,
    /// By its own wish, or since the publisher has named others.
    pub is_observer: bool,
    /// Whether history is kept for it even if there is a journal.
    pub is_named: bool,
    /// It has used up `max_wait`, and has yet to catch up.
    pub is_demoted: bool,
    pub is_evicted: bool,
    pub path: Path,
}

impl Member {
    /// `awaited` are the names that the publisher waits for, if it has chosen any.
    pub fn new(id: u64, name: Arc<str>, link: LinkKind, path: Path, awaited: &[String]) -> Self {
        let is_named = awaited.iter().any(|it| **it == *name);
        Self {
            id,
            name,
            link,
            taken: Point::default(),
            timeout: 0,
            heard_at: 0,
            is_present: false,
            missed: 0,
            is_overrun: false,
            replayed: 0,
            repairs: 0,
            held: 0,
            is_observer: !is_named && !awaited.is_empty(),
            is_named,
            is_demoted: false,
            is_evicted: false,
            path,
        }
    }

    /// Whether its path sets the pace, and a flush waits for it.
    pub fn is_awaited(&self) -> bool {
        !self.is_observer && !self.is_demoted
    }

    pub fn is_replaying(&self, history: &History) -> bool {
        history.has_journal() && self.taken.sequence < history.floor().sequence
    }

    /// Whether the history is kept for it.
    pub fn holds(&self, history: &History) -> bool {
        let needs_history = !history.has_journal() || self.is_named && !self.is_replaying(history);
        self.is_awaited() && needs_history
    }

    /// Whether it is on the network, and takes what is sent.
    pub fn keeps_up(&self, now: Nanos) -> bool {
        self.remote().is_some_and(|it| now < it.window.counts_until)
    }

    pub fn remote(&self) -> Option<&RemoteSubscriber> {
        if let Path::Remote(remote) = &self.path { Some(remote) } else { None }
    }

    pub fn info(&self, history: &History) -> SubscriberInfo {
        let head = history.head();
        SubscriberInfo {
            id: self.id,
            name: self.name.clone(),
            link: self.link,
            next: self.taken.sequence,
            lag: head.sequence.saturating_sub(self.taken.sequence),
            lag_bytes: head.position.saturating_sub(self.taken.position),
            missed: self.missed,
            replayed: self.replayed,
            repairs: self.repairs,
            held: std::time::Duration::from_nanos(self.held),
            is_replaying: self.is_replaying(history),
            is_observer: !self.is_awaited(),
        }
    }

    pub fn join(&mut self, history: &History) -> Option<SubscriberEvent> {
        let is_new = !self.is_evicted && !std::mem::replace(&mut self.is_present, true);
        is_new.then(|| SubscriberEvent::Joined(self.info(history)))
    }

    pub fn leave(&mut self, history: &History, cause: Cause, why: &str) -> Option<SubscriberEvent> {
        std::mem::take(&mut self.is_present).then(|| {
            let failure = new_failure(cause, format!("subscriber {} {why}", self.name));
            SubscriberEvent::Left(self.info(history), failure)
        })
    }

    /// Tells once of each time that it falls out of the history, which either end may see first.
    pub fn check_overrun(
        &mut self,
        history: &History,
        is_out: bool,
        missed: u64,
    ) -> Option<SubscriberEvent> {
        self.is_present.then_some(())?;
        let is_out = is_out && !history.has_journal();
        let has_missed_more = missed > std::mem::replace(&mut self.missed, missed);
        let is_new = !std::mem::replace(&mut self.is_overrun, is_out);
        (is_new && (is_out || has_missed_more))
            .then(|| SubscriberEvent::Overrun(self.info(history)))
    }
}
