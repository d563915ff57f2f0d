//! Telling the dead from the slow, the stopped and the unreachable.

use spinwire_dataplane::worker::Blockage;

use super::*;
use crate::protocol::Attention;

const TIMEOUTS: [Nanos; 3] = [10 * MILLISECOND, SECOND, 10 * SECOND];

/// Two machines that watch each other, at a random phase of their heartbeats.
fn watching(seed: u64) -> (Simulation, Nanos) {
    let timeout = TIMEOUTS[seed as usize % TIMEOUTS.len()];
    let mut sim = Simulation::new(seed, 2, timeout);
    sim.dial(0, 1);
    let span = timeout + sim.random.u64(..timeout);
    sim.run(span);
    assert_both_up(&sim);
    (sim, timeout)
}

/// Two machines that are connected, and idle.
fn idle() -> Simulation {
    let mut sim = Simulation::new(1, 2, SECOND);
    sim.contact(0, 1);
    sim.run(SECOND);
    sim
}

#[track_caller]
pub(super) fn assert_both_up(sim: &Simulation) {
    assert!(
        sim.only(0).is_up() && sim.only(1).is_up(),
        "{:?}",
        [&sim.only(0).end, &sim.only(1).end]
    );
}

fn attend(sim: &mut Simulation, index: usize, is_polling: bool, occupied: bool) {
    sim.act(index, |engine| {
        let unattended_since = (!is_polling).then(|| engine.now());
        engine.set_attention(0, Attention { unattended_since, occupied });
    });
}

#[test]
fn the_dead_are_reported_within_the_timeout_and_not_long_before() {
    for_each_seed(60, |seed| {
        let (mut sim, timeout) = watching(seed);
        let died = sim.now;
        sim.stop(1, 100 * timeout);
        sim.run(2 * timeout);
        let took = sim.ended(0, Cause::Dead, "machine1") - died;
        assert!((timeout * 8 / 10..=timeout).contains(&took), "{took} of {timeout}");
    });
}

#[test]
fn an_idle_peer_is_probed_only_once_it_is_awaited() {
    let mut sim = idle();
    sim.tape.clear();
    sim.stop(1, 1000 * SECOND);
    sim.run(100 * SECOND);
    assert!(sim.tape.is_empty() && sim.only(0).is_up());

    let asked = sim.now;
    sim.only(0).vitals.record(0, 0, true, Some(Blockage::Silence));
    sim.run(2 * SECOND);
    assert!(sim.ended(0, Cause::Dead, "1s") - asked <= SECOND);
}

#[test]
fn connecting_later_makes_both_ends_watch_and_a_shorter_timeout_starts_afresh() {
    let mut sim = idle();
    let peer = *sim.machines[0].handles.keys().next().unwrap();
    sim.run(90 * MILLISECOND);
    sim.act(0, |engine| engine.set_timeout(0, peer, 10 * MILLISECOND));
    sim.act(0, |engine| engine.connect(0, peer));
    sim.run(SECOND);
    assert_both_up(&sim);
    assert_eq!(sim.machines[1].engine.shortest_timeout(), 10 * MILLISECOND);
    sim.stop(0, 100 * SECOND);
    sim.run(SECOND);
    sim.ended(1, Cause::Dead, "machine0");
}

#[test]
fn loss_a_short_outage_and_a_cut_network_end_nothing() {
    for_each_seed(30, |seed| {
        let (mut sim, timeout) = watching(seed);
        for (loss, cut, span) in [
            (0.2, [false, false], 20 * timeout),
            (0.0, [false, false], timeout),
            (0.0, [true, true], timeout * 3 / 4),
            (0.0, [true, false], 5 * timeout),
            (0.0, [false, true], 5 * timeout),
        ] {
            sim.weather = Weather { loss, cut, duplication: loss, ..Weather::default() };
            sim.run(span);
        }
        assert_both_up(&sim);
    });
}

#[test]
fn data_counts_as_a_heartbeat() {
    let (mut sim, timeout) = watching(1);
    sim.weather.cut = [true; 2];
    for packets in 1..20 {
        sim.only(0).vitals.record(packets, packets, true, None);
        sim.run(timeout / 2);
    }
    assert!(sim.only(0).is_up());
    sim.ended(1, Cause::Dead, "nothing came");
}

#[test]
fn a_whole_job_that_is_stopped_resumes_intact() {
    for_each_seed(30, |seed| {
        let (mut sim, timeout) = watching(seed);
        sim.only(0).vitals.record(1, 1, true, Some(Blockage::Silence));
        sim.stop(0, 50 * timeout);
        sim.stop(1, 50 * timeout + timeout / 3);
        sim.run(50 * timeout + timeout / 2);
        sim.only(0).vitals.record(2, 2, false, None);
        sim.run(5 * timeout);
        assert_both_up(&sim);
    });
}

