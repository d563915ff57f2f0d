//! The end that is contacted. It keeps nothing until a proposal proves the secret and is fresh.

use std::collections::HashMap;

use spinwire_dataplane::base::{Cause, Counter};

use super::connection::{Credentials, Key, State, Watch};
use super::context::{Arrival, Context};
use super::exchange::{Agreement, Exchange};
use super::failures::RECONNECTED;
use super::message::{
    Body, Challenge, Decline, DeclineCode, Header, LONGEST_REASON, Proposal, Refusal, Sealed,
    Welcome, version_mismatch,
};
use super::session::Session;
use super::{Enclosure, Job, Medium, Path, Prepared, Task, dormancy, establish, initiator};
use crate::address::{Identity, WorkerId};
use crate::text::printable;

/// The most proposals that can wait for their links. Those past it are sent again.
const MOST_PENDING: usize = 256;
const WORKER_CLOSED: &str = "that worker has been closed; get the address of one that runs";
const NO_WORKER_YET: &str = "its node has made no worker of that number; check the number";

#[derive(Default)]
pub struct Responder {
    /// Proposals whose links are being prepared.
    pending_proposals: HashMap<Key, PendingProposal>,
    /// Whether a caller of an older version has had its notice, and one of a newer.
    has_reported_version: [bool; 2],
}

struct PendingProposal {
    credentials: Credentials,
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

impl Responder {
    #[cfg(test)]
    pub fn is_empty(&self) -> bool {
        self.pending_proposals.is_empty()
    }

    pub fn forget_those_by_key(&mut self) {
        self.pending_proposals.retain(|_, pending| !pending.credentials.by_key);
    }

    /// Forgets a proposal if `sealed` says that its initiator has left while its link was being prepared.
    pub fn hear_withdrawal(&mut self, cx: &mut Context, sealed: &Sealed<'_>) {
        let key = Key::of(&sealed.header);
        if let Some(PendingProposal { credentials, .. }) = self.pending_proposals.get(&key)
            && let Some((Body::Goodbye(_), _)) = cx.open(sealed, credentials)
        {
            cx.cookies.void(cx.now(), credentials.node);
            self.pending_proposals.remove(&key);
        }
    }

    pub fn answer_opening(
        &mut self,
        cx: &mut Context,
        sealed: &Sealed<'_>,
        arrival: Arrival,
        enclosure: Enclosure,
    ) {
        let (credentials, body) = match cx.prove(sealed) {
            Ok(proven) => proven,
            Err(refusal) => {
                cx.counters.add(Counter::ControlUnproven, (refusal == Refusal::Key).into());
                if refusal == Refusal::Version {
                    self.report_version(cx, &sealed.header, arrival.path);
                }
                return cx.refuse(&sealed.header, arrival, refusal);
            }
        };
        let is_known = cx.connections.get(credentials.key).is_some()
            || cx.tombstones.get(credentials.key).is_some();
        match body {
            // A fresh cookie could let this connection's proposal in again after it has ended.
            Some(Body::Hello(_)) if is_known => {}
            Some(Body::Hello(_)) if credentials.by_key => {
                // With no worker yet, the caller keeps trying.
                if let Some(worker) = cx.workers.acceptor() {
                    challenge(cx, &credentials, arrival, worker);
                }
            }
            Some(Body::Hello(hello)) => {
                initiator::yield_to(
                    cx,
                    Identity { node: credentials.node, worker: hello.from_worker },
                    hello.to_worker,
                );
                challenge(cx, &credentials, arrival, hello.to_worker);
            }
            Some(Body::Proposal(proposal)) => {
                self.consider(cx, PendingProposal { credentials, arrival, proposal }, enclosure);
            }
            _ => cx.counters.bump(Counter::ControlMalformed),
        }
    }

    /// Anyone can claim a version, so only the first older caller and the first newer one are named.
    fn report_version(&mut self, cx: &mut Context, header: &Header, path: Path) {
        let is_newer = header.lowest_version > *cx.profile.versions.end();
        if !std::mem::replace(&mut self.has_reported_version[usize::from(is_newer)], true) {
            let mismatch = version_mismatch(header, &cx.profile.versions);
            cx.host.notice(format!("a caller at {path} was refused: it {mismatch}"));
        }
    }

    fn consider(&mut self, cx: &mut Context, pending: PendingProposal, enclosure: Enclosure) {
        let PendingProposal { credentials, arrival, proposal } = &pending;
        let key = credentials.key;
        let answer_given = match cx.connections.get(key) {
            Some((it, State::Session(session))) => {
                Some((&it.credentials, session.welcome().map(Body::Welcome)))
            }
            Some((it, State::Closing(closing))) => {
                Some((&it.credentials, Some(Body::Goodbye(closing.goodbye))))
            }
            _ => cx.tombstones.get(key).map(|(it, goodbye)| (it, Some(Body::Goodbye(*goodbye)))),
        };
        // Under the connection's own secret, which another caller with the same number may not have.
        if let Some((theirs, answer)) = answer_given.map(|(it, answer)| (it.clone(), answer)) {
            return answer.map_or((), |answer| cx.reply(&theirs, *arrival, &answer, &[]));
        }
        let has_room = self.pending_proposals.len() < MOST_PENDING;
        if has_room && !self.pending_proposals.contains_key(&key) && is_admissible(cx, &pending) {
            let (worker, link, path) = (proposal.to_worker, proposal.link, arrival.path);
            let (task, by_key) = (Task::Accept(proposal.rails.clone()), credentials.by_key);
            cx.host.note_proven();
            self.pending_proposals.insert(key, pending);
            cx.host.prepare(Job { key, worker, link, by_key, path, enclosure, task });
        }
    }

