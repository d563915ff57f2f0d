//! Reliable records to one peer, through a ring or through datagrams. Nothing above knows which.

mod chunks;
pub mod datagram;
mod io;

pub use chunks::Chunks;
pub use io::Io;

use crate::base::Blockage;
use crate::link::{LinkKind, shm};
use crate::wire::{CHUNK_HEADER, Kind, Signals};

/// Bytes in one chunk of the side ring, and chunks written in one poll.
const RING_CHUNK: usize = 16 << 10;
const RING_BURST: usize = 6;
/// Room in the side ring that chunks leave for control records.
const CONTROL_ROOM: usize = 8 << 10;

/// What keeps a conduit's records from leaving, or from being done with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StallReason {
    Credit,
    Blocked(Blockage),
}

/// Messages go on the main lane, in order. Control records and chunks go on the side lane, and
/// signals beside both, so that neither waits behind a message that is not taken.
#[repr(u8)] // A plain tag is one comparison; one folded into a field takes four instructions.
#[allow(clippy::large_enum_variant, reason = "a box would cost each packet a load and a register")]
pub enum Conduit {
    Ring(shm::Connection),
    /// The flag says whether [`Self::try_send`] is allowed.
    Datagram(bool, datagram::Connection),
    /// The handshake is under way.
    Connecting,
}

impl Conduit {
    /// As [`Self::send`], but it may give up at the least trouble, and does if the conduit is restricted.
    #[inline(always)]
    pub fn try_send(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        match self {
            Self::Ring(rings) => {
                let is_written = rings.main.try_write(kind, label, len, fill);
                if is_written {
                    rings.after_write();
                }
                is_written
            }
            Self::Datagram(is_open, connection) => {
                *is_open && connection.try_send(kind, label, len, fill, io)
            }
            Self::Connecting => false,
        }
    }

