//! The settings that a worker obeys.

use super::{MILLISECOND, Nanos};

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    /// The largest message that is sent without asking first; at most [`Limits::MAX_EAGER`].
    pub eager_limit: usize,
    /// The largest active message, sent or received. Tagged messages have no limit.
    pub max_message: usize,
    /// Bytes of tagged messages that may wait for a receive; past it only headers wait.
    pub unexpected_bytes: usize,
    /// Tagged messages that may wait for a receive; past it senders get back-pressure.
    pub unexpected_messages: usize,
    /// Memory that tagged messages may take beyond those caps, while their senders wait in vain.
    pub unexpected_overflow: usize,
    /// Bytes held for copies of messages that cannot leave at once, and again for large active
    /// messages that are arriving. A peer gets half at most.
    pub copy_bytes: usize,
    /// Packets held because they came out of order or the program is not taking them.
    pub held_packets: usize,
    /// Whether large messages may be copied straight between the two programs' memory.
    pub direct_copy: bool,
    /// The smallest message that is so copied on one host though its sender polls.
    pub direct_threshold: usize,
    /// Reliable queue pairs for RDMA READ, on each port. A peer takes one for each direction.
    pub read_queue_pairs: usize,
    /// The smallest message that is received by RDMA READ.
    pub read_threshold: usize,
    /// Whether small messages go on two rails.
    pub mirror: bool,
    /// Peers that keep their whole state however long they are idle.
    pub awake_peers: usize,
    /// How long any other is idle before it goes dormant.
    pub dormant_after: Nanos,
}

impl Limits {
    pub const MAX_EAGER: usize = 32 << 10;
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            eager_limit: Self::MAX_EAGER,
            max_message: 1 << 30,
            unexpected_bytes: 64 << 20,
            unexpected_messages: 1 << 21,
            unexpected_overflow: 0,
            copy_bytes: 32 << 20,
            held_packets: 2048,
            direct_copy: true,
            direct_threshold: 192 << 10,
            read_queue_pairs: 16,
            read_threshold: 1 << 20,
            mirror: false,
            awake_peers: 64,
            dormant_after: 10_000 * MILLISECOND,
        }
    }
}
