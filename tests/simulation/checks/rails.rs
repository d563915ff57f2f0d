//! Several rails: failover, news of it, and mirroring.

use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND, Nanos};

use super::traffic::{FULL, ROUND_TRIP, SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::world::Terms;

fn two_rails(mirror: bool, loss: f64) -> Traffic {
    let mut setup = Setup { rails: 2, ..modest() };
    setup.limits.mirror = mirror;
    Traffic::star(&[setup; 2], Terms::default(), Weather { loss, ..Weather::FAIR })
}

/// Sends `count` small messages, one each `gap`, and returns how long each took.
fn trickle(traffic: &mut Traffic, count: usize, gap: Nanos) -> Vec<Nanos> {
    let mut one = || {
        traffic.flows.clear();
        traffic.start(0, 1, 1, 8);
        let took = traffic.finish(SECOND);
        traffic.run_for(gap);
        took
    };
    (0..count).map(|_| one()).collect()
}

#[test]
fn a_cut_rail_is_left_and_used_again_once_it_heals() {
    for cut in [0, 1] {
        let mut traffic = two_rails(false, 0.0);
        traffic.start(0, 1, 8, 1 << 20);
        traffic.start(1, 0, 1000, FULL);
        traffic.run_for(100 * MICROSECOND);
        traffic.cut(cut);
        traffic.finish(3 * MILLISECOND);
        assert!(traffic.total(Counter::RailFailovers) > 0);

        traffic.world.network.cuts.clear();
        traffic.run_for(SECOND / 2);
        traffic.start(0, 1, 8, 1 << 20);
        let one_rail = 8 * (8 << 20) / Weather::FAIR.rate;
        assert!(traffic.finish(SECOND) < one_rail * 2 / 3, "both rails carry data");
    }
}

#[test]
fn both_ends_are_told_once_that_a_rail_is_down_and_once_that_it_is_back() {
    for (rail, one_way, mirror) in
        [(0, false, false), (1, false, false), (0, true, false), (0, false, true), (1, true, true)]
    {
        let mut traffic = two_rails(mirror, 0.0);
        traffic.cut(rail);
        traffic.world.network.cuts.retain(|path| !one_way || path.from == 0);
        let slowest = trickle(&mut traffic, 50, 10 * MILLISECOND).into_iter().max();
        assert!(slowest < Some(MILLISECOND), "{slowest:?}");
        assert_eq!(traffic.rail_news, [[(rail, false)]; 2]);
        assert_eq!(traffic.total(Counter::RailsDown), 2);

        traffic.world.network.cuts.clear();
        trickle(&mut traffic, 30, 10 * MILLISECOND);
        assert_eq!(traffic.rail_news, [[(rail, false), (rail, true)]; 2]);
        assert_eq!(traffic.total(Counter::RailsDown), 0);
    }
}

#[test]
fn neither_loss_nor_a_paused_peer_passes_for_a_rail_that_is_down() {
    let mut traffic = two_rails(false, 0.1);
    for is_rescued in [false, true] {
        trickle(&mut traffic, 200, 5 * MILLISECOND);
        traffic.world.pause(1, SECOND / 2, is_rescued);
    }
    trickle(&mut traffic, 20, 5 * MILLISECOND);
    assert!(traffic.rail_news.iter().all(Vec::is_empty), "{:?}", traffic.rail_news);
}

#[test]
fn a_rail_that_is_down_costs_an_idle_connection_nothing() {
    let mut traffic = two_rails(false, 0.0);
    traffic.cut(0);
    trickle(&mut traffic, 1, 3 * SECOND);
    let capture = traffic.capture();
    traffic.world.network.cuts.clear();
    traffic.run_for(60 * SECOND);
    assert_eq!(capture.borrow().len(), 0);
    trickle(&mut traffic, 1, MILLISECOND);
    assert_eq!(traffic.rail_news[0], [(0, false), (0, true)]);
}

#[test]
fn with_a_mirror_a_loss_costs_no_time() {
    let tail = |mirror, loss| {
        let mut times = trickle(&mut two_rails(mirror, loss), 5000, 3 * ROUND_TRIP);
        times.sort_unstable();
        times[times.len() * 999 / 1000]
    };
    let [lossless, mirrored, repaired] = [tail(true, 0.0), tail(true, 0.01), tail(false, 0.01)];
    println!("p99.9 one way: {lossless} ns; at 1% loss {mirrored} mirrored and {repaired} not");
    assert!(mirrored <= lossless * 3 / 2 && repaired > 3 * lossless);
}

#[test]
fn a_mirror_copies_every_small_message_and_no_bulk() {
    let mut traffic = two_rails(true, 0.0);
    traffic.start(0, 1, 500, FULL);
    traffic.finish(SECOND);
    assert_eq!(traffic.total(Counter::PacketsMirrored), 500);
    traffic.start(0, 1, 1, 1 << 20);
    traffic.finish(SECOND);
    traffic.run_for(MILLISECOND);
    // Its request, the answer to that, and its done.
    assert_eq!(traffic.total(Counter::PacketsMirrored), 503);
    assert_eq!(traffic.total(Counter::PacketsResent), 0);
}

#[test]
fn an_address_that_does_not_answer_gets_one_ping_and_no_data() {
    let mut traffic = Traffic::star(&[modest(); 3], Terms::default(), Weather::FAIR);
    traffic.run_for(SECOND / 10);
    let capture = traffic.capture();
    traffic.world.report_move([1, 0], 2);
    traffic.run_for(MILLISECOND);
    traffic.start(1, 0, 1000, FULL);
    traffic.finish(SECOND);
    assert_eq!(
        capture.borrow().iter().filter(|(path, _)| (path.from, path.to) == (1, 2)).count(),
        1
    );
}
