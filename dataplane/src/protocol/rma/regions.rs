//! A worker's keys, and the verdict on each access.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use foldhash::HashMap;

use super::{DenialReason, RegionKey, Rights};
use crate::base::{MemoryError, Nanos, Peer, random_word};
use crate::memory::{Buffer, Memory, Region, SharedFile, Span};
use crate::wire::{AccessHeader, FileOffer};

/// Peers that a key is known to have been offered to. Forgetting one only repeats an offer.
const MAX_OFFERED: usize = 1024;

pub(super) struct Grant {
    pub memory: Arc<Memory>,
    rights: Rights,
    offered_to: Vec<Peer>,
}

#[derive(Default)]
pub struct Regions {
    /// Set by a region that is dropped with keys. It also tells this worker's regions from another's.
    has_dropped: Arc<AtomicBool>,
    grants: HashMap<u64, Grant>,
    /// When a peer last accessed one, or tried to.
    pub accessed_at: Option<Nanos>,
}

/// The part of `all` that an access reaches, if `granted` allows it and it is aligned to `size`.
#[inline(always)]
pub(super) fn judge(
    (all, granted): (Span<'_>, u8),
    (offset, len): (u64, u64),
    (needed, size): (Rights, usize),
) -> Result<Span<'_>, DenialReason> {
    if granted & needed.0 == 0 {
        return Err(DenialReason::Rights);
    }
    let span = all.part(offset, len).ok_or(DenialReason::Range)?;
    if span.is_aligned(size) || len == 0 { Ok(span) } else { Err(DenialReason::Alignment) }
}

impl Regions {
    /// Nothing if the buffer is in several pieces.
    pub fn register(&self, buffer: Buffer) -> Option<Region> {
        Region::of_buffer(buffer, self.has_dropped.clone())
    }

    /// How to make a region in the library's memory. That may take long, so it needs no worker.
    pub fn allocator(&self) -> impl FnOnce(usize) -> Result<Region, MemoryError> + use<> {
        let worker = self.has_dropped.clone();
        move |len| Ok(Region::of_file(SharedFile::create(len)?, worker))
    }

    pub fn owns(&self, region: &Region) -> bool {
        Arc::ptr_eq(&region.keys.worker, &self.has_dropped)
    }

    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    /// Makes a key to one of our regions. Nothing if the `chosen` one is in use.
    pub fn grant(
        &mut self,
        region: &mut Region,
        rights: Rights,
        chosen: Option<RegionKey>,
    ) -> Option<RegionKey> {
        let is_free = |key: &u64| self.grants.get(key).is_none_or(|it| it.memory.is_closed());
        let key = match chosen {
            Some(key) => Some(key.to_bits()).filter(is_free)?,
            None => std::iter::repeat_with(random_word).find(is_free)?,
        };
        let memory = region.memory.clone();
        self.grants.insert(key, Grant { memory, rights, offered_to: Vec::new() });
        region.keys.granted.push(key);
        Some(RegionKey::from_bits(key))
    }

    /// Lets no other access to the region begin. Says whether one may be under way.
    pub fn revoke(&mut self, region: &mut Region) -> bool {
        region.memory.close();
        region.keys.granted.drain(..).for_each(|key| _ = self.grants.remove(&key));
        region.is_in_use()
    }

    /// The same for each region that is `meant`.
    pub fn close(&self, is_meant: impl Fn(&Memory) -> bool) {
        let all = self.grants.values().map(|grant| &grant.memory);
        all.filter(|it| is_meant(it)).for_each(|memory| memory.close());
    }

    /// Takes the memory of the regions that have been dropped.
    pub fn sweep(&mut self) -> Vec<Arc<Memory>> {
        if !(self.has_dropped.load(Relaxed) && self.has_dropped.swap(false, Acquire)) {
            return Vec::new();
        }
        self.grants.extract_if(|_, it| it.memory.is_closed()).map(|(_, it)| it.memory).collect()
    }

    /// The grant that allows an access.
    #[inline]
    pub(super) fn check(
        &mut self,
        header: &AccessHeader,
        needs: (Rights, usize),
    ) -> Result<&mut Grant, DenialReason> {
        let grant = self.grants.get_mut(&header.key.get()).filter(|it| !it.memory.is_closed());
        let grant = grant.ok_or(DenialReason::Key)?;
        let range = (header.offset.get(), header.rest.get());
        judge((grant.memory.span(), grant.rights.0), range, needs)?;
        Ok(grant)
    }
}

impl Grant {
    /// What lets a peer on this host map the region, unless it has had that.
    pub fn offer(&mut self, key: u64, peer: Peer) -> Option<FileOffer> {
        let file = self.memory.file().filter(|_| !self.offered_to.contains(&peer))?;
        if self.offered_to.len() == MAX_OFFERED {
            self.offered_to.clear();
        }
        self.offered_to.push(peer);
        Some(file.offer(key, self.rights.0))
    }
}

impl Drop for Regions {
    fn drop(&mut self) {
        self.close(|_| true);
    }
}
