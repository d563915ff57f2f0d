//! A worker's handles, and whom each stands for. Its owner and the control thread share it.

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use hashbrown::HashTable;
use spinwire_dataplane::base::{Peer, generation_of, grow_sparingly, new_peer};

use super::Key;
use super::dormancy::Dormant;
use crate::Address;
use crate::address::Identity;

pub struct Directory {
    slots: Vec<Slot>,
    /// Lowest first, so that indices stay dense.
    free: BinaryHeap<Reverse<u32>>,
    /// These hold only indices, since the slots have the keys.
    by_identity: HashTable<u32>,
    dormant_by_key: HashTable<u32>,
    /// Handles that their addresses still give, though they have ended. Only if the owner asks.
    ended: Option<HashMap<Peer, Identity>>,
    hasher: RandomState,
    limit: usize,
}

struct Slot {
    generation: u32,
    state: State,
}

enum State {
    Free,
    /// Nothing has been sent to it.
    Known(Address),
    /// The control thread has a connection for it, or is making one.
    Engaged {
        identity: Option<Identity>,
        label: Box<str>,
    },
    /// The connection is idle, and this is all that the control thread has of it.
    Dormant(Dormant),
    /// Waiting for the worker's release.
    Ended {
        label: Box<str>,
    },
}

const _: () = assert!(size_of::<Slot>() <= 112);

impl Slot {
    fn identity(&self) -> Option<Identity> {
        match &self.state {
            State::Known(address) => Some(address.identity()),
            State::Engaged { identity, .. } => *identity,
            State::Dormant(dormant) => Some(dormant.identity()),
            State::Free | State::Ended { .. } => None,
        }
    }

    fn dormant_key(&self) -> Option<Key> {
        if let State::Dormant(dormant) = &self.state { Some(dormant.key()) } else { None }
    }
}

