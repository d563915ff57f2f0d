//! What only an InfiniBand subnet's administrator knows: the path to a port, and a group's LID.
//!
//! `queries` decides what to ask and when, and does no I/O. A [`Client`] drives it from a thread of
//! its own, with the `sources` of answers and the `shared_cache` that a user's processes share.

mod client;
mod group_lock;
mod host_file;
mod mad;
mod managed;
mod queries;
mod question;
mod shared_cache;
#[cfg(test)]
mod simulation;
mod sources;
mod sys;
mod table;

use std::time::Duration;

pub use client::{Client, Membership, Options};
pub use queries::QueryCounts;
use question::{FULL_MEMBER, is_same_partition};
pub use question::{Group, LocalPort, Outcome, Port, Question, Record, UNICAST_LIDS};
pub use sources::Origin;
pub use table::look_up as look_up_in_table;

use crate::Settings;
use crate::settings::Values;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The path table cannot be read.
    #[error("{0}")]
    Table(String),
    /// There is no port to ask from, nobody to ask, or no answer.
    #[error("{0}")]
    Unavailable(String),
}

impl LocalPort {
    /// The port named `device` or `device:port`, or else the first active one. This needs no verbs.
    pub fn find(name: Option<&str>, values: &Values) -> Result<Self, Error> {
        let Values { pkey, source_path_bits: path_bits, .. } = *values;
        let refuse = |problem| {
            let which = name.map_or(String::new(), |name| format!(" named {name:?}"));
            Error::Unavailable(format!("there is no active InfiniBand port{which}: {problem}"))
        };
        let (device, number) = match name.and_then(|name| name.split_once(':')) {
            Some((device, number)) => (
                Some(device),
                number.parse().map_err(|_| refuse("name one as DEVICE or DEVICE:PORT".into()))?,
            ),
            None => (name, 0),
        };
        let facts = sys::umad::facts(device, number).map_err(refuse)?;
        let is_wanted = |&entry: &u16| pkey.is_none_or(|pkey| is_same_partition(pkey, entry));
        let entries = facts.pkeys.iter().copied().filter(|entry| entry & !FULL_MEMBER != 0);
        // Two limited members cannot talk, so a full membership comes first.
        let best = entries.filter(is_wanted).min_by_key(|entry| entry & FULL_MEMBER == 0);
        let pkey = best.ok_or_else(|| {
            Error::Unavailable(format!(
                "{} is not in the partition; change pkey, or have the subnet manager add the port",
                facts.port
            ))
        })?;
        if u32::from(path_bits) >> facts.lmc.min(7) != 0 {
            return Err(Error::Unavailable(format!(
                "source_path_bits {path_bits} does not fit the LMC of {}, which is {}; lower it",
                facts.port, facts.lmc
            )));
        }
        Ok(Self { pkey, path_bits, ..facts.port })
    }
}

/// Asks for one path as a node would, but takes no other process's word for it.
pub fn ask_once(
    settings: &Settings,
    from: LocalPort,
    to: Port,
    patience: Duration,
) -> Result<(Record, Origin), Error> {
    let options = Options { patience, shared_folder: None, ..Options::new(settings.values()) };
    let client = Client::new(from, options, |_, _| {});
    client.origin()?;
    let outcome = client.wait_for(Question::Path(to));
    // A source that cannot send has given way to the next.
    let origin = client.origin()?;
    if client.take_counts().retries > 0 || outcome.is_err() {
        // A reply may yet come, and the subnet simulator crashes on one for a closed port.
        std::mem::forget(client);
    }
    Ok((outcome.map_err(Error::Unavailable)?, origin))
}

/// Whether a node could get paths on the InfiniBand port `name`, and from where.
pub fn probe(settings: &Settings, name: &str) -> Result<Origin, Error> {
    let port = LocalPort::find(Some(name), settings.values())?;
    let itself = port.as_destination();
    ask_once(settings, port, itself, Duration::from_secs(2)).map(|(_, origin)| origin)
}
