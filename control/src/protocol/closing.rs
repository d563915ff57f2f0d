//! How connections end: saying goodbye, hearing it, and remembering the dead.

use std::collections::{HashMap, VecDeque};

use rustix::io::Errno;
use spinwire_dataplane::base::{Cause, MILLISECOND, Nanos};

use super::connection::{Connection, Credentials, Key, State};
use super::context::Context;
use super::message::{Body, CloseReason, Goodbye};
use super::{Delivery, Path};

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
    pub tries: u32,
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

/// Holds a goodbye back for a moment, as the worker's release says how much it handled.
pub fn await_release(cx: &mut Context, mut connection: Connection, reason: CloseReason) {
    let goodbye = Goodbye { reason, handled: None };
    connection.timer = cx.now() + LINGER;
    let closing = Closing { goodbye, waits_until: 0, until: connection.timer, tries: 0 };
    cx.connections.keep(connection, State::Closing(closing));
}

pub fn leave(cx: &mut Context, connection: Connection, state: State, mut goodbye: Goodbye) {
    match state {
        State::Attempt(attempt) if !attempt.has_proposed => return,
        State::Closing(verdict) => goodbye.reason = verdict.goodbye.reason,
        State::Attempt(_) | State::Session(_) => {}
    }
    cx.cookies.void(cx.now(), connection.credentials.node);
    // The dead are told once. If they come back, their tombstone answers.
    let linger = if goodbye.reason == CloseReason::Dead { 0 } else { LINGER };
    let now = cx.now();
    let waits_until = if goodbye.reason == CloseReason::Closed { now + LONGEST_HOLD_UP } else { 0 };
    let closing = Closing { goodbye, waits_until, until: now + linger, tries: 0 };
    repeat(cx, connection, closing);
}

pub fn repeat(cx: &mut Context, mut connection: Connection, mut closing: Closing) {
    let goodbye = Body::Goodbye(closing.goodbye);
    let is_held_up = match cx.transmit(&connection, closing.tries > 0, &goodbye, &[]) {
        Delivery::Absent => return,
        // A Unix socket loses nothing that it has taken, and a repeat would crowd others out.
        Delivery::Sent if connection.heard_on.is_some_and(Path::is_local) => return,
        Delivery::Failed(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM) => true,
        _ => cx.connections.closing(connection.credentials.node) >= MOST_UNANSWERED,
    };
    let (now, mut longest_backoff) = (cx.now(), LONGEST_BACKOFF);
    if is_held_up && now < closing.waits_until {
        (closing.until, longest_backoff) = (now + LINGER, HELD_UP_BACKOFF);
    }
    if now >= closing.until {
        return cx.tombstones.add(now, connection.credentials, closing.goodbye);
    }
    connection.timer = now + cx.random.backoff(closing.tries, longest_backoff);
    closing.tries += 1;
    cx.connections.keep(connection, State::Closing(closing));
}

/// No goodbye waits for room at a port that is closed. ICMP errors are rationed, so one must
/// do for all.
pub fn found_port_closed(cx: &mut Context, connection: Connection, closing: Closing, path: Path) {
    let is_news = closing.waits_until != 0 && connection.heard_on == Some(path);
    cx.connections.keep(connection, State::Closing(closing));
    if is_news {
        let keys = Vec::from_iter(cx.connections.heard_on(path).map(|(it, _)| it.credentials.key));
        for key in keys {
            let Some((connection, mut state)) = cx.connections.take(key) else { continue };
            if let State::Closing(closing) = &mut state {
                closing.waits_until = 0;
            }
            cx.connections.keep(connection, state);
        }
    }
}

pub fn hear_goodbye(cx: &mut Context, connection: Connection, state: State, goodbye: Goodbye) {
    let link = match &state {
        State::Closing(_) => return,
        State::Session(session) => &session.link,
        State::Attempt(_) => "its link",
    };
    let (cause, text) = match goodbye.reason {
        CloseReason::Closed => (Cause::Closed, "closed the connection".into()),
        CloseReason::Aborted => (Cause::Dropped, "aborted the connection; connect again".into()),
        CloseReason::Dead => (Cause::Dropped, DECLARED_DEAD.into()),
        CloseReason::Protocol => (Cause::Dropped, BROKE_PROTOCOL.into()),
        CloseReason::KeyDropped => {
            let text = format!(
                "no longer accepts the key from {}; get the new key, and connect again",
                cx.keys.source()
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
    cx.end(&connection, cause, &text, goodbye.handled);
}

const DECLARED_DEAD: &str = "declared this end dead, after hearing nothing from it for its peer \
                             timeout; connect again, and raise its peer_timeout if this recurs";
const BROKE_PROTOCOL: &str = "dropped the connection, as this end sent something that it does not \
                              accept; check that both ends have the same limits and release";
