//! Remote memory access: regions, and puts, gets and atomics on those of peers.

use std::time::Duration;

use spinwire_dataplane::protocol::rma::Action;
use spinwire_dataplane::worker::one_sided;

use super::Worker;
use crate::topology::Topology;
use crate::{
    Atomic, Atomics, Buffer, Error, Number, Operation, Outcome, Peer, Region, RegionKey, Rejected,
    Remote, Rights, SendError, SetupError,
};

impl Worker {
    /// Makes a region of the program's own memory. A [borrowed](Buffer::borrowed) buffer must stay valid
    /// until the region is [deregistered](Self::deregister), or else until both it and the worker are dropped.
    pub fn register(&mut self, buffer: impl Into<Buffer>) -> Result<Region, Error> {
        let region = self.driver.core(|core| core.cx.regions.register(buffer.into()));
        let scattered = "a region must be one piece of memory; register each piece by itself";
        Ok(region.ok_or(SendError::Unusable)?.ok_or(SendError::Invalid(scattered))?)
    }

    /// Makes a region of `len` zeros in the library's shared memory. Peers on this host map it, and then
    /// access it without this process. It holds one descriptor.
    pub fn allocate(&mut self, len: usize) -> Result<Region, Error> {
        // Regions that were dropped give their memory and descriptors back first.
        drop(self.driver.core(one_sided::sweep_regions));
        let allocate =
            self.driver.core(|core| core.cx.regions.allocator()).ok_or(SendError::Unusable)?;
        Topology::of(self.link.node()).near_device(|| {
            allocate(len).map_err(|error| SetupError::Memory(error.to_string()).into())
        })
    }

    /// Makes a key that opens `region`, with `rights`, to any peer that is told it.
    pub fn grant(&mut self, region: &mut Region, rights: Rights) -> Result<RegionKey, Error> {
        self.make_key(region, rights, None)
    }

    /// As [`grant`](Self::grant), with a key of the caller's choosing, which peers may be able to guess.
    pub fn grant_as(
        &mut self,
        region: &mut Region,
        rights: Rights,
        key: RegionKey,
    ) -> Result<(), Error> {
        self.make_key(region, rights, Some(key)).map(drop)
    }

    fn make_key(
        &mut self,
        region: &mut Region,
        rights: Rights,
        chosen: Option<RegionKey>,
    ) -> Result<RegionKey, Error> {
        self.check_owner(region)?;
        let key = self.driver.core(|core| core.cx.regions.grant(region, rights, chosen));
        key.ok_or(SendError::Unusable)?.ok_or(Error::KeyInUse)
    }

    /// Makes the region's keys useless and ends the accesses that are under way, without waiting for any
    /// peer. Nothing touches the memory afterwards. Returns the vector that was registered, if it was one.
    pub fn deregister(&mut self, region: Region) -> Result<Vec<u8>, Error> {
        self.check_owner(&region)?;
        Ok(self
            .driver
            .core(|core| one_sided::deregister(core, region))
            .ok_or(SendError::Unusable)?)
    }

    fn check_owner(&mut self, region: &Region) -> Result<(), SendError> {
        let is_ours =
            self.driver.core(|core| core.cx.regions.owns(region)).ok_or(SendError::Unusable)?;
        is_ours.then_some(()).ok_or(SendError::Invalid(
            "the region is another worker's; use the worker that made it",
        ))
    }

    /// Writes a copy of `data` to a peer's region. It has no completion: a
    /// [flush](Self::flush_remote) says how it ended. After [`SendError::Busy`], poll and try again.
    ///
    /// Accesses to one peer take effect once each, in the order of their calls.
    #[inline(always)]
    pub fn put(&mut self, peer: Peer, at: Remote, data: &[u8]) -> Result<(), SendError> {
        let put = self.driver.send(
            #[inline(always)]
            move |sender| sender.put(peer, at, data).map(|()| 0),
        );
        put.map(drop)
    }

    /// Changes a number in a peer's region. As a [`put`](Self::put), it has no completion.
    #[inline(always)]
    pub fn atomic<T: Number>(
        &mut self,
        peer: Peer,
        at: Remote,
        atomic: Atomic<T>,
    ) -> Result<(), SendError> {
        let changed = self.driver.send(
            #[inline(always)]
            move |sender| sender.atomic(peer, at, atomic).map(|()| 0),
        );
        changed.map(drop)
    }

