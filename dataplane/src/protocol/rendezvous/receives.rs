//! The receiver's half of a rendezvous.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::PER_CHANNEL;
use crate::base::Failure;
use crate::memory::{Buffer, Loan, Means, Mover, Transfer, Turn};
use crate::protocol::tagged::Tagged;
use crate::protocol::{Context, Endpoint, Outcome};
use crate::wire::{ChunkHeader, Done, Drain, Kind, RequestToSend};

/// Transfers under way past which no tagged one starts, and no active one.
const MAX_TAGGED: usize = 16;
const MAX_MOVING: usize = 128;

/// An active message's channel, and its room.
type Room = (u8, Loan);

/// An active message that has arrived whole.
pub struct Landed {
    message: u64,
    room: Room,
    pub bytes: Vec<u8>,
    pub len: usize,
    pub was_resent: bool,
}

pub enum Landing {
    Landed(Landed),
    Arriving,
    Lost,
}

/// One peer's large messages that are on their way in.
#[derive(Default)]
pub struct RendezvousReceives {
    /// Active messages that wait for room, with their channels, and tagged ones for their turn.
    awaiting_buffer: VecDeque<(Transfer, u8)>,
    awaiting_turn: VecDeque<Transfer>,
    moving: Vec<(Transfer, Option<Room>)>,
    landed: VecDeque<Landed>,
    /// The peer's part of the budget for landings.
    landing_bytes: usize,
    /// The messages whose sender is yet to be told that we are done.
    done: VecDeque<u64>,
    is_cancelled: bool,
}

impl RendezvousReceives {
    pub fn pending(&self) -> usize {
        self.awaiting_buffer.len() + self.awaiting_turn.len() + self.moving.len()
    }

    /// Whether nothing is awaited of the peer, and nothing owed to it.
    pub fn is_empty(&self) -> bool {
        self.pending() == 0 && !self.owes_answers()
    }

    /// Whether the peer is yet to be told of messages that have landed.
    pub fn owes_answers(&self) -> bool {
        !self.done.is_empty()
    }

    /// Takes in the request to send of an active message. An error says how it is not allowed.
    pub fn start_active(
        &mut self,
        (message, channel): (u64, u8),
        request: &RequestToSend,
        cx: &Context,
    ) -> Result<(), String> {
        let (len, limit) =
            (request.len.get(), cx.io.limits.max_message.max(cx.io.limits.eager_limit));
        if len > limit as u64 {
            return Err(format!(
                "an active message of {len} bytes, beyond the limit of {limit}; \
                 give max_message the same value at both ends"
            ));
        } else if self.awaiting_buffer.len() >= 256 * PER_CHANNEL {
            return Err("more requests to send than the protocol allows".into());
        } else if !self.is_cancelled {
            let transfer =
                Transfer::new(message, request.address.get(), len as usize, Buffer::default());
            self.awaiting_buffer.push_back((transfer, channel));
        }
        Ok(())
    }

    pub fn start_tagged(&mut self, transfer: Transfer) {
        self.awaiting_turn.push_back(transfer);
    }

    /// False if no transfer expects these bytes.
    #[inline]
    pub fn on_chunk(
        &mut self,
        (header, bytes): (ChunkHeader, &[u8]),
        was_resent: bool,
        mover: &Mover,
    ) -> bool {
        let message = header.message.get();
        match self.moving.iter_mut().find(|(transfer, _)| transfer.message == message) {
            Some((transfer, _)) => {
                transfer.on_chunk(header.offset.get() as usize, bytes, was_resent)
            }
            None => self.is_cancelled || Some(message) <= mover.last_overtaken,
        }
    }

