//! Handling the events of the node's RDMA devices.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::epoll;
use spinwire_dataplane::base::{Counters, MILLISECOND, Nanos};

use super::{Source, SystemHost, WorkerMonitor};
use crate::notices::Notices;
use crate::ports::{Device, DeviceNews};

const TIDY_INTERVAL: Nanos = 500 * MILLISECOND;

pub struct Devices {
    all: Vec<Arc<dyn Device>>,
    notices: Notices,
    counters: Counters,
    next_tidy: Nanos,
}

impl Devices {
    pub fn new(all: &[Arc<dyn Device>], notices: Notices, counters: Counters) -> Self {
        Self { all: all.into(), notices, counters, next_tidy: 0 }
    }

    pub(super) fn sources(&self) -> impl Iterator<Item = (BorrowedFd<'_>, Source)> {
        self.all.iter().enumerate().map(|(index, it)| (it.descriptor(), Source::Device(index)))
    }

    /// Returns whether workers should poll their verbs ports.
    pub(super) fn take_events(&self, index: usize, epoll: BorrowedFd<'_>) -> bool {
        let news = self.all[index].take_events(&self.notices);
        if news == DeviceNews::Lost {
            let _ = epoll::delete(epoll, self.all[index].descriptor());
        }
        news != DeviceNews::None
    }

    /// Returns whether it was due.
    pub(super) fn tidy(&mut self, now: Nanos, host: &mut SystemHost) -> bool {
        let is_due = now >= self.next_tidy;
        if is_due {
            self.next_tidy = now + TIDY_INTERVAL;
            self.all.iter().for_each(|device| device.tidy(&self.counters));
            for repairs in self.all.iter().map(|device| device.repairs(&self.notices)) {
                repairs.task.into_iter().for_each(|task| host.blocking.run(task));
                if repairs.needs_workers {
                    host.monitors.values_mut().for_each(WorkerMonitor::ring_for_verbs);
                }
            }
        }
        is_due
    }
}
