//! What the control side hands to a new publisher or subscriber, and how the two stay in touch.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};

use super::GroupKeys;
use crate::base::{Clock, Control, Counters, Nanos, Pool};
use crate::link::group::{Feed, SharedPorts};
use crate::link::shm::Mailbox;
use crate::wire::Key;

pub struct Resources<T> {
    /// A publisher's epoch, of 48 bits, or a subscriber's identity. Random, and never zero.
    pub id: u64,
    /// At most [`LONGEST_NAME`](crate::wire::group::LONGEST_NAME) bytes.
    pub name: Arc<str>,
    /// That of feed A.
    pub group: SocketAddr,
    pub keys: GroupKeys,
    /// All of its keys anew, whenever the node's have changed.
    pub key_changes: Mailbox<GroupKeys>,
    /// Random, and known to nobody else. Its nonces and stream keys come from this.
    pub seed: Key,
    pub wants_encryption: bool,
    pub timeout: Nanos,
    /// The same for all who can share memory, or zero if this end does not.
    pub place: u64,
    pub feeds: Vec<Feed>,
    /// If it has no port of its own. It is then served only for a datagram, mail or a timer.
    pub shared: Option<Arc<dyn SharedPorts>>,
    /// The buffers that the feeds send from.
    pub pool: Pool,
    pub inbox: Mailbox<T>,
    pub control: Box<dyn GroupControl>,
    pub clock: Clock,
    pub counters: Counters,
}

/// The control thread, as one publisher or subscriber sees it. Dropping it ends its services.
pub trait GroupControl: Control {
    /// Has the worker's doorbell rung, once, when one of the feeds is readable.
    fn watch(&self);

    /// The network interfaces or RDMA ports of its multicast.
    fn interfaces(&self) -> &[String] {
        &[]
    }

    /// Adds a key that is in use to the key log, if there is one.
    fn log_key(&self, epoch: u64, key: Key);

    /// The file or variable that the node's keys come from.
    fn key_source(&self) -> &str;
}

/// What the control thread has learnt of the end with which a ring is shared.
#[derive(Default)]
pub struct RingStatus {
    is_gone: AtomicBool,
    is_refused: AtomicBool,
    has_left: AtomicBool,
}

impl RingStatus {
    /// Whether it has let go of the ring, or has been refused.
    pub fn is_gone(&self) -> bool {
        self.is_gone.load(Acquire)
    }

    /// Whether the two ends no longer have a key in common.
    pub fn is_refused(&self) -> bool {
        self.is_refused.load(Acquire)
    }

    /// Whether it has gone on purpose.
    pub fn has_left(&self) -> bool {
        self.has_left.load(Acquire)
    }

    pub fn set_left(&self) {
        self.has_left.store(true, Release);
        self.set_gone();
    }

    pub fn set_gone(&self) {
        self.is_gone.store(true, Release);
    }

    pub fn set_refused(&self) {
        self.is_refused.store(true, Release);
        self.set_gone();
    }
}
