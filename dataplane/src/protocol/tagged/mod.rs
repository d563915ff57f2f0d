//! Tagged messages: bringing each together with its receive.
//!
//! A call that matches a message whose bytes are with its sender returns a [`Transfer`], for the
//! caller to start with that peer.

mod envelope;
pub mod matching;
mod overflow;
mod requests;
mod unexpected;

use std::collections::HashMap;
use std::sync::Arc;

use self::envelope::DroppedClaims;
pub use self::envelope::{Claim, Envelope, Selector, Status};
use self::matching::{Label, Pattern, Posted};
use self::requests::{Request, Requests, State};
pub use self::unexpected::INLINE;
use self::unexpected::{Body, UnexpectedMessages};
use super::{Context, Event, Operation, Operations, Outcome};
use crate::base::{self, Counter, Failure, Limits, Peer};
use crate::memory::{Buffer, Transfer};
use crate::wire::{Drain, RequestToSend, TagHeader};

pub struct Tagged {
    pub posted: Posted,
    pub unexpected: UnexpectedMessages,
    claimed: HashMap<Operation, Body>,
    dropped_claims: DroppedClaims,
}

impl Tagged {
    pub fn new(limits: &Limits) -> Self {
        let (posted, claimed, dropped_claims) = Default::default();
        Self { posted, unexpected: UnexpectedMessages::new(limits), claimed, dropped_claims }
    }

    /// Gives an eager message to its receive, if one is posted.
    #[inline(always)]
    pub fn match_eager(
        &mut self,
        (source, context): (Peer, u32),
        header: &TagHeader,
        data: &[u8],
        operations: &mut Operations,
    ) -> bool {
        let tag = header.tag.get();
        let Some(operation) = self.posted.take_match(&Label { context, source, tag }) else {
            return false;
        };
        let status = Status { source, tag, immediate: header.immediate.get(), len: data.len() };
        operations.fill(operation, status, data);
        true
    }

    /// Takes in an eager message, unless a cap is reached.
    #[inline]
    pub fn on_eager(
        &mut self,
        (source, context): (Peer, u32),
        header: &TagHeader,
        data: &[u8],
        cx: &mut Context,
    ) -> bool {
        let label = Label { context, source, tag: header.tag.get() };
        self.match_eager((source, context), header, data, &mut cx.operations) || {
            let kept = self.unexpected.keep(label, header.immediate.get(), data);
            kept.map_err(|cap| self.on_refused(cap, cx)).is_ok()
        }
    }

    /// Takes in a request to send from a peer that signals `drain`, unless a cap is reached.
    pub fn on_request(
        &mut self,
        (source, context): (Peer, u32),
        (message, request): (u64, &RequestToSend),
        drain: Drain,
        cx: &mut Context,
    ) -> Option<Option<Transfer>> {
        let (tag, immediate) = (request.envelope.tag.get(), request.envelope.immediate.get());
        let (label, len) = (Label { context, source, tag }, request.len.get() as usize);
        let receive = self.posted.take_match(&label);
        if receive.is_none() {
            self.unexpected.check_count(source).map_err(|cap| self.on_refused(cap, cx)).ok()?;
        }
        let drained_by = Drain::from_bits(request.drained_by.get()).max(Drain::Copies);
        self.unexpected.requests(source).push(Request {
            peer: source,
            message,
            address: request.address.get(),
            len,
            drained_by,
            state: State::AtSender,
        });
        let body = Body::Requested { message, len };
        if let Some(operation) = receive {
            let status = Status { source, tag, immediate, len };
            return Some(self.receive(Some(operation), status, body, &mut cx.operations));
        }
        self.unexpected.insert(label, immediate, body);
        Some((drained_by <= drain).then(|| self.buffer((source, message), cx)).flatten())
    }

    /// Has the bytes of a peer's messages come though no receive has asked, as far as `drain` says and
    /// the cap allows.
    pub fn drain(
        &mut self,
        peer: Peer,
        drain: Drain,
        mut start: impl FnMut(Transfer),
        cx: &mut Context,
    ) {
        while self.unexpected.has_requests(peer)
            && let Some(request) = self.unexpected.requests(peer).next_to_drain(peer, drain)
            && let Some(transfer) = self.buffer(request, cx)
        {
            start(transfer);
        }
    }

