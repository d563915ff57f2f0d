//! Atomic operations on a region's numbers. They are always the CPU's own, so all origins agree.

use std::sync::atomic::Ordering::SeqCst;

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::Span;

/// What an atomic does to a number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp {
    /// Leaves it as it is.
    Load,
    /// Replaces it.
    Swap,
    /// Adds to it. Integers wrap round.
    Add,
    /// Replaces it if the operand is less.
    Min,
    /// Replaces it if the operand is greater.
    Max,
    /// Keeps the bits that the operand has.
    And,
    /// Sets the bits that the operand has.
    Or,
    /// Flips the bits that the operand has.
    Xor,
    /// Replaces the bits that a mask has.
    MaskedSwap,
    /// Replaces it if it has the same bits as an expected value.
    CompareSwap,
}

/// The type of the numbers that an atomic works on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each is named as in Rust")]
pub enum Datatype {
    U32,
    I32,
    F32,
    U64,
    I64,
    F64,
}

impl AtomicOp {
    /// Every operation, in the order of their numbers.
    pub const ALL: &[Self] = {
        use AtomicOp::*;
        &[Load, Swap, Add, Min, Max, And, Or, Xor, MaskedSwap, CompareSwap]
    };

    /// Whether it works on `datatype`. Operations on bits do not work on floats.
    #[inline]
    pub fn takes(self, datatype: Datatype) -> bool {
        !(matches!(self, Self::And | Self::Or | Self::Xor | Self::MaskedSwap)
            && matches!(datatype, Datatype::F32 | Datatype::F64))
    }

    /// The bytes of operands, and of masks or expected values, for `len` bytes of numbers.
    #[inline]
    pub(crate) fn operand_lens(self, len: usize) -> (usize, usize) {
        match self {
            Self::Load => (0, 0),
            Self::MaskedSwap | Self::CompareSwap => (len, len),
            _ => (len, 0),
        }
    }
}

impl Datatype {
    /// Every type, in the order of their numbers.
    pub const ALL: &[Self] = &[Self::U32, Self::I32, Self::F32, Self::U64, Self::I64, Self::F64];

    /// The bytes of one number, of which its address must be a multiple.
    #[inline]
    pub fn size(self) -> usize {
        if matches!(self, Self::U32 | Self::I32 | Self::F32) { 4 } else { 8 }
    }
}

/// A type that atomics work on.
pub trait Number: Copy + FromBytes + IntoBytes + Immutable {
    /// Its name in [`Atomics`].
    const DATATYPE: Datatype;
}

/// A number whose bits atomics work on.
pub trait Integer: Number {}

macro_rules! numbers {
    ($($type:ty: $name:ident $($also:ident)?,)*) => {$(
        impl Number for $type { const DATATYPE: Datatype = Datatype::$name; }
        $(impl $also for $type {})?
    )*};
}
numbers! { u32: U32 Integer, i32: I32 Integer, u64: U64 Integer, i64: I64 Integer, f32: F32, f64: F64, }

/// An atomic operation on one number.
#[derive(Clone, Copy, Debug)]
pub struct Atomic<T> {
    op: AtomicOp,
    operand: T,
    second: T,
}

#[allow(missing_docs, reason = "each is the `AtomicOp` of its name")]
impl<T: Number> Atomic<T> {
    #[inline]
    fn new(op: AtomicOp, operand: T) -> Self {
        Self { op, operand, second: operand }
    }

    /// For an operation that is chosen at run time. `second` is its mask or expected value, if it has one.
    #[inline]
    pub fn with(op: AtomicOp, operand: T, second: T) -> Self {
        Self { op, operand, second }
    }

    pub fn load() -> Self {
        Self::new(AtomicOp::Load, T::new_zeroed())
    }

    pub fn swap(new: T) -> Self {
        Self::new(AtomicOp::Swap, new)
    }

    pub fn add(operand: T) -> Self {
        Self::new(AtomicOp::Add, operand)
    }

    pub fn min(operand: T) -> Self {
        Self::new(AtomicOp::Min, operand)
    }

    pub fn max(operand: T) -> Self {
        Self::new(AtomicOp::Max, operand)
    }

    pub fn compare_swap(expected: T, new: T) -> Self {
        Self { op: AtomicOp::CompareSwap, operand: new, second: expected }
    }

    /// The same operation, as one on an array of one number.
    #[inline(always)]
    pub fn as_array(&self) -> Atomics<'_> {
        let (first, second) = self.op.operand_lens(size_of::<T>());
        let (operands, seconds) =
            (&self.operand.as_bytes()[..first], &self.second.as_bytes()[..second]);
        Atomics::new(self.op, T::DATATYPE, operands, seconds)
    }
}

#[allow(missing_docs, reason = "each is the `AtomicOp` of its name")]
impl<T: Integer> Atomic<T> {
    pub fn and(operand: T) -> Self {
        Self::new(AtomicOp::And, operand)
    }

    pub fn or(operand: T) -> Self {
        Self::new(AtomicOp::Or, operand)
    }

