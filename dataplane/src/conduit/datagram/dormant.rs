//! The little that a connection needs to go on after a long silence.
//!
//! The peer is not told, and cannot tell: all that is dropped has its first value again whenever a
//! connection has been idle.

use super::confirmations::Confirmations;
use super::keys::{Keys, Phase};
use super::path::{Path, Trailer};
use super::rail::{PROBES_TO_FAIL, Rail, Rails};
use super::round_trip::RoundTrip;
use super::{Connection, RailRoute};
use crate::base::{MICROSECOND, NEVER, Nanos, Peer};
use crate::conduit::Io;
use crate::link::{Destination, LinkKind};
use crate::wire::{ConnectionId, Header, Key, PacketNumber, Sequence};

pub struct Dormant {
    /// The random part of our id. The rest is the peer's index.
    random_id: [u8; 5],
    remote_id: ConnectionId,
    /// How far the packet numbers have come from their origins, outgoing and incoming.
    datagrams: [u32; 2],
    /// Messages sent and received, all of which have been handled.
    messages: [u32; 2],
    /// The next of each lane, outgoing and incoming.
    sequences: [[Sequence; 2]; 2],
    serial: u16,
    /// It means nothing unless the rails say that the connection is encrypted.
    phase: Phase,
    rails: DormantRails,
}

/// Most peers have one rail, which then costs no allocation.
enum DormantRails {
    One(DormantRail),
    Several(Box<[DormantRail]>),
}

