//! A completion queue, and what it holds.

use std::collections::VecDeque;

use spinwire::{Denial, DenialReason, Failure};

use crate::errno::Errno;
use crate::sys::*;

/// The fields of the widest format. Pointers are addresses that only the program follows.
#[derive(Clone, Copy, Default)]
pub struct Entry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    pub buffer: usize,
    pub data: u64,
    pub tag: u64,
}

pub enum CompletionError {
    Truncated { excess: usize },
    Cancelled,
    NoMessage,
    Peer(Failure),
    Denied(Denial),
}

impl CompletionError {
    pub fn errno(&self) -> Errno {
        match self {
            Self::Truncated { .. } => Errno(FI_ETRUNC),
            Self::Cancelled => Errno(FI_ECANCELED),
            Self::NoMessage => Errno(FI_ENOMSG),
            Self::Peer(failure) => failure.into(),
            Self::Denied(denial) if denial.reason == DenialReason::Alignment => Errno(FI_EINVAL),
            Self::Denied(_) => Errno(FI_EACCES),
        }
    }

    /// Its cause and remedy, if its number does not say all.
    pub fn text(&self) -> Option<String> {
        match self {
            Self::Peer(failure) => Some(failure.to_string()),
            Self::Denied(denial) => Some(denial.to_string()),
            _ => None,
        }
    }
}

/// Successes and errors share one FIFO, so that neither overtakes the other. It grows, whatever size
/// the program asked for, so no entry is lost.
#[derive(Default)]
pub struct CompletionQueue {
    entries: VecDeque<(Entry, Option<CompletionError>)>,
    /// The endpoints that a read polls.
    pub endpoints: Vec<usize>,
}

impl CompletionQueue {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, entry: Entry, error: Option<CompletionError>) {
        self.entries.push_back((entry, error));
    }

    /// Whether the oldest entry is an error, if there is any entry.
    pub fn has_error_next(&self) -> Option<bool> {
        self.entries.front().map(|(_, error)| error.is_some())
    }

    pub fn pop_success(&mut self) -> Option<Entry> {
        self.entries.pop_front_if(|(_, error)| error.is_none()).map(|(entry, _)| entry)
    }

    pub fn pop_failure_without_context(&mut self) -> Option<Errno> {
        let (_, error) = self.entries.pop_front_if(|(entry, error)| {
            entry.context == 0
                && matches!(error, Some(CompletionError::Peer(_) | CompletionError::Denied(_)))
        })?;
        Some(error?.errno())
    }

    pub fn pop_error(&mut self) -> Option<(Entry, CompletionError)> {
        let (entry, error) = self.entries.pop_front_if(|(_, error)| error.is_some())?;
        Some((entry, error?))
    }
}
