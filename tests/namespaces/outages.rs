//! Links that go down, and paths that carry heartbeats but no data.

use spinwire::{Cause, Error, Event};

use crate::host::{DATA_PORT, Host};
use crate::support::{TIMEOUT, until};
use crate::talker::says;

#[test]
#[ignore = "needs root"]
fn delivery_resumes_after_an_outage_shorter_than_the_timeout() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[("peer_timeout", "1m")]));
    let (to_far, to_near) = near.converse(&mut far, 50);
    for host in &hosts {
        host.run("ip link set eth0 down");
        near.offer(to_far, near.sent(to_far) + 50);
        far.offer(to_near, far.sent(to_near) + 50);
        near.turn_for(TIMEOUT / 3);
        assert!(near.received(to_far) < far.sent(to_near));
        host.run("ip link set eth0 up");
        assert_eq!(near.converse(&mut far, 100), (to_far, to_near));
    }
}

#[test]
#[ignore = "needs root"]
fn a_longer_outage_fails_both_ends_and_they_connect_again_without_a_restart() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
    let (to_far, to_near) = near.converse(&mut far, 50);
    near.set_peer_timeout(to_far, TIMEOUT).unwrap();
    far.set_peer_timeout(to_near, TIMEOUT).unwrap();
    hosts[0].run("ip link set eth0 down");
    assert_eq!(near.offer(to_far, 53), None);
    says(near.down(to_far), &["is dead", "10.9.0.2", "the network"]);
    assert!(matches!(near.events.last(), Some(Event::Down { handled: 50, sent: 53, .. })));
    assert_eq!(far.down(to_near).cause(), Cause::Dead);

    hosts[0].run("ip link set eth0 up");
    assert_ne!(near.converse(&mut far, 100).0, to_far);
    assert_eq!(far.received(to_near), 50);
}

#[test]
#[ignore = "needs root"]
fn a_peer_whose_heartbeats_pass_and_whose_data_does_not_is_unreachable() {
    for (blocked, heard) in [
        (&[0, 1][..], "neither end hears the other"),
        (&[0], "it hears this end, but this end does not hear it"),
        (&[1], "it does not hear this end"),
    ] {
        let hosts = Host::pair();
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[("device", "eth0")]));
        let (to_far, to_near) = near.converse(&mut far, 20);
        near.set_peer_timeout(to_far, TIMEOUT).unwrap();
        blocked.iter().for_each(|&end| hosts[end].filter(&format!("udp dport {DATA_PORT} drop")));
        near.offer(to_far, 40);
        far.offer(to_near, 40);
        until(|| {
            near.turn();
            far.turn();
            !near.failures(to_far).is_empty()
        });
        let failures = [near.down(to_far), far.down(to_near)];
        assert_eq!(failures.each_ref().map(|failure| failure.cause()), [Cause::Unreachable; 2]);
        says(&failures[0], &["udp from 10.9.0.1:7000 on eth0 to 10.9.0.2:7000", heard]);
        says(&failures[1], &["unreachable over udp"]);
    }
}

#[test]
#[ignore = "needs root"]
fn connecting_over_interfaces_that_cannot_reach_each_other_shows_both_addresses() {
    let hosts = Host::pair();
    // Each has a second interface, on a network that the other is not on.
    let elsewhere = [Host::new(), Host::new()];
    hosts[0].cable(&elsewhere[0], "eth1", ["10.9.1.1/24", "10.9.1.9/24"]);
    hosts[1].cable(&elsewhere[1], "eth1", ["10.9.2.2/24", "10.9.2.9/24"]);
    let [mut near, far] =
        hosts.each_ref().map(|host| host.start(&[("device", "eth1"), ("peer_timeout", "1500ms")]));
    says(near.connect(&far.address()).unwrap_err(), &["10.9.1.1", "10.9.2.2"]);
}

#[test]
#[ignore = "needs root"]
fn connecting_over_a_path_that_works_one_way_says_which_way() {
    for (deaf, heard) in [(0, "it hears this end, but"), (1, "this end hears it, but")] {
        let hosts = Host::pair();
        hosts[deaf].filter(&format!("udp dport {DATA_PORT} drop"));
        let mut near = hosts[0].start(&[("peer_timeout", "1500ms")]);
        let far = hosts[1].start(&[]);
        let Err(Error::Failed(failure)) = near.connect(&far.address()) else { panic!() };
        assert_eq!(failure.cause(), Cause::Unreachable);
        says(failure, &["10.9.0.1:7000", "10.9.0.2:7000", heard]);
    }
}
