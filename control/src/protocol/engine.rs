//! The calls of the control thread. Each finds its connection, and leaves the rules to that state's module.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use spinwire_dataplane::base::{Cause, Counters, NEVER, Nanos, Peer, Vitals};

use super::closing::Closing;
use super::connection::{Connection, Key, State, Watch};
use super::context::Context;
use super::initiator::{self, negotiation};
use super::message::{CloseReason, Goodbye};
use super::responder::Responder;
use super::{
    Attention, Directory, Enclosure, Host, Prepared, Profile, closing, dormancy, failures, inbound,
    session,
};
use crate::Error;
use crate::address::WorkerId;
use crate::key::{Keyring, Secret};
use crate::text::list;

pub struct Engine<H> {
    pub cx: Context<H>,
    pub(super) responder: Responder,
}

impl<H: Host + 'static> Engine<H> {
    /// The clock whose readings [`wake`](Self::wake) is given starts now, at zero.
    pub fn new(profile: Profile, host: H, counters: Counters, seed: &[u8]) -> Self {
        Self { cx: Context::new(profile, host, counters, seed), responder: Responder::default() }
    }

    /// Running time, which leaves out this process's pauses.
    pub fn now(&self) -> Nanos {
        self.cx.now()
    }

    /// Starts a round of work. Deliver what has arrived next, and then call [`expire`](Self::expire).
    pub fn wake(&mut self, reading: Nanos) {
        self.cx.time.advance(reading, self.shortest_timeout() / 8);
    }

    /// Ends a round of work. Returns how long to sleep, given the caller's own next deadline.
    pub fn rest(&mut self, deadline: Nanos) -> Option<Nanos> {
        let alarm = self.cx.connections.next_timer().min(deadline);
        self.cx.time.set_alarm(alarm);
        (alarm != NEVER).then(|| alarm.saturating_sub(self.cx.now()))
    }

    /// The shortest timeout in use at either end of any connection, up to a second.
    pub fn shortest_timeout(&self) -> Nanos {
        self.cx.shortest_timeout.timeout(self.cx.now())
    }

    pub fn peer_timeout(&self) -> Nanos {
        self.cx.profile.peer_timeout
    }

    /// Whether every connection has ended, and every goodbye been said.
    pub fn is_quiet(&self) -> bool {
        self.cx.connections.is_empty()
    }

    pub fn attach(&mut self, worker: WorkerId, directory: Arc<Mutex<Directory>>) {
        self.cx.workers.add(worker, directory);
    }

    pub fn accept_on(&mut self, worker: WorkerId) {
        self.cx.workers.accept_on(worker);
    }

    pub fn set_attention(&mut self, worker: WorkerId, attention: Attention) {
        self.cx.workers.set_attention(worker, attention);
    }

    /// Takes up the node's keys, and ends the connections that have none left. Returns whether they have
    /// changed.
    pub fn set_keys(&mut self, ring: Keyring) -> bool {
        if !self.cx.keys.replace(ring) {
            return false;
        }
        // Their initiators repeat them.
        self.responder.forget_those_by_key();
        for key in self.cx.connections.made_by_key() {
            let Some((mut connection, mut state)) = self.cx.connections.take(key) else { continue };
            let credentials = &mut connection.credentials;
            let has_key = match &mut state {
                State::Session(session) => {
                    connection.timer = self.cx.time.now();
                    session
                        .key_proofs
                        .as_mut()
                        .is_none_or(|it| it.renew(&self.cx.keys, credentials))
                }
                State::Attempt(attempt) if attempt.answered => {
                    self.cx.keys.secrets_of(credentials).contains(&credentials.secret)
                }
                State::Attempt(_) | State::Closing(_) => true,
            };
            if has_key {
                self.cx.connections.keep(connection, state);
            } else {
                let text = failures::no_key_left(self.cx.keys.source());
                self.cx.end(&connection, Cause::Refused, &text, None);
                closing::await_release(&mut self.cx, connection, CloseReason::KeyDropped);
            }
        }
        true
    }

    pub fn set_leaving(&mut self, worker: WorkerId) {
        self.cx.workers.set_leaving(worker);
    }

    /// Runs the timers that are due.
    pub fn expire(&mut self) {
        while let Some(connection) = self.cx.connections.take_due(self.cx.now()) {
            self.drive(connection);
        }
    }

    /// Does what a connection's state calls for now, and sets its timer.
    fn drive(&mut self, (connection, state): (Connection, State)) {
        match state {
            State::Attempt(attempt) => initiator::advance(&mut self.cx, connection, attempt),
            State::Session(session) => session::check(&mut self.cx, connection, session),
            State::Closing(closing) => closing::repeat(&mut self.cx, connection, closing),
        }
    }

    /// Takes any datagram. `source` is `None` for one from the Unix socket.
    pub fn receive(&mut self, source: Option<SocketAddr>, datagram: &[u8], enclosure: Enclosure) {
        inbound::receive(&mut self.cx, &mut self.responder, source, datagram, enclosure);
    }

    /// Takes the start of a datagram of ours that drew an ICMP "port unreachable" from `to`.
    pub fn port_unreachable(&mut self, to: SocketAddr, quoted: &[u8]) {
        inbound::port_unreachable(&mut self.cx, to, quoted);
    }

    /// Makes contact with a peer that is known by its address, unless that has been done.
    pub fn contact(&mut self, worker: WorkerId, peer: Peer) {
        initiator::contact(&mut self.cx, worker, peer);
    }

    /// Makes contact with whichever node listens at one of `endpoints`, under the name of a credential
    /// or the empty one.
    pub fn dial(
        &mut self,
        worker: WorkerId,
        peer: Peer,
        endpoints: Vec<SocketAddr>,
        credential: (&str, Secret),
    ) {
        initiator::dial(&mut self.cx, worker, peer, endpoints, credential);
    }

    /// The outcome of a [`Job`](super::Job).
    pub fn prepared(&mut self, key: Key, outcome: Result<Prepared, String>) {
        if key.initiator {
            negotiation::propose(&mut self.cx, key, outcome)
        } else {
            self.responder.conclude(&mut self.cx, key, outcome)
        }
    }

    /// The worker has forgotten `peer`.
    pub fn release(&mut self, worker: WorkerId, peer: Peer, cause: Cause, handled: u64) {
        if !self.cx.workers.has(worker) {
            return;
        }
        dormancy::reactivate(&mut self.cx, worker, peer);
        self.cx.workers.directory(worker).release(peer);
        if let Some((connection, state)) = self.cx.connections.take_peer(worker, peer) {
            closing::leave(
                &mut self.cx,
                connection,
                state,
                Goodbye { reason: cause.into(), handled: Some(handled) },
            );
        }
    }

    /// Says goodbye to the peers that a worker leaves behind.
    pub fn detach(&mut self, worker: WorkerId) {
        dormancy::reactivate_all(&mut self.cx, worker);
        for key in self.cx.connections.of_worker(worker) {
            match self.cx.connections.take(key) {
                Some((connection, state @ State::Closing(Closing { tries: 1.., .. }))) => {
                    self.cx.connections.keep(connection, state);
                }
                Some((connection, state)) => {
                    closing::leave(
                        &mut self.cx,
                        connection,
                        state,
                        Goodbye { reason: CloseReason::Closed, handled: None },
                    );
                }
                None => {}
            }
        }
        self.cx.workers.remove(worker);
    }

    /// Whether any goodbye is still being repeated.
    pub fn is_saying_goodbye(&self) -> bool {
        self.cx.connections.is_any_closing()
    }

    /// The worker has packed `peer` away.
    pub fn dormant(&mut self, worker: WorkerId, peer: Peer) {
        match self.cx.connections.take_peer(worker, peer) {
            Some((connection, State::Session(mut session))) => {
                session.worker_packed();
                dormancy::pack_or_keep(&mut self.cx, connection, session);
            }
            Some((connection, state)) => self.cx.connections.keep(connection, state),
            None => {}
        }
    }

    /// The worker uses `peer` again, over `link`.
    pub fn awake(&mut self, worker: WorkerId, peer: Peer, vitals: Arc<Vitals>, link: String) {
        let Some((connection, mut state)) = (self.cx.connections.take_peer(worker, peer))
            .or_else(|| dormancy::unpack(&mut self.cx, worker, peer))
        else {
            return;
        };
        if let State::Session(session) = &mut state {
            vitals.set_watched(connection.watch != Watch::Nobody);
            session.worker_unpacked(vitals, link);
        }
        self.cx.connections.keep(connection, state);
    }

    /// Has a call that is yet to be answered also try `endpoints`.
    pub fn dial_also(&mut self, worker: WorkerId, peer: Peer, mut endpoints: Vec<SocketAddr>) {
        let Some((mut connection, state)) = self.cx.connections.take_peer(worker, peer) else {
            return;
        };
        if matches!(&state, State::Attempt(attempt) if !attempt.answered) {
            endpoints.retain(|it| !connection.endpoints.contains(it));
            connection.endpoints.extend(endpoints);
        }
        self.cx.connections.keep(connection, state);
    }

    /// Makes the handle for a call to `endpoints`.
    pub fn admit_call(
        &mut self,
        worker: WorkerId,
        endpoints: &[SocketAddr],
    ) -> Result<Peer, Error> {
        let mut directory = self.cx.workers.directory_if_open(worker).ok_or(Error::Stopped)?;
        let peer = directory.admit(None, &list(endpoints));
        peer.ok_or(Error::TooManyPeers { limit: directory.limit() })
    }

    /// What is to be said of a call, if nothing has answered it so far.
    pub fn silence_of(&mut self, worker: WorkerId, peer: Peer) -> Option<String> {
        let (connection, state) = self.cx.connections.take_peer(worker, peer)?;
        let text = match &state {
            State::Attempt(it) if !it.answered => Some(it.silence(&connection, &self.cx.profile)),
            _ => None,
        };
        self.cx.connections.keep(connection, state);
        text
    }

    /// Makes contact now, and has both ends watch the connection.
    pub fn connect(&mut self, worker: WorkerId, peer: Peer) {
        self.adjust(worker, peer, |connection| connection.watch = Watch::BothEnds);
    }

    /// Makes contact now, and watches the connection under `timeout`.
    pub fn set_timeout(&mut self, worker: WorkerId, peer: Peer, timeout: Nanos) {
        self.adjust(worker, peer, |connection| {
            (connection.timeout, connection.is_timeout_chosen) = (timeout, true);
            connection.watch = connection.watch.max(Watch::ThisEnd);
        });
    }

    fn adjust(&mut self, worker: WorkerId, peer: Peer, change: impl FnOnce(&mut Connection)) {
        initiator::contact(&mut self.cx, worker, peer);
        dormancy::reactivate(&mut self.cx, worker, peer);
        let Some((mut connection, mut state)) = self.cx.connections.take_peer(worker, peer) else {
            return;
        };
        let before = (connection.timeout, connection.watch);
        change(&mut connection);
        if before != (connection.timeout, connection.watch) {
            match &mut state {
                State::Session(session) => {
                    session.health.restart(self.cx.now());
                    connection.timer = self.cx.now();
                }
                State::Attempt(_) => {
                    connection.timer =
                        connection.timer.min(self.cx.now() + connection.timeout / 16);
                }
                State::Closing(_) => {}
            }
        }
        self.cx.connections.keep(connection, state);
    }
}
