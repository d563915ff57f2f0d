//! A connection that is up: handing it to the worker, and its heartbeats.

use std::sync::Arc;

use smol_str::SmolStr;
use spinwire_dataplane::base::{Cause, Counter, Nanos, Peer};
use spinwire_dataplane::link::shm::{Attachment, Doorbell, Side};
use spinwire_dataplane::worker::{Blockage, Command, NetworkRoute, Protection, Route, Vitals};

use super::connection::{Connection, Credentials, State, Watch};
use super::data_path::DataPath;
use super::exchange::Agreement;
use super::health::{Action, Diagnosis, Finding, Health, Sign, Timeout};
use super::keys::{KeyProofs, Keys};
use super::message::{
    Body, CloseReason, ConnectionId, FEATURES, Heartbeat, LONGEST_MESSAGE, Sealed, Terms, Welcome,
};
use super::{Arrival, Delivery, Engine, Host, Key, Medium, Path, Prepared};
use crate::address::WorkerId;
use crate::limits::LONGEST_NAME;
use crate::limits::SMALLEST_MTU;
use crate::settings::format_nanos;
use crate::text::list;
use crate::text::printable;

pub const RECONNECTED: &str = "dropped this connection and has made a new one; use the new handle";
pub const FORGOTTEN: &str = "no longer has this connection; connect again";
pub const RESTARTED: &str = "has gone, and another process has its address; connect to that one";

pub struct Session {
    since: Nanos,
    /// Proposals from the peer up to this serial are older than the session.
    pub remote_serial: u64,
    /// The responder's answer, until the initiator shows that it has it.
    welcome: Option<Box<Welcome>>,
    /// The link and both ends' addresses on it.
    pub link: String,
    vitals: Arc<Vitals>,
    pub health: Health,
    pub name: SmolStr,
    /// Whether the worker has packed the peer away.
    pub is_dormant: bool,
    /// On shared memory, the peer's doorbell and its pulse at the last look. Pings cannot be relied
    /// on there: a Unix socket queues few, and in each burst the same ones find it full.
    pulse: Option<(Doorbell, u64)>,
    /// Whether the peer's Unix socket has vanished.
    is_gone: bool,
    /// For a connection by key.
    pub key_proofs: Option<Box<KeyProofs>>,
    data_path: Option<Box<DataPath>>,
}

impl Session {
    pub fn new(
        now: Nanos,
        prepared: &Prepared,
        theirs: &Terms,
        welcome: Option<Welcome>,
    ) -> Box<Self> {
        Box::new(Self {
            since: now,
            remote_serial: theirs.serial,
            welcome: welcome.map(Box::new),
            link: prepared.description.clone(),
            vitals: Arc::default(),
            health: Health::new(now),
            name: printable(&theirs.name, LONGEST_NAME).into(),
            is_dormant: false,
            pulse: match &prepared.medium {
                Medium::Shm { doorbell, .. } => Some((doorbell.clone(), doorbell.pulse())),
                Medium::Network { .. } => None,
            },
            is_gone: false,
            key_proofs: None,
            data_path: None,
        })
    }

    /// For a connection that was dormant, and whose worker still is.
    pub fn resumed(now: Nanos, name: SmolStr, remote_serial: u64, health: Health) -> Box<Self> {
        Box::new(Self {
            since: now,
            remote_serial,
            welcome: None,
            link: "its link".into(),
            vitals: Arc::default(),
            health,
            name,
            is_dormant: true,
            pulse: None,
            is_gone: false,
            key_proofs: None,
            data_path: None,
        })
    }

    /// A worker does that only with a peer that has answered it, and so has the welcome.
    pub fn worker_packed(&mut self) {
        (self.is_dormant, self.welcome) = (true, None);
    }

    pub fn worker_unpacked(&mut self, vitals: Arc<Vitals>, link: String) {
        (self.is_dormant, self.vitals, self.link) = (false, vitals, link);
    }

    fn hear_proofs(&mut self, beat: &Heartbeat, keys: &Keys, credentials: &mut Credentials) {
        self.key_proofs.iter_mut().for_each(|it| it.hear(&beat.key_proofs, keys, credentials));
    }

    pub fn welcome(&self) -> Option<Welcome> {
        self.welcome.as_deref().cloned()
    }
}

impl<H: Host> Engine<H> {
    /// A peer whose Unix socket is there is known to live, so its silence is a stop.
    pub(super) fn timeout(&self, connection: &Connection) -> Timeout {
        let is_patient =
            !connection.is_timeout_chosen || self.workers.is_leaving(connection.worker);
        let is_spared = is_patient && connection.heard_on.is_some_and(Path::is_local);
        Timeout { span: connection.timeout, is_fatal: self.profile.fail_on_timeout && !is_spared }
    }

