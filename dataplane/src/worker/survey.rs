//! A picture of a worker for operators: its queues, its links, and the peers that matter most.
//!
//! The worker fills in a form that the control thread made, in bounded steps and without allocating.

use std::hint::black_box;
use std::mem::MaybeUninit;
use std::sync::Arc;

use super::Core;
use super::session::Session;
use crate::base::{Depth, Flow, Flows, Nanos, Peer};
use crate::conduit::{Io, StallReason};
use crate::link::LinkKind;
use crate::multicast::{FeedState, SubscriberInfo};
use crate::protocol::Refusal;
use crate::protocol::tagged::matching::{Label, Pattern};
use crate::wire::{Drain, Stream};

/// Entries of each matching queue that are looked at.
const OLDEST: usize = 1024;
/// The work of one step. An empty slot costs one, and a session this much.
const STEP: usize = 4096;
const SESSION: usize = 64;

/// What waits in the matching queues on account of one source.
#[derive(Clone, Copy, Default)]
pub struct Matching {
    pub receives: u64,
    pub oldest_receive: Option<Pattern>,
    pub messages: u64,
    pub oldest_message: Option<Label>,
    bytes: u64,
}

pub struct PeerState {
    pub peer: Peer,
    /// None until the handshake is done.
    pub link: Option<LinkKind>,
    pub is_encrypted: bool,
    pub proven_name: Option<Arc<str>>,
    pub is_ending: bool,
    pub flows: Flows,
    pub stall_reason: Option<StallReason>,
    pub matching: Matching,
    /// Whether its next message has arrived, and is yet to be taken.
    pub has_arrivals: bool,
    /// A stream of its messages that waits here, and why.
    pub deferred: Option<(Stream, Refusal)>,
    /// A stream of ours that it has paused.
    pub paused: Option<Stream>,
    /// Whether this worker is being dropped, and waits for it.
    pub is_awaited_to_leave: bool,
}

impl PeerState {
    /// Rows go to peers that something waits on, then to those that lose packets, then the busiest.
    pub fn importance(&self) -> (bool, bool, u64) {
        let flows = &self.flows;
        let queues = &flows.0[Flow::MessagesUnhandled as usize..=Flow::RailsDown as usize];
        (
            self.link.is_none() || self.has_arrivals || queues.iter().any(|&depth| depth > 0),
            flows[Flow::PacketsResent] > flows[Flow::PacketsSent] / 100,
            flows[Flow::MessagesSent] + flows[Flow::MessagesReceived],
        )
    }
}

#[derive(Default)]
pub struct Survey {
    pub taken_at: Nanos,
    /// Whether the control thread took it, for an owner that was not polling.
    pub is_by_rescue: bool,
    /// The kernel's number for the thread that took it.
    pub thread: u32,
    pub depths: [u64; Depth::ALL.len()],
    pub peers: Vec<PeerState>,
    /// The receives that take any source.
    pub any_source: Matching,
    /// The setting whose cap unmatched messages have reached.
    pub cap: Option<&'static str>,
    /// The subscriber that keeps a publisher waiting most, and the next message that it has to take.
    pub laggard: Option<(SubscriberInfo, u64)>,
    /// Its first publishers and subscribers.
    pub feeds: Vec<FeedState>,
    /// Those publishers' subscribers, or the ones that lag most, each with its publisher's place there.
    pub subscribers: Vec<(usize, SubscriberInfo)>,
    /// Each link's peers, and their figures together.
    links: [(u64, Flows); LinkKind::ALL.len()],
    /// In order of peer.
    sources: Vec<(Peer, Matching)>,
    rows: usize,
    /// The row to give up first, once all are taken.
    least: usize,
    next_slot: usize,
}

impl Survey {
    /// A form with room for this many peers.
    pub fn blank(rows: usize) -> Box<Self> {
        Box::new(Self {
            peers: faulted_in(rows),
            sources: faulted_in(rows),
            feeds: faulted_in(rows),
            subscribers: faulted_in(rows),
            rows,
            ..Self::default()
        })
    }

    /// The links that have been used, with the number of their peers.
    pub fn links(&self) -> impl Iterator<Item = (LinkKind, u64, &Flows)> {
        let all = LinkKind::ALL.into_iter().zip(&self.links);
        all.map(|(kind, (peers, flows))| (kind, *peers, flows))
            .filter(|(_, peers, flows)| *peers > 0 || flows.0.iter().any(|&figure| figure > 0))
    }

    /// Takes one step, and says whether the survey is complete. `has_records` tells whether the ring of
    /// the peer with an index holds something.
    pub(super) fn step(&mut self, core: &mut Core, has_records: impl Fn(usize) -> bool) -> bool {
        if self.next_slot == 0 {
            self.add_matching(core);
        }
        let mut work = 0;
        while self.next_slot < core.peers.len() {
            if work >= STEP {
                return false;
            }
            if let Some((peer, session)) = core.peers.at(self.next_slot) {
                session.count(&mut core.cx.io);
                let place = self.sources.binary_search_by_key(&peer, |(peer, _)| *peer);
                let matching = place.map(|place| self.sources[place].1).unwrap_or_default();
                let mut state = state_of(session, matching, &core.cx.io);
                state.has_arrivals |= has_records(self.next_slot);
                self.add(state);
                work += SESSION;
            }
            self.next_slot += 1;
            work += 1;
        }
        self.add_totals(core);
        true
    }

