//! Which way messages go when nothing is wrong.

use std::sync::mpsc;
use std::time::Duration;

use spinwire::{Buffer, Outcome, Worker};

use crate::support::{counter, pattern, until, worker};
use crate::{LARGE, Source, TAG, THRESHOLD, Went, how, on, pinned};

#[test]
#[ignore = "needs the lab"]
fn nothing_is_read_past_the_cipher() {
    let mut receiver = worker(on("rxe0"));
    let by_default = crate::support::with(on("rxe1"), &[("encryption", "auto")]);
    let mut source = Source::new(by_default, &receiver);
    (0..4).for_each(|_| assert_eq!(source.send(&mut receiver, LARGE), Went::Chunks));
    assert_eq!(counter(&mut receiver, "read_pairs_connected"), 0);
}

#[test]
#[ignore = "needs the lab"]
fn the_first_goes_in_chunks_and_later_ones_are_read() {
    let mut receiver = worker(on("rxe0"));
    let mut source = Source::new(on("rxe1"), &receiver);
    let at_rest = pinned();
    assert_eq!(source.send(&mut receiver, LARGE), Went::Chunks);
    source.send_until_read(&mut receiver);
    assert_eq!(source.send(&mut receiver, THRESHOLD - 1), Went::Chunks);
    let packets = counter(&mut source.worker, "packets_sent");
    assert_eq!(source.send(&mut receiver, THRESHOLD), Went::Read);
    assert!(counter(&mut source.worker, "packets_sent") - packets <= 2, "a request and a key");

    let (arrivals, arrived) = mpsc::channel();
    receiver.on_message(3, move |_, message| arrivals.send(message.data().to_vec()).unwrap());
    let went = how(&mut receiver, |receiver| {
        source.worker.send(source.peer, 3, &pattern(1, LARGE)).unwrap();
        until(|| {
            source.worker.poll();
            receiver.poll();
            arrived.try_recv().is_ok_and(|data| data == pattern(1, LARGE))
        });
    });
    assert_eq!(went, Went::Read);

    // The other direction has a connection of its own.
    let peer = receiver.peer(&source.worker.address()).unwrap();
    let mut back = Source { worker: receiver, peer };
    back.send_until_read(&mut source.worker);
    assert_eq!(counter(&mut back.worker, "read_pairs_connected"), 2);
    assert_eq!(pinned(), at_rest);
}

#[test]
#[ignore = "needs the lab"]
fn a_short_buffer_gets_the_start_and_nothing_beyond() {
    let (mut source, mut receiver) = Source::warm();
    let mut room = vec![0; 2 * LARGE];
    let went = how(&mut receiver, |receiver| {
        let send = source.worker.post_send(source.peer, TAG, pattern(2, 3 * LARGE)).unwrap();
        // SAFETY: the room outlives the receive.
        let start = unsafe { Buffer::borrowed(room.as_mut_ptr(), LARGE) };
        let receive = receiver.post_receive(TAG, start).unwrap();
        let [_, received] = source.finish(receiver, [send, receive]);
        assert!(matches!(received.outcome, Outcome::Truncated(status) if status.len == 3 * LARGE));
    });
    assert_eq!(went, Went::Read);
    assert!(room == [pattern(2, LARGE), vec![0; LARGE]].concat());
}

#[test]
#[ignore = "needs the lab"]
fn one_longer_than_the_port_takes_is_read_in_parts_among_others() {
    // Soft-RoCE's max_msg_sz is 8 MiB. There are more of the others than a connection has slots.
    let lens = [[(9 << 20) + 1].as_slice(), &[LARGE; 12]].concat();
    let (mut source, mut receiver) = Source::warm();
    let messages: Vec<_> = lens.iter().enumerate().map(|(seed, &len)| pattern(seed, len)).collect();
    let count = |it: &mut Worker| ["transfers_read", "read_failures"].map(|n| counter(it, n));
    // A slow emulator can outlast the device's retries, and the messages then go in chunks.
    for _ in 0..5 {
        let before = count(&mut receiver);
        let post = |data: Vec<u8>| {
            let receive = receiver.post_receive(TAG, vec![0; data.len()]).unwrap();
            [source.worker.post_send(source.peer, TAG, data).unwrap(), receive]
        };
        for operations in messages.iter().cloned().map(post).collect::<Vec<_>>() {
            let [sent, received] = source.finish(&mut receiver, operations);
            assert!(received.data() == sent.buffer, "{received:?}");
        }
        let [read, failures] = count(&mut receiver);
        if failures == before[1] {
            return assert_eq!(read - before[0], lens.len() as u64);
        }
        source.send_until_read(&mut receiver);
    }
    panic!("a READ failed in every round");
}

