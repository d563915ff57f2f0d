//! The little that a connection needs to go on after a long silence.
//!
//! The peer is not told, and cannot tell: all that is dropped has its first value again whenever a
//! connection has been idle.

use super::arrivals::Arrivals;
use super::credit::ALLOWANCE;
use super::hold::Hold;
use super::rail::{PROBES_TO_FAIL, Rail};
use super::round_trip::RoundTrip;
use super::{Connection, Network, NetworkRoute, RailRoute};
use crate::base::{MICROSECOND, Nanos, Peer};
use crate::link::{Destination, LinkKind};
use crate::wire::{Flags, Number, Packet, Sequence};

pub struct Dormant {
    local_token: u64,
    remote_token: u64,
    next_sequence: Sequence,
    next_order: Sequence,
    first_missing: Sequence,
    next_held: Sequence,
    mtu: u16,
    checksum: bool,
    rails: Rails,
}

/// Most peers have one rail, which then costs no allocation.
enum Rails {
    One(DormantRail),
    Several(Box<[DormantRail]>),
}

struct DormantRail {
    destination: Destination,
    number: Number,
    latest: Number,
    round_trip_micros: u16,
    port: u8,
    state: State,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Healthy,
    Silent,
    /// Silent, and the program has been told.
    Down,
}

impl Connection {
    /// Since when nothing has been sent or received, if nothing is owed or awaited either.
    pub fn idle_since(&self) -> Option<Nanos> {
        let is_settled = !(self.is_timed || self.is_urgent || self.grant.is_claimed())
            && self.is_drained()
            && self.confirmed == self.sent
            && !self.arrivals.has_gaps()
            && self.hold.is_empty()
            && !self.peer_has(Flags::HEADERS_ONLY);
        (is_settled && self.rails.iter().any(Rail::is_healthy)).then(|| self.used_at())
    }

    /// For a connection that [is idle](Self::idle_since).
    pub fn into_dormant(self) -> Dormant {
        let mtu = self.mtu() as u16;
        let mut rails = self.rails.into_iter().map(|rail| DormantRail {
            state: match (rail.is_healthy(), rail.watch.is_down) {
                (true, _) => State::Healthy,
                (false, false) => State::Silent,
                (false, true) => State::Down,
            },
            round_trip_micros: (rail.round_trip.smoothed() / MICROSECOND)
                .try_into()
                .unwrap_or(u16::MAX),
            destination: rail.destination,
            number: rail.number,
            latest: rail.latest,
            port: rail.port as u8,
        });
        Dormant {
            local_token: self.local_token,
            remote_token: self.remote_token,
            next_sequence: self.next_sequence,
            next_order: self.next_order,
            first_missing: self.arrivals.first_missing(),
            next_held: self.hold.next(),
            mtu,
            checksum: self.checksum,
            rails: match rails.len() {
                1 => Rails::One(rails.next().expect("there is one")),
                _ => Rails::Several(rails.collect()),
            },
        }
    }
}

impl Dormant {
    fn rails(&self) -> &[DormantRail] {
        match &self.rails {
            Rails::One(rail) => std::slice::from_ref(rail),
            Rails::Several(rails) => rails,
        }
    }

    pub fn link(&self, network: &Network) -> LinkKind {
        network.capabilities[usize::from(self.rails()[0].port)].kind
    }

    /// As [`Connection::rail_states`].
    pub fn rail_states(&self) -> impl Iterator<Item = (usize, bool)> {
        self.rails().iter().map(|rail| (rail.port.into(), rail.state != State::Down))
    }

    /// Whether `packet` is of this connection, and so worth waking it for.
    pub fn expects(&self, packet: &Packet) -> bool {
        packet.header.token.get() == self.local_token
    }

    /// `sent` counts the messages so far, all of which the peer has handled.
    pub fn wake(self, peer: Peer, sent: u64, mirror: bool, network: &mut Network) -> Connection {
        let rails: Box<[Rail]> = match self.rails {
            Rails::One(rail) => Box::new([rail.wake()]),
            Rails::Several(rails) => rails.into_iter().map(DormantRail::wake).collect(),
        };
        let route = NetworkRoute {
            local_id: self.local_token,
            remote_id: self.remote_token,
            mtu: self.mtu.into(),
            checksum: self.checksum,
            rails: Vec::new(),
        };
        let mut connection = Connection {
            next_order: self.next_order,
            order_limit: self.next_order.plus(ALLOWANCE),
            sent,
            confirmed: sent,
            arrivals: Arrivals::new(self.first_missing),
            hold: Hold::new(self.next_held),
            ..Connection::new(peer, &route, rails, self.next_sequence, mirror, network)
        };
        connection.choose_best_rail();
        connection
    }
}

impl DormantRail {
    fn wake(self) -> Rail {
        let route = RailRoute { port: self.port.into(), destination: self.destination };
        let mut rail = Rail::new(route, self.number, self.latest);
        rail.proven = self.state == State::Healthy;
        rail.unanswered = if rail.proven { 0 } else { PROBES_TO_FAIL };
        rail.watch.is_down = self.state == State::Down;
        rail.round_trip = RoundTrip::once(Nanos::from(self.round_trip_micros) * MICROSECOND);
        rail
    }
}
