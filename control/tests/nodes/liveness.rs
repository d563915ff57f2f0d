//! Peers that are killed, stopped, restarted or cut off, with real processes and signals.

use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use spinwire_control::Node;
use spinwire_dataplane::base::{Cause, Counter};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::worker::{Blockage, Command, Rescued};

use crate::child::Caller;
use crate::rescue::Owner;
use crate::stand_in::{StandIn, eventually, settings, udp};

/// It outlasts a pause of a second at one end.
const SHORT: Duration = Duration::from_millis(1500);

#[test]
fn a_killed_peer_on_this_host_is_dead_without_a_timeout() {
    Caller::play_if_asked(settings());
    let listener = StandIn::listen(settings());
    let caller = Caller::spawn(&[], &listener);
    let (peer, attachment) = listener.connected_by_shm();
    assert_eq!(attachment.pid, Some(caller.pid().as_raw_pid()));
    drop(caller);
    assert_eq!(listener.ended(Cause::Dead, &["process ended"]), (peer, None));
}

#[test]
fn a_killed_peer_on_the_network_is_dead_after_silence() {
    Caller::play_if_asked(udp().name("victim"));
    let listener = StandIn::listen(udp().peer_timeout(SHORT));
    let caller = Caller::spawn(&[], &listener);
    listener.connected();
    drop(caller);
    listener.ended(Cause::Dead, &["victim", "127.0.0.1", "1s 500ms"]);
}

#[test]
fn without_fail_on_timeout_a_stopped_peer_is_waited_for_and_a_killed_one_is_dead() {
    Caller::play_if_asked(udp().peer_timeout(60 * SHORT));
    let listener = StandIn::listen(udp().peer_timeout(SHORT).fail_on_timeout(false));
    let caller = Caller::spawn(&[], &listener);
    listener.connected();
    caller.stop();
    assert!(matches!(listener.next(), Command::Stalled { .. }));
    drop(caller);
    listener.ended(Cause::Dead, &["nothing listens at 127.0.0.1"]);
}

#[test]
fn without_fail_on_timeout_contact_with_a_node_that_has_gone_fails_in_either_family() {
    for (here, there) in [("127.0.0.1", "127.0.0.1"), ("::", "127.0.0.1"), ("::", "::1")] {
        let bound = |ip: &str| udp().bind(ip.parse::<std::net::IpAddr>().unwrap());
        let caller = StandIn::start(bound(here).fail_on_timeout(false));
        let address = StandIn::start(bound(there)).link.address();
        caller.link.connect(caller.link.peer(&address).unwrap()).unwrap();
        caller.ended(Cause::Dead, &["nothing listens", there]);
    }
}

#[test]
fn without_fail_on_timeout_a_node_that_has_gone_from_this_host_is_dead_and_not_refused() {
    let shm = || udp().link(LinkKind::Shm);
    let caller = StandIn::start(shm().fail_on_timeout(false));
    let address = StandIn::start(shm()).link.address();
    caller.link.connect(caller.link.peer(&address).unwrap()).unwrap();
    caller.ended(Cause::Dead, &["it has ended"]);
}

#[test]
fn a_stopped_process_does_not_blame_its_peer_for_the_pause() {
    Caller::play_if_asked(udp().peer_timeout(SHORT));
    let listener = StandIn::listen(udp().peer_timeout(60 * SHORT));
    let caller = Caller::spawn(&[], &listener);
    let (peer, ..) = listener.connected();
    caller.stop();
    std::thread::sleep(2 * SHORT);
    caller.resume();
    // Its worker never polls, so it stalls once it has run for this long; a goodbye would come first.
    listener.link.set_timeout(peer, SHORT).unwrap();
    assert!(matches!(listener.next(), Command::Stalled { .. }));
}

