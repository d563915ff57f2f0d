//! What publishers and subscribers send. `docs/multicast-protocol.md` describes it.

use std::ops::RangeInclusive;

use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Key, Nonce, TAG};

pub const VERSION: u8 = 2;
pub const HEADER: usize = size_of::<Header>();
/// What a datagram has beside its body.
pub const OVERHEAD: usize = HEADER + TAG;
/// A call is padded to this length, so that its answer is shorter.
pub const CALL_LEN: usize = 256;
pub const ENTRY_HEADER: usize = 8;
pub const LONGEST_NAME: usize = 64;
/// The sizes that a history may have, if they are powers of two.
pub const HISTORY_SIZES: RangeInclusive<usize> = 64 << 10..=1 << 30;
/// Positions, sequence numbers and times stay below this, so that sums of them cannot overflow.
pub const FAR: u64 = 1 << 62;

pub type Signature = [u8; 64];

pub struct Kind;

impl Kind {
    /// Bytes of the stream, from the header's position.
    pub const DATA: u8 = 1;
    /// The same, sent on request.
    pub const REPAIR: u8 = 2;
    /// A [key list](key_list), a [`Beacon`], then the address of the publisher's port.
    pub const BEACON: u8 = 3;
    /// An [`Admission`] for each new subscriber.
    pub const WELCOME: u8 = 4;
    /// From a subscriber: a [`Report`], its name, then a [`Hole`] for each repair that it wants.
    pub const REPORT: u8 = 5;
    /// A [`Signature`] of what follows: a [`Certificate`], and an [`Admission`] without a start for
    /// each report that has asked.
    pub const CERTIFICATE: u8 = 6;
    /// From a subscriber that connects by unicast: a [key list](key_list), then padding.
    pub const CALL: u8 = 7;
    /// Zeros, which show how long a datagram can be and still arrive.
    pub const PROBE: u8 = 8;
    /// A [`Keepalive`](super::Keepalive), in either direction.
    pub const KEEPALIVE: u8 = 9;
    /// From a subscriber: a [`Fetch`](crate::wire::journal::Fetch), its address, then a [`Hole`] for
    /// each part of its replay that it wants.
    pub const FETCH: u8 = 10;
    /// To one subscriber: a [`Piece`](crate::wire::journal::Piece), then bytes of its replay.
    pub const REPLAY: u8 = 11;
    /// A bit beside the kind: the body is authenticated, but not encrypted.
    pub const CLEAR: u8 = 1 << 7;
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Header {
    /// With the salt, the nonce. In data, and in repairs for the whole group, it is the publisher's
    /// *volume*: the room that all of those so far take at a port. Any other is above [`FAR`].
    pub number: U64,
    pub version: u8,
    pub kind: u8,
    /// The publisher's.
    pub epoch: [u8; 6],
    /// Where data starts, how far a publisher has sent, or how far a subscriber has it all.
    pub position: U64,
    pub salt: U32,
    /// The id of the key that has sealed it.
    pub key: U32,
}

impl Header {
    #[inline]
    pub fn new(kind: u8, epoch: u64, position: u64) -> Self {
        let [epoch @ .., _, _] = epoch.to_le_bytes();
        Self { version: VERSION, kind, epoch, position: position.into(), ..Self::new_zeroed() }
    }

    /// The header of a datagram in this version, and the body. Neither is authenticated yet.
    #[inline]
    pub fn parse(datagram: &[u8]) -> Option<(&Self, &[u8])> {
        let parts = Self::ref_from_prefix(datagram.split_last_chunk::<TAG>()?.0).ok();
        parts.filter(|(header, _)| header.version == VERSION && header.position.get() < FAR)
    }

    #[inline]
    pub fn kind(&self) -> u8 {
        self.kind & !Kind::CLEAR
    }

    #[inline]
    pub fn is_clear(&self) -> bool {
        self.kind & Kind::CLEAR != 0
    }

    #[inline]
    pub fn nonce(&self) -> Nonce {
        Nonce::from(self.salt.get()) << 64 | Nonce::from(self.number.get())
    }

    #[inline]
    pub fn epoch(&self) -> u64 {
        let mut bytes = [0; 8];
        bytes[..6].copy_from_slice(&self.epoch);
        u64::from_le_bytes(bytes)
    }
}

/// A sign of life from an end whose worker is occupied.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Keepalive {
    /// Zero from a publisher.
    pub subscriber: U64,
    /// The sender's. Only one that is higher than any before counts.
    pub age: U64,
}

/// The ids of the keys that the sender of a beacon or a call accepts, and the rest of its body.
pub fn key_list(body: &[u8]) -> Option<(&[U32], &[u8])> {
    let (&count, rest) = body.split_first()?;
    FromBytes::ref_from_prefix_with_elems(rest, count.into()).ok()
}

