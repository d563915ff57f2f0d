//! The end that is contacted. It keeps nothing until a proposal proves the secret and is fresh.

use spinwire_dataplane::base::{Cause, Counter};

use super::connection::{Credentials, Key, State, Watch};
use super::exchange::{Agreement, Exchange};
use super::message::{
    Body, Challenge, Decline, DeclineCode, Header, LONGEST_REASON, Proposal, Refusal, Sealed,
    Welcome, version_mismatch,
};
use super::session::{RECONNECTED, Session};
use super::{Arrival, Enclosure, Engine, Host, Job, Medium, Path, Prepared, Task};
use crate::address::{Identity, WorkerId};
use crate::text::printable;

/// The most proposals that can wait for their links. Those past it are sent again.
const MOST_PENDING: usize = 256;
const WORKER_CLOSED: &str = "that worker has been closed; get the address of one that runs";
const NO_WORKER_YET: &str = "its node has made no worker of that number; check the number";

pub struct PendingProposal {
    pub credentials: Credentials,
    arrival: Arrival,
    proposal: Proposal,
}

impl PendingProposal {
    fn identity(&self) -> Identity {
        Identity { node: self.credentials.node, worker: self.proposal.from_worker }
    }

    /// Our half of the key exchange, if either end wants encryption.
    fn exchange(&self, prepared: &Prepared) -> Result<Option<(Agreement, Vec<u8>)>, String> {
        let terms = &self.proposal.terms;
        let is_wanted = matches!(prepared.medium, Medium::Network { encryption, .. } if encryption || terms.encryption);
        is_wanted.then(|| Exchange::answer(&self.credentials, &terms.exchange)).transpose()
    }
}

impl<H: Host> Engine<H> {
    pub(super) fn answer_opening(
        &mut self,
        sealed: &Sealed<'_>,
        arrival: Arrival,
        enclosure: Enclosure,
    ) {
        let (credentials, body) = match self.prove(sealed) {
            Ok(proven) => proven,
            Err(refusal) => {
                self.counters.add(Counter::ControlUnproven, (refusal == Refusal::Key).into());
                if refusal == Refusal::Version {
                    self.report_version(&sealed.header, arrival.path);
                }
                return self.refuse(&sealed.header, arrival, refusal);
            }
        };
        let is_known = self.connections.get(credentials.key).is_some()
            || self.tombstones.get(credentials.key).is_some();
        match body {
            // A fresh cookie could let this connection's proposal in again after it has ended.
            Some(Body::Hello(_)) if is_known => {}
            Some(Body::Hello(_)) if credentials.by_key => {
                // With no worker yet, the caller keeps trying.
                if let Some(worker) = self.workers.acceptor() {
                    self.challenge(&credentials, arrival, worker);
                }
            }
            Some(Body::Hello(hello)) => {
                self.yield_to(
                    Identity { node: credentials.node, worker: hello.from_worker },
                    hello.to_worker,
                );
                self.challenge(&credentials, arrival, hello.to_worker);
            }
            Some(Body::Proposal(proposal)) => {
                self.consider(PendingProposal { credentials, arrival, proposal }, enclosure);
            }
            _ => self.counters.bump(Counter::ControlMalformed),
        }
    }

    /// Anyone can claim a version, so only the first older caller and the first newer one are named.
    fn report_version(&mut self, header: &Header, path: Path) {
        let is_newer = header.lowest_version > *self.profile.versions.end();
        if !std::mem::replace(&mut self.has_reported_version[usize::from(is_newer)], true) {
            let mismatch = version_mismatch(header, &self.profile.versions);
            self.host.notice(format!("a caller at {path} was refused: it {mismatch}"));
        }
    }

    /// Opens a message without the help of a connection. Its body may yet be malformed.
    pub(super) fn prove(
        &self,
        sealed: &Sealed<'_>,
    ) -> Result<(Credentials, Option<Body>), Refusal> {
        let (header, versions) = (&sealed.header, &self.profile.versions);
        let version = header.highest_version.min(*versions.end());
        if version < header.lowest_version.max(*versions.start()) {
            return Err(Refusal::Version);
        }
        let (key, by_key, name) =
            (Key::of(header), header.by_key, sealed.name().ok_or(Refusal::Key)?);
        let secrets = match by_key {
            true if key.initiator || self.profile.listens => self.keys.secrets(key.initiator, name),
            true => return Err(Refusal::NotListening),
            // An address proves no name.
            false => name.is_empty().then(|| self.profile.secret.clone()).into_iter().collect(),
        };
        let opened = secrets.into_iter().find_map(|secret| Some((sealed.open(&secret)?, secret)));
        let (body, secret) = opened.ok_or(Refusal::Key)?;
        Ok((
            Credentials { key, node: header.sender, by_key, name: name.into(), secret, version },
            body,
        ))
    }

    fn challenge(&mut self, credentials: &Credentials, arrival: Arrival, worker: WorkerId) {
        if !self.workers.has(worker) {
            let (code, reason) = match self.workers.is_yet_to_come(worker) {
                true => (DeclineCode::NoWorkerYet, NO_WORKER_YET),
                false => (DeclineCode::NoWorker, WORKER_CLOSED),
            };
            return self.decline(credentials, arrival, code, reason);
        }
        let cookie = self.cookies.issue(self.now(), credentials.node, credentials.key.connection);
        let offers = self.host.offers(worker, arrival.path, credentials.by_key);
        let challenge = Challenge { worker, cookie, offers: offers.endpoints };
        self.reply(credentials, arrival, &Body::Challenge(challenge), &offers.files);
    }

