//! How subscribers find the publishers on their host, and get their rings.
//!
//! A node that has groups listens on one Unix socket, and tells its [neighbours](neighbours) what it
//! publishes and subscribes to. A subscriber's [`ShmDiscovery`] connects to each publisher that it hears
//! of, whose [`ShmAcceptor`] takes the connection over. Each end proves a key before it is given anything.
//! The socket then stays open, so that either learns at once of the other's death. The [`GroupReactor`]
//! runs all this on the control thread.

mod acceptor;
mod connector;
mod handshake;
mod neighbours;
mod old_version;
mod reactor;
mod socket;

pub use acceptor::{PublisherInfo, ShmAcceptor};
pub use connector::{ShmDiscovery, SubscriberInfo};
pub use old_version::{OldSocket, OldVersion};
pub use reactor::{GroupReactor, Handler, KeyUser};
pub use socket::{JoinRequest, MOST_NODES, Registration, fuzz};
