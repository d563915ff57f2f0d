//! One turn of the poll loop.

use std::sync::Arc;

use super::dispatch::{self, Handler};
use super::ports::Ports;
use super::rescue::OwnerActivity;
use super::ring_readers::RingReaders;
use super::upkeep::{self, Upkeep};
use super::{Command, Core, Mailbox, Parts, Route, Sender, Survey, Surveys, datagrams, lifecycle};
use crate::base::{MICROSECOND, NEVER, Nanos, Peer, Request};
use crate::conduit::Io;
use crate::conduit::datagram::Network;
use crate::protocol::{Event, Message};

/// Commands obeyed in one poll.
const COMMANDS: usize = 16;
/// A poll that has done work lets the timers wait this long: its caller is about to reply.
const TIMER_SLACK: Nanos = 20 * MICROSECOND;

pub struct Engine {
    pub readers: RingReaders,
    // Declared before the core, whose pool the devices have registered.
    pub ports: Ports,
    pub core: Core,
    pub mailbox: Mailbox,
    pub activity: Arc<OwnerActivity>,
    /// Set by each answer to the doorbell, which undoes the preparations for a sleep.
    pub was_called: bool,
    /// Whether the groups have yet to hear of that.
    is_rung: bool,
    upkeep: Upkeep,
    surveys: Arc<Surveys>,
    /// One that is partly filled in.
    survey: Option<Box<Survey>>,
}

impl Engine {
    pub fn new(parts: Parts) -> Self {
        let Parts { limits, clock, counters, ports, pool, mailbox, surveys, control } = parts;
        let halves = ports
            .into_iter()
            .map(|it| ((it.transmitter, it.capabilities), (it.receiver, it.capabilities)));
        let (transmitters, receivers) = halves.unzip();
        let network = Network::new(transmitters, pool, limits.held_packets);
        Self {
            readers: RingReaders::default(),
            ports: Ports::new(receivers),
            core: Core::new(Io::new(network, limits, clock, counters, control)),
            mailbox,
            activity: Arc::default(),
            was_called: false,
            is_rung: false,
            upkeep: Upkeep::default(),
            surveys,
            survey: None,
        }
    }

    /// Does a bounded amount of work and returns how much.
    #[inline(always)]
    pub fn poll(&mut self, mut handler: impl FnMut(&mut Sender<'_>, Message<'_>)) -> usize {
        let mut work = 0;
        for reader in self.readers.hot() {
            work += reader.read(&mut self.core, &mut handler);
        }
        let is_rung = self.mailbox.doorbell().has_rung();
        if self.core.cx.io.wake_at != NEVER || is_rung {
            work += self.poll_beyond_rings(is_rung, &mut handler, &|| false);
        }
        work
    }

    /// Between its steps it stops early if `is_wanted`, which only a rescue needs.
    #[inline(always)]
    pub fn poll_beyond_rings(
        &mut self,
        is_rung: bool,
        handler: &mut impl FnMut(&mut Sender<'_>, Message<'_>),
        is_wanted: &dyn Fn() -> bool,
    ) -> usize {
        self.core.cx.io.read_clock();
        let mut work = if is_rung { self.answer_doorbell() } else { 0 };
        work += self.ports.poll(&mut self.core, handler);
        let due = self.core.cx.io.now.saturating_sub(if work > 0 { TIMER_SLACK } else { 0 });
        if due >= self.core.cx.io.wake_at {
            work += self.do_chores(due, handler, is_wanted);
        }
        work
    }

    /// Runs the timers up to `due`, and does all that has none.
    #[inline(never)]
    fn do_chores(
        &mut self,
        due: Nanos,
        handler: &mut Handler,
        is_wanted: &dyn Fn() -> bool,
    ) -> usize {
        let mut work = 0;
        if self.core.busy.len() + self.core.ending.len() != 0 {
            work += self.advance_busy(handler, is_wanted) + self.finish_endings();
        }
        if self.core.cx.io.now >= self.upkeep.due && !is_wanted() {
            self.do_upkeep(handler);
        }
        let core = &mut self.core;
        datagrams::service_urgent(core);
        core.coalescer.iter_mut().for_each(|it| it.on_poll(core.cx.io.now));
        if due >= core.cx.io.network.next_deadline {
            if due == core.cx.io.now {
                core.cx.io.network.caught_up_at = due;
            }
            datagrams::run_timers(core);
        }
        if core.groups.is_used() {
            work += core.serve_groups(std::mem::take(&mut self.is_rung));
        }
        let network = &core.cx.io.network;
        core.cx.io.wake_at = if core.groups.is_hot()
            || core.busy.len() + core.ending.len() + network.urgent.len() != 0
        {
            0
        } else if network.hot_ports != 0 || !network.timed.is_empty() {
            network.next_deadline.min(self.upkeep.due)
        } else {
            NEVER
        };
        work
    }

    #[cold]
    fn do_upkeep(&mut self, handler: &mut Handler) {
        self.upkeep.run(&mut self.core, &mut self.readers);
        self.ports.cool_silent(&mut self.core, !self.readers.is_empty(), handler);
        self.surveys.answer(&mut self.survey, &mut self.core, &self.readers);
    }