#[test]
fn stopped_peers_do_not_use_up_the_unix_socket() {
    Caller::play_if_asked(settings().peer_timeout(60 * SHORT));
    let node =
        Node::listen_on(settings().peer_timeout(60 * SHORT), crate::stand_in::ANY_PORT).unwrap();
    let listener = StandIn::on(&node);
    let name = node.inventory().unwrap().local_socket.unwrap();
    let target = SocketAddr::from_abstract_name(name).unwrap();

    // Each socket plays a stopped node: it draws refusals, and never reads them.
    let mut sleepers = Vec::new();
    for index in 0..100_u64 {
        let id = u64::from(std::process::id()) << 32 | index;
        let own = SocketAddr::from_abstract_name(format!("spinwire/{id:016x}")).unwrap();
        let socket = UnixDatagram::bind_addr(&own).unwrap();
        let stray =
            [b"SPWC\x01\x01\x01\0\x01".as_slice(), &[1; 8], &id.to_le_bytes(), &[2; 10]].concat();
        (0..10).for_each(|_| _ = socket.send_to_addr(&stray, &target).unwrap());
        socket.set_nonblocking(true).unwrap();
        sleepers.push(socket);
    }
    let _caller = Caller::spawn(&[], &listener);
    listener.connected_by_shm();
    assert_eq!(node.counters().get(Counter::ControlRefusals), 1000);
    let last = sleepers.last().unwrap().recv(&mut [0; 64]).map_err(|error| error.kind());
    assert_ne!(last, Err(ErrorKind::WouldBlock));
}

#[test]
fn heartbeats_of_many_udp_connections_are_not_lost_in_the_unix_socket() {
    let listener = StandIn::listen(udp().peer_timeout(3 * SHORT));
    let caller = StandIn::start(settings().peer_timeout(3 * SHORT));
    for _ in 0..200 {
        caller.dial(&listener);
        drop((caller.connected_by_network(), listener.connected()));
    }
    // Neither worker polls, so each peer stalls, which takes an answer after the whole timeout.
    for worker in [&caller, &listener] {
        for _ in 0..200 {
            assert!(matches!(worker.next(), Command::Stalled { .. }));
        }
    }
}

#[test]
fn a_new_node_on_the_same_port_is_a_restart() {
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let place = ([127, a | 0x80, b, c], 20_100).into();
    let old = StandIn::on(&Node::listen_on(udp(), place).unwrap());
    let address = old.link.address();
    drop(old);
    // A process that another test is starting may hold the old socket until it has been loaded.
    let _new = StandIn::on(&eventually(|| Node::listen_on(udp(), place).ok()));
    let caller = StandIn::start(udp());
    caller.link.connect(caller.link.peer(&address).unwrap()).unwrap();
    caller.ended(Cause::Restarted, &[&place.to_string()]);
}

#[test]
fn a_peer_that_stops_polling_is_stalled_and_then_resumes() {
    let (watcher, busy) = (StandIn::start(udp().peer_timeout(SHORT)), StandIn::start(udp()));
    Owner::of(&watcher).poll(true);
    let owner = Owner::of(&busy);
    owner.answer(Rescued::Occupied);
    watcher.contact(&busy);
    let (peer, _, vitals) = watcher.connected();
    vitals.record(0, 0, true, Some(Blockage::Silence));
    assert!(matches!(watcher.next(), Command::Stalled { peer: it } if it == peer));
    vitals.record(1, 1, false, None);
    owner.poll(true);
    assert!(matches!(watcher.next(), Command::Resumed { peer: it } if it == peer));
}

#[test]
fn heartbeats_without_data_are_unreachable_at_both_ends() {
    let (one, other) = (StandIn::start(udp().peer_timeout(SHORT)), StandIn::start(udp()));
    [&one, &other].map(Owner::of).iter().for_each(|owner| owner.poll(true));
    one.contact(&other);
    let ((peer, _, vitals), _) = (one.connected(), other.connected());
    vitals.record(0, 0, true, Some(Blockage::Silence));
    let [here, there] =
        [&one, &other].map(|it| it.node().inventory().unwrap().ports.remove(0).address);
    one.ended(Cause::Unreachable, &[&format!("udp from {here} to {there}"), "neither end hears"]);
    one.release(peer, Cause::Unreachable, 3);
    assert_eq!(
        other.ended(Cause::Unreachable, &[&format!("udp from {there} to {here}")]).1,
        Some(3)
    );
}