    /// Gives each transfer a step towards landing.
    pub fn advance(
        &mut self,
        mover: &mut Mover,
        tagged: &mut Tagged,
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> usize {
        if !self.awaiting_buffer.is_empty() {
            self.find_room(endpoint.conduit.peer_signals().drain, cx);
        }
        while self.moving.len() < MAX_TAGGED
            && let Some(transfer) = self.awaiting_turn.pop_front()
        {
            self.moving.push((transfer, None));
        }
        // Its ring is full. To ask ahead of these answers could also leave it too many requests.
        if self.owes_answers() {
            mover.absence.begin(cx.io.now);
        }
        let (peer, conduit) = (endpoint.peer, &mut endpoint.conduit);
        let mut means = Means { peer, conduit, reads: &mut cx.reads, io: &mut cx.io };
        let (mut work, mut turn) = (0, Turn::default());
        for (transfer, _) in &mut self.moving {
            work += usize::from(mover.step(transfer, &mut turn, &mut means));
        }
        work += self.collect_landed(tagged, endpoint, cx);
        while let Some(&message) = self.done.front()
            && let done = (Done { message: message.into() })
            && endpoint.conduit.send_control(Kind::DONE, done.as_bytes(), &mut cx.io)
        {
            self.done.pop_front();
        }
        work
    }

    fn find_room(&mut self, drain: Drain, cx: &mut Context) {
        // A sender that cannot wait for the program gets the room of unexpected messages too.
        let extra = if drain == Drain::None { 0 } else { cx.io.limits.unexpected_bytes };
        // In order, or a later message could take the room that an earlier one waits for.
        let (mut is_held_up, mut place) = ([false; 256], 0);
        while self.moving.len() < MAX_MOVING
            && let Some(&(Transfer { len, .. }, channel)) = self.awaiting_buffer.get(place)
        {
            let overdraws_at = || {
                let moving = self.moving.iter().filter_map(|(_, room)| room.as_ref());
                let mut rooms = moving.chain(self.landed.iter().map(|landed| &landed.room));
                rooms.all(|room| room.0 != channel).then_some(cx.io.now)
            };
            if !is_held_up[usize::from(channel)]
                && let Some((bytes, loan)) =
                    cx.landings.take(len, (&mut self.landing_bytes, extra), overdraws_at)
                && let Some((mut transfer, _)) = self.awaiting_buffer.remove(place)
            {
                transfer.buffer = bytes.into();
                self.moving.push((transfer, Some((channel, loan))));
            } else {
                (is_held_up[usize::from(channel)], place) = (true, place + 1);
            }
        }
        if place > 0 && cx.landings.overdraft_until > cx.io.now {
            cx.io.network.next_deadline =
                cx.io.network.next_deadline.min(cx.landings.overdraft_until);
        }
    }

    fn collect_landed(
        &mut self,
        tagged: &mut Tagged,
        endpoint: &Endpoint,
        cx: &mut Context,
    ) -> usize {
        let before = self.done.len();
        for (transfer, room) in self.moving.extract_if(.., |(transfer, _)| transfer.has_landed()) {
            let Transfer { message, len, was_resent, .. } = transfer;
            self.done.push_back(message);
            match room {
                Some(room) => {
                    let bytes = transfer.buffer.into_vec();
                    self.landed.push_back(Landed { message, room, bytes, len, was_resent });
                }
                None => tagged.on_landed(endpoint.peer, transfer, &mut cx.operations),
            }
        }
        self.done.len() - before
    }

    /// Lends out an active message, for [`Self::put_back`] or [`Self::release`].
    pub fn take(&mut self, message: u64) -> Landing {
        let place = self.landed.iter().position(|landed| landed.message == message);
        match place.and_then(|place| self.landed.remove(place)) {
            Some(landed) => Landing::Landed(landed),
            None if self.is_cancelled => Landing::Lost,
            None => Landing::Arriving,
        }
    }

    pub fn put_back(&mut self, landed: Landed) {
        self.landed.push_front(landed);
    }

    pub fn release(&mut self, landed: Landed, cx: &mut Context) {
        cx.landings.give_back(landed.room.1, &mut self.landing_bytes, landed.bytes);
    }

    /// Drops the active messages that have arrived.
    pub fn discard(&mut self, cx: &mut Context) {
        while let Some(landed) = self.landed.pop_front() {
            self.release(landed, cx);
        }
    }

    /// Gives up every transfer that has not landed, and starts no more.
    pub fn cancel(
        &mut self,
        failure: &Failure,
        (mover, tagged): (&Mover, &mut Tagged),
        endpoint: &Endpoint,
        cx: &mut Context,
    ) {
        self.collect_landed(tagged, endpoint, cx);
        cx.reads.stop_reading(endpoint.peer, &cx.io);
        self.is_cancelled = true;
        self.awaiting_buffer.clear();
        let queued = self.awaiting_turn.drain(..).map(|transfer| (transfer, None));
        for (transfer, room) in self.moving.drain(..).chain(queued) {
            let receive = match room {
                // Not with its vector, which the sender may be writing to.
                Some((_, loan)) => {
                    cx.landings.give_back(loan, &mut self.landing_bytes, Vec::new());
                    None
                }
                None => tagged.on_cancelled(
                    (endpoint.peer, transfer.message),
                    failure,
                    &mut cx.operations,
                ),
            };
            let (held, outcome) =
                (mover.cancel(transfer, &cx.io), Outcome::Failed(failure.clone()));
            cx.quarantine.release(held, receive, outcome, &mut cx.operations);
        }
    }

    pub fn is_moving(&self) -> bool {
        !self.moving.is_empty()
    }

    pub fn is_cancelled(&self) -> bool {
        self.is_cancelled
    }
}
