//! Terms, and the messages of a journal on their way to it or from it.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::group::Hole;

/// Orders the publishers of one name. The high half rises when a standby takes over, and the low half at
/// each restart, so a restart never overtakes a standby. Zero is that of a publisher without a journal.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(pub u64);

impl Term {
    pub const NONE: Self = Self(0);

    pub fn numbered(number: u32) -> Self {
        Self(u64::from(number) << 32)
    }

    /// What programs know it by.
    pub fn number(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// One run of a publisher.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Incarnation {
    pub term: Term,
    pub epoch: u64,
    /// The first message of its own. Those before are in its journal.
    pub first: u64,
}

impl Incarnation {
    pub fn has_journal(&self) -> bool {
        self.term != Term::NONE
    }

    /// Whether it carries on the numbers of a namesake, in its place. Epochs break a tie, so that all
    /// subscribers choose alike.
    pub fn supersedes(&self, other: &Self) -> bool {
        let carries_on = other.has_journal() || self.first > 1;
        self.has_journal() && carries_on && (self.term, self.epoch) > (other.term, other.epoch)
    }
}

/// What comes before each message in a replay or a recording.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Frame {
    pub len: U32,
    pub kind: U32,
    pub sequence: U64,
    /// Nanoseconds since 1970, or zero for now.
    pub time: U64,
    /// Of the publisher that first published it.
    pub term: U64,
    pub epoch: U64,
}

impl Frame {
    pub const MESSAGE: u32 = 0;
    /// In a replay: the journal has nothing more before `sequence`.
    pub const GAP: u32 = 1;
    /// In a recording: a publisher's messages start at `sequence`. Its name follows.
    pub const JOINED: u32 = 2;

    #[inline]
    pub fn new(kind: u32, sequence: u64, len: usize, (term, epoch): (Term, u64)) -> Self {
        let (len, kind, sequence) = ((len as u32).into(), kind.into(), sequence.into());
        Self { len, kind, sequence, time: 0.into(), term: term.0.into(), epoch: epoch.into() }
    }

    pub fn origin(&self) -> (Term, u64) {
        (Term(self.term.get()), self.epoch.get())
    }
}

/// A request for bytes of a replay. The subscriber has all before the header's position.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Fetch {
    pub subscriber: U64,
    /// As in a report.
    pub count: U64,
    pub beacon_age: U64,
    /// Random.
    pub replay: U64,
    /// The sequence numbers that it covers.
    pub from: U64,
    pub until: U64,
    /// The highest position that has arrived.
    pub seen: U64,
    pub address_len: u8,
}

impl Fetch {
    /// The request, the address and the holes.
    pub fn parse(body: &[u8]) -> Option<(&Self, &[u8], &[Hole])> {
        let (fetch, rest) = Self::ref_from_prefix(body).ok()?;
        let (address, holes) = rest.split_at_checked(fetch.address_len.into())?;
        Some((fetch, address, FromBytes::ref_from_bytes(holes).ok()?))
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Piece {
    pub replay: U64,
    /// In the last piece that answers a request, that request's count. Otherwise zero.
    pub answers: U64,
}
