//! libibverbs and the rings of mlx5 behind safe types. All of the link's unsafe code is here.
#![allow(unsafe_code)]

mod attachment;
mod clock;
mod completion_queue;
mod device;
mod library;
mod mlx5;
mod objects;
mod queue_pair;
mod receive_queue;
mod reliable;
mod send_queue;

pub use attachment::Attachment;
pub use clock::AdapterClock;
pub use device::{AsyncEvent, Device};
pub use mlx5::is_mlx5;
pub use objects::{AddressHandle, Channel, Domain, Registration};
pub use queue_pair::{QueuePair, State};
pub use receive_queue::ReceiveQueue;
pub use reliable::{Extent, PathAttributes, Pinned, ReliablePair, RemoteKey, Role};
pub use send_queue::{Outgoing, Refused, SendQueue, Target};
