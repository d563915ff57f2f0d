//! Finding how large a packet the path carries, and getting those through that are already too large.
//!
//! Only probes that arrive count, so no ICMP error is needed or believed. Sizes are of what follows
//! the header, and are multiples of 8.

use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::path::Path;
use crate::base::{MAX_PACKET, MILLISECOND, NEVER, Nanos};
use crate::conduit::Io;
use crate::wire::{Ack, Form, HEADER, Packet, PacketNumber, Piece, Sequence, TAG};

/// What is left of the smallest MTU.
const LEAST: usize = 256 - HEADER - TAG;
/// The size of a lane's first packet is suspected once it has been sent again this often.
const RESENDS_TO_SUSPECT: u8 = 5;
/// Rounds of probes, one with each further resend, before their result is believed.
const ROUNDS: u8 = 3;
const PROBES: usize = 8;
/// The pause before larger sizes are tried doubles while none passes.
const FIRST_PAUSE: Nanos = 10 * MILLISECOND;
const LONGEST_PAUSE: Nanos = 5000 * MILLISECOND;

pub struct PathMtu {
    /// Bytes of records that fit in a packet.
    pub room: usize,
    /// When to try larger sizes: never, while it has all that was agreed.
    pub raise_at: Nanos,
    pause: Nanos,
    /// The largest probe that has arrived since the rounds began.
    largest_passed: usize,
}

impl PathMtu {
    pub fn new(path: &Path) -> Self {
        Self { room: path.room(), raise_at: NEVER, pause: 0, largest_passed: 0 }
    }

    fn set(&mut self, room: usize, path: &Path, now: Nanos) {
        (self.room, self.pause) = (room.clamp(LEAST, path.room()) & !7, FIRST_PAUSE);
        self.raise_at = if self.room < path.room() { now + FIRST_PAUSE } else { NEVER };
    }

    /// A lane's first packet, of `len` bytes, is lost after `resends`. Returns the size up to which to
    /// [probe](probe_down), once it has been sent again.
    pub fn on_lost(&mut self, len: usize, resends: u8, path: &Path, now: Nanos) -> Option<usize> {
        let (len, round) = (len.min(self.room), resends.checked_sub(RESENDS_TO_SUSPECT)?);
        match round % (ROUNDS + 1) {
            _ if len <= LEAST => return None,
            0 => self.largest_passed = 0,
            _ if self.largest_passed >= len => return None,
            // With no probe through, it is an outage.
            ROUNDS if self.largest_passed != 0 => {
                self.set(self.largest_passed, path, now);
                return None;
            }
            _ => {}
        }
        Some(len)
    }

    /// The peer has had a probe of `len` bytes.
    #[cold]
    pub fn on_passed(&mut self, len: usize, path: &Path, now: Nanos) {
        self.largest_passed = self.largest_passed.max(len);
        if len > self.room {
            self.set(len, path, now);
        }
    }

    /// Tries all that was agreed, half of the way there, a quarter, and so on.
    #[cold]
    pub fn probe_up(&mut self, path: &mut Path, io: &mut Io) {
        self.pause = LONGEST_PAUSE.min(2 * self.pause);
        self.raise_at = io.now + self.pause;
        let gap = path.room() - self.room;
        let steps = (0..=gap.ilog2()).rev().map(|halvings| (gap >> halvings) & !7);
        probe(steps.filter(|&step| step != 0).map(|step| self.room + step), path.best, path, io);
    }
}

pub fn probe_down(len: usize, rail: usize, path: &mut Path, io: &mut Io) {
    let sizes = (0..PROBES).map(|step| (LEAST + (len - LEAST) * step / (PROBES - 1)) & !7);
    probe(sizes, rail, path, io);
}

/// Alone and in rising order, or segmentation offload would tie one to a larger.
fn probe(sizes: impl Iterator<Item = usize>, rail: usize, path: &mut Path, io: &mut Io) {
    io.network.flush();
    sizes.for_each(|len| send(Ack::PROBE, &[], len, rail, path, io));
    io.network.flush();
}

/// Sends a datagram of `len` bytes in the form of an ack, with `parts` and then zeros after its fields.
fn send(flag: u32, parts: &[&[u8]], len: usize, rail: usize, path: &mut Path, io: &mut Io) {
    let Some(packet) = io.network.pool.take() else { return };
    let buffer = io.network.pool.bytes_mut(packet);
    let (ack, mut rest) =
        (Ack { flags: flag.into(), ..Ack::new_zeroed() }, &mut buffer[HEADER..][..len]);
    for part in [ack.as_bytes()].iter().chain(parts) {
        rest.split_off_mut(..part.len()).expect("the parts fit").copy_from_slice(part);
    }
    rest.fill(0);
    path.stamp(buffer, Form::Ack, Sequence(0), rail as u8 | io.network.flags);
    path.queue(packet, (len, None), rail, io);
    io.network.pool.release(packet);
}

const BEFORE_PIECE: usize = size_of::<Ack>() + size_of::<Piece>();

/// How many pieces carry a datagram with `len` bytes after its header.
pub fn count_pieces(len: usize, room: usize, path: &Path) -> u64 {
    (HEADER + len + path.trailer_len()).div_ceil(room - BEFORE_PIECE) as u64
}

pub fn send_pieces(datagram: &[u8], room: usize, rail: usize, path: &mut Path, io: &mut Io) {
    let (most, total) = (room - BEFORE_PIECE, (datagram.len() as u32).into());
    for (index, bytes) in datagram.chunks(most).enumerate() {
        let piece = Piece { offset: ((index * most) as u32).into(), total };
        let len = BEFORE_PIECE + bytes.len().next_multiple_of(8);
        send(Ack::PIECE, &[piece.as_bytes(), bytes], len, rail, path, io);
    }
}

/// The start of a datagram that comes in pieces. If one is missing, all are sent again.
#[derive(Default)]
pub struct Pieces {
    pub bytes: Vec<u8>,
    last_number: u32,
}

impl Pieces {
    /// Takes what follows the fields of an ack. Says whether the datagram is whole, unless it is malformed.
    pub fn add(&mut self, packet: Packet, body: &[u8]) -> Option<bool> {
        let (piece, bytes) = Piece::read_from_prefix(body).ok()?;
        let (offset, total) = (piece.offset.get() as usize, piece.total.get() as usize);
        // A datagram is never one piece, so none that is put together completes another.
        (total <= MAX_PACKET && (offset != 0 || bytes.len() < total)).then_some(())?;
        let PacketNumber(number) = packet.header.packet_number.into();
        let follows = offset == self.bytes.len() && number == self.last_number.wrapping_add(1);
        if offset == 0 {
            self.bytes.clear();
        } else if !follows {
            return Some(false);
        }
        self.last_number = number;
        self.bytes.extend_from_slice(bytes);
        self.bytes.truncate(total);
        Some(self.bytes.len() == total)
    }
}
