//! The public crate between real nodes, from rxe1 to rxe0. The tests share the lab's one cable, so
//! they run one at a time.

#[path = "support/cables.rs"]
mod cables;
#[path = "support/group.rs"]
mod group;
#[path = "verbs_groups/mod.rs"]
mod groups;
#[path = "support/process.rs"]
mod process;
mod support;
#[path = "support/talker.rs"]
mod talker;

use std::time::Duration;

use cables::{Fault, received_on, run};
use spinwire::{Cause, Event, LinkKind, Node, Poller, Settings, Worker};
use support::{PATIENCE, Pair, accepted, counter, pattern, settings, until, with, worker};

fn on(device: &str, values: &[(&str, &str)]) -> Settings {
    with(settings("verbs").device([device]).peer_timeout(PATIENCE), values)
}

fn pair(values: &[(&str, &str)]) -> Pair {
    join(on("rxe1", values), on("rxe0", values))
}

fn join(near: Settings, far: Settings) -> Pair {
    let (mut near, mut far) = (worker(near), worker(far));
    let to_far = near.connect(&far.address()).unwrap();
    let to_near = far.connect(&near.address()).unwrap();
    assert_eq!(near.link(to_far), Some(LinkKind::Verbs));
    Pair { near, far, to_far, to_near }
}

/// Sends `count` messages of `sizes` in turn, and checks that each arrives once, whole and in
/// order. `meanwhile` is told how many have.
fn stream(pair: &mut Pair, count: usize, sizes: &[usize], mut meanwhile: impl FnMut(usize)) {
    let message = |index: usize| pattern(index, sizes[index % sizes.len()]);
    let (mut sent, mut received, mut outgoing) = (0, 0, message(0));
    until(|| {
        while sent < count && accepted(pair.near.send(pair.to_far, 0, &outgoing)) {
            sent += 1;
            outgoing = message(sent);
        }
        pair.near.poll();
        pair.far.poll_with(|_, arrived| {
            assert!(arrived.data() == message(received), "message {received}");
            received += 1;
        });
        meanwhile(received);
        received == count
    });
    pair.near.flush(pair.to_far, PATIENCE).unwrap();
}

fn echo(worker: &mut Worker) {
    worker.on_message(0, |sender, request| {
        sender.send(request.peer(), 1, request.data()).unwrap();
    });
}

/// Waits for the echo of what `worker` has sent, calling `turn` meanwhile.
fn await_echo(worker: &mut Worker, expected: &[u8], mut turn: impl FnMut()) {
    let mut echoed = false;
    until(|| {
        turn();
        let work = worker.poll_with(|_, reply| {
            assert_eq!(reply.data(), expected);
            echoed = true;
        });
        worker.idle(work);
        echoed
    });
}

fn queue_pairs() -> usize {
    run("rdma resource show qp").matches("type UD").count()
}

#[test]
#[ignore = "needs the lab"]
fn every_size_crosses_the_cable() {
    let crossed = || received_on("veth0");
    let sizes = [0, 8, 132, 133, 4040, 4041, 32_768, 32_769, 100_000, (1 << 20) + 5];
    for values in [&[][..], &[("send_depth", "32"), ("receive_depth", "64"), ("mtu", "1024")]] {
        let (mut pair, before) = (pair(values), crossed());
        stream(&mut pair, 2 * sizes.len(), &sizes, |_| {});
        stream(&mut pair, 5000, &[8], |_| {});
        assert!(crossed() - before > 2 * sizes.iter().sum::<usize>());
        assert_eq!(counter(&mut pair.near, "link_send_errors"), 0);
    }
}

#[test]
#[ignore = "needs the lab"]
fn tagged_messages_cross_eagerly_and_by_rendezvous() {
    let Pair { mut near, mut far, to_far, .. } = pair(&[]);
    for (tag, len) in [(1, 100), (2, 1 << 20)] {
        until(|| accepted(near.send_tagged(to_far, tag, &pattern(1, len))));
    }
    let _near = Poller::spawn(near, None, |_| 0).unwrap();
    for (tag, len) in [(2, 1 << 20), (1, 100)] {
        assert!(far.receive(tag, vec![0; len], PATIENCE).unwrap().data() == pattern(1, len));
    }
}

#[test]
#[ignore = "needs the lab"]
fn peers_come_and_go_on_a_fixed_set_of_queue_pairs() {
    let before = queue_pairs();
    let mut server = worker(on("rxe0", &[("send_queues", "3")]));
    echo(&mut server);
    let node =
        Node::start(on("rxe1", &[("send_buffers", "1024"), ("receive_depth", "64")])).unwrap();
    for round in 0..3 {
        let mut clients = [(); 4].map(|()| node.worker().unwrap());
        for (number, client) in clients.iter_mut().enumerate() {
            let (peer, data) =
                (client.peer(&server.address()).unwrap(), pattern(round, number * 999));
            client.send(peer, 0, &data).unwrap();
            await_echo(client, &data, || _ = server.poll());
        }
        assert_eq!(queue_pairs() - before, 1 + 3 + 2 * clients.len());
        drop(clients);
        let mut gone = 0;
        while gone < 4 {
            if let Event::Down { failure, .. } = server.wait_event(PATIENCE).unwrap() {
                assert_eq!(failure.cause(), Cause::Closed);
                gone += 1;
            }
        }
        until(|| queue_pairs() - before == 1 + 3);
    }
}