    fn decline(
        &mut self,
        credentials: &Credentials,
        arrival: Arrival,
        code: DeclineCode,
        reason: &str,
    ) {
        self.counters.bump(Counter::ControlRefusals);
        let decline = Decline { code, reason: printable(reason, LONGEST_REASON) };
        self.reply(credentials, arrival, &Body::Decline(decline), &[]);
    }

    fn consider(&mut self, pending: PendingProposal, enclosure: Enclosure) {
        let PendingProposal { credentials, arrival, proposal } = &pending;
        let key = credentials.key;
        let answer_given = match self.connections.get(key) {
            Some((it, State::Session(session))) => {
                Some((&it.credentials, session.welcome().map(Body::Welcome)))
            }
            Some((it, State::Closing(closing))) => {
                Some((&it.credentials, Some(Body::Goodbye(closing.goodbye))))
            }
            _ => self.tombstones.get(key).map(|(it, goodbye)| (it, Some(Body::Goodbye(*goodbye)))),
        };
        // Under the connection's own secret, which another caller with the same number may not have.
        if let Some((theirs, answer)) = answer_given.map(|(it, answer)| (it.clone(), answer)) {
            return answer.map_or((), |answer| self.reply(&theirs, *arrival, &answer, &[]));
        }
        let has_room = self.pending_proposals.len() < MOST_PENDING;
        if has_room && !self.pending_proposals.contains_key(&key) && self.is_admissible(&pending) {
            let (worker, link, path) = (proposal.to_worker, proposal.link, arrival.path);
            let (task, by_key) = (Task::Accept(proposal.rails.clone()), credentials.by_key);
            self.host.note_proven();
            self.pending_proposals.insert(key, pending);
            self.host.prepare(Job { key, worker, link, by_key, path, enclosure, task });
        }
    }

    /// Whether a proposal is fresh, and outranks whatever else joins the two workers.
    fn is_admissible(&mut self, pending: &PendingProposal) -> bool {
        let PendingProposal { credentials, arrival, proposal } = pending;
        let worker = proposal.to_worker;
        if !self.workers.has(worker)
            || !self.cookies.is_valid(
                self.now(),
                &proposal.cookie,
                credentials.node,
                credentials.key.connection,
            )
        {
            self.challenge(credentials, *arrival, worker);
            return false;
        }
        self.reactivate_by_identity(worker, pending.identity());
        let we_are_lower = Identity { node: self.profile.node, worker } < pending.identity();
        credentials.by_key
            || self.connections.between(worker, pending.identity()).all(|(_, state)| match state {
                State::Attempt(attempt) => !(attempt.has_proposed && we_are_lower),
                State::Session(session) => proposal.terms.serial > session.remote_serial,
                State::Closing(_) => true,
            })
    }

    /// Answers a proposal whose link is ready, or could not be made ready.
    pub(super) fn conclude(&mut self, key: Key, outcome: Result<Prepared, String>) {
        let Some(pending) = self.pending_proposals.remove(&key) else { return };
        // Preparing takes time, and much may have happened in it.
        if !self.is_admissible(&pending) {
            return;
        }
        let outcome = outcome.and_then(|prepared| Ok((pending.exchange(&prepared)?, prepared)));
        let (code, reason) = match outcome.map(|(exchange, it)| self.accept(&pending, it, exchange))
        {
            Ok(Some(())) => return,
            Ok(None) => {
                (DeclineCode::Full, "it has as many peers as it may; raise its max_peers".into())
            }
            Err(reason) => (DeclineCode::Link, reason),
        };
        self.cookies.void(self.now(), pending.credentials.node);
        self.decline(&pending.credentials, pending.arrival, code, &reason);
    }

    /// `None` if the worker has no room for another peer.
    fn accept(
        &mut self,
        pending: &PendingProposal,
        prepared: Prepared,
        exchange: Option<(Agreement, Vec<u8>)>,
    ) -> Option<()> {
        let PendingProposal { credentials, arrival, proposal } = pending;
        let worker = proposal.to_worker;
        let identity = (!credentials.by_key).then(|| pending.identity());
        let rivals = identity.map(|identity| self.connections.keys_between(worker, identity));
        let mut attempts = Vec::new();
        for key in rivals.into_iter().flatten() {
            match self.connections.take(key)? {
                (old, State::Session(_)) => self.end(&old, Cause::Dropped, RECONNECTED, None),
                (old, state @ State::Closing(_)) => self.connections.keep(old, state),
                (own, state @ State::Attempt(_)) => attempts.push((own, state)),
            }
        }
        let peer = self.workers.directory(worker).admit(identity, "");
        let Some(peer) = peer else {
            attempts.into_iter().for_each(|(own, state)| self.connections.keep(own, state));
            return None;
        };

        let mut connection =
            self.new_connection(credentials.clone(), worker, peer, proposal.from_worker);
        connection.heard_on = Some(arrival.path);
        for (own, _) in attempts {
            if own.peer == peer {
                (connection.timeout, connection.watch) = (own.timeout, own.watch);
            } else {
                self.end(&own, Cause::Aborted, "was given up before it connected", None);
            }
        }
        if proposal.watch {
            connection.watch = connection.watch.max(Watch::ThisEnd);
        }
        self.supersede(&connection, proposal.cookie.issued);
        let (agreement, answer) = exchange.unzip();
        let welcome =
            Welcome { terms: self.terms(&connection, &prepared, answer.unwrap_or_default()) };
        let session = Session::new(self.now(), &prepared, &proposal.terms, Some(welcome.clone()));
        // Our worker learns of the peer before the peer can send to it.
        self.establish(connection, session, (prepared, agreement), &welcome.terms, &proposal.terms);
        self.reply(credentials, *arrival, &Body::Welcome(welcome), &[]);
        Some(())
    }
}
