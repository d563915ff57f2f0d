//! What the control side hands to a new publisher or subscriber, and how the two stay in touch.

use std::net::SocketAddrV4;
use std::sync::Arc;

use crate::base::{Clock, Control, Counters, Nanos, Pool};
use crate::link::group::Feed;
use crate::link::shm::Mailbox;
use crate::wire::group::Key;

pub struct Resources<T> {
    /// A publisher's epoch, of 48 bits, or a subscriber's identity. Random, and never zero.
    pub id: u64,
    /// At most [`LONGEST_NAME`](crate::wire::group::LONGEST_NAME) bytes.
    pub name: Arc<str>,
    /// Of feeds A and B, which may be the same.
    pub groups: [SocketAddrV4; 2],
    pub key: Key,
    pub timeout: Nanos,
    /// The same for all who can share memory, or zero if this end does not.
    pub place: u64,
    pub feeds: Vec<Feed>,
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
}
