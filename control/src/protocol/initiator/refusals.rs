//! The ways in which an attempt is turned down, and when each is believed.

use spinwire_dataplane::base::Cause;

use super::{Attempt, Stage};
use crate::key::MOST_KEYS;
use crate::protocol::connection::{Connection, State};
use crate::protocol::message::{
    Decline, DeclineCode, Header, LONGEST_REASON, Refusal, version_mismatch,
};
use crate::protocol::session::port_closed;
use crate::protocol::{Engine, Host, Path, failures};
use crate::text::printable;

/// A message that was damaged on its way is refused too, so a few refusals prove nothing. This is enough
/// to try each key twice.
const REFUSALS_TO_BELIEVE: usize = 2 * MOST_KEYS;

impl<H: Host> Engine<H> {
    pub(in crate::protocol) fn declined(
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

    pub(in crate::protocol) fn attempt_refused(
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
    pub(super) fn cause_of_absence(&self) -> Cause {
        if self.profile.fail_on_timeout { Cause::Refused } else { Cause::Dead }
    }

    /// The peer is gone if that is where it had answered, or if no address is left that could be its.
    pub(in crate::protocol) fn attempt_found_port_closed(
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
}
