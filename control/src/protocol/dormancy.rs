//! Packing an idle connection into its directory slot, where no timer or index holds it.

use std::sync::Arc;

use smol_str::SmolStr;
use spinwire_dataplane::base::{Peer, Vitals};

use super::connection::{Connection, Credentials, Key, State, Watch};
use super::health::{Action, Health};
use super::session::{Session, label};
use super::{Engine, Host, Path};
use crate::address::{Identity, Locator, NodeId, WorkerId};
use crate::key::Secret;

/// A connection by address, over IP, that nobody watches.
pub struct Dormant {
    node: NodeId,
    worker: WorkerId,
    connection: u64,
    /// The peer's, if this end made the contact. Otherwise the secret is our own.
    secret: Option<[u8; 16]>,
    version: u8,
    /// Where the peer was last heard comes first.
    locator: Locator,
    name: SmolStr,
    remote_serial: u32,
    last_ping: u32,
}

impl Dormant {
    fn of(connection: &Connection, session: &Session) -> Option<Self> {
        let Connection { credentials, heard_on: Some(Path::Ip(heard)), .. } = connection else {
            return None;
        };
        let others = connection.endpoints.iter().filter(|&it| it != heard);
        let is_plain = connection.endpoints.iter().all(|it| it.port() == heard.port());
        let locator =
            Locator::new([heard].into_iter().chain(others).map(|it| it.ip()), heard.port());
        // A locator has no room for a port that NAT has changed, or for a scope.
        if credentials.by_key || !is_plain || locator.endpoints().next() != Some(*heard) {
            return None;
        }
        Some(Self {
            node: credentials.node,
            worker: connection.remote_worker,
            connection: credentials.key.connection,
            secret: if credentials.key.initiator {
                Some(credentials.secret.of_address()?)
            } else {
                None
            },
            version: credentials.version,
            locator,
            name: session.name.clone(),
            remote_serial: session.remote_serial.try_into().ok()?,
            last_ping: session.health.last_ping_if_at_rest()?.try_into().ok()?,
        })
    }

    pub fn identity(&self) -> Identity {
        Identity { node: self.node, worker: self.worker }
    }

    pub fn key(&self) -> Key {
        Key { connection: self.connection, initiator: self.secret.is_some() }
    }

    fn heard_on(&self) -> Option<Path> {
        self.locator.endpoints().next().map(Path::Ip)
    }

    pub fn label(&self) -> String {
        label(&self.name, self.worker, self.heard_on())
    }
}

impl<H: Host> Engine<H> {
    /// The worker has packed `peer` away.
    pub fn dormant(&mut self, worker: WorkerId, peer: Peer) {
        match self.connections.take_peer(worker, peer) {
            Some((connection, State::Session(mut session))) => {
                session.worker_packed();
                self.pack_or_keep(connection, session);
            }
            Some((connection, state)) => self.connections.keep(connection, state),
            None => {}
        }
    }

    /// The worker uses `peer` again, over `link`.
    pub fn awake(&mut self, worker: WorkerId, peer: Peer, vitals: Arc<Vitals>, link: String) {
        let Some((connection, mut state)) =
            (self.connections.take_peer(worker, peer)).or_else(|| self.unpack(worker, peer))
        else {
            return;
        };
        if let State::Session(session) = &mut state {
            vitals.set_watched(connection.watch != Watch::Nobody);
            session.worker_unpacked(vitals, link);
        }
        self.connections.keep(connection, state);
    }

    pub(super) fn pack_or_keep(&mut self, connection: Connection, session: Box<Session>) {
        let may_pack = session.is_dormant && connection.watch == Watch::Nobody;
        let Some(dormant) = may_pack.then(|| Dormant::of(&connection, &session)).flatten() else {
            return self.connections.keep(connection, State::Session(session));
        };
        self.dormant_pings = self.dormant_pings.max(session.health.sequence());
        self.workers.directory(connection.worker).store(connection.peer, dormant);
        self.connections.shrink();
    }

    /// Brings the connection of `peer` back, if it is dormant.
    pub(super) fn reactivate(&mut self, worker: WorkerId, peer: Peer) {
        if let Some((connection, state)) = self.unpack(worker, peer) {
            self.connections.keep(connection, state);
        }
    }

    pub(super) fn reactivate_by_key(&mut self, key: Key) {
        if self.connections.get(key).is_none()
            && let Some((worker, peer)) = self.workers.find_dormant(key)
        {
            self.reactivate(worker, peer);
        }
    }

    pub(super) fn reactivate_by_identity(&mut self, worker: WorkerId, remote: Identity) {
        let peer = self.workers.directory_if_open(worker).and_then(|it| it.find(remote));
        peer.into_iter().for_each(|peer| self.reactivate(worker, peer));
    }

    pub(super) fn reactivate_all(&mut self, worker: WorkerId) {
        let peers = self.workers.directory_if_open(worker).map(|it| it.dormant_peers());
        peers.into_iter().flatten().for_each(|peer| self.reactivate(worker, peer));
    }

    fn unpack(&mut self, worker: WorkerId, peer: Peer) -> Option<(Connection, State)> {
        let dormant = self.workers.directory_if_open(worker)?.take_dormant(peer)?;
        let theirs = dormant.secret.map(|secret| Secret::new(&secret));
        let credentials = Credentials {
            key: dormant.key(),
            node: dormant.node,
            by_key: false,
            name: SmolStr::default(),
            secret: theirs.unwrap_or_else(|| self.profile.secret.clone()),
            version: dormant.version,
        };
        let mut connection = self.new_connection(credentials, worker, peer, dormant.worker);
        connection.heard_on = dormant.heard_on();
        connection.endpoints.extend(dormant.locator.endpoints());
        let health = Health::resumed(self.now(), self.dormant_pings, dormant.last_ping.into());
        connection.timer = health.next_look(self.timeout(&connection), &Action::Rest);
        let session =
            Session::resumed(self.now(), dormant.name, dormant.remote_serial.into(), health);
        Some((connection, State::Session(session)))
    }
}
