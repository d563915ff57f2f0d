//! Orderly ends, in crowds and through outages.

use spinwire_dataplane::base::Counter;

use super::*;

fn crowd(size: usize, listeners: usize) -> (Simulation, Vec<Peer>) {
    let mut sim = Simulation::new(1, 1 + listeners, 100 * SECOND);
    let peers = (0..size).map(|index| sim.dial(0, 1 + index % listeners)).collect();
    sim.run(SECOND / 10);
    (sim, peers)
}

fn closed(sim: &Simulation) -> usize {
    let handles = sim.machines[1..].iter().flat_map(|machine| machine.handles.values());
    handles.filter(|it| it.end.as_ref().is_some_and(|end| end.1.cause() == Cause::Closed)).count()
}

#[test]
fn a_crowd_of_goodbyes_outlasts_a_node_that_takes_none_for_a_while() {
    let (mut sim, _) = crowd(100, 1);
    sim.weather.cut = [true; 2];
    sim.act(0, |engine| engine.detach(0));
    sim.run(2 * SECOND);
    sim.weather = Weather { loss: 0.2, ..Weather::default() };
    sim.run(SECOND);
    assert_eq!(closed(&sim), 100);
    assert!(sim.machines[0].engine.is_quiet());
}

#[test]
fn goodbyes_that_nobody_answers_end_and_only_an_orderly_crowd_waits_long() {
    for (size, cause, limit) in [
        (10, Cause::Closed, SECOND / 3),
        (40, Cause::Aborted, SECOND / 3),
        (40, Cause::Closed, crate::protocol::LONGEST_GOODBYE),
    ] {
        let (mut sim, peers) = crowd(size, 1);
        sim.weather.cut = [true; 2];
        peers.into_iter().for_each(|peer| sim.release(0, peer, cause, 0));
        sim.run(limit - SECOND / 5);
        assert!(sim.machines[0].engine.is_saying_goodbye());
        sim.run(SECOND / 5);
        assert!(sim.machines[0].engine.is_quiet());
    }
}

#[test]
fn a_crowd_of_goodbyes_does_not_wait_for_a_port_that_is_closed() {
    let (mut sim, _) = crowd(100, 1);
    sim.machines[1].closed_ports = [true; 2];
    sim.act(0, |engine| engine.detach(0));
    sim.run(SECOND / 2);
    assert!(sim.machines[0].engine.is_quiet());
}

#[test]
fn more_than_a_thousand_goodbyes_that_were_lost_are_given_when_asked_for() {
    let (mut sim, peers) = crowd(1100, 50);
    sim.weather.cut = [true; 2];
    peers.into_iter().for_each(|peer| sim.release(0, peer, Cause::Closed, 0));
    sim.run(SECOND);
    assert!(sim.machines[0].engine.is_quiet());
    sim.weather.cut = [false; 2];
    sim.run(11 * SECOND);
    assert_eq!(closed(&sim), 1100);
}

#[test]
fn a_goodbye_for_a_connection_that_the_worker_has_ended_reports_nothing() {
    for_each_seed(50, |seed| {
        let mut sim = Simulation::new(seed, 2, 10 * SECOND);
        let ours = sim.dial(0, 1);
        sim.run(SECOND);
        let theirs = *sim.machines[1].handles.keys().next().unwrap();
        sim.weather = Weather { loss: 0.3, duplication: 0.3, ..Weather::default() };
        sim.release(0, ours, Cause::Closed, 1);
        sim.release(1, theirs, Cause::Closed, 2);
        sim.run(SECOND / 3);
        for (index, machine) in sim.machines.iter().enumerate() {
            assert!(machine.engine.is_quiet() && sim.only(index).end.is_none());
            assert_eq!(machine.engine.cx.counters.get(Counter::PeersFailed), 0);
        }
    });
}

#[test]
fn a_caller_that_leaves_at_any_point_of_the_handshake_is_never_a_failure() {
    for_each_seed(100, |seed| {
        let mut sim = Simulation::new(seed, 2, 10 * SECOND);
        sim.weather.resolving = 20 * MILLISECOND;
        let peer = sim.contact(0, 1);
        sim.run(seed % 40 * MILLISECOND);
        sim.release(0, peer, Cause::Closed, 0);
        sim.run(3 * SECOND);
        assert_eq!(closed(&sim), sim.machines[1].handles.len());
    });
}
