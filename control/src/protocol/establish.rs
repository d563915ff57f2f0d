//! The end of a handshake, alike for both sides: the terms, and handing the connection to the worker.

use std::sync::Arc;

use spinwire_dataplane::base::{Cause, Counter, Nanos};
use spinwire_dataplane::link::shm::{Attachment, Side};
use spinwire_dataplane::worker::{Command, NetworkRoute, Protection, Route, Vitals};

use super::connection::{Connection, State, Watch};
use super::context::Context;
use super::data_path::DataPath;
use super::exchange::Agreement;
use super::failures::RESTARTED;
use super::health::Action;
use super::keys::KeyProofs;
use super::message::{ConnectionId, FEATURES, Terms};
use super::session::{self, Session, label};
use super::{Medium, Prepared};
use crate::limits::{LONGEST_NAME, SMALLEST_MTU};
use crate::text::printable;

pub fn terms(
    cx: &mut Context,
    connection: &Connection,
    prepared: &Prepared,
    exchange: Vec<u8>,
) -> Terms {
    let (mtu, checksum, encryption) = match prepared.medium {
        Medium::Shm { .. } => (0, false, false),
        Medium::Network { mtu, checksum, encryption, .. } => (mtu as u16, checksum, encryption),
    };
    Terms {
        features: FEATURES,
        serial: cx.serial,
        connection_id: ConnectionId::new(
            connection.peer,
            connection.credentials.key.initiator,
            cx.random.number(),
        )
        .steered(cx.host.steering(connection.worker).filter(|_| connection.credentials.by_key)),
        mtu,
        checksum,
        encryption,
        exchange,
        locator: cx.profile.locator,
        name: cx.profile.name.clone(),
    }
}

pub fn establish(
    cx: &mut Context,
    mut connection: Connection,
    mut session: Box<Session>,
    (prepared, agreement): (Prepared, Option<Agreement>),
    ours: &Terms,
    theirs: &Terms,
) {
    let (credentials, log) = (&mut connection.credentials, &cx.profile.key_log);
    let protection = match agreement.filter(|_| ours.encryption || theirs.encryption) {
        Some(Agreement { key, .. }) => {
            [ours, theirs].iter().for_each(|it| log.add("DATA", it.connection_id.0, || key));
            Protection::Encryption(key)
        }
        None if ours.checksum || theirs.checksum => Protection::Checksum,
        None => Protection::None,
    };
    if credentials.by_key {
        let binding = agreement.map(|it| it.binding).unwrap_or_default();
        session.key_proofs = Some(KeyProofs::new(binding, &cx.keys, credentials));
        session.data_path = DataPath::of(&prepared.medium, credentials.key.initiator);
    }
    if !credentials.key.initiator && !credentials.name.is_empty() {
        session.name = printable(&credentials.name, LONGEST_NAME).into();
        session.vitals = Arc::new(Vitals::new(Some(credentials.name.as_str().into())));
    }
    let route = match prepared.medium {
        Medium::Shm { segment, doorbell, pid } => {
            let side =
                if connection.credentials.key.initiator { Side::Creator } else { Side::Opener };
            let remote_index = theirs.connection_id.index();
            Route::Shm(Attachment { segment, side, doorbell, remote_index, pid })
        }
        Medium::Network { mtu, rails, .. } => Route::Network(NetworkRoute {
            local_id: ours.connection_id.0,
            remote_id: theirs.connection_id.0,
            mtu: mtu.min(theirs.mtu.into()).max(SMALLEST_MTU),
            protection,
            rails,
        }),
    };
    connection.endpoints = theirs.locator.endpoints().collect();
    let label = label(&session.name, connection.remote_worker, connection.heard_on);
    session.vitals.set_watched(connection.watch != Watch::Nobody);
    cx.workers.directory(connection.worker).relabel(connection.peer, &label);
    post_connected(cx, &connection, route, session.vitals.clone());
    session::send_locate(cx, &connection, &mut session);
    cx.shortest_timeout.note(cx.now(), connection.timeout);
    connection.timer = session.health.next_look(cx.timeout(&connection), &Action::Rest);
    cx.connections.keep(connection, State::Session(session));
}

/// A worker's connection to itself needs no handshake and no heartbeats.
pub fn loop_back(cx: &mut Context, connection: &Connection, outcome: Result<Prepared, String>) {
    match outcome.map(|prepared| prepared.medium) {
        Ok(Medium::Shm { segment, doorbell, pid }) => {
            let remote_index = connection.peer.index() as u32;
            let attachment = Attachment { segment, side: Side::Both, doorbell, remote_index, pid };
            post_connected(cx, connection, Route::Shm(attachment), Arc::default());
        }
        Ok(Medium::Network { .. }) => unreachable!("a worker reaches itself through memory"),
        Err(reason) => {
            cx.end(connection, Cause::Refused, &format!("is this worker: {reason}"), None)
        }
    }
}

fn post_connected(cx: &mut Context, connection: &Connection, route: Route, vitals: Arc<Vitals>) {
    cx.counters.bump(Counter::PeersConnected);
    cx.host.post(connection.worker, Command::Connected { peer: connection.peer, route, vitals });
}

/// Ends the sessions of another node that had the newcomer's address before `alive_at`.
pub fn supersede(cx: &mut Context, newcomer: &Connection, alive_at: Nanos) {
    let Some(path) = newcomer.heard_on else { return };
    let earlier = cx.connections.heard_on(path).filter(|(old, state)| {
        // The holder of a credential must not end anyone else's connection.
        let may_replace = newcomer.credentials.key.initiator
            || [&*old.credentials.name, ""].contains(&&*newcomer.credentials.name);
        may_replace
            && old.credentials.node != newcomer.credentials.node
            && matches!(state, State::Session(session) if session.since < alive_at)
    });
    for key in earlier.map(|(old, _)| old.credentials.key).collect::<Vec<_>>() {
        if let Some((old, _)) = cx.connections.take(key) {
            cx.end(&old, Cause::Restarted, RESTARTED, None);
        }
    }
}
