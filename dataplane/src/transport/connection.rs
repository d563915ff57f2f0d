//! The state of one peer's datagram traffic. `send`, `stamp`, `receive` and `repair` act on it.

use super::arrivals::Arrivals;
use super::credit::{ALLOWANCE, Grant};
use super::hold::Hold;
use super::queue::Queue;
use super::rail::Rail;
use super::tally::Tally;
use super::{Network, NetworkRoute};
use crate::base::{Blockage, Nanos, Peer};
use crate::link::{Capabilities, Destination, LinkKind, Transmitter};
use crate::wire::{HEADER, Number, Sequence};

/// A packet this small is not lost for its size.
const SURELY_SMALL: usize = 512;
/// Probes that must pass before the lack of an answer is worth reporting.
const PROBES_TO_REPORT: u8 = 3;

pub struct Connection {
    pub(super) peer: Peer,
    pub(super) local_token: u64,
    pub(super) remote_token: u64,
    pub(super) remote_index: u32,
    /// Bytes of records that fit in a packet, a multiple of 8.
    pub(super) room: usize,
    pub(super) checksum: bool,
    pub(super) rails: Box<[Rail]>,
    /// The rail for everything but bulk: the first that is healthy.
    pub(super) best: usize,
    /// Whether all but bulk goes on a second rail too.
    pub(super) mirrors: bool,
    /// When the control thread last had the rails checked.
    pub(super) checked_at: Nanos,
    /// Whether the connection is in [`Network::timed`], and in [`Network::urgent`].
    pub(super) is_timed: bool,
    pub(super) is_urgent: bool,

    pub(super) next_sequence: Sequence,
    pub(super) next_order: Sequence,
    /// The peer's latest word on each of these.
    pub(super) acked: Sequence,
    pub(super) order_limit: Sequence,
    pub(super) credit: u32,
    pub(super) peer_flags: u8,
    /// Packets sent and not acknowledged, on any rail or in `lost`.
    pub(super) in_flight: u32,
    pub(super) unsent_control: Queue,
    pub(super) unsent_ordered: Queue,
    pub(super) lost: Queue,
    /// Whether the credit has held data back since the last packet left.
    pub(super) hungry: bool,
    /// Whether one packet of bulk may ignore the windows. They can be full of messages for which
    /// the peer has no room, and which its program will take only after the transfer.
    pub(super) bulk_may_pass: bool,
    /// Messages accepted, and how many of them the peer has handled.
    pub(super) sent: u64,
    pub(super) confirmed: u64,
    /// Whether the program is waiting for `confirmed` to catch up.
    pub(super) flushing: bool,
    /// When the peer last took something off our hands, or we began to wait for that.
    pub(super) waiting_since: Nanos,
    /// Probes since then.
    pub(super) probes: u8,
    /// Counts the signs that what we send arrives.
    pub(super) progress: u64,

    pub(super) arrivals: Arrivals,
    pub(super) hold: Hold,
    pub(super) grant: Grant,
    pub(super) last_data_at: Nanos,
    /// The low bits of the count of the peer's messages that our program has been handed.
    pub handled: u32,
    /// Datagrams accepted.
    pub(super) heard: u64,
    pub(super) tally: Tally,
}

impl Connection {
    /// Pings every rail, since only an answer shows that data can flow.
    pub fn open(peer: Peer, mut route: NetworkRoute, mirror: bool, network: &mut Network) -> Self {
        // Each direction counts from its id, so that any run may meet the wrap.
        let (ours, theirs) = ((route.remote_id >> 32) as u32, (route.local_id >> 32) as u32);
        let rail = |route| Rail::new(route, Number(ours as u16), Number(theirs as u16));
        let rails = route.rails.drain(..).map(rail).collect();
        let mut connection = Self::new(peer, &route, rails, Sequence(ours), mirror, network);
        (0..connection.rails.len()).for_each(|rail| connection.ping(rail, network));
        network.flush();
        connection
    }