impl Directory {
    pub fn new(limit: usize) -> Self {
        let (slots, free, by_identity, dormant_by_key, hasher) = Default::default();
        Self { slots, free, by_identity, dormant_by_key, ended: None, hasher, limit }
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The handle for `address`, made if need be. `None` if the directory is full.
    pub fn know(&mut self, address: &Address) -> Option<Peer> {
        let identity = address.identity();
        let ended = self.ended.iter().flatten().find(|(_, it)| **it == identity);
        match ended {
            Some((&peer, _)) if self.find(identity).is_none() => Some(peer),
            _ => self.find_or_add(identity, State::Known(*address)),
        }
    }

    pub fn remember_ended(&mut self) {
        self.ended.get_or_insert_default();
    }

    pub fn forget_ended(&mut self, peer: Peer) {
        self.forget(peer);
        self.ended.as_mut().map(|ended| ended.remove(&peer));
    }

    /// The handle for a peer that has made contact. One that came by key always gets a new one.
    pub fn admit(&mut self, identity: Option<Identity>, label: &str) -> Option<Peer> {
        let engaged = || State::Engaged { identity, label: label.into() };
        let Some(identity) = identity else { return self.add(engaged()) };
        let peer = self.find_or_add(identity, engaged())?;
        self.slots[peer.index()].state = engaged();
        Some(peer)
    }

    /// The address to contact, the first time that this is asked.
    pub fn engage(&mut self, peer: Peer) -> Option<Address> {
        let state = self.state_mut(peer)?;
        let State::Known(address) = *state else { return None };
        let label = address.to_string().into();
        *state = State::Engaged { identity: Some(address.identity()), label };
        Some(address)
    }

    pub fn relabel(&mut self, peer: Peer, text: &str) {
        if let Some(State::Engaged { label, .. }) = self.state_mut(peer) {
            *label = text.into();
        }
    }

    pub fn is_live(&self, peer: Peer) -> bool {
        matches!(
            self.state(peer),
            Some(State::Known(_) | State::Engaged { .. } | State::Dormant(_))
        )
    }

    pub fn describe(&self, peer: Peer) -> String {
        self.label(peer).map_or_else(|| peer.to_string(), |label| format!("{peer} ({label})"))
    }

    /// The peer's name and whereabouts, as far as they are known.
    pub fn label(&self, peer: Peer) -> Option<String> {
        match self.state(peer)? {
            State::Known(address) => Some(address.to_string()),
            State::Engaged { label, .. } | State::Ended { label } => Some(label.to_string()),
            State::Dormant(dormant) => Some(dormant.label()),
            State::Free => None,
        }
    }

    /// Makes the peer's address give a new handle from now on, unless ended ones are remembered.
    pub fn forget(&mut self, peer: Peer) {
        if self.state(peer).is_some() {
            let identity = self.slots[peer.index()].identity();
            if unlist(&mut self.by_identity, self.hasher.hash_one(identity), peer)
                && let Some(ended) = &mut self.ended
            {
                ended.extend(identity.map(|identity| (peer, identity)));
            }
        }
    }

    /// The live handle for a worker, if there is one.
    pub fn find(&self, identity: Identity) -> Option<Peer> {
        let is_it = |&index: &u32| self.slots[index as usize].identity() == Some(identity);
        let found = self.by_identity.find(self.hasher.hash_one(Some(identity)), is_it);
        found.map(|&index| self.handle(index))
    }

    /// Keeps the connection of a peer that is engaged.
    pub(super) fn store(&mut self, peer: Peer, dormant: Dormant) {
        self.slots[peer.index()].state = State::Dormant(dormant);
        let hash = |&index: &u32| self.hasher.hash_one(self.slots[index as usize].dormant_key());
        let index = peer.index() as u32;
        self.dormant_by_key.insert_unique(hash(&index), index, hash);
    }

    pub(super) fn take_dormant(&mut self, peer: Peer) -> Option<Dormant> {
        let state = self.state_mut(peer)?;
        let State::Dormant(dormant) = state else { return None };
        let engaged =
            State::Engaged { identity: Some(dormant.identity()), label: dormant.label().into() };
        let State::Dormant(dormant) = std::mem::replace(state, engaged) else { return None };
        unlist(&mut self.dormant_by_key, self.hasher.hash_one(Some(dormant.key())), peer);
        Some(dormant)
    }

    pub(super) fn dormant_by_key(&self, key: Key) -> Option<Peer> {
        let is_it = |&index: &u32| self.slots[index as usize].dormant_key() == Some(key);
        let found = self.dormant_by_key.find(self.hasher.hash_one(Some(key)), is_it);
        found.map(|&index| self.handle(index))
    }

    pub(super) fn dormant_peers(&self) -> Vec<Peer> {
        self.dormant_by_key.iter().map(|&index| self.handle(index)).collect()
    }

    pub fn end(&mut self, peer: Peer) {
        self.forget(peer);
        if let Some(state) = self.state_mut(peer)
            && let State::Engaged { label, .. } = state
        {
            *state = State::Ended { label: std::mem::take(label) };
        }
    }

    pub fn release(&mut self, peer: Peer) {
        self.forget(peer);
        if let Some(state) = self.state_mut(peer) {
            *state = State::Free;
            self.free.push(Reverse(peer.index() as u32));
        }
    }

    fn handle(&self, index: u32) -> Peer {
        new_peer(index, self.slots[index as usize].generation)
    }

    fn find_or_add(&mut self, identity: Identity, state: State) -> Option<Peer> {
        if let Some(peer) = self.find(identity) {
            return Some(peer);
        }
        let index = self.add(state)?.index() as u32;
        let hash = |&index: &u32| self.hasher.hash_one(self.slots[index as usize].identity());
        self.by_identity.insert_unique(hash(&index), index, hash);
        Some(self.handle(index))
    }

    fn add(&mut self, state: State) -> Option<Peer> {
        if self.free.is_empty() && self.slots.len() < self.limit {
            self.free.push(Reverse(self.slots.len() as u32));
            grow_sparingly(&mut self.slots, Slot { generation: 0, state: State::Free });
        }
        let Reverse(index) = self.free.pop()?;
        let slot = &mut self.slots[index as usize];
        *slot = Slot { generation: next_generation(), state };
        Some(new_peer(index, slot.generation))
    }

    fn state(&self, peer: Peer) -> Option<&State> {
        let slot = self.slots.get(peer.index())?;
        let current = slot.generation == generation_of(peer) && !matches!(slot.state, State::Free);
        current.then_some(&slot.state)
    }

    fn state_mut(&mut self, peer: Peer) -> Option<&mut State> {
        self.state(peer)?;
        Some(&mut self.slots[peer.index()].state)
    }
}

/// One sequence serves the whole process, so that no worker takes another's handle for its own.
/// It wraps around, and skips 0.
fn next_generation() -> u32 {
    static NEXT: AtomicU32 = AtomicU32::new(1);
    loop {
        match NEXT.fetch_add(1, Relaxed) {
            0 => {}
            generation => return generation,
        }
    }
}

/// Says whether it was listed.
fn unlist(table: &mut HashTable<u32>, hash: u64, peer: Peer) -> bool {
    table.find_entry(hash, |&index| index as usize == peer.index()).map(|it| it.remove()).is_ok()
}
