//! The end that makes contact: it starts an attempt, and repeats its hello or proposal until time is up.

pub mod negotiation;
pub mod refusals;

use std::net::SocketAddr;

use spinwire_dataplane::base::{Cause, MILLISECOND, NEVER, Nanos, Peer};

use super::connection::{Connection, Credentials, Key, State, Watch};
use super::context::Context;
use super::exchange::Exchange;
use super::failures::{self, Heard};
use super::message::{
    Body, CloseReason, Cookie, Endpoint, Hello, LinkCode, PADDED_LEN, Proposal, SHORT_PADDED_LEN,
};
use super::{Delivery, Enclosure, Path, Prepared, Profile, Task, closing};
use crate::address::{Identity, Locator, NodeId, WorkerId};
use crate::key::Secret;

const LONGEST_BACKOFF: Nanos = 200 * MILLISECOND;
/// After so many a peer's lesser addresses are tried too, and a path that takes only short datagrams.
const USUAL_TRIES: u32 = 3;
const LONGEST_YIELD: Nanos = 1000 * MILLISECOND;

#[derive(Default)]
pub struct Attempt {
    started: Nanos,
    tries: u32,
    stage: Stage,
    /// Whether the peer may already hold a connection, from this proposal or an earlier one.
    pub has_proposed: bool,
    /// Until when it leaves the way to the peer's own attempt.
    yields_until: Option<Nanos>,
    /// Whether a challenge has come.
    pub answered: bool,
    /// Whether the peer's Unix socket was looked for, and is not there.
    not_local: bool,
    /// The links that were tried, and what was wrong with each.
    spent: Vec<(LinkCode, String)>,
    /// Addresses of the peer at which another node answers.
    strangers: Vec<Path>,
    /// Addresses of the peer at which nothing has its port.
    closed_ports: Vec<Path>,
    /// Whether the user has been told that it is taking longer than the timeout.
    is_overdue: bool,
    send_error: Option<rustix::io::Errno>,
    /// What the peer's node said, if it answered that the worker is yet to be made.
    awaits_worker: Option<String>,
    /// Refusals before the first challenge.
    refusals: usize,
}

impl Attempt {
    fn padded_len(&self) -> usize {
        if self.tries >= USUAL_TRIES && self.tries % 2 == 1 { SHORT_PADDED_LEN } else { PADDED_LEN }
    }

    /// What is to be said of it if its time is up.
    pub fn silence(&self, connection: &Connection, profile: &Profile) -> String {
        let heard = match (&self.stage, &self.awaits_worker) {
            (Stage::Preparing(..), _) => Heard::WhilePreparing,
            _ if self.answered => Heard::AtFirst,
            (_, Some(reason)) => Heard::NoWorkerYet(reason),
            _ if self.strangers.is_empty() => Heard::Nothing,
            _ => Heard::Strangers,
        };
        failures::silence(connection, profile.locator, heard, self.send_error)
    }
}

#[derive(Default)]
enum Stage {
    /// Until an earlier connection with the same worker has been closed.
    #[default]
    Waiting,
    Greeting,
    Preparing(LinkCode, Cookie),
    Proposing(Box<Proposal>, Prepared, Option<Exchange>),
}

pub fn contact(cx: &mut Context, worker: WorkerId, peer: Peer) {
    if !cx.workers.has(worker) {
        return;
    }
    let Some(address) = cx.workers.directory(worker).engage(peer) else { return };
    cx.time.step();
    let remote = address.identity();
    let credentials = new_credentials(cx, remote.node, None, Secret::new(&address.secret()));
    let mut connection = cx.new_connection(credentials, worker, peer, remote.worker);
    connection.endpoints.extend(address.locator().endpoints());
    let mut attempt = Box::new(Attempt { started: cx.now(), ..Attempt::default() });

    let path = Path::Local(remote.node);
    if is_to_itself(cx, &connection) {
        attempt.stage = Stage::Preparing(LinkCode::SHM, Cookie { issued: 0, tag: [0; 16] });
        negotiation::prepare(
            cx,
            &connection,
            LinkCode::SHM,
            (path, Enclosure::default()),
            Task::LoopBack,
        );
    } else if shm_offer(&cx.host.offers(worker, path, false).endpoints).is_some() {
        connection.heard_on = Some(path);
    }
    advance(cx, connection, attempt);
}

pub fn dial(
    cx: &mut Context,
    worker: WorkerId,
    peer: Peer,
    endpoints: Vec<SocketAddr>,
    (name, key): (&str, Secret),
) {
    if !cx.workers.has(worker) || !cx.workers.directory(worker).is_live(peer) {
        return;
    }
    let credentials = new_credentials(cx, NodeId::ANY, Some(name), key);
    let connection = cx.new_connection(credentials, worker, peer, 0);
    let attempt = Attempt { started: cx.now(), stage: Stage::Greeting, ..Attempt::default() };
    advance(cx, Connection { endpoints, watch: Watch::BothEnds, ..connection }, attempt.into());
}

fn new_credentials(
    cx: &mut Context,
    node: NodeId,
    name: Option<&str>,
    secret: Secret,
) -> Credentials {
    let (by_key, name) = (name.is_some(), name.unwrap_or_default().into());
    let key = Key { connection: cx.random.number(), initiator: true };
    Credentials { key, node, by_key, name, secret, version: *cx.profile.versions.end() }
}

