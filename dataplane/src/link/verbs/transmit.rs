//! The sending half of a port.

use std::cell::Cell;
use std::sync::Arc;

use super::error::CallError;
use super::lane::Lane;
use super::recovery::{Alarm, Conditions};
use super::sys::{AddressHandle, Domain, PathAttributes, Registration, SendQueue, Target};
use super::{Endpoint, Options};
use crate::base::{Counters, PacketId, Pool};
use crate::link::{self, Transmit};

/// Polls after the last send until its queue is looked at. Only that shows whether an unsignalled
/// send has failed, and put off like this it is paid for in idle time.
const POLLS_UNTIL_LOOK: u32 = 4;

/// A queue pair of another port. It is for ports of the adapter that resolved it.
pub struct Destination {
    target: Target,
    lane: u32,
    /// How many of the adapter's redirections it has caught up with.
    redirections: Cell<u32>,
}

impl Destination {
    pub(super) fn new(handle: Arc<AddressHandle>, remote: &Endpoint, lane: usize) -> Self {
        let target = Target::new(handle, remote.queue_pair, remote.qkey);
        Self { target, lane: lane as u32, redirections: Cell::new(0) }
    }

    #[inline]
    fn target(&self, redirections: u32) -> &Target {
        if self.redirections.get() != redirections {
            self.catch_up(redirections);
        }
        &self.target
    }

    #[cold]
    fn catch_up(&self, redirections: u32) {
        self.redirections.set(redirections);
        self.target.catch_up();
    }
}

pub struct Transmitter {
    lanes: Box<[Lane]>,
    /// Zero when no look is due.
    polls_until_look: u32,
    /// Packets since the last flush.
    queued: usize,
    /// As of the last look.
    redirections: u32,
    alarm: Alarm,
}

impl Transmitter {
    pub(super) fn new(
        domain: &Arc<Domain>,
        conditions: &Arc<Conditions>,
        options: &Options,
        mtu: usize,
        pool: &Pool,
        counters: Counters,
    ) -> Result<Self, CallError> {
        let memory = Arc::new(Registration::for_sending(domain, pool.region())?);
        let lane = |_| {
            let queue =
                SendQueue::new(domain, &memory, options.send_depth, options.inline.min(mtu))?;
            Lane::new(queue, conditions, options.send_depth, mtu, pool.capacity(), counters.clone())
        };
        let lanes = (0..options.send_queues).map(lane).collect::<Result<_, _>>()?;
        Ok(Self {
            lanes,
            polls_until_look: 0,
            queued: 0,
            redirections: 0,
            alarm: Alarm::new(conditions),
        })
    }

    #[inline(never)]
    fn flush_lanes(&mut self, pool: &mut Pool) {
        self.polls_until_look = 1;
        self.lanes.iter_mut().for_each(|lane| lane.flush(pool));
    }

    #[inline(never)]
    fn look(&mut self, pool: &mut Pool) -> bool {
        let disturbed = self.alarm.silence();
        self.redirections = self.alarm.redirections();
        let mut is_busy = false;
        for lane in &mut self.lanes {
            is_busy |= lane.look(disturbed, pool);
        }
        self.polls_until_look = is_busy.into();
        is_busy
    }
}

impl Transmit for Transmitter {
    type Destination = Destination;

    #[inline]
    fn send(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.polls_until_look = POLLS_UNTIL_LOOK;
        self.lanes[to.lane as usize].send(to.target(self.redirections), packet, len, pool);
    }

    #[inline]
    fn queue(&mut self, to: &Destination, packet: PacketId, len: usize, pool: &mut Pool) {
        self.queued += 1;
        // Most bursts are of one packet, and the first of any other gains by leaving at once.
        if self.queued == 1 {
            self.send(to, packet, len, pool);
        } else {
            self.lanes[to.lane as usize].queue(to.target(self.redirections), packet, len, pool);
        }
    }

    #[inline]
    fn flush(&mut self, pool: &mut Pool) {
        if std::mem::take(&mut self.queued) > 1 {
            self.flush_lanes(pool);
        }
    }

    #[inline]
    fn reap(&mut self, pool: &mut Pool) -> bool {
        match self.polls_until_look {
            2.. => {
                self.polls_until_look -= 1;
                true
            }
            0 if !self.alarm.is_ringing() => false,
            _ => self.look(pool),
        }
    }

    fn reap_now(&mut self, pool: &mut Pool) {
        self.look(pool);
    }

    fn backlog(&self) -> usize {
        self.lanes.iter().map(Lane::backlog).sum()
    }
}

impl link::Transmitter {
    /// The path that datagrams take to `to`, if this link can read remote memory along it.
    pub fn path_to(&self, to: &link::Destination, mtu: usize) -> Option<PathAttributes> {
        let (Self::Verbs(link), link::Destination::Verbs(to)) = (self, to) else { return None };
        Some(PathAttributes::new(&to.target, link.alarm.pkey_index(), mtu))
    }
}
