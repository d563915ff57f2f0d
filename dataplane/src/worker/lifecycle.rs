//! How a peer's session begins, goes dormant and ends.

use std::sync::Arc;

use super::peers::InactivePeer;
use super::session::{Ending, Progress, Session, Violation};
use super::{Core, one_sided};
use crate::base::{
    Cause, Counter, Failure, MILLISECOND, Nanos, Peer, Request, Vitals, new_failure,
};
use crate::conduit::Conduit;
use crate::conduit::datagram::{Connection, Dormant, NetworkRoute};
use crate::link::shm::{self, Attachment, Consumer};
use crate::memory::{Memory, Mover};
use crate::protocol::Event;
use crate::wire::{Drain, Stream};

/// How long a polling program may leave a failed peer's messages before it is told of the failure.
const STUCK_FOR: Nanos = 1000 * MILLISECOND;
/// The room that lists of peers keep, however few are awake.
const KEPT: usize = 64;
const ONE_RAIL: &str =
    "mirror is set, but a peer is reached by one rail only; give both ends two devices";
const GAVE_UP: &str = "aborted the connection, or declared this end dead after its peer timeout, and \
                       has since gone";

/// Whether the peer waits for a conduit: it has not ended, and has none.
fn is_connecting(core: &mut Core, peer: Peer) -> bool {
    core.peers.know(peer);
    core.wake(peer);
    core.peers.failure(peer).is_none()
        && (core.peers.open(peer, || Session::new(peer)))
            .is_some_and(|session| matches!(session.endpoint.conduit, Conduit::Connecting))
}

fn connect(core: &mut Core, peer: Peer, conduit: Conduit, vitals: Arc<Vitals>) -> &mut Session {
    let session = core.peers.session(peer).expect("it is connecting");
    session.vitals = Some(vitals);
    session.endpoint.connect(conduit, &mut core.cx);
    session.record_vitals(&mut core.cx.io);
    core.schedule(peer);
    core.peers.session(peer).expect("it is connected")
}

/// Returns the ring for the poll loop to read, unless the peer is no longer wanted.
pub fn connect_shm(
    core: &mut Core,
    peer: Peer,
    attachment: Attachment,
    vitals: Arc<Vitals>,
) -> Option<Consumer> {
    if !is_connecting(core, peer) {
        core.cx.io.control.request(Request::Discard(Box::new(attachment)));
        return None;
    }
    let (rings, incoming, remote) = shm::Connection::new(attachment);
    let session = connect(core, peer, Conduit::Ring(rings), vitals);
    (session.mover, session.is_up) = (Mover::with_remote_memory(remote), true);
    let up = session.up();
    core.cx.announce(up);
    Some(incoming)
}

/// Returns a bit for each port that the peer uses, which is none if it is no longer wanted.
pub fn connect_network(
    core: &mut Core,
    peer: Peer,
    route: NetworkRoute,
    vitals: Arc<Vitals>,
) -> u16 {
    if !is_connecting(core, peer) {
        core.cx.io.control.request(Request::Discard(Box::new(route)));
        return 0;
    } else if core.cx.io.limits.mirror && route.rails.len() < 2 {
        core.cx.io.control.request(Request::Notice(ONE_RAIL.into()));
    }
    let connection = Connection::open(peer, route, &mut core.cx.io);
    ports_of(connect(core, peer, Conduit::Datagram(false, connection), vitals))
}

fn ports_of(session: &Session) -> u16 {
    let rails = session.endpoint.conduit.datagram().into_iter().flat_map(Connection::rails);
    rails.fold(0, |ports, (port, _)| ports | 1 << port)
}

