//! `spinwire fabric`: offline checks of any InfiniBand fabric, and a model of torus-2QoS routing.

mod check;
mod commands;
mod failure;
mod formats;
mod judgement;
mod links;
mod load;
mod names;
mod picture;
mod rate;
mod survey;
mod tables;
mod topology;
mod torus;
mod trace;
mod wording;

pub use commands::{Command, run};
pub use formats::write_whole;
