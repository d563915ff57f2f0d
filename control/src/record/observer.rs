//! What the control thread knows of one worker, and how that goes into a record.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{
    self, Counter, Counters, Depth, Flow, MILLISECOND, Nanos, generation_of,
};
use spinwire_dataplane::worker::{PeerState, Survey, Surveys};

use super::feeds;
use super::waits::{self, Circumstances};
use super::{Duty, Link, Peer, Worker};
use crate::address::WorkerId;
use crate::protocol::{Attention, Directory};
use crate::sync::lock;

const RECENT: Nanos = 5_000 * MILLISECOND;

pub struct Observer {
    pub counters: Counters,
    /// The peers whose programs have not polled for the peer timeout.
    pub stalled: HashSet<base::Peer>,
    surveys: Arc<Surveys>,
    directory: Arc<Mutex<Directory>>,
    attention: Attention,
    has_asked: bool,
    survey: Box<Survey>,
    thread: Option<u32>,
    /// For each peer of the survey, a number that changes when anything moves, and when it last did.
    movement: HashMap<base::Peer, (u64, Nanos)>,
    /// Whether the survey's laggard has taken nothing since the survey before.
    is_laggard_still: bool,
    longest_gap: Nanos,
    /// The longest in the current stretch of [`RECENT`], and in the one before.
    recent_gaps: [Nanos; 2],
    stretch: u64,
}

pub fn worker_counters() -> impl Iterator<Item = Counter> {
    Counter::ALL.iter().copied().filter(|counter| !counter.is_of_control_thread())
}

impl Observer {
    pub fn new(
        counters: Counters,
        surveys: Arc<Surveys>,
        directory: Arc<Mutex<Directory>>,
    ) -> Self {
        Self {
            counters,
            stalled: HashSet::new(),
            surveys,
            directory,
            attention: Attention::default(),
            has_asked: false,
            survey: Box::default(),
            thread: None,
            movement: HashMap::new(),
            is_laggard_still: false,
            longest_gap: 0,
            recent_gaps: [0; 2],
            stretch: 0,
        }
    }

    pub fn looked_at(&mut self, attention: Attention, gap: Nanos) {
        self.attention = attention;
        self.longest_gap = self.longest_gap.max(gap);
        self.recent_gaps[0] = self.recent_gaps[0].max(gap);
    }

    pub fn ask(&mut self, rows: usize) {
        if !std::mem::replace(&mut self.has_asked, true) {
            self.surveys.ask(rows);
        }
    }

    /// Its latest survey stands until it answers another, which it cannot from inside a handler.
    pub fn report(&mut self, id: WorkerId, now: Nanos) -> Worker {
        if let Some(survey) = self.surveys.collect() {
            self.accept(survey);
        }
        if std::mem::replace(&mut self.stretch, now / RECENT) != self.stretch {
            self.recent_gaps = [0, self.recent_gaps[0]];
        }
        let mut depths = self.survey.depths;
        depths[Depth::LongestPollGapNs as usize] = self.longest_gap;
        depths[Depth::RecentPollGapNs as usize] = self.recent_gaps[0].max(self.recent_gaps[1]);
        let link = |(kind, peers, flows): (_, _, &base::Flows)| Link {
            link: format!("{kind}"),
            peers,
            counters: flows.0.into(),
        };
        Worker {
            id,
            duty: self.duty(),
            unpolled_ns: self
                .attention
                .unattended_since
                .map_or(0, |since| now.saturating_sub(since)),
            thread: self.thread,
            counters: worker_counters().map(|it| self.counters.get(it)).chain(depths).collect(),
            surveyed_at_ns: self.survey.taken_at,
            waits: waits::of_worker(&self.survey, self.is_laggard_still),
            links: self.survey.links().map(link).collect(),
            peers: self.survey.peers.iter().map(|state| self.row(state)).collect(),
            peers_left_out: depths[Depth::Peers as usize] - self.survey.peers.len() as u64,
            feeds: feeds::rows(&self.survey),
        }
    }

    fn accept(&mut self, mut survey: Box<Survey>) {
        survey.peers.sort_by_key(|state| Reverse(state.importance()));
        let moved = |PeerState { peer, flows, .. }: &PeerState| {
            let handled = flows[Flow::MessagesSent] - flows[Flow::MessagesUnhandled];
            let mark = handled + flows[Flow::MessagesReceived] + flows[Flow::PacketsSent];
            let unchanged = self.movement.get(peer).filter(|(before, _)| *before == mark);
            (*peer, unchanged.copied().unwrap_or((mark, survey.taken_at)))
        };
        self.movement = survey.peers.iter().map(moved).collect();
        let place = |survey: &Survey| survey.laggard.as_ref().map(|(it, next)| (it.id, *next));
        self.is_laggard_still = place(&survey) == place(&self.survey);
        if !survey.is_by_rescue {
            self.thread = Some(survey.thread);
        }
        (self.survey, self.has_asked) = (survey, false);
    }

    fn duty(&self) -> Duty {
        match self.attention {
            Attention { unattended_since: None, .. } => Duty::Polling,
            Attention { occupied: false, .. } => Duty::NotPolling,
            Attention { occupied: true, .. } => Duty::InACall,
        }
    }

    fn row(&self, state: &PeerState) -> Peer {
        let still_ns = self.survey.taken_at.saturating_sub(self.movement[&state.peer].1);
        let circumstances = Circumstances {
            is_still: still_ns > 0,
            is_stalled: self.stalled.contains(&state.peer),
            duty: self.duty(),
            cap: self.survey.cap,
        };
        Peer {
            peer: format!("{}.{}", state.peer.index(), generation_of(state.peer)),
            name: lock(&self.directory).label(state.peer).unwrap_or_default(),
            link: state.link.map(|link| link.to_string()),
            encrypted: state.link.map(|_| state.is_encrypted),
            proven_name: state.proven_name.as_deref().map(Into::into),
            still_ns,
            waits: waits::of_peer(state, &circumstances),
            counters: state.flows.0.into(),
        }
    }
}
