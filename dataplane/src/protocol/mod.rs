//! Active messages, tag matching, rendezvous and remote memory access. Each owns its state, and sees a
//! conduit and a mover but no link.

mod context;
mod endpoint;
mod error;
mod event;
mod inbox;
mod message;
mod operation;
mod outgoing;
mod quarantine;
pub mod rendezvous;
pub mod rma;
mod shared;
pub mod tagged;

pub use context::Context;
pub use endpoint::Endpoint;
pub use error::{Rejected, SendError};
pub use event::Event;
pub use inbox::{Deferred, Inbox, Refusal};
pub use message::Message;
pub(crate) use message::Payload;
pub use operation::{Completion, Operation, Operations, Outcome};
pub use outgoing::Outgoing;
pub use shared::{Borrowed, SharedPools, Unsent, unsent};
pub use tagged::{Claim, Envelope, Selector, Status};
