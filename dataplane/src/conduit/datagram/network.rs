//! What all of a worker's datagram connections share: ports, buffers, credit and timers.

use super::credit::CreditPool;
use super::reorder::ReorderPool;
use crate::base::{NEVER, Nanos, Peer, Pool, Stamp};
use crate::link::{Capabilities, Transmitter};
use crate::wire::MAX_RECORD;

/// Buffers that data never takes, so that acknowledgements and repairs always find one.
const REPAIR_RESERVE: usize = 128;
/// A peer that holds no more than this may dip into the last quarter of the pool.
const FEW: usize = 8;

/// A rail has been found down, or is back.
#[derive(Clone, Copy)]
pub struct RailChange {
    pub peer: Peer,
    pub rail: usize,
    pub port: usize,
    pub is_up: bool,
}

pub struct Network {
    // Declared before the pool, which they have registered, so that they are dropped first.
    pub(super) transmitters: Vec<Transmitter>,
    pub(super) capabilities: Vec<Capabilities>,
    pub(super) pool: Pool,
    last_quarter: usize,
    /// Where a record is built before it is cut into packets.
    pub(super) staging: Box<[u8]>,
    pub(super) reorder: ReorderPool,
    pub(super) credit: CreditPool,
    /// Flags that every outgoing packet carries.
    pub(in crate::conduit) flags: u8,
    /// Whether the caller is batching, so that packets wait to be filled.
    pub corked: bool,
    /// With this many packets in flight on UDP, a send no longer takes the short way.
    pub lone_packets: usize,
    /// A bit for each port that every poll reads, and for each that has been used since that was cleared.
    pub hot_ports: u16,
    pub used_ports: u16,
    /// A bit for each port with packets queued for [`Self::flush`].
    pub(super) unflushed_ports: u16,
    /// Connections with a timer running.
    pub timed: Vec<Peer>,
    /// No timer is due before this.
    pub next_deadline: Nanos,
    /// When the timers last ran after a poll that found the ports empty.
    pub caught_up_at: Nanos,
    /// Connections to [`service`](super::Connection::service) when this poll or batch ends.
    pub urgent: Vec<Peer>,
    /// What the program is yet to be told. A timer is always due soon after one is added.
    pub rail_changes: Vec<RailChange>,
    /// When the records that are being delivered arrived, if their port has timestamps.
    pub arrived: Option<Stamp>,
}

impl Network {
    pub fn new(ports: Vec<(Transmitter, Capabilities)>, pool: Pool, held_packets: usize) -> Self {
        let (transmitters, capabilities): (Vec<_>, Vec<_>) = ports.into_iter().unzip();
        let room = capabilities.iter().map(|port| port.capacity.min(held_packets)).min();
        Self {
            reorder: ReorderPool::new(if room.is_some() { held_packets } else { 0 }),
            credit: CreditPool::new(room.unwrap_or(0)),
            transmitters,
            capabilities,
            last_quarter: pool.capacity() / 4,
            pool,
            staging: vec![1; MAX_RECORD].into(),
            flags: 0,
            corked: false,
            lone_packets: usize::MAX,
            hot_ports: 0,
            used_ports: 0,
            unflushed_ports: 0,
            timed: Vec::with_capacity(64),
            next_deadline: NEVER,
            caught_up_at: 0,
            urgent: Vec::with_capacity(64),
            rail_changes: Vec::new(),
            arrived: None,
        }
    }

    /// Whether any peer may take a buffer.
    #[inline]
    pub(super) fn has_plenty(&self) -> bool {
        self.pool.available() > self.last_quarter
    }

    /// Whether a peer that holds `holding` buffers may take `wanted` more. The last part of the
    /// pool is for peers that hold few, so that dead or stalled ones cannot starve them.
    #[inline]
    pub(super) fn can_spare(&self, wanted: usize, holding: impl FnOnce() -> usize) -> bool {
        let available = self.pool.available();
        available >= wanted + self.last_quarter
            || available >= wanted + REPAIR_RESERVE && holding() <= FEW
    }

    pub fn use_port(&mut self, port: usize) {
        self.hot_ports |= 1 << port;
        self.used_ports |= 1 << port;
    }

    /// Sends what has been queued.
    #[inline]
    pub(super) fn flush(&mut self) {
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
        self.reorder.lent()
    }

    /// Whether every buffer and all credit is back, as it must be once no peer is left.
    pub fn is_whole(&self) -> bool {
        self.buffers_in_use() == 0 && self.held_packets() == 0 && self.credit.is_whole()
    }
}
