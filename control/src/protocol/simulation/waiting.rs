//! Without `fail_on_timeout`: the stopped are waited for, and the gone are still found.

use spinwire_dataplane::worker::Blockage;

use super::liveness::assert_both_up;
use super::*;

fn waiting(seed: u64, machines: usize) -> Simulation {
    let mut sim = Simulation::new(seed, machines, SECOND);
    sim.machines.iter_mut().for_each(|it| it.engine.cx.profile.fail_on_timeout = false);
    sim
}

/// Machine 0 has data under way to machine 1, at a random phase of its heartbeats.
fn connected(mut sim: Simulation) -> Simulation {
    sim.contact(0, 1);
    sim.run(SECOND / 10);
    sim.only(0).vitals.record(1, 1, true, None);
    let span = SECOND + sim.random.u64(..SECOND);
    sim.run(span);
    sim
}

fn kill(sim: &mut Simulation, index: usize) {
    sim.stop(index, 1000 * SECOND);
    sim.machines[index].closed_ports = [true; 2];
}

/// Gives machine 1 a second address that is really machine 2's, where nothing has the port.
fn share_an_address(sim: &mut Simulation) {
    let locator = Locator::new([endpoint(0, 1).ip(), endpoint(1, 2).ip()], PORT);
    let Machine { engine, address, .. } = &mut sim.machines[1];
    engine.cx.profile.locator = locator;
    *address = Address::new(address.identity(), locator, address.secret());
    kill(sim, 2);
}

#[test]
fn a_stopped_peer_is_stalled_and_probed_at_the_usual_pace() {
    for_each_seed(10, |seed| {
        let mut sim = connected(waiting(seed, 2));
        sim.only(0).vitals.record(1, 1, true, Some(Blockage::Silence));
        sim.tape.clear();
        sim.stop(1, 20 * SECOND);
        sim.run(20 * SECOND - 1);
        let pings = sim.tape.iter().filter(|it| it.to == endpoint(0, 1)).count();
        assert!((395..=400).contains(&pings), "{pings}");
        sim.run(SECOND / 2);
        sim.only(0).vitals.record(2, 2, false, None);
        sim.run(2 * SECOND);
        assert_both_up(&sim);
        assert!(matches!(sim.only(0).stalls[..], [(_, true), (_, false)]));
    });
}

#[test]
fn a_peer_that_is_stepped_is_not_unreachable_until_it_runs_without_acknowledging() {
    for_each_seed(10, |seed| {
        let mut sim = connected(waiting(seed, 2));
        sim.only(0).vitals.record(1, 1, true, Some(Blockage::Silence));
        for _ in 0..30 {
            let step = sim.random.u64(SECOND / 5..SECOND);
            sim.stop(1, step);
            sim.run(step + MILLISECOND);
        }
        assert_both_up(&sim);
        sim.run(2 * SECOND);
        sim.ended(0, Cause::Unreachable, "heartbeats pass");
    });
}

#[test]
fn a_peer_that_is_stopped_at_any_point_of_the_handshake_connects_later() {
    for_each_seed(20, |seed| {
        let mut sim = waiting(seed, 3);
        share_an_address(&mut sim);
        sim.contact(0, 1);
        sim.run(seed / 2 * 10_000);
        // For longer than a cookie lasts.
        sim.stop(seed as usize % 2, 35 * SECOND);
        sim.run(37 * SECOND);
        assert_both_up(&sim);
    });
}

#[test]
fn a_long_wait_for_contact_is_one_notice() {
    let mut sim = waiting(1, 2);
    sim.weather.cut = [true; 2];
    sim.contact(0, 1);
    sim.run(10 * SECOND);
    let [notice] = &sim.machines[0].engine.cx.host.notices[..] else { panic!() };
    assert!(notice.contains("still waiting") && notice.contains("10.0.0.1"), "{notice}");
}

#[test]
fn a_killed_peer_is_dead_well_within_the_timeout_even_after_a_stop() {
    for_each_seed(20, |seed| {
        let mut sim = connected(waiting(seed, 2));
        sim.stop(1, 1000 * SECOND);
        sim.run(seed % 2 * 5 * SECOND);
        let died = sim.now;
        kill(&mut sim, 1);
        sim.run(SECOND);
        assert!(sim.ended(0, Cause::Dead, "nothing listens at 10.") - died < SECOND / 3);
    });
}

#[test]
fn a_peer_that_is_killed_at_any_point_of_the_handshake_is_dead() {
    for_each_seed(10, |seed| {
        let mut sim = waiting(seed, 2);
        sim.stop(1, u64::from(seed == 0) * SECOND);
        sim.contact(0, 1);
        sim.run(seed * 10_000);
        kill(&mut sim, 1);
        sim.run(MILLISECOND);
        sim.only(0).vitals.record(0, 0, true, None);
        sim.run(SECOND / 2);
        sim.ended(0, Cause::Dead, "nothing listens");
    });
}

#[test]
fn a_closed_port_shows_nothing_where_the_peer_was_never_heard_or_while_it_answers_elsewhere() {
    let mut sim = waiting(1, 3);
    share_an_address(&mut sim);
    let mut sim = connected(sim);
    sim.stop(1, 5 * SECOND);
    sim.run(6 * SECOND);
    assert!(sim.tape.iter().any(|datagram| datagram.to == endpoint(1, 2)));
    assert_both_up(&sim);

    let mut sim = connected(waiting(1, 2));
    for closed_ports in [[true, false], [false, true]] {
        sim.machines[1].closed_ports = closed_ports;
        sim.run(3 * SECOND);
    }
    assert_both_up(&sim);
}

#[test]
fn a_listener_may_start_late_and_a_restart_is_still_seen() {
    let mut sim = waiting(1, 2);
    kill(&mut sim, 1);
    sim.dial(0, 1);
    sim.run(3 * SECOND);
    sim.restart(1);
    sim.run(SECOND);
    assert_both_up(&sim);
    sim.restart(1);
    sim.run(SECOND / 5);
    sim.ended(0, Cause::Restarted, "another process");
}
