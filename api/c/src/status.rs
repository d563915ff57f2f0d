//! Status codes, the last error's text, and the wall that no panic passes.

use std::cell::RefCell;
use std::ffi::c_char;
use std::fmt::{Display, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

use spinwire::{Error, Rejected, SendError, SetupError};

/// What a call came to. Errors are negative, and later versions may add some.
#[repr(C)]
#[derive(Clone, Copy)]
pub enum spinwire_status {
    SPINWIRE_OK = 0,
    /// There is no event, completion, message or item to give.
    SPINWIRE_NONE = 1,
    /// Back-pressure: poll, and try again.
    SPINWIRE_BUSY = -1,
    /// The connection has ended, or could not be made; or the publisher is closed.
    SPINWIRE_FAILED = -2,
    /// The time ran out. The error's text says what was still awaited.
    SPINWIRE_TIMED_OUT = -3,
    /// An active message is beyond the `max_message` setting, or a published one beyond a quarter of
    /// the history.
    SPINWIRE_TOO_LARGE = -4,
    /// A setting is wrong, or a node, worker, peer or thread could not be set up.
    SPINWIRE_SETUP = -5,
    /// An argument is null or makes no sense, or a callback used the worker that called it.
    SPINWIRE_INVALID = -6,
    /// The worker was inherited through a fork, or the library has met a fault of its own.
    SPINWIRE_UNUSABLE = -7,
    /// The peer did not allow an access to its memory. The connection goes on.
    SPINWIRE_DENIED = -8,
    /// spinwire_interrupt ended the wait.
    SPINWIRE_INTERRUPTED = -9,
}

use spinwire_status::*;

thread_local! {
    static LAST_ERROR: RefCell<String> = RefCell::new("\0".into());
}

/// The text of the last error on this thread, or of the last failure that an event or a completion
/// reported. It lasts until the next of those.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_error_message() -> *const c_char {
    LAST_ERROR.try_with(|text| text.borrow().as_ptr().cast()).unwrap_or(c"".as_ptr())
}

/// The library's version, such as "0.1.0".
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Reuses the thread's buffer, as back-pressure is reported this way too.
#[cold]
pub fn remember(text: &dyn Display) {
    let _ = LAST_ERROR.try_with(|last| {
        let mut last = last.borrow_mut();
        last.clear();
        let _ = write!(last, "{text}\0");
    });
}

/// A status other than success, whose text has been remembered.
pub struct Refusal(spinwire_status);

pub type Outcome = Result<(), Refusal>;

impl Refusal {
    pub const NONE: Self = Self(SPINWIRE_NONE);

    fn new(status: spinwire_status, text: &dyn Display) -> Self {
        remember(text);
        Self(status)
    }

    #[cold]
    pub fn invalid(text: impl Display) -> Self {
        Self::new(SPINWIRE_INVALID, &text)
    }
}

impl From<Error> for Refusal {
    #[cold]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Send(SendError::Busy) => SPINWIRE_BUSY,
            Error::Send(SendError::TooLarge { .. } | SendError::ExceedsHistory { .. }) => {
                SPINWIRE_TOO_LARGE
            }
            Error::Send(SendError::Invalid(_)) | Error::KeyInUse => SPINWIRE_INVALID,
            Error::Denied(_) => SPINWIRE_DENIED,
            Error::Send(_) | Error::Setup(SetupError::Forked) => SPINWIRE_UNUSABLE,
            Error::Failed(_) | Error::Setup(SetupError::PeerEnded(_)) => SPINWIRE_FAILED,
            Error::Absent(ref absence) if absence.have_ended() => SPINWIRE_FAILED,
            Error::TimedOut(_) | Error::Absent(_) | Error::NotSent(_) => SPINWIRE_TIMED_OUT,
            Error::Interrupted => SPINWIRE_INTERRUPTED,
            Error::UnknownOperation | Error::Setup(SetupError::NoSuchRank { .. }) => {
                SPINWIRE_INVALID
            }
            _ => SPINWIRE_SETUP,
        };
        Self::new(status, &error)
    }
}

impl From<SendError> for Refusal {
    fn from(error: SendError) -> Self {
        Error::from(error).into()
    }
}

impl From<SetupError> for Refusal {
    fn from(error: SetupError) -> Self {
        Error::from(error).into()
    }
}

impl From<Rejected> for Refusal {
    fn from(error: Rejected) -> Self {
        Error::from(error).into()
    }
}

/// Runs the body of an exported function.
#[inline(always)]
pub fn guarded(call: impl FnOnce() -> Outcome) -> spinwire_status {
    match catch_unwind(AssertUnwindSafe(call)) {
        Ok(Ok(())) => SPINWIRE_OK,
        Ok(Err(Refusal(status))) => status,
        Err(panic) => {
            let text = panic
                .downcast_ref::<String>()
                .map(String::as_str)
                .or(panic.downcast_ref().copied());
            remember(&format_args!(
                "a fault inside libspinwire: {}; please report it",
                text.unwrap_or("unknown")
            ));
            SPINWIRE_UNUSABLE
        }
    }
}
