//! From the challenge to the welcome: choosing a link, having it prepared, and proposing it.

use spinwire_dataplane::base::Cause;

use super::{Attempt, Stage, shm_offer};
use crate::protocol::connection::{Connection, Key, State, Watch};
use crate::protocol::context::Context;
use crate::protocol::exchange::Exchange;
use crate::protocol::failures::{self, OTHER_HOST, OTHER_NAMESPACE, why_not};
use crate::protocol::message::{Challenge, Endpoint, Header, LinkCode, Proposal, Welcome};
use crate::protocol::session::Session;
use crate::protocol::{Enclosure, Job, Medium, Path, Prepared, Task, establish};

pub fn challenged(
    cx: &mut Context,
    mut connection: Connection,
    mut attempt: Box<Attempt>,
    header: &Header,
    challenge: Challenge,
    (path, enclosure): (Path, Enclosure),
) {
    match &mut attempt.stage {
        Stage::Greeting if attempt.yields_until.is_some_and(|until| cx.now() < until) => {}
        Stage::Greeting if connection.heard_on.is_some_and(Path::is_local) && !path.is_local() => {}
        Stage::Greeting if cx.profile.versions.contains(&header.highest_version) => {
            connection.credentials.node = header.sender;
            connection.credentials.version = header.highest_version;
            connection.remote_worker = challenge.worker;
            connection.heard_on = Some(path);
            attempt.answered = true;
            return choose_link(cx, connection, attempt, challenge, (path, enclosure));
        }
        Stage::Preparing(_, cookie) if challenge.cookie.issued > cookie.issued => {
            *cookie = challenge.cookie;
        }
        Stage::Proposing(proposal, ..) if challenge.cookie.issued > proposal.cookie.issued => {
            proposal.cookie = challenge.cookie;
            return super::advance(cx, connection, attempt);
        }
        _ => {}
    }
    cx.connections.keep(connection, State::Attempt(attempt));
}

fn choose_link(
    cx: &mut Context,
    mut connection: Connection,
    mut attempt: Box<Attempt>,
    Challenge { cookie, offers: theirs, .. }: Challenge,
    (path, enclosure): (Path, Enclosure),
) {
    let ours = cx.host.offers(connection.worker, path, connection.credentials.by_key).endpoints;
    let is_fresh = |attempt: &Attempt, link| attempt.spent.iter().all(|(it, _)| *it != link);
    if let (Some(here), Some(there)) = (shm_offer(&ours), shm_offer(&theirs))
        && !path.is_local()
        && is_fresh(&attempt, LinkCode::SHM)
    {
        if here == there && !attempt.not_local {
            connection.heard_on = Some(Path::Local(connection.credentials.node));
            return super::advance(cx, connection, attempt);
        }
        let reason = if here == there { OTHER_NAMESPACE } else { OTHER_HOST };
        attempt.spent.push((LinkCode::SHM, reason.into()));
    }
    let has = |offers: &[Endpoint], link| offers.iter().any(|offer| offer.link == link);
    let mut links = LinkCode::ALL.into_iter().map(|(link, _)| link);
    let Some(link) = links.find(|&it| has(&ours, it) && has(&theirs, it) && is_fresh(&attempt, it))
    else {
        let text = failures::no_common_link(&theirs, &ours, &attempt.spent);
        return super::give_up(cx, connection, &attempt, Cause::Refused, &text);
    };
    let addresses = theirs.into_iter().filter(|it| it.link == link).map(|it| it.address);
    prepare(cx, &connection, link, (path, enclosure), Task::Propose(addresses.collect()));
    attempt.stage = Stage::Preparing(link, cookie);
    super::advance(cx, connection, attempt);
}

pub(super) fn prepare(
    cx: &mut Context,
    connection: &Connection,
    link: LinkCode,
    via: (Path, Enclosure),
    task: Task,
) {
    let (key, worker, (path, enclosure)) = (connection.credentials.key, connection.worker, via);
    let by_key = connection.credentials.by_key;
    cx.host.prepare(Job { key, worker, link, by_key, path, enclosure, task });
}

pub fn propose(cx: &mut Context, key: Key, outcome: Result<Prepared, String>) {
    let Some((connection, state)) = cx.connections.take(key) else { return };
    let State::Attempt(mut attempt) = state else {
        return cx.connections.keep(connection, state);
    };
    let Stage::Preparing(link, cookie) = attempt.stage else {
        return cx.connections.keep(connection, State::Attempt(attempt));
    };
    if super::is_to_itself(cx, &connection) {
        return establish::loop_back(cx, &connection, outcome);
    }
    // The responder may want encryption, even if we do not.
    let with_exchange = |prepared: Prepared| {
        let is_network = matches!(prepared.medium, Medium::Network { .. });
        Ok((is_network.then(|| Exchange::start(&connection.credentials)).transpose()?, prepared))
    };
    match outcome.and_then(with_exchange) {
        Err(reason) => try_next_link(cx, connection, attempt, link, reason),
        Ok((started, prepared)) => {
            let (exchange, first) = started.unzip();
            cx.serial += 1;
            let proposal = Proposal {
                from_worker: connection.worker,
                to_worker: connection.remote_worker,
                cookie,
                watch: connection.watch == Watch::BothEnds,
                link,
                terms: establish::terms(cx, &connection, &prepared, first.unwrap_or_default()),
                rails: prepared.rails.clone(),
            };
            attempt.stage = Stage::Proposing(proposal.into(), prepared, exchange);
            (attempt.has_proposed, attempt.tries) = (true, 0);
            super::advance(cx, connection, attempt);
        }
    }
}

/// Starts again under a new number, so that no answer about the old link can be mistaken.
pub(super) fn try_next_link(
    cx: &mut Context,
    mut connection: Connection,
    mut attempt: Box<Attempt>,
    link: LinkCode,
    reason: String,
) {
    attempt.spent.push((link, reason));
    (attempt.stage, attempt.tries) = (Stage::Greeting, 0);
    connection.credentials.key.connection = cx.random.number();
    super::advance(cx, connection, attempt);
}

pub fn welcomed(
    cx: &mut Context,
    mut connection: Connection,
    mut attempt: Box<Attempt>,
    welcome: Welcome,
    path: Path,
) {
    let (proposal, prepared, exchange) = match std::mem::take(&mut attempt.stage) {
        Stage::Proposing(proposal, prepared, exchange) => (proposal, prepared, exchange),
        stage => {
            attempt.stage = stage;
            return cx.connections.keep(connection, State::Attempt(attempt));
        }
    };
    let wanted = exchange.filter(|_| proposal.terms.encryption || welcome.terms.encryption);
    let agreement = match wanted.map(|mut it| it.finish(&welcome.terms.exchange)).transpose() {
        Ok(agreement) => agreement,
        Err(reason) => {
            let text = failures::bad_exchange(&reason);
            return super::give_up(cx, connection, &attempt, Cause::Refused, &text);
        }
    };
    for spent in attempt.spent.iter().filter(|(_, reason)| reason != OTHER_HOST) {
        cx.host.notice(format!(
            "a peer is reached by {}, because {}",
            proposal.link,
            why_not(spent)
        ));
    }
    connection.heard_on = Some(path);
    establish::supersede(cx, &connection, attempt.started);
    let session = Session::new(cx.now(), &prepared, &welcome.terms, None);
    establish::establish(
        cx,
        connection,
        session,
        (prepared, agreement),
        &proposal.terms,
        &welcome.terms,
    );
}