    /// The body of a message that has joined others on their way out, unless the conduit is restricted.
    #[inline]
    pub fn try_pack<'a>(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        io: &'a mut Io,
    ) -> Option<&'a mut [u8]> {
        let Self::Datagram(true, connection) = self else { return None };
        connection.try_pack(kind, label, len, io)
    }

    /// Writes a message whose body `fill` writes. False, without calling it, is back-pressure. The
    /// caller [restricts](Self::restrict) the conduit afterwards if it should be.
    pub fn send(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        match self {
            Self::Ring(rings) => {
                let is_written = rings.main.write(kind, label, len, fill);
                rings.after_write();
                is_written
            }
            Self::Datagram(_, connection) => connection.send(kind, label, len, fill, io),
            Self::Connecting => false,
        }
    }

    /// As [`Self::send`], for a record that the peer does not count as a message.
    #[inline]
    pub fn send_unnumbered(
        &mut self,
        kind: u8,
        label: u32,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
        io: &mut Io,
    ) -> bool {
        match self {
            Self::Datagram(_, connection) => connection.send_unnumbered(kind, label, len, fill, io),
            _ => self.send(kind, label, len, fill, io),
        }
    }

    /// The length of a body that moves many bytes best: it fills a packet, or a good part of a ring.
    pub fn best_len(&self) -> usize {
        self.datagram().map_or(RING_CHUNK, datagram::Connection::longest_body)
    }

    /// Whether a small message is likely to be taken.
    pub fn has_room(&mut self) -> bool {
        match self {
            Self::Ring(rings) => rings.main.has_room(128),
            Self::Datagram(..) | Self::Connecting => true,
        }
    }

    pub fn restrict(&mut self, is_restricted: bool) {
        match self {
            Self::Ring(rings) if is_restricted => rings.main.forget_room(),
            Self::Datagram(is_open, _) => *is_open = !is_restricted,
            Self::Ring(_) | Self::Connecting => {}
        }
    }

    /// Writes a record on the side lane, unless it is full.
    pub fn send_control(&mut self, kind: u8, body: &[u8], io: &mut Io) -> bool {
        match self {
            Self::Ring(rings) => {
                let is_written =
                    rings.side.write(kind, 0, body.len(), |to| to.copy_from_slice(body));
                rings.after_write();
                is_written
            }
            Self::Datagram(_, connection) => connection.send_control(kind, body, io),
            Self::Connecting => false,
        }
    }

    /// Sends a burst of chunks, and returns how many.
    pub fn send_chunks(
        &mut self,
        chunks: &mut Chunks<impl Fn(usize, &mut [u8])>,
        io: &mut Io,
    ) -> usize {
        match self {
            Self::Ring(rings) => {
                let mut sent = 0;
                while sent < RING_BURST
                    && let len @ 1.. = chunks.left().min(RING_CHUNK)
                    && rings.side.has_room(CHUNK_HEADER + len + CONTROL_ROOM)
                    && let fill = (|body: &mut [u8]| _ = chunks.write(body, false))
                    && rings.side.write(Kind::CHUNK, 0, CHUNK_HEADER + len, fill)
                {
                    rings.after_write();
                    sent += 1;
                }
                sent
            }
            Self::Datagram(_, connection) => connection.send_chunks(chunks, io),
            Self::Connecting => 0,
        }
    }

    pub fn signal(&mut self, signals: Signals, io: &mut Io) {
        match self {
            Self::Ring(rings) => rings.signal(signals),
            Self::Datagram(_, connection) => connection.signal(signals, io),
            Self::Connecting => {}
        }
    }

    pub fn peer_signals(&self) -> Signals {
        match self {
            Self::Ring(rings) => rings.peer_signals(),
            Self::Datagram(_, connection) => connection.peer_signals(),
            Self::Connecting => Signals::default(),
        }
    }

    /// Lets the peer see how many of its messages our program has been handed.
    pub fn report_handled(&mut self, count: u64) {
        match self {
            Self::Ring(rings) => rings.report_handled(count),
            Self::Datagram(_, connection) => connection.report_handled(count),
            Self::Connecting => {}
        }
    }

    /// The peer's count of our messages that its program has been handed.
    pub fn confirmed(&self) -> u64 {
        match self {
            Self::Ring(rings) => rings.main.handled(),
            Self::Datagram(_, connection) => connection.confirmed(),
            Self::Connecting => 0,
        }
    }

    /// Whether all that was written can do without this process.
    pub fn is_drained(&self) -> bool {
        self.datagram().is_none_or(datagram::Connection::is_drained)
    }

    /// Whether data has been there and back.
    pub fn is_proven(&self) -> bool {
        matches!(self, Self::Ring(_)) || self.datagram().is_some_and(|it| it.is_proven())
    }

    pub fn link(&self, io: &Io) -> Option<LinkKind> {
        match self {
            Self::Ring(_) => Some(LinkKind::Shm),
            Self::Datagram(_, connection) => Some(connection.capabilities(io).kind),
            Self::Connecting => None,
        }
    }

    /// Brings what a send needs into the caches. A reader that had stopped polling starts again.
    pub fn keep_warm(&mut self, io: &mut Io) {
        match self {
            Self::Ring(rings) => {
                rings.main.touch();
                rings.after_write();
            }
            Self::Datagram(_, connection) => connection.keep_warm(io),
            Self::Connecting => {}
        }
    }

    /// Sends no more. What has arrived can still be read.
    pub fn close(&mut self, is_orderly: bool, io: &mut Io) {
        match self {
            Self::Ring(rings) => rings.close(is_orderly),
            Self::Datagram(_, connection) => connection.stop_sending(io),
            Self::Connecting => {}
        }
        self.restrict(true);
    }

    pub fn rings(&mut self) -> Option<&mut shm::Connection> {
        if let Self::Ring(rings) = self { Some(rings) } else { None }
    }

    pub fn datagram(&self) -> Option<&datagram::Connection> {
        if let Self::Datagram(_, connection) = self { Some(connection) } else { None }
    }

    #[inline(always)]
    pub fn datagram_mut(&mut self) -> Option<&mut datagram::Connection> {
        if let Self::Datagram(_, connection) = self { Some(connection) } else { None }
    }
}
