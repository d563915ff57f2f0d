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

/// Runs the body of a call that returns a count. A panic stops here.
#[inline(always)]
pub fn counting<C: Code>(body: impl FnOnce() -> Result<usize>) -> C {
    let body = AssertUnwindSafe(body);
    // Calling the wrapper itself would leave the body out of line, with its arguments in memory.
    let code = catch_unwind(
        #[inline(always)]
        move || match { body }.0() {
            Ok(count) => count as isize,
            Err(Errno(number)) => -(number as isize),
        },
    );
    C::from_isize(code.unwrap_or(-(FI_EOTHER as isize)))
}

/// Runs the body of a call that returns zero for success.
#[inline(always)]
pub fn call<C: Code>(body: impl FnOnce() -> Result<()>) -> C {
    counting(
        #[inline(always)]
        move || body().map(|()| 0),
    )
}
