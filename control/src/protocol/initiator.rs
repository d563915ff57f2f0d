//! The end that makes contact: it says hello, chooses a link, and proposes it.

use std::net::SocketAddr;

use spinwire_dataplane::base::{Cause, MILLISECOND, NEVER, Nanos, Peer};

use super::connection::{Connection, Credentials, Key, State, Watch};
use super::exchange::Exchange;
use super::failures::{self, Heard, OTHER_HOST, OTHER_NAMESPACE, why_not};
use super::message::{
    Body, Challenge, CloseReason, Cookie, Decline, DeclineCode, Endpoint, Header, Hello,
    LONGEST_REASON, LinkCode, Proposal, Refusal, Welcome, version_mismatch,
};
use super::session::{Session, port_closed};
use super::{Delivery, Enclosure, Engine, Host, Job, Medium, Path, Prepared, Task};
use crate::address::{Identity, NodeId, WorkerId};
use crate::key::{MOST_KEYS, Secret};
use crate::text::printable;

const LONGEST_BACKOFF: Nanos = 200 * MILLISECOND;
/// A message that was damaged on its way is refused too, so a few refusals prove nothing. This is enough
/// to try each key twice.
const REFUSALS_TO_BELIEVE: usize = 2 * MOST_KEYS;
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
                self.transmit(&connection, true, &hello, &[])
            }
            Stage::Proposing(proposal, prepared, _) => {
                let proposal = Body::Proposal(Proposal::clone(proposal));
                self.transmit(&connection, attempt.tries > 0, &proposal, &prepared.files)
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

    pub(super) fn challenged(
        &mut self,
        mut connection: Connection,
        mut attempt: Box<Attempt>,
        header: &Header,
        challenge: Challenge,
        (path, enclosure): (Path, Enclosure),
    ) {
        match &mut attempt.stage {
            Stage::Greeting if attempt.yields_until.is_some_and(|until| self.now() < until) => {}
            Stage::Greeting
                if connection.heard_on.is_some_and(Path::is_local) && !path.is_local() => {}
            Stage::Greeting if self.profile.versions.contains(&header.highest_version) => {
                connection.credentials.node = header.sender;
                connection.credentials.version = header.highest_version;
                connection.remote_worker = challenge.worker;
                connection.heard_on = Some(path);
                attempt.answered = true;
                return self.choose_link(connection, attempt, challenge, (path, enclosure));
            }
            Stage::Preparing(_, cookie) if challenge.cookie.issued > cookie.issued => {
                *cookie = challenge.cookie;
            }
            Stage::Proposing(proposal, ..) if challenge.cookie.issued > proposal.cookie.issued => {
                proposal.cookie = challenge.cookie;
                return self.advance_attempt(connection, attempt);
            }
            _ => {}
        }
        self.connections.keep(connection, State::Attempt(attempt));
    }

    fn choose_link(
        &mut self,
        mut connection: Connection,
        mut attempt: Box<Attempt>,
        Challenge { cookie, offers: theirs, .. }: Challenge,
        (path, enclosure): (Path, Enclosure),
    ) {
        let ours =
            self.host.offers(connection.worker, path, connection.credentials.by_key).endpoints;
        let is_fresh = |attempt: &Attempt, link| attempt.spent.iter().all(|(it, _)| *it != link);
        if let (Some(here), Some(there)) = (shm_offer(&ours), shm_offer(&theirs))
            && !path.is_local()
            && is_fresh(&attempt, LinkCode::SHM)
        {
            if here == there && !attempt.not_local {
                connection.heard_on = Some(Path::Local(connection.credentials.node));
                return self.advance_attempt(connection, attempt);
            }
            let reason = if here == there { OTHER_NAMESPACE } else { OTHER_HOST };
            attempt.spent.push((LinkCode::SHM, reason.into()));
        }
        let has = |offers: &[Endpoint], link| offers.iter().any(|offer| offer.link == link);
        let mut links = LinkCode::ALL.into_iter().map(|(link, _)| link);
        let Some(link) =
            links.find(|&it| has(&ours, it) && has(&theirs, it) && is_fresh(&attempt, it))
        else {
            let text = failures::no_common_link(&theirs, &ours, &attempt.spent);
            return self.give_up(connection, &attempt, Cause::Refused, &text);
        };
        let addresses = theirs.into_iter().filter(|it| it.link == link).map(|it| it.address);
        self.prepare(&connection, link, (path, enclosure), Task::Propose(addresses.collect()));
        attempt.stage = Stage::Preparing(link, cookie);
        self.advance_attempt(connection, attempt);
    }

    fn prepare(
        &mut self,
        connection: &Connection,
        link: LinkCode,
        via: (Path, Enclosure),
        task: Task,
    ) {
        let (key, worker, (path, enclosure)) = (connection.credentials.key, connection.worker, via);
        let by_key = connection.credentials.by_key;
        self.host.prepare(Job { key, worker, link, by_key, path, enclosure, task });
    }

    pub(super) fn propose(&mut self, key: Key, outcome: Result<Prepared, String>) {
        let Some((connection, state)) = self.connections.take(key) else { return };
        let State::Attempt(mut attempt) = state else {
            return self.connections.keep(connection, state);
        };
        let Stage::Preparing(link, cookie) = attempt.stage else {
            return self.connections.keep(connection, State::Attempt(attempt));
        };
        if self.is_to_itself(&connection) {
            return self.loop_back(&connection, outcome);
        }
        // The responder may want encryption, even if we do not.
        let with_exchange = |prepared: Prepared| {
            let is_network = matches!(prepared.medium, Medium::Network { .. });
            Ok((
                is_network.then(|| Exchange::start(&connection.credentials)).transpose()?,
                prepared,
            ))
        };
        match outcome.and_then(with_exchange) {
            Err(reason) => self.try_next_link(connection, attempt, link, reason),
            Ok((started, prepared)) => {
                let (exchange, first) = started.unzip();
                self.serial += 1;
                let proposal = Proposal {
                    from_worker: connection.worker,
                    to_worker: connection.remote_worker,
                    cookie,
                    watch: connection.watch == Watch::BothEnds,
                    link,
                    terms: self.terms(&connection, &prepared, first.unwrap_or_default()),
                    rails: prepared.rails.clone(),
                };
                attempt.stage = Stage::Proposing(proposal.into(), prepared, exchange);
                (attempt.has_proposed, attempt.tries) = (true, 0);
                self.advance_attempt(connection, attempt);
            }
        }
    }

    /// Starts again under a new number, so that no answer about the old link can be mistaken.
    fn try_next_link(
        &mut self,
        mut connection: Connection,
        mut attempt: Box<Attempt>,
        link: LinkCode,
        reason: String,
    ) {
        attempt.spent.push((link, reason));
        (attempt.stage, attempt.tries) = (Stage::Greeting, 0);
        connection.credentials.key.connection = self.random.number();
        self.advance_attempt(connection, attempt);
    }

    pub(super) fn welcomed(
        &mut self,
        mut connection: Connection,
        mut attempt: Box<Attempt>,
        welcome: Welcome,
        path: Path,
    ) {
        let (proposal, prepared, exchange) = match std::mem::take(&mut attempt.stage) {
            Stage::Proposing(proposal, prepared, exchange) => (proposal, prepared, exchange),
            stage => {
                attempt.stage = stage;
                return self.connections.keep(connection, State::Attempt(attempt));
            }
        };
        let wanted = exchange.filter(|_| proposal.terms.encryption || welcome.terms.encryption);
        let agreement = match wanted.map(|mut it| it.finish(&welcome.terms.exchange)).transpose() {
            Ok(agreement) => agreement,
            Err(reason) => {
                let text = failures::bad_exchange(&reason);
                return self.give_up(connection, &attempt, Cause::Refused, &text);
            }
        };
        for spent in attempt.spent.iter().filter(|(_, reason)| reason != OTHER_HOST) {
            self.host.notice(format!(
                "a peer is reached by {}, because {}",
                proposal.link,
                why_not(spent)
            ));
        }
        connection.heard_on = Some(path);
        self.supersede(&connection, attempt.started);
        let session = Session::new(self.now(), &prepared, &welcome.terms, None);
        self.establish(connection, session, (prepared, agreement), &proposal.terms, &welcome.terms);
    }

    pub(super) fn declined(
        &mut self,
        connection: Connection,
        mut attempt: Box<Attempt>,
        decline: &Decline,
    ) {
        let reason = printable(&decline.reason, LONGEST_REASON);
        match (decline.code, &attempt.stage) {
            (DeclineCode::Link, Stage::Proposing(proposal, ..)) => {
                let link = proposal.link;
                self.try_next_link(connection, attempt, link, format!("at the peer, {reason}"));
            }
            (DeclineCode::Link, _) => self.connections.keep(connection, State::Attempt(attempt)),
            (DeclineCode::NoWorker, _) => {
                self.end(&connection, self.cause_of_absence(), &format!("refused: {reason}"), None);
            }
            (DeclineCode::NoWorkerYet, _) => {
                attempt.awaits_worker = Some(reason);
                self.connections.keep(connection, State::Attempt(attempt));
            }
            (DeclineCode::Full, _) => {
                self.end(&connection, Cause::Refused, &format!("refused: {reason}"), None);
            }
        }
    }

    pub(super) fn attempt_refused(
        &mut self,
        connection: Connection,
        mut attempt: Box<Attempt>,
        header: &Header,
        refusal: Refusal,
        path: Path,
    ) {
        if refusal == Refusal::WrongNode
            && !attempt.strangers.contains(&path)
            && connection.paths(true).any(|known| known == path)
        {
            attempt.strangers.push(path);
        }
        let only_strangers = connection.paths(true).all(|it| attempt.strangers.contains(&it));
        // A challenge has proof, and a refusal has none.
        if attempt.answered && self.profile.fail_on_timeout
            || refusal == Refusal::NoConnection
            || refusal == Refusal::WrongNode && !only_strangers
        {
            return self.connections.keep(connection, State::Attempt(attempt));
        } else if attempt.refusals + 1 < REFUSALS_TO_BELIEVE {
            attempt.refusals += 1;
            return self.advance_attempt(connection, attempt);
        }
        let (cause, text) = match refusal {
            Refusal::WrongNode | Refusal::NoConnection => {
                (Cause::Restarted, failures::replaced(path))
            }
            Refusal::Version => (Cause::Refused, version_mismatch(header, &self.profile.versions)),
            Refusal::NotListening => (Cause::Refused, failures::NOT_LISTENING.into()),
            Refusal::Key => {
                (Cause::Refused, failures::wrong_key(&connection.credentials, self.keys.source()))
            }
        };
        self.end(&connection, cause, &text, None);
    }

    /// Where silence ends nothing, `Dead` means "known to be gone", and covers every way to learn it.
    fn cause_of_absence(&self) -> Cause {
        if self.profile.fail_on_timeout { Cause::Refused } else { Cause::Dead }
    }

    /// The peer is gone if that is where it had answered, or if no address is left that could be its.
    pub(super) fn attempt_found_port_closed(
        &mut self,
        connection: Connection,
        mut attempt: Box<Attempt>,
        path: Path,
    ) {
        if !attempt.closed_ports.contains(&path) && connection.paths(true).any(|it| it == path) {
            attempt.closed_ports.push(path);
        }
        let is_ruled_out =
            |it| attempt.closed_ports.contains(&it) || attempt.strangers.contains(&it);
        // One that is dialled may not have started yet.
        let is_gone = connection.heard_on == Some(path)
            || !connection.credentials.by_key && connection.paths(true).all(is_ruled_out);
        if is_gone {
            return self.give_up(connection, &attempt, Cause::Dead, &port_closed(Some(path)));
        }
        self.connections.keep(connection, State::Attempt(attempt));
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
