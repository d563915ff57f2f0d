//! Paths and groups from a live OpenSM on a simulated subnet, and from saved tables; and the choice
//! of ports.

mod command;
#[cfg(feature = "verbs")]
mod feeds;
#[cfg(feature = "verbs")]
#[path = "../support/group.rs"]
mod group;
mod groups;
#[cfg(feature = "verbs")]
mod nodes;
#[cfg(feature = "verbs")]
mod ports;
#[path = "../support/process.rs"]
mod process;
#[cfg(feature = "verbs")]
#[path = "../support/soft_mlx5.rs"]
mod soft_mlx5;
mod subnet;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/talker.rs"]
mod talker;