    /// Nothing has arrived on it, and its first packet will be `first`.
    pub(super) fn new(
        peer: Peer,
        route: &NetworkRoute,
        rails: Box<[Rail]>,
        first: Sequence,
        mirror: bool,
        network: &mut Network,
    ) -> Self {
        let (ours, theirs) = (first.0, (route.local_id >> 32) as u32);
        Self {
            peer,
            local_token: route.local_id,
            remote_token: route.remote_id,
            remote_index: route.remote_id as u32 & 0xff_ffff,
            room: (route.mtu - HEADER) & !7,
            checksum: route.checksum,
            mirrors: mirror && rails.len() > 1,
            rails,
            best: 0,
            checked_at: 0,
            is_timed: false,
            is_urgent: false,
            next_sequence: Sequence(ours),
            next_order: Sequence(ours),
            acked: Sequence(ours),
            order_limit: Sequence(ours).plus(ALLOWANCE),
            credit: ALLOWANCE,
            peer_flags: 0,
            in_flight: 0,
            unsent_control: Queue::default(),
            unsent_ordered: Queue::default(),
            lost: Queue::default(),
            hungry: false,
            bulk_may_pass: false,
            sent: 0,
            confirmed: 0,
            flushing: false,
            waiting_since: network.read_clock(),
            probes: 0,
            progress: 0,
            arrivals: Arrivals::new(Sequence(theirs)),
            hold: Hold::new(Sequence(theirs)),
            grant: Grant::default(),
            last_data_at: 0,
            handled: 0,
            heard: 0,
            tally: Tally::new(first, 0),
        }
    }

    /// Gives back all that waits to be sent or acknowledged. What has arrived can still be read.
    pub fn stop_sending(&mut self, network: &mut Network) {
        let own = [&mut self.unsent_control, &mut self.unsent_ordered, &mut self.lost];
        for queue in own.into_iter().chain(self.rails.iter_mut().map(|rail| &mut rail.flight)) {
            while let Some(packet) = queue.pop(&network.table) {
                network.pool.release(packet);
            }
        }
        self.in_flight = 0;
        network.credit.release(&mut self.grant);
        self.forget_rails(network);
    }

    pub fn discard_held(&mut self, network: &mut Network) {
        self.hold.clear(&mut network.shelf);
    }

    pub fn link(&self, network: &Network) -> LinkKind {
        self.capabilities(network).kind
    }

    pub fn capabilities(&self, network: &Network) -> Capabilities {
        network.capabilities[self.rails[self.best].port]
    }

    pub fn best_rail(&self) -> usize {
        self.best
    }

    /// The two ends of a rail, if there is one of that index.
    pub fn rail<'a>(
        &'a self,
        index: usize,
        network: &'a Network,
    ) -> Option<(&'a Transmitter, &'a Destination)> {
        self.rails.get(index).map(|rail| (&network.transmitters[rail.port], &rail.destination))
    }

    /// The largest datagram, which is the same at both ends.
    pub fn mtu(&self) -> usize {
        HEADER + self.room
    }

    /// A bit for each port that the connection uses.
    pub fn ports(&self) -> u16 {
        self.rails.iter().fold(0, |ports, rail| ports | 1 << rail.port)
    }

    /// Whether a datagram has been there and back.
    pub fn is_proven(&self) -> bool {
        self.rails.iter().any(|rail| rail.proven)
    }

    /// Whether every packet has been sent and acknowledged.
    pub fn is_drained(&self) -> bool {
        self.holding() == 0
    }

    /// Buffers of the pool that the connection has.
    #[inline]
    pub(super) fn holding(&self) -> u32 {
        self.in_flight + self.unsent_control.len() + self.unsent_ordered.len()
    }

    /// How many of our messages the peer is known to have handled.
    pub fn confirmed(&self) -> u64 {
        self.confirmed
    }

    #[inline]
    pub fn peer_has(&self, flag: u8) -> bool {
        self.peer_flags & flag != 0
    }

    pub fn heard(&self) -> u64 {
        self.heard
    }

    pub fn progress(&self) -> u64 {
        self.progress
    }

    pub fn blockage(&self, network: &Network) -> Option<Blockage> {
        if self.probes < PROBES_TO_REPORT {
            return None;
        }
        let fronts = self.rails.iter().map(|rail| &rail.flight).chain([&self.lost]);
        let largest = fronts.filter_map(Queue::front).map(|packet| network.table[packet].len).max();
        let size = largest.map(|len| HEADER + usize::from(len));
        match size {
            _ if !self.rails.iter().any(Rail::is_healthy) => Some(Blockage::Silence),
            Some(size) if size > SURELY_SMALL => Some(Blockage::LosesLarge(size)),
            Some(_) => Some(Blockage::Silence),
            None => None,
        }
    }

    /// Makes sure that the timers are looked at by `deadline`.
    #[inline]
    pub(super) fn wake_by(&mut self, deadline: Nanos, network: &mut Network) {
        network.next_deadline = network.next_deadline.min(deadline);
        if !self.is_timed {
            self.is_timed = true;
            network.timed.push(self.peer);
        }
    }

    #[inline]
    pub(super) fn hurry(&mut self, network: &mut Network) {
        if !self.is_urgent {
            self.is_urgent = true;
            network.urgent.push(self.peer);
        }
    }
}
