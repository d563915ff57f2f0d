//! How connections end: telling the worker, saying goodbye, and remembering the dead.

use std::collections::{HashMap, VecDeque};

use rustix::io::Errno;
use spinwire_dataplane::base::{Cause, Counter, MILLISECOND, Nanos, Peer, new_failure};
use spinwire_dataplane::worker::Command;

use super::connection::{Connection, Credentials, Key, State};
use super::health::Sign;
use super::message::{Body, CloseReason, Goodbye, Refusal, Sealed};
use super::session::{FORGOTTEN, RESTARTED};
use super::{Arrival, Delivery, Engine, Host, Path};
use crate::address::WorkerId;

/// How long a goodbye is repeated once nothing holds it up.
const LINGER: Nanos = 300 * MILLISECOND;
const LONGEST_BACKOFF: Nanos = 20 * MILLISECOND;
/// How long full socket buffers may hold an orderly goodbye up, and the backoff meanwhile.
const LONGEST_HOLD_UP: Nanos = 10_000 * MILLISECOND;
const HELD_UP_BACKOFF: Nanos = 100 * MILLISECOND;
pub const LONGEST_GOODBYE: Nanos = LONGEST_HOLD_UP + LINGER + HELD_UP_BACKOFF;
/// With more unanswered goodbyes to one node, its socket buffer may be dropping them.
const MOST_UNANSWERED: usize = 32;
/// So many tombstones are kept at any age, and further ones for [`LONGEST_GOODBYE`].
const LASTING_TOMBSTONES: usize = 1024;

#[derive(Clone, Copy)]
pub struct Closing {
    pub goodbye: Goodbye,
    /// Until when full socket buffers put `until` off. Zero if they do not.
    waits_until: Nanos,
    until: Nanos,
    tries: u32,
}

/// The last words of connections whose peers never showed that they had heard them.
#[derive(Default)]
pub struct Tombstones {
    by_key: HashMap<Key, (Credentials, Goodbye)>,
    oldest_first: VecDeque<(Nanos, Key)>,
}

impl Tombstones {
    fn add(&mut self, now: Nanos, credentials: Credentials, goodbye: Goodbye) {
        while self.oldest_first.len() >= LASTING_TOMBSTONES
            && self.oldest_first[0].0 + LONGEST_GOODBYE < now
        {
            self.oldest_first.pop_front().map(|(_, oldest)| self.by_key.remove(&oldest));
        }
        self.oldest_first.push_back((now, credentials.key));
        self.by_key.insert(credentials.key, (credentials, goodbye));
    }

    pub fn get(&self, key: Key) -> Option<&(Credentials, Goodbye)> {
        self.by_key.get(&key)
    }
}

impl<H: Host> Engine<H> {
    /// Tells the worker that a connection is over. `text` follows the peer's name.
    pub(super) fn end(
        &mut self,
        connection: &Connection,
        cause: Cause,
        text: &str,
        handled: Option<u64>,
    ) {
        let Connection { worker, peer, .. } = *connection;
        let failure = {
            let mut directory = self.workers.directory(worker);
            directory.end(peer);
            new_failure(cause, format!("{} {text}", directory.describe(peer)))
        };
        self.cookies.void(self.now(), connection.credentials.node);
        if cause != Cause::Closed {
            self.counters.bump(Counter::PeersFailed);
        }
        self.host.post(worker, Command::Ended { peer, failure, handled });
    }

    /// Holds a goodbye back for a moment, as the worker's release says how much it handled.
    pub(super) fn await_release(&mut self, mut connection: Connection, reason: CloseReason) {
        let goodbye = Goodbye { reason, handled: None };
        connection.timer = self.now() + LINGER;
        let closing = Closing { goodbye, waits_until: 0, until: connection.timer, tries: 0 };
        self.connections.keep(connection, State::Closing(closing));
    }

