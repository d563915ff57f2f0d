//! Arguments from C: checked as far as they can be, and otherwise taken on the caller's word.

use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use spinwire::Buffer;

use crate::status::{Outcome, Refusal};

/// Where a result goes.
pub type Out<'a, T> = Option<&'a mut MaybeUninit<T>>;

#[inline(always)]
pub fn required<T>(argument: Option<T>, name: &str) -> Result<T, Refusal> {
    argument.ok_or_else(|| null(name))
}

#[cold]
fn null(name: &str) -> Refusal {
    Refusal::invalid(format_args!("the argument `{name}` is null; pass a valid pointer"))
}

/// A `reserved` field can be given a meaning later only if every program leaves it zero now.
#[inline(always)]
pub fn unused(reserved: &[u64], name: &str) -> Outcome {
    if reserved.iter().all(|&word| word == 0) { Ok(()) } else { Err(in_use(name)) }
}

#[cold]
fn in_use(name: &str) -> Refusal {
    Refusal::invalid(format_args!(
        "`{name}.reserved` is not zero; zero the whole struct first, or use a newer libspinwire"
    ))
}

/// Stores a result that the caller may have declined.
#[inline(always)]
pub fn offer<T>(out: Out<T>, value: T) -> Outcome {
    if let Some(out) = out {
        out.write(value);
    }
    Ok(())
}

pub fn timeout(nanoseconds: i64) -> Duration {
    nanoseconds.try_into().map_or(Duration::MAX, Duration::from_nanos)
}

/// Writes as much of `text` as fits, ended by a zero.
pub unsafe fn write_text(text: &str, to: *mut c_char, size: usize) -> Outcome {
    let room = size.checked_sub(1).filter(|_| !to.is_null()).ok_or_else(|| null("text"))?;
    let len = text.floor_char_boundary(room);
    // SAFETY: the caller has `size` bytes there, and `len` is less.
    unsafe {
        to.copy_from_nonoverlapping(text.as_ptr().cast(), len);
        to.add(len).write(0);
    }
    Ok(())
}

pub unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<&'a str, Refusal> {
    required((!text.is_null()).then_some(()), name)?;
    // SAFETY: the caller passes a string that ends in a zero.
    let text = unsafe { CStr::from_ptr(text) }.to_str();
    text.map_err(|_| Refusal::invalid(format_args!("the argument `{name}` is not UTF-8 text")))
}

#[inline(always)]
pub unsafe fn slice<'a, T>(start: *const T, len: usize, name: &str) -> Result<&'a [T], Refusal> {
    if len == 0 {
        return Ok(&[]);
    }
    check_range(start.cast(), len, name)?;
    // SAFETY: the caller has `len` items there for the length of the call.
    Ok(unsafe { std::slice::from_raw_parts(start, len) })
}

#[inline(always)]
pub unsafe fn slice_mut<'a>(
    start: *mut c_void,
    len: usize,
    name: &str,
) -> Result<&'a mut [u8], Refusal> {
    if len == 0 {
        return Ok(&mut []);
    }
    check_range(start, len, name)?;
    // SAFETY: the caller has `len` bytes there, which are ours for the length of the call.
    Ok(unsafe { std::slice::from_raw_parts_mut(start.cast(), len) })
}

#[inline(always)]
fn check_range(start: *const c_void, len: usize, name: &str) -> Outcome {
    if start.is_null() && len > 0 {
        Err(null(name))
    } else if isize::try_from(len).is_err() {
        Err(Refusal::invalid(format_args!(
            "the length of `{name}` is negative, or impossibly large"
        )))
    } else {
        Ok(())
    }
}

#[inline(always)]
pub unsafe fn buffer(start: *const c_void, len: usize) -> Result<Buffer, Refusal> {
    check_range(start, len, "data")?;
    // SAFETY: the header asks the caller to leave the bytes alone until the completion.
    Ok(unsafe { Buffer::borrowed(start.cast_mut().cast(), len) })
}

/// The system's own structure.
#[repr(C)]
pub struct iovec {
    base: *mut c_void,
    len: usize,
}

pub unsafe fn gathered(pieces: *const iovec, count: usize) -> Result<Buffer, Refusal> {
    // SAFETY: passed on from the caller.
    let pieces = unsafe { slice(pieces, count, "pieces") }?;
    pieces.iter().try_for_each(|piece| check_range(piece.base, piece.len, "pieces"))?;
    // SAFETY: as for `buffer`.
    Ok(unsafe { Buffer::gathered(pieces.iter().map(|piece| (piece.base.cast(), piece.len))) })
}

/// The caller's own pointer, which goes with its callback to whichever thread has the worker.
#[derive(Clone, Copy)]
pub struct Context(*mut c_void);

// SAFETY: the header tells the caller on which thread each callback runs.
unsafe impl Send for Context {}

impl Context {
    pub fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub fn get(self) -> *mut c_void {
        self.0
    }
}
