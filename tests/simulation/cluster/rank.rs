//! One process of a cluster: a control thread, a worker, and a program that greets other ranks.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use spinwire_control::simulated::{Directory, Enclosure, Engine, Profile, Secret, VERSIONS};
use spinwire_dataplane::base::{Clock, Counters, MICROSECOND, NEVER, Nanos, Peer, Request};
use spinwire_dataplane::protocol::{Event, SendError};

use super::wiring::{self, Wiring};
use super::{PEER_TIMEOUT, TICK};
use crate::host::{Host, Setup};

/// What a control thread takes for a request, and for each datagram that it receives or sends.
const CONTROL_COST: Nanos = 5 * MICROSECOND;
/// Polls in one tick, while they find work.
const POLLS: usize = 8;

pub struct Rank {
    number: usize,
    pub host: Host,
    pub control: Engine<Wiring>,
    pub control_counters: Counters,
    directory: Arc<Mutex<Directory>>,
    /// The control socket's queue, with each datagram's sender.
    pub inbox: VecDeque<(usize, Vec<u8>)>,
    control_free_at: Nanos,
    control_alarm: Nanos,

    /// The ranks that are yet to be greeted, and how many greetings may be unconfirmed at once.
    plan: Box<dyn Iterator<Item = usize>>,
    next: Option<usize>,
    window: usize,
    /// Each with its message's number.
    unconfirmed: VecDeque<(Peer, u64)>,
    /// How many greetings have come, and the sum of their senders' numbers.
    pub greeted: (usize, usize),
    /// Events that tell of trouble.
    pub failures: Vec<Event>,
}

impl Rank {
    pub fn new(number: usize, setup: Setup, clock: &Clock) -> Self {
        let host = Host::new(setup, 0, clock);
        let (node, locator, secret) = wiring::credentials(number);
        let profile = Profile {
            node,
            name: format!("nid{number:06}:{}", 1_000_000 + number),
            locator,
            secret: Secret::new(&secret),
            listens: false,
            key_log: Default::default(),
            versions: VERSIONS,
            peer_timeout: PEER_TIMEOUT,
            fail_on_timeout: true,
            is_timeout_chosen: true,
        };
        let wiring = Wiring { mailbox: host.mailbox.clone(), sent: Vec::new(), jobs: Vec::new() };
        let control_counters = Counters::default();
        let mut control = Engine::new(profile, wiring, control_counters.clone(), &secret);
        let directory = Arc::new(Mutex::new(Directory::new(1 << 20)));
        control.attach(0, directory.clone());
        Self {
            number,
            host,
            control,
            control_counters,
            directory,
            inbox: VecDeque::new(),
            control_free_at: 0,
            control_alarm: NEVER,
            plan: Box::new(std::iter::empty()),
            next: None,
            window: 0,
            unconfirmed: VecDeque::new(),
            greeted: (0, 0),
            failures: Vec::new(),
        }
    }

    /// The handle for a rank, as from `Worker::peer`.
    pub fn peer(&mut self, rank: usize) -> Peer {
        let peer = self.directory.lock().expect("no panic").know(&wiring::address(rank));
        let peer = peer.expect("room for it");
        self.host.core(|core| core.peers.know(peer));
        peer
    }

    /// Sends one message to each of `ranks`, with at most `window` not yet known to be handled.
    pub fn greet(&mut self, mut ranks: impl Iterator<Item = usize> + 'static, window: usize) {
        (self.next, self.window) = (ranks.next(), window);
        self.plan = Box::new(ranks);
    }

    /// Whether every greeting has been handled, and the worker owes nothing.
    pub fn is_done(&mut self) -> bool {
        self.next.is_none()
            && self.unconfirmed.is_empty()
            && self.host.core(|core| !core.has_chores())
    }

    /// As much as the control thread gets through in one tick.
    pub fn run_control(&mut self, now: Nanos) {
        self.control_free_at = self.control_free_at.max(now);
        let mut is_awake = false;
        while self.control_free_at < now + TICK {
            let (datagram, request) = (self.inbox.pop_front(), self.host.requests.try_recv().ok());
            let taken = usize::from(datagram.is_some()) + usize::from(request.is_some());
            if taken == 0 && (is_awake || now < self.control_alarm) {
                break;
            } else if !std::mem::replace(&mut is_awake, true) {
                self.control.wake(now);
            }
            let sent_before = self.control.cx.host.sent.len();
            if let Some((from, bytes)) = datagram {
                self.control.receive(Some(wiring::endpoint(from)), &bytes, Enclosure::default());
            }
            request.into_iter().for_each(|request| self.grant(request));
            while let Some(job) = self.control.cx.host.jobs.pop() {
                self.control.prepared(job.key, Ok(wiring::prepare(&job)));
            }
            self.control.expire();
            let sent = self.control.cx.host.sent.len() - sent_before;
            self.control_free_at += (taken + sent) as Nanos * CONTROL_COST;
        }
        if is_awake {
            self.control_alarm = self.control.rest(NEVER).map_or(NEVER, |sleep| now + sleep);
        }
    }

    fn grant(&mut self, request: Request) {
        match request {
            Request::Contact { peer } => self.control.contact(0, peer),
            Request::Release { peer, failure, handled } => {
                self.control.release(0, peer, failure.cause(), handled);
            }
            Request::Dormant { peer } => self.control.dormant(0, peer),
            Request::Awake { peer, vitals, .. } => {
                self.control.awake(0, peer, vitals, "udp".into())
            }
            _ => {}
        }
    }

    pub fn run_program(&mut self) {
        let (own, greeted) = (self.number as u32, &mut self.greeted);
        for _ in 0..POLLS {
            let has_worked = self.host.poll(|_, message| {
                let (from, to) = message.data().split_first_chunk().expect("a greeting");
                assert_eq!(to, own.to_le_bytes(), "a greeting went astray");
                *greeted = (greeted.0 + 1, greeted.1 + u32::from_le_bytes(*from) as usize);
            });
            if !has_worked {
                break;
            }
        }
        while let Some(event) = self.host.core(|core| core.next_event()) {
            self.failures.extend(Some(event).filter(|event| !matches!(event, Event::Up { .. })));
        }
        while let Some(&(peer, number)) = self.unconfirmed.front()
            && self.host.core(|core| core.status(peer).progress.handled) >= number
        {
            self.unconfirmed.pop_front();
        }
        while let Some(rank) = self.next.filter(|_| self.unconfirmed.len() < self.window) {
            let (peer, greeting) = (self.peer(rank), [own, rank as u32].map(u32::to_le_bytes));
            match self.host.sender(|sender| sender.send(peer, 0, greeting.as_flattened())) {
                Ok(number) => self.unconfirmed.push_back((peer, number)),
                Err(SendError::Busy) => break,
                Err(error) => panic!("rank {own}: {error}"),
            }
            self.next = self.plan.next();
        }
    }
}
