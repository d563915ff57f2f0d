//! What every state of a connection works with, and the ways to send and to end that they share.

use spinwire_dataplane::base::{Cause, Counter, Counters, NEVER, Nanos, Peer, new_failure};
use spinwire_dataplane::worker::Command;

use super::closing::Tombstones;
use super::connection::{Connection, Connections, Credentials, Key, Watch};
use super::cookies::Cookies;
use super::health::Timeout;
use super::keys::Keys;
use super::message::{self, Body, Header, Refusal, Sealed};
use super::timing::{Random, RunningTime, ShortestTimeout};
use super::workers::Workers;
use super::{Delivery, File, Host, Path, Profile};
use crate::address::{NodeId, WorkerId};
use crate::key::Secret;

pub struct Context<H: ?Sized = dyn Host> {
    pub(super) profile: Profile,
    pub(super) keys: Keys,
    pub(super) counters: Counters,
    pub(super) time: RunningTime,
    pub(super) shortest_timeout: ShortestTimeout,
    pub(super) random: Random,
    pub(super) cookies: Cookies,
    pub(super) workers: Workers,
    pub(super) connections: Connections,
    pub(super) tombstones: Tombstones,
    /// The serial of our latest proposal.
    pub(super) serial: u64,
    /// No dormant connection has sent a later ping, so one that wakes counts on from here.
    pub(super) dormant_pings: u64,
    pub host: H,
}

/// How a datagram came, and so how to answer it.
#[derive(Clone, Copy)]
pub struct Arrival {
    pub path: Path,
    pub len: usize,
}

impl<H> Context<H> {
    pub(super) fn new(profile: Profile, host: H, counters: Counters, seed: &[u8]) -> Self {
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
            tombstones: Tombstones::default(),
            serial: 0,
            dormant_pings: 0,
        }
    }
}

impl<H: Host + ?Sized> Context<H> {
    pub(super) fn now(&self) -> Nanos {
        self.time.now()
    }

    /// The body of a message and its secret, if it proves to be from the other end.
    pub(super) fn open(
        &self,
        sealed: &Sealed<'_>,
        credentials: &Credentials,
    ) -> Option<(Body, Secret)> {
        let from_peer = [sealed.header.sender, NodeId::ANY].contains(&credentials.node);
        let opened = self.keys.open(sealed, credentials);
        let Some((body, secret)) = opened.filter(|_| from_peer || sealed.is_reset()) else {
            self.counters.bump(Counter::ControlUnproven);
            return None;
        };
        self.counters.add(Counter::ControlMalformed, body.is_none().into());
        Some((body?, secret))
    }

    pub(super) fn refuse(&mut self, request: &Header, arrival: Arrival, refusal: Refusal) {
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

    pub(super) fn reply(
        &mut self,
        credentials: &Credentials,
        arrival: Arrival,
        body: &Body,
        files: &[File],
    ) {
        self.send_back(arrival, &credentials.seal(&self.profile, arrival.path, body), files);
    }

    /// No answer is larger than what it answers, so a forged source gains nothing from us.
    pub(super) fn send_back(&mut self, arrival: Arrival, datagram: &[u8], files: &[File]) {
        if datagram.len() <= arrival.len {
            self.host.send(arrival.path, datagram, files);
        }
    }

    /// Sends where the peer was last heard, or to all its addresses. Returns the worst outcome.
    pub(super) fn transmit(
        &mut self,
        to: &Connection,
        everywhere: bool,
        body: &Body,
        files: &[File],
    ) -> Delivery {
        self.transmit_on(to.paths(everywhere), &to.credentials, (body, message::PADDED_LEN), files)
    }

    pub(super) fn transmit_on(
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

    pub(super) fn new_connection(
        &self,
        credentials: Credentials,
        worker: WorkerId,
        peer: Peer,
        remote_worker: WorkerId,
    ) -> Connection {
        Connection {
            credentials,
            worker,
            peer,
            remote_worker,
            heard_on: None,
            endpoints: Vec::new(),
            timeout: self.profile.peer_timeout,
            is_timeout_chosen: self.profile.is_timeout_chosen,
            watch: Watch::Nobody,
            timer: NEVER,
        }
    }

    /// Opens a message without the help of a connection. Its body may yet be malformed.
    pub(super) fn prove(
        &self,
        sealed: &Sealed<'_>,
    ) -> Result<(Credentials, Option<Body>), Refusal> {
        let (header, versions) = (&sealed.header, &self.profile.versions);
        let version = header.highest_version.min(*versions.end());
        if version < header.lowest_version.max(*versions.start()) {
            return Err(Refusal::Version);
        }
        let (key, by_key, name) =
            (Key::of(header), header.by_key, sealed.name().ok_or(Refusal::Key)?);
        let secrets = match by_key {
            true if key.initiator || self.profile.listens => self.keys.secrets(key.initiator, name),
            true => return Err(Refusal::NotListening),
            // An address proves no name.
            false => name.is_empty().then(|| self.profile.secret.clone()).into_iter().collect(),
        };
        let opened = secrets.into_iter().find_map(|secret| Some((sealed.open(&secret)?, secret)));
        let (body, secret) = opened.ok_or(Refusal::Key)?;
        Ok((
            Credentials { key, node: header.sender, by_key, name: name.into(), secret, version },
            body,
        ))
    }

    /// A peer whose Unix socket is there is known to live, so its silence is a stop.
    pub(super) fn timeout(&self, connection: &Connection) -> Timeout {
        let is_patient =
            !connection.is_timeout_chosen || self.workers.is_leaving(connection.worker);
        let is_spared = is_patient && connection.heard_on.is_some_and(Path::is_local);
        Timeout { span: connection.timeout, is_fatal: self.profile.fail_on_timeout && !is_spared }
    }
}
