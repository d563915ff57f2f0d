//! libspinwire: the public crate, for C and C++. The doc comments here become the header's.
//!
//! Pointers that may be checked are taken as optional references. Those that cannot be, such as
//! strings and byte ranges, pass through `foreign`.
#![allow(non_camel_case_types, reason = "these are the C names")]
#![allow(unsafe_code, reason = "exporting a symbol is unsafe")]
#![allow(clippy::missing_safety_doc, reason = "the header states the contract for all calls")]

mod access;
mod active;
mod event;
mod foreign;
mod group;
mod interrupter;
mod job;
mod journal;
mod node;
mod peer;
mod poller;
mod publisher;
mod region;
mod ring;
mod shared;
mod slot;
mod status;
mod subscriber;
mod tagged;
mod timing;
mod worker;
