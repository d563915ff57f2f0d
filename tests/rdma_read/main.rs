//! Large messages by RDMA READ, from the lab's rxe1 to its rxe0. Counters tell how they went.
#![allow(unsafe_code, reason = "the tests lend memory and set limits")]

mod by_hand;
#[path = "../support/cables.rs"]
mod cables;
mod calls;
mod faults;
mod keys;
mod rails;
mod regions;
#[path = "../support/mod.rs"]
mod support;
mod transfers;

use std::time::Duration;

use spinwire::{Completion, Operation, Outcome, Peer, Settings, Worker};
use support::{counter, pattern, until, worker};

const THRESHOLD: usize = 64 << 10;
/// Not a whole number of pages or packets.
const LARGE: usize = THRESHOLD + 4321;
const TAG: u64 = 7;

/// The settings that every node of these tests starts from.
fn on(device: &str) -> Settings {
    assert!(std::env::var_os("SOFT_ROCE_LAB").is_some(), "use tests/lab/run");
    let settings =
        support::settings("verbs").device([device]).read_threshold(THRESHOLD).encryption(false);
    settings.peer_timeout(Duration::from_secs(600)).huge_pages(false).send_buffers(1024)
}

/// The bytes that this process has registered.
fn pinned() -> usize {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmPin:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Went {
    Read,
    Chunks,
}

/// A sender on rxe1, and its handle for a receiver.
struct Source {
    worker: Worker,
    peer: Peer,
}

impl Source {
    fn new(settings: Settings, receiver: &Worker) -> Self {
        let mut worker = worker(settings);
        Self { peer: worker.connect(&receiver.address()).unwrap(), worker }
    }

    /// A sender and a receiver that has begun to read from it.
    fn warm() -> (Self, Worker) {
        let mut receiver = worker(on("rxe0"));
        let mut source = Self::new(on("rxe1"), &receiver);
        source.send_until_read(&mut receiver);
        (source, receiver)
    }

    fn finish(&mut self, receiver: &mut Worker, operations: [Operation; 2]) -> [Completion; 2] {
        let (mut sent, mut received) = (None, None);
        until(|| {
            self.worker.poll();
            receiver.poll();
            sent = sent.take().or_else(|| self.worker.completion_of(operations[0]));
            received = received.take().or_else(|| receiver.completion_of(operations[1]));
            sent.is_some() && received.is_some()
        });
        [sent.unwrap(), received.unwrap()]
    }

    /// Sends a tagged message, and checks that it arrives whole.
    fn send(&mut self, receiver: &mut Worker, len: usize) -> Went {
        let seed = counter(receiver, "messages_received") as usize;
        how(receiver, |receiver| {
            let send = self.worker.post_send(self.peer, TAG, pattern(seed, len)).unwrap();
            let receive = receiver.post_receive(TAG, vec![0; len]).unwrap();
            let [sent, received] = self.finish(receiver, [send, receive]);
            assert_eq!(sent.outcome, Outcome::Sent);
            assert!(received.data() == sent.buffer, "{received:?}");
        })
    }

    fn send_until_read(&mut self, receiver: &mut Worker) {
        until(|| self.send(receiver, LARGE) == Went::Read);
    }
}

/// How the one large message of `transfer` went.
#[track_caller]
fn how(receiver: &mut Worker, transfer: impl FnOnce(&mut Worker)) -> Went {
    let count = |it: &mut Worker| ["transfers_read", "transfers_pipelined"].map(|n| counter(it, n));
    let before = count(receiver);
    transfer(receiver);
    let after = count(receiver);
    match [after[0] - before[0], after[1] - before[1]] {
        [1, 0] => Went::Read,
        [0, 1] => Went::Chunks,
        counts => panic!("read and in chunks: {counts:?}"),
    }
}