    pub fn xor(operand: T) -> Self {
        Self::new(AtomicOp::Xor, operand)
    }

    pub fn masked_swap(mask: T, new: T) -> Self {
        Self { op: AtomicOp::MaskedSwap, operand: new, second: mask }
    }
}

/// One operation on each number of an array. Each number changes atomically, but not all at once.
#[derive(Clone, Copy, Debug)]
pub struct Atomics<'a> {
    pub(crate) op: AtomicOp,
    pub(crate) datatype: Datatype,
    pub(crate) operands: &'a [u8],
    pub(crate) seconds: &'a [u8],
}

impl<'a> Atomics<'a> {
    /// `seconds` are the masks of a masked swap or the expected values of a compare-and-swap, and are
    /// otherwise empty. A load has no operands either: the buffer for its results gives its length.
    #[inline(always)]
    pub fn new(op: AtomicOp, datatype: Datatype, operands: &'a [u8], seconds: &'a [u8]) -> Self {
        Self { op, datatype, operands, seconds }
    }

    /// The bytes of the numbers that it works on, given those of the room for their old values.
    #[inline(always)]
    pub(crate) fn len(&self, room: usize) -> Result<usize, &'static str> {
        let len = if self.op == AtomicOp::Load { room } else { self.operands.len() };
        if !self.op.takes(self.datatype) {
            Err("an operation on bits does not work on floats; give an integer type")
        } else if !len.is_multiple_of(self.datatype.size()) {
            Err("the operands are no whole number of the atomic's type; check their length")
        } else if (self.operands.len(), self.seconds.len()) != self.op.operand_lens(len) {
            Err("a masked swap or a compare-and-swap takes a second array as long as the first, \
                 and a load takes none; check their lengths")
        } else if room != 0 && room != len {
            Err("the buffer for the old values must be as long as the operands, or empty")
        } else {
            Ok(len)
        }
    }

    /// The operations on `len` bytes of the numbers, from `start` on.
    pub(crate) fn part(&self, start: usize, len: usize) -> Self {
        let part = |all: &'a [u8]| all.get(start..start + len).unwrap_or_default();
        Self { operands: part(self.operands), seconds: part(self.seconds), ..*self }
    }

    /// As [`Self::apply`], and fills `to` with the old values.
    #[inline(always)]
    pub(crate) fn fetch(&self, span: Span, to: &mut [u8]) {
        self.apply(span, |at, old| to[at..][..old.len()].copy_from_slice(old));
    }

    /// Changes all of `span`, which is aligned, and shows `fetched` where each number is and what it was.
    #[inline(always)]
    pub(crate) fn apply(&self, span: Span, mut fetched: impl FnMut(usize, &[u8])) {
        macro_rules! each {
            ($word:ident, $bits:ty, $signed:ty, $float:ty) => {
                for at in (0..span.len()).step_by(size_of::<$bits>()) {
                    let read = |all: &[u8]| {
                        let bytes = all.get(at..).and_then(<[u8]>::first_chunk);
                        bytes.map_or(0, |it| <$bits>::from_ne_bytes(*it))
                    };
                    let (word, new, second) =
                        (span.$word(at), read(self.operands), read(self.seconds));
                    let update = |change: &dyn Fn($bits) -> $bits| {
                        let (Ok(old) | Err(old)) =
                            word.fetch_update(SeqCst, SeqCst, |old| Some(change(old)));
                        old
                    };
                    let is_less = |a: $bits, b: $bits| match self.datatype {
                        Datatype::U32 | Datatype::U64 => a < b,
                        Datatype::I32 | Datatype::I64 => (a as $signed) < b as $signed,
                        _ => <$float>::from_bits(a) < <$float>::from_bits(b),
                    };
                    let old = match self.op {
                        AtomicOp::Load => word.load(SeqCst),
                        AtomicOp::Swap => word.swap(new, SeqCst),
                        AtomicOp::Add if matches!(self.datatype, Datatype::F32 | Datatype::F64) => {
                            update(&|old| {
                                (<$float>::from_bits(old) + <$float>::from_bits(new)).to_bits()
                            })
                        }
                        AtomicOp::Add => word.fetch_add(new, SeqCst),
                        AtomicOp::Min => update(&|old| if is_less(new, old) { new } else { old }),
                        AtomicOp::Max => update(&|old| if is_less(old, new) { new } else { old }),
                        AtomicOp::And => word.fetch_and(new, SeqCst),
                        AtomicOp::Or => word.fetch_or(new, SeqCst),
                        AtomicOp::Xor => word.fetch_xor(new, SeqCst),
                        AtomicOp::MaskedSwap => update(&|old| old & !second | new & second),
                        AtomicOp::CompareSwap => word
                            .compare_exchange(second, new, SeqCst, SeqCst)
                            .unwrap_or_else(|it| it),
                    };
                    fetched(at, &old.to_ne_bytes());
                }
            };
        }
        match self.datatype.size() {
            4 => each!(half_word, u32, i32, f32),
            _ => each!(word, u64, i64, f64),
        }
    }
}
