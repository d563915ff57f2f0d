//! The fuzz targets, on seeded noise.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc;

use fastrand::Rng;
use spinwire_dataplane::base::{Cause, MILLISECOND, SharedRegion};
use spinwire_dataplane::link::shm::RING_SIZES;
use spinwire_dataplane::wire::{Form, HEADER, Header, Kind, RECORD_HEADER, RecordHeader};

use super::seeds::{check_seeds, check_some_seeds};
use super::traffic::{SECOND, Traffic, modest};
use crate::hostile;
use crate::network::Weather;
use crate::world::World;

fn noise(seed: u64) -> [u8; 200] {
    let mut script = [0; 200];
    Rng::with_seed(seed).fill(&mut script);
    script
}

#[test]
fn forged_packets_do_no_harm() {
    check_seeds("forged_packets", |seed| hostile::packets(&noise(seed)));
}

#[test]
fn overwritten_rings_do_no_harm() {
    check_seeds("overwritten_rings", |seed| hostile::rings(&noise(seed)));
}

#[test]
fn tampered_groups_do_no_harm() {
    check_some_seeds("tampered_groups", 100, |seed| hostile::groups(&noise(seed)));
}

#[test]
fn a_dead_peer_whose_ring_is_all_headers_still_goes_down() {
    let mut world = World::new(0, &[modest(); 2], Weather::FAIR);
    let file = world.connect_shm([0, 1], None);
    let region = SharedRegion::open(&file, 1..=usize::MAX, false).expect("our own segment");
    for place in (4096..).step_by(1024).take(RING_SIZES.start() / 1024) {
        region.word(place).store(RecordHeader::new(Kind::ACTIVE, 0, 1016, 1024).0, Relaxed);
    }
    world.restart(0);
    while world.are_joined(0, 1) {
        assert!(world.now < 2 * MILLISECOND, "the ring is read round and round");
        world.step(2 * MILLISECOND, |_, host| _ = host.poll(|_, _| {}));
    }
}

#[test]
fn chunks_that_overlap_show_nothing_of_an_earlier_message() {
    let mut traffic = Traffic::pair();
    traffic.start(0, 1, 1, 100_000);
    traffic.finish(SECOND);

    // Every chunk of the next says that it is the first.
    let (divert, diverted) = mpsc::channel();
    traffic.world.network.filter = Some(Box::new(move |path, datagram| {
        !Header::of(datagram).is_some_and(|it| it.is(Form::Side) && datagram[HEADER] == Kind::CHUNK)
            || divert.send((path, datagram.to_vec())).is_err()
    }));
    let forged = traffic.start(0, 1, 1, 100_000);
    while traffic.downs.is_empty() {
        assert!(traffic.flows[forged].arrivals.is_empty() && traffic.world.now < SECOND);
        traffic.run_for(MILLISECOND / 100);
        for (path, mut datagram) in diverted.try_iter() {
            datagram[HEADER + RECORD_HEADER + 8..][..8].fill(0);
            traffic.world.network.inject(traffic.world.now, path, datagram);
        }
    }
    assert_eq!((traffic.downs[0].host, traffic.downs[0].failure.cause()), (1, Cause::Protocol));
}
