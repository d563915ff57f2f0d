//! The memory that an operation reads or writes until it completes.
#![allow(unsafe_code)]

use crate::base::{LOOP_LENGTHS, copy_lines};
use crate::wire::copy_bytes;

/// The bytes of a send, or the room for a receive, held until the operation completes.
///
/// Safe code converts a `Vec<u8>`, and gets it back in the completion.
// Plain words, not an enum: they stay in registers from the caller's vector to its return.
pub struct Buffer {
    /// The bytes, or the list of a gathered buffer's pieces.
    start: *mut u8,
    len: usize,
    /// The capacity of the vector that we own, zero for a loan, or [`GATHERED`] and a count of pieces.
    ownership: usize,
    pub(crate) user_data: u64,
}

/// No vector's capacity has this bit.
const GATHERED: usize = 1 << (usize::BITS - 1);

/// The start of a piece, and the offset in the whole at which it ends.
type Piece = (*mut u8, usize);

// SAFETY: whoever lends memory promises that nothing else uses it meanwhile, on any thread.
unsafe impl Send for Buffer {}

impl From<Vec<u8>> for Buffer {
    #[inline(always)]
    fn from(bytes: Vec<u8>) -> Self {
        let (start, len, ownership) = bytes.into_raw_parts();
        Self { start, len, ownership, user_data: 0 }
    }
}

impl Default for Buffer {
    #[inline(always)]
    fn default() -> Self {
        Vec::new().into()
    }
}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        if self.ownership != 0 {
            free(self.start, self.len, self.ownership);
        }
    }
}

/// It takes the parts, since a buffer whose address is ever taken would be kept in memory.
#[inline(never)]
fn free(start: *mut u8, len: usize, ownership: usize) {
    drop(Buffer { start, len, ownership, user_data: 0 }.into_vec());
}

impl Buffer {
    /// Lends `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// The bytes must be initialised, and stay valid until the operation has completed or been
    /// rejected. Meanwhile nothing else may write them, nor for a receive read them. A send only
    /// reads them. Dropping the worker ends every loan.
    #[inline]
    pub unsafe fn borrowed(start: *mut u8, len: usize) -> Self {
        if len == 0 { Self::default() } else { Self { start, len, ownership: 0, user_data: 0 } }
    }

    /// Lends several pieces of memory, each a start and a length, which count as one in order.
    ///
    /// # Safety
    ///
    /// As for [`Buffer::borrowed`], for each piece.
    pub unsafe fn gathered(pieces: impl IntoIterator<Item = (*mut u8, usize)>) -> Self {
        let mut end = 0;
        let pieces = pieces.into_iter().filter(|&(_, len)| len > 0).map(|(start, len)| {
            end += len;
            (start, end)
        });
        let pieces = Box::<[Piece]>::into_raw(pieces.collect());
        Self { start: pieces.cast(), len: end, ownership: GATHERED | pieces.len(), user_data: 0 }
    }

    /// A word of the caller's, which comes back in the operation's [`Completion`](crate::protocol::Completion).
    #[inline(always)]
    #[must_use]
    pub fn user_data(mut self, user_data: u64) -> Self {
        self.user_data = user_data;
        self
    }

    #[inline(always)]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// Whether the memory is the program's own, and not a vector that we can keep.
    pub(crate) fn is_lent(&self) -> bool {
        self.len != 0 && (self.ownership == 0 || self.pieces().is_some())
    }

    #[inline(always)]
    fn pieces(&self) -> Option<*mut [Piece]> {
        let count = self.ownership.checked_sub(GATHERED)?;
        Some(std::ptr::slice_from_raw_parts_mut(self.start.cast(), count))
    }

    /// Where the bytes start, if they lie in one piece.
    #[inline(always)]
    pub(super) fn start(&self) -> Option<*mut u8> {
        self.pieces().is_none().then_some(self.start)
    }

