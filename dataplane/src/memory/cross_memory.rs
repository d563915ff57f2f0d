//! Copying a large message straight between two processes' memory, by both ends at once.

use std::io;
use std::ops::Range;

use crate::base::Nanos;
use crate::link::shm::RemoteMemory;

/// Below this, waking the sender to help costs more than it saves.
pub const SHARE_FROM: usize = 32 << 10;
/// The most that one poll copies.
pub const MAX_PART: usize = 512 << 10;
const PAGE: usize = 4096;

/// How a shared transfer is cut up: in halves, or in more parts if those would be long.
#[derive(Clone, Copy)]
struct Parts {
    len: usize,
    each: usize,
}

impl Parts {
    fn of(len: usize) -> Self {
        Self { len, each: len.div_ceil(2).next_multiple_of(PAGE).clamp(PAGE, MAX_PART) }
    }

    fn count(self) -> u32 {
        self.len.div_ceil(self.each) as u32
    }

    fn range(self, part: u32) -> Range<usize> {
        let start = part as usize * self.each;
        start..self.len.min(start + self.each)
    }
}

/// What the claims call a large put or get. No message's transfer has it.
pub const INVITED: u32 = 1;

/// What the claims call the transfer of a message. It is never zero.
pub fn serial(message: u64) -> u32 {
    message as u32 | 1 << 31
}

/// Has `copy` deal with one part of a buffer of the peer's, if one can be claimed, and says whether that
/// was the last. After an error the peer sees to the rest.
pub fn claim_part(
    remote: &mut RemoteMemory,
    serial: u32,
    len: usize,
    copy: impl FnOnce(&mut RemoteMemory, Range<usize>) -> io::Result<()>,
) -> io::Result<Option<bool>> {
    let parts = Parts::of(len);
    let Some(part) = remote.claims_out.claim(serial, parts.count()) else { return Ok(None) };
    let copied = copy(remote, parts.range(part));
    remote.claims_out.report(copied.is_ok());
    copied.map(|()| Some(part + 1 == parts.count()))
}

/// The receiver's part in a direct copy.
pub enum Copying {
    Alone { offset: usize },
    Shared(Sharing),
}

pub struct Sharing {
    serial: u32,
    /// The part that was claimed as the transfer opened, until it is copied.
    first: Option<u32>,
    mine: u32,
    /// All the claims, once no more are allowed.
    claimed: Option<u32>,
    error: Option<io::Error>,
}

pub enum Copied {
    Part,
    /// The sender is still writing one.
    Nothing,
    All,
}

impl Copying {
    /// Claims the first part at once, so that each end copies the same half every time and finds
    /// it in its own cache.
    pub fn shared(remote: &RemoteMemory, message: u64) -> Self {
        let serial = serial(message);
        remote.claims_in.open(serial);
        let first = remote.claims_in.claim(serial, 1);
        let mine = first.is_some().into();
        Self::Shared(Sharing { serial, first, mine, claimed: None, error: None })
    }

    /// Leaves every part to the peer.
    pub fn invited(remote: &RemoteMemory) -> Self {
        remote.claims_in.open(INVITED);
        Self::Shared(Sharing { serial: INVITED, first: None, mine: 0, claimed: None, error: None })
    }

    /// Copies one part. After an error, the sender writes no more either.
    pub fn step(
        &mut self,
        remote: &mut RemoteMemory,
        from: u64,
        to: &mut [u8],
        now: Nanos,
    ) -> io::Result<Copied> {
        let sharing = match self {
            Self::Shared(sharing) => sharing,
            Self::Alone { offset } => {
                let (start, end) = (*offset, to.len().min(*offset + MAX_PART));
                remote.read(from.wrapping_add(start as u64), &mut to[start..end], now)?;
                *offset = end;
                return Ok(if end == to.len() { Copied::All } else { Copied::Part });
            }
        };
        let parts = Parts::of(to.len());
        let claim =
            || remote.claims_in.claim(sharing.serial, parts.count()).inspect(|_| sharing.mine += 1);
        if sharing.claimed.is_none()
            && let Some(part) = sharing.first.take().or_else(claim)
        {
            let range = parts.range(part);
            let address = from.wrapping_add(range.start as u64);
            sharing.error = remote.read(address, &mut to[range], now).err();
            if sharing.error.is_none() {
                return Ok(Copied::Part);
            }
        }
        if sharing.close(remote) {
            return Ok(Copied::Nothing);
        }
        sharing.error.take().map_or(Ok(()), Err)?;
        if remote.claims_in.reports().1 && sharing.claimed == Some(parts.count()) {
            return Ok(Copied::All);
        }
        // The sender could not write a part.
        *self = Self::Alone { offset: 0 };
        Ok(Copied::Part)
    }
}

impl Sharing {
    /// Allows no more claims, and says whether the sender has one that it has not reported.
    fn close(&mut self, remote: &RemoteMemory) -> bool {
        let claimed = *self.claimed.get_or_insert_with(|| remote.claims_in.close());
        self.mine.saturating_add(remote.claims_in.reports().0) < claimed
    }
}

/// A copy to or from a buffer of ours that the peer may have begun.
pub struct PendingWrite {
    sharing: Sharing,
    remote: RemoteMemory,
}

impl PendingWrite {
    /// Gives up a copy, and lets the sender begin no other write on this connection.
    pub fn after_revoking(mut sharing: Sharing, remote: &RemoteMemory) -> Option<Self> {
        remote.revoke();
        sharing.close(remote).then(|| Self { sharing, remote: remote.clone() })
    }

    pub fn is_over(&mut self) -> bool {
        !self.sharing.close(&self.remote) || self.remote.is_gone() || self.remote.is_stopped()
    }
}
