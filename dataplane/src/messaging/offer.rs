//! The sender's half of a rendezvous: a request to send, then the bytes that the receiver asks for.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use zerocopy::IntoBytes;

use super::operation::State;
use super::session::Path;
use super::{Buffer, Messenger, Operation, Outcome, Rejected, SendError};
use crate::base::{Failure, Peer};
use crate::wire::{ChunkHeader, ClearToSend, Kind, RequestToSend, TagHeader};

/// Active messages that may be on offer to one peer.
pub const MAX_ACTIVE_OFFERS: usize = 64;
/// Small messages that may follow large ones by rendezvous. Later ones wait until the channel is
/// clear, or a steady stream would never get back to being eager.
const MAX_FOLLOWERS: u8 = 16;
/// Transfers that a receiver may ask for at once; a correct one stays well below.
const MAX_REQUESTED: usize = 256;
/// Bytes after which a transfer gives way to the next.
const TURN: usize = 1 << 20;
/// Bytes in one record of the side ring, and records written in one poll.
const RING_CHUNK: usize = size_of::<ChunkHeader>() + (8 << 10);
const RING_BURST: usize = 8;
/// Room in the side ring that chunks leave for control records.
const CONTROL_ROOM: usize = 8 << 10;

pub struct Offer {
    pub kind: u8,
    pub label: u32,
    pub envelope: TagHeader,
    /// Whether the buffer is our copy, so that the program expects no completion.
    pub copied: bool,
}

/// Bytes that the receiver has asked for.
pub struct Push {
    pub operation: Operation,
    pub request: ClearToSend,
    pub offset: usize,
}

/// One peer's sends that wait for it.
#[derive(Default)]
pub struct Offers {
    count: usize,
    /// The active messages among them. Each holds back the later ones of its channel.
    channels: Vec<(u8, Operation)>,
    followers: u8,
    pushes: VecDeque<Push>,
    /// Whether a write to the peer's memory has failed. Reading it may still be allowed.
    cannot_help: bool,
}

impl Offers {
    #[inline]
    pub fn any(&self) -> bool {
        self.count > 0
    }

    pub fn count(&self) -> usize {
        self.count
    }

    pub fn is_sending(&self) -> bool {
        !self.pushes.is_empty()
    }

    pub fn delays_a_channel(&self) -> bool {
        !self.channels.is_empty()
    }

    pub fn delays(&self, channel: u8) -> bool {
        self.channels.iter().any(|&(delayed, _)| delayed == channel)
    }

    /// Half of the places are kept for replies, so that requests both ways cannot use them up.
    pub fn admits_active(&self, is_small: bool, is_reply: bool) -> bool {
        if is_reply {
            return self.channels.len() < MAX_ACTIVE_OFFERS;
        }
        self.channels.len() < MAX_ACTIVE_OFFERS / 2 && (!is_small || self.followers < MAX_FOLLOWERS)
    }

    pub fn delay_channel(&mut self, channel: u8, operation: Operation, is_small: bool) {
        self.followers = if is_small { self.followers.saturating_add(1) } else { 0 };
        self.channels.push((channel, operation));
    }
}

impl Messenger {
    /// Sends a request to send, and keeps `buffer` until the receiver is done with it.
    pub(super) fn offer(
        &mut self,
        peer: Peer,
        offer: Offer,
        buffer: Buffer,
    ) -> Result<Operation, Rejected> {
        let Offer { kind, label, envelope, copied } = offer;
        self.wake(peer);
        let is_in_reach = |path: &Path| !matches!(path, Path::Network(path) if !path.capabilities(&self.network).reads_remote_memory);
        let direct = self.limits.direct_copy
            && self.peers.session(peer).is_none_or(|session| is_in_reach(&session.path));
        let (len, address) = (buffer.len() as u64, if direct { buffer.address() } else { 0 });
        let number = self.sent_to(peer) + 1;
        let tagged = NonZeroU64::new(number).filter(|_| kind == Kind::TAGGED_REQUEST);
        let operation = self.operations.start(State::Offered { peer, copied, tagged }, buffer);
        let sender = operation.to_bits().into();
        let request = RequestToSend { envelope, sender, len: len.into(), address: address.into() };
        let fill = |body: &mut [u8]| body.copy_from_slice(request.as_bytes());
        if let Err(error) = self.post(peer, kind, label, size_of::<RequestToSend>(), fill) {
            return Err(error.rejecting(self.operations.remove(operation)));
        }
        self.peers.session(peer).expect("just sent to").offers.count += 1;
        self.activate(peer);
        Ok(operation)
    }

    /// A vector of `len` bytes for a message whose caller cannot lend its own.
    pub(super) fn room_for_copy(&mut self, peer: Peer, len: usize) -> Result<Vec<u8>, SendError> {
        // Checked first, so that a caller that retries does not copy a large message each time.
        let has_room = match &mut self.contact(peer)?.path {
            Path::Shm(connection) => connection.main.has_room(size_of::<RequestToSend>() + 64),
            Path::Network(_) | Path::Pending => true,
        };
        let room = ((has_room || self.is_replying) && self.operations.has_room())
            .then(|| self.copies.take(len));
        let mut copy = room.flatten().ok_or_else(|| self.busy())?;
        copy.resize(len, 0);
        Ok(copy)
    }

