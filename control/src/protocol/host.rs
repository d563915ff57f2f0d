//! What the state machines ask of the world, be it the control thread or a simulator.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;

use spinwire_dataplane::link::shm::{Doorbell, Segment};
use spinwire_dataplane::worker::{Command, RailRoute};

use super::Key;
use super::message::{Endpoint, LinkCode, Rail};
use crate::address::{NodeId, WorkerId};

pub trait Host {
    fn send(&mut self, path: Path, datagram: &[u8], files: &[File]) -> Delivery;

    /// Whether a node's Unix socket is still there. This does not wake the node.
    fn is_present(&mut self, node: NodeId) -> bool;

    /// The ports that `worker` offers to a peer that is heard on `path`.
    fn offers(&mut self, worker: WorkerId, path: Path, by_key: bool) -> Offers;

    /// The number of `worker` on the port that the node listens on, if it shares that.
    fn steering(&self, _worker: WorkerId) -> Option<u8> {
        None
    }

    /// Sends from one of the worker's UDP ports, so that NAT treats it as it does the data.
    fn send_from_port(
        &mut self,
        _worker: WorkerId,
        _port: usize,
        _to: SocketAddr,
        _datagram: &[u8],
    ) {
    }

    /// The last datagram was a peer's, and that is to be answered from where it went.
    fn note_proven(&mut self) {}

    /// The address that `caller` has just sent to, if the port would not answer it from there.
    fn unrouted_source(
        &self,
        _worker: WorkerId,
        _port: usize,
        _caller: SocketAddr,
    ) -> Option<IpAddr> {
        None
    }

    /// The ports of `worker` that peers may know by an earlier address.
    fn moved_ports(&self, _worker: WorkerId) -> Vec<Endpoint> {
        Vec::new()
    }

    /// Takes what a peer's `moved_ports` gave.
    fn follow_moves(&mut self, _worker: WorkerId, _ports: &[Endpoint]) {}

    /// Starts to get one end of a link ready. The outcome goes to `Engine::prepared`.
    fn prepare(&mut self, job: Job);

    fn post(&mut self, worker: WorkerId, command: Command);

    fn notice(&mut self, text: String);
}

pub type File = Arc<OwnedFd>;

/// A way to another node's control thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Path {
    /// The Unix socket named after it.
    Local(NodeId),
    Ip(SocketAddr),
}

impl Path {
    pub fn is_local(self) -> bool {
        matches!(self, Self::Local(_))
    }
}

impl fmt::Display for Path {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(_) => formatter.write_str("this host"),
            Self::Ip(address) => address.fmt(formatter),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// It may yet be lost.
    Sent,
    /// No Unix socket has that name.
    Absent,
    Failed(rustix::io::Errno),
}

/// What came with a datagram on the Unix socket.
#[derive(Clone, Default)]
pub struct Enclosure {
    pub files: Vec<File>,
    pub pid: Option<i32>,
}

#[derive(Default)]
pub struct Offers {
    pub endpoints: Vec<Endpoint>,
    /// To go with a challenge.
    pub files: Vec<File>,
}

pub struct Job {
    pub key: Key,
    pub worker: WorkerId,
    pub link: LinkCode,
    pub by_key: bool,
    /// Where the peer was heard.
    pub path: Path,
    pub enclosure: Enclosure,
    pub task: Task,
}

pub enum Task {
    /// Choose rails among the addresses that the responder offers.
    Propose(Vec<Vec<u8>>),
    Accept(Vec<Rail>),
    /// Connect a worker to itself.
    LoopBack,
}

/// One end of a link, which lacks only the peer's terms.
pub struct Prepared {
    pub medium: Medium,
    /// The link and both ends' addresses, for people.
    pub description: String,
    /// To go in the proposal.
    pub rails: Vec<Rail>,
    /// To go with the proposal.
    pub files: Vec<File>,
}

pub enum Medium {
    Shm { segment: Segment, doorbell: Doorbell, pid: Option<i32> },
    Network { mtu: usize, checksum: bool, encryption: bool, rails: Vec<RailRoute> },
}