    pub(super) fn terms(
        &mut self,
        connection: &Connection,
        prepared: &Prepared,
        exchange: Vec<u8>,
    ) -> Terms {
        let (mtu, checksum, encryption) = match prepared.medium {
            Medium::Shm { .. } => (0, false, false),
            Medium::Network { mtu, checksum, encryption, .. } => (mtu as u16, checksum, encryption),
        };
        Terms {
            features: FEATURES,
            serial: self.serial,
            connection_id: ConnectionId::new(
                connection.peer,
                connection.credentials.key.initiator,
                self.random.number(),
            )
            .steered(
                self.host.steering(connection.worker).filter(|_| connection.credentials.by_key),
            ),
            mtu,
            checksum,
            encryption,
            exchange,
            locator: self.profile.locator,
            name: self.profile.name.clone(),
        }
    }

    pub(super) fn establish(
        &mut self,
        mut connection: Connection,
        mut session: Box<Session>,
        (prepared, agreement): (Prepared, Option<Agreement>),
        ours: &Terms,
        theirs: &Terms,
    ) {
        let (credentials, log) = (&mut connection.credentials, &self.profile.key_log);
        let protection = match agreement.filter(|_| ours.encryption || theirs.encryption) {
            Some(Agreement { key, .. }) => {
                [ours, theirs].iter().for_each(|it| log.add("DATA", it.connection_id.0, || key));
                Protection::Encryption(key)
            }
            None if ours.checksum || theirs.checksum => Protection::Checksum,
            None => Protection::None,
        };
        if credentials.by_key {
            let binding = agreement.map(|it| it.binding).unwrap_or_default();
            session.key_proofs = Some(KeyProofs::new(binding, &self.keys, credentials));
            session.data_path = DataPath::of(&prepared.medium, credentials.key.initiator);
        }
        if !credentials.key.initiator && !credentials.name.is_empty() {
            session.name = printable(&credentials.name, LONGEST_NAME).into();
            session.vitals = Arc::new(Vitals::new(Some(credentials.name.as_str().into())));
        }
        let route = match prepared.medium {
            Medium::Shm { segment, doorbell, pid } => {
                let side =
                    if connection.credentials.key.initiator { Side::Creator } else { Side::Opener };
                let remote_index = theirs.connection_id.index();
                Route::Shm(Attachment { segment, side, doorbell, remote_index, pid })
            }
            Medium::Network { mtu, rails, .. } => Route::Network(NetworkRoute {
                local_id: ours.connection_id.0,
                remote_id: theirs.connection_id.0,
                mtu: mtu.min(theirs.mtu.into()).max(SMALLEST_MTU),
                protection,
                rails,
            }),
        };
        connection.endpoints = theirs.locator.endpoints().collect();
        let label = label(&session.name, connection.remote_worker, connection.heard_on);
        session.vitals.set_watched(connection.watch != Watch::Nobody);
        self.workers.directory(connection.worker).relabel(connection.peer, &label);
        self.post_connected(&connection, route, session.vitals.clone());
        self.send_locate(&connection, &mut session);
        self.shortest_timeout.note(self.now(), connection.timeout);
        connection.timer = session.health.next_look(self.timeout(&connection), &Action::Rest);
        self.connections.keep(connection, State::Session(session));
    }

    /// A worker's connection to itself needs no handshake and no heartbeats.
    pub(super) fn loop_back(&mut self, connection: &Connection, outcome: Result<Prepared, String>) {
        match outcome.map(|prepared| prepared.medium) {
            Ok(Medium::Shm { segment, doorbell, pid }) => {
                let remote_index = connection.peer.index() as u32;
                let attachment =
                    Attachment { segment, side: Side::Both, doorbell, remote_index, pid };
                self.post_connected(connection, Route::Shm(attachment), Arc::default());
            }
            Ok(Medium::Network { .. }) => unreachable!("a worker reaches itself through memory"),
            Err(reason) => {
                self.end(connection, Cause::Refused, &format!("is this worker: {reason}"), None)
            }
        }
    }

    fn post_connected(&mut self, connection: &Connection, route: Route, vitals: Arc<Vitals>) {
        self.counters.bump(Counter::PeersConnected);
        self.host
            .post(connection.worker, Command::Connected { peer: connection.peer, route, vitals });
    }

