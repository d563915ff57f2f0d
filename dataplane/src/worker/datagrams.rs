//! Where ports meet connections: datagrams in, and the timers.

use super::dispatch::{self, Handler};
use super::lifecycle::cut_off;
use super::peers::InactivePeer;
use super::session::Session;
use super::{Core, Sender, one_sided};
use crate::base::{Counter, NEVER, Nanos, Peer, Request};
use crate::conduit::Conduit;
use crate::conduit::datagram::{Arrival, RailChange, Unchecked};
use crate::protocol::{Event, Message};
use crate::wire::{Flags, Form, Header, Kind, Packet, Record, VERSION};

/// Held packets of one peer that one poll delivers.
const HELD_BURST: usize = 32;
/// Each running timer stretches the time between scans, so that scanning stays a small share.
const SCAN_PER_TIMER: Nanos = 100;

/// Takes in a datagram from any port. It may be anything at all.
#[inline(never)]
pub fn on_datagram(
    core: &mut Core,
    datagram: &mut [u8],
    handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
) {
    take_in::<false>(core, datagram, handler);
}

/// Apart, so that a datagram in the clear is known not to change while it is read.
#[inline(never)]
fn on_encrypted(
    core: &mut Core,
    datagram: &mut [u8],
    handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
) {
    take_in::<true>(core, datagram, handler);
}

#[inline(always)]
fn take_in<const IS_ENCRYPTED: bool>(
    core: &mut Core,
    datagram: &mut [u8],
    handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
) {
    let Some(header) = Header::of(datagram) else { return on_stray(core, datagram, handler) };
    let Some((peer, Session { endpoint, ending: None, inbox, is_up, .. })) =
        core.peers.at(header.id().index())
    else {
        return on_stray(core, datagram, handler);
    };
    let Conduit::Datagram(_, connection) = &mut endpoint.conduit else {
        return on_stray(core, datagram, handler);
    };
    let (header, payload) = if IS_ENCRYPTED {
        let Some(parts) = connection.decrypt(datagram, &mut core.cx.io) else { return };
        parts
    } else {
        match connection.open_datagram(header, datagram, &mut core.cx.io) {
            Ok(payload) => (header, payload),
            Err(Unchecked::Encrypted) => return on_encrypted(core, datagram, handler),
            Err(Unchecked::Dropped) => return,
        }
    };
    if !(connection.is_next(header) && *is_up && inbox.is_plain()) {
        return on_any_packet(core, peer, header, payload, handler);
    }
    // The same code as for any packet, but compiled without what these constants rule out.
    let packet = Packet { form: Form::Main as u8, flags: 0, ..Packet::new(header, payload) };
    connection.on_packet(packet, &mut core.cx.io);
    // Most packets hold one record, which is spared the loop.
    let Some(record) = Record::parse_alone(payload) else {
        std::hint::cold_path();
        return deliver(core, peer, payload, false, handler);
    };
    if record.header.kind() == Kind::ACTIVE {
        if dispatch::take_plainly(core, peer, record, false, handler) && count_taken(core, peer) {
            return;
        }
    } else if dispatch::match_tagged(&mut core.tagged, &mut core.cx, peer, record) {
        inbox.received += 1;
        return connection.report_handled(inbox.received);
    }
    take_declined(core, peer, payload, false, handler);
}

/// A datagram for no connection, or for one that is dormant.
#[cold]
fn on_stray(core: &mut Core, datagram: &mut [u8], mut handler: &mut Handler) {
    let Some(id) = Header::of(datagram).filter(|it| it.form >> 4 == VERSION).map(Header::id) else {
        return core.cx.io.counters.bump(Counter::DroppedMalformed);
    };
    match core.peers.inactive_at(id.index()) {
        Some((peer, InactivePeer::Dormant(it)))
            if it.is_woken_by(peer, datagram, &mut core.cx.io) =>
        {
            core.wake(peer);
            on_datagram(core, datagram, &mut handler);
        }
        _ => core.cx.io.counters.bump(Counter::DroppedToken),
    }
}

#[inline(never)]
fn on_any_packet(
    core: &mut Core,
    peer: Peer,
    header: &Header,
    payload: &[u8],
    mut handler: &mut Handler,
) {
    let session = core.peers.session(peer).expect("it has just been heard");
    let connection = session.endpoint.conduit.datagram_mut().expect("as above");
    let packet = Packet::new(header, payload);
    let arrival = connection.on_packet(packet, &mut core.cx.io);
    let (mut records, was_resent) = (packet.payload, packet.has(Flags::RESENT));
    if arrival == Arrival::Whole {
        let mut datagram = connection.take_whole();
        return on_datagram(core, &mut datagram, &mut handler);
    }
    let has_records = !matches!(arrival, Arrival::Nothing | Arrival::Dropped);
    // A message shows as well as an answer does that the peer is there, and must come second.
    if !session.is_up && (has_records || connection.is_proven()) {
        session.is_up = true;
        core.cx.announce(session.up());
    }
    match arrival {
        Arrival::Nothing | Arrival::Dropped | Arrival::Whole => return,
        Arrival::Main if session.inbox.is_plain() => {
            return deliver(core, peer, records, was_resent, &mut handler);
        }
        Arrival::Main | Arrival::Repair => take_or_hold(core, peer, records, was_resent, handler),
        Arrival::Held => _ = take_held(core, peer, handler),
        Arrival::Side => {
            while !records.is_empty() {
                let record =
                    Record::parse(records).ok_or_else(|| "a packet that holds no record".into());
                let taken = record.and_then(|record| {
                    records = &records[record.header.stride()..];
                    session.on_side_record(record, was_resent, &mut core.tagged, &mut core.cx)
                });
                if let Err(violation) = taken {
                    return cut_off(core, peer, violation);
                }
            }
        }
    }
    core.schedule(peer);
}

