//! A buffer of the program's, in one piece or several.

use spinwire::Buffer;

use crate::sys::*;

/// Memory that may be lent to the worker, each byte once unless it is for regions.
pub struct UserBuffer {
    len: usize,
    start: *mut u8,
    /// In place of `start`, if there are several.
    pieces: Option<Box<Buffer>>,
}

// SAFETY: the program leaves the memory alone, whichever thread polls.
unsafe impl Send for UserBuffer {}

impl Default for UserBuffer {
    fn default() -> Self {
        Self { len: 0, start: std::ptr::null_mut(), pieces: None }
    }
}

impl UserBuffer {
    /// # Safety
    ///
    /// As for [`Buffer::borrowed`], for each piece.
    #[inline(always)]
    pub unsafe fn new(pieces: &[iovec]) -> Self {
        match pieces {
            [] => Self::default(),
            [only] => Self { len: only.iov_len, start: only.iov_base.cast(), pieces: None },
            _ => {
                let each = pieces.iter().map(|piece| (piece.iov_base.cast(), piece.iov_len));
                Self {
                    len: pieces.iter().map(|piece| piece.iov_len).sum(),
                    start: std::ptr::null_mut(),
                    // SAFETY: the caller's promise.
                    pieces: Some(Box::new(unsafe { Buffer::gathered(each) })),
                }
            }
        }
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Its address, if it is in one piece.
    pub fn start(&self) -> Option<usize> {
        self.pieces.is_none().then(|| self.start.expose_provenance())
    }

    /// The same memory again, for a region of one more worker. It must be in one piece.
    pub fn alias(&self) -> Self {
        assert!(self.pieces.is_none());
        Self { len: self.len, start: self.start, pieces: None }
    }

    /// Takes up to `len` bytes from a buffer that is in one piece.
    pub fn split_off_front(&mut self, len: usize) -> Self {
        let len = if self.pieces.is_none() { len.min(self.len) } else { 0 };
        let front = Self { len, start: self.start, pieces: None };
        (self.start, self.len) = (self.start.wrapping_add(len), self.len - len);
        front
    }

    #[inline(always)]
    pub fn into_buffer(self) -> Buffer {
        // SAFETY: the promise made to `new`.
        self.pieces
            .map_or_else(|| unsafe { Buffer::borrowed(self.start, self.len) }, |pieces| *pieces)
    }
}
