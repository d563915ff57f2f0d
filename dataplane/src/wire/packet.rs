//! The datagram: a header, then records or an acknowledgement, then perhaps a tag or a checksum.

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{PacketNumber, Sequence};

pub const VERSION: u8 = 2;
pub const HEADER: usize = size_of::<Header>();
pub const CHECKSUM: usize = 4;
/// How far each lane may run ahead of its first missing packet.
pub const MAIN_WINDOW: usize = 512;
pub const SIDE_WINDOW: usize = 1024;

/// A datagram's first byte: the version, and what follows the header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Form {
    /// An [`Ack`].
    Ack = VERSION << 4,
    /// Records of the main lane, which are delivered in order.
    Main,
    /// Records of the side lane, which are delivered as they come.
    Side,
    /// A part of one record of the main lane.
    Fragment,
}

impl Form {
    /// Two more bits of that byte. They are clear again once the datagram has been decrypted.
    pub const ENCRYPTED: u8 = 1 << 3;
    /// It changes with each renewal of the sender's key.
    pub const KEY_PHASE: u8 = 1 << 2;

    #[inline]
    pub fn is_known(byte: u8) -> bool {
        byte & !3 == Self::Ack as u8
    }
}

pub struct Flags;

impl Flags {
    /// The index of the rail.
    pub const RAIL: u8 = 7;
    /// Answer with an [`Ack`] at once.
    pub const PING: u8 = 1 << 3;
    /// The packet has been sent before.
    pub const RESENT: u8 = 1 << 4;
    /// The sender has more to send than its credit allows.
    pub const CREDIT_BLOCKED: u8 = 1 << 5;
    /// Sent for a worker that is not polling, so its timing says nothing of the network.
    pub const RESCUED: u8 = 1 << 6;
    /// Encrypted in four lanes. It is clear again once the datagram has been decrypted.
    pub const WIDE: u8 = 1 << 7;
}

/// What one end calls a connection: its index for the peer in the low 24 bits, and 40 random bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConnectionId(pub u64);

impl ConnectionId {
    #[inline]
    pub fn index(self) -> usize {
        self.0 as usize & 0xff_ffff
    }

    /// Where the packet numbers and both lanes start, so that any run may meet their wrap.
    pub fn origin(self) -> (PacketNumber, Sequence) {
        (PacketNumber((self.0 >> 24) as u32), Sequence((self.0 >> 24) as u16))
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    pub form: u8,
    pub flags: u8,
    pub sequence: U16,
    pub packet_number: U32,
    /// The receiver's [`ConnectionId`].
    pub connection: U64,
    /// Every packet of the main lane before this has been taken, and of the side lane has arrived.
    pub main_ack: U16,
    pub side_ack: U16,
    /// How many packets the receiver of this one may have in flight.
    pub credit: U16,
    /// The low bits of the count of messages handed to the program.
    pub handled: U16,
}

const _: () = assert!(HEADER == 24);

impl Header {
    /// The start of `datagram`, whatever that holds.
    #[inline]
    pub fn of(datagram: &[u8]) -> Option<&Self> {
        Self::ref_from_prefix(datagram).ok().map(|(header, _)| header)
    }

    #[inline]
    pub fn is(&self, form: Form) -> bool {
        self.form == form as u8
    }

    #[inline]
    pub fn id(&self) -> ConnectionId {
        ConnectionId(self.connection.get())
    }
}

/// A datagram that has been checked. Its first fields are apart from the header, so that code which
/// is inlined where they are known drops what they rule out.
#[derive(Clone, Copy)]
pub struct Packet<'a> {
    pub form: u8,
    pub flags: u8,
    pub sequence: Sequence,
    pub header: &'a Header,
    pub payload: &'a [u8],
}

impl<'a> Packet<'a> {
    pub fn new(header: &'a Header, payload: &'a [u8]) -> Self {
        Self {
            form: header.form,
            flags: header.flags,
            sequence: header.sequence.into(),
            header,
            payload,
        }
    }

    #[inline]
    pub fn is(&self, form: Form) -> bool {
        self.form == form as u8
    }

    #[inline]
    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    #[inline]
    pub fn rail(&self) -> usize {
        (self.flags & Flags::RAIL).into()
    }
}

/// The fields that only an acknowledgement of its own carries. The bitmaps of its flags follow.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Ack {
    /// The latest packet number that has arrived on this rail.
    pub largest_received: U32,
    pub flags: U32,
    pub handled: U64,
}

impl Ack {
    /// A datagram was overtaken on this rail since the last acknowledgement.
    pub const REORDERED: u32 = 1;
    /// A packet was dropped for want of room since the last acknowledgement.
    pub const NO_ROOM: u32 = 1 << 1;
    /// For the main and the side lane: a bit for each packet of the window that has arrived, at its
    /// sequence modulo the window.
    pub const BITMAPS: [(u32, usize); 2] = [(1 << 2, MAIN_WINDOW / 8), (1 << 3, SIDE_WINDOW / 8)];
    /// These two acknowledge nothing. Zeros follow, which show that the path carries this size.
    pub const PROBE: u32 = 1 << 4;
    /// A [`Piece`] follows, and its bytes.
    pub const PIECE: u32 = 1 << 5;
    /// From this bit on, the flags hold the largest payload of a probe since the last acknowledgement.
    pub const PROBED_SHIFT: u32 = 16;

    /// The fields and each lane's bitmap, which is empty if it was left out.
    pub fn parse(payload: &[u8]) -> Option<(&Self, [&[u8]; 2])> {
        let (ack, mut rest) = Self::ref_from_prefix(payload).ok()?;
        let [main, side] =
            Self::BITMAPS.map(|(flag, len)| rest.split_off(..if ack.has(flag) { len } else { 0 }));
        rest.is_empty().then_some((ack, [main?, side?]))
    }

    pub fn has(&self, flag: u32) -> bool {
        self.flags.get() & flag != 0
    }
}

/// A part of a whole datagram that the path has turned out too narrow for.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Piece {
    pub offset: U32,
    pub total: U32,
}

#[inline]
pub fn checksum(bytes: &[u8]) -> [u8; CHECKSUM] {
    crc_fast::crc32_iscsi(bytes).to_le_bytes()
}
