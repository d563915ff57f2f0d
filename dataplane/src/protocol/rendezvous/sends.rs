//! The sender's half of a rendezvous.

use std::collections::VecDeque;

use zerocopy::IntoBytes;

use super::PER_CHANNEL;
use crate::base::{Failure, MILLISECOND, Nanos, Peer, SortedQueue};
use crate::memory::{Buffer, Loan, Mover, Reach, SharedBuffer};
use crate::protocol::{
    Context, Endpoint, Operation, Outcome, Outgoing, Rejected, SendError, Unsent, unsent,
};
use crate::wire::{ClearToSend, Drain, Kind, RequestToSend, Stream};

/// Transfers that a receiver may ask for at once; a correct one stays well below.
const MAX_REQUESTED: usize = 256;
/// Bytes after which a transfer gives way to the next.
const TURN: usize = 1 << 20;
/// Bytes after which a poll starts no further transfer.
const BURST: usize = 32 << 10;
/// How long copies are refused before the receiver is asked to take the bytes of the earlier ones.
const PATIENCE: Nanos = 10 * MILLISECOND;

struct Send {
    stream: Stream,
    buffer: Buffer,
    owner: Owner,
}

enum Owner {
    Program(Operation),
    /// The buffer is our copy, so nobody is told.
    Library(Loan),
    /// The buffer lies in this one, which goes back to its pool.
    Pool(SharedBuffer),
}

/// One peer's sends that wait for it.
#[derive(Default)]
pub struct RendezvousSends {
    /// By their numbers.
    waiting: SortedQueue<u64, Send>,
    /// Those that are done, while helper threads deregister their buffers.
    unpinning: Vec<(Reach, Send)>,
    /// The channel of each that is active, and whether it is a copy.
    active: Vec<(u8, bool)>,
    tagged_copies: usize,
    /// The peer's part of the budget for copies.
    copied_bytes: usize,
    refused_since: Option<Nanos>,
    /// What the receiver has asked for, and how far each has come.
    pushes: VecDeque<(ClearToSend, usize)>,
    /// Set once sends have failed, to the most messages that can count as handled: a tagged one is
    /// lost with its bytes, though its request had arrived.
    pub most_handled: Option<u64>,
}

