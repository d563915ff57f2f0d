//! The sending half of a port.

use std::sync::Arc;

use super::error::CallError;
use super::recovery::AdapterState;
use super::sys::{AddressHandle, Domain, PathAttributes, Registration, SendQueue, Target};
use super::transmit_queue::TransmitQueue;
use super::{Endpoint, Options};
use crate::base::{Counters, PacketId, Pool};
use crate::link::{self, Transmit};

/// Polls after the last send until its completion queue is read. Only that shows whether an
/// unsignalled send has failed, and put off like this it is paid for in idle time.
const POLLS_UNTIL_REAP: u32 = 4;

/// A queue pair of another port. It is for ports of the adapter that resolved it.
#[derive(Clone)]
pub struct Destination {
    target: Target,
}

impl Destination {
    pub(super) fn new(handle: Arc<AddressHandle>, remote: &Endpoint, queue: usize) -> Self {
        let mut target = Target::new(handle, remote.queue_pair, remote.qkey);
        target.queue = queue as u32;
        Self { target }
    }

    #[inline(always)]
    fn queue(&self) -> usize {
        self.target.queue as usize
    }
}

pub struct Transmitter {
    queues: Box<[TransmitQueue]>,
    /// Zero when nothing is to be reaped.
    polls_until_reap: u32,
    /// Packets since the last flush.
    queued: usize,
}

impl Transmitter {
    pub(super) fn new(
        domain: &Arc<Domain>,
        adapter: &Arc<AdapterState>,
        options: &Options,
        mtu: usize,
        pool: &Pool,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let memory = Arc::new(Registration::for_sending(domain, pool.region())?);
        let depth = options.send_depth;
        let queue = |_| {
            let queue =
                SendQueue::new(domain, &memory, depth, options.inline.min(mtu), options.direct)?;
            TransmitQueue::new(queue, adapter, mtu, pool.capacity(), counters.clone())
        };
        let queues = (0..options.send_queues).map(queue).collect::<Result<_, _>>()?;
        Ok(Self { queues, polls_until_reap: 0, queued: 0 })
    }

    pub(super) fn is_direct(&self) -> bool {
        self.queues.iter().all(TransmitQueue::is_direct)
    }

    #[inline(never)]
    fn flush_queues(&mut self, pool: &mut Pool) {
        self.polls_until_reap = 1;
        self.queues.iter_mut().for_each(|queue| queue.flush(pool));
    }
}

impl Transmit for Transmitter {
    type Destination = Destination;

    #[inline(always)]
    fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.polls_until_reap = POLLS_UNTIL_REAP;
        self.queues[to.queue()].send(&to.target, packet, len, pool);
    }

    #[inline]
    fn queue(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.queued += 1;
        // Most bursts are of one packet, and the first of any other gains by leaving at once.
        if self.queued == 1 {
            self.send(to, packet, len, pool);
        } else {
            self.queues[to.queue()].queue(&to.target, packet, len, pool);
        }
    }

    #[inline]
    fn flush(&mut self, pool: &mut Pool) {
        if std::mem::take(&mut self.queued) > 1 {
            self.flush_queues(pool);
        }
    }

    #[inline]
    fn reap(&mut self, pool: &mut Pool) -> bool {
        if self.polls_until_reap > 1 {
            self.polls_until_reap -= 1;
        } else if self.polls_until_reap == 1 || self.queues.iter().any(|it| it.recovery.is_due()) {
            self.reap_now(pool);
        }
        self.polls_until_reap > 0
    }

    #[inline(never)]
    fn reap_now(&mut self, pool: &mut Pool) {
        self.queues.iter_mut().for_each(|queue| queue.reclaim(pool));
        self.polls_until_reap = (self.backlog() > 0).into();
    }

    fn backlog(&self) -> usize {
        self.queues.iter().map(TransmitQueue::backlog).sum()
    }
}

impl link::Transmitter {
    /// The path that datagrams take to `to`, if this link can read remote memory along it.
    pub fn path_to(&self, to: &link::Destination, mtu: usize) -> Option<PathAttributes> {
        let (Self::Verbs(link), link::Destination::Verbs(to)) = (self, to) else { return None };
        Some(PathAttributes::new(
            &to.target,
            link.queues[to.queue()].recovery.adapter.pkey_index(),
            mtu,
        ))
    }
}
