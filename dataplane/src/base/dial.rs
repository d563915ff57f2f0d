//! The handle of a dial that does not block.

/// One worker's handle for a dial that goes on in the background. No two in a process are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Dial(u64);

impl Dial {
    /// The handle as a number, which is never zero, for foreign interfaces.
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`]. A number that is no handle gives one that is over.
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}
