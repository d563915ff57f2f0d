//! What one end wants of the other until further notice. Signals pass messages that are stuck.

use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// A sequence of messages that keeps its order: a channel, or the tagged messages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stream(u16);

impl Stream {
    pub const TAGGED: Self = Self(256);

    pub fn of(channel: u8) -> Self {
        Self(channel.into())
    }

    pub fn channel(self) -> Option<u8> {
        self.0.try_into().ok()
    }
}

/// Which of its large messages a sender needs taken now, whether or not they were asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Drain {
    #[default]
    None,
    /// It is flushing: those that it copied.
    Copies,
    /// It is closing: all but the synchronous ones.
    Closing,
    /// It is going away, and takes no more messages itself: all.
    Leaving,
}

impl Drain {
    pub fn from_bits(bits: u64) -> Self {
        [Self::None, Self::Copies, Self::Closing, Self::Leaving][bits as usize & 3]
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Signals {
    pub drain: Drain,
    /// Unexpected messages are near their cap: send tagged ones by rendezvous.
    pub headers_only: bool,
    /// A bit for each channel whose messages pile up, so that no more should come.
    paused_channels: [u64; 4],
    paused_tagged: bool,
    /// A paused stream whose handler cannot send, and how many handlers wait in a row from there.
    pub blocked: (Stream, u8),
}

impl Signals {
    pub fn is_clear(&self) -> bool {
        *self == Self::default()
    }

    pub fn is_paused(&self, Stream(stream): Stream) -> bool {
        let word = self.paused_channels.get(usize::from(stream / 64));
        word.map_or(self.paused_tagged, |word| word >> (stream % 64) & 1 != 0)
    }

    pub fn set_paused(&mut self, Stream(stream): Stream, is_paused: bool) {
        match self.paused_channels.get_mut(usize::from(stream / 64)) {
            Some(word) => {
                *word = *word & !(1 << (stream % 64)) | u64::from(is_paused) << (stream % 64);
            }
            None => self.paused_tagged = is_paused,
        }
    }

    /// The first paused stream, if there is one.
    pub fn first_paused(&self) -> Option<Stream> {
        (0..=256).map(Stream).find(|&stream| self.is_paused(stream))
    }

    /// A word that is zero only if all is clear, and leaves its low byte to the link; then the channels.
    pub fn to_words(self) -> [u64; 5] {
        let [a, b, c, d] = self.paused_channels;
        let summary = self.drain as u64
            | u64::from(self.headers_only) << 2
            | u64::from(self.paused_tagged) << 3
            | u64::from(a | b | c | d != 0) << 4
            | u64::from(self.blocked.1) << 8
            | u64::from(self.blocked.0.0) << 16;
        [summary << 8, a, b, c, d]
    }

    pub fn from_words([first, paused_channels @ ..]: [u64; 5]) -> Self {
        let summary = first >> 8;
        Self {
            drain: Drain::from_bits(summary),
            headers_only: summary & 1 << 2 != 0,
            paused_tagged: summary & 1 << 3 != 0,
            paused_channels,
            blocked: (Stream((summary >> 16) as u16), (summary >> 8) as u8),
        }
    }
}

/// How signals travel in datagrams, which may overtake each other.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, KnownLayout, Immutable, Unaligned)]
#[repr(C)]
pub struct SignalRecord {
    pub words: [U64; 5],
    /// The count of messages handled, which is final if the sender is leaving.
    pub handled: U64,
    pub serial: U16,
}
