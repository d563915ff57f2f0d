//! The receiving half of a port.

use std::sync::Arc;

use super::error::CallError;
use super::recovery::{Alarm, Conditions, Health, Keeper, Repair};
use super::sys::ReceiveQueue;
use crate::base::{Counter, Counters};
use crate::link::Receive;

pub struct Receiver {
    pub(super) queue: ReceiveQueue,
    keeper: Keeper,
    alarm: Alarm,
    counters: Counters,
}

impl Receiver {
    pub(super) fn new(
        mut queue: ReceiveQueue,
        conditions: &Arc<Conditions>,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let keeper = Keeper::start(queue.pair(), conditions)?;
        queue.post_all()?;
        Ok(Self { queue, keeper, alarm: Alarm::new(conditions), counters })
    }

    #[inline(never)]
    fn repost(&mut self) {
        if self.queue.post_group().is_err() {
            self.keeper.report(Health::Bad);
        }
    }

    #[inline]
    fn recover_if_needed(&mut self) {
        if self.alarm.is_ringing() || !self.keeper.is_well() {
            self.recover();
        }
    }

    #[cold]
    fn recover(&mut self) {
        self.alarm.silence();
        if self.keeper.repair(self.queue.pair()) == Repair::Done {
            self.counters.bump(Counter::VerbsQueueRestarts);
            if self.queue.post_all().is_err() {
                self.keeper.report(Health::Bad);
            }
        }
    }
}

impl Receive for Receiver {
    #[inline(always)]
    fn receive(&mut self, mut deliver: impl FnMut(&[u8])) -> usize {
        let Some(batch) = self.queue.poll() else {
            self.recover_if_needed();
            return 0;
        };
        let count = batch.len();
        for completion in batch {
            match completion.datagram() {
                Some(datagram) => deliver(datagram),
                None => self.keeper.report(Health::Suspect),
            }
        }
        if self.queue.has_spent_group() {
            self.repost();
        }
        count
    }

    fn arm(&mut self) {
        // A failed queue pair would never wake anyone.
        self.recover_if_needed();
        self.queue.arm();
    }
}
