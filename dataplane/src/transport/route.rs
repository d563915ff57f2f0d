//! What the handshake settles for a connection.

use crate::link::Destination;

pub struct NetworkRoute {
    /// The connection id that the peer's datagrams must carry. Its low 24 bits are our index for
    /// the peer, and the other 40 are random and not all zero.
    pub local_id: u64,
    /// The one that ours must carry, which the peer chose likewise.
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
