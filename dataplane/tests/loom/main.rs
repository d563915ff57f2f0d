//! The rings, the doorbell, the claims, the rescue gate and the handoff, in every interleaving that
//! `loom` can find.
//!
//! The shipping files are compiled here unchanged. This crate poses as `std`, `rustix` and their own
//! crate, so that the atomics, fences, cells and mutex that they name are those of [`stand_ins`].
#![no_std]
#![allow(dead_code)]
#![allow(clippy::arc_with_non_send_sync, reason = "loom's threads need not be sent")]

extern crate rustix as real_rustix;
extern crate self as rustix;
extern crate self as std;
extern crate std as real;

#[path = "../../src/link/shm/broadcast.rs"]
mod broadcast;
#[path = "../../src/link/shm/claims.rs"]
mod claims;
#[path = "../../src/link/shm/control_block.rs"]
mod control_block;
#[path = "../../src/link/shm/doorbell.rs"]
mod doorbell;
#[path = "../../src/worker/gate.rs"]
mod gate;
#[path = "../../src/worker/handoff.rs"]
mod handoff;
#[path = "../../src/wire/record.rs"]
mod record;
#[path = "../../src/link/shm/ring.rs"]
mod ring;

mod broadcast_models;
mod doorbell_models;
mod models;
mod stand_ins;

use control_block::ControlBlock;
use real::{boxed, hint, marker, mem, ops, ptr, slice, task, time};
use real_rustix::param;
use stand_ins::{base, cell, os, sync, thread, wire};
