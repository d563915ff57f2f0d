//! Our accesses to one peer's regions, in the order of their calls.

use std::collections::VecDeque;

use zerocopy::FromBytes;

use super::access::{Access, Action, Kept, admit, notify};
use super::bulk::{Bulk, Step};
use super::{Denial, DenialReason, MAX_AWAITED, MAX_REQUESTS, RegionKey, Remote, Via};
use crate::base::{Counter, Failure, Peer};
use crate::conduit::Conduit;
use crate::memory::{Buffer, Mappings, Reach, Span};
use crate::protocol::{Context, Operation, Outcome, Rejected};
use crate::wire::{AccessDenial, FileOffer, Kind, Record};

/// Accesses that may wait for one peer, and bytes copied for them, past which there is back-pressure.
const MAX_QUEUED: usize = 1 << 14;
const MAX_COPIED: usize = 4 << 20;
/// Bytes that one poll asks for or copies.
const BURST: usize = 128 << 10;
/// Bytes that may be awaited through a ring. More would only wait in a copy at the target.
const AWAITED_LOCALLY: usize = 128 << 10;

/// For each peer, the first bad end of an access without a completion, until a flush reports it.
#[derive(Default)]
pub struct Unreported(Vec<(Peer, Outcome)>);

impl Unreported {
    #[cold]
    fn add(&mut self, peer: Peer, outcome: Outcome) {
        // A peer whose slot has been reused can no longer be flushed.
        match self.0.iter_mut().find(|it| it.0.index() == peer.index()) {
            Some(entry) if entry.0 == peer => {}
            Some(entry) => *entry = (peer, outcome),
            None => self.0.push((peer, outcome)),
        }
    }

    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&mut self, peer: Peer) -> Outcome {
        let place = self.0.iter().position(|it| it.0 == peer);
        place.map_or(Outcome::Accessed, |place| self.0.swap_remove(place).1)
    }

    pub fn pop(&mut self) -> Option<Outcome> {
        Some(self.0.pop()?.1)
    }
}

#[derive(Default)]
pub struct Origin {
    /// How many requests have been sent, and how many answered.
    requested: u64,
    answered: u64,
    queue: VecDeque<Access>,
    pub mappings: Mappings,
    /// The place in the queue of the first access that has something to send.
    next: usize,
    /// How far that one has come, if it is large.
    bulk: Option<Bulk>,
    awaited_bytes: usize,
    copied_bytes: usize,
    /// Whether a peer on this host could not copy directly, and so never will.
    is_indirect: bool,
    /// Set when accesses have been given up. Later answers mean nothing.
    has_given_up: bool,
    /// Whether one of those was to change something.
    pub has_lost: bool,
}

impl Origin {
    /// Whether every access has taken effect or been denied.
    #[inline(always)]
    pub fn is_settled(&self) -> bool {
        self.requested == self.answered && self.queue.is_empty()
    }

    pub fn has_work(&self) -> bool {
        self.next < self.queue.len() || self.mappings.is_opening()
    }

    pub fn is_moving(&self) -> bool {
        self.bulk.is_some()
    }

    /// Whether a request that is unanswered belongs to no access in the queue, and so has no completion.
    fn has_unlisted(&self) -> bool {
        let unanswered =
            |it: &Access| it.requests.end.saturating_sub(it.requests.start.max(self.answered));
        self.queue.iter().map(unanswered).sum::<u64>() < self.requested - self.answered
    }

    /// Whether an access that has not ended is to change something at the target.
    pub fn has_changes(&self) -> bool {
        self.has_unlisted() || self.queue.iter().any(Access::is_change)
    }

    /// Whether an access reads or writes memory that the program has lent.
    pub fn has_loans(&self) -> bool {
        self.queue.iter().any(|access| access.is_lent)
    }

    pub fn lent(&self) -> Option<&[u8]> {
        matches!(self.bulk, Some(Bulk::Pulled))
            .then(|| self.queue[self.next].buffer.contiguous())?
    }

