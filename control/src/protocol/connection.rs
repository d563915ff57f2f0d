//! What a connection has in every state, and the table that holds them all.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::SocketAddr;

use smol_str::SmolStr;
use spinwire_dataplane::base::{NEVER, Nanos, Peer};

use super::closing::Closing;
use super::initiator::Attempt;
use super::message::{self, Body, Header, Refusal};
use super::session::Session;
use super::{Path, Profile};
use crate::address::{Identity, NodeId, WorkerId};
use crate::key::Secret;

/// Names one end of a connection. Both ends can be in one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    pub connection: u64,
    pub initiator: bool,
}

impl Key {
    const FIRST: Self = Self { connection: 0, initiator: false };
    const LAST: Self = Self { connection: u64::MAX, initiator: true };

    /// The end that a message is for.
    pub fn of(header: &Header) -> Self {
        Self { connection: header.connection, initiator: !header.from_initiator }
    }
}

/// All that it takes to write and check a connection's messages.
#[derive(Clone)]
pub struct Credentials {
    pub key: Key,
    /// The other end's node.
    pub node: NodeId,
    pub by_key: bool,
    /// That of the initiator's credential. It is empty if the secret is a shared key or an address's.
    pub name: SmolStr,
    pub secret: Secret,
    pub version: u8,
}

impl Credentials {
    pub fn seal(&self, profile: &Profile, path: Path, body: &Body) -> Vec<u8> {
        self.seal_padded(profile, path, body, message::PADDED_LEN)
    }

    pub fn seal_padded(
        &self,
        profile: &Profile,
        path: Path,
        body: &Body,
        padded: usize,
    ) -> Vec<u8> {
        let versions = match body {
            Body::Hello(_) => profile.versions.clone(),
            _ => self.version..=self.version,
        };
        let header = Header {
            lowest_version: *versions.start(),
            highest_version: *versions.end(),
            from_initiator: self.key.initiator,
            by_key: self.by_key,
            local: path.is_local(),
            connection: self.key.connection,
            sender: profile.node,
            receiver: self.node,
        };
        // Here, so that the log also opens a handshake that fails.
        let number = self.key.connection;
        profile.key_log.add("CONTROL", number, || message::control_key(&self.secret, number));
        message::encode_padded(&header, &self.name, (body, padded), &self.secret)
    }
}

pub struct Connection {
    pub credentials: Credentials,
    pub worker: WorkerId,
    pub peer: Peer,
    pub remote_worker: WorkerId,
    /// Where the peer was last heard, or is tried first.
    pub heard_on: Option<Path>,
    /// Where else its control socket is said to be.
    pub endpoints: Vec<SocketAddr>,
    pub timeout: Nanos,
    /// Whether that is the user's choice.
    pub is_timeout_chosen: bool,
    pub watch: Watch,
    pub timer: Nanos,
}

/// Who probes a connection even while nothing waits on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Watch {
    Nobody,
    ThisEnd,
    BothEnds,
}

pub enum State {
    Attempt(Box<Attempt>),
    Session(Box<Session>),
    Closing(Closing),
}

impl Connection {
    pub fn remote(&self) -> Identity {
        Identity { node: self.credentials.node, worker: self.remote_worker }
    }

    pub fn paths(&self, everywhere: bool) -> impl Iterator<Item = Path> {
        let fan_out = self.heard_on.is_none_or(|path| everywhere && !path.is_local());
        let others = self.endpoints.iter().map(|endpoint| Path::Ip(*endpoint));
        self.heard_on
            .into_iter()
            .chain(others.filter(move |it| fan_out && Some(*it) != self.heard_on))
    }

    /// Whether a refusal shows that the other end no longer has this connection. A stranger at an
    /// address where the peer was never heard shows nothing: many hosts share a private address.
    pub fn is_unknown_to_peer(&self, refusal: Refusal, path: Path) -> bool {
        refusal == Refusal::NoConnection
            || refusal == Refusal::WrongNode && self.heard_on == Some(path)
    }
}

