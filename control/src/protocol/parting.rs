//! How connections end: telling the worker, saying goodbye, and remembering the dead.

use std::collections::{HashMap, VecDeque};

use rustix::io::Errno;
use spinwire_dataplane::base::{Cause, Counter, MILLISECOND, Nanos, Peer, new_failure};
use spinwire_dataplane::worker::Command;

use super::connection::{Connection, Key, Line, State};
use super::message::{Body, Goodbye, Parting, Refusal, Sealed};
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
pub struct Leaving {
    pub goodbye: Goodbye,
    /// Until when full socket buffers put `until` off. Zero if they do not.
    waits_until: Nanos,
    until: Nanos,
    tries: u32,
}

/// The last words of connections whose peers never showed that they had heard them.
#[derive(Default)]
pub struct Tombstones {
    by_key: HashMap<Key, (Line, Goodbye)>,
    oldest_first: VecDeque<(Nanos, Key)>,
}

impl Tombstones {
    fn add(&mut self, now: Nanos, line: Line, goodbye: Goodbye) {
        while self.oldest_first.len() >= LASTING_TOMBSTONES
            && self.oldest_first[0].0 + LONGEST_GOODBYE < now
        {
            self.oldest_first.pop_front().map(|(_, oldest)| self.by_key.remove(&oldest));
        }
        self.oldest_first.push_back((now, line.key));
        self.by_key.insert(line.key, (line, goodbye));
    }