/// Packs a peer that has just been examined away, if it has been idle for long enough.
pub fn make_dormant_if_idle(core: &mut Core, peer: Peer) {
    let (io, awake) = (&mut core.cx.io, core.peers.awake().len());
    let Some(session) = core.peers.session(peer).filter(|_| awake > io.limits.awake_peers) else {
        return;
    };
    let idle_since = session.endpoint.conduit.datagram().and_then(Dormant::idle_since);
    let is_at_rest = idle_since.is_some_and(|since| io.now >= since + io.limits.dormant_after)
        && session.is_up
        && !(session.is_busy || session.is_named || session.ending.is_some())
        && session.is_settled()
        && session.inbox.is_plain()
        && session.endpoint.signals().is_clear()
        && !core.cx.reads.is_open(peer)
        && session.vitals.as_ref().is_some_and(|vitals| !vitals.is_watched());
    if !is_at_rest {
        return;
    }
    let Session { endpoint, .. } = *core.peers.close(peer).expect("it was found above");
    let Conduit::Datagram(_, connection) = endpoint.conduit else { unreachable!("it is idle") };
    core.peers.set_inactive(peer, InactivePeer::Dormant(Dormant::new(connection)));
    io.counters.bump(Counter::PeersDormant);
    io.control.request(Request::Dormant { peer });
    // A crowd that has gone quiet must not leave these at its size.
    if (awake - 1).is_power_of_two() {
        let room = KEPT.max(2 * awake);
        core.peers.shrink_list(room);
        for list in [&mut core.busy, &mut io.network.timed, &mut io.network.urgent] {
            list.shrink_to(room);
        }
    }
}

/// Gives the peer its session back, if it is dormant.
#[cold]
#[inline(never)]
pub fn wake(core: &mut Core, peer: Peer) {
    if !matches!(core.peers.inactive(peer), Some(InactivePeer::Dormant(_))) {
        return;
    }
    let InactivePeer::Dormant(dormant) = core.peers.set_inactive(peer, InactivePeer::Known) else {
        unreachable!("it was matched above");
    };
    let [sent, received] = dormant.messages();
    let connection = dormant.wake(peer, &mut core.cx.io);
    let session = core.peers.open(peer, || Session::new(peer)).expect("it has a slot");
    session.endpoint.connect(Conduit::Datagram(false, connection), &mut core.cx);
    (session.endpoint.sent, session.inbox.received) = (sent, received);
    (session.counted, session.is_up) = ([[sent, received]; 2], true);
    session.report_handled();
    let (vitals, port) =
        (session.vitals.insert(Arc::default()).clone(), ports_of(session).trailing_zeros());
    core.cx.io.counters.add(Counter::PeersDormant, u64::MAX);
    core.cx.io.control.request(Request::Awake { peer, vitals, port: port as usize });
}

/// Ends the connection: sends fail from now on, and [`finish`] follows when the messages that have
/// arrived are delivered, or at once if they are to be discarded.
pub fn end(
    core: &mut Core,
    peer: Peer,
    mut failure: Failure,
    last_word: Option<u64>,
    discards: bool,
) {
    core.wake(peer);
    let Some(InactivePeer::Known) = core.peers.inactive(peer) else { return };
    let (tagged, cx) = (&mut core.tagged, &mut core.cx);
    let session = core.peers.open(peer, || Session::new(peer)).expect("it has a slot");
    if session.ending.is_none() {
        if !discards {
            let _ = session.read_last_answers(tagged, cx);
        }
        // A process may be found gone though its goodbye is unread, or found no room.
        if failure.cause() == Cause::Dead
            && let Some(rings) = session.endpoint.conduit.rings().filter(|it| it.is_closed())
        {
            failure = match rings.is_finished() {
                true => new_failure(Cause::Closed, format!("{peer} closed the connection")),
                false => new_failure(Cause::Dropped, format!("{peer} {GAVE_UP}")),
            };
        }
        // Before any buffer is given back, so that a peer which is reading one can tell.
        session.endpoint.close(failure.cause() == Cause::Closed, cx);
        session.sends.fail(peer, &failure, cx);
        if session.rma.is_some() {
            let (rma, mut via) = session.rma(cx);
            rma.target.cancel(true, &mut via);
            // Otherwise its last answers may yet be read.
            rma.origin.is_moving().then(|| rma.origin.fail(&failure, &mut via));
        }
        cx.reads.end(peer, &cx.io);
        let (failure, last_word) = (failure.clone(), last_word.unwrap_or(0));
        session.ending =
            Some(Ending { failure, last_word, stuck_since: None, is_announced: false });
        core.ending.push(peer);
        cx.io.wake_at = 0;
    }
    session.stop_receiving(&failure, discards, tagged, cx);
    core.schedule(peer);
}

