//! An endpoint as an origin: reads, writes and atomics. Each completes on delivery.

use spinwire::{Atomics, Buffer, RegionKey, SendError};

use super::Endpoint;
use super::arguments::Options;
use super::regions::with_data;
use super::request::Request;
use super::send::UNSUPPORTED;
use crate::errno::{Errno, Result};
use crate::sys::*;

/// A place in a peer's memory, and what goes there with the access.
#[derive(Clone, Copy)]
pub struct Target {
    pub peer: fi_addr_t,
    pub key: u64,
    pub offset: u64,
    pub data: Option<u64>,
}

#[derive(Clone, Copy)]
pub enum Access<'a> {
    Read,
    Write,
    Atomic { atomics: Atomics<'a>, fetches: bool },
}

impl Access<'_> {
    fn entry_flags(self) -> u64 {
        match self {
            Self::Read => FI_RMA | FI_READ,
            Self::Write => FI_RMA | FI_WRITE,
            Self::Atomic { fetches: true, .. } => FI_ATOMIC | FI_READ,
            Self::Atomic { fetches: false, .. } => FI_ATOMIC | FI_WRITE,
        }
    }
}

impl Endpoint {
    /// `buffer` is told whether the program wants the memory that it writes from back at once.
    /// Without `options` it is an inject, which has no entry unless it fails.
    pub fn access(
        &mut self,
        access: Access,
        target: Target,
        options: Option<Options>,
        buffer: impl FnOnce(bool) -> Result<Buffer>,
    ) -> Result<()> {
        let Some(known) = self.peers.get(target.peer) else {
            return Err(self.unknown(target.peer));
        };
        let flags = options.map_or(FI_INJECT, |options| self.completions.send.flags(options));
        if flags & UNSUPPORTED != 0 {
            return Err(Errno(FI_EBADFLAGS));
        }
        let kind = access.entry_flags();
        let request = Request::new(options.map_or(0, |it| it.context), kind, flags);
        let place = RegionKey::from_bits(target.key).at(target.offset);
        let place = target.data.map_or(place, |data| with_data(place, kind, data));
        let buffer = buffer(flags & FI_INJECT != 0)?;
        let posted = self.operations.access(request, (known.peer, place), access, buffer);
        posted.or_else(|error| match known.explain(error) {
            SendError::Failed(failure) => self.completions.fail_at_once(request, failure),
            error => Err(error.into()),
        })
    }
}
