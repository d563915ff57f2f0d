//! What can go wrong before there is a connection to blame.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::{fmt, io};

use spinwire_dataplane::base::{MemoryError, Peer};
use spinwire_dataplane::link::LinkKind;

/// Why settings could not be read, or a node, worker or peer could not be set up.
///
/// The text of each names the cause and the remedy.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SetupError {
    /// A name is not that of a setting.
    #[error("{origin}: there is no setting {name:?}; the nearest is {nearest}")]
    #[non_exhaustive]
    UnknownSetting {
        /// The name as it was written.
        name: String,
        /// The most similar name that exists.
        nearest: String,
        /// Where it was written.
        origin: Origin,
    },
    /// A setting's value is malformed or out of range.
    #[error("{origin}: {name} cannot be {value:?}; give {expected}")]
    #[non_exhaustive]
    BadSetting {
        /// The setting's name.
        name: &'static str,
        /// The value as it was written.
        value: String,
        /// What the setting takes.
        expected: String,
        /// Where it was written.
        origin: Origin,
    },
    /// The settings file is not TOML without sections, or sets something twice.
    #[error("{origin}: {problem}; write one `name = value` a line, with text in double quotes")]
    #[non_exhaustive]
    SettingsSyntax {
        /// What is wrong.
        problem: String,
        /// The file and the line.
        origin: Origin,
    },
    /// The settings file could not be read.
    #[error("cannot read the settings file {path:?}: {error}; name a readable file of UTF-8 text")]
    #[non_exhaustive]
    SettingsFile {
        /// The file.
        path: PathBuf,
        /// The system's error.
        error: io::Error,
    },
    /// Two settings exclude each other.
    #[error("the settings {first} and {second} contradict each other; give only one of them")]
    #[non_exhaustive]
    ConflictingSettings {
        /// The name of one.
        first: &'static str,
        /// The name of the other.
        second: &'static str,
    },
    /// The shared key has fewer than 32 characters.
    #[error(
        "the key from {from} has {length} characters, and a key needs at least 32; \
         make one with `spinwire key new` and give it to both ends"
    )]
    #[non_exhaustive]
    ShortKey {
        /// Where the key came from.
        from: String,
        /// How many it has.
        length: usize,
    },
    /// A key or a credential is damaged, or does not allow what was asked.
    #[error("cannot use the key from {from}: {reason}")]
    #[non_exhaustive]
    BadKey {
        /// Where the key came from.
        from: String,
        /// What is wrong, and what to do.
        reason: String,
    },
    /// The file that `key_log` names could not be opened.
    #[error("cannot write the key log {path:?}: {error}; set key_log to another file")]
    #[non_exhaustive]
    KeyLog {
        /// The file.
        path: PathBuf,
        /// The system's error.
        error: io::Error,
    },
    /// The key file could not be read or made.
    #[error("cannot use the key file {path:?}: {error}; set SPINWIRE_KEY, or key_file to another")]
    #[non_exhaustive]
    KeyFile {
        /// The file.
        path: PathBuf,
        /// The system's error.
        error: io::Error,
    },
    /// The key file is open to other users.
    #[error(
        "other users have access to the key file {path:?}; run `chmod 600` on it, or give a \
         Kubernetes Secret `defaultMode: 0440` and its pod an `fsGroup`"
    )]
    #[non_exhaustive]
    ExposedKey {
        /// The file.
        path: PathBuf,
    },
    /// The bytes are not an [`Address`](crate::Address). The text says why.
    #[error("these bytes are not a worker's address: {0}")]
    BadAddress(&'static str),
    /// A socket could not be bound.
    #[error("cannot bind {address}: {error}; choose an address of this host, and a free port")]
    #[non_exhaustive]
    Bind {
        /// The address that was asked for.
        address: SocketAddr,
        /// The system's error.
        error: io::Error,
    },
    /// Every port of `port_range` is taken.
    #[error(
        "no UDP port from {first} to {last} is free on {ip}; widen port_range: \
         a node takes one port, and each worker one for each rail"
    )]
    #[non_exhaustive]
    PortRangeFull {
        /// The address on which a port was sought.
        ip: IpAddr,
        /// The range's first port.
        first: u16,
        /// Its last port.
        last: u16,
    },
    /// The port to listen on is outside `port_range`.
    #[error("port {port} is outside port_range, {first}-{last}; listen inside it, or widen it")]
    #[non_exhaustive]
    OutsidePortRange {
        /// The port that was asked for.
        port: u16,
        /// The range's first port.
        first: u16,
        /// Its last port.
        last: u16,
    },
    /// The `device` setting names one that cannot be used.
    #[error("device {name:?} is not one that is up and has an address; choose from: {usable}")]
    #[non_exhaustive]
    UnknownDevice {
        /// The name as it was given.
        name: String,
        /// The devices that can be, as text.
        usable: String,
    },
    /// A link that the settings call for cannot be set up.
    #[error("the {link} link cannot be used: {reason}")]
    #[non_exhaustive]
    LinkUnavailable {
        /// The link.
        link: LinkKind,
        /// The cause and the remedy.
        reason: String,
    },
    /// The text or address is not a [`Group`](crate::Group).
    #[error(
        "{text:?} is not a group; give a multicast address and a port other than 0, \
         such as 239.1.2.3:7500 or [ff15::1]:7500"
    )]
    #[non_exhaustive]
    BadGroup {
        /// What was given.
        text: String,
    },
    /// An option of a publisher or a subscriber is out of range.
    #[error("the {name} cannot be {value}; give {expected}")]
    #[non_exhaustive]
    BadOption {
        /// The option, in words.
        name: &'static str,
        /// What was given.
        value: String,
        /// What the option takes.
        expected: &'static str,
    },
    /// A journal could not be opened.
    #[error(transparent)]
    Journal(#[from] crate::journal::JournalError),
    /// A multicast group could not be joined.
    #[error(
        "cannot join {group} on {on}: {reason}; name a device that is up and carries multicast, \
         or carry the group by unicast"
    )]
    #[non_exhaustive]
    Join {
        /// The group.
        group: SocketAddr,
        /// The interface or port that was tried.
        on: String,
        /// The cause.
        reason: String,
    },
    /// The host has no route to an address.
    #[error("there is no route to {address}: {error}; check the address, and `ip route`")]
    #[non_exhaustive]
    NoRoute {
        /// The destination.
        address: SocketAddr,
        /// The system's error.
        error: io::Error,
    },
    /// Buffers or rings could not be mapped, locked or registered.
    #[error("{0}")]
    Memory(String),
    /// The worker knows as many peers as it may.
    #[error("the worker already knows {limit} peers; close some, or raise max_peers")]
    #[non_exhaustive]
    TooManyPeers {
        /// The `max_peers` setting.
        limit: usize,
    },
    /// The handle's connection has ended, or the handle is another worker's.
    #[error(
        "the connection to {0} has ended, or is another worker's; \
         contact its address again from this worker for a new handle"
    )]
    PeerEnded(Peer),
    /// A `host:port` gave no usable address.
    #[error("there is no address to connect to; give a host and a port other than 0")]
    BadEndpoint,
    /// An address to dial, which is quoted here, is not a `host:port`.
    #[error(
        "{0} is not an address to dial; give one host and a port other than 0, as in gateway:7400"
    )]
    BadHostPort(String),
    /// The job's launcher could not be reached, or refused a request.
    #[error("{0}")]
    Launcher(String),
    /// The job has no such rank.
    #[error("there is no rank {rank} in a job of {size}; ranks count from 0")]
    #[non_exhaustive]
    NoSuchRank {
        /// The rank that was asked for.
        rank: usize,
        /// The number of ranks.
        size: usize,
    },
    /// The node's control thread has stopped.
    #[error("the node's control thread has stopped; start a new node")]
    Stopped,
    /// The node was inherited through a fork.
    #[error("this node belongs to the process that forked this one; start a new node here")]
    Forked,
    /// A system call failed, most often at a limit of the process.
    #[error("cannot {action}: {error}; check the process's limits with `ulimit -a`")]
    #[non_exhaustive]
    System {
        /// What was being done, in words.
        action: &'static str,
        /// The system's error.
        error: io::Error,
    },
}

impl SetupError {
    pub(crate) fn system<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |error| Self::System { action, error: error.into() }
    }

    pub(crate) fn memory(error: MemoryError) -> Self {
        Self::Memory(error.to_string())
    }
}

/// Where a setting's value came from.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Origin {
    /// Nothing set it.
    Default,
    /// A settings file, and the line in it.
    File(PathBuf, usize),
    /// An environment variable.
    Environment(String),
    /// A builder method, or [`Settings::set`](crate::Settings::set).
    Program,
    /// A flag of the `spinwire` command.
    Flag(String),
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => formatter.write_str("default"),
            Self::File(path, line) => write!(formatter, "{}:{line}", path.display()),
            Self::Environment(name) | Self::Flag(name) => formatter.write_str(name),
            Self::Program => formatter.write_str("set by the program"),
        }
    }
}

pub fn require(
    holds: bool,
    name: &'static str,
    value: impl fmt::Debug,
    expected: &'static str,
) -> Result<(), SetupError> {
    if holds {
        Ok(())
    } else {
        Err(SetupError::BadOption { name, value: format!("{value:?}"), expected })
    }
}