    /// The bytes, if they lie in one piece.
    #[inline(always)]
    pub(crate) fn contiguous(&self) -> Option<&[u8]> {
        // SAFETY: our own vector, or the lender's promise.
        self.pieces().is_none().then(|| unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    #[inline(always)]
    pub(crate) fn contiguous_mut(&mut self) -> Option<&mut [u8]> {
        // SAFETY: as above; only a receive's buffer is written.
        self.pieces()
            .is_none()
            .then(|| unsafe { std::slice::from_raw_parts_mut(self.start, self.len) })
    }

    /// The address to tell a peer that may copy directly, or zero if there is none.
    pub(crate) fn address(&self) -> u64 {
        self.contiguous().map_or(0, |bytes| bytes.as_ptr().expose_provenance() as u64)
    }

    #[inline]
    pub(crate) fn read(&self, offset: usize, to: &mut [u8]) {
        match self.contiguous() {
            Some(bytes) => copy_bytes(to, &bytes[offset..offset + to.len()]),
            None => self.each_piece(offset, to.len(), |piece, part| {
                // SAFETY: the lender's promise, for a part of one piece.
                unsafe { piece.copy_to_nonoverlapping(to[part.clone()].as_mut_ptr(), part.len()) }
            }),
        }
    }

    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, from: &[u8]) {
        match self.contiguous_mut() {
            Some(bytes) if LOOP_LENGTHS.contains(&from.len()) => {
                copy_lines(&mut bytes[offset..], from)
            }
            Some(bytes) => copy_bytes(&mut bytes[offset..offset + from.len()], from),
            None => self.each_piece(offset, from.len(), |piece, part| {
                // SAFETY: as above; only a receive's buffer is written.
                unsafe { piece.copy_from_nonoverlapping(from[part.clone()].as_ptr(), part.len()) }
            }),
        }
    }

    /// Shows `visit` each piece, and its offset in the whole.
    #[inline]
    pub(super) fn each_slice(&self, mut visit: impl FnMut(usize, &[u8])) {
        match self.contiguous() {
            Some(bytes) => visit(0, bytes),
            None => self.each_piece(0, self.len, |piece, part| {
                // SAFETY: the lender's promise, for one piece.
                visit(part.start, unsafe { std::slice::from_raw_parts(piece, part.len()) })
            }),
        }
    }

    #[inline]
    pub(super) fn each_slice_mut(&mut self, mut visit: impl FnMut(usize, &mut [u8])) {
        match self.contiguous_mut() {
            Some(bytes) => visit(0, bytes),
            None => self.each_piece(0, self.len, |piece, part| {
                // SAFETY: as above; only a receive's buffer is written.
                visit(part.start, unsafe { std::slice::from_raw_parts_mut(piece, part.len()) })
            }),
        }
    }

    /// Shows `visit` where each part of the `len` bytes at `offset` starts, and which part it is.
    #[inline(never)]
    fn each_piece(
        &self,
        offset: usize,
        len: usize,
        mut visit: impl FnMut(*mut u8, std::ops::Range<usize>),
    ) {
        // SAFETY: the list that `gathered` made, which we own.
        let pieces = self.pieces().map_or(&[][..], |pieces| unsafe { &*pieces });
        let mut index = pieces.partition_point(|&(_, end)| end <= offset);
        let mut done = 0;
        while done < len {
            let (start, end) = pieces[index];
            let begins = index.checked_sub(1).map_or(0, |before| pieces[before].1);
            let until = len.min(end - offset);
            visit(start.wrapping_add(offset + done - begins), done..until);
            (index, done) = (index + 1, until);
        }
    }

    /// Takes the place of a buffer that owns nothing. Word by word, so that `other` stays in registers.
    #[inline(always)]
    pub(crate) fn overwrite(&mut self, other: Self) {
        (self.start, self.len, self.ownership) = (other.start, other.len, other.ownership);
        std::mem::forget(other);
    }

    /// The vector, if it is one. What is left is empty.
    #[inline(always)]
    pub(crate) fn take_vec(&mut self) -> Vec<u8> {
        let (len, ownership) = (std::mem::take(&mut self.len), std::mem::take(&mut self.ownership));
        let taken = std::mem::ManuallyDrop::new(Self { len, ownership, ..*self });
        if let Some(pieces) = taken.pieces() {
            // SAFETY: the list that `gathered` made, which nothing names any more.
            drop(unsafe { Box::from_raw(pieces) });
        } else if taken.ownership != 0 {
            // SAFETY: the parts that `from` took.
            return unsafe { Vec::from_raw_parts(taken.start, taken.len, taken.ownership) };
        }
        Vec::new()
    }

    #[inline(always)]
    pub(crate) fn into_vec(mut self) -> Vec<u8> {
        self.take_vec()
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Buffer").field("len", &self.len).finish_non_exhaustive()
    }
}