fn is_to_itself(cx: &Context, connection: &Connection) -> bool {
    let own = Identity { node: cx.profile.node, worker: connection.worker };
    !connection.credentials.by_key && connection.remote() == own
}

/// Sends, or sends again, what the attempt's stage calls for.
pub fn advance(cx: &mut Context, mut connection: Connection, mut attempt: Box<Attempt>) {
    let now = cx.now();
    if matches!(attempt.stage, Stage::Waiting) {
        let is_earlier = |(_, state): &(Connection, State)| match state {
            State::Attempt(other) if matches!(other.stage, Stage::Waiting) => {
                other.started < attempt.started
            }
            _ => true,
        };
        if !cx.connections.between(connection.worker, connection.remote()).any(is_earlier) {
            (attempt.stage, attempt.started, attempt.tries) = (Stage::Greeting, now, 0);
        }
    }
    cx.shortest_timeout.note(now, connection.timeout);
    // A caller that waits gets its answer in time, and a peer that answers is not stopped.
    let is_for_messages =
        connection.watch == Watch::Nobody && (attempt.answered || attempt.awaits_worker.is_none());
    let is_fatal = match is_for_messages {
        true => cx.timeout(&connection).is_fatal,
        false => cx.profile.fail_on_timeout,
    };
    let deadline = match attempt.stage {
        Stage::Waiting => NEVER,
        _ if attempt.is_overdue && !is_fatal => NEVER,
        _ => attempt.started + connection.timeout,
    };
    if now >= deadline {
        let text = attempt.silence(&connection, &cx.profile);
        if is_fatal {
            return give_up(cx, connection, &attempt, Cause::Dead, &text);
        }
        cx.host.notice(format!("still waiting for a peer that {text}"));
        attempt.is_overdue = true;
        return advance(cx, connection, attempt);
    }
    let delivery = match &attempt.stage {
        Stage::Waiting | Stage::Preparing(..) => Delivery::Sent,
        Stage::Greeting if attempt.yields_until.is_some_and(|until| now < until) => Delivery::Sent,
        Stage::Greeting => {
            if connection.credentials.by_key && !attempt.answered {
                // The listener may not have the first key yet.
                let mut secrets = cx.keys.secrets_of(&connection.credentials).into_iter().cycle();
                let secret = &mut connection.credentials.secret;
                *secret = secrets.nth(attempt.refusals).unwrap_or_else(|| secret.clone());
            }
            let hello = Body::Hello(Hello {
                from_worker: connection.worker,
                to_worker: connection.remote_worker,
            });
            let is_early = !connection.credentials.by_key && attempt.tries < USUAL_TRIES;
            let paths =
                connection.paths(true).take(if is_early { Locator::BEST } else { usize::MAX });
            cx.transmit_on(paths, &connection.credentials, (&hello, attempt.padded_len()), &[])
        }
        Stage::Proposing(proposal, prepared, _) => {
            let proposal = Body::Proposal(Proposal::clone(proposal));
            let (paths, body) =
                (connection.paths(attempt.tries > 0), (&proposal, attempt.padded_len()));
            cx.transmit_on(paths, &connection.credentials, body, &prepared.files)
        }
    };
    match delivery {
        Delivery::Sent => {}
        Delivery::Failed(error) => attempt.send_error = Some(error),
        Delivery::Absent => return not_found_here(cx, connection, attempt),
    }
    let longest = (connection.timeout / 16).min(LONGEST_BACKOFF);
    connection.timer = deadline.min(now + cx.random.backoff(attempt.tries, longest));
    attempt.tries += 1;
    cx.connections.keep(connection, State::Attempt(attempt));
}

/// Holds our attempts back, once, for a caller whose proposal would outrank ours. When all
/// contact all, that saves making every link twice.
pub fn yield_to(cx: &mut Context, caller: Identity, worker: WorkerId) {
    if (Identity { node: cx.profile.node, worker }) < caller {
        return;
    }
    for key in cx.connections.keys_between(worker, caller) {
        let Some((connection, mut state)) = cx.connections.take(key) else { continue };
        if let State::Attempt(attempt) = &mut state {
            let until = cx.now() + (connection.timeout / 4).min(LONGEST_YIELD);
            attempt.yields_until.get_or_insert(until);
        }
        cx.connections.keep(connection, state);
    }
}

fn not_found_here(cx: &mut Context, mut connection: Connection, mut attempt: Box<Attempt>) {
    if !matches!(attempt.stage, Stage::Greeting) {
        return cx.end(&connection, Cause::Dead, failures::ENDED, None);
    }
    let Credentials { node, by_key, .. } = connection.credentials;
    let offers = cx.host.offers(connection.worker, Path::Local(node), by_key);
    if offers.endpoints.iter().all(|offer| offer.link == LinkCode::SHM) {
        return cx.end(&connection, refusals::cause_of_absence(cx), failures::NOT_ON_SHM, None);
    }
    (connection.heard_on, attempt.not_local) = (None, true);
    advance(cx, connection, attempt);
}

fn give_up(cx: &mut Context, connection: Connection, attempt: &Attempt, cause: Cause, text: &str) {
    cx.end(&connection, cause, text, None);
    if attempt.has_proposed {
        closing::await_release(cx, connection, CloseReason::Dead);
    }
}

/// The address of an shm offer, which is the same throughout one host.
fn shm_offer(offers: &[Endpoint]) -> Option<&[u8]> {
    offers.iter().find(|offer| offer.link == LinkCode::SHM).map(|offer| &offer.address[..])
}
