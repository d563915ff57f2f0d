//! The simulated link: two queues whose other ends a simulated network holds.

use std::sync::Arc;

use crossbeam_queue::{ArrayQueue, SegQueue};

use super::{Capabilities, LinkKind, Port, Receive, Transmit};
use crate::base::{PacketId, Pool};

/// Datagrams shown in one poll.
const BATCH: usize = 32;

/// The number by which the simulated network knows a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Destination(pub usize);

/// The network's side of a simulated port.
pub struct Cable {
    pub outgoing: SegQueue<(Destination, Vec<u8>)>,
    /// Bounded, like a receive queue: the network drops what does not fit.
    pub incoming: ArrayQueue<Vec<u8>>,
}

/// A port that passes for one of `kind`, with room for `capacity` waiting datagrams.
pub fn port(kind: LinkKind, capacity: usize) -> (Port, Arc<Cable>) {
    let cable = Arc::new(Cable { outgoing: SegQueue::new(), incoming: ArrayQueue::new(capacity) });
    let port = Port {
        transmitter: super::Transmitter::Sim(Transmitter(cable.clone())),
        receiver: super::Receiver::Sim(Receiver(cable.clone())),
        capabilities: Capabilities {
            kind,
            capacity,
            polls_by_system_call: kind == LinkKind::Udp,
            reads_remote_memory: false,
            has_timestamps: false,
        },
    };
    (port, cable)
}

pub struct Transmitter(Arc<Cable>);

impl Transmit for Transmitter {
    type Destination = Destination;

    #[inline(never)]
    fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.0.outgoing.push((*to, pool.bytes(packet)[..len].to_vec()));
    }
}

pub struct Receiver(Arc<Cable>);

impl Receive for Receiver {
    #[inline(never)]
    fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        let datagrams = std::iter::from_fn(|| self.0.incoming.pop()).take(BATCH);
        datagrams.map(|mut datagram| deliver(&mut datagram)).count()
    }
}
