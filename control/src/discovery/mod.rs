//! How subscribers find the publishers on their host, and get their rings.
//!
//! A publisher's [`ShmAcceptor`] listens on the first free one of its group's Unix socket names, and
//! a subscriber's [`ShmDiscovery`] keeps trying them all. Each end proves a key before it is given
//! anything. The socket then stays open, so that either learns at once of the other's death. The
//! [`GroupReactor`] runs both on the control thread.

mod acceptor;
mod connector;
mod handshake;
mod old_version;
mod reactor;
mod socket;

pub use acceptor::{PublisherInfo, ShmAcceptor};
pub use connector::{ShmDiscovery, SubscriberInfo};
pub use old_version::{OldSocket, OldVersion};
pub use reactor::{GroupReactor, Handler, KeyUser};
pub use socket::{JoinRequest, MOST_PUBLISHERS, Registration, SocketNames, fuzz};
