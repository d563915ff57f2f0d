//! How the bytes of a large message get from one buffer to another: by a direct copy between
//! processes, by RDMA READ, or else in chunks through the conduit, which always works.

use std::io;
use std::ops::Range;

use super::Buffer;
use super::absence::Absence;
use super::cross_memory::{self, Copied, Copying, INVITED, MAX_PART, PendingWrite, SHARE_FROM};
use super::rdma_read::Reads;
use super::tiling::Tiling;
use super::transfer::{Reach, Stage, Transfer};
use crate::base::{Counter, Nanos, Peer, Request};
use crate::conduit::{Chunks, Conduit, Io};
use crate::link::shm::RemoteMemory;
use crate::wire::ClearToSend;

/// A direct copy longer than this lets the ones behind it go on meanwhile.
const LONG: usize = 2 << 20;

/// One peer's ways to move bytes.
#[derive(Default)]
pub struct Mover {
    remote: Option<RemoteMemory>,
    /// Whether a read of the peer's memory has failed, and whether a write has.
    cannot_read: bool,
    cannot_write: bool,
    /// Whether a transfer has the claims, by which the sender helps.
    is_sharing: bool,
    pub absence: Absence,
    /// The latest message that was copied directly after its chunks were asked for. They may still come.
    pub last_overtaken: Option<u64>,
}

/// What a step of a transfer may use.
pub struct Means<'a> {
    pub peer: Peer,
    pub conduit: &'a mut Conduit,
    pub reads: &'a mut Reads,
    pub io: &'a mut Io,
}

/// Which direct copies may take a step in this poll.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Turn {
    #[default]
    Free,
    /// Behind a long one, which has the sender's help.
    Alone,
    Taken,
}

impl Mover {
    pub fn with_remote_memory(remote: RemoteMemory) -> Self {
        Self { remote: Some(remote), ..Self::default() }
    }

    #[inline]
    pub fn is_local(&self) -> bool {
        self.remote.is_some()
    }

    pub fn remote_memory(&self) -> Option<RemoteMemory> {
        self.remote.clone()
    }

    /// The peer's process, if it is on this host and in our PID namespace.
    pub fn pid(&self) -> Option<i32> {
        self.remote.as_ref()?.pid().ok()
    }

    /// Whether `buffer` is worth a direct copy or an RDMA READ, and may have one.
    pub fn is_direct(&self, buffer: &Buffer, conduit: &Conduit, io: &Io) -> bool {
        let least =
            if self.is_local() { io.limits.direct_threshold } else { io.limits.read_threshold };
        buffer.len() >= least.max(1) && Self::address_of(buffer, conduit, io) != 0
    }

    /// Lets a peer on this host copy all of a transfer, unless another has the claims.
    pub fn invite(&mut self, transfer: &mut Transfer, io: &Io) -> bool {
        let Some(remote) = self.remote.as_mut().filter(|_| !self.is_sharing) else { return false };
        // As in `choose`, a peer that we cannot read must not write.
        self.is_sharing = remote.confirm_identity(io.now).is_ok();
        self.is_sharing.then(|| transfer.stage = Stage::Copying(Copying::invited(remote))).is_some()
    }

    /// For a transfer that the peer has not heard of, or says that it is through with.
    pub fn end_invitation(&mut self, transfer: Transfer) -> Buffer {
        if let (Stage::Copying(_), Some(remote)) = (transfer.stage, &self.remote) {
            remote.claims_in.close();
            self.is_sharing = false;
        }
        transfer.buffer
    }

    /// The other end of an invitation: writes one part. Says whether all was written, once no more will be.
    pub fn write_part(&mut self, address: u64, bytes: &[u8], io: &mut Io) -> Option<bool> {
        self.copy_part(bytes.len(), io, |remote, part, now| {
            remote.write(address.wrapping_add(part.start as u64), &bytes[part], now)
        })
    }

    /// The same for a transfer to us.
    pub fn read_part(&mut self, transfer: &mut Transfer, io: &mut Io) -> Option<bool> {
        let (address, room) = (transfer.address, transfer.buffer.contiguous_mut()?);
        let outcome = self.copy_part(room.len(), io, |remote, part, now| {
            remote.read_revocably(address.wrapping_add(part.start as u64), &mut room[part], now)
        });
        io.counters.add(Counter::TransfersDirect, (outcome == Some(true)).into());
        outcome
    }

