//! Connection setup and liveness, as state machines without I/O.
//!
//! Time and datagrams go into an [`Engine`]; datagrams and commands come out through its [`Host`].
//! `docs/connections.md` describes the protocol.

mod closing;
mod connection;
mod context;
mod cookies;
mod data_path;
mod directory;
mod dormancy;
mod engine;
mod establish;
mod exchange;
mod failures;
mod health;
mod host;
mod inbound;
mod initiator;
mod keys;
pub mod message;
mod responder;
mod session;
#[cfg(test)]
mod simulation;
mod timing;
mod workers;

use std::ops::RangeInclusive;

pub use closing::LONGEST_GOODBYE;
pub use connection::Key;
pub use directory::Directory;
pub use engine::Engine;
pub use health::Attention;
pub use host::{Delivery, Enclosure, File, Host, Job, Medium, Offers, Path, Prepared, Task};
use spinwire_dataplane::base::Nanos;

use crate::address::{Locator, NodeId};
use crate::key::{KeyLog, Secret};

/// Who a node is, and what it accepts.
pub struct Profile {
    pub node: NodeId,
    pub name: String,
    pub locator: Locator,
    pub secret: Secret,
    /// Whether it accepts contact by key.
    pub listens: bool,
    pub key_log: KeyLog,
    pub versions: RangeInclusive<u8>,
    pub peer_timeout: Nanos,
    /// If not, the timeout only paces heartbeats, and a connection ends on evidence alone.
    pub fail_on_timeout: bool,
    /// Whether the user has set either of those two.
    pub is_timeout_chosen: bool,
}