/// A connection is taken out to be changed and then put back, so no index can go stale.
#[derive(Default)]
pub struct Connections {
    by_key: HashMap<Key, (Connection, State)>,
    by_peer: HashMap<(WorkerId, Peer), Key>,
    by_identity: BTreeSet<(WorkerId, Identity, Key)>,
    by_path: BTreeSet<(Option<Path>, Key)>,
    timers: BTreeSet<(Nanos, Key)>,
    /// How many are closing, for each node that has any.
    closing: BTreeMap<NodeId, usize>,
}

impl Connections {
    pub fn keep(&mut self, connection: Connection, state: State) {
        let key = connection.credentials.key;
        self.by_peer.insert((connection.worker, connection.peer), key);
        self.by_identity.insert((connection.worker, connection.remote(), key));
        self.by_path.insert((connection.heard_on, key));
        self.timers.insert((connection.timer, key));
        if matches!(state, State::Closing(_)) {
            *self.closing.entry(connection.credentials.node).or_default() += 1;
        }
        self.by_key.insert(key, (connection, state));
    }

    pub fn take(&mut self, key: Key) -> Option<(Connection, State)> {
        let (connection, state) = self.by_key.remove(&key)?;
        self.by_peer.remove(&(connection.worker, connection.peer));
        self.by_identity.remove(&(connection.worker, connection.remote(), key));
        self.by_path.remove(&(connection.heard_on, key));
        self.timers.remove(&(connection.timer, key));
        if matches!(state, State::Closing(_)) {
            match self.closing(connection.credentials.node) {
                1 => self.closing.remove(&connection.credentials.node),
                count => self.closing.insert(connection.credentials.node, count - 1),
            };
        }
        Some((connection, state))
    }

    pub fn take_peer(&mut self, worker: WorkerId, peer: Peer) -> Option<(Connection, State)> {
        self.take(*self.by_peer.get(&(worker, peer))?)
    }

    pub fn take_due(&mut self, now: Nanos) -> Option<(Connection, State)> {
        let &(_, key) = self.timers.first().filter(|(timer, _)| *timer <= now)?;
        self.take(key)
    }

    /// Gives back the room of a crowd that has gone.
    pub fn shrink(&mut self) {
        let room = 2 * self.by_key.len().max(64);
        if self.by_key.capacity() > 4 * room {
            self.by_key.shrink_to(room);
            self.by_peer.shrink_to(room);
        }
    }

    pub fn next_timer(&self) -> Nanos {
        self.timers.first().map_or(NEVER, |(timer, _)| *timer)
    }

    pub fn is_empty(&self) -> bool {
        self.by_key.is_empty()
    }

    pub fn closing(&self, node: NodeId) -> usize {
        self.closing.get(&node).copied().unwrap_or(0)
    }

    pub fn is_any_closing(&self) -> bool {
        !self.closing.is_empty()
    }

    pub fn get(&self, key: Key) -> Option<&(Connection, State)> {
        self.by_key.get(&key)
    }

    pub fn credentials(&self, key: Key) -> Option<&Credentials> {
        self.get(key).map(|(connection, _)| &connection.credentials)
    }

    /// The connections by address between two workers. Those made by key stand alone.
    pub fn between(
        &self,
        worker: WorkerId,
        remote: Identity,
    ) -> impl Iterator<Item = &(Connection, State)> {
        let keys =
            self.by_identity.range((worker, remote, Key::FIRST)..=(worker, remote, Key::LAST));
        keys.map(|(.., key)| &self.by_key[key])
            .filter(|(connection, _)| !connection.credentials.by_key)
    }

    pub fn keys_between(&self, worker: WorkerId, remote: Identity) -> Vec<Key> {
        self.between(worker, remote).map(|(connection, _)| connection.credentials.key).collect()
    }

    pub fn heard_on(&self, path: Path) -> impl Iterator<Item = &(Connection, State)> {
        let keys = self.by_path.range((Some(path), Key::FIRST)..=(Some(path), Key::LAST));
        keys.map(|(_, key)| &self.by_key[key])
    }

    pub fn made_by_key(&self) -> Vec<Key> {
        let keys = self.by_identity.iter().map(|(.., key)| *key);
        keys.filter(|key| self.by_key[key].0.credentials.by_key).collect()
    }

    pub fn of_worker(&self, worker: WorkerId) -> Vec<Key> {
        let keys = self.by_identity.iter().filter(|(owner, ..)| *owner == worker);
        keys.map(|(.., key)| *key).collect()
    }
}
