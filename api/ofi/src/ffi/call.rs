//! The boundary of every call: results become return codes, and panics stop.

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::errno::{Errno, Result};
use crate::sys::*;

/// What a call returns: `int` or `ssize_t`.
pub trait Code {
    fn from_isize(code: isize) -> Self;
}

impl Code for isize {
    #[inline(always)]
    fn from_isize(code: isize) -> Self {
        code
    }
}

impl Code for i32 {
    #[inline(always)]
    fn from_isize(code: isize) -> Self {
        code as i32
    }
}

/// What a call's body gives if all is well: nothing, a count, or a code that is made already.
pub trait Success {
    fn into_code(self) -> isize;
}

impl Success for () {
    #[inline(always)]
    fn into_code(self) -> isize {
        0
    }
}

impl Success for usize {
    #[inline(always)]
    fn into_code(self) -> isize {
        self as isize
    }
}

impl Success for isize {
    #[inline(always)]
    fn into_code(self) -> isize {
        self
    }
}

#[inline(always)]
pub fn code(result: Result<impl Success>) -> isize {
    match result {
        Ok(success) => success.into_code(),
        Err(Errno(number)) => -(number as isize),
    }
}

/// A panic stops here.
#[inline(always)]
pub fn without_panics(body: impl FnOnce() -> isize) -> isize {
    let body = AssertUnwindSafe(body);
    // Calling the wrapper itself would leave the body out of line, with its arguments in memory.
    let returned = catch_unwind(
        #[inline(always)]
        move || { body }.0(),
    );
    returned.unwrap_or(-(FI_EOTHER as isize))
}

/// Runs the body of a call that returns a count.
#[inline(always)]
pub fn counting<C: Code>(body: impl FnOnce() -> Result<usize>) -> C {
    C::from_isize(without_panics(
        #[inline(always)]
        move || code(body()),
    ))
}

/// Runs the body of a call that returns zero for success.
#[inline(always)]
pub fn call<C: Code>(body: impl FnOnce() -> Result<()>) -> C {
    counting(
        #[inline(always)]
        move || body().map(|()| 0),
    )
}
