//! The workloads and floors behind `spinwire perf`. They use only the public `spinwire` crate.
//!
//! A benchmark has two processes. The leader sends orders, keeps the time and reports; the
//! follower does as it is told. To add a workload, give it a [`Workload`] and both its parts in
//! `workloads`.

mod child;
mod clock;
mod diff;
mod floor;
mod follower;
mod host;
mod interval_log;
mod latencies;
mod leader;
mod machine;
mod measure;
mod noise;
mod order;
mod payload;
mod plan;
mod report;
mod series;
mod session;
mod tally;
mod timing;
pub mod units;
mod wait;
mod workloads;

pub use diff::{Diff, Unlike};
pub use follower::{follow, follow_parent};
pub use leader::{Partner, lead};
pub use noise::{Change, Verdict, compare};
pub use plan::{Api, BadPlan, Cold, Fanout, Group, Load, Plan, Stream, Target, Work, Workload};
pub use report::{Named, Report, page, plot};
pub use series::{Round, Speed};
