//! The end that makes contact: it starts an attempt, and repeats its hello or proposal until time is up.

mod negotiation;
mod refusals;

use std::net::SocketAddr;

use spinwire_dataplane::base::{Cause, MILLISECOND, NEVER, Nanos, Peer};

use super::connection::{Connection, Credentials, Key, State, Watch};
use super::exchange::Exchange;
use super::failures::{self, Heard};
use super::message::{
    Body, CloseReason, Cookie, Endpoint, Hello, LinkCode, PADDED_LEN, Proposal, SHORT_PADDED_LEN,
};
use super::{Delivery, Enclosure, Engine, Host, Path, Prepared, Task};
use crate::Error;
use crate::address::{Identity, Locator, NodeId, WorkerId};
use crate::key::Secret;
use crate::text::list;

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

    fn heard(&self) -> Heard<'_> {
        match (&self.stage, &self.awaits_worker) {
            (Stage::Preparing(..), _) => Heard::WhilePreparing,
            _ if self.answered => Heard::AtFirst,
            (_, Some(reason)) => Heard::NoWorkerYet(reason),
            _ if self.strangers.is_empty() => Heard::Nothing,
            _ => Heard::Strangers,
        }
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

impl<H: Host> Engine<H> {
    /// Makes contact with a peer that is known by its address, unless that has been done.
    pub fn contact(&mut self, worker: WorkerId, peer: Peer) {
        if !self.workers.has(worker) {
            return;
        }
        let Some(address) = self.workers.directory(worker).engage(peer) else { return };
        self.time.step();
        let remote = address.identity();
        let credentials = self.new_credentials(remote.node, None, Secret::new(&address.secret()));
        let mut connection = self.new_connection(credentials, worker, peer, remote.worker);
        connection.endpoints.extend(address.locator().endpoints());
        let mut attempt = Box::new(Attempt { started: self.now(), ..Attempt::default() });

        let path = Path::Local(remote.node);
        if self.is_to_itself(&connection) {
            attempt.stage = Stage::Preparing(LinkCode::SHM, Cookie { issued: 0, tag: [0; 16] });
            self.prepare(&connection, LinkCode::SHM, (path, Enclosure::default()), Task::LoopBack);
        } else if shm_offer(&self.host.offers(worker, path, false).endpoints).is_some() {
            connection.heard_on = Some(path);
        }
        self.advance_attempt(connection, attempt);
    }

    /// Makes contact with whichever node listens at one of `endpoints`, under the name of a credential
    /// or the empty one.
    pub fn dial(
        &mut self,
        worker: WorkerId,
        peer: Peer,
        endpoints: Vec<SocketAddr>,
        (name, key): (&str, Secret),
    ) {
        if !self.workers.has(worker) || !self.workers.directory(worker).is_live(peer) {
            return;
        }
        let credentials = self.new_credentials(NodeId::ANY, Some(name), key);
        let connection = self.new_connection(credentials, worker, peer, 0);
        let attempt = Attempt { started: self.now(), stage: Stage::Greeting, ..Attempt::default() };
        self.advance_attempt(
            Connection { endpoints, watch: Watch::BothEnds, ..connection },
            attempt.into(),
        );
    }

    /// Has a call that is yet to be answered also try `endpoints`.
    pub fn dial_also(&mut self, worker: WorkerId, peer: Peer, mut endpoints: Vec<SocketAddr>) {
        let Some((mut connection, state)) = self.connections.take_peer(worker, peer) else {
            return;
        };
        if matches!(&state, State::Attempt(attempt) if !attempt.answered) {
            endpoints.retain(|it| !connection.endpoints.contains(it));
            connection.endpoints.extend(endpoints);
        }
        self.connections.keep(connection, state);
    }

    /// Makes the handle for a call to `endpoints`.
    pub fn admit_call(
        &mut self,
        worker: WorkerId,
        endpoints: &[SocketAddr],
    ) -> Result<Peer, Error> {
        let mut directory = self.workers.directory_if_open(worker).ok_or(Error::Stopped)?;
        let peer = directory.admit(None, &list(endpoints));
        peer.ok_or(Error::TooManyPeers { limit: directory.limit() })
    }

    /// What is to be said of a call, if nothing has answered it so far.
    pub fn silence_of(&mut self, worker: WorkerId, peer: Peer) -> Option<String> {
        let (connection, state) = self.connections.take_peer(worker, peer)?;
        let text = match &state {
            State::Attempt(it) if !it.answered => Some(failures::silence(
                &connection,
                self.profile.locator,
                it.heard(),
                it.send_error,
            )),
            _ => None,
        };
        self.connections.keep(connection, state);
        text
    }

    fn new_credentials(&mut self, node: NodeId, name: Option<&str>, secret: Secret) -> Credentials {
        let (by_key, name) = (name.is_some(), name.unwrap_or_default().into());
        let key = Key { connection: self.random.number(), initiator: true };
        Credentials { key, node, by_key, name, secret, version: *self.profile.versions.end() }
    }

    pub(super) fn new_connection(
        &self,
        credentials: Credentials,
        worker: WorkerId,
        peer: Peer,
        remote_worker: WorkerId,
    ) -> Connection {
        Connection {
            credentials,
            worker,
            peer,
            remote_worker,
            heard_on: None,
            endpoints: Vec::new(),
            timeout: self.profile.peer_timeout,
            is_timeout_chosen: self.profile.is_timeout_chosen,
            watch: Watch::Nobody,
            timer: NEVER,
        }
    }

