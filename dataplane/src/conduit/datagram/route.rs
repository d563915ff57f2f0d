//! What the handshake settles for a connection.

use crate::link::Destination;
use crate::wire::Key;

pub struct NetworkRoute {
    /// The [`ConnectionId`](crate::wire::ConnectionId) that the peer's datagrams must carry.
    pub local_id: u64,
    /// The one that ours must carry.
    pub remote_id: u64,
    /// The largest datagram that every rail takes, from 256 to `MAX_PACKET`.
    pub mtu: usize,
    pub protection: Protection,
    /// One to eight, best first, in the same order at both ends.
    pub rails: Vec<RailRoute>,
}

/// What guards the datagrams, beyond the link's own check.
#[derive(Clone, Copy, Debug)]
pub enum Protection {
    None,
    Checksum,
    /// The two ids must differ, as they keep the nonces of the two directions apart.
    Encryption(Key),
}

pub struct RailRoute {
    /// An index into the worker's ports.
    pub port: usize,
    pub destination: Destination,
}
