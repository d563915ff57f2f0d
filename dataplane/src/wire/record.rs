//! Records: the same in a shared-memory ring as in a packet.

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::base::Limits;

pub const RECORD_HEADER: usize = 8;
pub const CHUNK_HEADER: usize = size_of::<ChunkHeader>();
/// The longest record with its padding: an eager message, its headers and a cache line.
pub const MAX_RECORD: usize = Limits::MAX_EAGER + 128;
const LONGEST_BODY: usize = MAX_RECORD - RECORD_HEADER - 64;

/// What a record holds. Zero marks the end of a ring's records.
pub struct Kind;

impl Kind {
    /// An active message. The label is its channel.
    pub const ACTIVE: u8 = 1;
    /// The time of sending, then an active message. The label's second byte names the clock.
    pub const TIMED_ACTIVE: u8 = 2;
    /// A [`TagHeader`](super::TagHeader), then a tagged message. The label is its context.
    pub const TAGGED: u8 = 3;
    /// A [`RequestToSend`](super::RequestToSend), labelled as `TIMED_ACTIVE` is.
    pub const ACTIVE_REQUEST: u8 = 4;
    /// A [`RequestToSend`](super::RequestToSend), labelled as `TAGGED` is.
    pub const TAGGED_REQUEST: u8 = 5;
    pub const CLEAR_TO_SEND: u8 = 6;
    pub const DONE: u8 = 7;
    /// A [`ChunkHeader`](super::ChunkHeader), then a piece of a large message.
    pub const CHUNK: u8 = 8;
    /// The reader's [`PairTerms`](super::PairTerms), and the lender's in answer.
    pub const READ_OPEN: u8 = 9;
    pub const READ_ACCEPT: u8 = 10;
    /// A [`PairEnd`](super::PairEnd) from the reader, and one from the lender.
    pub const READ_CLOSE: u8 = 11;
    pub const READ_REFUSE: u8 = 12;
    /// A [`PartRequest`](super::PartRequest), and the [`PartKey`](super::PartKey) in answer.
    pub const READ_REQUEST: u8 = 13;
    pub const READ_KEY: u8 = 14;
    /// A [`SignalRecord`](super::SignalRecord).
    pub const SIGNALS: u8 = 15;
    /// A [`SharedMessage`](super::SharedMessage). The label is its channel.
    pub const SHARED: u8 = 16;
    /// An active message that is void if the access just before it was denied.
    pub const NOTIFICATION: u8 = 17;
    /// An [`AccessHeader`](super::AccessHeader), and what its [`Verb`](super::Verb) needs. This kind and
    /// those after it keep their order on the main lane, but are not numbered as messages are.
    pub const ACCESS: u8 = 18;
    /// Bytes that were asked for, if any. The label of each answer counts the requests that it passes over.
    pub const ACCESS_REPLY: u8 = 19;
    /// An [`AccessDenial`](super::AccessDenial).
    pub const ACCESS_DENIAL: u8 = 20;
    /// A [`FileOffer`](super::FileOffer), labelled as an answer is.
    pub const REGION_OFFER: u8 = 21;
    /// A [`FileOffer`](super::FileOffer), and the pool's identity in answer, labelled 1 if it is mapped.
    pub const POOL_OFFER: u8 = 22;
    pub const POOL_ANSWER: u8 = 23;
}

/// One word, so that a single store publishes a record: kind, padding, length in words, label.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RecordHeader(pub u64);

impl RecordHeader {
    /// The bytes that a record with a body of `len` takes up, at the least.
    #[inline]
    pub const fn size_for(len: usize) -> usize {
        (RECORD_HEADER + len + 7) & !7
    }

    /// `stride` is a multiple of 8, at most a cache line more than [`Self::size_for`] gives.
    #[inline]
    pub fn new(kind: u8, label: u32, len: usize, stride: usize) -> Self {
        // Sums, which the compiler folds further than it does the same bits joined by "or".
        let (padding, words) = ((stride - RECORD_HEADER - len) as u64, (stride as u64) << 13);
        Self(u64::from(kind) + (padding << 8) + words + (u64::from(label) << 32))
    }

