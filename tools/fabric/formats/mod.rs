//! The files that `fabric` reads and writes.

pub mod dump_reader;
pub mod dump_writer;
mod forwarding;
pub mod groups;
pub mod ibnetdiscover;
mod index;
mod messages;
mod text;
pub mod torus_config;

pub use text::write_whole;

const FORWARDING_FILE: &str = "opensm-lfts.dump";
const LANES_FILE: &str = "opensm-sl2vl.dump";
const COORDINATES_FILE: &str = "opensm-torus.dump";
const MULTICAST_FILE: &str = "opensm.mcfdbs";
const PATH_SL_FILE: &str = "path-sl.tsv";