    fn add_matching(&mut self, core: &Core) {
        for pattern in core.tagged.posted.patterns().take(OLDEST) {
            if let Some(matching) = self.source(pattern.source) {
                matching.receives += 1;
                matching.oldest_receive.get_or_insert(*pattern);
            }
        }
        for (label, bytes) in core.tagged.unexpected.labels().take(OLDEST) {
            if let Some(matching) = self.source(label.source) {
                matching.messages += 1;
                matching.bytes += bytes as u64;
                matching.oldest_message.get_or_insert(*label);
            }
        }
    }

    fn add_totals(&mut self, core: &mut Core) {
        let cx = &core.cx;
        for (depth, value) in [
            (Depth::ReceivesPosted, core.tagged.posted.len()),
            (Depth::CompletionsWaiting, cx.operations.uncollected()),
            (Depth::SendBuffersUsed, cx.io.network.buffers_in_use()),
            (Depth::PacketsHeld, cx.io.network.held_packets()),
            (Depth::CopyBytes, cx.copies.used() + cx.copies.overdrawn()),
            (Depth::LandingBytes, cx.landings.used() + cx.landings.overdrawn()),
            (Depth::BacklogBytes, cx.backlog_bytes),
            (Depth::DeferredBytes, cx.deferred_bytes),
        ] {
            self.depths[depth as usize] = value as u64;
        }
        for ((_, flows), total) in self.links.iter_mut().zip(&*cx.io.totals) {
            Flow::ALL.iter().for_each(|&flow| flows[flow] += total[flow]);
        }
        self.cap = core.tagged.unexpected.reported_full;
        self.laggard = core.groups.laggard();
        self.feeds.extend(core.groups.feeds().take(self.rows));
        core.groups.list_subscribers(self.rows, &mut self.subscribers);
        (self.taken_at, self.is_by_rescue) = (cx.io.now, cx.io.is_rescue());
    }

    fn source(&mut self, peer: Peer) -> Option<&mut Matching> {
        if peer == Peer::NOBODY {
            return Some(&mut self.any_source);
        }
        let place = match self.sources.binary_search_by_key(&peer, |(peer, _)| *peer) {
            Ok(place) => place,
            Err(_) if self.sources.len() == self.rows => return None,
            Err(place) => {
                self.sources.insert(place, (peer, Matching::default()));
                place
            }
        };
        Some(&mut self.sources[place].1)
    }

    fn add(&mut self, state: PeerState) {
        self.depths[Depth::Peers as usize] += 1;
        if let Some(link) = state.link {
            let (peers, flows) = &mut self.links[link as usize];
            let slowest = flows[Flow::RoundTripNs].max(state.flows[Flow::RoundTripNs]);
            for &flow in &Flow::ALL[Flow::MessagesUnhandled as usize..] {
                flows[flow] += state.flows[flow];
            }
            (*peers, flows[Flow::RoundTripNs]) = (*peers + 1, slowest);
        }
        if self.peers.len() < self.rows {
            self.peers.push(state);
        } else if self.peers[self.least].importance() < state.importance() {
            self.peers[self.least] = state;
        } else {
            return;
        }
        if self.peers.len() == self.rows {
            self.least =
                (0..self.rows).min_by_key(|&row| self.peers[row].importance()).unwrap_or(0);
        }
    }
}

/// An empty vector whose room has been written to, so that filling it takes no page fault.
fn faulted_in<T>(capacity: usize) -> Vec<T> {
    let mut room = Vec::with_capacity(capacity);
    black_box(room.spare_capacity_mut()).fill_with(MaybeUninit::zeroed);
    room
}

fn state_of(session: &Session, matching: Matching, io: &Io) -> PeerState {
    let (Session { endpoint, inbox, .. }, mut flows) = (session, Flows::default());
    flows[Flow::MessagesSent] = endpoint.sent;
    flows[Flow::MessagesReceived] = session.counted[0][1];
    flows[Flow::MessagesUnhandled] = endpoint.sent - session.progress().handled;
    flows[Flow::MessagesDeferred] = inbox.waiting() as u64;
    flows[Flow::BacklogBytes] = endpoint.backlog_bytes() as u64;
    flows[Flow::SendsOffered] = session.sends.len() as u64;
    flows[Flow::TransfersArriving] = session.receives.pending() as u64;
    flows[Flow::ReceivesPosted] = matching.receives;
    flows[Flow::UnexpectedMessages] = matching.messages;
    flows[Flow::UnexpectedBytes] = matching.bytes;
    let connection = endpoint.conduit.datagram();
    let deferred = inbox.streams().find(|deferred| deferred.refusal != Refusal::Arriving);
    PeerState {
        peer: endpoint.peer,
        link: endpoint.conduit.link(io),
        is_encrypted: connection.is_some_and(|it| it.is_encrypted()),
        proven_name: session.vitals.as_ref().and_then(|vitals| vitals.proven_name.clone()),
        is_ending: session.ending.is_some(),
        stall_reason: connection.and_then(|connection| connection.describe(&mut flows)),
        flows,
        matching,
        has_arrivals: deferred.is_some() || connection.is_some_and(|it| it.has_ready()),
        deferred: deferred.map(|deferred| (deferred.stream, deferred.refusal)),
        paused: endpoint.conduit.peer_signals().first_paused(),
        is_awaited_to_leave: endpoint.signals().drain == Drain::Leaving,
    }
}