    /// Makes room for senders that the caps have held up for long. While there is room, it returns the
    /// transfers of the bytes that they have held back.
    pub fn review_overflow(
        &mut self,
        mut is_alive: impl FnMut(Peer) -> bool,
        cx: &mut Context,
    ) -> Vec<(Peer, Transfer)> {
        let (counters, eager_limit) = (&cx.io.counters, cx.io.limits.eager_limit);
        let traffic = counters.get(Counter::MessagesSent) + counters.get(Counter::MessagesReceived);
        let mut held_back = |it: &mut Requests| it.next_held_back(eager_limit, &mut is_alive);
        let (messages, bytes) = (self.unexpected.len(), self.unexpected.bytes());
        if self.unexpected.is_any_overdue(traffic, |it| held_back(it).is_some())
            && !self.unexpected.overflow.extend(messages, bytes)
        {
            self.report_full("unexpected_overflow", cx);
        }
        let mut transfers = Vec::new();
        if self.unexpected.is_roomy() {
            let senders: Vec<_> =
                self.unexpected.all_requests().filter_map(&mut held_back).collect();
            for (peer, _) in senders {
                while let Some(request) = held_back(self.unexpected.requests(peer))
                    && let Some(transfer) = self.buffer(request, cx)
                {
                    transfers.push((request.0, transfer));
                }
            }
        }
        transfers
    }

    /// Has the bytes of a request come, unless the cap is reached.
    fn buffer(&mut self, (peer, message): (Peer, u64), cx: &mut Context) -> Option<Transfer> {
        let Request { address, len, .. } = *self.unexpected.requests(peer).get(peer, message);
        let room = self.unexpected.lend(peer, len, true);
        let mut room = room.map_err(|cap| self.on_refused(cap, cx)).ok()?;
        room.resize(len, 0);
        self.unexpected.requests(peer).get(peer, message).state = State::Buffering;
        Some(Transfer::new(message, address, len, room.into()))
    }

    /// Gives a receive the oldest waiting message that it takes, if there is one.
    pub fn match_receive(
        &mut self,
        pattern: &Pattern,
        operation: Operation,
        operations: &mut Operations,
    ) -> Option<Option<(Peer, Transfer)>> {
        let (status, body) = self.unexpected.take(pattern)?;
        Some(self.receive(Some(operation), status, body, operations).map(|it| (status.source, it)))
    }

    /// Ends the wait of a message, for a receive or to discard it.
    #[inline]
    fn receive(
        &mut self,
        operation: Option<Operation>,
        status: Status,
        body: Body,
        operations: &mut Operations,
    ) -> Option<Transfer> {
        let receive = operation.map(|operation| (operation, status));
        match body {
            Body::Inline { len, bytes } => {
                operations.fill(operation?, status, &bytes[..len.into()])
            }
            Body::Copied(bytes) => self.forward(status.source, bytes, receive, operations),
            Body::Requested { message, .. } => {
                return self.receive_requested(status.source, message, receive, operations);
            }
        }
        None
    }

    #[inline(never)]
    fn receive_requested(
        &mut self,
        peer: Peer,
        message: u64,
        receive: Option<(Operation, Status)>,
        operations: &mut Operations,
    ) -> Option<Transfer> {
        let requests = self.unexpected.requests(peer);
        let request = requests.get(peer, message);
        let buffer = receive.map(|(operation, _)| operations.set_moving(operation));
        match std::mem::replace(&mut request.state, State::Forwarding(receive)) {
            State::AtSender => {
                request.state = State::Receiving(receive);
                let buffer = buffer.map(std::mem::take).unwrap_or_default();
                let len = request.len.min(buffer.len());
                return Some(Transfer::new(message, request.address, len, buffer));
            }
            State::Buffered(bytes) => {
                requests.remove(peer, message);
                self.forward(peer, bytes, receive, operations);
            }
            _ => {}
        }
        None
    }

    /// Empties a vector of ours into a receive.
    fn forward(
        &mut self,
        peer: Peer,
        bytes: Vec<u8>,
        receive: Option<(Operation, Status)>,
        operations: &mut Operations,
    ) {
        if let Some((operation, status)) = receive {
            operations.fill(operation, status, &bytes);
        }
        self.unexpected.give_back(peer, bytes.len(), bytes);
    }

