//! The control records of a transfer by RDMA READ.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// One end of a reliable connection. The reader numbers the connections that it opens.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PairTerms {
    pub pair: U32,
    pub queue_pair: U32,
    pub first_packet: U32,
    /// The longest READ, and the most on the wire at a time.
    pub longest: U32,
    pub depth: u8,
    /// The rail whose path the connection takes.
    pub rail: u8,
}

impl PairTerms {
    /// Packet and queue pair numbers have 24 bits.
    pub const LAST_NUMBER: u32 = 0xff_ffff;

    pub fn is_sound(&self) -> bool {
        (2..Self::LAST_NUMBER).contains(&self.queue_pair.get())
            && self.first_packet.get() <= Self::LAST_NUMBER
            && self.depth > 0
            && self.longest.get() >= 256
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PairEnd {
    pub pair: U32,
}

/// Asks for the key to a part of a message, and gives up the slot's earlier key.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PartRequest {
    pub pair: U32,
    pub slot: U32,
    pub message: U64,
    pub offset: U64,
    pub len: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct PartKey {
    pub pair: U32,
    pub slot: U32,
    pub address: U64,
    pub key: U32,
}
