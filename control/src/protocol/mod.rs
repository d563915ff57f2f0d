//! Connection setup and liveness, as state machines without I/O.
//!
//! Time and datagrams go into an [`Engine`]; datagrams and commands come out through its [`Host`].
//! `docs/connections.md` describes the protocol.

mod closing;
mod connection;
mod cookies;
mod data_path;
mod directory;
mod dormancy;
mod exchange;
mod failures;
mod health;
mod host;
mod initiator;
mod keys;
pub mod message;
mod responder;
mod session;
#[cfg(test)]
mod simulation;
mod timing;
mod workers;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::sync::{Arc, Mutex};

pub use closing::LONGEST_GOODBYE;
use closing::Tombstones;
pub use connection::Key;
use connection::{Connection, Connections, Credentials, State};
use cookies::Cookies;
pub use directory::Directory;
pub use health::Attention;
use health::Sign;
pub use host::{Delivery, Enclosure, File, Host, Job, Medium, Offers, Path, Prepared, Task};
use keys::Keys;
use message::{Body, CloseReason, Header, Refusal, Sealed};
use responder::PendingProposal;
use spinwire_dataplane::base::{Cause, Counter, Counters, NEVER, Nanos};
use timing::{Random, RunningTime, ShortestTimeout};
use workers::Workers;

use crate::address::{Locator, NodeId, WorkerId};
use crate::key::{KeyLog, Keyring, Secret};

/// Who a node is, and what it accepts.
pub struct Profile {
    pub node: NodeId,
    pub name: String,
    pub locator: Locator,
    pub secret: Secret,
    /// Whether it accepts contact by key.
    pub listens: bool,
    pub key_log: KeyLog,
    pub versions: RangeInclusive<u8>,
    pub peer_timeout: Nanos,
    /// If not, the timeout only paces heartbeats, and a connection ends on evidence alone.
    pub fail_on_timeout: bool,
    /// Whether the user has set either of those two.
    pub is_timeout_chosen: bool,
}

pub struct Engine<H> {
    pub host: H,
    profile: Profile,
    keys: Keys,
    counters: Counters,
    time: RunningTime,
    shortest_timeout: ShortestTimeout,
    random: Random,
    cookies: Cookies,
    workers: Workers,
    connections: Connections,
    /// Proposals whose links are being prepared.
    pending_proposals: HashMap<Key, PendingProposal>,
    tombstones: Tombstones,
    /// The serial of our latest proposal.
    serial: u64,
    /// No dormant connection has sent a later ping, so one that wakes counts on from here.
    dormant_pings: u64,
    /// Whether a caller of an older version has had its notice, and one of a newer.
    has_reported_version: [bool; 2],
}

/// How a datagram came, and so how to answer it.
#[derive(Clone, Copy)]
struct Arrival {
    path: Path,
    len: usize,
}

impl<H: Host> Engine<H> {
    /// The clock whose readings [`wake`](Self::wake) is given starts now, at zero.
    pub fn new(profile: Profile, host: H, counters: Counters, seed: &[u8]) -> Self {
        let mut random = Random::new(seed);
        Self {
            host,
            profile,
            keys: Keys::default(),
            counters,
            time: RunningTime::new(),
            shortest_timeout: ShortestTimeout::new(),
            cookies: Cookies::new(Secret::new(&random.bytes::<32>())),
            random,
            workers: Workers::default(),
            connections: Connections::default(),
            pending_proposals: HashMap::new(),
            tombstones: Tombstones::default(),
            serial: 0,
            dormant_pings: 0,
            has_reported_version: [false; 2],
        }
    }

    /// Running time, which leaves out this process's pauses.
    pub fn now(&self) -> Nanos {
        self.time.now()
    }

    /// Starts a round of work. Deliver what has arrived next, and then call [`expire`](Self::expire).
    pub fn wake(&mut self, reading: Nanos) {
        self.time.advance(reading, self.shortest_timeout() / 8);
    }

    /// Ends a round of work. Returns how long to sleep, given the caller's own next deadline.
    pub fn rest(&mut self, deadline: Nanos) -> Option<Nanos> {
        let alarm = self.connections.next_timer().min(deadline);
        self.time.set_alarm(alarm);
        (alarm != NEVER).then(|| alarm.saturating_sub(self.now()))
    }

    /// The shortest timeout in use at either end of any connection, up to a second.
    pub fn shortest_timeout(&self) -> Nanos {
        self.shortest_timeout.timeout(self.now())
    }

    pub fn peer_timeout(&self) -> Nanos {
        self.profile.peer_timeout
    }

    /// Whether every connection has ended, and every goodbye been said.
    pub fn is_quiet(&self) -> bool {
        self.connections.is_empty()
    }

    pub fn attach(&mut self, worker: WorkerId, directory: Arc<Mutex<Directory>>) {
        self.workers.add(worker, directory);
    }

    pub fn accept_on(&mut self, worker: WorkerId) {
        self.workers.accept_on(worker);
    }