    /// Writes `buffer` to a peer's region, and completes when that has taken effect.
    #[inline]
    pub fn post_put(
        &mut self,
        peer: Peer,
        at: Remote,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver.post(buffer.into(), |core, buffer| core.sender().post_put(peer, at, buffer))
    }

    /// Fills `buffer` from a peer's region.
    #[inline]
    pub fn post_get(
        &mut self,
        peer: Peer,
        at: Remote,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver.post(buffer.into(), |core, buffer| core.sender().post_get(peer, at, buffer))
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
        self.driver.post(buffer.into(), |core, buffer| {
            core.sender().post_atomics(peer, at, atomics, buffer)
        })
    }

    /// As [`flush_remote`](Self::flush_remote), for a caller that polls by itself.
    pub fn post_flush(&mut self, peer: Peer, user_data: u64) -> Result<Operation, SendError> {
        self.driver
            .core(|core| core.sender().post_flush(peer, user_data))
            .ok_or(SendError::Unusable)?
    }

    /// Polls until every access to `peer` so far has ended. The error is that of the first which has no
    /// completion and was denied or lost, if there was one since the last flush.
    #[inline(always)]
    pub fn flush_remote(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        match self.driver.core(|core| one_sided::is_flushed(core, peer)) {
            Some(true) => Ok(()),
            _ => self.wait_for_flush(peer, timeout),
        }
    }

    #[inline(never)]
    fn wait_for_flush(&mut self, peer: Peer, timeout: Duration) -> Result<(), Error> {
        self.check_interrupt()?;
        let operation = self.post_flush(peer, 0)?;
        self.wait_for_access(peer, operation, timeout).map(drop)
    }

    /// Fills `to` from a peer's region, polling until that is done.
    #[inline(always)]
    pub fn get(
        &mut self,
        peer: Peer,
        at: Remote,
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        self.fetch((peer, at, Action::Get), to, timeout)
    }

    /// Changes a number in a peer's region, and polls until it can return the old value. After a timeout
    /// or an interrupt the change may still take effect.
    #[inline(always)]
    pub fn fetch_atomic<T: Number>(
        &mut self,
        peer: Peer,
        at: Remote,
        atomic: Atomic<T>,
        timeout: Duration,
    ) -> Result<T, Error> {
        let mut old = T::new_zeroed();
        self.fetch((peer, at, Action::Atomics(atomic.as_array())), old.as_mut_bytes(), timeout)?;
        Ok(old)
    }

    #[inline(always)]
    fn fetch(
        &mut self,
        (peer, at, action): (Peer, Remote, Action),
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        let is_done = self.driver.core(
            #[inline(always)]
            |core| one_sided::fetch_in_place(core, (peer, at, action), to),
        );
        if is_done == Some(true) {
            Ok(())
        } else {
            self.fetch_from_peer((peer, at, action), to, timeout)
        }
    }

    /// Through a vector of ours, which the access can keep if the time runs out.
    #[inline(never)]
    fn fetch_from_peer(
        &mut self,
        access: (Peer, Remote, Action),
        to: &mut [u8],
        timeout: Duration,
    ) -> Result<(), Error> {
        const KEPT: usize = 64 << 10;
        let mut room = std::mem::take(&mut self.spare);
        room.resize(to.len(), 0);
        let (operation, left) = self.post_patiently(room, timeout, |core, room| {
            one_sided::access(core, access, (room.into(), true))
                .map(|it| it.expect("it has a completion"))
        })?;
        let room = self.wait_for_access(access.0, operation, left)?;
        to.copy_from_slice(&room);
        (room.len() <= KEPT).then(|| self.spare = room);
        Ok(())
    }

    fn wait_for_access(
        &mut self,
        peer: Peer,
        operation: Operation,
        timeout: Duration,
    ) -> Result<Vec<u8>, Error> {
        let ended = self.keep_waiting(timeout, |core| core.completion_of(operation));
        if !matches!(ended, Ok(Some(_))) {
            self.driver.core(|core| one_sided::forget_access(core, peer, operation));
        }
        let Some(completion) = ended? else {
            return Err(Error::TimedOut(format!(
                "after {timeout:?}, {} has not answered an access; check that its process runs, or wait longer",
                self.describe(peer)
            )));
        };
        error_in(completion.outcome).map_or(Ok(completion.buffer), Err)
    }
}

pub(super) fn error_in(outcome: Outcome) -> Option<Error> {
    match outcome {
        Outcome::Denied(denial) => Some(denial.into()),
        Outcome::Failed(failure) => Some(failure.into()),
        _ => None,
    }
}