    pub fn get(&self, key: Key) -> Option<&(Line, Goodbye)> {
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
            let mut directory = self.directory(worker);
            directory.end(peer);
            new_failure(cause, format!("{} {text}", directory.describe(peer)))
        };
        self.cookies.void(self.now(), connection.line.node);
        if cause != Cause::Closed {
            self.counters.bump(Counter::PeersFailed);
        }
        self.host.post(worker, Command::Ended { peer, failure, handled });
    }

    /// Holds a goodbye back for a moment, as the worker's release says how much it handled.
    pub(super) fn await_release(&mut self, mut connection: Connection, reason: Parting) {
        let goodbye = Goodbye { reason, handled: None };
        connection.timer = self.now() + LINGER;
        let leaving = Leaving { goodbye, waits_until: 0, until: connection.timer, tries: 0 };
        self.connections.keep(connection, State::Leaving(leaving));
    }

    /// The worker has forgotten `peer`.
    pub fn release(&mut self, worker: WorkerId, peer: Peer, cause: Cause, handled: u64) {
        if !self.workers.contains_key(&worker) {
            return;
        }
        self.rouse(worker, peer);
        self.directory(worker).release(peer);
        if let Some((connection, state)) = self.connections.take_peer(worker, peer) {
            self.leave(connection, state, Goodbye { reason: cause.into(), handled: Some(handled) });
        }
    }

    /// Says goodbye to the peers that a worker leaves behind.
    pub fn detach(&mut self, worker: WorkerId) {
        self.rouse_all(worker);
        for key in self.connections.of_worker(worker) {
            match self.connections.take(key) {
                Some((connection, state @ State::Leaving(Leaving { tries: 1.., .. }))) => {
                    self.connections.keep(connection, state);
                }
                Some((connection, state)) => {
                    self.leave(
                        connection,
                        state,
                        Goodbye { reason: Parting::Closed, handled: None },
                    );
                }
                None => {}
            }
        }
        self.workers.remove(&worker);
        self.highest_closed = self.highest_closed.max(Some(worker));
    }

    fn leave(&mut self, connection: Connection, state: State, mut goodbye: Goodbye) {
        match state {
            State::Attempt(attempt) if !attempt.has_proposed => return,
            State::Leaving(verdict) => goodbye.reason = verdict.goodbye.reason,
            State::Attempt(_) | State::Session(_) => {}
        }
        self.cookies.void(self.now(), connection.line.node);
        // The dead are told once. If they come back, their tombstone answers.
        let linger = if goodbye.reason == Parting::Dead { 0 } else { LINGER };
        let now = self.now();
        let waits_until = if goodbye.reason == Parting::Closed { now + LONGEST_HOLD_UP } else { 0 };
        let leaving = Leaving { goodbye, waits_until, until: now + linger, tries: 0 };
        self.repeat_goodbye(connection, leaving);
    }

    pub(super) fn repeat_goodbye(&mut self, mut connection: Connection, mut leaving: Leaving) {
        let goodbye = Body::Goodbye(leaving.goodbye);
        let is_held_up = match self.transmit(&connection, leaving.tries > 0, &goodbye, &[]) {
            Delivery::Absent => return,
            // A Unix socket loses nothing that it has taken, and a repeat would crowd others out.
            Delivery::Sent if connection.heard_on.is_some_and(Path::is_local) => return,
            Delivery::Failed(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => true,
            _ => self.connections.leaving(connection.line.node) >= MOST_UNANSWERED,
        };
        let (now, mut longest_backoff) = (self.now(), LONGEST_BACKOFF);
        if is_held_up && now < leaving.waits_until {
            (leaving.until, longest_backoff) = (now + LINGER, HELD_UP_BACKOFF);
        }
        if now >= leaving.until {
            return self.tombstones.add(now, connection.line, leaving.goodbye);
        }
        connection.timer = now + self.chance.backoff(leaving.tries, longest_backoff);
        leaving.tries += 1;
        self.connections.keep(connection, State::Leaving(leaving));
    }

    /// No goodbye waits for room at a port that is closed. ICMP errors are rationed, so one must
    /// do for all.
    pub(super) fn goodbye_found_port_closed(
        &mut self,
        connection: Connection,
        leaving: Leaving,
        path: Path,
    ) {
        let is_news = leaving.waits_until != 0 && connection.heard_on == Some(path);
        self.connections.keep(connection, State::Leaving(leaving));
        if is_news {
            let keys = Vec::from_iter(self.connections.heard_on(path).map(|(it, _)| it.line.key));
            for key in keys {
                let Some((connection, mut state)) = self.connections.take(key) else { continue };
                if let State::Leaving(leaving) = &mut state {
                    leaving.waits_until = 0;
                }
                self.connections.keep(connection, state);
            }
        }
    }

    /// Whether any goodbye is still being repeated.
    pub fn is_saying_goodbye(&self) -> bool {
        self.connections.is_any_leaving()
    }

    pub(super) fn hear_goodbye(&mut self, connection: Connection, state: State, goodbye: Goodbye) {
        let link = match &state {
            State::Leaving(_) => return,
            State::Session(session) => &session.link,
            State::Attempt(_) => "its link",
        };
        let (cause, text) = match goodbye.reason {
            Parting::Closed => (Cause::Closed, "closed the connection".into()),
            Parting::Aborted => (Cause::Dropped, "aborted the connection; connect again".into()),
            Parting::Dead => (Cause::Dropped, DECLARED_DEAD.into()),
            Parting::Protocol => (Cause::Dropped, BROKE_PROTOCOL.into()),
            Parting::Unreachable => {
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
    pub(super) fn answer_for_the_dead(&mut self, sealed: &Sealed<'_>, arrival: Arrival) {
        let key = Key::of(&sealed.header);
        if let Some((line, goodbye)) = self.tombstones.get(key).cloned()
            && let Some(Body::Ping(_) | Body::Pong(_) | Body::Welcome(_)) = self.open(sealed, &line)
        {
            return self.reply(&line, arrival, &Body::Goodbye(goodbye), &[]);
        }
        // The initiator has left while our end of the link was being prepared.
        if let Some(line) = self.applicants.get(&key).map(|applicant| &applicant.line)
            && let Some(Body::Goodbye(_)) = self.open(sealed, line)
        {
            self.cookies.void(self.time.now(), line.node);
            self.applicants.remove(&key);
        }
        self.refuse(&sealed.header, arrival, Refusal::NoConnection);
    }
}

const DECLARED_DEAD: &str = "declared this end dead, after hearing nothing from it for its peer \
                             timeout; connect again, and raise its peer_timeout if this recurs";
const BROKE_PROTOCOL: &str = "dropped the connection, as this end sent something that it does not \
                              accept; check that both ends have the same limits and release";
