//! What must never wait behind data.

use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND};
use spinwire_dataplane::protocol::{Outcome, Selector};

use super::traffic::{FULL, ROUND_TRIP, SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::payload;
use crate::world::Terms;

#[test]
fn control_records_pass_a_lane_that_is_full() {
    let mut traffic = Traffic::pair();
    traffic.deaf.push(0);
    let stuck = traffic.start(1, 0, 2000, FULL);
    traffic.run_for(MILLISECOND);
    assert!(traffic.flows[stuck].sent < 2000);

    // Its clear-to-send and its done go the same way as the messages that are stuck.
    traffic.abandon();
    traffic.start(0, 1, 2, 100_000);
    traffic.finish(10 * ROUND_TRIP);
    traffic.run_for(2 * ROUND_TRIP);
    assert_eq!(traffic.world.hosts[0].core(|it| it.cx.copies.used()), 0);
}

#[test]
fn a_small_message_does_not_wait_for_a_large_one() {
    let mut traffic = Traffic::pair();
    let large = traffic.start(0, 1, 8, 4 << 20);
    traffic.run_for(500 * MICROSECOND);
    let small = traffic.start(0, 1, 1, 8);
    traffic.finish(SECOND);
    let waited = traffic.flows[small].arrivals[0].after;
    let one_large = traffic.flows[large].arrivals[7].after / 8;
    assert!(waited < one_large / 2, "{waited} ns, where a large one takes {one_large}");
}

#[test]
fn two_peers_with_every_queue_full_both_finish() {
    let mut setup = Setup { buffers: 32, port_room: 16, ..Setup::default() };
    (setup.limits.held_packets, setup.limits.copy_bytes) = (8, 256 << 10);
    let weather = Weather { loss: 0.01, ..Weather::FAIR };
    let mut traffic = Traffic::star(&[setup; 2], Terms::default(), weather);
    for from in 0..2 {
        traffic.start(from, 1 - from, 4, 1 << 20);
        traffic.start(from, 1 - from, 40, 100_000);
        traffic.start(from, 1 - from, 1000, FULL);
    }
    traffic.finish(SECOND);
    assert!(traffic.total(Counter::SendsRefused) > 0);
}

#[test]
fn a_matched_transfer_passes_messages_that_the_receiver_has_no_room_for() {
    let mut setup = modest();
    setup.limits.held_packets = 4;
    let mut traffic = Traffic::star(&[setup; 2], Terms::default(), Weather::FAIR);
    let (sender, data) = (&mut traffic.world.hosts[0], payload(0, 1 << 20));
    let peer = sender.peer(1);
    sender.sender(|it| it.send_tagged(peer, 7, data)).expect("room");
    traffic.world.pause(1, SECOND, true);
    traffic.start(0, 1, 100, FULL);
    traffic.run_for(MILLISECOND);
    assert!(traffic.total(Counter::DroppedNoRoom) > 0);

    let (now, receiver) = (traffic.world.now, &mut traffic.world.hosts[1]);
    receiver.core(|it| it.post_receive(Selector::new(7), vec![0; 1 << 20].into())).expect("room");
    receiver.wake_by(now);
    traffic.run_for(100 * MILLISECOND);
    let done = traffic.world.hosts[1].core(|it| it.next_completion()).expect("a completion");
    assert!(matches!(done.outcome, Outcome::Received(_)) && done.data() == data);
}
