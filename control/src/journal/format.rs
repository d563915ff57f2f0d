//! The bytes of a segment file: a header, and then records. They are kept for good.

use spinwire_dataplane::wire::group::{HISTORY_SIZES, LONGEST_NAME};
use spinwire_dataplane::wire::journal::Term;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

pub const MAGIC: [u8; 8] = *b"SPINJRNL";
pub const VERSION: u32 = 1;
pub const HEADER: usize = size_of::<Header>();
pub const RECORD: usize = size_of::<Record>();
pub const LONGEST_MESSAGE: usize = *HISTORY_SIZES.end() / 4;
const _: () = assert!(HEADER == 128 && RECORD == 28);

/// Every version has its first three fields, and this size.
#[derive(Clone, Copy, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    pub magic: [u8; 8],
    /// Of the rest.
    pub checksum: U32,
    pub version: U32,
    /// Random. Each record starts with it, so that one can be found from anywhere.
    pub mark: [u8; 4],
    pub flags: U32,
    /// The number after the previous segment's last message.
    pub first: U64,
    /// Of the publisher that first published its messages.
    pub term: U64,
    pub epoch: U64,
    /// The highest that the journal has seen.
    pub highest_term: U64,
    /// The epoch of the last message before this segment, or zero.
    pub previous_epoch: U64,
    /// Padded with zeros.
    pub name: [u8; LONGEST_NAME],
}

impl Header {
    /// A subscriber wrote it.
    pub const RECORDED: u32 = 1;

    pub fn expected_checksum(&self) -> u32 {
        crc_fast::crc32_iscsi(&self.as_bytes()[std::mem::offset_of!(Self, version)..])
    }

    pub fn origin(&self) -> (Term, u64) {
        (Term(self.term.get()), self.epoch.get())
    }
}

/// What comes before each message.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Record {
    pub mark: [u8; 4],
    /// Of the rest, and of the message.
    pub checksum: U32,
    pub len: U32,
    pub sequence: U64,
    /// Nanoseconds since 1970.
    pub time: U64,
}

impl Record {
    /// The `len` of a record without a message, which a writer adds when it closes. So damage to its last
    /// message cannot pass for a torn write.
    pub const CLOSING: u32 = u32::MAX;
    /// The bytes before those that the checksum covers.
    pub const UNCHECKED: usize = std::mem::offset_of!(Self, len);

    #[inline]
    pub fn is_message(&self) -> bool {
        self.len != Self::CLOSING
    }

    /// With its message.
    #[inline]
    pub fn size(&self) -> usize {
        RECORD + if self.is_message() { self.len.get() as usize } else { 0 }
    }

    /// The lowest number that a later record can have.
    #[inline]
    pub fn next(&self) -> u64 {
        self.sequence.get() + u64::from(self.is_message())
    }
}