    /// Answers a proposal whose link is ready, or could not be made ready.
    pub fn conclude(&mut self, cx: &mut Context, key: Key, outcome: Result<Prepared, String>) {
        let Some(pending) = self.pending_proposals.remove(&key) else { return };
        // Preparing takes time, and much may have happened in it.
        if !is_admissible(cx, &pending) {
            return;
        }
        let outcome = outcome.and_then(|prepared| Ok((pending.exchange(&prepared)?, prepared)));
        let (code, reason) = match outcome.map(|(exchange, it)| accept(cx, &pending, it, exchange))
        {
            Ok(Some(())) => return,
            Ok(None) => {
                (DeclineCode::Full, "it has as many peers as it may; raise its max_peers".into())
            }
            Err(reason) => (DeclineCode::Link, reason),
        };
        cx.cookies.void(cx.now(), pending.credentials.node);
        decline(cx, &pending.credentials, pending.arrival, code, &reason);
    }
}

fn challenge(cx: &mut Context, credentials: &Credentials, arrival: Arrival, worker: WorkerId) {
    if !cx.workers.has(worker) {
        let (code, reason) = match cx.workers.is_yet_to_come(worker) {
            true => (DeclineCode::NoWorkerYet, NO_WORKER_YET),
            false => (DeclineCode::NoWorker, WORKER_CLOSED),
        };
        return decline(cx, credentials, arrival, code, reason);
    }
    let cookie = cx.cookies.issue(cx.now(), credentials.node, credentials.key.connection);
    let offers = cx.host.offers(worker, arrival.path, credentials.by_key);
    let challenge = Challenge { worker, cookie, offers: offers.endpoints };
    cx.reply(credentials, arrival, &Body::Challenge(challenge), &offers.files);
}

fn decline(
    cx: &mut Context,
    credentials: &Credentials,
    arrival: Arrival,
    code: DeclineCode,
    reason: &str,
) {
    cx.counters.bump(Counter::ControlRefusals);
    let decline = Decline { code, reason: printable(reason, LONGEST_REASON) };
    cx.reply(credentials, arrival, &Body::Decline(decline), &[]);
}

/// Whether a proposal is fresh, and outranks whatever else joins the two workers.
fn is_admissible(cx: &mut Context, pending: &PendingProposal) -> bool {
    let PendingProposal { credentials, arrival, proposal } = pending;
    let worker = proposal.to_worker;
    if !cx.workers.has(worker)
        || !cx.cookies.is_valid(
            cx.now(),
            &proposal.cookie,
            credentials.node,
            credentials.key.connection,
        )
    {
        challenge(cx, credentials, *arrival, worker);
        return false;
    }
    dormancy::reactivate_by_identity(cx, worker, pending.identity());
    let we_are_lower = Identity { node: cx.profile.node, worker } < pending.identity();
    credentials.by_key
        || cx.connections.between(worker, pending.identity()).all(|(_, state)| match state {
            State::Attempt(attempt) => !(attempt.has_proposed && we_are_lower),
            State::Session(session) => proposal.terms.serial > session.remote_serial,
            State::Closing(_) => true,
        })
}

/// `None` if the worker has no room for another peer.
fn accept(
    cx: &mut Context,
    pending: &PendingProposal,
    prepared: Prepared,
    exchange: Option<(Agreement, Vec<u8>)>,
) -> Option<()> {
    let PendingProposal { credentials, arrival, proposal } = pending;
    let worker = proposal.to_worker;
    let identity = (!credentials.by_key).then(|| pending.identity());
    let rivals = identity.map(|identity| cx.connections.keys_between(worker, identity));
    let mut attempts = Vec::new();
    for key in rivals.into_iter().flatten() {
        match cx.connections.take(key)? {
            (old, State::Session(_)) => cx.end(&old, Cause::Dropped, RECONNECTED, None),
            (old, state @ State::Closing(_)) => cx.connections.keep(old, state),
            (own, state @ State::Attempt(_)) => attempts.push((own, state)),
        }
    }
    let peer = cx.workers.directory(worker).admit(identity, "");
    let Some(peer) = peer else {
        attempts.into_iter().for_each(|(own, state)| cx.connections.keep(own, state));
        return None;
    };

    let mut connection = cx.new_connection(credentials.clone(), worker, peer, proposal.from_worker);
    connection.heard_on = Some(arrival.path);
    for (own, _) in attempts {
        if own.peer == peer {
            (connection.timeout, connection.watch) = (own.timeout, own.watch);
        } else {
            cx.end(&own, Cause::Aborted, "was given up before it connected", None);
        }
    }
    if proposal.watch {
        connection.watch = connection.watch.max(Watch::ThisEnd);
    }
    establish::supersede(cx, &connection, proposal.cookie.issued);
    let (agreement, answer) = exchange.unzip();
    let welcome =
        Welcome { terms: establish::terms(cx, &connection, &prepared, answer.unwrap_or_default()) };
    let session = Session::new(cx.now(), &prepared, &proposal.terms, Some(welcome.clone()));
    // Our worker learns of the peer before the peer can send to it.
    establish::establish(
        cx,
        connection,
        session,
        (prepared, agreement),
        &welcome.terms,
        &proposal.terms,
    );
    cx.reply(credentials, *arrival, &Body::Welcome(welcome), &[]);
    Some(())
}
