//! Reliable records over datagrams: numbering, repair, credit, congestion and rails.
//!
//! A [`Connection`] has two lanes. The main lane carries messages in order. The side lane carries
//! control records and chunks in any order, so that they pass messages that are stuck.
//! `docs/protocol.md` gives the rules.

mod confirmations;
mod congestion;
mod connection;
mod credit;
mod dormant;
mod flight;
mod inbound;
mod keys;
mod lateness;
mod migration;
mod network;
mod outbound;
mod path;
mod path_mtu;
mod probing;
mod rail;
mod reorder;
mod resend;
mod round_trip;
mod route;
mod signals;

pub use connection::Connection;
pub use dormant::Dormant;
pub use inbound::Arrival;
pub use network::{Network, RailChange};
pub use path::Unchecked;
pub use reorder::Trip;
pub use route::{NetworkRoute, Protection, RailRoute};