/// Ends the connection of a peer that broke the protocol.
#[cold]
pub fn cut_off(core: &mut Core, peer: Peer, Violation(what): Violation) {
    let text = format!("{peer} was cut off for sending {what}");
    end(core, peer, new_failure(Cause::Protocol, text), None, true);
}

/// Completes the end of a connection, unless messages of it are yet to be delivered. Returns a bit
/// for each port that it used.
pub fn finish(core: &mut Core, peer: Peer, ring_is_spent: bool) -> Option<u16> {
    let (tagged, cx) = (&mut core.tagged, &mut core.cx);
    // Buffers come back before the news, and deregistering them takes only moments.
    if cx.quarantine.has_pins() {
        cx.quarantine.review(&mut cx.operations);
        return None;
    }
    let session = core.peers.session(peer)?;
    let (Progress { sent, handled }, untaken) =
        (session.progress(), session.inbox.waiting() as u64);
    let has_ready = session.endpoint.conduit.datagram().is_some_and(Connection::has_ready);
    let is_spent = session.inbox.is_discarding || ring_is_spent && !has_ready;
    core.last_named = Peer::NOBODY;
    let ending = session.ending.as_mut()?;
    let failure = ending.failure.clone();
    // A message that the program will not take must not hide a failure. An orderly close is no news
    // until all that came before it has been taken.
    let is_polled = !cx.io.is_rescue();
    ending.stuck_since =
        ending.stuck_since.or(is_polled.then_some(cx.io.now)).filter(|_| untaken > 0);
    let is_overdue = is_polled
        && failure.cause() != Cause::Closed
        && ending.stuck_since.is_some_and(|since| cx.io.now >= since + STUCK_FOR);
    let is_over = is_spent && untaken == 0;
    if (is_overdue || is_spent && !session.inbox.holds(Stream::TAGGED))
        && std::mem::take(&mut session.is_named)
    {
        tagged.fail_receives(peer, &failure, &mut cx.operations);
    }
    if (is_over || is_overdue) && !std::mem::replace(&mut ending.is_announced, true) {
        // A dial gives its handle out with the `Up`.
        if session.is_up || session.dial.is_none() {
            cx.announce(Event::Down { peer, failure: failure.clone(), handled, sent, untaken });
        }
        if let Some((dial, _)) = session.dial {
            core.dials.on_down(dial, session.is_up, &failure, &*cx.io.control);
        }
    }
    if (is_spent || is_overdue) && session.rma.is_some() {
        let (rma, mut via) = session.rma(cx);
        rma.origin.fail(&failure, &mut via);
    }
    session.pools.iter_mut().for_each(|pools| pools.end(&session.mover));
    if !is_over {
        return None;
    }
    let mut session = core.peers.close(peer).expect("it was found above");
    session.count(&mut cx.io);
    session.receives.discard(cx);
    session.endpoint.conduit.rings().into_iter().for_each(|it| it.release_loans());
    tagged.unexpected.forget_last_requests(peer);
    session.endpoint.conduit.datagram_mut().into_iter().for_each(|it| it.discard_held(&mut cx.io));
    let ended = InactivePeer::Ended {
        failure: failure.clone(),
        progress: Progress { sent, handled },
        was_up: session.is_up,
        is_delivered: handled == sent && !session.has_lost(),
    };
    core.peers.set_inactive(peer, ended);
    let ports = ports_of(&session);
    cx.io.control.request(Request::Release { peer, failure, handled: session.inbox.handled() });
    cx.io.control.request(Request::Discard(session));
    Some(ports)
}