pub fn write_key_list(ids: impl Iterator<Item = u32>) -> Vec<u8> {
    let mut list = vec![0];
    list.extend(ids.flat_map(u32::to_le_bytes));
    list[0] = (list.len() / size_of::<u32>()) as u8;
    list
}

/// A datagram's nonce, and how many of its bytes are not encrypted.
#[inline]
fn layout(datagram: &[u8]) -> Option<(Nonce, usize)> {
    let (header, body) = Header::parse(datagram)?;
    let clear = match header.kind {
        _ if header.is_clear() => body.len(),
        Kind::BEACON => body.len() - key_list(body)?.1.len(),
        _ => 0,
    };
    Some((header.nonce(), HEADER + clear))
}

/// `datagram` ends with room for the tag. One that nobody could open is left as it is.
#[inline]
pub fn seal(key: &Key, datagram: &mut [u8]) {
    if let Some((nonce, clear)) = layout(datagram) {
        key.seal(nonce, datagram, clear);
    }
}

/// Decrypts in place, and gives the body if it is authentic. If not, the body may be erased.
#[inline]
pub fn open<'a>(key: &Key, datagram: &'a mut [u8]) -> Option<&'a [u8]> {
    let (nonce, clear) = layout(datagram)?;
    key.open(nonce, datagram, clear).then(|| &datagram[HEADER..datagram.len() - TAG])
}

/// For tools: as [`open`], and marks the datagram as [clear](Kind::CLEAR). Its tag stays in place.
pub fn decrypt(key: &Key, datagram: &mut [u8]) -> bool {
    open(key, datagram).is_some() && {
        datagram[std::mem::offset_of!(Header, kind)] |= Kind::CLEAR;
        true
    }
}

/// The word before each message in a stream: its length, and the distance to the next such word.
pub struct Entry;

impl Entry {
    /// The flag of a message that ends in the time at which it was published. No stride has this bit, so
    /// [`Self::parse`] leaves such a message to a reader that has taken the flag off.
    pub const TIMED: u64 = 1 << 32;
    pub const TIME: usize = 8;

    #[inline(always)]
    pub fn header(len: usize, stride: u64) -> u64 {
        len as u64 | stride << 32
    }

    /// The length and the stride, unless they are impossible in a history of `size` bytes.
    #[inline(always)]
    pub fn parse(header: u64, size: u64) -> Option<(usize, u64)> {
        let (len, stride) = (u64::from(header as u32), header >> 32);
        let padding = stride.wrapping_sub(len + ENTRY_HEADER as u64);
        let is_sound = len <= Self::longest(size) && padding < 64 && stride.is_multiple_of(8);
        is_sound.then_some((len as usize, stride))
    }

    /// The longest message in a history of `size` bytes.
    #[inline(always)]
    pub fn longest(size: u64) -> u64 {
        size / 4
    }
}

/// Where in a stream the message with a sequence number starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Point {
    pub position: u64,
    pub sequence: u64,
}

impl Point {
    pub const FIRST: Self = Self { position: 0, sequence: 1 };