    /// Gives each busy peer one bounded step.
    #[inline(never)]
    fn advance_busy(&mut self, handler: &mut Handler, is_wanted: &dyn Fn() -> bool) -> usize {
        let (core, mut work, mut index) = (&mut self.core, 0, 0);
        while let Some(&peer) = core.busy.get(index).filter(|_| !is_wanted()) {
            work += datagrams::take_held(core, peer, handler);
            match core.peers.session(peer).map(|it| it.advance(&mut core.tagged, &mut core.cx)) {
                Some(Err(violation)) => lifecycle::cut_off(core, peer, violation),
                done => work += done.and_then(Result::ok).unwrap_or(0),
            }
            work += dispatch::replay(core, peer, handler);
            match core.peers.session(peer) {
                Some(session) if session.has_work(&core.cx) => index += 1,
                session => {
                    session.into_iter().for_each(|session| session.is_busy = false);
                    core.busy.swap_remove(index);
                }
            }
        }
        while let Some(peer) = core.cx.reads.evicted.pop() {
            core.schedule(peer);
        }
        work
    }

    #[cold]
    #[inline(never)]
    fn answer_doorbell(&mut self) -> usize {
        let (calls, now) = (self.mailbox.doorbell().answer(), self.core.cx.io.now);
        (self.was_called, self.is_rung) = (true, true);
        self.core.cx.io.wake_at = 0;
        let mut work = 0;
        if calls.mail() {
            self.activity.answered(now);
            while work < COMMANDS
                && let Some(command) = self.mailbox.take()
            {
                self.obey(command);
                work += 1;
            }
            if work == COMMANDS {
                self.mailbox.doorbell().ring_for_mail();
            }
        }
        for port in (0..self.ports.len()).filter(|&port| calls.port(port)) {
            self.ports.on_readable(port, &mut self.core);
        }
        work + self.readers.answer(calls, now, |peer| upkeep::heed_signals(&mut self.core, peer))
    }

    fn obey(&mut self, command: Command) {
        let core = &mut self.core;
        match command {
            Command::Connected { peer, route: Route::Network(route), vitals } => {
                self.ports.count_peer(lifecycle::connect_network(core, peer, route, vitals), 1);
            }
            Command::Connected { peer, route: Route::Shm(attachment), vitals } => {
                if let Some(ring) = lifecycle::connect_shm(core, peer, attachment, vitals) {
                    self.readers.add(peer, ring, core.cx.io.now);
                    upkeep::heed_signals(core, peer);
                }
            }
            Command::Ended { peer, failure, handled } => {
                // Its last packets may be in a port's queue, and would be refused after this.
                self.ports.warm_all_with_peers(core);
                let mut put_back: &mut Handler = &mut |_, message| message.put_back();
                self.ports.poll(core, &mut put_back);
                core.peers.know(peer);
                lifecycle::end(core, peer, failure, handled, false);
            }
            Command::Dialled { peer, dial, address } => core.on_dialled(peer, dial, address),
            Command::DialFailed { dial, failure, is_final } => {
                core.on_dial_failed(dial, failure, is_final);
            }
            Command::Stalled { peer } => core.announce_unless_ended(peer, Event::Stalled { peer }),
            Command::Resumed { peer } => core.announce_unless_ended(peer, Event::Resumed { peer }),
            Command::Moved { peer, destination, is_new } => {
                let session = core.peers.session(peer).filter(|it| it.ending.is_none());
                if let Some(connection) = session.and_then(|it| it.endpoint.conduit.datagram_mut())
                {
                    connection.try_destination(destination, is_new, &mut core.cx.io);
                }
            }
        }
    }

    /// See [`Driver::wind_up`](super::Driver::wind_up). Unless `is_orderly`, each connection ends as aborted.
    pub fn wind_up(&mut self, is_orderly: bool) -> Option<usize> {
        lifecycle::wind_up(&mut self.core, is_orderly);
        self.readers.review_all();
        let work = self.finish_endings();
        let is_over = self.core.change_groups().wind_up() && self.core.peers.awake().is_empty();
        if is_over && self.core.groups.is_used() {
            // The last subscriber may just have been given up.
            self.core.serve_groups(false);
        }
        (!is_over).then(|| work + self.poll(|_, message| message.put_back()))
    }

    /// Lets go of the peers that have ended and have nothing left to deliver.
    pub fn finish_endings(&mut self) -> usize {
        if self.core.ending.is_empty() {
            return 0;
        }
        let mut ending = std::mem::take(&mut self.core.ending);
        let before = ending.len();
        ending.retain(|&peer| !self.finish(peer));
        let finished = before - ending.len();
        self.core.ending = ending;
        finished
    }

    fn finish(&mut self, peer: Peer) -> bool {
        let is_spent = self.readers.is_spent(peer.index());
        let Some(ports) = lifecycle::finish(&mut self.core, peer, is_spent) else {
            if !is_spent {
                self.readers.warm(peer.index(), self.core.cx.io.now);
            }
            return false;
        };
        if let Some(ring) = self.readers.remove(peer) {
            self.core.cx.io.control.request(Request::Discard(Box::new(ring)));
        }
        self.ports.count_peer(ports, -1);
        true
    }
}
