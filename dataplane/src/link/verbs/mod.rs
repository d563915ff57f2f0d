//! The verbs link: unreliable datagram queue pairs on InfiniBand or RoCE.
//!
//! The control thread [`survey`]s the host, [`select`]s ports, and opens an [`Adapter`] on each.
//! An adapter gives every worker a port of its own, and turns a peer's [`Endpoint`] into a
//! [`Destination`]. Only [`Transmitter`] and [`Receiver`] run on a polling core, and the READs
//! of a [`ReliablePair`], which takes the [`PathAttributes`] of a destination.

mod adapter;
mod address;
mod cache;
mod data_path;
mod error;
mod gid;
mod local;
mod options;
mod receive;
mod recovery;
mod survey;
mod sys;
mod transmit;
mod transmit_queue;

pub use adapter::{Adapter, Event, Handle};
pub use address::{Endpoint, Network, Path};
pub use data_path::DataPath;
pub use error::{CallError, Error};
pub use gid::{Gid, GidChoice};
pub use options::Options;
pub use receive::Receiver;
pub use survey::{PortInfo, Selection, select, survey};
pub use sys::{Extent, PathAttributes, Pinned, ReliablePair, RemoteKey, Role};
pub use transmit::{Destination, Transmitter};
