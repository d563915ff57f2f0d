//! All that a worker keeps for a peer that is in use: one of each protocol's per-peer parts.

use std::sync::Arc;

use zerocopy::FromBytes;

use crate::base::{Counter, Dial, Failure, Flow, Nanos, Peer, Vitals};
use crate::conduit::{Conduit, Io};
use crate::memory::Mover;
use crate::protocol::rendezvous::{RendezvousReceives, RendezvousSends};
use crate::protocol::rma::{Rma, Via};
use crate::protocol::tagged::Tagged;
use crate::protocol::{Context, Endpoint, Event, Inbox, SharedPools};
use crate::wire::{ChunkHeader, ClearToSend, Done, Drain, Kind, Record};

/// Bytes read from a side ring in one poll.
const SIDE_RING_BUDGET: usize = 64 << 10;

/// How far the messages to a peer have come. They are numbered from 1, on all channels together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Progress {
    /// The number of the last message that was accepted.
    pub sent: u64,
    /// All messages up to this number have been handed to the peer's program, or wait there for
    /// a match.
    pub handled: u64,
}

/// A connection that is over, and whose last messages are being delivered.
pub struct Ending {
    pub failure: Failure,
    /// What the peer said, as it left, that it had handled.
    pub last_word: u64,
    /// Since when the program, though it polls, has left messages waiting.
    pub stuck_since: Option<Nanos>,
    /// Whether the program has had its `Down`.
    pub is_announced: bool,
}

/// The peer broke the protocol, by sending this.
pub struct Violation(pub String);

impl From<&str> for Violation {
    #[cold]
    fn from(what: &str) -> Self {
        Self(what.into())
    }
}

pub struct Session {
    pub endpoint: Endpoint,
    pub inbox: Inbox,
    pub sends: RendezvousSends,
    pub receives: RendezvousReceives,
    pub mover: Mover,
    /// These two are made when they are first used.
    pub rma: Option<Box<Rma>>,
    pub pools: Option<Box<SharedPools>>,
    pub ending: Option<Ending>,
    /// Whether a posted receive may name the peer. Keeping an exact count would slow every match.
    pub is_named: bool,
    pub is_up: bool,
    /// Whether the session is in the list of those with work for each poll.
    pub is_busy: bool,
    /// How many messages sent and handed over are in the worker's counters, and in the link's totals.
    pub counted: [[u64; 2]; 2],
    /// What the control thread judges the peer by, once it is connected.
    pub vitals: Option<Arc<Vitals>>,
    /// Where the peer stands in the list of those that are awake.
    pub place: usize,
    /// The dial that has made it, and the place in that one's list of the address that answered.
    pub dial: Option<(Dial, usize)>,
}

impl Session {
    pub fn new(peer: Peer) -> Box<Self> {
        let (inbox, sends, receives, mover, counted) = Default::default();
        Box::new(Self {
            endpoint: Endpoint::new(peer),
            inbox,
            sends,
            receives,
            mover,
            rma: None,
            pools: None,
            ending: None,
            is_named: false,
            is_up: false,
            is_busy: false,
            counted,
            vitals: None,
            place: 0,
            dial: None,
        })
    }

