//! All that passes between a worker and its node's control thread.
//!
//! The control thread does whatever may block and judges every timeout. The worker gets finished
//! things from it, and hands them back to be torn down.

use std::sync::Arc;
use std::time::Duration;

use super::{Departure, Surveys};
use crate::base::{Clock, Control, Counters, Dial, Failure, Limits, Nanos, Peer, Pool, Vitals};
use crate::conduit::datagram::NetworkRoute;
use crate::link::shm::{self, Attachment};
use crate::link::{Destination, Port};

/// What a worker is made from.
pub struct Parts {
    pub limits: Limits,
    pub clock: Clock,
    pub counters: Counters,
    /// At most [`shm::Doorbell::MAX_PORTS`]. They start out unpolled and unwatched.
    pub ports: Vec<Port>,
    pub pool: Pool,
    pub mailbox: Mailbox,
    pub surveys: Arc<Surveys>,
    pub control: Box<dyn Control>,
}

/// Commands on their way to a worker. A peer has only a few waiting, which bounds the queue.
pub type Mailbox = shm::Mailbox<Command>;

/// From the control thread to a worker. One about a peer that the worker has released is ignored.
pub enum Command {
    /// The handshake is done. The worker may not have heard of `peer` before.
    Connected { peer: Peer, route: Route, vitals: Arc<Vitals> },
    /// The connection is over or could not be made. `handled` is the peer's last word on how many
    /// of our messages it handled. The worker answers with a release.
    Ended { peer: Peer, failure: Failure, handled: Option<u64> },
    /// The next command connects `peer`, which has answered `dial` at this place in its list of addresses.
    Dialled { peer: Peer, dial: Dial, address: usize },
    /// No address of `dial` has connected. Unless that is final, it goes on.
    DialFailed { dial: Dial, failure: Failure, is_final: bool },
    /// The peer's program has not polled for the peer timeout.
    Stalled { peer: Peer },
    /// A stalled peer polls again.
    Resumed { peer: Peer },
    /// The peer's datagrams come from there, as far as can be told without trying it.
    Moved { peer: Peer, destination: Destination, is_new: bool },
}

pub enum Route {
    Shm(Attachment),
    Network(NetworkRoute),
}

/// The control thread's way into a worker whose owner is not polling it.
pub trait Rescue: Send {
    /// Whether the owner sleeps until there is work.
    fn is_parked(&self) -> bool;

    /// Rings the doorbell. Gives the time at which the owner answered, if it has since the last call.
    fn ring(&mut self) -> Option<Nanos>;

    /// Polls the worker, but runs none of its handlers.
    fn rescue(&mut self) -> Rescued;

    /// Sends what [coalescing](super::Core::coalesce_sends) holds, unless the owner is inside a call.
    fn flush(&mut self) {}

    /// Takes the worker from its owner for good, as the process exits with a status of success or not.
    fn seize(&mut self, _has_failed: bool) -> Option<Departure> {
        None
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rescued {
    /// The owner is inside a call or a handler, so nothing was done and nothing is acknowledged.
    Occupied,
    /// Come back after this long, or when one of the worker's ports is readable.
    Busy(Duration),
    /// Nothing is due until something arrives.
    Idle,
}
