use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use spinwire::{Cause, Error, Event, LinkKind, Node, Poller, SendError, allowed_cores};

use crate::support::{PATIENCE, Pair, accepted, counter, settings, until, with, worker};

#[test]
fn a_poller_is_fed_and_drained_through_rings_under_each_idle_policy() {
    for (link, idle) in [("shm", "spin"), ("shm", "park"), ("udp", "yield"), ("udp", "park")] {
        let Pair { mut near, mut far, to_far, .. } =
            Pair::new(with(settings(link), &[("idle", idle)]));
        far.on_message(0, |sender, request| {
            if !accepted(sender.send(request.peer(), 0, request.data())) {
                request.put_back();
            }
        });
        let (orders, mut to_send) = near.ring_in::<u8>(4);
        let (filled, mut fills) = near.ring_out::<u8>(4);
        near.on_message(0, move |_, reply| {
            if filled.push(reply.data()[0]).is_err() {
                reply.put_back();
            }
        });
        let _echo = Poller::spawn(far, None, |_| 0).unwrap();
        let gateway = Poller::spawn(near, None, move |worker| {
            to_send.drain(|&order| accepted(worker.send(to_far, 0, &[order])))
        });
        let (mut pushed, mut popped) = (0, 0);
        until(|| {
            pushed += u8::from(pushed < 40 && orders.push(pushed).is_ok());
            if let Some(fill) = fills.pop() {
                assert_eq!(fill, popped);
                popped += 1;
            }
            // Long enough for a parking poller to fall asleep.
            std::thread::sleep(std::time::Duration::from_millis(1));
            popped == 40
        });
        gateway.unwrap().stop().close(to_far, PATIENCE).unwrap();
    }
}

#[test]
fn a_parked_poller_gets_the_committed_claims_in_order_and_no_aborted_one() {
    let worker = worker(with(settings("shm"), &[("idle", "park")]));
    let (writer, mut reader) = worker.byte_ring_in(4, 100);
    let (sums, mut summed) = worker.ring_out::<u32>(4);
    let duty = move |_: &mut _| {
        let Some(item) = reader.peek() else { return 0 };
        let mut sum = sums.claim().unwrap();
        *sum += item.iter().map(|&byte| u32::from(byte)).sum::<u32>();
        sum.commit();
        reader.release().into()
    };
    let _poller = Poller::spawn_unpinned(worker, duty).unwrap();
    for round in 0..10 {
        let [first, aborted, last] = [1, 2, 3].map(|byte| {
            let mut claim = None;
            until(|| {
                claim = writer.claim();
                claim.is_some()
            });
            let mut claim = claim.unwrap();
            claim.fill(round + byte);
            claim
        });
        last.commit();
        first.commit();
        // Long enough for the poller to fall asleep.
        std::thread::sleep(std::time::Duration::from_millis(2));
        aborted.abort();
        for byte in [1, 3] {
            until(|| summed.peek().is_some());
            assert_eq!(summed.pop(), Some(100 * u32::from(round + byte)));
        }
    }
}

#[test]
fn dropping_a_poller_passes_its_panic_on_unless_one_is_under_way() {
    let failed = || {
        let poller =
            Poller::spawn_unpinned(worker(settings("shm")), |_| resume_unwind(Box::new("duty")));
        let poller = poller.unwrap();
        until(|| !poller.is_running());
        poller
    };
    let poller = failed();
    let panic = catch_unwind(AssertUnwindSafe(|| drop(poller))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"duty"));
    let panic = catch_unwind(|| {
        let _poller = failed();
        resume_unwind(Box::new("owner"))
    });
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"owner"));
}

#[test]
fn a_core_outside_the_set_is_refused_with_the_allowed_ones_and_the_worker_comes_back() {
    let Pair { mut near, far, to_far, .. } = Pair::new(settings("shm"));
    let (refused, mut far) = Poller::spawn(far, Some(1000), |_| 0).err().unwrap().into_parts();
    near.send_tagged(to_far, 1, b"still here").unwrap();
    assert_eq!(far.receive(1, vec![0; 64], PATIENCE).unwrap().data(), b"still here");
    assert!(
        matches!(&refused, Error::Core { core: 1000, allowed, .. } if allowed == allowed_cores())
    );
    assert!(refused.to_string().contains(&format!("{:?}", allowed_cores())));
}

