//! What the handshake settles for a connection.

use crate::link::Destination;

pub struct NetworkRoute {
    /// The [`ConnectionId`](crate::wire::ConnectionId) that the peer's datagrams must carry.
    pub local_id: u64,
    /// The one that ours must carry.
    pub remote_id: u64,
    /// The largest datagram that every rail takes, from 256 to `MAX_PACKET`.
    pub mtu: usize,
    /// Whether datagrams carry a checksum of ours. Both ends must agree.
    pub checksum: bool,
    /// One to eight, best first, in the same order at both ends.
    pub rails: Vec<RailRoute>,
}

pub struct RailRoute {
    /// An index into the worker's ports.
    pub port: usize,
    pub destination: Destination,
}
