//! What a node has open, for operators and their firewalls.

use std::net::SocketAddr;

use spinwire_dataplane::link::LinkKind;

/// Every socket and port of a node.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Inventory {
    /// The name that peers see.
    pub name: String,
    /// The UDP socket for setup and heartbeats.
    pub control: SocketAddr,
    /// Where the node tells peers to find that socket.
    pub advertised: Vec<SocketAddr>,
    /// The abstract Unix socket that stands in for it on this host, if there is one.
    pub local_socket: Option<String>,
    /// The ports of all workers.
    pub ports: Vec<PortInfo>,
}

/// One worker's socket, or its queue pairs on one port of a device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PortInfo {
    /// The worker's number in its node.
    pub worker: u32,
    /// The link that the port belongs to.
    pub link: LinkKind,
    /// The network interface or RDMA port, if the port is tied to one.
    pub device: Option<String>,
    /// The port's address on its link.
    pub address: String,
    /// What else is worth knowing: buffer sizes, or why this address was chosen.
    pub detail: String,
    /// On verbs, what handles the datagrams: `mlx5`, which is the direct path, or `libibverbs`.
    pub data_path: Option<String>,
}
