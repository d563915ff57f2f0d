//! One process's presence.

use std::net::{SocketAddr, ToSocketAddrs};

use spinwire_control::names::to_listen_on;

use crate::{Error, Settings, SetupError, Worker};

/// One process's presence: a control thread, which sets up connections and watches peers, and any
/// number of workers.
///
/// It runs until its last clone and its last worker are dropped.
#[derive(Clone)]
pub struct Node(spinwire_control::Node);

impl Node {
    /// Starts a node whose workers are reached by their [`Address`](crate::Address).
    pub fn start(settings: Settings) -> Result<Self, Error> {
        Self::new(spinwire_control::Node::start(settings))
    }

    /// Starts a node that also accepts whoever [dials](Worker::dial) `address` and proves the key.
    /// They reach its first worker. Of a name it takes the first address that this host has.
    pub fn listen(settings: Settings, address: impl ToSocketAddrs) -> Result<Self, Error> {
        let address = to_listen_on(address.to_socket_addrs().map_err(Error::Resolve)?);
        Self::new(spinwire_control::Node::listen_on(
            settings,
            address.ok_or(SetupError::BadEndpoint)?,
        ))
    }

    fn new(started: Result<spinwire_control::Node, SetupError>) -> Result<Self, Error> {
        // Before the program pins a thread.
        crate::allowed_cores();
        Ok(Self(started?))
    }

    /// Makes a worker, with its own ports and buffers. Peers can reach it at once.
    pub fn worker(&self) -> Result<Worker, Error> {
        Worker::new(&self.0)
    }

    /// Where the node's control socket is bound.
    pub fn local_addr(&self) -> SocketAddr {
        self.0.local_addr()
    }

    /// What the operator should know though nothing failed, such as a slower link being used.
    /// Each stands once, oldest first. The library prints nothing itself.
    pub fn notices(&self) -> Vec<String> {
        self.0.notices()
    }
}

impl std::fmt::Debug for Node {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter
            .debug_struct("Node")
            .field("local_addr", &self.local_addr())
            .finish_non_exhaustive()
    }
}
