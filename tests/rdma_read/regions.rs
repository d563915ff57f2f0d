//! Large puts and gets, whose bytes the end that takes them reads.

use spinwire::{DenialReason, Operation, Outcome, RegionKey, Rights, Worker};

use crate::support::{counter, pattern, until, worker};
use crate::{LARGE, Source, on, pinned};

fn end_of(origin: &mut Source, target: &mut Worker, operation: Operation) -> spinwire::Completion {
    let mut completion = None;
    until(|| {
        origin.worker.poll();
        target.poll();
        completion = origin.worker.completion_of(operation);
        completion.is_some()
    });
    completion.unwrap()
}

/// Puts and gets until RDMA READ has moved both.
fn warm(origin: &mut Source, target: &mut Worker, key: RegionKey) {
    let mut seeds = 0..;
    until(|| {
        let data = pattern(seeds.next().unwrap(), LARGE);
        origin.worker.put(origin.peer, key.at(5), &data).unwrap();
        let get = origin.worker.post_get(origin.peer, key.at(5), vec![0; LARGE]).unwrap();
        assert!(end_of(origin, target, get).data() == data);
        counter(&mut origin.worker, "transfers_read") > 0 && counter(target, "transfers_read") > 0
    });
}

#[test]
#[ignore = "needs the lab"]
fn large_accesses_are_read_and_deregistering_takes_them_from_the_device() {
    const LEN: usize = 8 << 20;
    for is_put in [true, false] {
        let mut target = worker(on("rxe0"));
        let mut origin = Source::new(on("rxe1"), &target);
        let mut region = target.register(vec![0; LEN]).unwrap();
        let key = target.grant(&mut region, Rights::ALL).unwrap();
        warm(&mut origin, &mut target, key);
        let (before, Source { worker, peer }) = (pinned(), &mut origin);
        let posted = match is_put {
            true => worker.post_put(*peer, key.at(0), vec![1; LEN]),
            false => worker.post_get(*peer, key.at(0), vec![1; LEN]),
        };
        until(|| {
            worker.poll();
            target.poll();
            pinned() >= before + (4 << 20)
        });
        let mut bytes = target.deregister(region).unwrap();
        bytes.fill(7);
        let completion = end_of(&mut origin, &mut target, posted.unwrap());
        assert!(
            matches!(completion.outcome, Outcome::Denied(it) if it.reason == DenialReason::Key),
            "{completion:?}"
        );
        assert!(
            !completion.buffer[LARGE + 5..].contains(&7)
                && std::hint::black_box(bytes) == vec![7; LEN]
        );
        until(|| pinned() == before);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_shared_message_is_never_registered() {
    let (mut source, mut receiver) = Source::warm();
    let mut buffer = source.worker.shared_pool(LARGE, 1).unwrap().take().unwrap();
    buffer.copy_from_slice(&pattern(1, LARGE));
    let went = crate::how(&mut receiver, |receiver| {
        source.worker.send_shared(source.peer, 0, buffer).unwrap();
        let mut taken = Vec::new();
        until(|| {
            source.worker.poll();
            receiver.poll_with(|_, message| message.move_into(&mut taken));
            !taken.is_empty()
        });
        assert!(taken == pattern(1, LARGE));
    });
    assert_eq!(went, crate::Went::Chunks);
}
