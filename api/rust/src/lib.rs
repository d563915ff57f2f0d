//! Kernel-bypass messaging over InfiniBand UD, shared memory, UDP and AF_XDP.
//!
//! A [`Node`] is a process's presence. It makes [`Worker`]s, each driven by one thread: yours, by
//! calling [`Worker::poll`], or a pinned [`Poller`]. Workers exchange **active messages**, which go
//! to a handler, and **tagged messages**, which are matched with receives as in MPI. Both are
//! reliable and ordered on every link. So is **multicast**, from a [publisher](Worker::publisher) to
//! the [subscribers](Worker::subscribe) of a group, which a [journal](PublisherOptions::journal) can keep.
//! A worker can also [put](Worker::put) to,
//! [get](Worker::get) from and [change atomically](Worker::atomic) a peer's [`Region`].
//!
//! ```
//! use std::time::Duration;
//! use spinwire::{Node, Settings};
//!
//! # fn main() -> Result<(), spinwire::Error> {
//! # let settings = Settings::default().bind(std::net::Ipv4Addr::LOCALHOST);
//! let node = Node::start(settings)?;
//! let (mut near, mut far) = (node.worker()?, node.worker()?);
//! let peer = near.connect(&far.address())?;
//! near.send_tagged(peer, 7, b"hello")?;
//! let received = far.receive(7, vec![0; 64], Duration::from_secs(10))?;
//! assert_eq!(received.data(), b"hello");
//! # Ok(()) }
//! ```
//!
//! A [`Job`] joins the processes that a launcher has started. [`Settings`] lists every setting.
//!
//! This is the only stable crate. The others whose names start with `spinwire-` are its parts, and
//! may change in any release.
#![deny(missing_docs, missing_debug_implementations)]

mod alarm;
mod cores;
mod counters;
mod error;
mod interrupter;
mod job;
mod node;
mod poller;
mod rail;
mod ring;
mod topology;
mod worker;

pub use cores::allowed_cores;
pub use counters::Counters;
pub use error::Error;
pub use interrupter::Interrupter;
pub use job::Job;
pub use node::Node;
pub use poller::{NotSpawned, Poller};
pub use rail::Rail;
pub use ring::{RingClaim, RingReader, RingWriter};
pub use spinwire_control::job::Absence;
pub use spinwire_control::journal::{JournalEntry, JournalError, JournalOptions, JournalReader};
pub use spinwire_control::names::HostPort;
pub use spinwire_control::settings::{Idle, Origin, Setting, XdpMode};
pub use spinwire_control::{
    Address, DialOptions, Error as SetupError, Group, PublisherOptions, Settings, SubscriberOptions,
};
pub use spinwire_dataplane::base::{Cause, Dial, Failure, Peer, TimeSource, Timing};
pub use spinwire_dataplane::link::LinkKind;
pub use spinwire_dataplane::memory::{
    Atomic, AtomicOp, Atomics, Buffer, Datatype, Integer, Number, Region, Served, SharedBuffer,
    SharedPool,
};
pub use spinwire_dataplane::multicast::{
    Bookmark, Delivery, Policy, Publisher, PublisherInfo, Start, Subscriber, SubscriberInfo,
};
pub use spinwire_dataplane::protocol::rma::{
    Denial, DenialReason, Notification, RegionKey, Remote, Rights,
};
pub use spinwire_dataplane::protocol::{
    Claim, Completion, Envelope, Event, Message, Operation, Outcome, Rejected, Selector, SendError,
    Status, Unsent,
};
pub use spinwire_dataplane::worker::{Progress, Sender, Slot};
pub use worker::Worker;
