use std::sync::mpsc;

use spinwire::{Cause, Error, Event, Outcome, SendError, TimeSource};

use crate::every_path;
use crate::support::{PATIENCE, Pair, accepted, counter, pattern, settings, until, with, worker};

const SIZES: [usize; 16] =
    [0, 1, 8, 17, 56, 57, 1416, 1417, 5000, 32768, 32769, 9, 40_000, 3, 1 << 20, (3 << 20) + 5];

#[test]
fn every_size_arrives_intact_and_in_order_on_its_channel() {
    for settings in every_path() {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        let message = |index: usize| pattern(index, SIZES[index % SIZES.len()]);
        let (mut sent, mut next) = (0, [0, 1, 2]);
        let mut outgoing = message(0);
        until(|| {
            while sent < 96 && accepted(near.send(to_far, (sent % 3) as u8, &outgoing)) {
                sent += 1;
                outgoing = message(sent);
            }
            near.poll();
            far.poll_with(|_, arrived| {
                let next = &mut next[usize::from(arrived.channel())];
                assert!(arrived.data() == message(*next), "message {next}");
                *next += 3;
            });
            next == [96, 97, 98]
        });
        near.flush(to_far, PATIENCE).unwrap();
        assert_eq!(counter(&mut near, "messages_sent"), 96);
        assert_eq!(counter(&mut far, "messages_received"), 96);
    }
}

#[test]
fn a_stream_wraps_the_ring_and_meets_back_pressure() {
    for settings in every_path() {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        let len = |index: usize| 8 + index * 13 % 300;
        let (mut sent, mut received) = (0, 0);
        until(|| {
            let fill = |index: usize| move |room: &mut [u8]| room.fill(index as u8);
            while sent < 50_000 && accepted(near.send_in_place(to_far, 0, len(sent), fill(sent))) {
                sent += 1;
            }
            near.poll();
            far.poll_with(|_, arrived| {
                assert_eq!(arrived.data(), vec![received as u8; len(received)]);
                received += 1;
            });
            received == 50_000
        });
        assert!(counter(&mut near, "sends_refused") > 0);
    }
}

#[test]
fn a_handler_replies() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        pair.far.on_message(255, |sender, request| {
            sender.send(request.peer(), 1, &request.data().to_ascii_uppercase()).unwrap();
        });
        let (replies, replied) = mpsc::channel();
        pair.near.on_message(1, move |_, reply| replies.send(reply.data().to_vec()).unwrap());
        assert_eq!(pair.near.send(pair.to_far, 255, b"ping"), Ok(1));
        pair.until(|_| replied.try_recv().is_ok_and(|reply| reply == b"PING"));
    }
}

#[test]
fn a_large_message_delays_only_its_own_channel() {
    for settings in every_path() {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        let large = near.post_active(to_far, 1, pattern(0, 8 << 20)).unwrap();
        near.send(to_far, 1, b"behind").unwrap();
        near.send(to_far, 2, b"beside").unwrap();
        let (mut lens, mut kept) = (Vec::new(), Vec::new());
        until(|| {
            near.poll();
            far.poll_with(|_, arrived| {
                lens.push((arrived.channel(), arrived.data().len()));
                if arrived.data().len() > 6 {
                    arrived.move_into(&mut kept);
                }
            });
            lens.len() == 3
        });
        assert_eq!(lens, [(2, 6), (1, 8 << 20), (1, 6)]);
        let completion = near.wait(large, PATIENCE).unwrap();
        assert_eq!(completion.outcome, Outcome::Sent);
        assert!(completion.buffer == kept);
    }
}

#[test]
fn a_message_waits_for_a_handler_and_is_not_counted_as_handled() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        pair.near.send(pair.to_far, 9, b"early").unwrap();
        pair.until(|pair| {
            matches!(pair.far.next_event(), Some(Event::Unhandled { channel: 9, .. }))
        });
        let flushed = pair.near.flush(pair.to_far, std::time::Duration::from_millis(20));
        assert!(matches!(flushed, Err(Error::TimedOut(text)) if text.contains("handled 0 of 1")));

        let (messages, arrived) = mpsc::channel();
        pair.far.on_message(9, move |_, message| messages.send(message.data().to_vec()).unwrap());
        pair.until(|pair| pair.near.progress(pair.to_far).handled == 1);
        assert_eq!(arrived.try_iter().collect::<Vec<_>>(), [b"early"]);
    }
}

#[test]
fn a_batch_shares_packets() {
    let Pair { mut near, mut far, to_far, .. } =
        Pair::new(with(settings("udp"), &[("mtu", "1472")]));
    near.batch(|batch| {
        (0..64u64).try_for_each(|index| batch.send(to_far, 0, &index.to_le_bytes()).map(drop))
    })
    .unwrap();
    assert_eq!(counter(&mut near, "packets_sent"), 1);
    let mut received = 0u64;
    until(|| {
        far.poll_with(|_, arrived| {
            assert_eq!(arrived.data(), received.to_le_bytes());
            received += 1;
        });
        received == 64
    });
}