    pub fn on_landed(&mut self, peer: Peer, transfer: Transfer, operations: &mut Operations) {
        let requests = self.unexpected.requests(peer);
        if let state @ State::Buffering = &mut requests.get(peer, transfer.message).state {
            return *state = State::Buffered(transfer.buffer.into_vec());
        }
        match requests.remove(peer, transfer.message).state {
            State::Forwarding(receive) => {
                self.forward(peer, transfer.buffer.into_vec(), receive, operations);
            }
            State::Receiving(Some((operation, status))) => {
                let is_whole = transfer.len == status.len;
                let outcome = if is_whole { Outcome::Received } else { Outcome::Truncated };
                operations.complete_with(operation, transfer.buffer, outcome(status));
            }
            _ => {}
        }
    }

    /// A transfer will not land. Returns the receive that had given it its buffer, or else fails the one
    /// that waited for it.
    pub fn on_cancelled(
        &mut self,
        (peer, message): (Peer, u64),
        failure: &Failure,
        operations: &mut Operations,
    ) -> Option<Operation> {
        let requests = self.unexpected.requests(peer);
        let Request { len, state, .. } = requests.get(peer, message);
        let (len, state) = (*len, std::mem::replace(state, State::AtSender));
        if !matches!(state, State::Buffering) {
            requests.remove(peer, message);
        }
        match state {
            State::Receiving(receive) => return receive.map(|(operation, _)| operation),
            State::Forwarding(Some((operation, _))) => {
                operations.complete(operation, Outcome::Failed(failure.clone()));
            }
            _ => {}
        }
        self.unexpected.give_back(peer, len, Vec::new());
        None
    }

    pub fn claim(&mut self, selector: Selector, operations: &mut Operations) -> Option<Claim> {
        let (status, body) = self.unexpected.take(&selector.0)?;
        let operation = operations.start_moving(0);
        self.claimed.insert(operation, body);
        Some(Claim { operation, status, dropped: Some(self.dropped_claims.clone()) })
    }

    pub fn has_made(&self, claim: &Claim) -> bool {
        claim.dropped.as_ref().is_some_and(|dropped| Arc::ptr_eq(dropped, &self.dropped_claims))
    }

    /// For a claim that this [has made](Self::has_made).
    pub fn receive_claimed(
        &mut self,
        mut claim: Claim,
        buffer: Buffer,
        operations: &mut Operations,
    ) -> (Operation, Option<Transfer>) {
        claim.dropped = None;
        let Claim { operation, status, .. } = claim;
        let body = self.claimed.remove(&operation).expect("a claim ends once");
        operations.set_user_data(operation, buffer.user_data);
        *operations.set_moving(operation) = buffer;
        (operation, self.receive(Some(operation), status, body, operations))
    }

    /// Lets go of a message whose claim was dropped, if there is one. It has no completion.
    pub fn discard_dropped_claim(
        &mut self,
        operations: &mut Operations,
    ) -> Option<(Peer, Option<Transfer>)> {
        let (operation, status) = self.dropped_claims.pop()?;
        operations.remove(operation);
        let body = self.claimed.remove(&operation).expect("a claim ends once");
        Some((status.source, self.receive(None, status, body, operations)))
    }

    /// Completes a receive as cancelled, if nothing has matched it yet.
    pub fn cancel(&mut self, operation: Operation, operations: &mut Operations) -> bool {
        let is_posted = operations.is_posted(operation);
        if is_posted {
            self.posted.remove(operation);
            operations.complete(operation, Outcome::Cancelled);
        }
        is_posted
    }

    /// Ends the receives that name `peer`.
    pub fn fail_receives(&mut self, peer: Peer, failure: &Failure, operations: &mut Operations) {
        for operation in self.posted.take_from(peer) {
            operations.complete(operation, Outcome::Failed(failure.clone()));
        }
    }

    #[cold]
    fn on_refused(&mut self, cap: &'static str, cx: &mut Context) {
        if !self.unexpected.overflow.is_allowed() {
            self.report_full(cap, cx);
        }
    }

    fn report_full(&mut self, setting: &'static str, cx: &mut Context) {
        if self.unexpected.reported_full.replace(setting).is_none()
            && let Some((heaviest, count)) = self.note_heaviest(cx)
        {
            cx.announce(Event::UnexpectedFull { heaviest, setting });
            cx.io.control.request(base::Request::Notice(format!(
                "tagged messages that no receive matches have reached the {setting} cap, so their \
                 senders wait; {heaviest} has the most, {count}; post receives, or raise {setting}"
            )));
        }
    }

    pub fn note_heaviest(&self, cx: &Context) -> Option<(Peer, usize)> {
        let (peer, count) = self.unexpected.heaviest()?;
        cx.io.counters.set(Counter::UnexpectedHeaviestPeer, peer.index() as u64);
        Some((peer, count))
    }
}
