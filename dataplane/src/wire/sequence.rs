//! Numbers that wrap, compared by their distance and never as plain integers.

use zerocopy::little_endian::{U16, U32};

/// A packet's place in its lane. It keeps that place when it is sent again.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sequence(pub u16);

impl Sequence {
    /// How far this lies after `earlier`. One that lies before seems very far.
    #[inline]
    pub fn since(self, earlier: Self) -> usize {
        self.0.wrapping_sub(earlier.0).into()
    }

    #[inline]
    pub fn plus(self, count: usize) -> Self {
        Self(self.0.wrapping_add(count as u16))
    }

    /// Returns this number and moves on to the next.
    #[inline]
    pub fn take(&mut self) -> Self {
        std::mem::replace(self, self.plus(1))
    }
}

impl From<U16> for Sequence {
    #[inline]
    fn from(field: U16) -> Self {
        Self(field.get())
    }
}

/// The low half of a packet number. No two datagrams of a connection's direction share the whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PacketNumber(pub u32);

impl PacketNumber {
    #[inline]
    pub fn is_before(self, other: Self) -> bool {
        (self.0.wrapping_sub(other.0) as i32) < 0
    }

    /// How far this lies before `later`.
    #[inline]
    pub fn age(self, later: Self) -> u32 {
        later.0.wrapping_sub(self.0)
    }
}

impl From<U32> for PacketNumber {
    #[inline]
    fn from(field: U32) -> Self {
        Self(field.get())
    }
}
