//! Packing an idle connection into its directory slot, where no timer or index holds it.

use smol_str::SmolStr;
use spinwire_dataplane::base::Peer;

use super::Path;
use super::connection::{Connection, Credentials, Key, State, Watch};
use super::context::Context;
use super::health::{Action, Health};
use super::session::{Session, label};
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

pub fn pack_or_keep(cx: &mut Context, connection: Connection, session: Box<Session>) {
    let may_pack = session.is_dormant && connection.watch == Watch::Nobody;
    let Some(dormant) = may_pack.then(|| Dormant::of(&connection, &session)).flatten() else {
        return cx.connections.keep(connection, State::Session(session));
    };
    cx.dormant_pings = cx.dormant_pings.max(session.health.sequence());
    cx.workers.directory(connection.worker).store(connection.peer, dormant);
    cx.connections.shrink();
}

/// Brings the connection of `peer` back, if it is dormant.
pub fn reactivate(cx: &mut Context, worker: WorkerId, peer: Peer) {
    if let Some((connection, state)) = unpack(cx, worker, peer) {
        cx.connections.keep(connection, state);
    }
}

pub fn reactivate_by_key(cx: &mut Context, key: Key) {
    if cx.connections.get(key).is_none()
        && let Some((worker, peer)) = cx.workers.find_dormant(key)
    {
        reactivate(cx, worker, peer);
    }
}

pub fn reactivate_by_identity(cx: &mut Context, worker: WorkerId, remote: Identity) {
    let peer = cx.workers.directory_if_open(worker).and_then(|it| it.find(remote));
    peer.into_iter().for_each(|peer| reactivate(cx, worker, peer));
}

pub fn reactivate_all(cx: &mut Context, worker: WorkerId) {
    let peers = cx.workers.directory_if_open(worker).map(|it| it.dormant_peers());
    peers.into_iter().flatten().for_each(|peer| reactivate(cx, worker, peer));
}

pub fn unpack(cx: &mut Context, worker: WorkerId, peer: Peer) -> Option<(Connection, State)> {
    let dormant = cx.workers.directory_if_open(worker)?.take_dormant(peer)?;
    let theirs = dormant.secret.map(|secret| Secret::new(&secret));
    let credentials = Credentials {
        key: dormant.key(),
        node: dormant.node,
        by_key: false,
        name: SmolStr::default(),
        secret: theirs.unwrap_or_else(|| cx.profile.secret.clone()),
        version: dormant.version,
    };
    let mut connection = cx.new_connection(credentials, worker, peer, dormant.worker);
    connection.heard_on = dormant.heard_on();
    connection.endpoints.extend(dormant.locator.endpoints());
    let health = Health::resumed(cx.now(), cx.dormant_pings, dormant.last_ping.into());
    connection.timer = health.next_look(cx.timeout(&connection), &Action::Rest);
    let session = Session::resumed(cx.now(), dormant.name, dormant.remote_serial.into(), health);
    Some((connection, State::Session(session)))
}
