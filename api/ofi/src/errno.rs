//! libfabric's error numbers, for what goes wrong in Spinwire.

use std::fmt::Display;

use spinwire::{Cause, Failure, SendError};

use crate::log;
use crate::sys::*;

/// One of the `FI_E…` constants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Errno(pub u32);

pub type Result<T> = std::result::Result<T, Errno>;

/// A number cannot name a cause or a remedy, so those go to libfabric's log.
#[cold]
pub fn explained(number: u32, why: impl Display) -> Errno {
    log::warn(why);
    Errno(number)
}

/// For an error that no correct program can avoid or work around.
#[cold]
fn fatal(number: u32, why: impl Display) -> Errno {
    log::fatal(&why);
    explained(number, why)
}

impl From<&Failure> for Errno {
    fn from(failure: &Failure) -> Self {
        Self(match failure.cause() {
            Cause::Dead | Cause::Unreachable => FI_EHOSTUNREACH,
            Cause::Refused => FI_ECONNREFUSED,
            Cause::Protocol => FI_EIO,
            _ => FI_ECONNRESET,
        })
    }
}

impl From<SendError> for Errno {
    #[cold]
    fn from(error: SendError) -> Self {
        match &error {
            SendError::Busy => Self(FI_EAGAIN),
            SendError::Invalid(_) => explained(FI_EINVAL, error),
            SendError::Failed(failure) => fatal(Self::from(failure).0, error),
            _ => fatal(FI_EOPBADSTATE, error),
        }
    }
}

impl From<spinwire::Error> for Errno {
    fn from(error: spinwire::Error) -> Self {
        fatal(FI_EINVAL, error)
    }
}