    /// The number of the copied message that was just offered; or else the copy is given back.
    pub(super) fn settle_copy(
        &mut self,
        peer: Peer,
        offered: Result<Operation, Rejected>,
    ) -> Result<u64, SendError> {
        match offered {
            Ok(_) => Ok(self.sent_to(peer)),
            Err(Rejected { error, buffer }) => {
                self.copies.give_back(buffer.len(), buffer);
                Err(error)
            }
        }
    }

    /// The length of the send that `peer` names by `handle`, if there is one.
    fn offered_len(&mut self, peer: Peer, handle: u64) -> Option<usize> {
        let entry = self.operations.find(Operation::from_bits(handle))?;
        matches!(entry.state, State::Offered { peer: to, .. } if to == peer)
            .then(|| entry.buffer.len())
    }

    /// False if the request is one that the protocol does not allow.
    pub(super) fn on_clear_to_send(&mut self, peer: Peer, request: ClearToSend) -> bool {
        let offered = self.offered_len(peer, request.sender.get());
        let Some(session) = self.peers.session(peer) else { return true };
        if offered.is_none_or(|len| request.len.get() > len as u64)
            || session.offers.pushes.len() >= MAX_REQUESTED
        {
            return false;
        }
        let push =
            Push { operation: Operation::from_bits(request.sender.get()), request, offset: 0 };
        if request.address.get() == 0 {
            session.offers.pushes.push_back(push);
        } else if self.limits.direct_copy && !session.offers.cannot_help {
            // The receiver is copying already, and has finished with any earlier one of these.
            session.offers.pushes.retain(|push| push.request.address.get() == 0);
            session.offers.pushes.push_front(push);
        }
        self.activate(peer);
        true
    }

    /// False if `handle` names no send of ours to `peer`.
    pub(super) fn on_done(&mut self, peer: Peer, handle: u64) -> bool {
        if self.offered_len(peer, handle).is_none() {
            return false;
        }
        let operation = Operation::from_bits(handle);
        if let Some(session) = self.peers.session(peer) {
            session.reads.revoke(handle);
            session.offers.count -= 1;
            session.offers.pushes.retain(|push| push.operation != operation);
            session.offers.channels.retain(|&(_, delaying)| delaying != operation);
            session.review_restriction();
        }
        self.end_offer(operation, Outcome::Sent);
        true
    }

    fn end_offer(&mut self, operation: Operation, outcome: Outcome) {
        if let State::Offered { copied: true, .. } = self.operations.entry(operation).state {
            let copy = self.operations.remove(operation).into_vec();
            self.copies.give_back(copy.len(), copy);
        } else {
            self.operations.complete(operation, outcome);
        }
    }

    /// Ends every send that waits for `peer`. If there was one, returns the most messages that can
    /// count as handled: a tagged one is lost with its offer, though its request had arrived.
    pub(super) fn fail_offers(&mut self, peer: Peer, failure: &Failure) -> Option<u64> {
        let offers = self.peers.session(peer).map(|session| std::mem::take(&mut session.offers));
        offers.filter(Offers::any)?;
        let mut most = u64::MAX;
        for operation in self.operations.offered_to(peer) {
            if let State::Offered { tagged: Some(number), .. } =
                self.operations.entry(operation).state
            {
                most = most.min(number.get() - 1);
            }
            self.end_offer(operation, Outcome::Failed(failure.clone()));
        }
        Some(most)
    }

    /// Sends one burst of the transfer whose turn it is.
    pub(super) fn advance_offers(&mut self, peer: Peer) -> usize {
        let Some(session) = self.peers.session(peer) else { return 0 };
        let Some(push) = session.offers.pushes.front_mut() else { return 0 };
        let buffer = &self.operations.entry(push.operation).buffer;
        let (start, end) = (push.offset, push.request.len.get() as usize);
        let fill = |push: &mut Push, body: &mut [u8]| {
            let (header, bytes) = body.split_at_mut(size_of::<ChunkHeader>());
            let offset = (push.offset as u64).into();
            header.copy_from_slice(
                ChunkHeader { receiver: push.request.receiver, offset }.as_bytes(),
            );
            buffer.read(push.offset, bytes);
            push.offset += bytes.len();
        };
        let next_len = |push: &Push, most: usize| {
            (push.offset < end).then(|| most.min(size_of::<ChunkHeader>() + end - push.offset))
        };
        let work = match &mut session.path {
            Path::Shm(connection) if push.request.address.get() != 0 => {
                let helped =
                    super::direct::help(connection, push, buffer, self.network.read_clock());
                session.offers.cannot_help |= helped.is_err();
                usize::from(helped.unwrap_or(true))
            }
            Path::Shm(connection) => (0..RING_BURST)
                .map_while(|_| {
                    let len = next_len(push, RING_CHUNK)?;
                    let has_room = connection.side.has_room(len + CONTROL_ROOM);
                    (has_room && connection.send_aside(Kind::CHUNK, len, |body| fill(push, body)))
                        .then_some(())
                })
                .count(),
            Path::Network(connection) => {
                let most = connection.max_body();
                connection.send_bulk(push, |push| next_len(push, most), fill, &mut self.network)
            }
            Path::Pending => 0,
        };
        if push.offset >= end {
            session.offers.pushes.pop_front();
        } else if push.offset / TURN != start / TURN {
            session.offers.pushes.rotate_left(1);
        }
        work
    }
}
