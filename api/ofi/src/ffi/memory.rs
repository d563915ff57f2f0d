//! Reading and writing the program's memory.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};

use spinwire::Buffer;

use crate::attributes::{IOV_LIMIT, check_inject_size};
use crate::buffer::UserBuffer;
use crate::errno::{Result, explained};
use crate::sys::*;

/// # Safety
///
/// `start` leads to `len` values, unless that is zero.
#[inline(always)]
pub unsafe fn slice<'a, T>(start: *const T, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise. Programs pass null with a length of zero.
    unsafe { std::slice::from_raw_parts(if len == 0 { std::ptr::dangling() } else { start }, len) }
}

/// # Safety
///
/// As for [`slice`].
#[inline(always)]
pub unsafe fn pieces<'a>(start: *const iovec, count: usize) -> Result<&'a [iovec]> {
    if count > IOV_LIMIT {
        return Err(explained(FI_EINVAL, "the message has more pieces than iov_limit; pack it"));
    }
    // SAFETY: the caller's promise.
    Ok(unsafe { slice(start, count) })
}

/// # Safety
///
/// `start` is null, or leads to text that ends in a zero.
pub unsafe fn text<'a>(start: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller's promise.
    (!start.is_null()).then(|| unsafe { CStr::from_ptr(start) }.to_string_lossy())
}

#[inline(always)]
pub fn piece(start: *const c_void, len: usize) -> [iovec; 1] {
    [iovec { iov_base: start.cast_mut(), iov_len: len }]
}

/// The bytes of a send: lent, or else copied.
///
/// # Safety
///
/// As for [`Buffer::borrowed`], for each piece, though only during the call if they are copied.
#[inline(always)]
pub unsafe fn outgoing(pieces: &[iovec], copied: bool) -> Result<Buffer> {
    // SAFETY: the caller's promise.
    unsafe {
        if !copied {
            return Ok(UserBuffer::new(pieces).into_buffer());
        }
        check_inject_size(pieces.iter().map(|piece| piece.iov_len).sum())?;
        let parts = pieces.iter().map(|piece| slice(piece.iov_base.cast::<u8>(), piece.iov_len));
        Ok(parts.collect::<Vec<_>>().concat().into())
    }
}

/// Copies as much of `bytes` as fits in `*room`, sets that to their length, and says whether all did.
///
/// # Safety
///
/// `to` leads to `*room` writable bytes.
pub unsafe fn copy_out(bytes: &[u8], to: *mut c_void, room: &mut usize) -> bool {
    let len = bytes.len().min(std::mem::replace(room, bytes.len()));
    // SAFETY: the caller's promise.
    unsafe { to.cast::<u8>().copy_from(bytes.as_ptr(), len) };
    len == bytes.len()
}

/// Writes as much of `text` as fits in `room` bytes with its terminator, and returns how many that is.
///
/// # Safety
///
/// `to` leads to `room` writable bytes.
pub unsafe fn copy_text_out(text: &[u8], to: *mut c_char, room: usize) -> usize {
    let Some(len) = room.checked_sub(1).map(|room| room.min(text.len())) else { return 0 };
    // SAFETY: the caller's promise. The program may pass text back in the buffer that it came in.
    unsafe {
        to.cast::<u8>().copy_from(text.as_ptr(), len);
        to.add(len).write(0);
    }
    len + 1
}
