//! The records of remote memory access and of shared messages.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The most bytes of a region that one request gets, and that one request changes atomically.
pub const GET_PIECE: usize = 32 << 10;
pub const ATOMIC_PIECE: usize = 2 << 10;

/// What a request asks for: the low byte of its label. An atomic's operation and datatype follow.
pub struct Verb;

impl Verb {
    /// The bytes follow.
    pub const PUT: u8 = 1;
    pub const GET: u8 = 2;
    /// The operands follow, and then the masks or the expected values.
    pub const ATOMIC: u8 = 3;
    pub const FETCH_ATOMIC: u8 = 4;
    /// A large put or get. The address of the origin's buffer follows, and the target copies.
    pub const PULL: u8 = 5;
    pub const PUSH: u8 = 6;
    /// A large get by RDMA READ, and its end. In place of an address, that has 1 if all was read.
    pub const LEND: u8 = 7;
    pub const RETURN: u8 = 8;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AccessHeader {
    pub key: U64,
    pub offset: U64,
    /// The bytes from here to the end of the access, so that each piece gets the verdict of the whole.
    pub rest: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AccessDenial {
    pub key: U64,
    pub offset: U64,
    /// Zero if the access is allowed but must be asked for again, in pieces.
    pub reason: u8,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct AccessNotification {
    pub immediate: U64,
    pub key: U64,
    pub offset: U64,
    pub len: U64,
}

/// A memory file of the sender's, which a peer on its host may map.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct FileOffer {
    /// The region's key, or the pool's identity.
    pub id: U64,
    /// The file's first word, which is random.
    pub identity: U64,
    pub descriptor: U32,
    pub rights: U32,
}

/// An active message that lies in a pool of the sender's.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SharedMessage {
    pub pool: U64,
    pub offset: U64,
    pub len: U64,
    /// The receiver gives the buffer back by writing `ticket` to the pool's word of this index.
    pub index: U64,
    pub ticket: U64,
}
