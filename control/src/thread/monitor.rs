//! Watching one worker's ports, and rescuing the worker when it is not polled.

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};
use spinwire_dataplane::base::{Clock, MILLISECOND, Nanos};
use spinwire_dataplane::worker::{Command, Mailbox, Rescue, Rescued};

use super::Source;
use super::alarm::Timer;
use super::gaps::Gaps;
use crate::address::WorkerId;
use crate::ports::Ports;
use crate::protocol::Attention;
use crate::protocol::message::LinkCode;

pub struct WorkerMonitor {
    id: WorkerId,
    pub ports: Arc<Ports>,
    mailbox: Mailbox,
    pub rescue: Option<Box<dyn Rescue>>,
    alarm: Option<Timer>,
    pub gaps: Gaps,
    pub attention: Attention,
    looked_at: Nanos,
    pub next_look: Nanos,
    /// One bit for each port that the worker wants to be rung for.
    asked: u32,
    /// One bit for each port in the epoll set. A socket there pays for it on every packet.
    watched: u32,
    /// Whether a port has become readable since the last look.
    has_fired: bool,
    /// Whether arrivals should bring on a rescue.
    wants_arrivals: bool,
}

impl WorkerMonitor {
    /// `clock` is the worker's.
    pub fn new(
        id: WorkerId,
        ports: Arc<Ports>,
        mailbox: Mailbox,
        clock: Clock,
        now: Nanos,
    ) -> Self {
        let attention = Attention::default();
        Self {
            id,
            ports,
            mailbox,
            rescue: None,
            alarm: None,
            gaps: Gaps::new(clock),
            attention,
            looked_at: now,
            next_look: now,
            asked: 0,
            watched: 0,
            has_fired: false,
            wants_arrivals: false,
        }
    }

    pub fn post(&mut self, command: Command) {
        self.mailbox.post(command);
        self.hurry();
    }

    fn hurry(&mut self) {
        if self.attention.unattended_since.is_some() {
            self.next_look = 0;
        }
    }

    /// Whether the owner has polled since the last look, or sleeps until there is work.
    fn is_attended(&mut self) -> bool {
        let Some(rescue) = &mut self.rescue else { return false };
        if rescue.is_parked() {
            self.gaps.excuse();
            return true;
        }
        self.gaps.ring(|| rescue.ring())
    }

    /// Rescues the worker if its owner has not polled since the last look.
    pub fn look(&mut self, now: Nanos, interval: Nanos, epoll: BorrowedFd<'_>) {
        let previous = std::mem::replace(&mut self.looked_at, now);
        self.mailbox.doorbell().beat();
        // On a grid, so that one wake serves every worker; but not so soon that none could poll.
        self.next_look = (now + interval / 2).next_multiple_of(interval);
        if self.is_attended() {
            self.attention = Attention::default();
        } else {
            let outcome = self.rescue.as_mut().map_or(Rescued::Occupied, |rescue| rescue.rescue());
            self.attention.unattended_since.get_or_insert(previous);
            self.attention.occupied = outcome == Rescued::Occupied;
            if let Rescued::Busy(wait) = outcome {
                self.next_look =
                    self.next_look.min(now + wait.as_nanos().min(interval.into()) as Nanos);
            }
        }
        // An occupied worker's ports stay readable, and a flood keeps any so. Neither may hold us.
        self.wants_arrivals = self.attention.unattended_since.is_some() && !self.attention.occupied;
        if std::mem::take(&mut self.has_fired) && self.wants_arrivals {
            self.wants_arrivals = false;
            self.next_look = self.next_look.min(now + MILLISECOND);
        }
        self.rewatch(epoll);
    }

    /// The timer by which the worker has its coalesced sends flushed.
    pub fn alarm(&mut self, epoll: BorrowedFd<'_>) -> rustix::io::Result<Timer> {
        if let Some(timer) = &self.alarm {
            return Ok(timer.clone());
        }
        let (timer, source) = (Timer::new()?, EventData::new_u64(Source::Alarm(self.id).code()));
        epoll::add(epoll, &timer, source, EventFlags::IN)?;
        Ok(self.alarm.insert(timer).clone())
    }

    pub fn on_alarm(&mut self) {
        if self.alarm.as_ref().is_some_and(Timer::has_rung) {
            self.rescue.iter_mut().for_each(|rescue| rescue.flush());
        }
    }

    /// Closing its descriptors would not do, as a forked child may have them too.
    pub fn unwatch(&mut self, epoll: BorrowedFd<'_>) {
        self.set_watched(0, epoll);
        self.alarm.iter().for_each(|timer| _ = epoll::delete(epoll, timer));
    }

    pub fn watch(&mut self, port: usize, epoll: BorrowedFd<'_>) {
        if port < self.ports.network().len() {
            self.asked |= 1 << port;
            self.rewatch(epoll);
        }
    }

    pub fn port_is_readable(&mut self, port: usize, epoll: BorrowedFd<'_>) {
        self.mailbox.doorbell().ring_for_port(port);
        self.asked &= !(1 << port);
        self.has_fired = true;
        self.hurry();
        self.rewatch(epoll);
    }

    pub fn ring_for_verbs(&mut self) {
        for (index, port) in self.ports.network().iter().enumerate() {
            if port.link() == LinkCode::VERBS {
                self.mailbox.doorbell().ring_for_port(index);
            }
        }
        self.hurry();
    }

    fn rewatch(&mut self, epoll: BorrowedFd<'_>) {
        self.set_watched(if self.wants_arrivals { u32::MAX } else { self.asked }, epoll);
    }

    fn set_watched(&mut self, wanted: u32, epoll: BorrowedFd<'_>) {
        let changed = wanted ^ self.watched;
        for (index, port) in self.ports.network().iter().enumerate() {
            let bit = 1 << index;
            if changed & bit == 0 {
                continue;
            }
            let outcome = if wanted & bit == 0 {
                epoll::delete(epoll, port.descriptor())
            } else {
                let source = EventData::new_u64(Source::Port(self.id, index).code());
                epoll::add(epoll, port.descriptor(), source, EventFlags::IN)
            };
            match outcome {
                Ok(()) => self.watched ^= bit,
                // Unable to watch, we ring at each look, and the worker sees for itself.
                Err(_) => self.mailbox.doorbell().ring_for_port(index),
            }
        }
    }
}
