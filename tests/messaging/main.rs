//! The public crate between real nodes, on shared memory and on UDP.

#[path = "../support/mod.rs"]
mod support;

mod active;
mod descriptor;
mod dials;
mod handles;
mod rma;
mod runtime;
mod shared;
mod slots;
mod tagged;
mod timing;

use spinwire::Settings;
use support::{settings, with};

/// Each way that a large message can travel without RDMA.
fn every_path() -> [Settings; 3] {
    [
        with(settings("shm"), &[("direct_threshold", "0")]),
        with(settings("shm"), &[("direct_copy", "false")]),
        with(settings("udp"), &[("mtu", "1472")]),
    ]
}
