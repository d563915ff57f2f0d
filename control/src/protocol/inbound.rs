//! From a datagram or an ICMP error to the state of the connection that it is for.

use std::net::SocketAddr;

use spinwire_dataplane::base::{Cause, Counter};

use super::connection::{Key, State};
use super::context::{Arrival, Context};
use super::failures::{FORGOTTEN, RESTARTED};
use super::health::Sign;
use super::initiator::{negotiation, refusals};
use super::message::{Body, Header, Refusal, Sealed};
use super::responder::Responder;
use super::{Enclosure, Path, closing, dormancy, session};
use crate::address::NodeId;
use crate::key::Secret;

pub fn receive(
    cx: &mut Context,
    responder: &mut Responder,
    source: Option<SocketAddr>,
    datagram: &[u8],
    enclosure: Enclosure,
) {
    cx.time.step();
    let sealed = Sealed::parse(datagram).filter(|it| it.header.local == source.is_none());
    let Some(sealed) = sealed else { return cx.counters.bump(Counter::ControlMalformed) };
    let header = sealed.header;
    let path = source.map_or(Path::Local(header.sender), Path::Ip);
    let arrival = Arrival { path, len: datagram.len() };
    let for_any_listener = header.by_key && header.receiver == NodeId::ANY;
    dormancy::reactivate_by_key(cx, Key::of(&header));

    if sealed.is_refusal() {
        refused(cx, &sealed, path);
    } else if sealed.is_reset() {
        on_reset(cx, &sealed, path);
    } else if sealed.is_locate() {
        session::on_locate(cx, &sealed, path);
    } else if header.receiver != cx.profile.node && !for_any_listener {
        disown(cx, &sealed, arrival, Refusal::WrongNode);
    } else if sealed.is_opening() {
        responder.answer_opening(cx, &sealed, arrival, enclosure);
    } else if let Some(credentials) = cx.connections.credentials(Key::of(&header)) {
        if let Some((body, secret)) = cx.open(&sealed, credentials) {
            dispatch(cx, &header, (body, secret), arrival, enclosure);
        }
    } else {
        answer_unknown_connection(cx, responder, &sealed, arrival);
    }
}

fn dispatch(
    cx: &mut Context,
    header: &Header,
    (body, secret): (Body, Secret),
    arrival: Arrival,
    enclosure: Enclosure,
) {
    let Some((mut connection, state)) = cx.connections.take(Key::of(header)) else { return };
    match (state, body) {
        (state, Body::Goodbye(goodbye)) => {
            if !arrival.path.is_local() {
                cx.refuse(header, arrival, Refusal::NoConnection);
            }
            closing::hear_goodbye(cx, connection, state, goodbye);
        }
        (State::Attempt(attempt), Body::Challenge(challenge)) => {
            if !attempt.answered {
                connection.credentials.secret = secret;
            }
            negotiation::challenged(
                cx,
                connection,
                attempt,
                header,
                challenge,
                (arrival.path, enclosure),
            );
        }
        (State::Attempt(attempt), Body::Welcome(welcome)) => {
            negotiation::welcomed(cx, connection, attempt, welcome, arrival.path);
        }
        (State::Attempt(attempt), Body::Decline(decline)) => {
            refusals::declined(cx, connection, attempt, &decline);
        }
        (State::Session(session), Body::Ping(heartbeat)) => {
            session::pinged(cx, connection, session, &heartbeat, arrival);
        }
        (State::Session(session), Body::Pong(heartbeat)) => {
            session::ponged(cx, connection, session, &heartbeat, arrival.path);
        }
        (State::Closing(closing), Body::Ping(_) | Body::Welcome(_)) => {
            cx.reply(&connection.credentials, arrival, &Body::Goodbye(closing.goodbye), &[]);
            cx.connections.keep(connection, State::Closing(closing));
        }
        (state, _) => cx.connections.keep(connection, state),
    }
}

