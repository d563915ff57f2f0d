//! The bounds that the handshake puts on settings.

pub const LONGEST_NAME: usize = 64;
/// As many as a connection id has indices for.
pub const MOST_PEERS: u32 = 1 << 24;
pub const MOST_RAILS: usize = 8;
pub const SMALLEST_MTU: usize = 256;
