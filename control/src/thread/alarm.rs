//! A timer that a worker sets, and that wakes the control thread.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};
use spinwire_dataplane::worker::Alarm;

#[derive(Clone)]
pub struct Timer(Arc<OwnedFd>);

impl Timer {
    pub fn new() -> rustix::io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self(timerfd_create(TimerfdClockId::Monotonic, flags)?.into()))
    }

    /// Whether it has rung since it was last set or asked.
    pub fn has_rung(&self) -> bool {
        rustix::io::read(self, &mut [0; 8]).is_ok()
    }
}

impl Alarm for Timer {
    fn set(&self, period: Duration) {
        let period = period.try_into().unwrap_or_default();
        let times = Itimerspec { it_interval: period, it_value: period };
        // It fails only for a bad descriptor or time.
        let _ = timerfd_settime(self, TimerfdTimerFlags::empty(), &times);
    }
}

impl AsFd for Timer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
