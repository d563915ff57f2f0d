//! The receiving half of a port.

use std::sync::Arc;

use super::error::CallError;
use super::recovery::{AdapterState, Health, QueuePairRecovery, Repair};
use super::sys::{AdapterClock, ReceiveQueue};
use crate::base::{Counters, Stamp};
use crate::link::{DeliverStamped, Receive};

/// The most datagrams shown in one call.
const BATCH: usize = 16;

pub struct Receiver {
    pub(super) queue: ReceiveQueue,
    /// One while datagrams come alone, which spares each the empty poll after it. A full batch is
    /// tried again whenever buffers are reposted.
    batch: usize,
    pub(super) recovery: QueuePairRecovery,
    /// If it has timestamps.
    clock: Option<Box<AdapterClock>>,
}

impl Receiver {
    pub(super) fn new(
        mut queue: ReceiveQueue,
        adapter: &Arc<AdapterState>,
        clock: Option<AdapterClock>,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let recovery = QueuePairRecovery::start(queue.pair(), adapter, counters)?;
        queue.post_all()?;
        Ok(Self { queue, batch: BATCH, recovery, clock: clock.map(Box::new) })
    }

    #[cold]
    #[inline(never)]
    fn on_failure(&mut self) {
        self.recovery.report(Health::Suspect);
    }

    #[cold]
    fn repost(&mut self) {
        self.batch = BATCH;
        // A failed queue pair flushes all that is posted, so its polls might never come up empty.
        self.recover_if_needed();
        let is_wanted = self.queue.has_spent_group() && !self.recovery.is_due();
        if is_wanted && self.queue.post_group().is_err() {
            self.recovery.report(Health::Bad);
        }
    }

    #[inline]
    fn recover_if_needed(&mut self) {
        if self.recovery.is_due()
            && self.recovery.repair(self.queue.pair_mut()) == Repair::Done
            && self.queue.post_all().is_err()
        {
            self.recovery.report(Health::Bad);
        }
    }

    #[inline(always)]
    fn take<const IS_STAMPED: bool>(
        &mut self,
        mut deliver: impl FnMut(&mut [u8], Option<Stamp>),
    ) -> usize {
        let (mut count, mut cycles) = (0, None);
        while let Some(arrival) = self.queue.poll::<IS_STAMPED>(&mut cycles) {
            match arrival {
                Ok(datagram) => {
                    deliver(datagram, cycles.and_then(|it| self.clock.as_mut()?.stamp(it)))
                }
                Err(_) => self.on_failure(),
            }
            if self.queue.has_spent_group() {
                self.repost();
            }
            count += 1;
            if count >= self.batch {
                return count;
            }
        }
        match count {
            0 => self.recover_if_needed(),
            // In two steps, since a lone datagram may be the last of a burst.
            1 => self.batch = if self.batch == BATCH { 2 } else { 1 },
            _ => self.batch = BATCH,
        }
        count
    }
}

impl Receive for Receiver {
    #[inline(always)]
    fn receive(&mut self, mut deliver: impl FnMut(&mut [u8])) -> usize {
        self.take::<false>(
            #[inline(always)]
            move |datagram, _| deliver(datagram),
        )
    }

    fn receive_stamped(&mut self, deliver: &mut DeliverStamped) -> usize {
        self.take::<true>(deliver)
    }

    fn arm(&mut self) {
        // A failed queue pair would never wake anyone.
        self.recover_if_needed();
        self.queue.arm();
    }
}
