//! Faults of networks and containers, staged in namespaces that last only as long as each test.
//!
//! They need root, `ip`, `nft` and `tshark`, and `tests/lab/run` runs them.

#[path = "../support/group.rs"]
mod group;
#[path = "../support/process.rs"]
mod process;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/talker.rs"]
mod talker;
#[path = "../support/tshark.rs"]
mod tshark;

mod addresses;
mod captures;
mod containers;
mod cores;
mod encryption;
mod feed;
mod feed_paths;
mod firewalls;
mod host;
mod loss;
mod many_groups;
mod mtu;
mod multicast;
mod nat;
mod outages;
mod quota;
mod rails;
mod secret_volume;
mod soak;
mod xdp;
mod xdp_helper;