/// A refusal has no tag. That it repeats the connection's random number shows only that it comes
/// from someone who saw our message.
fn refused(cx: &mut Context, sealed: &Sealed<'_>, path: Path) {
    let Some(refusal) = sealed.refusal() else { return };
    let Some((connection, mut state)) = cx.connections.take(Key::of(&sealed.header)) else {
        return;
    };
    match state {
        // The right node says so only of a message that was damaged on its way.
        _ if refusal == Refusal::WrongNode
            && sealed.header.sender == connection.credentials.node =>
        {
            cx.connections.keep(connection, state);
        }
        State::Attempt(attempt) => {
            refusals::refused(cx, connection, attempt, &sealed.header, refusal, path);
        }
        State::Session(ref mut session) if connection.is_unknown_to_peer(refusal, path) => {
            let sign = if refusal == Refusal::WrongNode { Sign::Stranger } else { Sign::Forgotten };
            session.health.note_sign(cx.now(), sign);
            cx.connections.keep(connection, state);
        }
        State::Closing(_) if connection.is_unknown_to_peer(refusal, path) => {}
        state => cx.connections.keep(connection, state),
    }
}

/// Like a refusal, it is believed because it repeats the connection's random number.
pub fn port_unreachable(cx: &mut Context, to: SocketAddr, quoted: &[u8]) {
    let Some(Sealed { header, .. }) = Sealed::parse(quoted) else { return };
    let key = Key { connection: header.connection, initiator: header.from_initiator };
    match cx.connections.take(key) {
        Some((connection, State::Attempt(attempt))) if !cx.profile.fail_on_timeout => {
            refusals::found_port_closed(cx, connection, attempt, Path::Ip(to));
        }
        Some((connection, State::Closing(closing))) => {
            closing::found_port_closed(cx, connection, closing, Path::Ip(to));
        }
        Some((connection, mut state)) => {
            // Many hosts share a private address, so one where it was never heard shows nothing.
            if let State::Session(session) = &mut state
                && connection.heard_on == Some(Path::Ip(to))
            {
                session.health.note_sign(cx.now(), Sign::ClosedPort);
            }
            cx.connections.keep(connection, state);
        }
        None => {}
    }
}

/// Answers a message for a connection that we do not have.
fn answer_unknown_connection(
    cx: &mut Context,
    responder: &mut Responder,
    sealed: &Sealed<'_>,
    arrival: Arrival,
) {
    let key = Key::of(&sealed.header);
    if let Some((credentials, goodbye)) = cx.tombstones.get(key).cloned()
        && let Some((Body::Ping(_) | Body::Pong(_) | Body::Welcome(_), _)) =
            cx.open(sealed, &credentials)
    {
        return cx.reply(&credentials, arrival, &Body::Goodbye(goodbye), &[]);
    }
    responder.hear_withdrawal(cx, sealed);
    disown(cx, sealed, arrival, Refusal::NoConnection);
}

/// Says that a message is for no connection of ours: with proof if it is a heartbeat and we can.
fn disown(cx: &mut Context, sealed: &Sealed<'_>, arrival: Arrival, refusal: Refusal) {
    match cx.prove(sealed) {
        Ok((credentials, Some(Body::Ping(_)))) => {
            cx.reply(&credentials, arrival, &Body::Reset(cx.profile.locator), &[])
        }
        _ => cx.refuse(&sealed.header, arrival, refusal),
    }
}

fn on_reset(cx: &mut Context, sealed: &Sealed<'_>, path: Path) {
    let key = Key::of(&sealed.header);
    let opened = cx.connections.credentials(key).and_then(|it| cx.open(sealed, it));
    let Some((Body::Reset(locator), _)) = opened else { return };
    let Some((connection, mut state)) = cx.connections.take(key) else { return };
    if let State::Session(session) = &mut state {
        if sealed.header.sender == connection.credentials.node {
            return cx.end(&connection, Cause::Dropped, FORGOTTEN, None);
        } else if connection.heard_on == Some(path) {
            // Anyone can carry a ping to a node elsewhere that has our key.
            if locator.endpoints().eq(connection.endpoints.iter().copied()) {
                return cx.end(&connection, Cause::Restarted, RESTARTED, None);
            }
            session.health.note_sign(cx.now(), Sign::Stranger);
        }
    }
    cx.connections.keep(connection, state);
}
