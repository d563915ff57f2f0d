//! A connection that is up: its heartbeats, and what they lead to.

use std::sync::Arc;

use smol_str::SmolStr;
use spinwire_dataplane::base::{Cause, Counter, Nanos};
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::worker::{Blockage, Command, Vitals};

use super::connection::{Connection, Credentials, State, Watch};
use super::context::{Arrival, Context};
use super::data_path::DataPath;
use super::failures::{FORGOTTEN, RESTARTED, port_closed};
use super::health::{Action, Diagnosis, Finding, Health, Sign};
use super::keys::{KeyProofs, Keys};
use super::message::{Body, CloseReason, Heartbeat, LONGEST_MESSAGE, Sealed, Terms, Welcome};
use super::{Delivery, Key, Medium, Path, Prepared, closing, dormancy};
use crate::address::WorkerId;
use crate::limits::LONGEST_NAME;
use crate::settings::format_nanos;
use crate::text::{list, printable};

pub struct Session {
    pub since: Nanos,
    /// Proposals from the peer up to this serial are older than the session.
    pub remote_serial: u64,
    /// The responder's answer, until the initiator shows that it has it.
    welcome: Option<Box<Welcome>>,
    /// The link and both ends' addresses on it.
    pub link: String,
    pub vitals: Arc<Vitals>,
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
    pub data_path: Option<Box<DataPath>>,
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

pub fn check(cx: &mut Context, mut connection: Connection, mut session: Box<Session>) {
    if session.is_gone {
        let text = "is dead: its process ended without closing; start it and connect again";
        return cx.end(&connection, Cause::Dead, text, None);
    }
    let (now, timeout) = (cx.now(), cx.timeout(&connection));
    cx.shortest_timeout.note(now, timeout.span);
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
    let own = cx.workers.attention(connection.worker);
    let action = session.health.look(now, timeout, watched, &session.vitals, own);
    session.is_gone = match action {
        Action::Rest => {
            matches!(connection.heard_on, Some(Path::Local(node)) if !cx.host.is_present(node))
        }
        Action::Ping { everywhere } => {
            if session.health.stalls_in_silence(now, timeout.span) {
                post_stalled(cx, &connection);
            }
            cx.counters.bump(Counter::HeartbeatsSent);
            session.vitals.ask_for_check();
            send_locate(cx, &connection, &mut session);
            let ping = Body::Ping(heartbeat(cx, &connection, &session, session.health.sequence()));
            cx.transmit(&connection, everywhere, &ping, &[]) == Delivery::Absent
        }
        Action::DeclareDead => {
            match session.health.sign() {
                Some(Sign::Stranger) => {
                    return cx.end(&connection, Cause::Restarted, RESTARTED, None);
                }
                Some(Sign::Forgotten) => {
                    return cx.end(&connection, Cause::Dropped, FORGOTTEN, None);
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
            cx.end(&connection, Cause::Dead, &text, None);
            return closing::await_release(cx, connection, CloseReason::Dead);
        }
    };
    // The goodbye of a peer that has just gone may be waiting on our socket: read that first.
    connection.timer =
        if session.is_gone { now + 1 } else { session.health.next_look(timeout, &action) };
    dormancy::pack_or_keep(cx, connection, session);
}

pub fn send_locate(cx: &mut Context, connection: &Connection, session: &mut Session) {
    if connection.credentials.key.initiator
        && let Some(path) = &mut session.data_path
        && let Some((to, locate)) = path.locate(&session.vitals)
    {
        let datagram = connection.credentials.seal(&cx.profile, Path::Ip(to), &locate);
        cx.host.send_from_port(connection.worker, path.port, to, &datagram);
    }
}

/// Not even a refusal answers it, as that would reach the caller's worker.
pub fn on_locate(cx: &mut Context, sealed: &Sealed<'_>, path: Path) {
    let key = Some(Key::of(&sealed.header)).filter(|key| !key.initiator);
    let opened = key.and_then(|key| cx.open(sealed, cx.connections.credentials(key)?));
    let (Some((Body::Locate(sequence), _)), Path::Ip(from)) = (opened, path) else { return };
    let Some((connection, mut state)) = key.and_then(|key| cx.connections.take(key)) else {
        return;
    };
    let Connection { worker, peer, .. } = connection;
    if let State::Session(session) = &mut state
        && let Some(path) = &mut session.data_path
    {
        let own = (&*session.vitals, cx.workers.attention(worker));
        let source = |port| cx.host.unrouted_source(worker, port, from);
        if let Some((destination, is_new)) =
            path.follow(cx.time.now(), (sequence, from), own, source)
        {
            cx.host.post(worker, Command::Moved { peer, destination, is_new });
        }
    }
    cx.connections.keep(connection, state);
}

fn post_stalled(cx: &mut Context, connection: &Connection) {
    cx.counters.bump(Counter::PeersStalled);
    cx.host.post(connection.worker, Command::Stalled { peer: connection.peer });
}

fn heartbeat(cx: &Context, connection: &Connection, session: &Session, sequence: u64) -> Heartbeat {
    let attention = cx.workers.attention(connection.worker);
    Heartbeat {
        sequence,
        timeout: connection.timeout,
        watch: connection.watch == Watch::BothEnds,
        heard: session.vitals.heard(),
        unattended: attention.unattended_since.map_or(0, |since| cx.now() - since),
        occupied: attention.occupied,
        moved: cx.host.moved_ports(connection.worker),
        key_proofs: session.key_proofs.as_ref().map(|it| it.ours.clone()).unwrap_or_default(),
    }
}

pub fn pinged(
    cx: &mut Context,
    mut connection: Connection,
    mut session: Box<Session>,
    ping: &Heartbeat,
    arrival: Arrival,
) {
    let is_new = session.health.hear_ping(cx.now(), ping);
    if is_new {
        connection.heard_on = Some(arrival.path);
        cx.host.note_proven();
        cx.host.follow_moves(connection.worker, &ping.moved);
        cx.shortest_timeout.note(cx.now(), ping.timeout);
        session.hear_proofs(ping, &cx.keys, &mut connection.credentials);
        if ping.watch {
            connection.watch = connection.watch.max(Watch::ThisEnd);
        }
    }
    let pong = Body::Pong(heartbeat(cx, &connection, &session, ping.sequence));
    // A pong may have more to tell than the ping had. Only a replay could turn that against a third host.
    let len = if is_new { LONGEST_MESSAGE } else { arrival.len };
    cx.reply(&connection.credentials, Arrival { len, ..arrival }, &pong, &[]);
    cx.connections.keep(connection, State::Session(session));
}

pub fn ponged(
    cx: &mut Context,
    mut connection: Connection,
    mut session: Box<Session>,
    pong: &Heartbeat,
    path: Path,
) {
    let (worker, peer) = (connection.worker, connection.peer);
    if session.health.expects(pong) {
        connection.heard_on = Some(path);
        cx.host.follow_moves(worker, &pong.moved);
        session.hear_proofs(pong, &cx.keys, &mut connection.credentials);
        let timeout = cx.timeout(&connection);
        match session.health.hear_pong(cx.now(), timeout, pong, &session.vitals) {
            None => {}
            Some(Finding::Stalled) => post_stalled(cx, &connection),
            Some(Finding::Resumed) => cx.host.post(worker, Command::Resumed { peer }),
            Some(Finding::Unreachable(diagnosis)) => {
                cx.end(&connection, Cause::Unreachable, &explain(&session.link, &diagnosis), None);
                return closing::await_release(cx, connection, CloseReason::Unreachable);
            }
        }
    }
    cx.connections.keep(connection, State::Session(session));
}

pub fn label(name: &str, worker: WorkerId, heard_on: Option<Path>) -> String {
    format!("{name}, worker {worker}, at {}", list(heard_on))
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