#[test]
#[ignore = "needs the lab"]
fn loss_duplication_and_reordering_change_nothing() {
    for (effect, evidence) in [
        ("loss 10%", "packets_resent"),
        ("duplicate 20%", "dropped_duplicate"),
        ("delay 2ms reorder 25% loss 3% corrupt 3%", "packets_resent"),
    ] {
        let mut pair = pair(&[]);
        let _fault = Fault::netem(effect);
        stream(&mut pair, 200, &[8, 3000, 9000, 100, 50_000], |_| {});
        assert!(
            counter(&mut pair.near, evidence) + counter(&mut pair.far, evidence) > 0,
            "{effect}"
        );
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_stream_survives_either_end_going_down_and_up() {
    let mut pair = pair(&[]);
    for end in ["veth1", "veth0"] {
        let probes = counter(&mut pair.near, "probes");
        let mut outage = None;
        stream(&mut pair, 2000, &[8, 3000, 9000], |received| {
            if received >= 100 && outage.is_none() {
                let fault = Fault::down(end);
                outage = Some(std::thread::spawn(|| {
                    std::thread::sleep(Duration::from_millis(500));
                    drop(fault);
                }));
            }
        });
        outage.unwrap().join().unwrap();
        assert!(counter(&mut pair.near, "probes") > probes);
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_cable_that_stays_cut_fails_the_peer_until_it_is_mended() {
    let mut pair = pair(&[]);
    pair.near.set_peer_timeout(pair.to_far, support::TIMEOUT).unwrap();
    let fault = Fault::netem("loss 100%");
    pair.near.send(pair.to_far, 0, b"lost").unwrap();
    pair.until(|pair| {
        let Some(Event::Down { failure, .. }) = pair.near.next_event() else { return false };
        assert_eq!(failure.cause(), Cause::Unreachable);
        assert!(failure.to_string().contains("verbs"), "{failure}");
        true
    });
    drop(fault);
    pair.to_far = pair.near.connect(&pair.far.address()).unwrap();
    stream(&mut pair, 10, &[8], |_| {});
}

#[test]
#[ignore = "needs the lab"]
fn a_parked_poller_answers_after_each_silence() {
    let Pair { mut near, mut far, to_far, .. } = pair(&[("idle", "park")]);
    echo(&mut far);
    let _far = Poller::spawn(far, None, |_| 0).unwrap();
    for round in 0..10 {
        std::thread::sleep(Duration::from_millis(10 * round as u64));
        near.send(to_far, 0, &pattern(round, 64)).unwrap();
        await_echo(&mut near, &pattern(round, 64), || {});
    }
}

#[test]
#[ignore = "needs the lab"]
fn a_sender_that_stops_polling_is_rescued_under_loss() {
    let Pair { mut near, mut far, to_far, .. } = pair(&[]);
    let fault = Fault::netem("loss 100%");
    (0..5).for_each(|index| _ = near.send(to_far, 0, &pattern(index, 3000)).unwrap());
    drop(fault);
    let mut received = 0;
    until(|| {
        far.poll_with(|_, arrived| {
            assert!(arrived.data() == pattern(received, 3000));
            received += 1;
        });
        received == 5
    });
    assert!(counter(&mut near, "rescues") > 0);
}

#[test]
#[ignore = "needs the lab"]
fn bad_set_ups_are_refused() {
    for (settings, remedy) in [
        (on("rxe7", &[]), "rxe0:1 (active)"),
        (on("rxe0", &[("gid_index", "5")]), "1 (192.0.2.1, RoCE v2)"),
        (on("rxe0", &[("pkey", "0x8001")]), "0xffff"),
    ] {
        let error = Node::start(settings).err().unwrap().to_string();
        assert!(error.contains(remedy), "{error}");
    }
    let without_verbs = worker(settings("udp"));
    let error = worker(on("rxe1", &[])).connect(&without_verbs.address()).unwrap_err();
    assert!(error.to_string().contains("verbs"), "{error}");
}

#[test]
#[ignore = "needs the lab"]
fn two_rails_share_large_messages_and_outlive_either_cable() {
    const SIZES: [usize; 4] = [8, 3000, 9000, 200_000];
    let _second = Fault::second_cable();
    let on_both = |devices: [&str; 2]| on(devices[0], &[]).device(devices);
    let mut pair = join(on_both(["rxe1", "rxe3"]), on_both(["rxe0", "rxe2"]));
    let see_striping = |pair: &mut Pair| {
        let is_striped = (0..10).any(|_| {
            let before = ["veth0", "veth2"].map(received_on);
            stream(pair, 1, &[1 << 20], |_| {});
            received_on("veth0") > before[0] + (1 << 18)
                && received_on("veth2") > before[1] + (1 << 18)
        });
        assert!(is_striped);
    };
    let stream_until = |pair: &mut Pair, states: [bool; 2]| {
        let start = std::time::Instant::now();
        while !pair.near.rails(pair.to_far).iter().map(|rail| rail.is_up).eq(states) {
            assert!(start.elapsed() < PATIENCE, "the rails are not {states:?}");
            stream(pair, 1, &[8], |_| {});
        }
    };
    see_striping(&mut pair);
    for (end, states) in [("veth1", [false, true]), ("veth2", [true, false])] {
        let mut fault = None;
        stream(&mut pair, 24, &SIZES, |received| {
            if received >= 4 {
                fault.get_or_insert_with(|| Fault::down(end));
            }
        });
        stream_until(&mut pair, states);
        drop(fault);
        stream_until(&mut pair, [true; 2]);
        see_striping(&mut pair);
    }
}
