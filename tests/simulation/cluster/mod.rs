//! Thousands of whole processes: the shipping control protocol and worker in each.
//!
//! It trades the detail of [`crate::world`] for size. Time moves in ticks, a datagram arrives within
//! one, and only a full queue loses it. `docs/rails.md` says what is modelled.

mod rank;
mod wiring;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use rank::Rank;
use spinwire_dataplane::base::{Clock, Limits, MICROSECOND, MILLISECOND, Nanos};
use spinwire_dataplane::link::sim;

use crate::host::Setup;

const TICK: Nanos = 100 * MICROSECOND;
/// How often a control thread rings its worker.
const LOOK: Nanos = 10 * MILLISECOND;
pub const PEER_TIMEOUT: Nanos = 10_000 * MILLISECOND;
/// The handshake datagrams that fit in a socket buffer of Linux's default size.
const CONTROL_QUEUE: usize = 184;

/// Small pools, and peers that doze off soon, so that thousands of ranks fit in one process.
fn setup() -> Setup {
    let limits =
        Limits { held_packets: 8, awake_peers: 0, dormant_after: MILLISECOND, ..Limits::default() };
    Setup { limits, buffers: 48, port_room: 256, ..Setup::default() }
}

pub struct Cluster {
    pub now: Nanos,
    pub ranks: BTreeMap<usize, Box<Rank>>,
    /// Datagrams of either kind that were sent, and that found a queue full.
    pub datagrams: u64,
    pub dropped: u64,
    clock: Clock,
    hand: Arc<quanta::Mock>,
    next_look: Nanos,
}

impl Cluster {
    pub fn new(size: usize) -> Self {
        let (clock, hand) = Clock::simulated();
        let ranks = BTreeMap::new();
        let mut this = Self { now: 0, ranks, datagrams: 0, dropped: 0, clock, hand, next_look: 0 };
        (0..size).for_each(|number| _ = this.start(number));
        this
    }

    pub fn start(&mut self, number: usize) -> &mut Rank {
        self.ranks.entry(number).or_insert(Box::new(Rank::new(number, setup(), &self.clock)))
    }

    pub fn rank(&mut self, number: usize) -> &mut Rank {
        self.ranks.get_mut(&number).expect("it has been started")
    }

    /// From cold, every rank sends a message to every other, starting with its neighbour. It keeps
    /// as many unconfirmed as `window` gives for its number.
    pub fn all_to_all(&mut self, window: impl Fn(usize) -> usize) {
        let size = self.ranks.len();
        for (&own, rank) in &mut self.ranks {
            rank.greet((1..size).map(move |step| (own + step) % size), window(own));
        }
        self.settle();
        for (own, rank) in &self.ranks {
            assert_eq!(rank.greeted, (size - 1, size * (size - 1) / 2 - own), "rank {own}");
        }
    }

    /// The part of an all-to-all, with everything sent at once, that involves every `stride`th rank.
    /// Those meet the whole storm, for a fraction of the work.
    pub fn storm(&mut self, stride: usize) {
        let size = self.ranks.len();
        let partners = move |own: usize| {
            let others = (1..size).map(move |step| (own + step) % size);
            others.filter(move |other| own.is_multiple_of(stride) || other.is_multiple_of(stride))
        };
        self.ranks.iter_mut().for_each(|(&own, rank)| rank.greet(partners(own), size));
        self.settle();
        for (&own, rank) in &self.ranks {
            assert_eq!(rank.greeted, (partners(own).count(), partners(own).sum()), "rank {own}");
        }
    }

    /// Has rank 0 exchange a message with each of `others`, half of which make the contact. They
    /// exist only a few at a time, and leave without a word.
    pub fn meet_in_passing(&mut self, others: std::ops::Range<usize>) {
        const AT_ONCE: usize = 32;
        for first in others.clone().step_by(AT_ONCE) {
            let batch = first..others.end.min(first + AT_ONCE);
            batch.clone().for_each(|number| _ = self.start(number));
            for turn in 0..2 {
                let leads = move |number: &usize| number % 2 == turn;
                for number in batch.clone().filter(leads) {
                    self.rank(number).greet([0].into_iter(), 1);
                }
                self.rank(0).greet(batch.clone().filter(move |it| !leads(it)), AT_ONCE);
                self.settle();
            }
            for number in batch {
                assert_eq!(self.ranks.remove(&number).map(|rank| rank.greeted), Some((1, 0)));
            }
        }
    }

    /// Runs until every greeting has been handled. Panics at a failure event.
    pub fn settle(&mut self) {
        let deadline = self.now + 2 * PEER_TIMEOUT;
        while !self.ranks.values_mut().all(|rank| rank.is_done()) {
            assert!(self.now < deadline, "no progress");
            self.tick(TICK);
            self.assert_no_failure();
        }
    }

    pub fn assert_no_failure(&self) {
        for (number, rank) in &self.ranks {
            assert!(rank.failures.is_empty(), "rank {number}: {:?}", rank.failures);
        }
    }

    /// Lets `span` pass in coarse steps, which suit a cluster that has little to do.
    pub fn idle(&mut self, span: Nanos) {
        (0..100).for_each(|_| self.tick(span / 100));
    }

    pub fn advance(&mut self, span: Nanos) {
        self.hand.increment(span);
        self.now += span;
    }

    fn tick(&mut self, span: Nanos) {
        self.advance(span);
        if self.now >= self.next_look {
            self.next_look = self.now + LOOK;
            self.ranks.values().for_each(|rank| rank.host.mailbox.doorbell().ring_for_mail());
        }
        for from in Vec::from_iter(self.ranks.keys().copied()) {
            let now = self.now;
            let rank = self.rank(from);
            rank.run_control(now);
            rank.run_program();
            self.carry(from);
        }
    }

    /// Takes all that a rank has sent to where it goes.
    pub fn carry(&mut self, from: usize) {
        for (to, datagram) in std::mem::take(&mut self.rank(from).control.cx.host.sent) {
            let inbox = self.ranks.get_mut(&to).map(|rank| &mut rank.inbox);
            let inbox = inbox.filter(|inbox| inbox.len() < CONTROL_QUEUE);
            let has_arrived = inbox.map(|inbox| inbox.push_back((from, datagram))).is_some();
            self.count(has_arrived);
        }
        let cable = self.rank(from).host.cables[0].clone();
        while let Some((sim::Destination(to), datagram)) = cable.outgoing.pop() {
            let has_arrived = self.ranks.get(&to).is_some_and(|rank| {
                rank.host.mailbox.doorbell().ring_for_port(0);
                rank.host.cables[0].incoming.push(datagram).is_ok()
            });
            self.count(has_arrived);
        }
    }

    fn count(&mut self, has_arrived: bool) {
        self.datagrams += 1;
        self.dropped += u64::from(!has_arrived);
    }
}