impl RendezvousSends {
    pub fn len(&self) -> usize {
        self.waiting.len() + self.unpinning.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether [`Self::advance`] has something to do or to look for.
    pub fn has_work(&self) -> bool {
        !(self.pushes.is_empty() && self.unpinning.is_empty())
    }

    pub fn has_copies(&self) -> bool {
        self.tagged_copies > 0 || self.active.iter().any(|&(_, is_copy)| is_copy)
    }

    /// The first message whose bytes are in memory that the program has lent.
    pub fn first_loan(&self) -> Option<u64> {
        let is_lent = |it: &Send| it.buffer.is_lent() && matches!(it.owner, Owner::Program(_));
        self.first(is_lent)
    }

    /// The first tagged message of which only we have the bytes, in a copy.
    pub fn first_tagged_copy(&self) -> Option<u64> {
        let is_one =
            |it: &Send| it.stream == Stream::TAGGED && matches!(it.owner, Owner::Library(_));
        (self.tagged_copies > 0).then(|| self.first(is_one))?
    }

    fn first(&self, is_wanted: impl Fn(&Send) -> bool) -> Option<u64> {
        self.waiting.starting_at(0).find_map(|(message, send)| is_wanted(send).then_some(message))
    }

    /// Checked first, so that a caller that tries again does not copy a large message each time.
    fn has_room(&self, outgoing: &Outgoing, endpoint: &mut Endpoint) -> bool {
        let like = self.active.iter().filter(|it| Some(it.0) == outgoing.stream.channel()).count();
        like < PER_CHANNEL / if outgoing.is_reply { 1 } else { 2 }
            && endpoint.has_room(outgoing.is_reply)
    }

    pub fn send_copy(
        &mut self,
        outgoing: &Outgoing,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> Result<u64, SendError> {
        let is_first = match outgoing.stream.channel() {
            Some(channel) => !self.active.contains(&(channel, true)),
            None => self.tagged_copies == 0,
        };
        let room = self.has_room(outgoing, endpoint).then(|| {
            let overdraws_at = || is_first.then(|| cx.io.read_clock());
            cx.copies.take(len, (&mut self.copied_bytes, 0), overdraws_at)
        });
        let Some((mut copy, loan)) = room.flatten() else {
            // The receiver may be waiting for a message that is yet to be sent.
            let now = cx.io.read_clock();
            if outgoing.stream == Stream::TAGGED
                && now >= *self.refused_since.get_or_insert(now) + PATIENCE
            {
                endpoint
                    .signal(&mut cx.io, |signals| signals.drain = signals.drain.max(Drain::Copies));
            }
            return Err(cx.busy());
        };
        self.refused_since = None;
        fill(&mut copy);
        let buffer = Buffer::from(copy);
        match request(outgoing, (&buffer, true), Drain::Copies, endpoint, cx) {
            Ok(message) => {
                self.add(message, outgoing.stream, buffer, Owner::Library(loan));
                Ok(message)
            }
            Err(error) => {
                cx.copies.give_back(loan, &mut self.copied_bytes, buffer.into_vec());
                Err(error)
            }
        }
    }

    pub fn post(
        &mut self,
        outgoing: &Outgoing,
        buffer: Buffer,
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> Result<Operation, Rejected> {
        let drained_by = if outgoing.is_synchronous { Drain::Leaving } else { Drain::Closing };
        let requested = match self.has_room(outgoing, endpoint) {
            true => request(outgoing, (&buffer, true), drained_by, endpoint, cx),
            false => Err(cx.busy()),
        };
        let message = match requested {
            Ok(message) => message,
            Err(error) => return Err(error.rejecting(buffer)),
        };
        let operation = cx.operations.start_moving(buffer.user_data);
        self.add(message, outgoing.stream, buffer, Owner::Program(operation));
        Ok(operation)
    }

    /// Across a network it goes in chunks, as RDMA READ would have to register it first.
    pub fn send_shared(
        &mut self,
        outgoing: &Outgoing,
        shared: SharedBuffer,
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> Result<u64, Unsent> {
        let (buffer, is_local) = (shared.for_sending(), endpoint.conduit.rings().is_some());
        let requested = match self.has_room(outgoing, endpoint) {
            true => request(outgoing, (&buffer, is_local), Drain::Closing, endpoint, cx),
            false => Err(cx.busy()),
        };
        match requested {
            Ok(message) => {
                self.add(message, outgoing.stream, buffer, Owner::Pool(shared));
                Ok(message)
            }
            Err(error) => Err(unsent(error, shared)),
        }
    }

    fn add(&mut self, message: u64, stream: Stream, buffer: Buffer, owner: Owner) {
        let is_copy = matches!(owner, Owner::Library(_));
        match stream.channel() {
            Some(channel) => self.active.push((channel, is_copy)),
            None => self.tagged_copies += usize::from(is_copy),
        }
        self.waiting.push(message, Send { stream, buffer, owner });
    }

    /// The bytes of a message that waits, if they lie in one piece.
    pub fn bytes_of(&self, message: u64) -> Option<&[u8]> {
        self.waiting.get(message)?.buffer.contiguous()
    }

    /// False if the request is one that the protocol does not allow.
    pub fn on_clear_to_send(&mut self, request: ClearToSend, can_help: bool) -> bool {
        let Some(send) = self.waiting.get(request.message.get()) else {
            // It may have crossed the failure.
            return self.most_handled.is_some();
        };
        if request.len.get() > send.buffer.len() as u64 || self.pushes.len() >= MAX_REQUESTED {
            return false;
        } else if request.address.get() == 0 {
            self.pushes.push_back((request, 0));
        } else if can_help {
            // The receiver is copying already, and has finished with any earlier one of these.
            self.pushes.retain(|(earlier, _)| earlier.address.get() == 0);
            self.pushes.push_front((request, 0));
        }
        true
    }

    /// False if no such message waits.
    pub fn on_done(&mut self, message: u64, endpoint: &mut Endpoint, cx: &mut Context) -> bool {
        let Some(send) = self.waiting.remove(message) else {
            return self.most_handled.is_some();
        };
        self.pushes.retain(|(request, _)| request.message.get() != message);
        let reach = revoke(endpoint.peer, message, cx);
        match reach.pins.is_empty() {
            true => self.complete(send, endpoint, cx),
            false => self.unpinning.push((reach, send)),
        }
        true
    }

    fn complete(&mut self, send: Send, endpoint: &mut Endpoint, cx: &mut Context) {
        self.end((Reach::default(), send), Outcome::Sent, cx);
        if endpoint.signals().drain == Drain::Copies && !self.has_copies() {
            endpoint.signal(&mut cx.io, |signals| signals.drain = Drain::None);
        }
    }

    fn end(&mut self, (reach, mut send): (Reach, Send), outcome: Outcome, cx: &mut Context) {
        let is_copy = matches!(send.owner, Owner::Library(_));
        match send.stream.channel() {
            Some(channel) => {
                let place = self.active.iter().position(|&it| it == (channel, is_copy));
                self.active.swap_remove(place.expect("each active send is listed"));
            }
            None => self.tagged_copies -= usize::from(is_copy),
        }
        let operation = match send.owner {
            Owner::Program(operation) => Some(operation),
            Owner::Pool(shared) => {
                drop(shared);
                None
            }
            Owner::Library(loan) => {
                let spare = if reach.pins.is_empty() { send.buffer.take_vec() } else { Vec::new() };
                cx.copies.give_back(loan, &mut self.copied_bytes, spare);
                None
            }
        };
        cx.quarantine.release((reach, send.buffer), operation, outcome, &mut cx.operations);
    }

    /// Ends every send. A peer on this host must be able to tell that it has read a buffer too late.
    pub fn fail(&mut self, peer: Peer, failure: &Failure, cx: &mut Context) {
        self.fail_from(0, peer, failure, cx);
    }

    /// The same for the messages numbered `first` and on.
    pub fn fail_from(&mut self, first: u64, peer: Peer, failure: &Failure, cx: &mut Context) {
        self.pushes.retain(|(request, _)| request.message.get() < first);
        while let Some(done) = self.unpinning.pop() {
            self.end(done, Outcome::Sent, cx);
        }
        let next = |waiting: &SortedQueue<_, _>| Some(waiting.starting_at(first).next()?.0);
        while let Some(message) = next(&self.waiting)
            && let Some(send) = self.waiting.remove(message)
        {
            let most = self.most_handled.get_or_insert(u64::MAX);
            if send.stream == Stream::TAGGED {
                *most = (message - 1).min(*most);
            }
            self.end((revoke(peer, message, cx), send), Outcome::Failed(failure.clone()), cx);
        }
    }

    /// Completes a send that has been deregistered, or sends a burst of the transfers whose turn it is.
    pub fn advance(
        &mut self,
        mover: &mut Mover,
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> usize {
        if let Some(place) = self.unpinning.iter_mut().position(|(reach, _)| reach.is_over()) {
            let (_, send) = self.unpinning.remove(place);
            self.complete(send, endpoint, cx);
            return 1;
        }
        let (mut work, mut bytes) = (0, 0);
        while bytes < BURST
            && let Some((request, offset)) = self.pushes.front_mut()
        {
            let send = self.waiting.get(request.message.get()).expect("a push ends with its send");
            let start = *offset;
            work += mover.push((request, offset), &send.buffer, &mut endpoint.conduit, &mut cx.io);
            bytes += *offset - start;
            if (*offset as u64) < request.len.get() {
                if *offset / TURN != start / TURN {
                    self.pushes.rotate_left(1);
                }
                break;
            }
            self.pushes.pop_front();
        }
        work
    }
}

fn revoke(peer: Peer, message: u64, cx: &mut Context) -> Reach {
    Reach { write: None, pins: cx.reads.revoke(peer, message, &cx.io) }
}

/// Sends the request to send, and returns the message's number.
fn request(
    outgoing: &Outgoing,
    (buffer, may_be_direct): (&Buffer, bool),
    drained_by: Drain,
    endpoint: &mut Endpoint,
    cx: &mut Context,
) -> Result<u64, SendError> {
    let Outgoing { stream, label, tags, is_reply, .. } = *outgoing;
    let address =
        if may_be_direct { Mover::address_of(buffer, &endpoint.conduit, &cx.io) } else { 0 };
    let request = RequestToSend {
        envelope: tags,
        len: (buffer.len() as u64).into(),
        address: address.into(),
        drained_by: (drained_by as u64).into(),
    };
    let kind = if stream == Stream::TAGGED { Kind::TAGGED_REQUEST } else { Kind::ACTIVE_REQUEST };
    let fill = |body: &mut [u8]| body.copy_from_slice(request.as_bytes());
    endpoint.send((kind, label, size_of::<RequestToSend>()), fill, (stream, is_reply), cx)
}
