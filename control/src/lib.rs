//! All that may block: settings, connection setup, liveness and rescue.
//!
//! Each of these uses only those before it, and the small modules that all share:
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | Reads and checks the settings |
//! | `protocol` | The handshake, heartbeats and goodbyes, as state machines without I/O |
//! | `subnet`, `job` | Ask the InfiniBand subnet administrator, and the launcher |
//! | `record` | The file that `spinwire stat` reads |
//! | `journal` | A feed's files, and the threads that write and read them |
//! | `ports` | Opens a worker's ports, and makes links of them |
//! | `discovery` | Brings the publishers and subscribers of one host together |
//! | `thread` | The control thread, which drives all that from sockets and a clock |
//! | `groups` | Opens publishers and subscribers |
//! | `node`, `worker_link` | What the public API calls |

mod address;
mod affinity;
mod core_lease;
mod dial_options;
mod discovery;
mod error;
mod fork;
mod groups;
mod inventory;
pub mod job;
pub mod journal;
pub mod key;
mod limits;
pub mod names;
mod node;
mod notices;
mod ports;
mod protocol;
pub mod record;
pub mod settings;
#[doc(hidden)]
pub mod simulated;
pub mod subnet;
pub mod sync;
pub mod text;
mod thread;
mod worker_link;

pub use address::Address;
pub use core_lease::CoreLease;
pub use dial_options::DialOptions;
pub use error::SetupError as Error;
pub use groups::{Group, Opener, PublisherOptions, SubscriberOptions, interface_advice};
pub use inventory::{Inventory, PortInfo};
pub use node::{CoreClaim, Node};
pub use ports::interfaces::usable as usable_interfaces;
pub use ports::xdp::{HELPER as XDP_HELPER, serve as serve_xdp};
pub use protocol::message::Sealed as ControlMessage;
pub use settings::Settings;
pub use worker_link::WorkerLink;

/// Runs every parser of the control thread on `datagram`.
#[doc(hidden)]
pub fn fuzz_control_message(datagram: &[u8]) {
    discovery::fuzz(datagram);
    protocol::message::fuzz(datagram);
}