#[test]
#[ignore = "needs the lab"]
fn gathered_buffers_go_in_chunks() {
    let (mut source, mut receiver) = Source::warm();
    for gathered_end in 0..2 {
        let mut memory = [pattern(3, LARGE), vec![0; LARGE]];
        let mut buffer = |end: usize| {
            let start = memory[end].as_mut_ptr();
            // SAFETY: the memory outlives both operations.
            unsafe {
                if end == gathered_end {
                    Buffer::gathered([(start, 100), (start.add(100), LARGE - 100)])
                } else {
                    Buffer::borrowed(start, LARGE)
                }
            }
        };
        let went = how(&mut receiver, |receiver| {
            let send = source.worker.post_send(source.peer, TAG, buffer(0)).unwrap();
            let receive = receiver.post_receive(TAG, buffer(1)).unwrap();
            source.finish(receiver, [send, receive]);
        });
        assert!(went == Went::Chunks && memory[0] == memory[1]);
    }
    assert_eq!(source.send(&mut receiver, LARGE), Went::Read, "the connection is unharmed");
}

#[test]
#[ignore = "needs the lab"]
fn either_end_can_decline() {
    for (sending, receiving) in [
        (on("rxe1").direct_copy(false), on("rxe0")),
        (on("rxe1"), on("rxe0").direct_copy(false)),
        (on("rxe1").read_queue_pairs(0), on("rxe0")),
        (on("rxe1"), on("rxe0").read_queue_pairs(0)),
    ] {
        let mut receiver = worker(receiving);
        let mut source = Source::new(sending, &receiver);
        for _ in 0..4 {
            assert_eq!(source.send(&mut receiver, LARGE), Went::Chunks);
            std::thread::sleep(Duration::from_millis(100));
        }
        assert_eq!(counter(&mut source.worker, "read_pairs_connected"), 0);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_peer_too_many_evicts_the_one_idle_for_longest() {
    let mut receiver = worker(on("rxe0").read_queue_pairs(2));
    let [mut first, mut second, mut third] = [(); 3].map(|()| Source::new(on("rxe1"), &receiver));
    first.send_until_read(&mut receiver);
    second.send_until_read(&mut receiver);
    assert_eq!(first.send(&mut receiver, LARGE), Went::Read);
    std::thread::sleep(Duration::from_millis(1100));
    third.send_until_read(&mut receiver);
    assert_eq!(counter(&mut receiver, "read_pairs_evicted"), 1);
    assert_eq!(first.send(&mut receiver, LARGE), Went::Read);
    assert_eq!(second.send(&mut receiver, LARGE), Went::Chunks);
    second.send_until_read(&mut receiver);
    assert_eq!(counter(&mut receiver, "read_failures"), 0);
}

#[test]
#[ignore = "needs the lab"]
fn new_memory_at_an_old_address_is_what_is_read_and_written() {
    let (mut source, mut receiver) = Source::warm();
    let mut places = [std::ptr::null_mut(); 2];
    for round in 1..=3 {
        // SAFETY: each mapping replaces only its own forerunner, whose operation has completed.
        unsafe {
            let fixed = if round > 1 { libc::MAP_FIXED } else { 0 };
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | fixed;
            let access = libc::PROT_READ | libc::PROT_WRITE;
            places = places.map(|place| libc::mmap(place, LARGE, access, flags, -1, 0));
            assert!(!places.contains(&libc::MAP_FAILED));
            places[0].cast::<u8>().write_bytes(round, LARGE);
            assert_eq!(libc::mprotect(places[0], LARGE, libc::PROT_READ), 0);
            let [from, to] = places.map(|place| Buffer::borrowed(place.cast(), LARGE));
            let went = how(&mut receiver, |receiver| {
                let send = source.worker.post_send(source.peer, TAG, from).unwrap();
                let receive = receiver.post_receive(TAG, to).unwrap();
                source.finish(receiver, [send, receive]);
            });
            assert_eq!(went, Went::Read);
            assert!(std::slice::from_raw_parts(places[1].cast::<u8>(), LARGE) == [round; LARGE]);
        }
    }
}