    pub(super) fn is_to_itself(&self, connection: &Connection) -> bool {
        let own = Identity { node: self.profile.node, worker: connection.worker };
        !connection.credentials.by_key && connection.remote() == own
    }

    /// Sends, or sends again, what the attempt's stage calls for.
    pub(super) fn advance_attempt(
        &mut self,
        mut connection: Connection,
        mut attempt: Box<Attempt>,
    ) {
        let now = self.now();
        if matches!(attempt.stage, Stage::Waiting) {
            let is_earlier = |(_, state): &(Connection, State)| match state {
                State::Attempt(other) if matches!(other.stage, Stage::Waiting) => {
                    other.started < attempt.started
                }
                _ => true,
            };
            if !self.connections.between(connection.worker, connection.remote()).any(is_earlier) {
                (attempt.stage, attempt.started, attempt.tries) = (Stage::Greeting, now, 0);
            }
        }
        self.shortest_timeout.note(now, connection.timeout);
        // A caller that waits gets its answer in time, and a peer that answers is not stopped.
        let is_for_messages = connection.watch == Watch::Nobody
            && (attempt.answered || attempt.awaits_worker.is_none());
        let is_fatal = match is_for_messages {
            true => self.timeout(&connection).is_fatal,
            false => self.profile.fail_on_timeout,
        };
        let deadline = match attempt.stage {
            Stage::Waiting => NEVER,
            _ if attempt.is_overdue && !is_fatal => NEVER,
            _ => attempt.started + connection.timeout,
        };
        if now >= deadline {
            let text = failures::silence(
                &connection,
                self.profile.locator,
                attempt.heard(),
                attempt.send_error,
            );
            if is_fatal {
                return self.give_up(connection, &attempt, Cause::Dead, &text);
            }
            self.host.notice(format!("still waiting for a peer that {text}"));
            attempt.is_overdue = true;
            return self.advance_attempt(connection, attempt);
        }
        let delivery = match &attempt.stage {
            Stage::Waiting | Stage::Preparing(..) => Delivery::Sent,
            Stage::Greeting if attempt.yields_until.is_some_and(|until| now < until) => {
                Delivery::Sent
            }
            Stage::Greeting => {
                if connection.credentials.by_key && !attempt.answered {
                    // The listener may not have the first key yet.
                    let mut secrets =
                        self.keys.secrets_of(&connection.credentials).into_iter().cycle();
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
                self.transmit_on(
                    paths,
                    &connection.credentials,
                    (&hello, attempt.padded_len()),
                    &[],
                )
            }
            Stage::Proposing(proposal, prepared, _) => {
                let proposal = Body::Proposal(Proposal::clone(proposal));
                let (paths, body) =
                    (connection.paths(attempt.tries > 0), (&proposal, attempt.padded_len()));
                self.transmit_on(paths, &connection.credentials, body, &prepared.files)
            }
        };
        match delivery {
            Delivery::Sent => {}
            Delivery::Failed(error) => attempt.send_error = Some(error),
            Delivery::Absent => return self.not_found_here(connection, attempt),
        }
        let longest = (connection.timeout / 16).min(LONGEST_BACKOFF);
        connection.timer = deadline.min(now + self.random.backoff(attempt.tries, longest));
        attempt.tries += 1;
        self.connections.keep(connection, State::Attempt(attempt));
    }

    /// Holds our attempts back, once, for a caller whose proposal would outrank ours. When all
    /// contact all, that saves making every link twice.
    pub(super) fn yield_to(&mut self, caller: Identity, worker: WorkerId) {
        if (Identity { node: self.profile.node, worker }) < caller {
            return;
        }
        for key in self.connections.keys_between(worker, caller) {
            let Some((connection, mut state)) = self.connections.take(key) else { continue };
            if let State::Attempt(attempt) = &mut state {
                let until = self.now() + (connection.timeout / 4).min(LONGEST_YIELD);
                attempt.yields_until.get_or_insert(until);
            }
            self.connections.keep(connection, state);
        }
    }

    fn not_found_here(&mut self, mut connection: Connection, mut attempt: Box<Attempt>) {
        if !matches!(attempt.stage, Stage::Greeting) {
            return self.end(&connection, Cause::Dead, failures::ENDED, None);
        }
        let Credentials { node, by_key, .. } = connection.credentials;
        let offers = self.host.offers(connection.worker, Path::Local(node), by_key);
        if offers.endpoints.iter().all(|offer| offer.link == LinkCode::SHM) {
            return self.end(&connection, self.cause_of_absence(), failures::NOT_ON_SHM, None);
        }
        (connection.heard_on, attempt.not_local) = (None, true);
        self.advance_attempt(connection, attempt);
    }

    fn give_up(&mut self, connection: Connection, attempt: &Attempt, cause: Cause, text: &str) {
        self.end(&connection, cause, text, None);
        if attempt.has_proposed {
            self.await_release(connection, CloseReason::Dead);
        }
    }
}

/// The address of an shm offer, which is the same throughout one host.
fn shm_offer(offers: &[Endpoint]) -> Option<&[u8]> {
    offers.iter().find(|offer| offer.link == LinkCode::SHM).map(|offer| &offer.address[..])
}
