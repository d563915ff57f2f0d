//! The operator's tools for a host: doctor, jitter, tune, keys and captures; and what every command
//! owes a terminal.

#[path = "../support/mod.rs"]
mod support;
#[path = "../support/tshark.rs"]
mod tshark;

mod core_dumps;
mod decrypt;
mod dissector;
mod doctor;
mod jitter;
mod key;
mod limits;
mod manners;
mod tree;
mod tune;
