//! The buffers of large messages, and the movers of their bytes.

mod bounce;
mod buffer;
mod cross_memory;
mod mover;
#[cfg_attr(not(feature = "verbs"), path = "rdma_read/absent.rs")]
mod rdma_read;
mod tiling;

pub use bounce::{BouncePool, Budget, Loan, charge};
pub use buffer::Buffer;
pub use mover::{Means, Mover, Reach, Transfer, Turn};
pub use rdma_read::Reads;
