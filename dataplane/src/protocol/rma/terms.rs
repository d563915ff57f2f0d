//! What programs say to each other about regions, and hear of an access.

use zerocopy::FromBytes;

use crate::wire::AccessNotification;

/// What a key allows. Join several with `|`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rights(pub(crate) u8);

impl Rights {
    /// Gets.
    pub const READ: Self = Self(1);
    /// Puts.
    pub const WRITE: Self = Self(2);
    /// Atomics, which can both show and change a number.
    pub const ATOMIC: Self = Self(4);
    /// All three.
    pub const ALL: Self = Self(7);
    /// None of them.
    pub const NONE: Self = Self(0);
}

impl std::ops::BitOr for Rights {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Opens one region, with certain rights, to every peer of its worker that knows the key.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RegionKey(u64);

impl RegionKey {
    /// The key as a number, to send to a peer.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`].
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    /// The place `offset` bytes into the region.
    #[inline]
    pub const fn at(self, offset: u64) -> Remote {
        Remote { key: self.0, offset, notice: None }
    }
}

/// A key is a secret, so a log gets only its last digits.
impl std::fmt::Debug for RegionKey {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "key …{:04x}", self.0 as u16)
    }
}

/// A place in a peer's region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Remote {
    pub(super) key: u64,
    pub(super) offset: u64,
    /// A channel, and the immediate data.
    pub(super) notice: Option<(u8, u64)>,
}

impl Remote {
    /// Once an access here has taken effect, and never if it is denied, the peer's handler of `channel`
    /// gets a [`Notification`] as an active message.
    #[inline]
    #[must_use]
    pub const fn notify(self, channel: u8, immediate: u64) -> Self {
        Self { notice: Some((channel, immediate)), ..self }
    }
}

impl std::fmt::Debug for Remote {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "offset {} of {:?}", self.offset, RegionKey(self.key))
    }
}

/// The news of an access that has taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The number that the origin gave to [`Remote::notify`].
    pub immediate: u64,
    /// The key that it used.
    pub key: RegionKey,
    /// Where in the region the access started.
    pub offset: u64,
    /// Its size in bytes.
    pub len: u64,
}

impl Notification {
    /// Reads the data of the active message. Nothing if that has another length.
    pub fn of(data: &[u8]) -> Option<Self> {
        let AccessNotification { immediate, key, offset, len } =
            FromBytes::read_from_bytes(data).ok()?;
        let [immediate, key, offset, len] = [immediate, key, offset, len].map(u64::from);
        Some(Self { immediate, key: RegionKey(key), offset, len })
    }
}

/// Why a target did not allow an access.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum DenialReason {
    /// No region has the key, or has it any more.
    #[error("no region of the peer has that key, or it was deregistered; ask the peer for its key")]
    Key = 1,
    /// The access reaches past the region's end.
    #[error("it reaches past the end of the region; check the offset and the length")]
    Range,
    /// The key does not allow that kind of access.
    #[error("the key does not allow it; have the peer grant a key with that right")]
    Rights,
    /// An atomic's address is no multiple of the size of its type.
    #[error("an atomic's address must be a multiple of the size of its type; check the offset")]
    Alignment,
}

impl DenialReason {
    pub(super) fn from_code(code: u8) -> Option<Self> {
        [Self::Key, Self::Range, Self::Rights, Self::Alignment]
            .into_iter()
            .find(|&it| it as u8 == code)
    }
}

/// An access that its target did not allow. The connection goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the peer denied an access at {:?}: {reason}", key.at(*offset))]
#[non_exhaustive]
pub struct Denial {
    /// Why.
    pub reason: DenialReason,
    /// The key that was used.
    pub key: RegionKey,
    /// Where the access started.
    pub offset: u64,
}