    pub fn checked(position: u64, sequence: u64) -> Option<Self> {
        let is_sound = position.is_multiple_of(8) && position < FAR && (1..FAR).contains(&sequence);
        is_sound.then_some(Self { position, sequence })
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct WirePoint {
    pub position: U64,
    pub sequence: U64,
}

impl WirePoint {
    pub fn get(&self) -> Option<Point> {
        Point::checked(self.position.get(), self.sequence.get())
    }
}

impl From<Point> for WirePoint {
    fn from(point: Point) -> Self {
        Self { position: point.position.into(), sequence: point.sequence.into() }
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Beacon {
    /// Since the publisher started. Each beacon's is higher than the last one's.
    pub age: U64,
    pub timeout: U64,
    /// Nothing before this position can be repaired.
    pub floor: U64,
    /// Where a subscriber goes on that has fallen below the floor.
    pub resume: WirePoint,
    /// The sequence number of the next message.
    pub next: U64,
    /// The same for all who can reach the publisher's ring, or zero if it shares none.
    pub place: U64,
    /// Subscribers on the network.
    pub audience: U32,
    /// The size of the history, as a power of two.
    pub history: u8,
    pub flags: u8,
    /// The id of the stream key, which seals data and repairs.
    pub generation: U32,
    /// That key, or zeros in a beacon under a key that is no longer accepted.
    pub key: [u8; 16],
    /// The number of its latest data or repair for the whole group.
    pub volume: U64,
    /// The length of its full datagrams.
    pub mtu: U16,
    /// The time to its next beacon while it rests, and otherwise zero.
    pub pause: U32,
    /// The oldest message in its journal, or zero if it has none.
    pub oldest: U64,
}

impl Beacon {
    /// The publisher waits for the slowest.
    pub const WAITS: u8 = 1 << 1;
    /// It is held up, and wants a report from everyone.
    pub const ASKS: u8 = 1 << 2;
    /// There will be no more messages.
    pub const ENDED: u8 = 1 << 3;
    /// Nor any more repairs.
    pub const CLOSED: u8 = 1 << 4;

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The beacon, if it is sound, and the address.
    pub fn parse(body: &[u8]) -> Option<(&Self, &[u8])> {
        Self::ref_from_prefix(body).ok().filter(|(beacon, _)| {
            beacon.history_size().is_some()
                && (1..FAR).contains(&beacon.age.get())
                && beacon.volume.get() < FAR
                && beacon.resume.get().is_some_and(|it| it.position >= beacon.floor.get())
        })
    }

    pub fn history_size(&self) -> Option<usize> {
        1_usize.checked_shl(self.history.into()).filter(|size| HISTORY_SIZES.contains(size))
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Certificate {
    pub epoch: U64,
    /// Padded with zeros.
    pub name: [u8; LONGEST_NAME],
    /// Its [term](crate::wire::journal::Term), and the first message of that.
    pub term: U64,
    pub first: U64,
}

impl Certificate {
    /// From the bytes that are signed.
    pub fn parse(signed: &[u8]) -> Option<(&Self, &[Admission])> {
        let (certificate, rest) = Self::ref_from_prefix(signed).ok()?;
        Some((certificate, Admission::parse_all(rest)?))
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Admission {
    pub subscriber: U64,
    /// Of the report that this answers.
    pub count: U64,
    pub start: WirePoint,
    pub flags: u8,
}

impl Admission {
    /// The subscriber was there before the publisher.
    pub const EARLY: u8 = 1;
    /// It came later, and wants a message beyond the publisher's next.
    pub const AHEAD: u8 = 1 << 1;
    /// It is a subscriber no longer.
    pub const EVICTED: u8 = 1 << 2;

    pub fn parse_all(bytes: &[u8]) -> Option<&[Self]> {
        FromBytes::ref_from_bytes(bytes).ok()
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Report {
    pub subscriber: U64,
    /// Each report's is higher than the last one's.
    pub count: U64,
    /// The age in the latest beacon that has arrived.
    pub beacon_age: U64,
    /// Since it subscribed, and a trip more. Zero if it is known not to have been there first.
    pub age: U64,
    pub timeout: U64,
    /// The highest position that has arrived or been announced.
    pub seen: U64,
    /// How far its program has come. While it joins, the sequence number to start from.
    pub taken: WirePoint,
    /// Messages lost to gaps.
    pub missed: U64,
    /// Messages taken from the publisher's journal.
    pub replayed: U64,
    /// The term of the publisher that it follows instead, or zero.
    pub successor: U64,
    /// The highest volume that has arrived or been announced, and how much more may be on its way.
    pub volume: U64,
    pub window: U32,
    pub mtu: U16,
    /// The longest probe that it wants, or zero.
    pub probe: U16,
    pub flags: u8,
    pub name_len: u8,
}

impl Report {
    pub const JOINING: u8 = 1;
    pub const LEAVING: u8 = 1 << 1;
    /// It has heard that the publisher has ended.
    pub const KNOWS_END: u8 = 1 << 2;
    /// It wants a certificate. If it is joining, it wants nothing else yet.
    pub const CHALLENGE: u8 = 1 << 3;
    /// It takes no data in the clear.
    pub const WANTS_ENCRYPTION: u8 = 1 << 4;
    /// Since its last report something has come from the publisher, and its port has been empty.
    pub const DRAINED: u8 = 1 << 5;
    /// It hears beacons, but for a whole timeout neither the repairs nor the probes that it asked for.
    pub const UNREACHABLE: u8 = 1 << 6;
    /// It is not to be waited for.
    pub const OBSERVER: u8 = 1 << 7;

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    /// The report, the subscriber's name and the holes.
    pub fn parse(body: &[u8]) -> Option<(&Self, &[u8], &[Hole])> {
        let (report, rest) = Self::ref_from_prefix(body).ok()?;
        let (name, holes) = rest.split_at_checked(report.name_len.into())?;
        Some((report, name, FromBytes::ref_from_bytes(holes).ok()?))
    }
}

#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct Hole {
    /// From the header's position.
    pub offset: U32,
    pub len: U32,
}

/// A name as a peer sent it, with nothing in it that could steer a terminal.
pub fn name_from(bytes: &[u8]) -> std::sync::Arc<str> {
    let text = String::from_utf8_lossy(&bytes[..bytes.len().min(LONGEST_NAME)]);
    text.trim_end_matches('\0').replace(char::is_control, "?").into()
}
