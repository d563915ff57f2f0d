//! Sending in two steps: a claim for room, and a commit once the program has written there.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;

use zerocopy::IntoBytes;

use super::Core;
use super::engine::Engine;
use super::gate::Held;
use super::sender::{after_send, refusal_to_publish};
use crate::base::Peer;
use crate::multicast::Publisher;
use crate::protocol::{Outgoing, SendError};

/// Whom a slot's message is for.
#[derive(Clone, Copy)]
pub enum Recipient {
    /// With the channel.
    Peer(Peer, u8),
    Group(Publisher),
}

/// The worker's side of its slot.
#[derive(Default)]
pub struct Claimed {
    /// With the length that was claimed.
    open: Option<(Recipient, usize)>,
    /// Where a message to a peer is written if that cannot be in a ring. Words keep it aligned.
    staging: Vec<u64>,
    is_staged: bool,
}

pub(super) enum Holder<'a> {
    /// It keeps a rescue out.
    Worker(Held<'a, Engine>),
    Sender(&'a mut Core),
}

impl Holder<'_> {
    #[inline]
    fn core(&mut self) -> &mut Core {
        match self {
            Self::Worker(engine) => &mut engine.resume().core,
            Self::Sender(core) => core,
        }
    }
}

/// Room for one message, which is sure to be accepted. It starts out with the bytes of earlier messages.
///
/// Dropping it aborts it. Like a lock's guard it must not be leaked, and its worker is not rescued
/// while it is held.
#[must_use = "dropping a slot aborts it"]
pub struct Slot<'a> {
    holder: Holder<'a>,
    room: NonNull<[u8]>,
}

impl<'a> Slot<'a> {
    #[inline]
    pub(super) fn claim(
        mut holder: Holder<'a>,
        to: Recipient,
        len: usize,
        is_reply: bool,
    ) -> Result<Self, SendError> {
        let core = holder.core();
        core.abort_slot();
        let room = match to {
            Recipient::Peer(peer, channel) => {
                let outgoing = Outgoing::active(channel, is_reply);
                let room = claim_for_peer(core, peer, &outgoing, len);
                after_send(core, peer, &outgoing, room.as_ref().err());
                room?
            }
            Recipient::Group(publisher) => {
                let is_corked = core.cx.io.network.corked;
                let room =
                    core.groups.publication(publisher).and_then(|it| it.claim(len, is_corked));
                room.map(NonNull::from).ok_or_else(|| refusal_to_publish(core, publisher, len))?
            }
        };
        core.slot.open = Some((to, len));
        if let Holder::Worker(engine) = &mut holder {
            engine.suspend();
        }
        Ok(Self { holder, room })
    }

    /// Shortens the message, if it is longer than `len`.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        self.room = NonNull::slice_from_raw_parts(self.room.cast(), len.min(self.room.len()));
    }

    /// Sends or publishes the message, and returns its number.
    #[inline]
    pub fn commit(mut self) -> u64 {
        let len = self.room.len();
        close(self.holder.core(), Some(len))
    }

    /// Gives the room back. Nothing is sent, and no number is used up.
    #[inline]
    pub fn abort(self) {}
}

impl Deref for Slot<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the room is the core's, which nothing else can reach while `holder` has it.
        unsafe { self.room.as_ref() }
    }
}

impl DerefMut for Slot<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above.
        unsafe { self.room.as_mut() }
    }
}

impl Drop for Slot<'_> {
    #[inline]
    fn drop(&mut self) {
        self.holder.core().abort_slot();
    }
}

impl std::fmt::Debug for Slot<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Slot").field("len", &self.room.len()).finish_non_exhaustive()
    }
}

impl Core {
    #[inline]
    pub(super) fn abort_slot(&mut self) {
        if self.slot.open.is_some() {
            close(self, None);
        }
    }
}

fn claim_for_peer(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    len: usize,
) -> Result<NonNull<[u8]>, SendError> {
    if len > core.cx.io.limits.eager_limit {
        return Err(SendError::Invalid(
            "a slot holds eager_limit bytes at most; raise that setting, or use send_in_place",
        ));
    }
    let (session, cx) = core.contact(peer)?;
    let in_ring = session.endpoint.claim(len, (outgoing.stream, outgoing.is_reply), cx)?;
    let (in_ring, slot) = (in_ring.map(NonNull::from), &mut core.slot);
    slot.is_staged = in_ring.is_none();
    Ok(in_ring.unwrap_or_else(|| {
        slot.staging.resize(core.cx.io.limits.eager_limit.div_ceil(8), 0);
        NonNull::from(&mut slot.staging.as_mut_bytes()[..len])
    }))
}

/// Ends the open slot, and sends the bytes that are `kept` of it, if it is not aborted. Returns their
/// number, or else zero.
fn close(core: &mut Core, kept: Option<usize>) -> u64 {
    let Core { slot, peers, groups, cx, .. } = core;
    match slot.open.take() {
        Some((Recipient::Group(publisher), claimed)) => groups
            .publication(publisher)
            .map_or(0, |it| it.close_claim(claimed, kept, cx.io.network.corked)),
        Some((Recipient::Peer(peer, channel), claimed)) => {
            let Some(endpoint) = peers.session(peer).map(|it| &mut it.endpoint) else { return 0 };
            let number = match slot.is_staged {
                true => kept.map_or(0, |len| {
                    endpoint.send_claimed(channel, &slot.staging.as_bytes()[..len], cx)
                }),
                false => endpoint.close_claim(channel, claimed, kept),
            };
            core.schedule(peer);
            number
        }
        None => 0,
    }
}
