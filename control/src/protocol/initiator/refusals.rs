//! The ways in which an attempt is turned down, and when each is believed.

use spinwire_dataplane::base::Cause;

use super::{Attempt, Stage, negotiation};
use crate::key::MOST_KEYS;
use crate::protocol::connection::{Connection, State};
use crate::protocol::context::Context;
use crate::protocol::message::{
    Decline, DeclineCode, Header, LONGEST_REASON, Refusal, version_mismatch,
};
use crate::protocol::{Path, failures};
use crate::text::printable;

/// A message that was damaged on its way is refused too, so a few refusals prove nothing. This is enough
/// to try each key twice.
const REFUSALS_TO_BELIEVE: usize = 2 * MOST_KEYS;

pub fn declined(
    cx: &mut Context,
    connection: Connection,
    mut attempt: Box<Attempt>,
    decline: &Decline,
) {
    let reason = printable(&decline.reason, LONGEST_REASON);
    match (decline.code, &attempt.stage) {
        (DeclineCode::Link, Stage::Proposing(proposal, ..)) => {
            let link = proposal.link;
            negotiation::try_next_link(
                cx,
                connection,
                attempt,
                link,
                format!("at the peer, {reason}"),
            );
        }
        (DeclineCode::Link, _) => cx.connections.keep(connection, State::Attempt(attempt)),
        (DeclineCode::NoWorker, _) => {
            cx.end(&connection, cause_of_absence(cx), &format!("refused: {reason}"), None);
        }
        (DeclineCode::NoWorkerYet, _) => {
            attempt.awaits_worker = Some(reason);
            cx.connections.keep(connection, State::Attempt(attempt));
        }
        (DeclineCode::Full, _) => {
            cx.end(&connection, Cause::Refused, &format!("refused: {reason}"), None);
        }
    }
}

pub fn refused(
    cx: &mut Context,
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
    if attempt.answered && cx.profile.fail_on_timeout
        || refusal == Refusal::NoConnection
        || refusal == Refusal::WrongNode && !only_strangers
    {
        return cx.connections.keep(connection, State::Attempt(attempt));
    } else if attempt.refusals + 1 < REFUSALS_TO_BELIEVE {
        attempt.refusals += 1;
        return super::advance(cx, connection, attempt);
    }
    let (cause, text) = match refusal {
        Refusal::WrongNode | Refusal::NoConnection => (Cause::Restarted, failures::replaced(path)),
        Refusal::Version => (Cause::Refused, version_mismatch(header, &cx.profile.versions)),
        Refusal::NotListening => (Cause::Refused, failures::NOT_LISTENING.into()),
        Refusal::Key => {
            (Cause::Refused, failures::wrong_key(&connection.credentials, cx.keys.source()))
        }
    };
    cx.end(&connection, cause, &text, None);
}

/// Where silence ends nothing, `Dead` means "known to be gone", and covers every way to learn it.
pub(super) fn cause_of_absence(cx: &Context) -> Cause {
    if cx.profile.fail_on_timeout { Cause::Refused } else { Cause::Dead }
}

/// The peer is gone if that is where it had answered, or if no address is left that could be its.
pub fn found_port_closed(
    cx: &mut Context,
    connection: Connection,
    mut attempt: Box<Attempt>,
    path: Path,
) {
    if !attempt.closed_ports.contains(&path) && connection.paths(true).any(|it| it == path) {
        attempt.closed_ports.push(path);
    }
    let is_ruled_out = |it| attempt.closed_ports.contains(&it) || attempt.strangers.contains(&it);
    // One that is dialled may not have started yet.
    let is_gone = connection.heard_on == Some(path)
        || !connection.credentials.by_key && connection.paths(true).all(is_ruled_out);
    if is_gone {
        return super::give_up(
            cx,
            connection,
            &attempt,
            Cause::Dead,
            &failures::port_closed(Some(path)),
        );
    }
    cx.connections.keep(connection, State::Attempt(attempt));
}
