//! Steady flows of active messages, checked as they arrive, for tests that stage one situation.

use std::cell::RefCell;
use std::rc::Rc;

use spinwire_dataplane::base::{Counter, Failure, MILLISECOND, Nanos};
use spinwire_dataplane::protocol::Event;
use spinwire_dataplane::wire::{Form, Header};

use crate::host::{Host, Setup};
use crate::network::{Path, Weather};
use crate::payload;
use crate::world::{Terms, World};

pub const ROUND_TRIP: Nanos = 2 * Weather::FAIR.delay;
/// A message that fills a packet of the largest MTU.
pub const FULL: usize = 4064;
pub const SECOND: Nanos = 1000 * MILLISECOND;

type Capture = Rc<RefCell<Vec<(Path, Vec<u8>)>>>;

#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    /// Since the flow began.
    pub after: Nanos,
    pub was_resent: bool,
}

/// Each has a channel of its own.
pub struct Flow {
    from: usize,
    to: usize,
    len: usize,
    count: usize,
    began: Nanos,
    pub sent: usize,
    pub arrivals: Vec<Arrival>,
}

#[derive(Debug)]
pub struct Down {
    pub host: usize,
    pub at: Nanos,
    pub failure: Failure,
    pub handled: u64,
}

pub struct Traffic {
    pub world: World,
    pub flows: Vec<Flow>,
    pub downs: Vec<Down>,
    /// Each host's news of a rail: which, and whether it is up.
    pub rail_news: Vec<Vec<(usize, bool)>>,
    /// Hosts that put every message back.
    pub deaf: Vec<usize>,
}

/// Enough for two hosts to fill a path, and quick to set up.
pub fn modest() -> Setup {
    let mut setup = Setup { buffers: 1024, ..Setup::default() };
    setup.limits.held_packets = 768;
    setup
}

impl Traffic {
    pub fn pair() -> Self {
        Self::star(&[modest(); 2], Terms::default(), Weather::FAIR)
    }

    /// Every other host is connected to host 0, and has measured the round trip.
    pub fn star(setups: &[Setup], terms: Terms, weather: Weather) -> Self {
        let mut world = World::new(1, setups, weather.healed());
        (1..setups.len()).for_each(|index| world.connect([0, index], terms));
        let (flows, downs, deaf) = Default::default();
        let rail_news = vec![Vec::new(); setups.len()];
        let mut traffic = Self { world, flows, downs, rail_news, deaf };
        traffic.run_for(MILLISECOND);
        traffic.world.network.weather = weather;
        traffic
    }

    /// Starts to send `count` messages of `len` bytes as fast as they are accepted.
    pub fn start(&mut self, from: usize, to: usize, count: usize, len: usize) -> usize {
        let began = self.world.now;
        self.flows.push(Flow { from, to, len, count, began, sent: 0, arrivals: Vec::new() });
        self.world.hosts[from].wake_by(began);
        self.flows.len() - 1
    }

    /// Gives up on all that the flows have yet to send or deliver.
    pub fn abandon(&mut self) {
        self.flows.iter_mut().for_each(|flow| flow.count = 0);
    }

    /// Returns whether `is_done` came to hold within `span`.
    pub fn run_until(&mut self, span: Nanos, is_done: impl Fn(&Self) -> bool) -> bool {
        let limit = self.world.now + span;
        while !is_done(self) && self.world.now < limit {
            let Self { world, flows, downs, rail_news, deaf } = self;
            world.step(limit, |index, host| {
                turn(index, host, flows, deaf.contains(&index));
                take_events(index, host, downs, &mut rail_news[index]);
            });
        }
        is_done(self)
    }

    pub fn run_for(&mut self, span: Nanos) {
        self.run_until(span, |_| false);
    }

    /// Runs until every flow has arrived, and returns how long that took.
    #[track_caller]
    pub fn finish(&mut self, within: Nanos) -> Nanos {
        let (start, is_done) = (self.world.now, |flow: &Flow| flow.arrivals.len() >= flow.count);
        let finished = self.run_until(within, |traffic| traffic.flows.iter().all(is_done));
        let arrived: Vec<_> = self.flows.iter().map(|flow| flow.arrivals.len()).collect();
        assert!(finished, "only {arrived:?} arrived in {within} ns; {:?}", self.downs);
        self.world.now - start
    }

    pub fn total(&self, counter: Counter) -> u64 {
        self.world.hosts.iter().map(|host| host.count(counter)).sum()
    }

    pub fn share_resent(&self) -> f64 {
        self.total(Counter::PacketsResent) as f64 / self.total(Counter::PacketsSent) as f64
    }

    /// Loses the datagrams with records at these places, counted from 0 and from now.
    pub fn lose(&mut self, places: &'static [usize]) {
        let mut place = 0..;
        self.world.network.filter = Some(Box::new(move |_, datagram| {
            Header::of(datagram).is_some_and(|header| header.is(Form::Ack))
                || !places.contains(&place.next().expect("no end"))
        }));
    }

    /// Keeps every datagram that is sent from now on.
    pub fn capture(&mut self) -> Capture {
        let capture = Capture::default();
        let kept = capture.clone();
        self.world.network.filter = Some(Box::new(move |path, datagram| {
            kept.borrow_mut().push((path, datagram.to_vec()));
            true
        }));
        capture
    }

    /// Cuts one rail between hosts 0 and 1, both ways.
    pub fn cut(&mut self, rail: usize) {
        self.world.network.cuts.extend([0, 1].map(|from| Path { from, to: 1 - from, rail }));
    }
}

fn turn(index: usize, host: &mut Host, flows: &mut [Flow], is_deaf: bool) {
    let now = host.now;
    host.poll(|_, message| {
        if is_deaf {
            return message.put_back();
        }
        let channel = usize::from(message.channel());
        let flow = &mut flows[channel];
        let next = flow.arrivals.len();
        assert!(next < flow.sent && message.data() == payload(next + channel, flow.len));
        flow.arrivals.push(Arrival { after: now - flow.began, was_resent: message.was_resent() });
    });
    for (channel, flow) in flows.iter_mut().enumerate().filter(|(_, flow)| flow.from == index) {
        while flow.sent < flow.count {
            let (peer, data) = (host.peer(flow.to), payload(flow.sent + channel, flow.len));
            if host.sender(|sender| sender.send(peer, channel as u8, data)).is_err() {
                break;
            }
            flow.sent += 1;
        }
    }
}

fn take_events(
    index: usize,
    host: &mut Host,
    downs: &mut Vec<Down>,
    rails: &mut Vec<(usize, bool)>,
) {
    while let Some(event) = host.core(|core| core.next_event()) {
        match event {
            Event::Down { failure, handled, .. } => {
                downs.push(Down { host: index, at: host.now, failure, handled });
            }
            Event::RailDown { rail, .. } => rails.push((rail, false)),
            Event::RailUp { rail, .. } => rails.push((rail, true)),
            _ => {}
        }
    }
}
