//! The table of peers, the poll loop, and what joins a worker to other threads.

mod coalescing;
mod core;
mod datagrams;
mod departure;
mod dials;
mod dispatch;
mod driver;
mod engine;
mod gate;
pub mod handoff;
mod idle;
mod lifecycle;
mod mail;
pub mod one_sided;
mod peers;
mod ports;
mod rescue;
mod ring_readers;
mod sender;
mod session;
mod slot;
mod survey;
mod surveys;
#[cfg(test)]
mod tests;
mod upkeep;
mod waker;

pub use self::core::{Core, PeerStatus};
pub use crate::base::{Blockage, Control, Limits, Request, Vitals};
pub use crate::conduit::datagram::{NetworkRoute, Protection, RailRoute};
pub use coalescing::Alarm;
pub use departure::Departure;
pub use driver::{BoxedHandler, Driver};
pub use idle::{IdlePolicy, Idler, give_way};
pub use mail::{Command, Mailbox, Parts, Rescue, Rescued, Route};
pub use sender::{Sender, publisher_closed};
pub use session::Progress;
pub use slot::{Recipient, Slot};
pub use survey::{Matching, PeerState, Survey};
pub use surveys::Surveys;
pub use waker::Waker;
