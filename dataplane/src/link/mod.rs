//! The links: bytes in, bytes out.
//!
//! Shared memory loses nothing and carries records. The other links carry datagrams through a
//! [`Port`], and may lose, repeat or reorder them.

#[macro_use]
mod registry;

pub mod group;
mod port;
pub mod shm;
pub mod sim;
pub mod udp;
#[cfg(feature = "verbs")]
pub mod verbs;
pub mod xdp;

pub use port::{Capabilities, Port};
use port::{DeliverStamped, Receive, Transmit};
pub use registry::{Destination, LinkKind, Receiver, Transmitter};
