//! Making connections, choosing their links, and closing them.

use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::time::Duration;

use spinwire_control::{Address, Error, Node};
use spinwire_dataplane::base::{Cause, generation_of};
use spinwire_dataplane::link::LinkKind;
use spinwire_dataplane::link::shm::Side;
use spinwire_dataplane::worker::Request;

use spinwire_dataplane::worker::Protection::Encryption;

use crate::stand_in::{ANY_PORT, StandIn, settings, udp};

#[test]
fn workers_on_one_host_share_memory_without_needing_ip() {
    // Nothing listens at the advertised address.
    let one = StandIn::start(settings());
    let other = StandIn::start(settings().advertise([[127, 0, 0, 2]]));
    let asked = one.contact(&other);
    let ((peer, here), (theirs, there)) = (one.connected_by_shm(), other.connected_by_shm());
    assert_eq!((peer, here.side, there.side), (asked, Side::Creator, Side::Opener));
    assert_eq!([here.pid, there.pid], [Some(std::process::id() as i32); 2]);
    assert_eq!(other.link.peer(&one.link.address()).unwrap(), theirs);

    other.parts.mailbox.doorbell().answer();
    here.doorbell.ring_for_port(3);
    assert!(other.parts.mailbox.doorbell().answer().port(3));
}

#[test]
fn encryption_and_the_checksum_are_off_only_if_both_ends_say_so() {
    let clear = || udp().encryption(false);
    for (ours, theirs, expected) in [
        (clear(), udp(), "Encryption"),
        (udp(), clear(), "Encryption"),
        (clear().checksum(false), clear(), "Checksum"),
        (clear().checksum(false), clear().checksum(false), "None"),
    ] {
        let (one, other) = (StandIn::start(ours), StandIn::start(theirs));
        one.contact(&other);
        for (_, route) in [one.connected_by_network(), other.connected_by_network()] {
            assert!(format!("{:?}", route.protection).starts_with(expected));
        }
    }
}

#[test]
fn udp_routes_agree_and_carry_datagrams_both_ways() {
    let ipv6 = || udp().bind(Ipv6Addr::LOCALHOST);
    let mut cases = vec![(udp(), udp()), (settings(), udp()), (udp().device(["lo"]), settings())];
    cases.extend(UdpSocket::bind("[::1]:0").ok().map(|_| (ipv6(), ipv6())));
    for (ours, theirs) in cases {
        let mut one = StandIn::start(ours.checksum(false));
        let mut other = StandIn::start(theirs.mtu(1000));
        one.link.peer(&one.link.address()).unwrap();
        one.contact(&other);
        let ((peer, here), (_, there)) = (one.connected_by_network(), other.connected_by_network());
        assert_eq!((here.local_id, here.remote_id), (there.remote_id, there.local_id));
        assert_eq!(peer.index(), 1);
        assert_eq!([here.local_id, there.local_id].map(|id| id & 0xff_ffff), [1, 0]);
        assert_eq!((here.mtu, there.mtu), (1000, 1000));
        let protections = [here.protection, there.protection];
        assert!(
            matches!(protections, [Encryption(ours), Encryption(theirs)] if ours.0 == theirs.0)
        );
        one.send(&here, b"out");
        assert_eq!(other.receive(), b"out");
        other.send(&there, b"back");
        assert_eq!(one.receive(), b"back");
    }
}

#[test]
fn a_worker_reaches_itself_through_memory_and_its_sibling_like_any_other() {
    let one = StandIn::start(udp());
    let peer = one.contact(&one);
    let (connected, attachment) = one.connected_by_shm();
    assert_eq!((connected, attachment.side), (peer, Side::Both));

    let sibling = StandIn::on(one.node());
    assert_eq!(one.contact(&sibling), one.connected_by_network().0);
    sibling.connected_by_network();
}

#[test]
fn simultaneous_contact_gives_each_end_one_handle() {
    for settings in [settings(), udp()] {
        let (one, other) = (StandIn::start(settings.clone()), StandIn::start(settings));
        for round in 0..20 {
            let (ours, theirs) = (one.contact(&other), other.contact(&one));
            assert_eq!((one.connected().0, other.connected().0), (ours, theirs));
            one.release(ours, Cause::Closed, round);
            assert_eq!(other.ended(Cause::Closed, &["closed"]), (theirs, Some(round)));
            other.release(theirs, Cause::Closed, 0);
        }
    }
}

#[test]
fn dialling_reaches_the_chosen_worker_whichever_end_starts_first() {
    let node = Node::listen_on(settings().name("gateway"), ANY_PORT).unwrap();
    let caller = StandIn::start(settings());
    let peer = caller.link.dial(&[node.local_addr()]).unwrap();
    let (first, second) = (StandIn::on(&node), StandIn::on(&node));
    assert_eq!(caller.connected_by_shm().0, peer);
    assert!(caller.link.describe(peer).contains("gateway, worker 0"));
    first.connected_by_shm();

    second.link.accept().unwrap();
    assert_eq!(caller.dial(&second), caller.connected_by_shm().0);
    second.connected_by_shm();
}

