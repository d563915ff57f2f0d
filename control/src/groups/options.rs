//! Naming a group, and saying how to publish or subscribe to it.

use std::fmt;
use std::net::{SocketAddr, SocketAddrV4};
use std::str::FromStr;
use std::time::Duration;

use spinwire_dataplane::link::group::MAX_FEEDS;
use spinwire_dataplane::multicast::{Policy, Start};
use spinwire_dataplane::wire::group::{HISTORY_SIZES, LONGEST_NAME};

use crate::Error;
use crate::error::require;
use crate::journal::JournalOptions;
use crate::names::HostPort;

/// A group's name on every link: a multicast address and a port, such as `239.1.2.3:7500` or
/// `[ff15::1]:7500`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Group(pub(super) SocketAddr);

impl TryFrom<SocketAddr> for Group {
    type Error = Error;

    fn try_from(address: SocketAddr) -> Result<Self, Error> {
        // A scope would give the group another name on each host. The device setting chooses that.
        let is_plain = address == SocketAddr::new(address.ip(), address.port());
        if address.ip().is_multicast() && address.port() != 0 && is_plain {
            return Ok(Self(address));
        }
        Err(Error::BadGroup { text: address.to_string() })
    }
}

impl TryFrom<SocketAddrV4> for Group {
    type Error = Error;

    fn try_from(address: SocketAddrV4) -> Result<Self, Error> {
        SocketAddr::V4(address).try_into()
    }
}

impl FromStr for Group {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let address = text.trim().parse::<SocketAddr>();
        address.map_err(|_| Error::BadGroup { text: text.into() })?.try_into()
    }
}

impl From<Group> for SocketAddr {
    fn from(group: Group) -> Self {
        group.0
    }
}

impl fmt::Display for Group {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// Which feeds one end opens.
#[derive(Clone, Debug)]
pub(super) struct Feeds {
    pub a: Group,
    pub b: Option<Group>,
    /// To listen on or connect to, in place of multicast.
    pub unicast: Vec<Unicast>,
}

#[derive(Clone, Debug)]
pub(super) enum Unicast {
    Listen(SocketAddr),
    Connect(SocketAddr),
    ConnectByName(HostPort),
}

impl Feeds {
    fn new(group: Group) -> Self {
        Self { a: group, b: None, unicast: Vec::new() }
    }

    pub fn groups(&self) -> [SocketAddr; 2] {
        [self.a.0, self.b.unwrap_or(self.a).0]
    }

    pub fn check(&self) -> Result<(), Error> {
        let (count, [a, b]) = (self.unicast.len(), self.groups());
        require(a.is_ipv4() == b.is_ipv4(), "feed B", b, "a group of the IP version of feed A")?;
        require(count <= MAX_FEEDS, "number of addresses", count, "at most 8")
    }
}

/// How to publish. A plain [`Group`] stands for the defaults. Values are checked when they are used.
#[derive(Clone, Debug)]
#[must_use]
pub struct PublisherOptions {
    pub(super) feeds: Feeds,
    pub(super) name: Option<String>,
    pub(super) policy: Policy,
    pub(super) history: usize,
    pub(super) repair_percent: u8,
    pub(super) repair_rate: u64,
    pub(super) max_rate: Option<u64>,
    pub(super) awaited: Vec<String>,
    pub(super) max_wait: Duration,
    pub(super) journal: Option<JournalOptions>,
    pub(super) releases_synced: bool,
    pub(super) term: Option<u32>,
}

impl PublisherOptions {
    /// The defaults for `group`.
    pub fn new(group: Group) -> Self {
        Self {
            feeds: Feeds::new(group),
            name: None,
            policy: Policy::Wait,
            history: 8 << 20,
            repair_percent: 25,
            repair_rate: 32 << 20,
            max_rate: None,
            awaited: Vec::new(),
            max_wait: Duration::MAX,
            journal: None,
            releases_synced: false,
            term: None,
        }
    }

    /// The name by which subscribers know a restart, of up to 64 bytes. By default that in its
    /// journal, or else the node's, which changes with the process id unless it is set.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Whether to wait for the slowest subscriber, which is the default.
    pub fn policy(self, policy: Policy) -> Self {
        Self { policy, ..self }
    }

    /// Waits only for subscribers whose node has this name, and takes all others for observers. Each
    /// call adds a name. With a journal, only those that are named hold the publisher up.
    pub fn wait_only_for(mut self, name: impl Into<String>) -> Self {
        self.awaited.push(name.into());
        self
    }

    /// Makes an observer of a subscriber that has left it without room for this long, until that one has
    /// caught up. By default there is no limit.
    pub fn max_wait(self, limit: Duration) -> Self {
        Self { max_wait: limit, ..self }
    }

    /// Keeps every message in a journal, given as a folder or as [`JournalOptions`]. It carries on the
    /// numbers that it finds there, and serves from there the subscribers that lack an older message. If a
    /// subscriber has recorded that journal, it takes over the feed, in the next term.
    pub fn journal(self, journal: impl Into<JournalOptions>) -> Self {
        Self { journal: Some(journal.into()), ..self }
    }

    /// Gives subscribers a message only once its journal has it on disk, so that no crash can lose one
    /// that they have seen.
    pub fn release_only_synced(self) -> Self {
        Self { releases_synced: true, ..self }
    }