#[test]
fn a_timed_message_carries_its_times() {
    for (settings, len) in every_path().into_iter().zip([8, 100_000, 5000]) {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        let before = TimeSource::Monotonic.now_ns();
        near.send_timed(to_far, 3, &pattern(1, len), TimeSource::Monotonic).unwrap();
        let (sent, mut timing) = (TimeSource::Monotonic.now_ns(), None);
        until(|| {
            near.poll();
            far.poll_with(|_, arrived| {
                assert!(arrived.channel() == 3 && arrived.data() == pattern(1, len));
                timing = arrived.timing();
            });
            timing.is_some()
        });
        let timing = timing.unwrap();
        assert_eq!(timing.clock, TimeSource::Monotonic);
        assert!(
            [before, timing.sent_ns, sent, timing.received_ns, TimeSource::Monotonic.now_ns()]
                .is_sorted()
        );
    }
}

#[test]
fn a_message_beyond_the_limit_is_refused_with_the_remedy() {
    let mut pair = Pair::new(with(settings("shm"), &[("max_message", "1MiB")]));
    let refused = pair.near.send(pair.to_far, 0, &vec![0; (1 << 20) + 1]).unwrap_err();
    assert!(matches!(refused, SendError::TooLarge { limit: 1_048_576, .. }));
    assert!(refused.to_string().contains("max_message"));
}

#[test]
fn messages_sent_before_first_contact_arrive_even_if_the_sender_then_leaves() {
    for settings in every_path() {
        let (mut near, mut far) = (worker(settings.clone()), worker(settings));
        let to_far = near.peer(&far.address()).unwrap();
        (0..20).for_each(|index| assert!(accepted(near.send(to_far, 0, &pattern(index, 3000)))));
        let to_near = far.peer(&near.address()).unwrap();
        drop(near);

        let (mut received, mut events) = (0, Vec::new());
        until(|| {
            far.poll_with(|_, arrived| {
                assert!(arrived.peer() == to_near && arrived.data() == pattern(received, 3000));
                received += 1;
            });
            events.extend(far.next_event());
            events.len() == 2
        });
        assert_eq!(received, 20);
        assert!(matches!(events[0], Event::Up { peer, .. } if peer == to_near));
        assert!(
            matches!(&events[1], Event::Down { failure, .. } if failure.cause() == Cause::Closed)
        );
        assert!(matches!(far.send(to_near, 0, b""), Err(SendError::Failed(_))));
    }
}

#[test]
fn peers_that_flood_each_other_with_requests_answer_them_all() {
    let sizes = [(8, 60_000), (40_000, 200)];
    for (settings, (len, count)) in
        every_path().into_iter().flat_map(|path| sizes.map(|size| (path.clone(), size)))
    {
        let Pair { near, far, to_far, to_near } = Pair::new(settings);
        let mut ends = [(near, to_far, 0, 0), (far, to_near, 0, 0)];
        let request = pattern(0, len);
        until(|| {
            for (worker, peer, sent, _) in &mut ends {
                while *sent < count && accepted(worker.send(*peer, 0, &request)) {
                    *sent += 1;
                }
            }
            for (worker, _, _, answered) in &mut ends {
                worker.poll_with(|sender, message| {
                    if message.channel() == 1 {
                        *answered += usize::from(message.data() == request);
                    } else if !accepted(sender.send(message.peer(), 1, message.data())) {
                        message.put_back();
                    }
                });
            }
            ends.iter().all(|end| end.3 == count)
        });
    }
}

#[test]
fn a_message_that_is_never_taken_does_not_hide_its_senders_failure() {
    for settings in every_path() {
        let mut pair = Pair::new(settings);
        pair.near.send(pair.to_far, 9, b"no handler").unwrap();
        pair.until(|pair| matches!(pair.far.next_event(), Some(Event::Unhandled { .. })));
        pair.near.abort(pair.to_far);
        pair.until(|pair| matches!(pair.far.next_event(), Some(Event::Down { .. })));
    }
}

#[test]
fn a_program_that_is_rescued_between_polls_still_hears_of_that_failure() {
    let mut pair = Pair::new(settings("shm"));
    pair.near.send(pair.to_far, 9, b"no handler").unwrap();
    pair.until(|pair| matches!(pair.far.next_event(), Some(Event::Unhandled { .. })));
    pair.near.abort(pair.to_far);
    assert!((0..20).any(|_| {
        std::thread::sleep(std::time::Duration::from_millis(300));
        pair.far.poll();
        matches!(pair.far.next_event(), Some(Event::Down { untaken: 1, .. }))
    }));
    assert!(counter(&mut pair.far, "rescues") > 0);
}

#[test]
fn a_message_that_is_put_back_is_offered_once_in_a_poll() {
    for (settings, len) in every_path().into_iter().flat_map(|it| [(it.clone(), 8), (it, 40_000)]) {
        let Pair { mut near, mut far, to_far, .. } = Pair::new(settings);
        // The first makes the contact, so that the others find a connection that is up.
        for (channel, refusals) in [(1, 0), (1, 4), (2, 1)] {
            near.send(to_far, channel, &pattern(0, len)).unwrap();
            let mut offers = 0;
            until(|| {
                let before = offers;
                near.poll();
                far.poll_with(|_, message| {
                    offers += 1;
                    if offers <= refusals {
                        message.put_back();
                    }
                });
                assert!(offers <= before + 1, "{} offers of {len} bytes", offers - before);
                offers > refusals
            });
        }
    }
}