#[test]
fn each_refusal_names_its_cause() {
    let (listener, bystander) = (StandIn::listen(udp().max_peers(1)), StandIn::start(udp()));
    let caller = StandIn::start(settings().key(&"x".repeat(32)));
    caller.dial(&listener);
    caller.ended(Cause::Refused, &["key", "SPINWIRE_KEY"]);
    caller.dial(&bystander);
    caller.ended(Cause::Refused, &["does not listen"]);

    let mut bytes = listener.link.address().to_bytes();
    bytes[63] ^= 1;
    let forged = caller.link.peer(&Address::from_bytes(&bytes).unwrap()).unwrap();
    caller.link.connect(forged).unwrap();
    caller.ended(Cause::Refused, &["secret key"]);
    assert!(matches!(caller.link.connect(forged), Err(Error::PeerEnded(_))));

    let by_shm = StandIn::start(settings().link(LinkKind::Shm));
    by_shm.contact(&listener);
    by_shm.ended(Cause::Refused, &["it offers udp, and this end shm"]);

    let closed = StandIn::on(listener.node()).link.address();
    caller.link.connect(caller.link.peer(&closed).unwrap()).unwrap();
    caller.ended(Cause::Refused, &["has been closed"]);

    listener.link.peer(&bystander.link.address()).unwrap();
    assert!(matches!(listener.link.peer(&closed), Err(Error::TooManyPeers { .. })));
    caller.contact(&listener);
    caller.ended(Cause::Refused, &["max_peers"]);
}

#[test]
fn silence_fails_with_both_addresses() {
    let silent = UdpSocket::bind(ANY_PORT).unwrap();
    let caller = StandIn::start(udp().peer_timeout(Duration::from_millis(50)));
    let addresses = [silent.local_addr().unwrap(), caller.node().local_addr()];
    caller.link.dial(&addresses[..1]).unwrap();
    let [there, here] = addresses.map(|address| address.to_string());
    caller.ended(Cause::Dead, &[&there, &here, "50ms", "nothing was heard"]);
}

#[test]
fn a_new_handle_waits_for_the_old_one_and_slots_are_reused_after_release() {
    let (one, other) = (StandIn::start(settings()), StandIn::start(settings()));
    let old = one.contact(&other);
    let (_, theirs) = (one.connected(), other.connected().0);
    one.link.forget(old);
    let new = one.contact(&other);
    assert_ne!(new.index(), old.index());
    one.release(old, Cause::Aborted, 7);
    assert_eq!(other.ended(Cause::Dropped, &["aborted"]), (theirs, Some(7)));
    assert_eq!(one.connected().0, new);
    assert_ne!(other.connected().0.index(), theirs.index());

    let reused = one.link.peer(&one.link.address()).unwrap();
    assert!(reused.index() == old.index() && generation_of(reused) > generation_of(new));
    one.parts.control.request(Request::Contact { peer: old });
    one.node().inventory().unwrap();
    assert!(one.parts.mailbox.take().is_none());
}

#[test]
fn a_handle_of_one_worker_names_no_peer_of_another() {
    let (one, target) = (StandIn::start(settings()), StandIn::start(settings()));
    let foreign = one.link.peer(&one.link.address()).unwrap();
    for other in [StandIn::on(one.node()), StandIn::start(settings())] {
        let own = other.contact(&target);
        assert_eq!((other.connected().0, own.index()), (own, foreign.index()));

        let second = Duration::from_secs(1);
        for outcome in [other.link.connect(foreign), other.link.set_timeout(foreign, second)] {
            assert!(outcome.unwrap_err().to_string().contains("another worker's"));
        }
        assert_eq!(other.link.describe(foreign), foreign.to_string());
        other.link.forget(foreign);
        other.release(foreign, Cause::Aborted, 0);
        other.node().inventory().unwrap();
        assert_eq!(other.link.peer(&target.link.address()).unwrap(), own);
    }
}

#[test]
fn dropping_a_node_says_goodbye() {
    for settings in [settings(), udp()] {
        let (one, other) = (StandIn::start(settings.clone()), StandIn::start(settings));
        one.contact(&other);
        let (_, theirs) = (one.connected(), other.connected().0);
        drop(one);
        assert_eq!(other.ended(Cause::Closed, &[]), (theirs, None));
    }
}

#[test]
fn every_socket_stays_in_the_port_range() {
    // An address of its own, and ports below the ephemeral ones, so that no other test takes them.
    let [_, a, b, c] = std::process::id().to_be_bytes();
    let ip = [127, a | 0x80, b, c];
    let settings = settings().bind(ip).port_range(20_000..=20_002);
    let outside = Node::listen_on(settings.clone(), (ip, 20_003).into());
    assert!(matches!(outside, Err(Error::OutsidePortRange { .. })));

    let node = Node::start(settings).unwrap();
    let _workers = [StandIn::on(&node), StandIn::on(&node)];
    let inventory = node.inventory().unwrap();
    let data = inventory.ports.iter().map(|port| port.address.parse::<SocketAddr>().unwrap());
    let ports: Vec<_> = data.chain([inventory.control]).map(|address| address.port()).collect();
    assert_eq!(ports, [20_001, 20_000, 20_002]);
    assert!(node.attach().err().unwrap().to_string().contains("widen port_range"));
}

#[test]
fn a_device_that_is_not_there_is_refused_with_those_that_are() {
    let node = Node::start(settings().device(["nosuch0"])).unwrap();
    let text = node.attach().err().unwrap().to_string();
    assert!(text.contains("nosuch0") && text.contains("lo"), "{text}");
}
