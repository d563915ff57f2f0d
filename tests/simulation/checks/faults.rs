//! Situations that break messaging in the field.

use spinwire_dataplane::base::{Cause, Counter, MICROSECOND, MILLISECOND};

use super::traffic::{FULL, SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::world::Terms;

const TIMEOUT: u64 = 10 * SECOND;

#[test]
fn packets_of_an_earlier_incarnation_are_dropped_and_counted() {
    let mut traffic = Traffic::pair();
    let capture = traffic.capture();
    traffic.start(0, 1, 5, 100);
    traffic.start(1, 0, 5, 100);
    traffic.finish(SECOND);
    let old = capture.take();
    traffic.world.restart(1);
    traffic.run_for(2 * MILLISECOND);
    assert_eq!(traffic.downs[0].failure.cause(), Cause::Restarted);

    // The same slots and the same sequence numbers: only the tokens differ.
    traffic.world.connect([0, 1], Terms::default());
    traffic.run_for(MILLISECOND);
    let before = traffic.total(Counter::DroppedToken);
    for (path, datagram) in old.clone() {
        traffic.world.network.inject(traffic.world.now, path, datagram);
    }
    traffic.start(0, 1, 5, 200);
    traffic.start(1, 0, 5, 200);
    traffic.finish(SECOND);
    assert_eq!(traffic.total(Counter::DroppedToken) - before, old.len() as u64);
}

#[test]
fn delivery_resumes_after_an_outage_shorter_than_the_timeout() {
    for outage in [MILLISECOND, 100 * MILLISECOND, TIMEOUT / 2] {
        let mut traffic = Traffic::pair();
        traffic.start(0, 1, 1000, FULL);
        traffic.start(1, 0, 4, 1 << 20);
        traffic.run_for(100 * MICROSECOND);
        traffic.cut(0);
        traffic.run_for(outage);
        traffic.world.network.cuts.clear();
        traffic.finish((outage / 4).min(SECOND / 4) + 2 * MILLISECOND);
        assert!(traffic.downs.is_empty());
    }
}

#[test]
fn a_peer_that_no_data_reaches_fails_within_the_timeout_and_can_reconnect() {
    for (rails, one_way) in [(1, false), (1, true), (3, false)] {
        let setups = [Setup { rails, ..modest() }; 2];
        let mut traffic = Traffic::star(&setups, Terms::default(), Weather::FAIR);
        traffic.start(0, 1, 1000, FULL);
        traffic.run_for(100 * MICROSECOND);
        (0..rails).for_each(|rail| traffic.cut(rail));
        traffic.world.network.cuts.retain(|path| !one_way || path.from == 1);
        assert!(traffic.run_until(TIMEOUT, |traffic| traffic.downs.len() == 2));
        let down = &traffic.downs[0];
        assert_eq!((down.host, down.failure.cause()), (0, Cause::Unreachable));
        assert_eq!(down.failure.to_string(), "Silence");
        assert!(down.at > TIMEOUT / 2);
        assert!((1..=traffic.flows[0].arrivals.len() as u64).contains(&down.handled));

        traffic.abandon();
        traffic.world.network.cuts.clear();
        traffic.world.connect([0, 1], Terms::default());
        traffic.start(0, 1, 100, FULL);
        traffic.finish(MILLISECOND);
    }
}

#[test]
fn a_peer_that_takes_nothing_is_not_called_unreachable() {
    for held_packets in [4, 768] {
        let mut setup = modest();
        setup.limits.held_packets = held_packets;
        let mut traffic = Traffic::star(&[setup; 2], Terms::default(), Weather::FAIR);
        traffic.world.pause(1, 3 * TIMEOUT, true);
        traffic.start(0, 1, 1000, FULL);
        traffic.finish(3 * TIMEOUT + SECOND / 2);
    }
}

#[test]
fn bad_packets_are_counted_by_reason_and_change_nothing() {
    let weather = Weather {
        duplication: 0.05,
        reordering: 0.05,
        lateness: 30 * MICROSECOND,
        damage: 0.05,
        strangers: 0.05,
        ..Weather::FAIR
    };
    let terms =
        Terms { protection: spinwire_dataplane::worker::Protection::Checksum, ..Terms::default() };
    let mut traffic = Traffic::star(&[modest(); 2], terms, weather);
    traffic.start(0, 1, 1000, 3000);
    traffic.start(1, 0, 20, 100_000);
    traffic.finish(SECOND);
    use Counter::*;
    for reason in [DroppedMalformed, DroppedChecksum, DroppedToken, DroppedDuplicate] {
        assert!(traffic.total(reason) > 10, "{}", reason.name());
    }
}

#[test]
fn numbers_that_wrap_give_the_same_run_as_those_that_start_at_zero() {
    let run = |first: u32| {
        let terms = Terms { first: [first; 2], ..Terms::default() };
        let weather = Weather { loss: 0.1, ..Weather::FAIR };
        let mut traffic = Traffic::star(&[modest(); 2], terms, weather);
        traffic.start(0, 1, 300, 3000);
        traffic.start(1, 0, 5, 100_000);
        (traffic.finish(SECOND), traffic.total(Counter::PacketsResent))
    };
    for wrap in [0u32, 1 << 15, 1 << 31] {
        assert_eq!(run(wrap.wrapping_sub(50)), run(0));
    }
}

#[test]
fn no_datagram_exceeds_the_agreed_mtu() {
    for mtu in [256, 1001, 1472] {
        let weather = Weather { loss: 0.2, ..Weather::FAIR };
        let mut traffic = Traffic::star(&[modest(); 2], Terms { mtu, ..Terms::default() }, weather);
        let capture = traffic.capture();
        for from in 0..2 {
            traffic.start(from, 1 - from, 20, 10_000);
            traffic.start(from, 1 - from, 2, 100_000);
        }
        traffic.finish(SECOND);
        let longest = capture.borrow().iter().map(|(_, datagram)| datagram.len()).max();
        assert_eq!(longest, Some(mtu & !7));
    }
}

#[test]
fn a_path_that_drops_even_the_smallest_mtu_is_named_as_such() {
    for (len, with_small) in [(FULL, false), (FULL, true), (1 << 20, false), (1 << 20, true)] {
        let weather = Weather { path_mtu: 200, ..Weather::FAIR };
        let mut traffic = Traffic::star(&[modest(); 2], Terms::default(), weather);
        traffic.start(0, 1, 3, len);
        traffic.start(0, 1, if with_small { 100 } else { 0 }, 8);
        assert!(traffic.run_until(TIMEOUT, |traffic| !traffic.downs.is_empty()));
        assert_eq!(traffic.downs[0].failure.to_string(), "LosesLarge(4096)", "{len} bytes");
    }
}
