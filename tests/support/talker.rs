//! A worker that sends numbered messages of every kind of size, and checks each that it gets.
#![allow(dead_code, reason = "each test target uses a part")]

use std::collections::HashMap;
use std::fmt::Display;
use std::ops::{Deref, DerefMut};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use spinwire::{Completion, Event, Failure, Node, Operation, Peer, SendError, Settings, Worker};

use crate::support::{counter, pattern, until};

/// In one packet, in fragments, and by rendezvous.
const SIZES: [usize; 11] = [8, 200, 17, 1400, 5000, 64, 32_768, 9, 100_000, 700, 3000];

/// `len` bytes that differ from those of any nearby `number`. At most 32 MiB.
pub fn bytes(number: usize, len: usize) -> &'static [u8] {
    static SMALL: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 1 << 18));
    static LARGE: LazyLock<Vec<u8>> = LazyLock::new(|| pattern(0, 1 << 20).repeat(33));
    &(if len <= 1 << 17 { &SMALL } else { &LARGE })[number % 65_521..][..len]
}

fn message(number: usize) -> &'static [u8] {
    bytes(number, SIZES[number % SIZES.len()])
}

pub struct Talker {
    worker: Worker,
    pub node: Node,
    sent: HashMap<Peer, usize>,
    received: HashMap<Peer, usize>,
    pub events: Vec<Event>,
}

impl Talker {
    pub fn start(settings: &Settings) -> Self {
        Self::on(Node::start(settings.clone()).unwrap())
    }

    pub fn on(node: Node) -> Self {
        let worker = node.worker().unwrap();
        Self { worker, node, sent: HashMap::new(), received: HashMap::new(), events: Vec::new() }
    }

    pub fn finish(self) -> Result<(), spinwire::Error> {
        self.worker.finish()
    }

    pub fn sent(&self, peer: Peer) -> usize {
        self.sent.get(&peer).copied().unwrap_or(0)
    }

    pub fn received(&self, peer: Peer) -> usize {
        self.received.get(&peer).copied().unwrap_or(0)
    }

    /// Drops all that is kept about a peer that has ended.
    pub fn forget(&mut self, ended: Peer) {
        self.sent.remove(&ended);
        self.received.remove(&ended);
        self.events.retain(
            |it| !matches!(it, Event::Up { peer, .. } | Event::Down { peer, .. } if *peer == ended),
        );
    }

    pub fn count(&mut self, name: &str) -> u64 {
        counter(&mut self.worker, name)
    }

    /// Sends the next messages until `total` have been accepted, or one is refused.
    pub fn offer(&mut self, peer: Peer, total: usize) -> Option<SendError> {
        let sent = self.sent.entry(peer).or_default();
        while *sent < total {
            match self.worker.send(peer, 0, message(*sent)) {
                Ok(_) => *sent += 1,
                Err(error) => return Some(error),
            }
        }
        None
    }

    /// Polls once. Each message must be the next one of its sender, and intact.
    pub fn turn(&mut self) {
        let work = self.worker.poll_with(|_, arrived| {
            let next = self.received.entry(arrived.peer()).or_default();
            assert!(arrived.data() == message(*next), "message {next} is wrong");
            *next += 1;
        });
        self.events.extend(std::iter::from_fn(|| self.worker.next_event()));
        self.worker.idle(work);
    }

    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            let is_done = done(self);
            if !is_done {
                self.turn();
            }
            is_done
        });
    }

    pub fn turn_for(&mut self, span: Duration) {
        let start = Instant::now();
        while start.elapsed() < span {
            self.turn();
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// One turn towards `total` messages each way. Says whether all have been handled.
    #[track_caller]
    pub fn step(&mut self, peer: Peer, total: usize) -> bool {
        self.offer(peer, total);
        self.turn();
        let progress = self.worker.progress(peer);
        let is_done = self.received(peer) >= total
            && self.sent(peer) >= total
            && progress.handled == progress.sent;
        if let Some(failure) = self.failures(peer).first() {
            assert!(is_done, "{failure}");
        }
        is_done
    }

    /// Exchanges messages with another process until there have been `total` each way.
    #[track_caller]
    pub fn talk(&mut self, peer: Peer, total: usize) {
        as_long_as_it_moves(|| (!self.step(peer, total)).then(|| self.received(peer)));
    }

    /// Connects to `other` if need be, and exchanges `count` more messages each way.
    #[track_caller]
    pub fn converse(&mut self, other: &mut Self, count: usize) -> (Peer, Peer) {
        let there = self.worker.connect(&other.address()).unwrap();
        let here = other.worker.connect(&self.address()).unwrap();
        let total = self.sent(there).max(other.sent(here)) + count;
        as_long_as_it_moves(|| {
            let is_done = self.step(there, total) & other.step(here, total);
            (!is_done).then(|| (self.received(there), other.received(here)))
        });
        (there, here)
    }

    pub fn failures(&self, of: Peer) -> Vec<Failure> {
        let failure = |event: &Event| match event {
            Event::Down { peer, failure, .. } if *peer == of => Some(failure.clone()),
            _ => None,
        };
        self.events.iter().filter_map(failure).collect()
    }

    /// Polls until the connection has ended, and a little longer to see that it is told only once.
    #[track_caller]
    pub fn down(&mut self, peer: Peer) -> Failure {
        self.until(|this| !this.failures(peer).is_empty());
        self.turn_for(Duration::from_millis(20));
        let [failure] = &self.failures(peer)[..] else { panic!("{:?}", self.events) };
        failure.clone()
    }

    #[track_caller]
    pub fn end_of(&mut self, operation: Operation) -> Completion {
        let mut completion = None;
        self.until(|this| {
            completion = this.completion_of(operation);
            completion.is_some()
        });
        completion.unwrap()
    }

    /// The node's notices, but for the one that says that a test has turned the direct path off.
    pub fn notices(&self) -> Vec<String> {
        self.node.notices().into_iter().filter(|it| !it.ends_with("mlx5_direct is false")).collect()
    }

    /// The node has exactly one notice, and it has all of `parts`.
    #[track_caller]
    pub fn has_one_notice(&mut self, parts: &[&str]) {
        // The xdp link tries shared memory first, which ends at a namespace's edge, and veth cannot steer.
        let is_of_setup = |it: &String| {
            (it.contains("in another network namespace") || it.contains("does not steer"))
                && std::env::var_os("SPINWIRE_TEST_XDP").is_some()
        };
        let notices = |this: &mut Self| {
            Vec::from_iter(this.notices().into_iter().filter(|it| !is_of_setup(it)))
        };
        self.until(|this| !notices(this).is_empty());
        let [notice] = &notices(self)[..] else { panic!("{:?}", self.notices()) };
        says(notice, parts);
    }
}

impl Deref for Talker {
    type Target = Worker;

    fn deref(&self) -> &Worker {
        &self.worker
    }
}

impl DerefMut for Talker {
    fn deref_mut(&mut self) -> &mut Worker {
        &mut self.worker
    }
}

/// Calls `turn` until it gives nothing. Patience starts afresh whenever what it gives changes.
#[track_caller]
pub fn as_long_as_it_moves<T: PartialEq>(mut turn: impl FnMut() -> Option<T>) {
    let mut state = turn();
    while let Some(before) = state.take() {
        until(|| {
            state = turn();
            state.as_ref() != Some(&before)
        });
    }
}

/// What the user reads has all of `parts`.
#[track_caller]
pub fn says(text: impl Display, parts: &[&str]) {
    let text = text.to_string();
    println!("{text}");
    parts.iter().for_each(|part| assert!(text.contains(part), "{part:?} is not in: {text}"));
}
