//! The little that a connection needs to go on after a long silence.
//!
//! The peer is not told, and cannot tell: all that is dropped has its first value again whenever a
//! connection has been idle.

use super::path::Path;
use super::rail::{PROBES_TO_FAIL, Rail, Rails};
use super::round_trip::RoundTrip;
use super::{Connection, RailRoute};
use crate::base::{MICROSECOND, NEVER, Nanos, Peer};
use crate::conduit::Io;
use crate::link::{Destination, LinkKind};
use crate::wire::{ConnectionId, PacketNumber, Sequence};

pub struct Dormant {
    pub id: ConnectionId,
    remote_id: ConnectionId,
    packet_number: u64,
    largest_received: PacketNumber,
    /// The next of each lane, outgoing and incoming.
    sequences: [[Sequence; 2]; 2],
    serial: u32,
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
    has_checksum: bool,
    port: u8,
    is_healthy: bool,
    is_down: bool,
}

impl Dormant {
    /// Since when nothing has been sent or received, if nothing is owed or awaited either.
    pub fn idle_since(connection: &Connection) -> Option<Nanos> {
        let Connection { path, inbound, .. } = connection;
        let is_settled = path.deadline == NEVER
            && !path.is_urgent
            && connection.is_drained()
            && connection.confirmed() == connection.sent
            && connection.outbound.flight.lanes.iter().all(|lane| lane.len() == 0)
            && !(inbound.has_held || inbound.reorder.is_reassembling())
            && inbound.side.count == 0
            && connection.peer_signals().is_clear();
        (is_settled && path.any_rail_works()).then(|| connection.used_at())
    }

    /// For a connection that [is idle](Self::idle_since).
    pub fn new(connection: Connection) -> Self {
        let Connection { id, largest_received, path, outbound, inbound, serial, .. } = connection;
        let (remote_id, count) = (path.header.id(), path.rails.len());
        let mut rails = path.rails.into_rails().map(|rail| DormantRail {
            round_trip_micros: (rail.round_trip.smoothed() / MICROSECOND).min(0xffff) as u16,
            mtu: path.mtu as u16,
            has_checksum: path.has_checksum,
            port: rail.port as u8,
            is_healthy: rail.is_healthy(),
            is_down: rail.is_down,
            destination: rail.destination,
        });
        Self {
            id,
            remote_id,
            packet_number: path.packet_number,
            largest_received,
            sequences: [
                outbound.flight.lanes.map(|lane| lane.end),
                [inbound.main.next, inbound.side.next],
            ],
            serial,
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
        self.each_rail().iter().map(|rail| (rail.port.into(), !rail.is_down))
    }

    pub fn link(&self, io: &Io) -> Option<LinkKind> {
        self.rails().next().map(|(port, _)| io.network.capabilities[port].kind)
    }

    /// `sent` counts the messages so far, all of which the peer has handled.
    pub fn wake(self, peer: Peer, sent: u64, io: &mut Io) -> Connection {
        let terms = (self.each_rail()[0].mtu.into(), self.each_rail()[0].has_checksum);
        let wake = |dormant: DormantRail| {
            let route = RailRoute { port: dormant.port.into(), destination: dormant.destination };
            let mut rail = Rail::new(route, self.packet_number, self.largest_received);
            (rail.is_proven, rail.is_down) = (dormant.is_healthy, dormant.is_down);
            rail.unanswered = if dormant.is_healthy { 0 } else { PROBES_TO_FAIL };
            rail.round_trip = RoundTrip::once(Nanos::from(dormant.round_trip_micros) * MICROSECOND);
            rail
        };
        let rails = match self.rails {
            DormantRails::One(rail) => Rails::new(std::iter::once(wake(rail))),
            DormantRails::Several(rails) => Rails::new(rails.into_iter().map(wake)),
        };
        let path = Path::new(peer, self.remote_id, self.packet_number, terms, rails);
        let mut connection =
            Connection::new(self.id, self.largest_received, path, self.sequences, io);
        (connection.sent, connection.confirmed, connection.serial) = (sent, sent, self.serial);
        connection.peer_handled = sent as u16;
        connection
    }
}
