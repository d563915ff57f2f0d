//! What a key opens and for how long, and what comes of records that no correct peer sends.

use std::time::Instant;

use spinwire::{Buffer, Cause, Event, Operation, Outcome, Worker};
use spinwire_dataplane::link::verbs::{ReliablePair, RemoteKey};
use spinwire_dataplane::wire::{Done, Kind, PairEnd, PairTerms, PartRequest, RequestToSend};
use zerocopy::IntoBytes;

use crate::by_hand::ByHand;
use crate::support::{counter, pattern, until, worker};
use crate::{LARGE, Source, TAG, Went, on};

const OFFSET: usize = 100;
const LEN: usize = 10_000;

fn introduction(pair: u32) -> PairTerms {
    let [pair, queue_pair, first_packet, longest] = [pair, 0xff_0000, 0, 1 << 20].map(Into::into);
    PairTerms { pair, queue_pair, first_packet, longest, depth: 1, rail: 0 }
}

fn read(pair: &mut ReliablePair, key: RemoteKey) -> Option<Vec<u8>> {
    read_unless(pair, key, || false)
}

/// What a read brings, if anything, by the time that it ends or `is_in_vain` says true.
fn read_unless(
    pair: &mut ReliablePair,
    key: RemoteKey,
    is_in_vain: impl Fn() -> bool,
) -> Option<Vec<u8>> {
    let (mut bytes, mut ended) = (vec![0; LEN], None);
    let room = pair.room(&mut bytes).pin().unwrap();
    pair.read(key, &room, 0).unwrap();
    until(|| {
        ended = pair.next_completion();
        ended.is_some() || is_in_vain()
    });
    drop(room);
    (ended == Some((0, true)) || bytes != [0; LEN]).then_some(bytes)
}

fn part(message: u64) -> PartRequest {
    let (offset, len) = ((OFFSET as u64).into(), (LEN as u64).into());
    PartRequest { pair: 1.into(), slot: 0.into(), message: message.into(), offset, len }
}

/// A reader with a key, which is known to work, to a part of a send.
struct Loan {
    reader: ByHand,
    pair: ReliablePair,
    send: Operation,
    request: PartRequest,
    key: RemoteKey,
}

impl Loan {
    fn new(sender: &mut Worker) -> Self {
        let mut reader = ByHand::new(sender);
        let send = sender.post_send(reader.peer, TAG, pattern(5, LARGE)).unwrap();
        reader.expect::<RequestToSend>(sender, Kind::TAGGED_REQUEST);
        let (mut pair, request) = (reader.open(sender), part(1));
        let key = reader.borrow(sender, request);
        assert!(read(&mut pair, key).unwrap() == pattern(5, LARGE)[OFFSET..][..LEN]);
        Self { reader, pair, send, request, key }
    }