#[test]
fn more_pollers_than_cores_get_a_warning_and_stay_inside_the_set() {
    let node = Node::start(with(settings("shm"), &[("idle", "park")])).unwrap();
    let spawn = |_| Poller::spawn(node.worker().unwrap(), Some(allowed_cores()[0]), |_| 0).unwrap();
    let _crowded = [0, 1].map(spawn);
    assert!(node.notices().iter().any(|notice| notice.contains("yield or park")));
    let placed = Poller::spawn(node.worker().unwrap(), None, |_| 0).unwrap();
    assert!(allowed_cores().contains(&placed.core()));
}

#[test]
fn rings_beyond_the_hot_set_are_reached_through_the_doorbell() {
    let mut hub = worker(settings("shm"));
    let node = Node::start(settings("auto")).unwrap();
    let mut spokes: Vec<_> = (0..8).map(|_| node.worker().unwrap()).collect();
    let peers: Vec<_> =
        spokes.iter_mut().map(|spoke| spoke.connect(&hub.address()).unwrap()).collect();
    assert_eq!(spokes[0].link(peers[0]), Some(LinkKind::Shm));
    for round in 0..3 {
        let silence = std::time::Instant::now();
        until(|| hub.poll() == 0 && silence.elapsed().as_millis() > 80);
        let mut received = 0;
        for (spoke, &peer) in spokes.iter_mut().zip(&peers) {
            spoke.send(peer, 0, &[round]).unwrap();
        }
        for _ in 0..2 {
            hub.poll_with(|_, arrived| received += usize::from(arrived.data() == [round]));
        }
        assert_eq!(received, 8);
    }
}

#[test]
fn a_worker_that_is_not_polled_is_rescued_without_its_handlers() {
    let Pair { mut near, mut far, to_far, .. } = Pair::new(settings("udp"));
    // Far more than the allowance, so most leaves only when acknowledgements have been taken in.
    (0..30).for_each(|_| assert!(accepted(near.send(to_far, 0, &[0; 4000]))));
    let mut received = 0;
    until(|| {
        far.poll_with(|_, _| received += 1);
        received == 30
    });
    assert!(counter(&mut near, "rescues") > 0);
}

#[test]
fn a_panic_in_a_handler_leaves_errors_and_tells_the_peer() {
    let Pair { mut near, mut far, to_far, to_near } = Pair::new(settings("shm"));
    near.send(to_far, 0, b"").unwrap();
    let panicked = catch_unwind(AssertUnwindSafe(|| {
        until(|| far.poll_with(|_, _| resume_unwind(Box::new(()))) == usize::MAX);
    }));
    assert!(panicked.is_err());
    assert_eq!(far.send(to_near, 0, b""), Err(SendError::Unusable));
    drop(far);
    until(|| {
        let event = near.wait_event(PATIENCE).unwrap();
        matches!(event, Event::Down { failure, handled: 0, sent: 1, .. } if failure.cause() == Cause::Dropped)
    });
}

#[test]
fn keeping_warm_delivers_nothing_and_disturbs_no_message() {
    for link in ["shm", "udp"] {
        let mut pair = Pair::new(settings(link));
        let (to_far, mut received) = (pair.to_far, Vec::new());
        // Several laps of a ring.
        for number in 0..2000u32 {
            pair.near.keep_warm(to_far);
            until(|| {
                pair.far.poll_with(|_, message| received.push(message.data()[..4].to_vec()));
                pair.near.poll();
                accepted(pair.near.send(to_far, 0, &number.to_le_bytes().repeat(100)))
            });
        }
        until(|| {
            pair.far.poll_with(|_, message| received.push(message.data()[..4].to_vec()));
            pair.near.poll();
            pair.near.is_handled(to_far, 2000).unwrap()
        });
        let packets = counter(&mut pair.far, "packets_received");
        pair.until(|pair| {
            pair.near.keep_warm(to_far);
            link == "shm" || counter(&mut pair.far, "packets_received") > packets + 100
        });
        assert!(received.into_iter().eq((0..2000u32).map(u32::to_le_bytes)), "{link}");
        assert_eq!(counter(&mut pair.far, "messages_received"), 2000);
        pair.near.abort(to_far);
        pair.near.keep_warm(to_far);
    }
}
