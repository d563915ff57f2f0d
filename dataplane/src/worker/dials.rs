//! The worker's side of the dials that the control thread makes. The program hears of a connection of
//! theirs only once it is up.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::session::Session;
use super::{Core, lifecycle};
use crate::base::{Cause, Control, Dial, Failure, Peer, Request, new_failure};
use crate::protocol::Event;

struct State {
    redials: bool,
    /// Its connection, from the handshake to the `Down`.
    peer: Option<Peer>,
}

#[derive(Default)]
pub struct Dials(HashMap<Dial, State>);

impl Dials {
    pub fn add(&mut self, redials: bool) -> Dial {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        let dial = Dial::from_bits(NEXT.fetch_add(1, Relaxed));
        self.0.insert(dial, State { redials, peer: None });
        dial
    }

    fn remove(&mut self, dial: Dial, control: &dyn Control) -> Option<State> {
        self.0.remove(&dial).inspect(|_| control.request(Request::StopDial { dial }))
    }

    /// The connection that `dial` made has ended.
    pub(super) fn on_down(
        &mut self,
        dial: Dial,
        was_up: bool,
        failure: &Failure,
        control: &dyn Control,
    ) {
        match self.0.get_mut(&dial) {
            Some(state) if state.redials || !was_up => {
                state.peer = None;
                control
                    .request(Request::Redial { dial, failure: (!was_up).then(|| failure.clone()) });
            }
            _ => _ = self.remove(dial, control),
        }
    }

    pub(super) fn stop_all(&mut self, control: &dyn Control) {
        self.0.drain().for_each(|(dial, _)| control.request(Request::StopDial { dial }));
    }
}

impl Core {
    /// Ends a dial, and its connection unless that is up.
    pub fn stop_dial(&mut self, dial: Dial) {
        if let Some(State { peer: Some(peer), .. }) = self.dials.remove(dial, &*self.cx.io.control)
            && self.peers.session(peer).is_some_and(|session| !session.is_up)
        {
            self.abort_unwanted(peer);
        }
    }

    /// For a connection that the program ends on purpose, and so does not want back.
    pub fn stop_dial_of(&mut self, peer: Peer) {
        let live = self.peers.session(peer).filter(|session| session.ending.is_none());
        if let Some((dial, _)) = live.and_then(|session| session.dial) {
            self.dials.remove(dial, &*self.cx.io.control);
        }
    }

    /// Takes back the `Down` of a peer that never came up, and whose handle the program was not given.
    pub fn withdraw_down(&mut self, peer: Peer) {
        if self.status(peer).was_up {
            return;
        }
        match self.peers.session(peer).and_then(|session| session.ending.as_mut()) {
            Some(ending) if !ending.is_announced => ending.is_announced = true,
            _ => self.cx.events.withdraw_down(peer),
        }
    }

    pub(super) fn on_dialled(&mut self, peer: Peer, dial: Dial, address: usize) {
        self.peers.know(peer);
        let Some(session) = self.peers.open(peer, || Session::new(peer)) else { return };
        session.dial = Some((dial, address));
        match self.dials.0.get_mut(&dial) {
            Some(state) => state.peer = Some(peer),
            None => self.abort_unwanted(peer),
        }
    }

    pub(super) fn on_dial_failed(&mut self, dial: Dial, failure: Failure, is_final: bool) {
        if self.dials.0.contains_key(&dial) {
            self.cx.announce(Event::DialFailed { dial, failure, is_final });
        }
        if is_final {
            self.dials.0.remove(&dial);
        }
    }

    fn abort_unwanted(&mut self, peer: Peer) {
        lifecycle::end(self, peer, new_failure(Cause::Aborted, "its dial was stopped"), None, true);
    }
}
