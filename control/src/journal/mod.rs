//! A feed on disk. `docs/journal-format.md` describes the files.
//!
//! A journal has three threads, so that none of its jobs waits for another: the [`Writer`] copies
//! messages out of a ring, the [`Syncer`] syncs and removes old segments, and the [`Replayer`] reads for
//! subscribers. Each works in steps, which the simulator takes without threads.

mod appender;
mod error;
mod folder;
mod format;
mod fuzz;
mod open;
mod options;
mod reader;
mod replayer;
mod segment;
mod syncer;
mod tasks;
#[cfg(test)]
mod tests;
mod writer;

pub use error::JournalError;
pub use fuzz::fuzz;
pub use open::Journal;
pub use options::JournalOptions;
pub use reader::{JournalEntry, JournalReader};
use replayer::Replayer;
use syncer::Syncer;
pub use tasks::Tasks;
use writer::Writer;
