//! The table of peers. One without a session costs a few words, and no scan looks at it.

use super::session::{Progress, Session};
use crate::base::{Cause, Failure, Peer, generation_of, grow_sparingly, new_failure, new_peer};
use crate::conduit::datagram::{Connection, Dormant};

/// Entries of [`Peers::inactive`] that are allocated together.
const PAGE: usize = 64;
/// No handle with a slot's index equals it.
const VACANT: Peer = new_peer(u32::MAX, 0);

/// What a peer has in place of a session.
pub enum InactivePeer {
    Known,
    /// All of its messages have been handled, each way.
    Dormant(Dormant),
    /// This stays until its slot is reused.
    Ended {
        failure: Failure,
        progress: Progress,
        was_up: bool,
        is_delivered: bool,
    },
}

const _: () = assert!(size_of::<Slot>() + size_of::<InactivePeer>() <= 120);

struct Slot {
    peer: Peer,
    session: Option<Box<Session>>,
}

#[derive(Default)]
pub struct Peers {
    slots: Vec<Slot>,
    /// Apart from the slots, so that those stay dense in the cache.
    inactive: Vec<Option<Box<[InactivePeer; PAGE]>>>,
    /// The peers that have a session. Each session knows its place here.
    awake: Vec<Peer>,
}

impl Peers {
    /// Makes a slot for `peer`, unless it or a successor already has it.
    pub fn know(&mut self, peer: Peer) {
        while self.slots.len() <= peer.index() {
            grow_sparingly(&mut self.slots, Slot { peer: VACANT, session: None });
        }
        let earlier = self.slots[peer.index()].peer;
        if earlier == VACANT || generation_of(peer).wrapping_sub(generation_of(earlier)) as i32 > 0
        {
            self.close(earlier);
            self.set_inactive(peer, InactivePeer::Known);
            self.slots[peer.index()].peer = peer;
        }
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    fn slot(&mut self, peer: Peer) -> Option<&mut Slot> {
        self.slots.get_mut(peer.index()).filter(|slot| slot.peer == peer)
    }

    #[inline(always)]
    pub fn session(&mut self, peer: Peer) -> Option<&mut Session> {
        self.slot(peer)?.session.as_deref_mut()
    }

    #[inline(always)]
    pub fn at(&mut self, index: usize) -> Option<(Peer, &mut Session)> {
        let slot = self.slots.get_mut(index)?;
        Some((slot.peer, slot.session.as_deref_mut()?))
    }

    /// The peer's connection, while it still takes part in the protocol.
    #[inline]
    pub fn connection(&mut self, peer: Peer) -> Option<&mut Connection> {
        self.session(peer).filter(|it| it.ending.is_none())?.endpoint.conduit.datagram_mut()
    }

    pub fn get(&self, peer: Peer) -> Option<&Session> {
        self.slots.get(peer.index()).filter(|slot| slot.peer == peer)?.session.as_deref()
    }

    /// The peers that have a session.
    pub fn awake(&self) -> &[Peer] {
        &self.awake
    }

    pub fn for_each_session(&mut self, mut work: impl FnMut(&mut Session)) {
        for peer in &self.awake {
            self.slots[peer.index()].session.as_deref_mut().map(&mut work);
        }
    }

    /// The peer's session, which `make` gives if it has a slot and no session.
    pub fn open(
        &mut self,
        peer: Peer,
        make: impl FnOnce() -> Box<Session>,
    ) -> Option<&mut Session> {
        let slot = self.slots.get_mut(peer.index()).filter(|slot| slot.peer == peer)?;
        Some(slot.session.get_or_insert_with(|| {
            let mut session = make();
            session.place = self.awake.len();
            self.awake.push(peer);
            session
        }))
    }

    /// Takes the peer's session, if it has one.
    pub fn close(&mut self, peer: Peer) -> Option<Box<Session>> {
        let session = self.slot(peer)?.session.take();
        let place = session.as_ref()?.place;
        self.awake.swap_remove(place);
        if let Some(&moved) = self.awake.get(place) {
            self.session(moved).expect("it is awake").place = place;
        }
        session
    }

    /// Sets what a peer that has a slot has in place of a session, and returns what it had.
    pub fn set_inactive(&mut self, peer: Peer, inactive: InactivePeer) -> InactivePeer {
        let page = peer.index() / PAGE;
        let is_there = matches!(self.inactive.get(page), Some(Some(_)));
        if !is_there && matches!(inactive, InactivePeer::Known) {
            return inactive;
        }
        self.inactive.resize_with(self.inactive.len().max(page + 1), || None);
        let blank = || Box::new(std::array::from_fn(|_| InactivePeer::Known));
        let page = self.inactive[page].get_or_insert_with(blank);
        std::mem::replace(&mut page[peer.index() % PAGE], inactive)
    }

    /// The peer in a slot, and what it has in place of a session.
    pub fn inactive_at(&self, index: usize) -> Option<(Peer, &InactivePeer)> {
        let peer = self.slots.get(index)?.peer;
        let page = self.inactive.get(index / PAGE).and_then(Option::as_deref);
        Some((peer, page.map_or(&InactivePeer::Known, |page| &page[index % PAGE])))
    }

    /// Nothing for a handle that has no slot.
    pub fn inactive(&self, peer: Peer) -> Option<&InactivePeer> {
        self.inactive_at(peer.index()).filter(|&(owner, _)| owner == peer).map(|(_, it)| it)
    }

    pub fn shrink_list(&mut self, capacity: usize) {
        self.awake.shrink_to(capacity);
    }

    /// Why nothing more can be sent to `peer`, if that is so.
    pub fn failure(&mut self, peer: Peer) -> Option<Failure> {
        if let Some(session) = self.session(peer) {
            return Some(session.ending.as_ref()?.failure.clone());
        }
        match self.inactive(peer) {
            Some(InactivePeer::Ended { failure, .. }) => Some(failure.clone()),
            Some(_) => None,
            None => Some(new_failure(
                Cause::Closed,
                format!("{peer} has ended, or was never this worker's; ask it for the peer again"),
            )),
        }
    }
}
