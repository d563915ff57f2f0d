//! Finds a publisher by its name, for a subscriber that calls it by unicast.
//!
//! While nothing answers, the name is looked up again and each of its addresses has a turn.

use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{MILLISECOND, Nanos};

use crate::names::HostPort;
use crate::notices::Notices;
use crate::sync::{lock, without_signals};

/// An answer must come within the turn of the address that gave it, so turns double with each round.
const FIRST_TURN: Nanos = 100 * MILLISECOND;
const LONGEST_TURN: Nanos = 1600 * MILLISECOND;

pub struct Lookup {
    name: HostPort,
    notices: Notices,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    addresses: Vec<SocketAddr>,
    /// The turns since an answer last came, and when this one ends.
    turns: usize,
    turn_ends: Nanos,
    /// Whether there has been a call since the last look-up began.
    is_wanted: bool,
    is_running: bool,
}

impl Lookup {
    pub fn new(name: HostPort, notices: Notices) -> Arc<Self> {
        let this = Self { name, notices, state: Mutex::default() };
        this.look_up();
        this.into()
    }

    fn look_up(&self) {
        let found = self.name.to_socket_addrs().inspect_err(|error| {
            let name = &self.name.0;
            self.notices
                .add(format!("{name:?} cannot be found, so a subscriber keeps looking: {error}"));
        });
        let mut state = lock(&self.state);
        if let Ok(found) = found {
            // Those that stay keep their order, which a name server may shuffle.
            let mut found = Vec::from_iter(found);
            state.addresses.retain(|it| found.contains(it));
            found.retain(|it| !state.addresses.contains(it));
            state.addresses.extend(found);
        }
        state.is_running = false;
    }

    pub fn addresses(&self) -> Vec<SocketAddr> {
        lock(&self.state).addresses.clone()
    }

    /// The address whose turn it is. A polling core calls this, so it never waits.
    pub fn next(&self, now: Nanos, has_answer: bool) -> Option<SocketAddr> {
        let mut state = self.state.try_lock().ok()?;
        state.is_wanted |= !has_answer;
        if let count @ 1.. = state.addresses.len()
            && now >= state.turn_ends
            && !has_answer
        {
            // After a time without calls, the one that answered last goes first.
            if state.turn_ends == 0 || now >= state.turn_ends + LONGEST_TURN {
                state.turns = 0;
            } else {
                state.turns += 1;
                state.addresses.rotate_left(1);
            }
            state.turn_ends = now + LONGEST_TURN.min(FIRST_TURN << (state.turns / count).min(8));
        }
        state.addresses.first().copied()
    }

    /// A name server may take many seconds, so each look-up has a thread that nobody waits for.
    pub fn refresh(self: &Arc<Self>) {
        let mut state = lock(&self.state);
        if !state.is_running && std::mem::take(&mut state.is_wanted) {
            let (this, thread) =
                (self.clone(), std::thread::Builder::new().name("spinwire-name".into()));
            state.is_running = without_signals(|| thread.spawn(move || this.look_up())).is_ok();
        }
    }
}