    pub fn set_attention(&mut self, worker: WorkerId, attention: Attention) {
        self.workers.set_attention(worker, attention);
    }

    /// Takes up the node's keys, and ends the connections that have none left. Returns whether they have
    /// changed.
    pub fn set_keys(&mut self, ring: Keyring) -> bool {
        if !self.keys.replace(ring) {
            return false;
        }
        // Their initiators repeat them.
        self.pending_proposals.retain(|_, pending| !pending.credentials.by_key);
        for key in self.connections.made_by_key() {
            let Some((mut connection, mut state)) = self.connections.take(key) else { continue };
            let credentials = &mut connection.credentials;
            let has_key = match &mut state {
                State::Session(session) => {
                    connection.timer = self.time.now();
                    session.key_proofs.as_mut().is_none_or(|it| it.renew(&self.keys, credentials))
                }
                State::Attempt(attempt) if attempt.answered => {
                    self.keys.secrets_of(credentials).contains(&credentials.secret)
                }
                State::Attempt(_) | State::Closing(_) => true,
            };
            if has_key {
                self.connections.keep(connection, state);
            } else {
                let text = failures::no_key_left(self.keys.source());
                self.end(&connection, Cause::Refused, &text, None);
                self.await_release(connection, CloseReason::KeyDropped);
            }
        }
        true
    }

    pub fn set_leaving(&mut self, worker: WorkerId) {
        self.workers.set_leaving(worker);
    }

    /// Runs the timers that are due.
    pub fn expire(&mut self) {
        while let Some(connection) = self.connections.take_due(self.now()) {
            self.drive(connection);
        }
    }

    /// Does what a connection's state calls for now, and sets its timer.
    fn drive(&mut self, (connection, state): (Connection, State)) {
        match state {
            State::Attempt(attempt) => self.advance_attempt(connection, attempt),
            State::Session(session) => self.check(connection, session),
            State::Closing(closing) => self.repeat_goodbye(connection, closing),
        }
    }

    /// The outcome of a [`Job`].
    pub fn prepared(&mut self, key: Key, outcome: Result<Prepared, String>) {
        if key.initiator { self.propose(key, outcome) } else { self.conclude(key, outcome) }
    }

    /// Takes any datagram. `source` is `None` for one from the Unix socket.
    pub fn receive(&mut self, source: Option<SocketAddr>, datagram: &[u8], enclosure: Enclosure) {
        self.time.step();
        let sealed = Sealed::parse(datagram).filter(|it| it.header.local == source.is_none());
        let Some(sealed) = sealed else { return self.counters.bump(Counter::ControlMalformed) };
        let header = sealed.header;
        let path = source.map_or(Path::Local(header.sender), Path::Ip);
        let arrival = Arrival { path, len: datagram.len() };
        let for_any_listener = header.by_key && header.receiver == NodeId::ANY;
        self.reactivate_by_key(Key::of(&header));

        if sealed.is_refusal() {
            self.refused(&sealed, path);
        } else if sealed.is_reset() {
            self.on_reset(&sealed, path);
        } else if sealed.is_locate() {
            self.on_locate(&sealed, path);
        } else if header.receiver != self.profile.node && !for_any_listener {
            self.disown(&sealed, arrival, Refusal::WrongNode);
        } else if sealed.is_opening() {
            self.answer_opening(&sealed, arrival, enclosure);
        } else if let Some(credentials) = self.connections.credentials(Key::of(&header)) {
            if let Some((body, secret)) = self.open(&sealed, credentials) {
                self.dispatch(&header, (body, secret), arrival, enclosure);
            }
        } else {
            self.answer_unknown_connection(&sealed, arrival);
        }
    }

    /// The body of a message and its secret, if it proves to be from the other end.
    fn open(&self, sealed: &Sealed<'_>, credentials: &Credentials) -> Option<(Body, Secret)> {
        let from_peer = [sealed.header.sender, NodeId::ANY].contains(&credentials.node);
        let opened = self.keys.open(sealed, credentials);
        let Some((body, secret)) = opened.filter(|_| from_peer || sealed.is_reset()) else {
            self.counters.bump(Counter::ControlUnproven);
            return None;
        };
        self.counters.add(Counter::ControlMalformed, body.is_none().into());
        Some((body?, secret))
    }