    fn copy_part(
        &mut self,
        len: usize,
        io: &mut Io,
        copy: impl FnOnce(&mut RemoteMemory, Range<usize>, Nanos) -> io::Result<()>,
    ) -> Option<bool> {
        let (now, remote) =
            (io.read_clock(), self.remote.as_mut().filter(|_| io.limits.direct_copy));
        match remote
            .map(|it| cross_memory::claim_part(it, INVITED, len, |it, part| copy(it, part, now)))
        {
            Some(Ok(Some(is_last))) => is_last.then_some(true),
            _ => Some(false),
        }
    }

    /// The address to tell the peer, or zero if it is not to fetch the bytes itself.
    pub fn address_of(buffer: &Buffer, conduit: &Conduit, io: &Io) -> u64 {
        let is_in_reach =
            conduit.datagram().is_none_or(|it| it.capabilities(io).reads_remote_memory);
        if io.limits.direct_copy && is_in_reach { buffer.address() } else { 0 }
    }

    /// Takes one bounded step of a transfer, and says whether that did any work.
    pub fn step(&mut self, transfer: &mut Transfer, turn: &mut Turn, means: &mut Means) -> bool {
        let mut has_worked = false;
        if matches!(transfer.stage, Stage::Start) && *turn != Turn::Taken {
            transfer.stage = self.choose(transfer, means);
        }
        if matches!(transfer.stage, Stage::Copying(_)) && *turn != Turn::Taken {
            let is_long = *turn == Turn::Free && transfer.len > LONG;
            *turn = if is_long { Turn::Alone } else { Turn::Taken };
            has_worked = self.copy(transfer, means.io);
        }
        if let (Stage::Reading(reading), Some(room)) =
            (&mut transfer.stage, transfer.buffer.contiguous_mut())
        {
            match reading.step(transfer.message, &mut room[..transfer.len], means) {
                Some(false) => {}
                Some(true) => {
                    means.io.counters.bump(Counter::TransfersRead);
                    transfer.stage = Stage::Landed;
                }
                None => transfer.stage = Stage::Asking,
            }
        }
        if let Some(rest) = self.rest_in_reach(transfer, means.io)
            && self.absence.is_on(means.io.now)
        {
            if std::mem::replace(turn, Turn::Taken) != Turn::Taken {
                self.copy_rest(transfer, rest, means.io);
                has_worked = true;
            }
        } else if matches!(transfer.stage, Stage::Asking)
            && !transfer.is_direct
            && transfer.ask(0, means.conduit, means.io)
        {
            transfer.stage = Stage::Chunks(Tiling::default());
            means.io.counters.bump(Counter::TransfersPipelined);
            if self.cannot_read && transfer.len >= means.io.limits.direct_threshold {
                means.io.counters.bump(Counter::DirectCopyRefused);
            }
            has_worked = true;
        }
        has_worked
    }

    fn choose(&mut self, transfer: &Transfer, means: &mut Means) -> Stage {
        let (limits, len) = (means.io.limits, transfer.len);
        let is_direct = transfer.is_in_reach(means.io);
        match &mut self.remote {
            _ if len == 0 => Stage::Landed,
            Some(remote) if is_direct && !self.cannot_read && len >= limits.direct_threshold => {
                // A sender that we cannot read must not write: we could never see that it has gone.
                if self.is_sharing
                    || len < SHARE_FROM
                    || remote.confirm_identity(means.io.now).is_err()
                {
                    return Stage::Copying(Copying::Alone { offset: 0 });
                }
                self.is_sharing = true;
                let copying = Copying::shared(remote, transfer.message);
                // If the ring is full the sender is not polling, and would not help anyway.
                transfer.ask(transfer.buffer.address(), means.conduit, means.io);
                Stage::Copying(copying)
            }
            None if is_direct && len >= limits.read_threshold => {
                let reading = means.reads.begin(means.peer, len, means.conduit, means.io);
                reading.map_or(Stage::Asking, Stage::Reading)
            }
            _ => Stage::Asking,
        }
    }

    fn copy(&mut self, transfer: &mut Transfer, io: &mut Io) -> bool {
        let (Stage::Copying(copying), Some(remote), Some(to)) =
            (&mut transfer.stage, &mut self.remote, transfer.buffer.contiguous_mut())
        else {
            return false;
        };
        let was_sharing = matches!(copying, Copying::Shared(_));
        let copied = copying.step(remote, transfer.address, &mut to[..transfer.len], io.now);
        match copied {
            Ok(Copied::Nothing) => return false,
            Ok(Copied::Part) => {}
            ended => {
                transfer.stage = Stage::Asking;
                self.end_copy(transfer, ended.err(), io);
            }
        }
        if was_sharing {
            self.is_sharing = matches!(transfer.stage, Stage::Copying(Copying::Shared(_)));
        }
        true
    }

