//! Sending: the short way for a message that needs no thought, and the long way for any other.

use super::slot::{Holder, Recipient, Slot};
use super::{Core, coalescing, one_sided};
use crate::base::{Cause, Failure, Peer, Stamp, TimeSource, new_failure};
use crate::memory::{Atomic, Atomics, Buffer, Number, SharedBuffer};
use crate::multicast::Publisher;
use crate::protocol::rma::{Action, Remote};
use crate::protocol::{
    Envelope, Message, Operation, Outcome, Outgoing, Refusal, Rejected, SendError, Unsent,
};
use crate::wire::group::Entry;
use crate::wire::{Kind, TagHeader, copy_bytes};

/// A worker's sending side, as lent to a handler or a batch.
///
/// A send that returns a number is accepted: it will be delivered once, in order with the others
/// on its channel, or else a `Down` event says that it is in doubt.
///
/// A handler's sends have a backlog to fall back on, so that peers can always answer each other.
pub struct Sender<'a> {
    core: &'a mut Core,
    is_reply: bool,
}

impl<'a> Sender<'a> {
    #[inline(always)]
    pub(super) fn new(core: &'a mut Core, is_reply: bool) -> Self {
        Self { core, is_reply }
    }

    /// Sends a copy of `data` as an active message, and returns its number.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, channel: u8, data: &[u8]) -> Result<u64, SendError> {
        let sent = try_send(
            self.core,
            peer,
            (Kind::ACTIVE, channel.into()),
            (0, data.len()),
            #[inline(always)]
            move |room| copy_bytes(room, data),
        );
        let fill = move |room: &mut [u8]| copy_bytes(room, data);
        match sent {
            Some(number) => Ok(number),
            None => apart(send_active(self.core, peer, (channel, self.is_reply), data.len(), fill)),
        }
    }

    /// Sends an active message of `len` bytes, which `fill` writes straight into the link's buffer.
    /// It must write them all: the buffer starts out with the bytes of earlier messages.
    #[inline(always)]
    pub fn send_in_place(
        &mut self,
        peer: Peer,
        channel: u8,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, SendError> {
        // A send that is refused has not called it.
        let mut fill = Some(fill);
        let mut fill = |room: &mut [u8]| fill.take().into_iter().for_each(|fill| fill(room));
        match try_send(self.core, peer, (Kind::ACTIVE, channel.into()), (0, len), &mut fill) {
            Some(number) => Ok(number),
            None => {
                self.core.is_filling = true;
                let sent = apart(send_active(self.core, peer, (channel, self.is_reply), len, fill));
                self.core.is_filling = false;
                sent
            }
        }
    }

    /// Claims room for an active message of up to `len` bytes, which is at most `eager_limit`.
    #[inline]
    pub fn claim_slot(
        &mut self,
        peer: Peer,
        channel: u8,
        len: usize,
    ) -> Result<Slot<'_>, SendError> {
        Slot::claim(Holder::Sender(self.core), Recipient::Peer(peer, channel), len, self.is_reply)
    }

    /// As [`send`](Self::send), and the receiver sees when it was sent, arrived and was handed over, on `clock`.
    pub fn send_timed(
        &mut self,
        peer: Peer,
        channel: u8,
        data: &[u8],
        clock: TimeSource,
    ) -> Result<u64, SendError> {
        let outgoing = Outgoing::timed(channel, clock, self.is_reply);
        send_copy(self.core, peer, &outgoing, data.len(), &mut |room| copy_bytes(room, data))
    }

    /// Sends `buffer` as an active message without copying a large one. Its completion returns it.
    pub fn post_active(
        &mut self,
        peer: Peer,
        channel: u8,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        post(self.core, peer, &Outgoing::active(channel, self.is_reply), buffer.into())
    }

    /// Sends a copy of `data` as a tagged message, and returns its number. It has no completion.
    #[inline(always)]
    pub fn send_tagged(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        data: &[u8],
    ) -> Result<u64, SendError> {
        let envelope = envelope.into();
        let sent = try_send_tagged(
            self.core,
            peer,
            envelope,
            data.len(),
            #[inline(always)]
            move |room| copy_bytes(room, data),
        );
        if let Some(number) = sent {
            return Ok(number);
        }
        let Envelope { context, tag, immediate, synchronous, .. } = envelope;
        apart(send_tagged(
            self.core,
            peer,
            (context, tag),
            immediate,
            (synchronous, self.is_reply),
            data,
        ))
    }

    /// Sends `buffer` as a tagged message without copying a large one. Its completion returns it.
    #[inline]
    pub fn post_send(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        let (envelope, buffer) = (envelope.into(), buffer.into());
        if self.core.cx.operations.has_room()
            && try_send_tagged(self.core, peer, envelope, buffer.len(), |to| buffer.read(0, to))
                .is_some()
        {
            return Ok(self.core.cx.operations.sent(buffer));
        }
        post(self.core, peer, &Outgoing::tagged(envelope, self.is_reply), buffer)
    }

    /// Sends `buffer` as an active message, and returns its number. A peer on this host that has mapped
    /// the pool gets the buffer itself. It goes back to its pool when the peer is done with it, or dead.
    #[inline]
    pub fn send_shared(
        &mut self,
        peer: Peer,
        channel: u8,
        buffer: SharedBuffer,
    ) -> Result<u64, Unsent> {
        let outgoing = Outgoing::active(channel, self.is_reply);
        let sent = one_sided::send_shared(self.core, peer, &outgoing, buffer);
        after_send(self.core, peer, &outgoing, sent.as_ref().err().map(|unsent| &unsent.error));
        sent
    }

    /// Writes a copy of `data` to a peer's region. It has no completion: a flush says how it ended.
    #[inline(always)]
    pub fn put(&mut self, peer: Peer, at: Remote, data: &[u8]) -> Result<(), SendError> {
        self.access(peer, at, Action::Put(data))
    }

    /// Changes a number in a peer's region. It has no completion: a flush says how it ended.
    #[inline(always)]
    pub fn atomic<T: Number>(
        &mut self,
        peer: Peer,
        at: Remote,
        atomic: Atomic<T>,
    ) -> Result<(), SendError> {
        self.access(peer, at, Action::Atomics(atomic.as_array()))
    }

    /// Writes `buffer` to a peer's region, and completes when that has taken effect.
    #[inline]
    pub fn post_put(
        &mut self,
        peer: Peer,
        at: Remote,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.post_access(peer, at, Action::PutBuffer, buffer.into())
    }

    /// Fills `buffer` from a peer's region.
    #[inline]
    pub fn post_get(
        &mut self,
        peer: Peer,
        at: Remote,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.post_access(peer, at, Action::Get, buffer.into())
    }

    /// Changes an array of numbers in a peer's region, and fills `buffer` with their old values unless
    /// it is empty. The operands are copied.
    #[inline]
    pub fn post_atomics(
        &mut self,
        peer: Peer,
        at: Remote,
        atomics: Atomics<'_>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.post_access(peer, at, Action::Atomics(atomics), buffer.into())
    }

    /// Completes when every access to `peer` so far has ended. It reports the first that has no
    /// completion of its own and was denied or lost, if there was one since the last flush.
    pub fn post_flush(&mut self, peer: Peer, user_data: u64) -> Result<Operation, SendError> {
        one_sided::post_flush(self.core, peer, user_data)
    }

    #[inline(always)]
    fn access(&mut self, peer: Peer, at: Remote, action: Action) -> Result<(), SendError> {
        if one_sided::access_in_place(self.core, (peer, at, action), &mut Buffer::default()) {
            return Ok(());
        }
        let started = one_sided::access(self.core, (peer, at, action), (Buffer::default(), false));
        started.map(drop).map_err(|rejected| rejected.error)
    }

    #[inline(always)]
    fn post_access(
        &mut self,
        peer: Peer,
        at: Remote,
        action: Action,
        mut buffer: Buffer,
    ) -> Result<Operation, Rejected> {
        if self.core.cx.operations.has_room()
            && one_sided::access_in_place(self.core, (peer, at, action), &mut buffer)
        {
            return Ok(self.core.cx.operations.ended(buffer, Outcome::Accessed));
        }
        let started = one_sided::access(self.core, (peer, at, action), (buffer, true))?;
        Ok(started.expect("it has a completion"))
    }

    /// Replaces the [word](Buffer::user_data) that the completion of `operation` will have. False if the
    /// operation has been collected, or is another worker's.
    #[inline]
    pub fn set_user_data(&mut self, operation: Operation, user_data: u64) -> bool {
        self.core.cx.operations.set_user_data(operation, user_data)
    }

    /// Publishes a copy of `data`, and returns its sequence number. There is no backlog for this,
    /// so a handler that meets back-pressure can [put its message back](Message::put_back).
    #[inline(always)]
    pub fn publish(&mut self, publisher: Publisher, data: &[u8]) -> Result<u64, SendError> {
        self.publish_in_place(
            publisher,
            data.len(),
            #[inline(always)]
            move |room| copy_bytes(room, data),
        )
    }

    /// Publishes a message of `len` bytes, which `fill` writes straight into the history. It must
    /// write them all: the room may start out with the bytes of earlier messages.
    #[inline(always)]
    pub fn publish_in_place(
        &mut self,
        publisher: Publisher,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, SendError> {
        let sequence = match self.core.groups.publication(publisher) {
            Some(publication) => publication.publish(len, self.core.cx.io.network.corked, fill),
            None => 0,
        };
        if sequence != 0 {
            Ok(sequence)
        } else {
            Err(refusal_to_publish(self.core, publisher, len))
        }
    }

    /// As [`publish`](Self::publish), and subscribers see when it was published, arrived and was handed
    /// over, on `clock`.
    pub fn publish_timed(
        &mut self,
        publisher: Publisher,
        data: &[u8],
        clock: TimeSource,
    ) -> Result<u64, SendError> {
        let (sent, is_corked) = (Stamp::new(clock, clock.now_ns()), self.core.cx.io.network.corked);
        match self
            .core
            .groups
            .publication(publisher)
            .map(|it| it.publish_timed(data, sent, is_corked))
        {
            Some(sequence @ 1..) => Ok(sequence),
            _ => Err(refusal_to_publish(self.core, publisher, data.len() + Entry::TIME)),
        }
    }

    /// Claims room in the history for a message of up to `len` bytes.
    #[inline]
    pub fn claim_publisher_slot(
        &mut self,
        publisher: Publisher,
        len: usize,
    ) -> Result<Slot<'_>, SendError> {
        Slot::claim(Holder::Sender(self.core), Recipient::Group(publisher), len, self.is_reply)
    }

    /// Leaves a message for which there is no handler.
    pub(super) fn leave_unhandled(&mut self, message: Message) {
        self.core.refusal = Refusal::Unhandled;
        message.put_back();
    }
}

