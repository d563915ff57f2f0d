//! One simulated process: a shipping worker, and the ends of it that a control thread would hold.

use std::sync::{Arc, mpsc};

use spinwire_dataplane::base::{
    Clock, Control, Counter, Counters, Limits, MICROSECOND, MemoryOptions, NEVER, Nanos, Peer,
    Pool, Request,
};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::shm::Doorbell;
use spinwire_dataplane::link::sim::{self, Cable};
use spinwire_dataplane::protocol::Message;
use spinwire_dataplane::worker::{Core, Sender};
use spinwire_dataplane::worker::{Driver, Mailbox, Parts, Rescue, Rescued};

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub limits: Limits,
    pub buffers: usize,
    pub rails: usize,
    /// Datagrams that can wait at a port.
    pub port_room: usize,
    /// The longest time from one poll to the next, while there is work.
    pub pace: Nanos,
}

impl Default for Setup {
    fn default() -> Self {
        Self { limits: Limits::default(), buffers: 2048, rails: 1, port_room: 2048, pace: 200 }
    }
}

struct Requests(mpsc::Sender<Request>);

impl Control for Requests {
    fn request(&self, request: Request) {
        // Nobody listens to a host that has crashed.
        let _ = self.0.send(request);
    }
}

pub struct Host {
    pub driver: Driver,
    pub setup: Setup,
    /// The latest handle for each other host.
    pub peers: Vec<Option<Peer>>,
    pub now: Nanos,
    /// Set by a program that has done what it was to do.
    pub has_stopped: bool,
    pub(crate) rescue: Box<dyn Rescue>,
    pub(crate) mailbox: Mailbox,
    pub(crate) requests: mpsc::Receiver<Request>,
    pub(crate) cables: Vec<Arc<Cable>>,
    /// When the host next runs, and the soonest that it can.
    pub(crate) wake_at: Nanos,
    pub(crate) free_at: Nanos,
    /// The program does not run before this, and rescue only if `is_rescued`.
    pub(crate) paused_until: Nanos,
    pub(crate) is_rescued: bool,
    counters: Counters,
}

impl Host {
    pub(crate) fn new(setup: Setup, hosts: usize, clock: &Clock) -> Self {
        let (ports, cables) =
            (0..setup.rails).map(|_| sim::port(LinkKind::Udp, setup.port_room)).unzip();
        let mailbox = Mailbox::new(Doorbell::create().expect("a doorbell").0);
        let (sender, requests) = mpsc::channel();
        let counters = Counters::default();
        let (driver, rescue) = Driver::new(Parts {
            limits: setup.limits,
            clock: clock.clone(),
            counters: counters.clone(),
            ports,
            pool: Pool::new(setup.buffers, MemoryOptions::default()).expect("a pool"),
            mailbox: mailbox.clone(),
            surveys: Default::default(),
            control: Box::new(Requests(sender)),
        })
        .expect("a worker");
        let now = clock.now();
        Self {
            driver,
            setup,
            peers: vec![None; hosts],
            now,
            has_stopped: false,
            rescue,
            mailbox,
            requests,
            cables,
            wake_at: now,
            free_at: now,
            paused_until: 0,
            is_rescued: false,
            counters,
        }
    }

    pub fn peer(&self, host: usize) -> Peer {
        self.peers[host].expect("the hosts were introduced")
    }

    pub fn count(&self, counter: Counter) -> u64 {
        self.counters.get(counter)
    }

    /// Returns whether there was work, in which case the host runs again at once.
    pub fn poll(&mut self, handler: impl FnMut(&mut Sender<'_>, Message<'_>)) -> bool {
        let worked = self.driver.poll_with(handler).expect("a usable worker") > 0;
        if worked {
            self.wake_in(0);
        }
        worked
    }

    pub fn core<R>(&mut self, work: impl FnOnce(&mut Core) -> R) -> R {
        self.driver.core(work).expect("a usable worker")
    }

    pub fn sender<R>(&mut self, work: impl FnOnce(&mut Sender<'_>) -> R) -> R {
        self.driver.core(|core| work(&mut core.sender())).expect("a usable worker")
    }

    /// Has the host run within `delay`. It also runs for each datagram, command and timer.
    pub fn wake_in(&mut self, delay: Nanos) {
        self.wake_by(self.now.saturating_add(delay));
    }

    pub(crate) fn wake_by(&mut self, time: Nanos) {
        self.wake_at = self.wake_at.min(time.max(self.free_at));
    }

    /// Runs `program` or, during a pause, the rescue.
    pub(crate) fn take_turn(&mut self, now: Nanos, pace: Nanos, program: impl FnOnce(&mut Self)) {
        (self.now, self.wake_at, self.free_at) = (now, NEVER, now + pace);
        if now >= self.paused_until {
            program(self);
            let (deadline, has_urgent) = self.core(|core| {
                (core.cx.io.network.next_deadline, !core.cx.io.network.urgent.is_empty())
            });
            let has_news = self.mailbox.doorbell().has_rung()
                || self.cables.iter().any(|cable| !cable.incoming.is_empty());
            self.wake_by(if has_urgent || has_news { now } else { deadline });
        } else if self.is_rescued {
            // A thread that sleeps is slower to answer than one that polls.
            self.free_at = now + 20 * MICROSECOND;
            if let Rescued::Busy(wait) = self.rescue.rescue() {
                self.wake_in(wait.as_nanos() as Nanos);
            }
            self.wake_by(self.paused_until);
        } else {
            (self.wake_at, self.free_at) = (self.paused_until, self.paused_until);
        }
    }
}
