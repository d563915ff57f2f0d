//! All that may block: settings, connection setup, liveness and rescue.
//!
//! `protocol` holds the state machines, which do no I/O. `thread` is the shell that drives them
//! from sockets and a clock, and `ports` turns their choice of link into something a worker can use.

mod address;
mod error;
mod groups;
mod inventory;
pub mod job;
mod key;
mod limits;
mod node;
mod notices;
mod ports;
mod protocol;
pub mod record;
pub mod settings;
#[doc(hidden)]
pub mod simulated;
pub mod subnet;
mod sync;
pub mod text;
mod thread;
mod worker_link;

pub use address::Address;
pub use error::SetupError as Error;
pub use groups::{Group, Opener, PublisherOptions, SubscriberOptions};
pub use inventory::{Inventory, PortInfo};
pub use node::{CoreClaim, Node};
pub use ports::interfaces::usable as usable_interfaces;
pub use settings::Settings;
pub use worker_link::WorkerLink;

/// Runs every parser of the control thread on `datagram`.
#[doc(hidden)]
pub fn fuzz_control_message(datagram: &[u8]) {
    groups::fuzz(datagram);
    protocol::message::fuzz(datagram);
}