    /// Ends the sessions of another node that had the newcomer's address before `alive_at`.
    pub(super) fn supersede(&mut self, newcomer: &Connection, alive_at: Nanos) {
        let Some(path) = newcomer.heard_on else { return };
        let earlier = self.connections.heard_on(path).filter(|(old, state)| {
            // The holder of a credential must not end anyone else's connection.
            let may_replace = newcomer.credentials.key.initiator
                || [&*old.credentials.name, ""].contains(&&*newcomer.credentials.name);
            may_replace
                && old.credentials.node != newcomer.credentials.node
                && matches!(state, State::Session(session) if session.since < alive_at)
        });
        for key in earlier.map(|(old, _)| old.credentials.key).collect::<Vec<_>>() {
            if let Some((old, _)) = self.connections.take(key) {
                self.end(&old, Cause::Restarted, RESTARTED, None);
            }
        }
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
        self.contact(worker, peer);
        self.reactivate(worker, peer);
        let Some((mut connection, mut state)) = self.connections.take_peer(worker, peer) else {
            return;
        };
        let before = (connection.timeout, connection.watch);
        change(&mut connection);
        if before != (connection.timeout, connection.watch) {
            match &mut state {
                State::Session(session) => {
                    session.health.restart(self.now());
                    connection.timer = self.now();
                }
                State::Attempt(_) => {
                    connection.timer = connection.timer.min(self.now() + connection.timeout / 16);
                }
                State::Closing(_) => {}
            }
        }
        self.connections.keep(connection, state);
    }

    pub(super) fn check(&mut self, mut connection: Connection, mut session: Box<Session>) {
        if session.is_gone {
            let text = "is dead: its process ended without closing; start it and connect again";
            return self.end(&connection, Cause::Dead, text, None);
        }
        let (now, timeout) = (self.now(), self.timeout(&connection));
        self.shortest_timeout.note(now, timeout.span);
        if session.health.is_confirmed() {
            session.welcome = None;
        }
        if let Some((doorbell, last)) = &mut session.pulse
            && std::mem::replace(last, doorbell.pulse()) != *last
        {
            session.health.note_pulse();
        }
        // An initiator that gave up while our welcome was on its way must not leave us a ghost.
        let unconfirmed = session.welcome.is_some() && session.vitals.heard() == 0;
        let watched = connection.watch != Watch::Nobody || unconfirmed;
        session.vitals.set_watched(connection.watch != Watch::Nobody);
        let own = self.workers.attention(connection.worker);
        let action = session.health.look(now, timeout, watched, &session.vitals, own);
        session.is_gone = match action {
            Action::Rest => {
                matches!(connection.heard_on, Some(Path::Local(node)) if !self.host.is_present(node))
            }
            Action::Ping { everywhere } => {
                if session.health.stalls_in_silence(now, timeout.span) {
                    self.post_stalled(&connection);
                }
                self.counters.bump(Counter::HeartbeatsSent);
                session.vitals.ask_for_check();
                self.send_locate(&connection, &mut session);
                let ping =
                    Body::Ping(self.heartbeat(&connection, &session, session.health.sequence()));
                self.transmit(&connection, everywhere, &ping, &[]) == Delivery::Absent
            }
            Action::DeclareDead => {
                match session.health.sign() {
                    Some(Sign::Stranger) => {
                        return self.end(&connection, Cause::Restarted, RESTARTED, None);
                    }
                    Some(Sign::Forgotten) => {
                        return self.end(&connection, Cause::Dropped, FORGOTTEN, None);
                    }
                    Some(Sign::ClosedPort) | None => {}
                }
                let text = if timeout.is_fatal {
                    format!(
                        "is dead: nothing came from {} within the peer timeout of {}; check its \
                         process and the network, or raise peer_timeout",
                        list(connection.paths(true)),
                        format_nanos(timeout.span),
                    )
                } else {
                    port_closed(connection.heard_on)
                };
                self.end(&connection, Cause::Dead, &text, None);
                return self.await_release(connection, CloseReason::Dead);
            }
        };
        // The goodbye of a peer that has just gone may be waiting on our socket: read that first.
        connection.timer =
            if session.is_gone { now + 1 } else { session.health.next_look(timeout, &action) };
        self.pack_or_keep(connection, session);
    }

    fn send_locate(&mut self, connection: &Connection, session: &mut Session) {
        if connection.credentials.key.initiator
            && let Some(path) = &mut session.data_path
            && let Some((to, locate)) = path.locate(&session.vitals)
        {
            let datagram = connection.credentials.seal(&self.profile, Path::Ip(to), &locate);
            self.host.send_from_port(connection.worker, path.port, to, &datagram);
        }
    }

