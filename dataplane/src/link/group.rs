//! A publisher's or a subscriber's place in a group, on any link that carries datagrams.
//!
//! A publisher sends to the group and receives only what is addressed to its own port. A subscriber
//! receives the group, and sends only to the ports of publishers.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use super::{Capabilities, Destination, Port, Receiver, Transmitter};
use crate::base::{Nanos, Pool, Stamp};

/// The most feeds of one publisher or subscriber.
pub const MAX_FEEDS: usize = 8;
/// The longest address of a publisher's port.
pub const LONGEST_ADDRESS: usize = 48;

/// One rail of a group: a port of its own, or a part in [`SharedPorts`]. Dropping it leaves the group.
pub struct Feed {
    pub transmitter: Transmitter,
    pub receiver: Option<Receiver>,
    pub capabilities: Capabilities,
    /// The largest datagram that it takes.
    pub mtu: usize,
    pub reach: Reach,
    pub membership: Arc<dyn Membership>,
}

impl Feed {
    pub fn new(port: Port, mtu: usize, reach: Reach, membership: Arc<dyn Membership>) -> Self {
        let Port { transmitter, receiver, capabilities } = port;
        Self { transmitter, receiver: Some(receiver), capabilities, mtu, reach, membership }
    }
}

/// A datagram on one of an end's feeds.
pub struct Received<'a> {
    pub feed: usize,
    pub datagram: &'a mut [u8],
    /// When it arrived, if its port has timestamps.
    pub stamp: Option<Stamp>,
}

/// What a worker's publishers and subscribers have in common once they are many. Each goes by its id.
pub trait SharedPorts: Send + Sync {
    /// Shows `deliver` a bounded number of datagrams, each with its addressee. Returns how many.
    fn receive(&self, deliver: &mut dyn FnMut(u64, Received)) -> usize;

    /// One that has mail.
    fn next_woken(&self) -> Option<u64>;

    /// Has the worker's doorbell rung, once, when a datagram waits.
    fn watch(&self);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Publisher,
    Subscriber,
}

/// Where a feed sends.
pub enum Reach {
    /// A publisher's, by multicast: to the group.
    Group(Destination),
    /// A subscriber's, by multicast: to the addresses that publishers announce.
    Announced,
    /// A publisher's, by unicast: to each who has called. It receives through this, not its port.
    Callers(Box<dyn Listener>),
    /// A subscriber's, by unicast: to its one publisher.
    Publisher(Destination),
}

pub trait Listener: Send {
    /// Takes one datagram if there is one, and gives its length and the way back to its sender.
    fn receive(&mut self, buffer: &mut [u8]) -> Option<(usize, Destination)>;
}

/// Where a publisher reaches one subscriber alone.
pub struct Direct {
    /// As [announced](Membership::announce).
    pub address: Vec<u8>,
    /// If that is not the feed's own port.
    pub listener: Option<Box<dyn Listener>>,
}

/// The side of a feed that is not on the data path.
pub trait Membership: Send + Sync {
    /// Appends a publisher's port as it is now, in at most [`LONGEST_ADDRESS`] bytes that only this
    /// link reads. Each beacon asks, since a subnet manager can give a port another LID.
    fn announce(&self, address: &mut Vec<u8>);

    /// Makes all that a subscriber needs to send to `address`, which is unchecked input. It runs
    /// on a helper thread, and may block.
    fn resolve(&self, address: &[u8]) -> Result<Destination, String>;

    /// A subscriber is about to call `to`. Unless it has had an answer, a name may give another address.
    /// Says whether there is one to call.
    fn aim(&self, _now: Nanos, _has_answer: bool, _to: &mut Destination) -> bool {
        true
    }

    /// For a subscriber's replay. It runs on a helper thread.
    fn direct(&self) -> Result<Direct, String> {
        let mut address = Vec::new();
        self.announce(&mut address);
        Ok(Direct { address, listener: None })
    }

    /// Spares the port the datagrams of these publishers, where the link can.
    fn ignore(&self, _epochs: &[u64]) {}

    /// Another way to the feed's destinations, for the control thread, which sends from `pool`.
    fn spare_transmitter(&self, _pool: &Pool) -> Option<Transmitter> {
        None
    }

    /// The control thread calls this about twice a second.
    fn tidy(&self) {}

    /// Readable when a datagram arrives after the port has been armed.
    fn descriptor(&self) -> Option<BorrowedFd<'_>>;
}
