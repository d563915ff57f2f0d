//! What a record says. A later release may add keys, and never changes or drops one.

use serde::{Deserialize, Serialize};

/// What does not change while a node runs.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// The node's random id, which is no secret.
    pub id: String,
    pub pid: u32,
    /// The inode of the namespace in which `pid` holds, or zero.
    pub pid_namespace: u64,
    pub name: String,
    pub job: Option<String>,
    pub rank: Option<u32>,
    pub release: String,
    /// Where the control socket is reached.
    pub address: String,
    pub columns: Columns,
}

/// What the numbers in each kind of `counters` are, in their order.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Columns {
    pub node: Vec<Column>,
    pub worker: Vec<Column>,
    /// Of links and of peers.
    pub traffic: Vec<Column>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Column {
    pub name: String,
    pub rises: bool,
    pub meaning: String,
}

/// Times that end in `at_ns` count from the node's start.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct State {
    pub at_ns: u64,
    pub counters: Vec<u64>,
    pub workers: Vec<Worker>,
    pub workers_left_out: u64,
    pub notices: Vec<Line>,
    pub errors: Vec<Line>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Line {
    pub text: String,
    pub count: u64,
    pub last_at_ns: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Worker {
    pub id: u32,
    pub duty: Duty,
    pub unpolled_ns: u64,
    /// The kernel's number for the thread that last polled it.
    pub thread: Option<u32>,
    pub counters: Vec<u64>,
    /// When its queues, links and peers were last looked at.
    pub surveyed_at_ns: u64,
    /// Those that concern no one peer.
    pub waits: Vec<Wait>,
    pub links: Vec<Link>,
    /// The most important first.
    pub peers: Vec<Peer>,
    pub peers_left_out: u64,
    pub feeds: Vec<Feed>,
}

/// A publisher or a subscriber.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Feed {
    pub group: String,
    pub role: String,
    /// Of its data on the network. Nothing if it has none there.
    pub encrypted: Option<bool>,
    /// A publisher's own, or that of a subscriber's first publisher.
    pub name: Option<String>,
    pub term: u32,
    pub next: u64,
    pub lag: u64,
    pub repairs: u64,
    pub replayed: u64,
    pub blocked_ns: u64,
    /// Nothing if it has no journal.
    pub synced: Option<u64>,
    /// A publisher's, or those that lag most.
    pub subscribers: Vec<Subscriber>,
}

/// As its publisher knows it.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Subscriber {
    /// In hexadecimal.
    pub id: String,
    pub name: String,
    pub link: String,
    pub observer: bool,
    pub replaying: bool,
    pub next: u64,
    pub lag: u64,
    pub missed: u64,
    pub repairs: u64,
    pub replayed: u64,
    /// For how long it has held the publisher up.
    pub held_ns: u64,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Duty {
    /// Or asleep until there is work.
    #[default]
    Polling,
    /// The control thread drives its transport.
    NotPolling,
    /// Inside one call or handler, where the control thread cannot reach it.
    InACall,
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub link: String,
    pub peers: u64,
    pub counters: Vec<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Peer {
    /// The worker's handle, as errors give it.
    pub peer: String,
    pub name: String,
    pub link: Option<String>,
    /// Nothing until the handshake is done.
    pub encrypted: Option<bool>,
    /// That of the credential with which it dialled.
    pub proven_name: Option<String>,
    /// For how long no message has been handled at either end, and no new packet sent.
    pub still_ns: u64,
    pub waits: Vec<Wait>,
    pub counters: Vec<u64>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Wait {
    pub kind: String,
    pub text: String,
}

impl State {
    /// Leaves out half of the peers, else of the feeds, the workers or the lines. False if none is left.
    pub(super) fn shed(&mut self) -> bool {
        fn halve<T>(rows: &mut Vec<T>) -> u64 {
            rows.drain(rows.len() / 2..).len() as u64
        }
        if self.workers.iter().any(|worker| !worker.peers.is_empty()) {
            self.workers.iter_mut().for_each(|it| it.peers_left_out += halve(&mut it.peers));
            true
        } else if self.workers.iter_mut().map(|it| halve(&mut it.feeds)).sum::<u64>() > 0 {
            true
        } else if self.workers.len() > 1 {
            self.workers_left_out += halve(&mut self.workers);
            true
        } else {
            halve(&mut self.notices) + halve(&mut self.errors) > 0
        }
    }
}