    /// Where the bytes begin that a transfer awaits in chunks, if one direct copy could bring them.
    fn rest_in_reach(&self, transfer: &Transfer, io: &Io) -> Option<usize> {
        let is_in_reach = self.is_local() && transfer.is_in_reach(io);
        let rest = match &transfer.stage {
            Stage::Asking if is_in_reach && !transfer.is_direct => 0,
            Stage::Chunks(tiling) if is_in_reach => tiling.rest()?,
            _ => return None,
        };
        (transfer.len - rest <= MAX_PART).then_some(rest)
    }

    fn copy_rest(&mut self, transfer: &mut Transfer, rest: usize, io: &mut Io) {
        let (Some(remote), Some(to)) = (&mut self.remote, transfer.buffer.contiguous_mut()) else {
            return;
        };
        let from = std::mem::take(&mut transfer.address).wrapping_add(rest as u64);
        if !self.cannot_read {
            let copied = remote.read(from, &mut to[rest..transfer.len], io.now);
            if matches!(transfer.stage, Stage::Chunks(_)) {
                self.last_overtaken = self.last_overtaken.max(Some(transfer.message));
            }
            self.end_copy(transfer, copied.err(), io);
        }
        // A longer one is counted when its chunks are asked for.
        if self.cannot_read && transfer.len < io.limits.direct_threshold {
            io.counters.bump(Counter::DirectCopyRefused);
        }
    }

    /// Lands a transfer whose direct copy has ended, or else leaves it to chunks.
    fn end_copy(&mut self, transfer: &mut Transfer, error: Option<io::Error>, io: &mut Io) {
        let Some(remote) = &self.remote else { return };
        match error {
            // The sender has its buffers back, so the bytes may be anything. It sends what it still can.
            _ if remote.is_withdrawn() => {}
            None => {
                io.counters.bump(Counter::TransfersDirect);
                transfer.stage = Stage::Landed;
            }
            Some(_) if remote.is_gone() => {}
            Some(error) => {
                self.cannot_read = true;
                io.control.request(Request::Notice(direct_copy_notice(&error)));
            }
        }
    }

    /// Gives up a transfer on a connection that is ending.
    pub fn cancel(&self, transfer: Transfer, io: &Io) -> (Reach, Buffer) {
        let mut reach = Reach::default();
        match (transfer.stage, &self.remote) {
            (Stage::Copying(Copying::Shared(sharing)), Some(remote)) => {
                reach.write = PendingWrite::after_revoking(sharing, remote);
            }
            (Stage::Reading(reading), _) => reach.pins = reading.cancel(io),
            _ => {}
        }
        (reach, transfer.buffer)
    }

    /// Whether to heed a request for help with a direct copy.
    pub fn can_help(&self, io: &Io) -> bool {
        self.remote.is_some() && io.limits.direct_copy && !self.cannot_write
    }

    /// The sender's step: a burst of what `request` asks for, from `offset` on. Returns the work done.
    pub fn push(
        &mut self,
        (request, offset): (&ClearToSend, &mut usize),
        buffer: &Buffer,
        conduit: &mut Conduit,
        io: &mut Io,
    ) -> usize {
        let (address, end) = (request.address.get(), request.len.get() as usize);
        if address == 0 {
            let (message, contiguous) = (request.message.get(), buffer.contiguous());
            let read = |offset, to: &mut [u8]| buffer.read(offset, to);
            return conduit.send_chunks(&mut Chunks { message, offset, end, read, contiguous }, io);
        }
        let serial = cross_memory::serial(request.message.get());
        let helped = self.remote.as_mut().zip(buffer.contiguous()).map(|(remote, bytes)| {
            cross_memory::claim_part(remote, serial, end, |remote, part| {
                remote.write(address.wrapping_add(part.start as u64), &bytes[part], io.read_clock())
            })
        });
        self.cannot_write |= matches!(helped, Some(Err(_)));
        if !matches!(helped, Some(Ok(Some(false)))) {
            *offset = end;
        }
        1
    }
}

fn direct_copy_notice(error: &io::Error) -> String {
    format!(
        "cannot read a peer's memory directly ({error}), so its large messages go through the \
         rings, which is slower; run both as one user in one PID namespace, with \
         kernel.yama.ptrace_scope=0 or the CAP_SYS_PTRACE capability, and let any seccomp \
         filter pass process_vm_readv"
    )
}