pub fn dropped(cause: Cause) -> Failure {
    new_failure(cause, "the worker was dropped")
}

/// For a worker that is going away: closes each connection that can do without it, and asks the other
/// peers to take what they have not. Only one that ends in some other way gives a `Down`.
pub fn wind_up(core: &mut Core, is_orderly: bool) {
    core.dials.stop_all(&*core.cx.io.control);
    let failure = dropped(Cause::Closed);
    for peer in core.peers.awake().to_vec() {
        let session = core.peers.session(peer).expect("it is awake");
        if session.rma.as_ref().is_some_and(|it| !it.origin.has_changes()) {
            // Nobody is left to see what those fetch.
            let (rma, mut via) = session.rma(&mut core.cx);
            rma.origin.fail(&failure, &mut via);
        }
        if session.ending.is_some() {
            end(core, peer, failure.clone(), None, true);
        } else if session.is_settled() {
            close_settled(core, peer, is_orderly);
        } else {
            if !session.inbox.is_discarding {
                session.stop_receiving(&failure, true, &mut core.tagged, &mut core.cx);
            }
            // At this signal the peer fails each send that has had no answer.
            if !session.receives.owes_answers() {
                session.endpoint.signal(&mut core.cx.io, |signals| signals.drain = Drain::Leaving);
            }
        }
    }
}

fn close_settled(core: &mut Core, peer: Peer, is_orderly: bool) {
    let session = core.peers.session(peer).expect("it is awake");
    let (is_whole, endpoint) = (is_orderly && !session.has_lost(), &mut session.endpoint);
    let has_left = endpoint.conduit.peer_signals().drain == Drain::Leaving
        || endpoint.conduit.rings().is_some_and(|it| it.is_closed());
    let trouble =
        if has_left { Some(endpoint.left()) } else { (!is_whole).then(|| dropped(Cause::Aborted)) };
    let is_quiet = trouble.is_none();
    end(core, peer, trouble.unwrap_or_else(|| dropped(Cause::Closed)), None, true);
    if let Some(ending) = core.peers.session(peer).and_then(|it| it.ending.as_mut()) {
        ending.is_announced = is_quiet;
    }
}

/// For the process's exit, by which the program's stack and much of its heap have gone: nothing that
/// it has lent is touched again. A connection that needs such memory will end as aborted.
pub fn end_loans(core: &mut Core) {
    for receive in Vec::from_iter(core.cx.operations.posted()) {
        core.cancel(receive);
    }
    let failure = dropped(Cause::Aborted);
    for peer in core.peers.awake().to_vec() {
        let session = core.peers.session(peer).expect("it is awake");
        if let Some(first) = session.sends.first_loan() {
            session.endpoint.conduit.rings().into_iter().for_each(|it| it.withdraw_memory());
            session.sends.fail_from(first, peer, &failure, &mut core.cx);
        }
        if session.rma.as_ref().is_some_and(|it| it.origin.has_loans()) {
            session.endpoint.conduit.rings().into_iter().for_each(|it| it.withdraw_memory());
            let (rma, mut via) = session.rma(&mut core.cx);
            rma.origin.fail(&failure, &mut via);
        }
    }
    core.cx.regions.close(Memory::is_lent);
    one_sided::cancel_closed(core);
}

/// Ends every connection that is left. A peer is told that it was closed only if the worker leaves in
/// good order and the peer has all that was accepted for it.
pub fn end_all(core: &mut Core, is_orderly: bool) {
    core.dials.stop_all(&*core.cx.io.control);
    for index in 0..core.peers.len() {
        let Some((peer, _)) = core.peers.inactive_at(index) else { continue };
        core.wake(peer);
        if let Some(session) = core.peers.session(peer) {
            let cause =
                if is_orderly && session.is_settled() { Cause::Closed } else { Cause::Aborted };
            end(core, peer, dropped(cause), None, true);
            core.cx.quarantine.unpin(&mut core.cx.operations);
            finish(core, peer, true);
        }
    }
}
