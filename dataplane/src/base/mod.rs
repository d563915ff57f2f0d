//! Clock, memory, counters and identifiers.

mod clock;
mod counters;
mod dial;
mod failure;
mod fifo;
mod figures;
mod limits;
mod mirror;
mod pace;
mod peer;
mod pool;
mod prefetch;
mod processor;
mod random;
mod region;
mod request;
mod sorted_queue;
mod stack;
mod table;
mod timing;
mod vitals;

#[cfg(feature = "simulated-clock")]
pub use clock::spinwire_advance_clock;
pub use clock::{Clock, MICROSECOND, MILLISECOND, NEVER, Nanos};
pub use counters::{Counter, Counters};
pub use dial::Dial;
pub use failure::{Cause, Failure, new_failure};
pub use fifo::Fifo;
pub use figures::{Depth, Flow, Flows};
pub use limits::Limits;
pub use mirror::Mirror;
pub use pace::Pace;
pub use peer::{Peer, generation_of, new_peer};
pub use pool::{MAX_PACKET, PacketId, Pool};
pub use prefetch::{Cursor, prefetch_to_write};
pub(crate) use prefetch::{code_address, prefetch};
pub(crate) use processor::is_intel;
pub use random::random_word;
pub use region::{MemoryError, MemoryOptions, Region, SharedRegion};
pub use request::{Control, Request};
pub(crate) use sorted_queue::SortedQueue;
pub(crate) use stack::{Frame, find_frame, store_stack_pointer, store_thread};
pub use table::grow_sparingly;
pub use timing::{Stamp, TimeSource, Timing};
pub use vitals::{Blockage, Vitals};
