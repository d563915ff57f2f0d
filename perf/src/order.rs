//! What the two ends say to each other between rounds.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::floor::Floor;
use crate::machine::Machine;
use crate::plan::Work;

/// Rises with every change to this file or to what a workload sends.
pub const PROTOCOL: u32 = 4;

/// The leader's first message.
#[derive(Serialize, Deserialize)]
pub struct Hello {
    pub protocol: u32,
    pub core: Option<usize>,
    pub idle_peer: bool,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Task {
    Spinwire { work: Work, thorough: bool },
    Floor { floor: Floor, work: Work },
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Answered by [`Ready`] and then by [`Done`], or by [`PageFaults`] if it is a floor or cold.
    Round { task: Task, count: u64 },
    /// Both ends make a new connection, and leave it unused. That empties their caches for the floor
    /// of a first message, as it does for the message itself.
    Connect,
    /// Answered by [`Ready`]. The child then leaves its core until its parent wakes it.
    Sleep,
    /// Answered by [`Farewell`].
    Finish,
}

#[derive(Serialize, Deserialize)]
pub struct Ready;

#[derive(Serialize, Deserialize)]
pub struct Done;

#[derive(Serialize, Deserialize)]
pub struct PageFaults(pub u64);

#[derive(Serialize, Deserialize)]
pub struct Farewell {
    pub peak_resident_bytes: u64,
    pub machine: Machine,
    pub counters: BTreeMap<String, u64>,
}
