//! Groups that stay on loopback, and numbered messages for them.
#![allow(dead_code, reason = "each test target uses a part")]

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::ops::Range;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use spinwire::{
    Cause, Delivery, Group, Publisher, PublisherOptions, Settings, Subscriber, SubscriberOptions,
    Worker,
};

use crate::process::KEY;
use crate::support::{accepted, settings, with};
use crate::talker::bytes;

/// Empty, in one packet, and in several.
const SIZES: [usize; 7] = [8, 200, 0, 1400, 33, 5000, 1];

pub fn message(sequence: u64) -> &'static [u8] {
    bytes(sequence as usize, SIZES[sequence as usize % SIZES.len()])
}

/// How a group is carried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Way {
    Ring,
    Multicast,
    Unicast,
}

pub const WAYS: [Way; 3] = [Way::Ring, Way::Multicast, Way::Unicast];

/// A group and a loopback address that no other test has.
#[derive(Clone, Copy, Debug)]
pub struct Venue {
    pub way: Way,
    number: [u8; 3],
}

impl Venue {
    pub fn new(way: Way) -> Self {
        static COUNT: AtomicU8 = AtomicU8::new(1);
        let [low, high, ..] = std::process::id().to_le_bytes();
        Self { way, number: [high, low, COUNT.fetch_add(1, Relaxed)] }
    }

    pub fn to_bytes(self) -> [u8; 4] {
        let [a, b, c] = self.number;
        [self.way as u8, a, b, c]
    }

    pub fn from_bytes(bytes: &[u8]) -> Self {
        Self { way: WAYS[usize::from(bytes[0])], number: bytes[1..].try_into().unwrap() }
    }

    fn address(self, first: u8, port: u16) -> SocketAddrV4 {
        let [a, b, c] = self.number;
        SocketAddrV4::new(Ipv4Addr::new(first, a, b, c), port)
    }

    pub fn group(self) -> Group {
        self.address(239, 7500).try_into().unwrap()
    }

    /// Not on the groups' port, which subscribers that share a socket hold on every address.
    pub fn unicast(self) -> Option<SocketAddr> {
        (self.way == Way::Unicast).then(|| self.address(127, 7501).into())
    }

    pub fn settings(self) -> Settings {
        let link = if self.way == Way::Ring { "shm" } else { "udp" };
        with(settings(link), &[("multicast_ttl", "0"), ("mtu", "1472")]).key(KEY)
    }

    pub fn publishing(self) -> PublisherOptions {
        let options = PublisherOptions::new(self.group()).history(256 << 10);
        self.unicast().into_iter().fold(options, PublisherOptions::listen)
    }

    pub fn subscribing(self) -> SubscriberOptions {
        let options = SubscriberOptions::new(self.group());
        self.unicast().into_iter().fold(options, SubscriberOptions::connect)
    }
}

/// Publishes the next numbered messages until there have been `total`, or one is refused. Returns
/// how many there have been.
pub fn offer(worker: &mut Worker, publisher: Publisher, total: u64) -> u64 {
    let next = worker.publisher_info(publisher).unwrap().next;
    let mut sequences = next..=total;
    let refused = sequences.find(|&it| !accepted(worker.publish(publisher, message(it))));
    refused.map_or(total, |sequence| sequence - 1)
}

/// What a subscriber was told, apart from messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Told {
    Joined { next: u64, restarted: bool },
    Gap(Range<u64>),
    Ended,
    Failed(Cause),
}

pub const JOINED: Told = Told::Joined { next: 1, restarted: false };

/// A subscriber to one publisher at a time, which checks that nothing is skipped or damaged.
pub struct Hearer {
    pub worker: Worker,
    pub subscriber: Subscriber,
    /// The first sequence number that nothing has covered.
    pub next: u64,
    pub told: Vec<Told>,
}

impl Hearer {
    pub fn new(mut worker: Worker, options: SubscriberOptions) -> Self {
        Self { subscriber: worker.subscribe(options).unwrap(), worker, next: 0, told: Vec::new() }
    }

    /// Polls once and takes all that has come. Returns how much work that was.
    pub fn turn(&mut self) -> usize {
        let mut work = self.worker.poll();
        while let Some(delivery) = self.worker.next_delivery(&mut self.subscriber) {
            work += 1;
            self.told.push(match delivery {
                Delivery::Message { sequence, data, .. } => {
                    assert!(sequence == self.next && data == message(sequence), "{sequence}");
                    self.next += 1;
                    continue;
                }
                Delivery::Gap { missed, .. } => {
                    assert_eq!(std::mem::replace(&mut self.next, missed.end), missed.start);
                    Told::Gap(missed)
                }
                Delivery::Joined { next, restarted, .. } => {
                    self.next = next;
                    Told::Joined { next, restarted }
                }
                Delivery::Ended { .. } => Told::Ended,
                Delivery::Failed { failure, .. } => Told::Failed(failure.cause()),
                other => panic!("{other:?}"),
            });
        }
        work
    }

    /// Takes what comes, and idles as the settings say, until `is_done`.
    #[track_caller]
    pub fn until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let start = std::time::Instant::now();
        while !is_done(self) {
            assert!(start.elapsed() < crate::support::PATIENCE, "{:?} at {}", self.told, self.next);
            let work = self.turn();
            self.worker.idle(work);
        }
    }

    #[track_caller]
    pub fn until_ended(&mut self) {
        self.until(|hearer| hearer.told.last() == Some(&Told::Ended));
    }
}