    /// The worker has forgotten `peer`.
    pub fn release(&mut self, worker: WorkerId, peer: Peer, cause: Cause, handled: u64) {
        if !self.workers.has(worker) {
            return;
        }
        self.reactivate(worker, peer);
        self.workers.directory(worker).release(peer);
        if let Some((connection, state)) = self.connections.take_peer(worker, peer) {
            self.leave(connection, state, Goodbye { reason: cause.into(), handled: Some(handled) });
        }
    }

    /// Says goodbye to the peers that a worker leaves behind.
    pub fn detach(&mut self, worker: WorkerId) {
        self.reactivate_all(worker);
        for key in self.connections.of_worker(worker) {
            match self.connections.take(key) {
                Some((connection, state @ State::Closing(Closing { tries: 1.., .. }))) => {
                    self.connections.keep(connection, state);
                }
                Some((connection, state)) => {
                    self.leave(
                        connection,
                        state,
                        Goodbye { reason: CloseReason::Closed, handled: None },
                    );
                }
                None => {}
            }
        }
        self.workers.remove(worker);
    }

    fn leave(&mut self, connection: Connection, state: State, mut goodbye: Goodbye) {
        match state {
            State::Attempt(attempt) if !attempt.has_proposed => return,
            State::Closing(verdict) => goodbye.reason = verdict.goodbye.reason,
            State::Attempt(_) | State::Session(_) => {}
        }
        self.cookies.void(self.now(), connection.credentials.node);
        // The dead are told once. If they come back, their tombstone answers.
        let linger = if goodbye.reason == CloseReason::Dead { 0 } else { LINGER };
        let now = self.now();
        let waits_until =
            if goodbye.reason == CloseReason::Closed { now + LONGEST_HOLD_UP } else { 0 };
        let closing = Closing { goodbye, waits_until, until: now + linger, tries: 0 };
        self.repeat_goodbye(connection, closing);
    }

