//! What a worker asks of the control thread.

use std::sync::Arc;

use super::{Dial, Failure, Peer, Vitals};

/// From a worker to the control thread.
pub enum Request {
    /// Something waits to be sent to a peer that is known only by its address.
    Contact { peer: Peer },
    /// The worker has forgotten `peer`, whose slot can be reused. Sent exactly once for each peer.
    /// Unless the peer ended the connection itself, it is to be told `failure`'s cause, and that
    /// `handled` of its messages were handled.
    Release { peer: Peer, failure: Failure, handled: u64 },
    /// The connection that `dial` made has ended, and it is to make another. There is a `failure` if the
    /// connection never came up.
    Redial { dial: Dial, failure: Option<Failure> },
    /// The worker wants no more connections from `dial`.
    StopDial { dial: Dial },
    /// The worker has packed an idle peer away, and no longer writes its vitals.
    Dormant { peer: Peer },
    /// A dormant peer is in use again, from this port among any others.
    Awake { peer: Peer, vitals: Arc<Vitals>, port: usize },
    /// Drop this off the polling core: unmapping or deregistering it may block.
    Discard(Box<dyn Send>),
    /// Run this soon on a helper thread: it may block for seconds.
    Run(Box<dyn FnOnce() + Send>),
    /// The same for a call that registers or deregisters memory, which must not wait behind those.
    Register(Box<dyn FnOnce() + Send>),
    /// The worker has stopped polling a port: ring for it, once, when its descriptor is readable.
    Watch { port: usize },
    /// A rail from this port has been found down, or is back. The user should hear of it.
    Rail { port: usize, is_up: bool },
    /// Something that the user should hear of, once.
    Notice(String),
}

/// The worker's way to the control thread.
pub trait Control: Send {
    /// Never blocks.
    fn request(&self, request: Request);
}
