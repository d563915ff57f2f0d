//! What a program tells a publisher, and is told of it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::PublisherJournal;
use crate::base::{Failure, NEVER, Nanos};
use crate::link::LinkKind;

/// What a publisher does when its history is full of messages that a subscriber has yet to take.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Policy {
    /// It waits for the slowest, and slows to the slowest path: publishing meets back-pressure.
    #[default]
    Wait,
    /// It goes on, and that subscriber gets a gap.
    NeverWait,
}

pub struct PublisherConfig {
    pub policy: Policy,
    /// Repairs take at most this share of the bytes of new data, and this rate besides.
    pub repair_percent: u8,
    pub repair_rate: u64,
    /// The most bytes a second, of data and repairs together.
    pub max_rate: Option<u64>,
    pub listening: Vec<SocketAddr>,
    /// The names of the only subscribers to wait for, if there are any.
    pub awaited: Vec<String>,
    pub max_wait: Nanos,
    pub journal: Option<PublisherJournal>,
}

impl PublisherConfig {
    pub fn new(
        policy: Policy,
        repair_percent: u8,
        repair_rate: u64,
        max_rate: Option<u64>,
    ) -> Self {
        let (listening, awaited, journal) = Default::default();
        let max_wait = NEVER;
        Self {
            policy,
            repair_percent,
            repair_rate,
            max_rate,
            listening,
            awaited,
            max_wait,
            journal,
        }
    }
}

/// How a publisher stands.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PublisherInfo {
    /// The name that it keeps across restarts.
    pub name: Arc<str>,
    /// A random number of 48 bits, new each time that it starts.
    pub epoch: u64,
    /// The sequence number of the oldest message that it holds, in its history or its journal.
    pub oldest: u64,
    /// The sequence number of its next message.
    pub next: u64,
    /// The longest message that it takes, in bytes.
    pub max_message: usize,
    /// Where it listens, if it fans out by unicast.
    pub listening: Vec<SocketAddr>,
    /// Its subscribers.
    pub subscribers: Vec<SubscriberInfo>,
    /// The network interfaces or RDMA ports on which it multicasts.
    pub interfaces: Vec<String>,
    /// Its term, or zero if it has no journal.
    pub term: u32,
    /// For how long it has had no room for a message, in all.
    pub blocked: Duration,
}

/// How one subscriber stands, as far as its publisher has heard.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct SubscriberInfo {
    /// A number that no other subscriber has.
    pub id: u64,
    /// The name of its node.
    pub name: Arc<str>,
    /// The link by which it receives.
    pub link: LinkKind,
    /// The sequence number of the first message that its program has yet to take.
    pub next: u64,
    /// How many published messages there are from that one on.
    pub lag: u64,
    /// What those take up in the history.
    pub lag_bytes: u64,
    /// How many messages it has lost to gaps.
    pub missed: u64,
    /// How many it has had from the journal.
    pub replayed: u64,
    /// How many holes it has asked to have repaired.
    pub repairs: u64,
    /// For how long it has been found to hold the publisher up, to within milliseconds.
    pub held: Duration,
    /// Whether its next message is only in the journal.
    pub is_replaying: bool,
    /// Whether the publisher does not wait for it: by its own wish, for its name, or for `max_wait`.
    pub is_observer: bool,
}

pub enum SubscriberEvent {
    Joined(SubscriberInfo),
    Overrun(SubscriberInfo),
    Left(SubscriberInfo, Failure),
    Held(SubscriberInfo),
    Demoted(SubscriberInfo),
    JournalStalled(Failure),
    Failed(Failure),
}
