//! In steady state a polling thread neither allocates nor faults a page.
#![allow(unsafe_code)]

#[path = "support/group.rs"]
mod group;
#[path = "support/process.rs"]
mod process;
mod support;
#[path = "support/talker.rs"]
mod talker;

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use group::{Hearer, Venue, WAYS, message};
use spinwire::{Outcome, Settings};
use support::{Pair, accepted, counter, settings, until, with, worker};

thread_local!(static CALLS: Cell<u64> = const { Cell::new(0) });

/// Counts each thread's calls. Growing and zeroing come down to these two.
struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// In one packet, in fragments, by rendezvous, and large enough for both ends to share the copy.
const SIZES: [usize; 5] = [8, 1000, 12_000, 40_000, 200_000];
static DATA: [u8; 200_000] = [0; 200_000];

fn every_path() -> [Settings; 3] {
    [
        with(settings("shm"), &[("direct_threshold", "0")]),
        with(settings("shm"), &[("direct_copy", "false")]),
        with(settings("udp"), &[("mtu", "1472")]),
    ]
}

/// A stretch of 200 rounds of every size must pass without a call. Queues first grow to their
/// working size, which on a busy machine may take a few stretches.
fn settles(paths: &[Settings], mut round: impl FnMut(&mut Pair, usize)) {
    for (path, settings) in paths.iter().enumerate() {
        let at_start = CALLS.get();
        let mut pair = Pair::new(settings.clone());
        assert!(CALLS.get() > at_start, "the allocator counts");
        let mut calls = [u64::MAX; 5];
        let is_steady = calls.iter_mut().any(|calls| {
            let before = CALLS.get();
            (0..200).flat_map(|_| SIZES).for_each(|len| round(&mut pair, len));
            *calls = CALLS.get() - before;
            *calls == 0
        });
        assert!(is_steady, "path {path}: {calls:?}");
    }
}

fn active(paths: &[Settings]) {
    settles(paths, |Pair { near, far, to_far, .. }, len| {
        assert!(accepted(near.send(*to_far, 0, &DATA[..len])));
        let mut replied = None;
        until(|| {
            far.poll_with(|sender, request| {
                assert!(accepted(sender.send(request.peer(), 0, request.data())));
            });
            near.poll_with(|_, reply| replied = Some(reply.data().len()));
            replied == Some(len)
        });
    });
}

fn tagged(paths: &[Settings], is_expected: bool) {
    let mut buffers = Some((DATA.to_vec(), DATA.to_vec()));
    let mut tag = 0;
    settles(paths, |pair, len| {
        let (mut load, mut room) = buffers.take().unwrap();
        load.resize(len, 0);
        tag += 1;
        let mut post = |pair: &mut Pair| pair.far.post_receive(tag, std::mem::take(&mut room));
        let posted = is_expected.then(|| post(pair));
        let send = pair.near.post_send(pair.to_far, tag, load).unwrap();
        let receive = posted.unwrap_or_else(|| {
            pair.until(|pair| pair.far.probe(tag).is_some());
            post(pair)
        });
        let (receive, mut sent, mut received) = (receive.unwrap(), None, None);
        pair.until(|pair| {
            sent = sent.take().or_else(|| pair.near.completion_of(send));
            received = received.take().or_else(|| pair.far.completion_of(receive));
            sent.is_some() && received.is_some()
        });
        let (sent, received) = (sent.unwrap(), received.unwrap());
        assert!(matches!(received.outcome, Outcome::Received(status) if status.len == len));
        buffers = Some((sent.buffer, received.buffer));
    });
}

#[test]
fn active_messages_and_replies_allocate_nothing() {
    active(&every_path());
}

#[test]
fn tagged_messages_that_are_expected_allocate_nothing() {
    tagged(&every_path(), true);
}

#[test]
fn tagged_messages_that_are_unexpected_allocate_nothing() {
    tagged(&every_path(), false);
}

#[test]
#[ignore = "needs the software adapter; use tests/lab/run"]
fn messages_over_verbs_allocate_nothing() {
    let verbs = [settings("verbs").service_level(0)];
    active(&verbs);
    tagged(&verbs, true);
    tagged(&verbs, false);
}

#[test]
fn publishing_and_subscribing_allocate_nothing() {
    for venue in WAYS.map(Venue::new) {
        let mut near = worker(venue.settings());
        let publisher = near.publisher(venue.publishing()).unwrap();
        let mut hearer = Hearer::new(worker(venue.settings()), venue.subscribing());
        hearer.until(|hearer| hearer.next == 1);
        // Each stretch goes several times round the history, and lasts for several heartbeats.
        let mut calls = [u64::MAX; 5];
        let is_steady = calls.iter_mut().any(|calls| {
            let (before, start, first) = (CALLS.get(), Instant::now(), hearer.next);
            while hearer.next < first + 1000 || start.elapsed() < Duration::from_millis(120) {
                let sequence = hearer.next;
                let mut is_published = false;
                until(|| {
                    is_published =
                        is_published || accepted(near.publish(publisher, message(sequence)));
                    near.poll();
                    hearer.turn();
                    hearer.next > sequence
                });
            }
            *calls = CALLS.get() - before;
            *calls == 0
        });
        assert!(is_steady, "{venue:?}: {calls:?}");
    }
}

fn page_faults() -> i64 {
    // SAFETY: all zeros are a valid value, and it outlives the call.
    let usage = unsafe {
        let mut usage = std::mem::zeroed::<libc::rusage>();
        libc::getrusage(libc::RUSAGE_THREAD, &raw mut usage);
        usage
    };
    usage.ru_minflt + usage.ru_majflt
}

#[test]
fn the_first_messages_after_connecting_through_shared_memory_take_no_page_fault() {
    // The first pair pays for the pages of the code, and for this thread's stack.
    let [_, (faults, calls)] = [(); 2].map(|()| {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings("shm"));
        let before = (page_faults(), CALLS.get());
        // Enough to go all round the ring.
        for _ in 0..300 {
            assert!(accepted(near.send(to_far, 0, &DATA[..1000])));
            let mut has_arrived = false;
            while !has_arrived {
                far.poll_with(|_, _| has_arrived = true);
            }
        }
        let cost = (page_faults() - before.0, CALLS.get() - before.1);
        assert_eq!(counter(&mut far, "messages_received"), 300);
        cost
    });
    assert_eq!((faults, calls), (0, 0));
}