    /// The header at the start of `bytes`, if they are long enough.
    #[inline]
    pub fn read(bytes: &[u8]) -> Option<Self> {
        bytes.first_chunk().map(|word| Self(u64::from_le_bytes(*word)))
    }

    #[inline]
    pub fn kind(self) -> u8 {
        self.0 as u8
    }

    #[inline]
    pub fn label(self) -> u32 {
        (self.0 >> 32) as u32
    }

    /// The distance to the next record.
    #[inline]
    pub fn stride(self) -> usize {
        usize::from((self.0 >> 16) as u16) * 8
    }

    /// The length of the body, unless the header is impossible.
    #[inline]
    pub fn body_len(self) -> Option<usize> {
        let len = self.stride().wrapping_sub(RECORD_HEADER + self.padding());
        (len <= LONGEST_BODY).then_some(len)
    }

    #[inline]
    fn padding(self) -> usize {
        usize::from((self.0 >> 8) as u8)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Record<'a> {
    pub header: RecordHeader,
    pub body: &'a [u8],
}

impl<'a> Record<'a> {
    /// The record at the start of `bytes`, if it is sound and all there.
    #[inline]
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header = RecordHeader::read(bytes)?;
        let len = header.body_len().filter(|_| header.stride() <= bytes.len())?;
        Some(Self { header, body: bytes[RECORD_HEADER..].get(..len)? })
    }

    /// The same, if nothing follows it.
    #[inline(always)]
    pub fn parse_alone(bytes: &'a [u8]) -> Option<Self> {
        let header = RecordHeader::read(bytes)?;
        if header.stride() != bytes.len() || bytes.len() > LONGEST_BODY {
            std::hint::cold_path();
            return None;
        }
        let rest = &bytes[RECORD_HEADER..];
        Some(Self { header, body: &rest[..rest.len().checked_sub(header.padding())?] })
    }

    /// Makes a record of all of `bytes`, and returns its body for the caller to fill.
    #[inline(always)]
    pub fn lay_out(bytes: &mut [u8], kind: u8, label: u32, len: usize) -> &mut [u8] {
        let header = RecordHeader::new(kind, label, len, bytes.len());
        // The padding must not carry what an earlier message left in the buffer.
        *bytes.last_chunk_mut().expect("room for a header") = [0; 8];
        let (start, rest) = bytes.split_first_chunk_mut().expect("room for a header");
        *start = header.0.to_le_bytes();
        &mut rest[..len]
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct TagHeader {
    pub tag: U64,
    pub immediate: U64,
}

/// From here on both ends know the transfer by the number of its message.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct RequestToSend {
    /// For an active message, the immediate data is its time of sending.
    pub envelope: TagHeader,
    pub len: U64,
    /// Where the bytes lie in the sender's memory, or zero if they cannot be copied directly.
    pub address: U64,
    /// The least [`Drain`](super::Drain) that applies to the message.
    pub drained_by: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ClearToSend {
    pub message: U64,
    /// How many bytes the receiver wants.
    pub len: U64,
    /// Where the sender may help by copying directly, or zero to ask for chunks.
    pub address: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Done {
    pub message: U64,
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct ChunkHeader {
    pub message: U64,
    pub offset: U64,
}

/// `copy_from_slice`, with the commonest small sizes spared a call that costs more than the copy.
#[inline(always)]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    let to = &mut to[..from.len()];
    match from.len() {
        8..=16 => copy_ends(to, from, u64::from_ne_bytes, u64::to_ne_bytes),
        17..=32 => copy_ends(to, from, u128::from_ne_bytes, u128::to_ne_bytes),
        _ => to.copy_from_slice(from),
    }
}

/// Copies the first and the last `N` bytes, as integers: short slice copies would be merged back
/// into the call.
#[inline(always)]
fn copy_ends<const N: usize, T>(
    to: &mut [u8],
    from: &[u8],
    load: impl Fn([u8; N]) -> T,
    store: impl Fn(T) -> [u8; N],
) {
    const TOO_SHORT: &str = "the caller checks the length";
    let first = load(*from.first_chunk().expect(TOO_SHORT));
    let last = load(*from.last_chunk().expect(TOO_SHORT));
    *to.first_chunk_mut().expect(TOO_SHORT) = store(first);
    *to.last_chunk_mut().expect(TOO_SHORT) = store(last);
}