impl std::fmt::Debug for Sender<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Sender").finish_non_exhaustive()
    }
}

/// The short way, for `len` bytes of the program's behind `prefix` of ours.
#[inline(always)]
fn try_send(
    core: &mut Core,
    peer: Peer,
    (kind, label): (u8, u32),
    (prefix, len): (usize, usize),
    fill: impl FnOnce(&mut [u8]),
) -> Option<u64> {
    match core.peers.session(peer) {
        Some(session) if len <= core.cx.io.limits.eager_limit => {
            session.endpoint.try_send(kind, label, prefix + len, fill, &mut core.cx.io)
        }
        _ => None,
    }
}

#[inline(always)]
fn try_send_tagged(
    core: &mut Core,
    peer: Peer,
    Envelope { context, tag, immediate, synchronous, .. }: Envelope,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Option<u64> {
    if synchronous {
        return None;
    }
    try_send(
        core,
        peer,
        (Kind::TAGGED, context),
        (size_of::<TagHeader>(), len),
        #[inline(always)]
        move |body| {
            let (header, data) = body.split_at_mut(size_of::<TagHeader>());
            header[..8].copy_from_slice(&tag.to_le_bytes());
            header[8..].copy_from_slice(&immediate.to_le_bytes());
            fill(data);
        },
    )
}

#[cold]
#[inline(never)]
fn send_active(
    core: &mut Core,
    peer: Peer,
    (channel, is_reply): (u8, bool),
    len: usize,
    mut fill: impl FnMut(&mut [u8]),
) -> Result<u64, SendError> {
    send_copy(core, peer, &Outgoing::active(channel, is_reply), len, &mut fill)
}

/// It takes the envelope in parts, so that the short way need not put it in memory.
#[cold]
#[inline(never)]
fn send_tagged(
    core: &mut Core,
    peer: Peer,
    (context, tag): (u32, u64),
    immediate: u64,
    (synchronous, is_reply): (bool, bool),
    data: &[u8],
) -> Result<u64, SendError> {
    let envelope = Envelope { context, tag, immediate, synchronous };
    let outgoing = Outgoing::tagged(envelope, is_reply);
    send_copy(core, peer, &outgoing, data.len(), &mut |room| copy_bytes(room, data))
}

#[inline(always)]
fn send_copy(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    len: usize,
    fill: &mut dyn FnMut(&mut [u8]),
) -> Result<u64, SendError> {
    if let Some(session) = core.peers.session(peer)
        && let Some(number) = outgoing.try_pack(len, fill, &mut session.endpoint, &mut core.cx.io)
    {
        return Ok(number);
    }
    send_in_any_way(core, peer, outgoing, len, fill)
}

#[inline(never)]
fn send_in_any_way(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    len: usize,
    fill: &mut dyn FnMut(&mut [u8]),
) -> Result<u64, SendError> {
    let sent = coalescing::around(core, peer, len, |core| {
        let (session, cx) = core.contact(peer)?;
        outgoing.send_copy(len, fill, &mut session.endpoint, &mut session.sends, cx)
    });
    after_send(core, peer, outgoing, sent.as_ref().err());
    sent
}

#[inline(never)]
fn post(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    buffer: Buffer,
) -> Result<Operation, Rejected> {
    let posted = coalescing::around(core, peer, buffer.len(), |core| match core.contact(peer) {
        Ok((session, cx)) => outgoing.post(buffer, &mut session.endpoint, &mut session.sends, cx),
        Err(failure) => Err(SendError::from(failure).rejecting(buffer)),
    });
    after_send(core, peer, outgoing, posted.as_ref().err().map(|rejected| &rejected.error));
    posted
}

pub(super) fn after_send(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    error: Option<&SendError>,
) {
    match error {
        None => core.schedule(peer),
        Some(SendError::Busy) => core.refusal = Refusal::Blocked(peer, outgoing.stream),
        Some(_) => {}
    }
}

/// Takes the result of an out-of-line send apart and puts it together again, so that the inlined
/// send beside it can keep its own in registers.
#[inline(always)]
fn apart(sent: Result<u64, SendError>) -> Result<u64, SendError> {
    let number = sent?;
    Ok(number)
}

#[cold]
#[inline(never)]
pub(super) fn refusal_to_publish(core: &mut Core, publisher: Publisher, size: usize) -> SendError {
    match core.groups.publication(publisher).map(|it| it.limit().ok_or(it.failure())) {
        Some(Ok(limit)) if size > limit => SendError::ExceedsHistory { size, limit },
        Some(Ok(_)) => SendError::Busy,
        Some(Err(Some(failure))) => failure.into(),
        _ => publisher_closed().into(),
    }
}

pub fn publisher_closed() -> Failure {
    new_failure(Cause::Closed, "the publisher is closed, or is another worker's; make a new one")
}