    /// Returns the send's buffer, to be kept so that only its key can be stale.
    fn finish(&mut self, sender: &mut Worker) -> Vec<u8> {
        self.reader.send(Kind::DONE, &Done { message: self.request.message });
        let mut sent = None;
        self.reader.until(sender, |_, sender| {
            sent = sender.completion_of(self.send);
            sent.is_some()
        });
        assert_eq!(sent.as_ref().unwrap().outcome, Outcome::Sent);
        sent.unwrap().buffer
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_key_is_gone_when_the_buffer_is_back() {
    let mut sender = worker(on("rxe1"));
    let mut done = Loan::new(&mut sender);
    let _buffer = done.finish(&mut sender);
    assert!(read(&mut done.pair, done.key).is_none());

    let mut aborted = Loan::new(&mut sender);
    sender.abort(aborted.reader.peer);
    let _completion = sender.completion_of(aborted.send).unwrap();
    // Once the sender's queue pair has gone too, nothing answers, and Soft-RoCE on Linux 6.12 has
    // been seen not to end the read. A key that works takes milliseconds.
    let start = Instant::now();
    assert!(
        read_unless(&mut aborted.pair, aborted.key, || start.elapsed().as_secs() >= 10).is_none()
    );
}

#[test]
#[ignore = "needs the lab"]
fn a_forked_child_has_the_pages_that_are_lent() {
    let (mut sender, bytes) = (worker(on("rxe1")), pattern(5, LARGE));
    let mut reader = ByHand::new(&mut sender);
    // SAFETY: the bytes outlive the send, which the abort below ends.
    let buffer = unsafe { Buffer::borrowed(bytes.as_ptr().cast_mut(), LARGE) };
    sender.post_send(reader.peer, TAG, buffer).unwrap();
    reader.expect::<RequestToSend>(&mut sender, Kind::TAGGED_REQUEST);
    let mut pair = reader.open(&mut sender);
    let key = reader.borrow(&mut sender, part(1));
    let (expected, mut status) = (pattern(5, LARGE), -1);
    // SAFETY: the child only compares memory and exits.
    unsafe {
        match libc::fork() {
            0 => libc::_exit((bytes != expected).into()),
            child => libc::waitpid(child, &mut status, 0),
        }
    };
    let lent = read(&mut pair, key);
    sender.abort(reader.peer);
    assert_eq!(status, 0);
    assert!(lent.unwrap() == expected[OFFSET..][..LEN]);
}

#[test]
#[ignore = "needs the lab"]
fn a_key_opens_one_part_to_one_peer() {
    let mut sender = worker(on("rxe1"));
    let (mut one, mut other) = (Loan::new(&mut sender), Loan::new(&mut sender));
    assert!(read(&mut other.pair, one.key).is_none());
    assert!(read(&mut one.pair, RemoteKey { address: one.key.address + 1, ..one.key }).is_none());

    // Only the one has a second message.
    sender.post_send(one.reader.peer, TAG, pattern(6, LARGE)).unwrap();
    let past_the_end = PartRequest { offset: u64::MAX.into(), ..one.request };
    for (loan, request) in [(&mut other, part(2)), (&mut one, past_the_end)] {
        loan.reader.send(Kind::READ_REQUEST, &request);
        loan.reader.expect::<PairEnd>(&mut sender, Kind::READ_REFUSE);
    }
    assert_eq!(counter(&mut sender, "read_failures"), 2);
}

#[test]
#[ignore = "needs the lab"]
fn while_the_cache_is_full_of_busy_connections_others_use_chunks() {
    let mut sender = worker(on("rxe1").read_queue_pairs(1));
    let mut loan = Loan::new(&mut sender);
    let mut receiver = worker(on("rxe0"));
    let mut source = Source { peer: sender.connect(&receiver.address()).unwrap(), worker: sender };
    until(|| {
        assert_eq!(source.send(&mut receiver, LARGE), Went::Chunks);
        counter(&mut source.worker, "read_cache_full") == 2
    });
    assert!(read(&mut loan.pair, loan.key).is_some());
    loan.finish(&mut source.worker);
    source.send_until_read(&mut receiver);
    assert_eq!(counter(&mut source.worker, "read_pairs_evicted"), 1);
    loan.reader.expect::<PairEnd>(&mut source.worker, Kind::READ_REFUSE);
    // First, or the worker's drop would wait for an acknowledgement that nobody polls to send.
    drop(loan);
}

#[test]
#[ignore = "needs the lab"]
fn a_flood_of_openings_is_refused_and_takes_one_place() {
    let mut sender = worker(on("rxe1").read_queue_pairs(2));
    let mut flooder = ByHand::new(&mut sender);
    (0..100).for_each(|pair| flooder.send(Kind::READ_OPEN, &introduction(pair)));
    for pair in 0..99 {
        assert_eq!(flooder.expect::<PairEnd>(&mut sender, Kind::READ_REFUSE).pair.get(), pair);
    }
    let mut receiver = worker(on("rxe0"));
    let mut source = Source { peer: sender.connect(&receiver.address()).unwrap(), worker: sender };
    source.send_until_read(&mut receiver);
    assert_eq!(counter(&mut source.worker, "read_pairs_evicted"), 0);
    drop(flooder);
}

#[test]
#[ignore = "needs the lab"]
fn impossible_records_cut_the_peer_off() {
    let mut sender = worker(on("rxe1"));
    let open = |terms: PairTerms| (Kind::READ_OPEN, terms.as_bytes().to_vec(), 1);
    let ask =
        |request: PartRequest, times| (Kind::READ_REQUEST, request.as_bytes().to_vec(), times);
    for (kind, body, times) in [
        (Kind::READ_KEY, vec![0; 3], 1),
        open(PairTerms { rail: 1, ..introduction(2) }),
        open(PairTerms { queue_pair: 1.into(), ..introduction(2) }),
        open(PairTerms { longest: 0.into(), ..introduction(2) }),
        ask(PartRequest { slot: 8.into(), ..part(0) }, 1),
        ask(PartRequest { len: u64::MAX.into(), ..part(0) }, 1),
        ask(part(0), 9),
    ] {
        let mut peer = ByHand::new(&mut sender);
        let _pair = peer.open(&mut sender);
        (0..times).for_each(|_| peer.send(kind, body.as_slice()));
        peer.until(&mut sender, |this, sender| match sender.next_event() {
            Some(Event::Down { peer, failure, .. }) => {
                assert_eq!((peer, failure.cause()), (this.peer, Cause::Protocol), "{failure}");
                true
            }
            _ => false,
        });
    }
}
