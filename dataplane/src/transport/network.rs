//! What all of a worker's connections share: buffers, ports, credit and the time.

use super::RailNews;
use super::credit::CreditPool;
use super::hold::Shelf;
use super::queue::Table;
use crate::base::{Clock, Counters, Flows, NEVER, Nanos, Peer, Pool};
use crate::link::{Capabilities, LinkKind, Transmitter};
use crate::wire::MAX_RECORD;

/// Buffers that data never takes, so that acknowledgements and repairs always find one.
const REPAIR_RESERVE: usize = 128;
/// A peer that holds no more than this may dip into the last quarter of the pool.
const MODEST: u32 = 8;

pub struct Network {
    // Declared before the pool, which they have registered, so that they are dropped first.
    pub(super) transmitters: Vec<Transmitter>,
    pub(super) capabilities: Vec<Capabilities>,
    pub(super) pool: Pool,
    pub(super) table: Table,
    /// Where a record is built before it is cut into packets.
    pub(super) staging: Box<[u8]>,
    pub(super) shelf: Shelf,
    pub(super) credit: CreditPool,
    pub counters: Counters,
    clock: Clock,
    /// When the clock was last read.
    pub now: Nanos,
    /// Flags that every outgoing packet carries.
    pub flags: u8,
    /// Whether the caller is batching, so that packets wait to be filled.
    pub corked: bool,
    /// A bit for each port that has sent or received since this was cleared.
    pub used_ports: u16,
    /// A bit for each port with packets queued for [`Self::flush`].
    pub(super) unflushed_ports: u16,
    /// Connections with a timer running.
    pub timed: Vec<Peer>,
    /// None of their timers is due before this.
    pub next_deadline: Nanos,
    /// Connections to [`service`](super::Connection::service) when this poll or batch ends.
    pub urgent: Vec<Peer>,
    /// What the program is yet to be told. A timer is always due soon after one is added.
    pub rail_news: Vec<RailNews>,
    /// What has passed over each kind of link.
    pub totals: Box<[Flows; LinkKind::ALL.len()]>,
}

impl Network {
    pub fn new(
        ports: Vec<(Transmitter, Capabilities)>,
        pool: Pool,
        held_packets: usize,
        clock: Clock,
        counters: Counters,
    ) -> Self {
        let room = ports.iter().map(|(_, link)| link.capacity.min(held_packets)).min();
        Self {
            shelf: Shelf::new(if ports.is_empty() { 0 } else { held_packets }),
            credit: CreditPool::new(room.unwrap_or(0)),
            capabilities: ports.iter().map(|&(_, link)| link).collect(),
            transmitters: ports.into_iter().map(|(transmitter, _)| transmitter).collect(),
            table: Table::new(pool.capacity()),
            pool,
            staging: vec![1; MAX_RECORD].into(),
            counters,
            now: clock.now(),
            clock,
            flags: 0,
            corked: false,
            used_ports: 0,
            unflushed_ports: 0,
            timed: Vec::with_capacity(64),
            next_deadline: NEVER,
            urgent: Vec::with_capacity(64),
            rail_news: Vec::new(),
            totals: Box::default(),
        }
    }

    #[inline]
    pub fn read_clock(&mut self) -> Nanos {
        self.now = self.clock.now();
        self.now
    }

    /// Whether a peer that holds `holding` buffers may take `wanted` more. The last part of the
    /// pool is for peers that hold few, so that dead or stalled ones cannot starve them.
    #[inline]
    pub(super) fn can_spare(&self, wanted: usize, holding: u32) -> bool {
        let quarter = self.pool.capacity() / 4;
        let kept = if holding <= MODEST { quarter.min(REPAIR_RESERVE) } else { quarter };
        self.pool.available() >= wanted + kept
    }

    /// Sends what has been queued.
    #[inline]
    pub fn flush(&mut self) {
        while self.unflushed_ports != 0 {
            let port = self.unflushed_ports.trailing_zeros() as usize;
            self.unflushed_ports &= self.unflushed_ports - 1;
            self.transmitters[port].flush(&mut self.pool);
        }
    }

    /// Takes a port's send completions. Returns whether it has a backlog.
    #[inline]
    pub fn reap(&mut self, port: usize) -> bool {
        self.transmitters[port].reap(&mut self.pool)
    }

    pub fn buffers_in_use(&self) -> usize {
        self.pool.capacity() - self.pool.available()
    }

    pub fn held_packets(&self) -> usize {
        self.shelf.lent()
    }

    /// Whether every buffer and all credit is back, as it must be once no peer is left.
    pub fn is_whole(&self) -> bool {
        self.pool.available() == self.pool.capacity()
            && self.shelf.lent() == 0
            && self.credit.is_whole()
    }
}
