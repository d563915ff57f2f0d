//! Why the verbs link cannot be used.

use std::io;

use crate::base::MemoryError;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(
        "cannot load libibverbs: {0}; install rdma-core 32 or later \
         (on Debian, libibverbs1 and ibverbs-providers), or use another link"
    )]
    NoLibrary(String),
    #[error(
        "this host has no RDMA device for InfiniBand or RoCE; check `ibv_devices`, that the \
         ib_uverbs module is loaded and that /dev/infiniband is there, or use another link \
         (EFA and iWARP devices are not supported)"
    )]
    NoDevice,
    /// A setting does not fit this host.
    #[error("{0}")]
    Setting(String),
    /// The host's ports are down or have no address.
    #[error("{0}")]
    Down(String),
    /// The two ports cannot exchange datagrams.
    #[error("{0}")]
    Unreachable(String),
    #[error("{place}: cannot {action}: {source}")]
    Call { place: String, action: &'static str, source: io::Error },
    #[error(transparent)]
    Memory(#[from] MemoryError),
}

/// A failed call into libibverbs, before it is known which port to name.
#[derive(Debug)]
pub struct CallError {
    pub action: &'static str,
    pub source: io::Error,
}

impl CallError {
    pub fn at(self, place: impl ToString) -> Error {
        Error::Call { place: place.to_string(), action: self.action, source: self.source }
    }
}