    /// Publishes in this term, as chosen by an election. By default its journal decides.
    pub fn term(self, term: u32) -> Self {
        Self { term: Some(term), ..self }
    }

    /// The bytes of messages held for repair and for those who lag or join late: a power of two from
    /// 64 KiB to 1 GiB, and 8 MiB by default. One message may take up a quarter.
    pub fn history(self, bytes: usize) -> Self {
        Self { history: bytes, ..self }
    }

    /// Caps repairs at `percent` of the bytes of new data, plus `bytes_per_second`, which is all
    /// that a silent publisher has. The default is 25% plus 32 MiB/s.
    pub fn repair_limit(self, percent: u8, bytes_per_second: u64) -> Self {
        Self { repair_percent: percent, repair_rate: bytes_per_second, ..self }
    }

    /// Caps what it sends on the network, data and repairs together, on each feed and to each
    /// subscriber. What is published faster waits in the history. By default there is no cap.
    pub fn max_rate(self, bytes_per_second: u64) -> Self {
        Self { max_rate: Some(bytes_per_second), ..self }
    }

    /// Sends everything again on a second feed, to `group`, which may be the same. It takes the
    /// second rail if there is one.
    pub fn feed_b(mut self, group: Group) -> Self {
        self.feeds.b = Some(group);
        self
    }

    /// Uses no multicast, but sends a copy over UDP to each subscriber that connects to `address`.
    /// Each call adds a feed.
    pub fn listen(mut self, address: SocketAddr) -> Self {
        self.feeds.unicast.push(Unicast::Listen(address));
        self
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        let Self { history, repair_rate, .. } = *self;
        let is_sound = history.is_power_of_two() && HISTORY_SIZES.contains(&history);
        require(is_sound, "history", history, "a power of two from 64 KiB to 1 GiB")?;
        require(repair_rate > 0, "repair rate", repair_rate, "1 byte a second or more")?;
        require(self.max_rate != Some(0), "max rate", 0, "1 byte a second or more")?;
        let (has_journal, waits) = (self.journal.is_some(), self.policy == Policy::Wait);
        let needs_journal = self.releases_synced || self.term.is_some();
        require(
            has_journal || !needs_journal,
            "journal",
            format_args!("left out"),
            "one, for a term or for releasing only what is synced",
        )?;
        require(self.term != Some(0), "term", 0, "1 or more")?;
        require(
            waits || self.awaited.is_empty(),
            "policy",
            self.policy,
            "Wait, or no names to wait for",
        )?;
        for name in self.name.iter().chain(&self.awaited) {
            let is_sound =
                (1..=LONGEST_NAME).contains(&name.len()) && !name.contains(char::is_control);
            require(is_sound, "name", name, "1 to 64 bytes of text on one line")?;
        }
        self.feeds.check()
    }
}

impl From<Group> for PublisherOptions {
    fn from(group: Group) -> Self {
        Self::new(group)
    }
}

/// How to subscribe. A plain [`Group`] stands for the defaults.
#[derive(Clone, Debug)]
#[must_use]
pub struct SubscriberOptions {
    pub(super) feeds: Feeds,
    pub(super) start: Start,
    pub(super) is_observer: bool,
    pub(super) journal: Option<JournalOptions>,
}

impl SubscriberOptions {
    /// The defaults for `group`.
    pub fn new(group: Group) -> Self {
        Self { feeds: Feeds::new(group), start: Start::Now, is_observer: false, journal: None }
    }

    /// Where to start with each publisher. By default, from now.
    pub fn start(self, start: Start) -> Self {
        Self { start, ..self }
    }

    /// Never holds a publisher up. When it falls behind it gets a gap, or a replay if there is a journal.
    pub fn observer(self) -> Self {
        Self { is_observer: true, ..self }
    }

    /// Records each message that the program takes in a journal, given as a folder or as
    /// [`JournalOptions`]. That holds the feed of one name. Unless it is empty, it decides the start.
    pub fn journal(self, journal: impl Into<JournalOptions>) -> Self {
        Self { journal: Some(journal.into()), ..self }
    }

    /// Also receives a second feed, from `group`, which may be the same. It takes the second rail if
    /// there is one. Whichever copy comes first is used.
    pub fn feed_b(mut self, group: Group) -> Self {
        self.feeds.b = Some(group);
        self
    }

    /// Uses no multicast, but keeps calling the publisher that listens at `address`. Call it once
    /// for each publisher, or for each of a publisher's feeds.
    pub fn connect(mut self, address: SocketAddr) -> Self {
        self.feeds.unicast.push(Unicast::Connect(address));
        self
    }

    /// As [`connect`](Self::connect), to a `host:port`. Whenever no publisher is heard there, it looks the
    /// name up again and tries each of its addresses. So the name may appear late, or move.
    pub fn connect_by_name(mut self, address: impl Into<String>) -> Self {
        let name = HostPort(address.into());
        let plain = name.0.trim().parse();
        self.feeds.unicast.push(plain.map_or(Unicast::ConnectByName(name), Unicast::Connect));
        self
    }
}

impl From<Group> for SubscriberOptions {
    fn from(group: Group) -> Self {
        Self::new(group)
    }
}