#[test]
fn one_that_was_declared_dead_is_told_so_with_the_count() {
    let (mut sim, timeout) = watching(1);
    sim.weather.cut = [true; 2];
    sim.stop(1, 20 * timeout);
    sim.run(timeout);
    let peer = *sim.machines[0].handles.keys().next().unwrap();
    sim.release(0, peer, Cause::Dead, 9);
    sim.run(10 * timeout);
    assert!(sim.machines[0].engine.is_quiet());
    sim.weather.cut = [false; 2];
    sim.run(10 * timeout);
    sim.ended(1, Cause::Dropped, "declared this end dead");
    assert_eq!(sim.only(1).end.as_ref().unwrap().2, Some(9));
}

#[test]
fn a_peer_that_computes_is_stalled_and_never_dead_or_unreachable() {
    for_each_seed(30, |seed| {
        let (mut sim, timeout) = watching(seed);
        let began = sim.now;
        attend(&mut sim, 1, false, true);
        sim.only(0).vitals.record(1, 1, true, Some(Blockage::Silence));
        sim.run(10 * timeout);
        attend(&mut sim, 1, true, false);
        sim.run(timeout / 2);
        sim.only(0).vitals.record(2, 2, false, None);
        sim.run(2 * timeout);
        assert_both_up(&sim);
        let [(stalled, true), (resumed, false)] = sim.only(0).stalls[..] else { panic!() };
        assert!((timeout..timeout * 6 / 5).contains(&(stalled - began)));
        assert!(resumed - began > 10 * timeout);
    });
}

#[test]
fn our_own_occupied_worker_is_not_held_against_the_peer() {
    let (mut sim, timeout) = watching(1);
    sim.only(0).vitals.record(1, 1, true, Some(Blockage::Silence));
    attend(&mut sim, 0, false, true);
    sim.run(10 * timeout);
    assert_both_up(&sim);
}

#[test]
fn slow_progress_is_not_a_blockage() {
    let (mut sim, timeout) = watching(1);
    for progress in 1..20 {
        sim.only(0).vitals.record(progress, progress, true, Some(Blockage::Silence));
        sim.run(timeout * 7 / 10);
    }
    assert_both_up(&sim);
}

#[test]
fn a_blocked_data_link_is_unreachable_within_the_timeout_and_says_what_is_heard() {
    let cases = [
        (
            Blockage::Silence,
            [0, 0],
            "verbs from here to there: heartbeats pass, but on that link neither",
        ),
        (Blockage::Silence, [0, 1], "it hears this end, but this end does not hear it"),
        (Blockage::Silence, [1, 0], "this end hears it, but it does not hear this end"),
        (
            Blockage::LosesLarge(1472),
            [1, 1],
            "1472 bytes are lost; mend the path's MTU, or lower the mtu",
        ),
    ];
    for_each_seed(36, |seed| {
        let (blockage, hears, words) = cases[seed as usize % cases.len()];
        let (mut sim, timeout) = watching(seed);
        let blocked = sim.now;
        for step in 1..30 {
            sim.only(0).vitals.record(5 + step * hears[0], 5, true, Some(blockage));
            sim.only(1).vitals.record(5 + step * hears[1], 5, false, None);
            sim.run(timeout / 20);
        }
        let took = sim.ended(0, Cause::Unreachable, words) - blocked;
        assert!((timeout * 3 / 4..=timeout).contains(&took), "{took} of {timeout}");
        sim.ended(1, Cause::Unreachable, "verbs");
    });
}

#[test]
fn a_restart_is_seen_by_a_probe_or_when_the_new_process_calls() {
    let (mut sim, timeout) = watching(1);
    sim.restart(1);
    sim.run(timeout / 5);
    sim.ended(0, Cause::Restarted, "another process");

    let mut sim = idle();
    sim.restart(1);
    sim.contact(1, 0);
    sim.run(SECOND);
    let [old, new] = Vec::from_iter(sim.machines[0].handles.values())[..] else { panic!() };
    assert!(old.end.as_ref().unwrap().1.cause() == Cause::Restarted && new.is_up());
}

#[test]
fn a_stranger_at_the_peers_other_address_is_no_restart() {
    let mut sim = Simulation::new(1, 3, SECOND);
    let shared = [endpoint(0, 1).ip(), endpoint(1, 2).ip()];
    sim.machines[1].engine.cx.profile.locator = Locator::new(shared, PORT);
    sim.dial(0, 1);
    sim.run(SECOND);
    sim.weather.cut = [true, false];
    sim.run(SECOND / 2);
    sim.weather.cut = [false; 2];
    sim.run(2 * SECOND);
    assert!(sim.tape.iter().any(|datagram| datagram.from == endpoint(1, 2)));
    assert_both_up(&sim);
}