    pub(super) fn repeat_goodbye(&mut self, mut connection: Connection, mut closing: Closing) {
        let goodbye = Body::Goodbye(closing.goodbye);
        let is_held_up = match self.transmit(&connection, closing.tries > 0, &goodbye, &[]) {
            Delivery::Absent => return,
            // A Unix socket loses nothing that it has taken, and a repeat would crowd others out.
            Delivery::Sent if connection.heard_on.is_some_and(Path::is_local) => return,
            Delivery::Failed(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => true,
            _ => self.connections.closing(connection.credentials.node) >= MOST_UNANSWERED,
        };
        let (now, mut longest_backoff) = (self.now(), LONGEST_BACKOFF);
        if is_held_up && now < closing.waits_until {
            (closing.until, longest_backoff) = (now + LINGER, HELD_UP_BACKOFF);
        }
        if now >= closing.until {
            return self.tombstones.add(now, connection.credentials, closing.goodbye);
        }
        connection.timer = now + self.random.backoff(closing.tries, longest_backoff);
        closing.tries += 1;
        self.connections.keep(connection, State::Closing(closing));
    }

    /// No goodbye waits for room at a port that is closed. ICMP errors are rationed, so one must
    /// do for all.
    pub(super) fn goodbye_found_port_closed(
        &mut self,
        connection: Connection,
        closing: Closing,
        path: Path,
    ) {
        let is_news = closing.waits_until != 0 && connection.heard_on == Some(path);
        self.connections.keep(connection, State::Closing(closing));
        if is_news {
            let keys =
                Vec::from_iter(self.connections.heard_on(path).map(|(it, _)| it.credentials.key));
            for key in keys {
                let Some((connection, mut state)) = self.connections.take(key) else { continue };
                if let State::Closing(closing) = &mut state {
                    closing.waits_until = 0;
                }
                self.connections.keep(connection, state);
            }
        }
    }

    /// Whether any goodbye is still being repeated.
    pub fn is_saying_goodbye(&self) -> bool {
        self.connections.is_any_closing()
    }

    pub(super) fn hear_goodbye(&mut self, connection: Connection, state: State, goodbye: Goodbye) {
        let link = match &state {
            State::Closing(_) => return,
            State::Session(session) => &session.link,
            State::Attempt(_) => "its link",
        };
        let (cause, text) = match goodbye.reason {
            CloseReason::Closed => (Cause::Closed, "closed the connection".into()),
            CloseReason::Aborted => {
                (Cause::Dropped, "aborted the connection; connect again".into())
            }
            CloseReason::Dead => (Cause::Dropped, DECLARED_DEAD.into()),
            CloseReason::Protocol => (Cause::Dropped, BROKE_PROTOCOL.into()),
            CloseReason::KeyDropped => {
                let text = format!(
                    "no longer accepts the key from {}; get the new key, and connect again",
                    self.keys.source()
                );
                (Cause::Refused, text)
            }
            CloseReason::Unreachable => {
                let text = format!(
                    "found this end unreachable over {link}: heartbeats pass, but its data is not \
                     acknowledged; check routes, firewalls and the mtu setting"
                );
                (Cause::Unreachable, text)
            }
        };
        self.end(&connection, cause, &text, goodbye.handled);
    }

    /// Answers a message for a connection that we do not have.
    pub(super) fn answer_unknown_connection(&mut self, sealed: &Sealed<'_>, arrival: Arrival) {
        let key = Key::of(&sealed.header);
        if let Some((credentials, goodbye)) = self.tombstones.get(key).cloned()
            && let Some((Body::Ping(_) | Body::Pong(_) | Body::Welcome(_), _)) =
                self.open(sealed, &credentials)
        {
            return self.reply(&credentials, arrival, &Body::Goodbye(goodbye), &[]);
        }
        // The initiator has left while our end of the link was being prepared.
        if let Some(credentials) =
            self.pending_proposals.get(&key).map(|pending| &pending.credentials)
            && let Some((Body::Goodbye(_), _)) = self.open(sealed, credentials)
        {
            self.cookies.void(self.time.now(), credentials.node);
            self.pending_proposals.remove(&key);
        }
        self.disown(sealed, arrival, Refusal::NoConnection);
    }

    /// Says that a message is for no connection of ours: with proof if it is a heartbeat and we can.
    pub(super) fn disown(&mut self, sealed: &Sealed<'_>, arrival: Arrival, refusal: Refusal) {
        match self.prove(sealed) {
            Ok((credentials, Some(Body::Ping(_)))) => {
                self.reply(&credentials, arrival, &Body::Reset(self.profile.locator), &[])
            }
            _ => self.refuse(&sealed.header, arrival, refusal),
        }
    }

    pub(super) fn on_reset(&mut self, sealed: &Sealed<'_>, path: Path) {
        let key = Key::of(&sealed.header);
        let opened = self.connections.credentials(key).and_then(|it| self.open(sealed, it));
        let Some((Body::Reset(locator), _)) = opened else { return };
        let Some((connection, mut state)) = self.connections.take(key) else { return };
        if let State::Session(session) = &mut state {
            if sealed.header.sender == connection.credentials.node {
                return self.end(&connection, Cause::Dropped, FORGOTTEN, None);
            } else if connection.heard_on == Some(path) {
                // Anyone can carry a ping to a node elsewhere that has our key.
                if locator.endpoints().eq(connection.endpoints.iter().copied()) {
                    return self.end(&connection, Cause::Restarted, RESTARTED, None);
                }
                session.health.note_sign(self.now(), Sign::Stranger);
            }
        }
        self.connections.keep(connection, state);
    }
}

const DECLARED_DEAD: &str = "declared this end dead, after hearing nothing from it for its peer \
                             timeout; connect again, and raise its peer_timeout if this recurs";
const BROKE_PROTOCOL: &str = "dropped the connection, as this end sent something that it does not \
                              accept; check that both ends have the same limits and release";
