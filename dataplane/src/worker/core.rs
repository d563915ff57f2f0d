//! A worker's state, and the program's calls on it apart from sending.

use super::coalescing::Coalescer;
use super::dials::Dials;
use super::peers::{InactivePeer, Peers};
use super::session::{Progress, Session};
use super::slot::Claimed;
use super::{Sender, datagrams, lifecycle};
use crate::base::{Cause, Counter, Failure, Peer, Request, new_failure};
use crate::conduit::Io;
use crate::link::LinkKind;
use crate::memory::{Buffer, Transfer};
use crate::multicast::Groups;
use crate::protocol::tagged::Tagged;
use crate::protocol::tagged::matching::Pattern;
use crate::protocol::{
    Claim, Completion, Context, Event, Operation, Outcome, Refusal, Rejected, Selector, SendError,
    Status,
};
use crate::wire::Drain;

/// All that a caller who waits on a peer needs to know.
#[derive(Default)]
pub struct PeerStatus {
    /// Set once data has been there and back, until the connection ends.
    pub link: Option<LinkKind>,
    pub is_encrypted: bool,
    pub progress: Progress,
    /// The messages up to this number are handled, and the peer has the bytes of those that we copied.
    pub flushed: u64,
    /// Whether everything accepted has left this process, so that the peer can do without us.
    pub is_delivered: bool,
    /// Whether the peer is waiting to close the connection itself.
    pub is_closing: bool,
    /// Whether the bytes of a large message are on their way, in either direction.
    pub is_moving: bool,
    /// Why the peer takes nothing more.
    pub failure: Option<Failure>,
    pub was_up: bool,
    /// False for a handle of another worker's, or one whose slot has been reused.
    pub is_known: bool,
}

pub struct Core {
    /// Declared, and so dropped, before the buffers that it has registered.
    pub cx: Context,
    pub peers: Peers,
    pub tagged: Tagged,
    pub groups: Groups,
    pub dials: Dials,
    /// Peers with work for each poll: transfers, waiting messages or a backlog.
    pub(super) busy: Vec<Peer>,
    /// Peers whose connection has ended, and whose last messages are being delivered.
    pub(super) ending: Vec<Peer>,
    /// What a handler that puts its message back has run into.
    pub(super) refusal: Refusal,
    /// A peer whose session is known to be named, or nobody.
    pub(super) last_named: Peer,
    /// Whether the program may be writing a message that is already queued.
    pub(super) is_filling: bool,
    pub(super) slot: Claimed,
    pub(super) coalescer: Option<Box<Coalescer>>,
}

impl Core {
    pub(super) fn new(io: Io) -> Self {
        Self {
            tagged: Tagged::new(&io.limits),
            cx: Context::new(io),
            peers: Peers::default(),
            groups: Groups::default(),
            dials: Dials::default(),
            busy: Vec::with_capacity(64),
            ending: Vec::new(),
            refusal: Refusal::default(),
            last_named: Peer::NOBODY,
            is_filling: false,
            slot: Claimed::default(),
            coalescer: None,
        }
    }

