//! The buffers of large messages, the regions that peers access, and the movers of their bytes.

mod absence;
mod atomic;
mod bounce;
mod buffer;
mod cross_memory;
mod mappings;
mod mover;
#[cfg_attr(not(feature = "verbs"), path = "rdma_read/absent.rs")]
mod rdma_read;
mod region;
mod shared_file;
mod shared_pool;
mod span;
mod tiling;
mod transfer;

pub use atomic::{Atomic, AtomicOp, Atomics, Datatype, Integer, Number};
pub use bounce::{BouncePool, Budget, Loan, charge};
pub use buffer::Buffer;
pub use mappings::Mappings;
pub use mover::{Means, Mover, Turn};
pub use rdma_read::Reads;
pub use region::{Memory, Pull, Region, Served};
pub use shared_file::SharedFile;
pub use shared_pool::{PoolMemory, SharedBuffer, SharedPool, new_shared_pool};
pub use span::Span;
pub use transfer::{Reach, Transfer};