    /// Not even a refusal answers it, as that would reach the caller's worker.
    pub(super) fn on_locate(&mut self, sealed: &Sealed<'_>, path: Path) {
        let key = Some(Key::of(&sealed.header)).filter(|key| !key.initiator);
        let opened = key.and_then(|key| self.open(sealed, self.connections.credentials(key)?));
        let (Some((Body::Locate(sequence), _)), Path::Ip(from)) = (opened, path) else { return };
        let Some((connection, mut state)) = key.and_then(|key| self.connections.take(key)) else {
            return;
        };
        let Connection { worker, peer, .. } = connection;
        if let State::Session(session) = &mut state
            && let Some(path) = &mut session.data_path
        {
            let own = (&*session.vitals, self.workers.attention(worker));
            let source = |port| self.host.unrouted_source(worker, port, from);
            if let Some((destination, is_new)) =
                path.follow(self.time.now(), (sequence, from), own, source)
            {
                self.host.post(worker, Command::Moved { peer, destination, is_new });
            }
        }
        self.connections.keep(connection, state);
    }

    fn post_stalled(&mut self, connection: &Connection) {
        self.counters.bump(Counter::PeersStalled);
        self.host.post(connection.worker, Command::Stalled { peer: connection.peer });
    }

    fn heartbeat(&self, connection: &Connection, session: &Session, sequence: u64) -> Heartbeat {
        let attention = self.workers.attention(connection.worker);
        Heartbeat {
            sequence,
            timeout: connection.timeout,
            watch: connection.watch == Watch::BothEnds,
            heard: session.vitals.heard(),
            unattended: attention.unattended_since.map_or(0, |since| self.now() - since),
            occupied: attention.occupied,
            moved: self.host.moved_ports(connection.worker),
            key_proofs: session.key_proofs.as_ref().map(|it| it.ours.clone()).unwrap_or_default(),
        }
    }

    pub(super) fn pinged(
        &mut self,
        mut connection: Connection,
        mut session: Box<Session>,
        ping: &Heartbeat,
        arrival: Arrival,
    ) {
        let is_new = session.health.hear_ping(self.now(), ping);
        if is_new {
            connection.heard_on = Some(arrival.path);
            self.host.note_proven();
            self.host.follow_moves(connection.worker, &ping.moved);
            self.shortest_timeout.note(self.now(), ping.timeout);
            session.hear_proofs(ping, &self.keys, &mut connection.credentials);
            if ping.watch {
                connection.watch = connection.watch.max(Watch::ThisEnd);
            }
        }
        let pong = Body::Pong(self.heartbeat(&connection, &session, ping.sequence));
        // A pong may have more to tell than the ping had. Only a replay could turn that against a third host.
        let len = if is_new { LONGEST_MESSAGE } else { arrival.len };
        self.reply(&connection.credentials, Arrival { len, ..arrival }, &pong, &[]);
        self.connections.keep(connection, State::Session(session));
    }

    pub(super) fn ponged(
        &mut self,
        mut connection: Connection,
        mut session: Box<Session>,
        pong: &Heartbeat,
        path: Path,
    ) {
        let (worker, peer) = (connection.worker, connection.peer);
        if session.health.expects(pong) {
            connection.heard_on = Some(path);
            self.host.follow_moves(worker, &pong.moved);
            session.hear_proofs(pong, &self.keys, &mut connection.credentials);
            let timeout = self.timeout(&connection);
            match session.health.hear_pong(self.now(), timeout, pong, &session.vitals) {
                None => {}
                Some(Finding::Stalled) => self.post_stalled(&connection),
                Some(Finding::Resumed) => self.host.post(worker, Command::Resumed { peer }),
                Some(Finding::Unreachable(diagnosis)) => {
                    self.end(
                        &connection,
                        Cause::Unreachable,
                        &explain(&session.link, &diagnosis),
                        None,
                    );
                    return self.await_release(connection, CloseReason::Unreachable);
                }
            }
        }
        self.connections.keep(connection, State::Session(session));
    }
}

pub fn label(name: &str, worker: WorkerId, heard_on: Option<Path>) -> String {
    format!("{name}, worker {worker}, at {}", list(heard_on))
}

pub fn port_closed(path: Option<Path>) -> String {
    format!(
        "is dead: its host says that nothing listens at {}; see why its process ended, or whether \
         a firewall rejects UDP",
        list(path)
    )
}

fn explain(link: &str, diagnosis: &Diagnosis) -> String {
    if let Blockage::LosesLarge(size) = diagnosis.blockage {
        return format!(
            "is unreachable over {link}: small datagrams pass, but those of {size} bytes are \
             lost; mend the path's MTU, or lower the mtu setting"
        );
    }
    let directions = match (diagnosis.it_hears_us, diagnosis.we_hear_it) {
        (false, false) => "neither end hears the other",
        (true, false) => "it hears this end, but this end does not hear it",
        (false, true) => "this end hears it, but it does not hear this end",
        (true, true) => "each end hears the other, but nothing is acknowledged",
    };
    format!(
        "is unreachable over {link}: heartbeats pass, but on that link {directions}; \
         check routes and firewalls between those addresses, or choose another device"
    )
}
