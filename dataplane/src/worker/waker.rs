//! A descriptor that becomes readable when a worker has work.
//!
//! Peers ring a futex, which `epoll` cannot watch. So a thread sleeps on that in the owner's place,
//! and then writes to an eventfd.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use rustix::event::{EventfdFlags, eventfd};

use super::Driver;
use super::idle::{AWAKE, longest_sleep};

pub struct Waker {
    descriptor: Arc<OwnedFd>,
    /// Each is one sleep of the thread, which ends once this is dropped.
    limits: mpsc::Sender<Duration>,
    sleep_ended: mpsc::Receiver<()>,
    /// The latest end of a sleep that is not known to be over.
    armed_until: Option<Instant>,
    idle_since: Option<Instant>,
}

impl Waker {
    pub fn new(driver: &Driver) -> std::io::Result<Self> {
        let descriptor = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?);
        let ((limits, sleeps), (report, sleep_ended)) = (mpsc::channel(), mpsc::channel());
        let (doorbell, activity) = (driver.doorbell().clone(), driver.activity.clone());
        let signalled = descriptor.clone();
        std::thread::Builder::new().name("spinwire-waker".into()).spawn(move || {
            for limit in sleeps {
                doorbell.sleep(limit);
                activity.set_parked(false);
                // Upkeep follows the doorbell, and the control thread does not ring for a sleeper.
                doorbell.ring_for_mail();
                let _ = (rustix::io::write(&signalled, &1_u64.to_ne_bytes()), report.send(()));
            }
        })?;
        Ok(Self { descriptor, limits, sleep_ended, armed_until: None, idle_since: None })
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }

    /// Says whether the owner, whose last turn did `work`, may now sleep on the descriptor.
    pub fn arm(&mut self, work: usize, driver: &mut Driver) -> Option<bool> {
        if !driver.doorbell().is_sleep_announced() {
            self.disarm(driver);
        }
        let (start, mut work, mut is_prepared) = (Instant::now(), work, false);
        let mut next_timer = Some(Duration::ZERO);
        while work == 0 && !is_prepared && next_timer.is_some() && start.elapsed() < 10 * AWAKE {
            is_prepared = driver.prepare_to_sleep();
            work = driver.poll()?;
            next_timer = driver.time_to_sleep();
        }
        self.idle_since.take_if(|_| work > 0);
        let Some(next_timer) = next_timer.filter(|_| is_prepared && work == 0) else {
            return Some(false);
        };
        let now = Instant::now();
        let idle_for = now - *self.idle_since.get_or_insert(now);
        let limit = longest_sleep(idle_for).max(AWAKE).min(next_timer);
        Some(match self.armed_until {
            // Threads that take turns at one worker must not wake each other for nothing.
            Some(until) if until <= now + limit => true,
            Some(_) => {
                self.disarm(driver);
                false
            }
            None if driver.doorbell().announce_sleep() => {
                driver.activity.set_parked(true);
                self.armed_until = Some(now + limit);
                self.limits.send(limit).is_ok()
            }
            None => false,
        })
    }

    fn disarm(&mut self, driver: &Driver) {
        if self.armed_until.take().is_some() {
            if self.sleep_ended.try_recv().is_err() {
                driver.doorbell().end_sleep();
                let _ = self.sleep_ended.recv();
            }
            let _ = rustix::io::read(&self.descriptor, &mut [0; 8]);
        }
    }
}
