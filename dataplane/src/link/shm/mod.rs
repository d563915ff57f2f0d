//! The shared-memory link: rings of packed records between two workers on one host.

mod broadcast;
mod byte_ring;
mod claims;
mod connection;
mod control_block;
mod doorbell;
mod mailbox;
mod remote;
mod ring;
mod segment;

pub use broadcast::{BroadcastReader, BroadcastWriter, Read};
pub use byte_ring::ByteRing;
pub use claims::Claims;
pub use connection::{Attachment, Connection};
pub use control_block::{ControlBlock, SlotField};
pub use doorbell::{Calls, Doorbell};
pub use mailbox::{Mailbox, Waker};
pub use remote::RemoteMemory;
pub use ring::{Consumer, Corrupt, Producer};
pub use segment::{RING_SIZES, Segment, Side};
