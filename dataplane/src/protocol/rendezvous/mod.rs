//! Large and synchronous messages: a request to send, then the bytes that the receiver asks for, then
//! its word that it is done.

mod receives;
mod sends;

pub use receives::{Landed, Landing, RendezvousReceives};
pub use sends::RendezvousSends;

/// Active messages of one channel that may wait for the receiver. The second half is for replies.
const PER_CHANNEL: usize = 64;
