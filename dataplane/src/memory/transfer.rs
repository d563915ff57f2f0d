//! One large message on its way in, and how far it has come.

use zerocopy::IntoBytes;

use super::Buffer;
use super::cross_memory::{Copying, PendingWrite};
use super::rdma_read::{Pin, Reading};
use super::tiling::Tiling;
use crate::conduit::{Conduit, Io};
use crate::wire::{ClearToSend, Kind};

/// The receiver's side of one transfer.
pub struct Transfer {
    pub message: u64,
    /// Where the sender has the bytes, or zero.
    pub(super) address: u64,
    /// How many are wanted.
    pub len: usize,
    /// Declared, and so dropped, before the buffer that it has registered.
    pub(super) stage: Stage,
    pub buffer: Buffer,
    pub was_resent: bool,
    /// Whether it is never to come in chunks.
    pub(super) is_direct: bool,
}

/// What can still reach a buffer whose transfer is over. Dropping this waits for the device, but not
/// for a peer's write.
#[derive(Default)]
pub struct Reach {
    pub write: Option<PendingWrite>,
    pub pins: Vec<Pin>,
}

impl Reach {
    pub fn is_over(&mut self) -> bool {
        self.pins.retain(|pin| !pin.is_gone());
        self.pins.is_empty() && self.write.as_mut().is_none_or(PendingWrite::is_over)
    }
}

pub(super) enum Stage {
    Start,
    Copying(Copying),
    Reading(Reading),
    /// Chunks are yet to be asked for.
    Asking,
    Chunks(Tiling),
    Landed,
}

impl Transfer {
    pub fn new(message: u64, address: u64, len: usize, buffer: Buffer) -> Self {
        Self {
            message,
            address,
            len,
            buffer,
            was_resent: false,
            is_direct: false,
            stage: Stage::Start,
        }
    }

    /// One for an access, which has its own way to move bytes through the conduit.
    pub fn direct(id: u64, address: u64, buffer: Buffer) -> Self {
        Self { is_direct: true, ..Self::new(id, address, buffer.len(), buffer) }
    }

    /// Whether a direct one has landed, once it has ended.
    pub fn outcome(&self) -> Option<bool> {
        matches!(self.stage, Stage::Landed | Stage::Asking).then(|| self.has_landed())
    }

    pub fn has_landed(&self) -> bool {
        matches!(self.stage, Stage::Landed)
    }

    /// False if no correct sender sends this chunk.
    #[inline]
    pub fn on_chunk(&mut self, offset: usize, bytes: &[u8], was_resent: bool) -> bool {
        let Stage::Chunks(tiling) = &mut self.stage else { return false };
        if !tiling.add(offset, bytes.len(), self.len) {
            return false;
        }
        self.buffer.write(offset, bytes);
        self.was_resent |= was_resent;
        if tiling.bytes() == self.len {
            self.stage = Stage::Landed;
        }
        true
    }

    pub(super) fn is_in_reach(&self, io: &Io) -> bool {
        io.limits.direct_copy && self.address != 0 && self.buffer.address() != 0
    }

    pub(super) fn ask(&self, address: u64, conduit: &mut Conduit, io: &mut Io) -> bool {
        let (message, len) = (self.message.into(), (self.len as u64).into());
        let request = ClearToSend { message, len, address: address.into() };
        conduit.send_control(Kind::CLEAR_TO_SEND, request.as_bytes(), io)
    }
}