    /// The peer's accesses and ours, and what they need.
    #[inline]
    pub fn rma<'a>(&'a mut self, cx: &'a mut Context) -> (&'a mut Rma, Via<'a>) {
        let via = Via { endpoint: &mut self.endpoint, mover: &mut self.mover, cx };
        (self.rma.get_or_insert_default(), via)
    }

    pub fn progress(&self) -> Progress {
        let last_word = self.ending.as_ref().map_or(0, |ending| ending.last_word);
        let most = self.sends.most_handled.unwrap_or(u64::MAX).min(self.endpoint.sent);
        let handled = self.endpoint.conduit.confirmed().max(last_word).min(most);
        Progress { sent: self.endpoint.sent, handled }
    }

    /// Whether no message or access that was accepted needs this worker any more.
    pub fn is_settled(&self) -> bool {
        self.endpoint.is_drained()
            && self.sends.is_empty()
            && !self.receives.owes_answers()
            && self.rma.as_ref().is_none_or(|it| it.is_settled())
    }

    /// Whether a message or an access that was accepted has been given up.
    pub fn has_lost(&self) -> bool {
        self.sends.most_handled.is_some() || self.rma.as_ref().is_some_and(|it| it.origin.has_lost)
    }

    /// Whether a poll would find something to do or to look for.
    pub fn has_work(&self, cx: &Context) -> bool {
        let conduit = &self.endpoint.conduit;
        let has_arrivals = !self.inbox.is_plain() && self.inbox.waiting() != 0
            || conduit.datagram().is_some_and(|connection| connection.has_ready());
        // Nothing calls a worker to a side ring.
        let reads_answers = matches!(conduit, Conduit::Ring(_)) && !self.sends.is_empty();
        let transfers = reads_answers
            || self.sends.has_work()
            || !self.receives.is_empty()
            || cx.reads.is_busy(self.endpoint.peer);
        let has_backlog = (self.endpoint.backlog_bytes() != 0 || self.has_one_sided_work())
            && !matches!(conduit, Conduit::Connecting);
        has_arrivals || self.ending.is_none() && (transfers || has_backlog)
    }

    pub fn has_one_sided_work(&self) -> bool {
        self.rma.as_ref().is_some_and(|it| it.has_work())
            || self.pools.as_ref().is_some_and(|it| it.has_work())
    }

    /// Moves the backlog and every transfer on by one bounded step.
    pub fn advance(&mut self, tagged: &mut Tagged, cx: &mut Context) -> Result<usize, Violation> {
        if self.ending.is_some() {
            return Ok(0);
        }
        let mut work = self.read_side_ring(tagged, cx)?;
        let Self { endpoint, sends, receives, mover, rma, pools, .. } = self;
        work += endpoint.send_backlog(cx);
        work += receives.advance(mover, tagged, endpoint, cx) + sends.advance(mover, endpoint, cx);
        work += rma.as_mut().map_or(0, |it| it.advance(&mut Via { endpoint, mover, cx }));
        work += pools.as_mut().map_or(0, |it| it.advance(endpoint, &mut cx.io));
        let bytes_of = |id| sends.bytes_of(id).or_else(|| rma.as_ref()?.bytes_of(id));
        Ok(work + cx.reads.advance(endpoint.peer, bytes_of, &mut endpoint.conduit, &mut cx.io))
    }

    /// Reads all that the side ring can hold, since that may complete sends which are about to fail.
    pub fn read_last_answers(
        &mut self,
        tagged: &mut Tagged,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        (0..4).try_for_each(|_| self.read_side_ring(tagged, cx).map(drop))
    }

    fn read_side_ring(
        &mut self,
        tagged: &mut Tagged,
        cx: &mut Context,
    ) -> Result<usize, Violation> {
        let Some(rings) = self.endpoint.conduit.rings() else { return Ok(0) };
        let Some(mut ring) = rings.side_in.take_if(|ring| ring.peek().is_some()) else {
            return Ok(0);
        };
        let mut outcome = Ok(());
        let read = ring.read(SIDE_RING_BUDGET, |record| {
            outcome = self.on_side_record(record, false, tagged, cx);
            outcome.is_ok()
        });
        self.endpoint.conduit.rings().expect("it was found above").side_in = Some(ring);
        outcome.and(read.map_err(|_| "a ring that holds no record".into()))
    }

    #[inline]
    pub fn on_side_record(
        &mut self,
        record: Record,
        was_resent: bool,
        tagged: &mut Tagged,
        cx: &mut Context,
    ) -> Result<(), Violation> {
        let (endpoint, body) = (&mut self.endpoint, record.body);
        let is_allowed = match record.header.kind() {
            Kind::CHUNK => {
                self.mover.absence.on_chunk(cx.io.now);
                ChunkHeader::read_from_prefix(body)
                    .is_ok_and(|chunk| self.receives.on_chunk(chunk, was_resent, &self.mover))
            }
            Kind::CLEAR_TO_SEND => ClearToSend::read_from_bytes(body)
                .is_ok_and(|it| self.sends.on_clear_to_send(it, self.mover.can_help(&cx.io))),
            Kind::DONE => Done::read_from_bytes(body)
                .is_ok_and(|done| self.sends.on_done(done.message.get(), endpoint, cx)),
            Kind::SIGNALS => {
                let connection = endpoint.conduit.datagram_mut();
                let is_sound = connection.is_some_and(|it| it.on_signals(body));
                self.heed_signals(tagged, cx)?;
                is_sound
            }
            _ => cx.reads.on_record(endpoint.peer, record, &endpoint.conduit, &cx.io).is_some(),
        };
        if is_allowed { Ok(()) } else { Err("a part of a transfer that is not under way".into()) }
    }

    /// Does what the peer's signals ask for.
    pub fn heed_signals(&mut self, tagged: &mut Tagged, cx: &mut Context) -> Result<(), Violation> {
        if self.ending.is_some() {
            return Ok(());
        }
        let drain = self.endpoint.review().drain;
        if drain == Drain::Leaving && !self.sends.is_empty() {
            self.read_last_answers(tagged, cx)?;
            self.sends.fail(self.endpoint.peer, &self.endpoint.left(), cx);
        }
        if !self.receives.is_cancelled() {
            tagged.drain(self.endpoint.peer, drain, |it| self.receives.start_tagged(it), cx);
        }
        Ok(())
    }

    /// Tells the peer whether to send only the headers of tagged messages.
    #[inline]
    pub fn review_headers_only(&mut self, tagged: &mut Tagged, cx: &mut Context) {
        let is_on = self.endpoint.signals().headers_only;
        let wanted = tagged.unexpected.wants_headers_only(self.endpoint.peer, is_on);
        if wanted != is_on && self.ending.is_none() {
            self.endpoint.signal(&mut cx.io, |signals| signals.headers_only = wanted);
            wanted.then(|| tagged.note_heaviest(cx));
        }
    }

    /// Gives up the messages that are on their way in, and with `discards` those that have arrived.
    pub fn stop_receiving(
        &mut self,
        failure: &Failure,
        discards: bool,
        tagged: &mut Tagged,
        cx: &mut Context,
    ) {
        self.receives.cancel(failure, (&self.mover, tagged), &self.endpoint, cx);
        if discards {
            self.count(&mut cx.io);
            self.inbox.discard(cx);
            self.receives.discard(cx);
        }
    }

    pub fn up(&self) -> Event {
        let name = self.vitals.as_ref().and_then(|vitals| vitals.proven_name.clone());
        let (dial, address) = self.dial.unzip();
        Event::Up { peer: self.endpoint.peer, name, dial, address }
    }

    /// Lets the peer see how many of its messages have been handled.
    pub fn report_handled(&mut self) {
        self.endpoint.conduit.report_handled(self.inbox.handled());
    }

    /// Adds the traffic since the last call to the worker's counters and the link's totals.
    pub fn count(&mut self, io: &mut Io) {
        let handed = self.inbox.received - self.inbox.waiting() as u64;
        let now = [
            self.endpoint.sent,
            if self.inbox.is_discarding { self.counted[0][1] } else { handed },
        ];
        let [sent, received] = std::mem::replace(&mut self.counted[0], now);
        io.counters.add(Counter::MessagesSent, now[0] - sent);
        io.counters.add(Counter::MessagesReceived, now[1] - received);
        if let Some(connection) = self.endpoint.conduit.datagram_mut() {
            connection.count_packets(io);
        }
        if let Some(link) = self.endpoint.conduit.link(io) {
            let [sent, received] = std::mem::replace(&mut self.counted[1], now);
            io.totals[link as usize][Flow::MessagesSent] += now[0] - sent;
            io.totals[link as usize][Flow::MessagesReceived] += now[1] - received;
        }
    }

    /// Writes down what the control thread judges the peer by.
    pub fn record_vitals(&mut self, io: &mut Io) {
        let Progress { sent, handled } = self.progress();
        let is_awaited = handled < sent || self.is_named || !self.is_settled() || self.receives.pending() != 0
            // An access in place would go on succeeding after the peer's death.
            || self.rma.as_ref().is_some_and(|it| !it.origin.mappings.is_empty())
            || self.pools.as_ref().is_some_and(|it| it.is_awaiting());
        let Some(vitals) = &self.vitals else { return };
        let Some(connection) = self.endpoint.conduit.datagram_mut() else {
            return vitals.record(self.inbox.received + handled, handled, is_awaited, None);
        };
        let (heard, progress) = connection.signs_of_life();
        vitals.record(
            heard,
            progress,
            is_awaited || !connection.is_proven(),
            connection.blockage(),
        );
        vitals.set_moving(connection.is_moving());
        if vitals.take_check() && self.ending.is_none() {
            connection.check_rails(io);
        }
    }
}
