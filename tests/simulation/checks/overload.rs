//! Many clients, and a server that is short of CPU.

use spinwire_dataplane::base::{Counter, MICROSECOND, MILLISECOND, Nanos};

use super::traffic::{SECOND, Traffic, modest};
use crate::host::Setup;
use crate::network::Weather;
use crate::world::{Terms, World};

const ROUNDS: u64 = 100;

/// Each client has its requests echoed one by one. Returns the probes for each request, and the time.
fn echo(clients: usize, server: Setup) -> (f64, Nanos) {
    let mut client = Setup { buffers: 256, ..modest() };
    client.limits.held_packets = 16;
    let setups = [vec![server], vec![client; clients]].concat();
    let mut world = World::new(1, &setups, Weather::FAIR);
    (1..=clients).for_each(|index| world.connect([0, index], Terms::default()));
    let (mut sent, mut answered) = (vec![0; clients + 1], vec![0; clients + 1]);
    let requests = clients as u64 * ROUNDS;
    while answered.iter().sum::<u64>() < requests {
        assert!(world.now < 60 * SECOND, "only {answered:?} were answered");
        world.step(60 * SECOND, |index, host| {
            host.poll(|sender, message| match index {
                0 => _ = sender.send(message.peer(), 0, message.data()).expect("room"),
                _ => answered[index] += 1,
            });
            if index != 0 && sent[index] == answered[index] && sent[index] < ROUNDS {
                let peer = host.peer(0);
                host.sender(|it| it.send(peer, 0, b"ping")).expect("room");
                sent[index] += 1;
            }
        });
    }
    let probes: u64 = world.hosts.iter().map(|host| host.count(Counter::Probes)).sum();
    (probes as f64 / requests as f64, world.now)
}

#[test]
fn a_slow_server_is_seldom_probed_and_its_time_grows_in_proportion() {
    let server = Setup { pace: MILLISECOND, ..modest() };
    let [few, many] = [50, 200].map(|clients| echo(clients, server));
    assert!(few.0 < 0.25 && many.0 < 0.25 && many.1 < 5 * few.1, "{few:?} and {many:?}");
}

#[test]
fn a_port_that_overflows_only_slows_things() {
    let [roomy, cramped] =
        [2048, 64].map(|port_room| echo(100, Setup { pace: MILLISECOND, port_room, ..modest() }));
    assert!(cramped.1 < 3 * roomy.1, "{roomy:?} and {cramped:?}");
}

#[test]
fn a_slow_server_does_not_probe_for_answers_that_wait_in_its_own_port() {
    const CLIENTS: usize = 200;
    let server = Setup { pace: 10 * MILLISECOND, ..modest() };
    let mut world = World::new(1, &[vec![server], vec![modest(); CLIENTS]].concat(), Weather::FAIR);
    (1..=CLIENTS).for_each(|index| world.connect([0, index], Terms::default()));
    let run_until = |end, world: &mut World| {
        while world.now < end {
            world.step(end, |_, host| _ = host.poll(|_, _| {}));
        }
        world.hosts[0].count(Counter::Probes)
    };
    let probes_before = run_until(SECOND, &mut world);
    let server = &mut world.hosts[0];
    for client in 1..=CLIENTS {
        let peer = server.peer(client);
        server.sender(|it| it.send(peer, 0, b"news")).expect("room");
    }
    server.wake_in(0);
    world.collect(0);
    assert_eq!(run_until(SECOND + 200 * MILLISECOND, &mut world), probes_before);
    assert!(world.hosts[1..].iter().all(|host| host.count(Counter::PacketsReceived) > 0));
}

#[test]
fn repair_is_quick_again_soon_after_a_peer_was_late_once() {
    let mut traffic = Traffic::pair();
    traffic.world.pause(1, SECOND, false);
    for _ in 0..12 {
        traffic.start(0, 1, 1, 8);
        traffic.finish(2 * SECOND);
        traffic.run_for(100 * MICROSECOND);
    }
    traffic.lose(&[0]);
    traffic.start(0, 1, 1, 8);
    traffic.finish(100 * MICROSECOND);
}