    #[inline(always)]
    pub fn sender(&mut self) -> Sender<'_> {
        Sender::new(self, false)
    }

    /// Ends a batch, and sends what it has left in packets that are not full.
    #[inline]
    pub(super) fn uncork(&mut self) {
        self.cx.io.network.corked = false;
        datagrams::service_urgent(self);
        if self.groups.is_used() {
            self.groups.uncork();
        }
    }

    /// The peer's session, for which the handshake is started if there is none yet.
    pub(super) fn contact(&mut self, peer: Peer) -> Result<(&mut Session, &mut Context), Failure> {
        self.peers.failure(peer).map_or(Ok(()), Err)?;
        self.wake(peer);
        let make = || {
            self.cx.io.control.request(Request::Contact { peer });
            Session::new(peer)
        };
        Ok((self.peers.open(peer, make).expect("just checked"), &mut self.cx))
    }

    /// Gives the peer its session back, if it is dormant.
    #[inline]
    pub fn wake(&mut self, peer: Peer) {
        if self.peers.session(peer).is_none() {
            lifecycle::wake(self, peer);
        }
    }

    /// Has each poll look at `peer`, if there is something to do for it, until there is not.
    pub(super) fn schedule(&mut self, peer: Peer) {
        if let Some(session) = self.peers.session(peer)
            && !session.is_busy
            && session.has_work(&self.cx)
        {
            session.is_busy = true;
            self.busy.push(peer);
            self.cx.io.wake_at = 0;
        }
    }

    pub(super) fn announce_unless_ended(&mut self, peer: Peer, event: Event) {
        if self.peers.failure(peer).is_none() {
            self.cx.announce(event);
        }
    }

    pub fn status(&mut self, peer: Peer) -> PeerStatus {
        let failure = self.peers.failure(peer);
        let Some(session) = self.peers.session(peer) else {
            let known = PeerStatus { is_known: true, is_delivered: true, ..PeerStatus::default() };
            return match self.peers.inactive(peer) {
                Some(InactivePeer::Dormant(connection)) => PeerStatus {
                    link: connection.link(&self.cx.io),
                    is_encrypted: connection.is_encrypted(),
                    progress: Progress {
                        sent: connection.messages()[0],
                        handled: connection.messages()[0],
                    },
                    flushed: connection.messages()[0],
                    was_up: true,
                    ..known
                },
                Some(&InactivePeer::Ended { progress, was_up, is_delivered, .. }) => PeerStatus {
                    progress,
                    flushed: progress.handled,
                    is_delivered,
                    failure,
                    was_up,
                    ..known
                },
                Some(InactivePeer::Known) => known,
                None => PeerStatus { failure, ..PeerStatus::default() },
            };
        };
        // Before the progress, which is final once the peer says that it is leaving.
        let drain = session.endpoint.conduit.peer_signals().drain;
        let has_left = drain == Drain::Leaving && session.sends.is_empty();
        let failure = failure.or_else(|| has_left.then(|| session.endpoint.left()));
        let (conduit, progress) = (&session.endpoint.conduit, session.progress());
        PeerStatus {
            link: conduit
                .link(&self.cx.io)
                .filter(|_| conduit.is_proven() && session.ending.is_none()),
            is_encrypted: conduit.datagram().is_some_and(|it| it.is_encrypted()),
            progress,
            flushed: progress
                .handled
                .min(session.sends.first_tagged_copy().map_or(u64::MAX, |it| it - 1)),
            is_delivered: !session.has_lost()
                && if failure.is_some() {
                    progress.handled == progress.sent
                } else {
                    session.is_settled()
                },
            is_closing: drain >= Drain::Closing,
            is_moving: session.sends.has_work()
                || session.receives.is_moving()
                || session.rma.as_ref().is_some_and(|it| !it.is_settled()),
            failure,
            was_up: session.is_up || conduit.is_proven(),
            is_known: true,
        }
    }

    /// Keeps asking `peer` how far it has come, and to take the bytes of the messages that `drain` names.
    pub fn inquire(&mut self, peer: Peer, drain: Drain) {
        let Some(session) = self.peers.session(peer).filter(|it| it.ending.is_none()) else {
            return;
        };
        if drain > Drain::Copies || session.sends.has_copies() {
            session
                .endpoint
                .signal(&mut self.cx.io, |signals| signals.drain = drain.max(signals.drain));
        }
        if let Some(connection) = session.endpoint.conduit.datagram_mut() {
            connection.inquire(&mut self.cx.io);
        }
    }

    /// The port of each of the peer's rails, and whether that rail is up.
    pub fn rails(&mut self, peer: Peer) -> Vec<(usize, bool)> {
        if let Some(InactivePeer::Dormant(connection)) = self.peers.inactive(peer) {
            return connection.rails().collect();
        }
        self.peers.connection(peer).map(|it| it.rails().collect()).unwrap_or_default()
    }

    /// Brings what a send to `peer` needs into the caches. Does nothing unless it is connected.
    #[inline]
    pub fn keep_warm(&mut self, peer: Peer) {
        self.wake(peer);
        if let Some(session) = self.peers.session(peer).filter(|it| it.ending.is_none()) {
            std::hint::black_box((session.endpoint.sent, self.cx.io.limits.eager_limit));
            session.endpoint.conduit.keep_warm(&mut self.cx.io);
        }
    }

    #[inline(always)]
    pub fn post_receive(
        &mut self,
        selector: Selector,
        buffer: Buffer,
    ) -> Result<Operation, Rejected> {
        let operation = match self.cx.operations.post(buffer) {
            Ok(operation) => operation,
            Err(buffer) => return Err(self.cx.busy().rejecting(buffer)),
        };
        let Pattern { context, source, tag, ignore } = selector.0;
        if self.tagged.unexpected.is_empty() && self.await_from(source) {
            self.tagged.posted.insert(selector.0, operation);
        } else {
            // In registers: a pattern passed through memory is read back too soon to be forwarded.
            self.match_receive(operation, context, source, tag, ignore);
        }
        Ok(operation)
    }

    /// Notes that a receive waits on `source`, so that its failure will be noticed. False if it has no
    /// session, or can deliver no more.
    #[inline(always)]
    fn await_from(&mut self, source: Peer) -> bool {
        source == self.last_named || self.name(source)
    }

    #[inline(never)]
    fn name(&mut self, source: Peer) -> bool {
        let is_named = source == Peer::NOBODY
            || self.peers.session(source).is_some_and(|session| {
                session.is_named |= !session.ending.as_ref().is_some_and(|it| it.is_announced);
                session.is_named
            });
        self.last_named = if is_named { source } else { Peer::NOBODY };
        is_named
    }

    #[inline(never)]
    fn match_receive(
        &mut self,
        operation: Operation,
        context: u32,
        source: Peer,
        tag: u64,
        ignore: u64,
    ) {
        let pattern = Pattern { context, source, tag, ignore };
        if let Some(transfer) =
            self.tagged.match_receive(&pattern, operation, &mut self.cx.operations)
        {
            return transfer.into_iter().for_each(|(peer, it)| self.start_transfer(peer, it));
        }
        if !self.await_from(source) {
            match self.contact(source) {
                Ok((session, _)) => session.is_named = true,
                Err(failure) => {
                    return self.cx.operations.complete(operation, Outcome::Failed(failure));
                }
            }
        }
        self.tagged.posted.insert(pattern, operation);
    }

    /// Has the bytes of a tagged message come, or fails its receive if they no longer can.
    #[inline(never)]
    pub(super) fn start_transfer(&mut self, peer: Peer, transfer: Transfer) {
        let failure = match self.contact(peer) {
            Ok((session, _)) if !session.receives.is_cancelled() => {
                session.receives.start_tagged(transfer);
                return self.schedule(peer);
            }
            Ok(_) => lifecycle::dropped(Cause::Closed),
            Err(failure) => failure,
        };
        let operations = &mut self.cx.operations;
        if let Some(receive) =
            self.tagged.on_cancelled((peer, transfer.message), &failure, operations)
        {
            operations.fail(receive, transfer.buffer, &failure);
        }
    }

    #[inline(always)]
    pub fn try_receive(&mut self, selector: Selector, room: &mut [u8]) -> Option<Status> {
        self.tagged.unexpected.take_into(&selector.0, room)
    }

    pub fn probe(&mut self, selector: Selector) -> Option<Status> {
        self.tagged.unexpected.probe(&selector.0)
    }

    pub fn claim(&mut self, selector: Selector) -> Option<Claim> {
        self.cx
            .operations
            .has_room()
            .then(|| self.tagged.claim(selector, &mut self.cx.operations))?
    }

    pub fn receive_claimed(&mut self, claim: Claim, buffer: Buffer) -> Result<Operation, Rejected> {
        if !self.tagged.has_made(&claim) {
            let text = "the claim was another worker's, and is discarded; receive a claim where it was made";
            return Err(SendError::from(new_failure(Cause::Closed, text)).rejecting(buffer));
        }
        let source = claim.status().source;
        let (operation, transfer) =
            self.tagged.receive_claimed(claim, buffer, &mut self.cx.operations);
        transfer.into_iter().for_each(|transfer| self.start_transfer(source, transfer));
        Ok(operation)
    }

    pub fn cancel(&mut self, operation: Operation) -> bool {
        self.tagged.cancel(operation, &mut self.cx.operations)
    }

    /// Ends a failed receive whose sender may yet write to it, for a caller that does not want its vector back.
    pub fn forfeit(&mut self, operation: Operation) -> Option<Failure> {
        self.cx.quarantine.forfeit(operation, &mut self.cx.operations)
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.cx.operations.next_completion()
    }

    #[inline(always)]
    pub fn completion_of(&mut self, operation: Operation) -> Option<Completion> {
        self.cx.operations.completion_of(operation)
    }

    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        self.cx.events.pop()
    }

    /// The groups, for a change after which the next poll must serve them.
    pub fn change_groups(&mut self) -> &mut Groups {
        self.cx.io.wake_at = 0;
        &mut self.groups
    }

    /// Does a bounded amount of work for publishers and subscribers, and returns how much.
    #[inline(never)]
    pub fn serve_groups(&mut self, is_rung: bool) -> usize {
        let (events, io) = (&mut self.cx.events, &self.cx.io);
        self.groups.serve(io.now, is_rung, &*io.control, |publisher, news| {
            events.push(Event::of_publisher(publisher, news), &io.counters);
        })
    }

    pub fn update_gauges(&self) {
        let (counters, unexpected) = (&self.cx.io.counters, &self.tagged.unexpected);
        counters.set(Counter::UnexpectedMessages, unexpected.len() as u64);
        counters.set(Counter::UnexpectedBytes, unexpected.bytes() as u64);
    }

    /// Whether a poll has more to do than read rings and ports.
    pub fn has_chores(&self) -> bool {
        let network = &self.cx.io.network;
        self.busy.len() + self.ending.len() + network.timed.len() + network.urgent.len() != 0
    }
}