    /// Where an access can be done at once, in a region that is mapped here.
    #[inline(always)]
    pub fn in_place(&self, at: Remote, action: Action, len: usize) -> Option<Span<'_>> {
        (self.is_settled() && at.notice.is_none())
            .then(|| action.in_place(at, len, &self.mappings))?
    }

    /// Accepts an access of `len` bytes, and gives its operation if it `completes`.
    #[inline]
    pub fn submit(
        &mut self,
        (at, action, len): (Remote, Action, usize),
        (mut buffer, completes): (Buffer, bool),
        via: &mut Via,
    ) -> Result<Option<Operation>, Rejected> {
        let is_full = self.queue.len() >= MAX_QUEUED || self.copied_bytes >= MAX_COPIED;
        if is_full || completes && !via.cx.operations.has_room() {
            return Err(via.cx.busy().rejecting(buffer));
        }
        if let Err(error) = admit(at, via) {
            return Err(error.rejecting(buffer));
        }
        let (first, is_connected) =
            (self.requested, !matches!(via.endpoint.conduit, Conduit::Connecting));
        let (mut is_sent, mut has_taken_effect) = (false, false);
        if let Some(span) = action.in_place(at, len, &self.mappings) {
            if self.is_settled() {
                action.perform(span, &mut buffer);
                via.cx.io.counters.bump(Counter::AccessesMapped);
                (is_sent, has_taken_effect) = (true, true);
            }
        } else if is_connected
            && self.next == self.queue.len()
            && len <= action.piece(len, via.endpoint)
        {
            let awaited = if action.fetches(&buffer) { len } else { 0 };
            if !(self.has_window(via)
                && action.request((at, &buffer), [0, len, len], via.endpoint, &mut via.cx.io))
            {
                return Err(via.cx.busy().rejecting(buffer));
            }
            via.cx.io.counters.bump(Counter::AccessesSent);
            (self.requested, self.awaited_bytes, is_sent) =
                (first + 1, self.awaited_bytes + awaited, true);
        }
        let is_through = is_sent && notify((at, len), has_taken_effect, via.endpoint, via.cx);
        let operation = completes.then(|| via.cx.operations.start_moving(buffer.user_data));
        if completes || !is_through {
            let mut access = Access::new((at, Some(action), len), buffer, operation, is_sent);
            (access.requests, access.has_taken_effect) = (first..self.requested, has_taken_effect);
            (self.copied_bytes, self.next) =
                (self.copied_bytes + access.copied, self.next + usize::from(is_through));
            self.queue.push_back(access);
            has_taken_effect.then(|| self.complete(via.endpoint.peer, via.cx));
        }
        Ok(operation)
    }

    /// Has `operation` complete once the accesses so far have ended.
    pub fn flush(&mut self, operation: Operation) {
        let nothing = (RegionKey::from_bits(0).at(0), None, 0);
        let mut flush = Access::new(nothing, Buffer::default(), Some(operation), false);
        flush.requests = self.requested..self.requested;
        self.next += usize::from(self.next == self.queue.len());
        self.queue.push_back(flush);
    }

    /// Lets an access go on without its completion, which nobody waits for any more.
    pub fn forget(&mut self, operation: Operation, cx: &mut Context) {
        let Some(place) = self.queue.iter().rposition(|it| it.operation == Some(operation)) else {
            return;
        };
        self.queue[place].operation = None;
        cx.operations.remove(operation);
        if matches!(self.queue[place].kept, Kept::Flush) {
            self.queue.remove(place);
            self.next -= usize::from(place < self.next);
        }
    }

    #[inline]
    fn has_window(&self, via: &Via) -> bool {
        let most = if via.mover.is_local() { AWAITED_LOCALLY } else { MAX_AWAITED };
        self.requested - self.answered < MAX_REQUESTS && self.awaited_bytes < most
    }

    /// Sends a burst of what waits, and returns the work done.
    pub fn advance(&mut self, via: &mut Via) -> usize {
        self.mappings.collect(&via.cx.io, |_, _| ());
        let (mut work, mut bytes) = (0, 0);
        while bytes < BURST
            && !matches!(via.endpoint.conduit, Conduit::Connecting)
            && let Some(count) = self.step(via)
        {
            (work, bytes) = (work + 1, bytes + count + 128);
            self.complete(via.endpoint.peer, via.cx);
        }
        work
    }

    /// Moves the next access on, unless it must wait. Returns the bytes that this dealt with.
    fn step(&mut self, via: &mut Via) -> Option<usize> {
        let access = self.queue.get_mut(self.next)?;
        if access.requests.is_empty() {
            access.requests = self.requested..self.requested;
        }
        if self.bulk.is_some() {
            return self.step_bulk(via).then_some(0);
        } else if access.has_more_to_ask() {
            return self.ask(via);
        }
        let notice = (access.at, access.len);
        let is_through = access.denial.is_some()
            || notify(notice, access.has_taken_effect, via.endpoint, via.cx);
        self.next += usize::from(is_through);
        is_through.then_some(0)
    }

    /// Does the next access in place, begins it as a large one, or asks for its next piece.
    fn ask(&mut self, via: &mut Via) -> Option<usize> {
        let (is_quiet, has_window) = (self.requested == self.answered, self.has_window(via));
        let access = &mut self.queue[self.next];
        let (at, len, action, has_begun) =
            (access.at, access.len, access.kept.action()?, access.asked != 0);
        if !has_begun && let Some(span) = action.in_place(at, len, &self.mappings) {
            // It must not pass the requests that are on their way.
            if !is_quiet {
                return None;
            }
            action.perform(span, &mut access.buffer);
            via.cx.io.counters.bump(Counter::AccessesMapped);
            (access.is_sent, access.has_taken_effect) = (true, true);
            return Some(len);
        } else if !has_window {
            return None;
        }
        let mut count = 0;
        if !(has_begun || self.is_indirect) && Bulk::suits(access, via) {
            self.bulk = Some(Bulk::begin(access, via)?);
        } else {
            count = action.piece(len, via.endpoint).min(len - access.asked);
            if !action.request(
                (at, &access.buffer),
                [access.asked, count, len],
                via.endpoint,
                &mut via.cx.io,
            ) {
                return None;
            }
            self.awaited_bytes += if action.fetches(&access.buffer) { count } else { 0 };
            access.asked += count;
            access.is_sent = access.asked == len;
        }
        via.cx.io.counters.add(Counter::AccessesSent, access.requests.is_empty().into());
        self.requested += 1;
        access.requests.end = self.requested;
        Some(count)
    }

    /// False if the large access must wait.
    fn step_bulk(&mut self, via: &mut Via) -> bool {
        let (access, is_answered) = (&mut self.queue[self.next], self.requested == self.answered);
        match self.bulk.as_mut().filter(|_| is_answered).map(|bulk| bulk.step(access, via)) {
            None | Some(Step::Waiting) => return false,
            Some(Step::Worked) => {}
            Some(Step::Requested) => {
                self.requested += 1;
                access.requests.end = self.requested;
            }
            Some(Step::Over) => {
                self.is_indirect |= access.is_indirect && via.mover.is_local();
                (access.is_sent, access.has_taken_effect) =
                    (!access.is_indirect, !access.is_indirect);
                self.bulk = None;
            }
        }
        true
    }

    /// Ends the accesses that have had all their answers.
    #[inline]
    fn complete(&mut self, peer: Peer, cx: &mut Context) {
        while self.next != 0
            && let Some(access) = self.queue.pop_front_if(|it| it.requests.end <= self.answered)
        {
            (self.next, self.copied_bytes) = (self.next - 1, self.copied_bytes - access.copied);
            match (access.operation, access.denial) {
                (Some(operation), _) if matches!(access.kept, Kept::Flush) => {
                    cx.operations.complete(operation, cx.unreported.take(peer));
                }
                (Some(operation), denial) => {
                    let outcome = denial.map_or(Outcome::Accessed, Outcome::Denied);
                    cx.operations.complete_with(operation, access.buffer, outcome);
                }
                (None, Some(denial)) => cx.unreported.add(peer, Outcome::Denied(denial)),
                (None, None) => {}
            }
        }
    }

    /// Takes in an answer. Nothing if the protocol does not allow it.
    pub fn on_answer(&mut self, Record { header, body }: Record, via: &mut Via) -> Option<()> {
        if self.has_given_up {
            return Some(());
        }
        let peer = via.endpoint.peer;
        let answered =
            Some(self.answered + u64::from(header.label())).filter(|&it| it <= self.requested)?;
        // A request that awaits bytes cannot be passed over.
        let mut passed = self.queue.iter().take_while(|it| it.requests.start < answered);
        if header.label() != 0
            && passed.any(|it| it.awaited() != 0 && it.requests.end > self.answered)
        {
            return None;
        }
        self.answered = answered;
        self.complete(peer, via.cx);
        match header.kind() {
            Kind::REGION_OFFER => {
                let offer = FileOffer::read_from_bytes(body).ok()?;
                self.mappings.open(offer, via.mover, &via.cx.io).then_some(())?;
            }
            Kind::ACCESS_DENIAL => {
                self.on_denial(AccessDenial::read_from_bytes(body).ok()?, via)?
            }
            _ if body.is_empty() => return Some(()),
            _ => self.on_bytes(body)?,
        }
        self.complete(peer, via.cx);
        Some(())
    }

    fn on_bytes(&mut self, bytes: &[u8]) -> Option<()> {
        let is_meant =
            |it: &&mut Access| it.requests.contains(&self.answered) && bytes.len() <= it.awaited();
        let access = self.queue.front_mut().filter(is_meant)?;
        self.answered += u64::from(bytes.len() == access.awaited());
        access.buffer.write(access.answered, bytes);
        access.answered += bytes.len();
        self.awaited_bytes -= bytes.len();
        Some(())
    }

    #[cold]
    fn on_denial(
        &mut self,
        AccessDenial { key, offset, reason }: AccessDenial,
        via: &mut Via,
    ) -> Option<()> {
        (self.answered < self.requested).then_some(())?;
        let access = self.queue.front_mut().filter(|it| it.requests.contains(&self.answered));
        let key = RegionKey::from_bits(key.get());
        match (DenialReason::from_code(reason), access) {
            (Some(reason), Some(access)) => {
                access.denial.get_or_insert(Denial { reason, key, offset: access.at.offset });
                self.awaited_bytes -= access.awaited();
                access.answered += access.awaited();
            }
            (Some(reason), None) => {
                let denial = Denial { reason, key, offset: offset.get() };
                via.cx.unreported.add(via.endpoint.peer, Outcome::Denied(denial));
            }
            // It is allowed, but must go in pieces.
            (None, access) => access.filter(|_| self.bulk.is_some())?.is_indirect = true,
        }
        self.answered += 1;
        Some(())
    }

    /// Gives up every access that has not ended.
    pub fn fail(&mut self, failure: &Failure, via: &mut Via) {
        let outcome = Outcome::Failed(failure.clone());
        if self.has_unlisted()
            || self.queue.iter().any(|it| it.is_change() && it.operation.is_none())
        {
            via.cx.unreported.add(via.endpoint.peer, outcome.clone());
        }
        self.has_given_up |= !self.is_settled();
        self.has_lost |= self.has_changes();
        for (place, mut access) in self.queue.drain(..).enumerate() {
            let bulk = self.bulk.take_if(|_| place == self.next);
            let reach = bulk.map_or_else(Reach::default, |it| it.cancel(&mut access.buffer, via));
            let operations = &mut via.cx.operations;
            via.cx.quarantine.release(
                (reach, access.buffer),
                access.operation,
                outcome.clone(),
                operations,
            );
        }
        (self.answered, self.next, self.awaited_bytes, self.copied_bytes) =
            (self.requested, 0, 0, 0);
    }
}
