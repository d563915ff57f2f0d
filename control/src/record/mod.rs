//! The file in which a node shows its state to `spinwire stat` and `spinwire top`.
//!
//! Only the control thread touches it, so a reader never shares a cache line with a polling core.
//! `docs/monitoring.md` gives the format.

mod content;
mod feeds;
mod folder;
mod layout;
mod observer;
mod reader;
mod recorder;
mod waits;
mod writer;

pub use content::{
    About, Column, Columns, Duty, Feed, Line, Link, Peer, State, Subscriber, Wait, Worker,
};
pub use folder::clear_dead;
pub(crate) use folder::has_dead_record;
pub use reader::{Life, Problem, Reading, Record, pid_namespace};
pub(crate) use recorder::Recorder;