    fn dispatch(
        &mut self,
        header: &Header,
        (body, secret): (Body, Secret),
        arrival: Arrival,
        enclosure: Enclosure,
    ) {
        let Some((mut connection, state)) = self.connections.take(Key::of(header)) else { return };
        match (state, body) {
            (state, Body::Goodbye(goodbye)) => {
                if !arrival.path.is_local() {
                    self.refuse(header, arrival, Refusal::NoConnection);
                }
                self.hear_goodbye(connection, state, goodbye);
            }
            (State::Attempt(attempt), Body::Challenge(challenge)) => {
                if !attempt.answered {
                    connection.credentials.secret = secret;
                }
                self.challenged(connection, attempt, header, challenge, (arrival.path, enclosure));
            }
            (State::Attempt(attempt), Body::Welcome(welcome)) => {
                self.welcomed(connection, attempt, welcome, arrival.path);
            }
            (State::Attempt(attempt), Body::Decline(decline)) => {
                self.declined(connection, attempt, &decline);
            }
            (State::Session(session), Body::Ping(heartbeat)) => {
                self.pinged(connection, session, &heartbeat, arrival);
            }
            (State::Session(session), Body::Pong(heartbeat)) => {
                self.ponged(connection, session, &heartbeat, arrival.path);
            }
            (State::Closing(closing), Body::Ping(_) | Body::Welcome(_)) => {
                self.reply(&connection.credentials, arrival, &Body::Goodbye(closing.goodbye), &[]);
                self.connections.keep(connection, State::Closing(closing));
            }
            (state, _) => self.connections.keep(connection, state),
        }
    }

    /// A refusal has no tag. That it repeats the connection's random number shows only that it comes
    /// from someone who saw our message.
    fn refused(&mut self, sealed: &Sealed<'_>, path: Path) {
        let Some(refusal) = sealed.refusal() else { return };
        let Some((connection, mut state)) = self.connections.take(Key::of(&sealed.header)) else {
            return;
        };
        match state {
            // The right node says so only of a message that was damaged on its way.
            _ if refusal == Refusal::WrongNode
                && sealed.header.sender == connection.credentials.node =>
            {
                self.connections.keep(connection, state);
            }
            State::Attempt(attempt) => {
                self.attempt_refused(connection, attempt, &sealed.header, refusal, path);
            }
            State::Session(ref mut session) if connection.is_unknown_to_peer(refusal, path) => {
                let sign =
                    if refusal == Refusal::WrongNode { Sign::Stranger } else { Sign::Forgotten };
                session.health.note_sign(self.now(), sign);
                self.connections.keep(connection, state);
            }
            State::Closing(_) if connection.is_unknown_to_peer(refusal, path) => {}
            state => self.connections.keep(connection, state),
        }
    }

    /// Takes the start of a datagram of ours that drew an ICMP "port unreachable" from `to`. Like a
    /// refusal, it is believed because it repeats the connection's random number.
    pub fn port_unreachable(&mut self, to: SocketAddr, quoted: &[u8]) {
        let Some(Sealed { header, .. }) = Sealed::parse(quoted) else { return };
        let key = Key { connection: header.connection, initiator: header.from_initiator };
        match self.connections.take(key) {
            Some((connection, State::Attempt(attempt))) if !self.profile.fail_on_timeout => {
                self.attempt_found_port_closed(connection, attempt, Path::Ip(to));
            }
            Some((connection, State::Closing(closing))) => {
                self.goodbye_found_port_closed(connection, closing, Path::Ip(to));
            }
            Some((connection, mut state)) => {
                // Many hosts share a private address, so one where it was never heard shows nothing.
                if let State::Session(session) = &mut state
                    && connection.heard_on == Some(Path::Ip(to))
                {
                    session.health.note_sign(self.now(), Sign::ClosedPort);
                }
                self.connections.keep(connection, state);
            }
            None => {}
        }
    }

    fn refuse(&mut self, request: &Header, arrival: Arrival, refusal: Refusal) {
        let header = Header {
            lowest_version: *self.profile.versions.start(),
            highest_version: *self.profile.versions.end(),
            from_initiator: !request.from_initiator,
            sender: self.profile.node,
            receiver: request.sender,
            ..*request
        };
        if refusal != Refusal::NoConnection {
            self.counters.bump(Counter::ControlRefusals);
        }
        self.send_back(arrival, &message::encode_refusal(&header, refusal), &[]);
    }

    fn reply(&mut self, credentials: &Credentials, arrival: Arrival, body: &Body, files: &[File]) {
        self.send_back(arrival, &credentials.seal(&self.profile, arrival.path, body), files);
    }

    /// No answer is larger than what it answers, so a forged source gains nothing from us.
    fn send_back(&mut self, arrival: Arrival, datagram: &[u8], files: &[File]) {
        if datagram.len() <= arrival.len {
            self.host.send(arrival.path, datagram, files);
        }
    }

    /// Sends where the peer was last heard, or to all its addresses. Returns the worst outcome.
    fn transmit(
        &mut self,
        to: &Connection,
        everywhere: bool,
        body: &Body,
        files: &[File],
    ) -> Delivery {
        self.transmit_on(to.paths(everywhere), &to.credentials, (body, message::PADDED_LEN), files)
    }

    fn transmit_on(
        &mut self,
        paths: impl Iterator<Item = Path>,
        credentials: &Credentials,
        (body, padded): (&Body, usize),
        files: &[File],
    ) -> Delivery {
        let mut worst = Delivery::Sent;
        for path in paths {
            let datagram = credentials.seal_padded(&self.profile, path, body, padded);
            match self.host.send(path, &datagram, files) {
                Delivery::Sent => {}
                trouble => worst = trouble,
            }
        }
        worst
    }
}