struct DormantRail {
    destination: Destination,
    round_trip_micros: u16,
    /// The same on every rail. They are here to fill what would be padding.
    mtu: u16,
    trailer: DormantTrailer,
    key_due_second: u8,
    port: u8,
    health: Health,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Health {
    Healthy,
    Silent,
    /// The program has been told.
    Down,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum DormantTrailer {
    None,
    Checksum,
    Tag,
}

/// The phase and the counts of datagrams and messages, if they are settled and small enough to keep.
fn numbers(connection: &Connection) -> Option<(Phase, [u32; 2], [u32; 2])> {
    let Connection { id, path, inbound, .. } = connection;
    let origins = [path.header.id(), *id].map(|id| id.origin().0);
    let (phase, received) = match &path.trailer {
        Trailer::Tag(keys) => keys.at_rest().filter(|_| path.is_key_followed())?,
        _ => {
            let count = origins[1].age(connection.largest_received);
            (Phase::first(Key([0; 16])), u64::from(origins[1].0) + u64::from(count))
        }
    };
    let narrow = |[out, back]: [u64; 2]| Some([out.try_into().ok()?, back.try_into().ok()?]);
    let datagrams =
        [path.packet_number - u64::from(origins[0].0), received - u64::from(origins[1].0)];
    Some((phase, narrow(datagrams)?, narrow([connection.confirmations.sent, inbound.handled])?))
}

impl Dormant {
    /// Since when nothing has been sent or received, if nothing is owed or awaited either.
    pub fn idle_since(connection: &Connection) -> Option<Nanos> {
        let Connection { path, inbound, .. } = connection;
        let is_settled = path.deadline == NEVER
            && !path.is_urgent
            && connection.is_drained()
            && connection.confirmed() == connection.confirmations.sent
            && connection.outbound.flight.lanes.iter().all(|lane| lane.len() == 0)
            && !(inbound.has_held || inbound.reorder.is_reassembling())
            && inbound.side.count == 0
            && connection.peer_signals().is_clear()
            && numbers(connection).is_some();
        (is_settled && path.any_rail_works()).then(|| connection.used_at())
    }

    /// For a connection that [is idle](Self::idle_since).
    pub fn new(connection: Connection) -> Self {
        let (phase, datagrams, messages) = numbers(&connection).expect("it is idle");
        let Connection { id, path, outbound, inbound, signals, .. } = connection;
        let (remote_id, count) = (path.header.id(), path.rails.len());
        let mut rails = path.rails.into_rails().map(|rail| DormantRail {
            round_trip_micros: (rail.round_trip.smoothed() / MICROSECOND).min(0xffff) as u16,
            mtu: path.mtu as u16,
            trailer: match path.trailer {
                Trailer::None => DormantTrailer::None,
                Trailer::Checksum => DormantTrailer::Checksum,
                Trailer::Tag(_) => DormantTrailer::Tag,
            },
            port: rail.port as u8,
            key_due_second: path.trailer.keys().map_or(0, Keys::due_second),
            health: match (rail.is_down, rail.is_healthy()) {
                (true, _) => Health::Down,
                (false, true) => Health::Healthy,
                (false, false) => Health::Silent,
            },
            destination: rail.destination,
        });
        let [_, _, _, random_id @ ..] = id.0.to_le_bytes();
        Self {
            random_id,
            remote_id,
            datagrams,
            messages,
            sequences: [
                outbound.flight.lanes.map(|lane| lane.end),
                [inbound.main.next, inbound.side.next],
            ],
            serial: signals.serial,
            phase,
            rails: match count {
                1 => DormantRails::One(rails.next().expect("there is one")),
                _ => DormantRails::Several(rails.collect()),
            },
        }
    }

    fn each_rail(&self) -> &[DormantRail] {
        match &self.rails {
            DormantRails::One(rail) => std::slice::from_ref(rail),
            DormantRails::Several(rails) => rails,
        }
    }

    /// As [`Connection::rails`].
    pub fn rails(&self) -> impl Iterator<Item = (usize, bool)> {
        self.each_rail().iter().map(|rail| (rail.port.into(), rail.health != Health::Down))
    }

    pub fn link(&self, io: &Io) -> Option<LinkKind> {
        self.rails().next().map(|(port, _)| io.network.capabilities[port].kind)
    }

    pub fn is_encrypted(&self) -> bool {
        self.each_rail()[0].trailer == DormantTrailer::Tag
    }

    /// The messages sent and received so far.
    pub fn messages(&self) -> [u64; 2] {
        self.messages.map(u64::from)
    }

    /// Our id, and the last packet numbers sent and received.
    fn id_and_numbers(&self, peer: Peer) -> (ConnectionId, [u64; 2]) {
        let mut id = (peer.index() as u64).to_le_bytes();
        id[3..].copy_from_slice(&self.random_id);
        let id = ConnectionId(u64::from_le_bytes(id));
        let last = |id: ConnectionId, count| u64::from(id.origin().0.0) + u64::from(count);
        (id, [last(self.remote_id, self.datagrams[0]), last(id, self.datagrams[1])])
    }

    /// Whether `datagram` is reason to wake. A forgery or a replay is not.
    pub fn is_woken_by(&self, peer: Peer, datagram: &[u8], io: &mut Io) -> bool {
        let (id, numbers) = self.id_and_numbers(peer);
        Header::of(datagram).is_some_and(|header| header.id() == id)
            && (!self.is_encrypted()
                || io.network.staging.get_mut(..datagram.len()).is_some_and(|copy| {
                    copy.copy_from_slice(datagram);
                    Keys::new(self.phase, [id, self.remote_id], numbers).open(copy).is_ok()
                }))
    }

    pub fn wake(self, peer: Peer, io: &mut Io) -> Connection {
        let ((id, numbers), [sent, _]) = (self.id_and_numbers(peer), self.messages());
        let (last_sent, largest_received) = (numbers[0], PacketNumber(numbers[1] as u32));
        let trailer = match self.each_rail()[0].trailer {
            DormantTrailer::None => Trailer::None,
            DormantTrailer::Checksum => Trailer::Checksum,
            DormantTrailer::Tag => {
                let mut keys = Keys::new(self.phase, [id, self.remote_id], numbers);
                keys.resume_lifetime(
                    self.each_rail()[0].key_due_second,
                    last_sent,
                    io.read_clock(),
                );
                Trailer::Tag(keys.into())
            }
        };
        let terms = (self.each_rail()[0].mtu.into(), trailer);
        let wake = |dormant: DormantRail| {
            let route = RailRoute { port: dormant.port.into(), destination: dormant.destination };
            let mut rail = Rail::new(route, last_sent, largest_received);
            (rail.is_proven, rail.is_down) =
                (dormant.health == Health::Healthy, dormant.health == Health::Down);
            rail.unanswered = if rail.is_proven { 0 } else { PROBES_TO_FAIL };
            rail.round_trip = RoundTrip::once(Nanos::from(dormant.round_trip_micros) * MICROSECOND);
            rail
        };
        let rails = match self.rails {
            DormantRails::One(rail) => Rails::new(std::iter::once(wake(rail))),
            DormantRails::Several(rails) => Rails::new(rails.into_iter().map(wake)),
        };
        let path = Path::new(peer, self.remote_id, last_sent, terms, rails);
        let mut connection = Connection::new(id, largest_received, path, self.sequences, io);
        (connection.confirmations, connection.signals.serial) =
            (Confirmations::settled(sent), self.serial);
        connection
    }
}