/// Hands over the records of a peer whose inbox is plain.
#[inline(never)]
fn deliver(
    core: &mut Core,
    peer: Peer,
    mut records: &[u8],
    was_resent: bool,
    handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
) {
    while let Some(record) = Record::parse(records)
        && dispatch::take_plainly(core, peer, record, was_resent, handler)
        && count_taken(core, peer)
    {
        records = &records[record.header.stride()..];
        if records.is_empty() {
            return;
        }
    }
    take_declined(core, peer, records, was_resent, handler);
}

/// The session is found anew, since a handler has had the core.
#[inline(always)]
fn count_taken(core: &mut Core, peer: Peer) -> bool {
    let Some((_, Session { inbox, endpoint, .. })) = core.peers.at(peer.index()) else {
        return false;
    };
    let Some(connection) = endpoint.conduit.datagram_mut() else { return false };
    inbox.received += 1;
    connection.report_handled(inbox.received);
    true
}

/// The short way has declined the first record. If it is an active message, its handler has just put it
/// back, and is not asked again in this poll.
#[inline(never)]
fn take_declined(
    core: &mut Core,
    peer: Peer,
    records: &[u8],
    was_resent: bool,
    handler: &mut Handler,
) {
    if let Some(record) = Record::parse_alone(records)
        && one_sided::take_alone(core, peer, record)
    {
        return;
    }
    let mut was_put_back =
        Record::parse(records).is_some_and(|it| it.header.kind() == Kind::ACTIVE);
    take_or_hold(core, peer, records, was_resent, &mut |sender, message| {
        if std::mem::take(&mut was_put_back) {
            message.put_back()
        } else {
            handler(sender, message)
        }
    });
}

fn take_or_hold(
    core: &mut Core,
    peer: Peer,
    records: &[u8],
    was_resent: bool,
    handler: &mut Handler,
) {
    let rest = &records[take_records(core, peer, records, was_resent, handler)..];
    if let Some(connection) = core.peers.connection(peer).filter(|_| !rest.is_empty()) {
        connection.hold(rest, was_resent, &mut core.cx.io);
    }
    dispatch::after_taking(core, peer);
}

/// Returns the bytes that were taken.
fn take_records(
    core: &mut Core,
    peer: Peer,
    records: &[u8],
    was_resent: bool,
    handler: &mut Handler,
) -> usize {
    let mut taken = 0;
    while taken < records.len() {
        match Record::parse(&records[taken..]) {
            Some(record) if dispatch::take(core, peer, record, was_resent, handler) => {
                taken += record.header.stride();
            }
            Some(_) => break,
            None => {
                cut_off(core, peer, "a packet that holds no record".into());
                return records.len();
            }
        }
    }
    taken
}

/// Delivers the held records whose turn has come, and returns of how many packets.
pub fn take_held(core: &mut Core, peer: Peer, handler: &mut Handler) -> usize {
    let mut count = 0;
    while count < HELD_BURST
        && let Some(session) = core.peers.session(peer)
        && let Some(connection) =
            session.endpoint.conduit.datagram_mut().filter(|it| it.has_ready())
        && let Some(mut held) = connection.take_held(&mut core.cx.io)
    {
        let latest = std::mem::replace(&mut core.cx.io.network.arrived, held.trip.arrived);
        let taken = take_records(core, peer, held.records(), held.trip.was_resent, handler);
        core.cx.io.network.arrived = latest;
        held.delivered += taken;
        let is_stuck = !held.records().is_empty();
        let session = core.peers.session(peer).expect("delivery removes no session");
        let connection = session.endpoint.conduit.datagram_mut().expect("it was found above");
        connection.return_held(held, &mut core.cx.io);
        count += usize::from(taken > 0);
        if is_stuck {
            break;
        }
    }
    if count > 0 {
        dispatch::after_taking(core, peer);
    }
    count
}

/// Sends the acknowledgements and the data that have become due in this poll or batch.
pub fn service_urgent(core: &mut Core) {
    while let Some(peer) = core.cx.io.network.urgent.pop() {
        if let Some(connection) = core.peers.connection(peer) {
            connection.service_urgent(&mut core.cx.io);
        }
    }
}

pub fn run_timers(core: &mut Core) {
    let io = &mut core.cx.io;
    let (mut next, mut index) = (NEVER, 0);
    while let Some(&peer) = io.network.timed.get(index) {
        match core.peers.connection(peer).map_or(NEVER, |connection| connection.on_timer(io)) {
            NEVER => _ = io.network.timed.swap_remove(index),
            deadline => (next, index) = (next.min(deadline), index + 1),
        }
    }
    io.network.next_deadline = next.max(io.now + index as Nanos * SCAN_PER_TIMER);
    if !io.network.rail_changes.is_empty() {
        tell_of_rails(core);
    }
}

#[cold]
fn tell_of_rails(core: &mut Core) {
    let changes = std::mem::take(&mut core.cx.io.network.rail_changes);
    for RailChange { peer, rail, port, is_up } in changes {
        let event =
            if is_up { Event::RailUp { peer, rail } } else { Event::RailDown { peer, rail } };
        core.announce_unless_ended(peer, event);
        core.cx.io.control.request(Request::Rail { port, is_up });
    }
}
