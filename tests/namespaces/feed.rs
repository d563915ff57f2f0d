//! `spinwire pub` and `sub` between hosts that lose packets.

use std::io::{BufRead, BufReader, Write};

use crate::host::Host;
use crate::support::command::{Running, numbered_lines, spinwire, start};

const LOSS: &str = "numgen random mod 100 < 5 counter drop";

pub fn run_on(host: &Host, words: &str) -> Running {
    run_in(host, "239.1.2.3:7500", words)
}

pub fn run_in(host: &Host, group: &str, words: &str) -> Running {
    let mut command = spinwire(&format!("{words} {group} --peer-timeout 60s"));
    command.envs(
        host.link()
            .into_iter()
            .map(|(name, value)| (format!("SPINWIRE_{}", name.to_uppercase()), value)),
    );
    host.enter(|| start(command.env_remove("SPINWIRE_BIND").env_remove("SPINWIRE_MULTICAST_TTL")))
}

#[test]
#[ignore = "needs root"]
fn every_line_arrives_under_loss_by_multicast_and_by_unicast() {
    let input = numbered_lines(1..=10_000);
    for (listen, connect) in [("", ""), ("--listen 10.9.0.1:7500", "--connect 10.9.0.1:7500")] {
        let [near, far] = Host::pair();
        near.filter(LOSS);
        far.filter(LOSS);
        let subscribers = [&far, &far, &near].map(|host| run_on(host, &format!("sub {connect}")));
        let mut publisher = run_on(&near, &format!("pub --wait-for 3 --history 256k {listen}"));
        publisher.feed(input.clone().into());
        for subscriber in subscribers.map(|it| std::thread::spawn(|| it.end())) {
            assert!(subscriber.join().unwrap().text() == input);
        }
        publisher.end().bytes();
        assert!(!far.run("nft list ruleset").contains("packets 0 "), "nothing was lost");
    }
}

#[test]
#[ignore = "needs root"]
fn a_lost_line_is_repaired_while_the_input_is_silent() {
    let [near, far] = Host::pair();
    // Nothing else is as long as the line.
    far.filter("ip length > 1000 counter drop");
    let (mut publisher, mut subscriber) = (run_on(&near, "pub --wait-for 1"), run_on(&far, "sub"));
    let line = "x".repeat(1100);
    writeln!(publisher.child.stdin.as_mut().unwrap(), "{line}").unwrap();
    let start = std::time::Instant::now();
    while far.run("nft list ruleset").contains("packets 0 ") {
        assert!(start.elapsed() < crate::support::PATIENCE, "the line was never sent");
    }
    far.filter("");
    let mut printed = BufReader::new(subscriber.child.stdout.take().unwrap()).lines();
    assert_eq!(printed.next().unwrap().unwrap(), line);
}

#[test]
#[ignore = "needs root"]
fn either_of_two_devices_carries_the_feed_alone() {
    let input = numbered_lines(1..=2_000);
    for dead in ["eth0", "eth1"] {
        let [near, far] = Host::pair();
        near.cable(&far, "eth1", ["10.9.1.1/24", "10.9.1.2/24"]);
        [&near, &far].iter().for_each(|host| host.filter(&format!("iifname {dead} drop; {LOSS}")));
        let flags = "--device eth0 --device eth1 --feed-b 239.1.2.4:7500";
        let mut publisher = run_on(&near, &format!("pub --wait-for 1 {flags}"));
        publisher.feed(input.clone().into());
        assert!(run_on(&far, &format!("sub {flags}")).end().text() == input);
        publisher.end().bytes();
    }
}

#[test]
#[ignore = "needs root"]
fn groups_of_any_scope_work_over_ipv6_alone() {
    let input = numbered_lines(1..=2_000);
    let (unique, link_local) = (["fd09::1/64", "fd09::2/64"], ["fe80::1/64", "fe80::2/64"]);
    for (addresses, group, flags) in [
        (unique, "[ff15::1]:7500", ""),
        (unique, "[ff02::123]:7500", "--device eth0"),
        (link_local, "[ff0e::1]:7500", ""),
        (link_local, "[ff02::123]:7500", ""),
    ] {
        let [near, far] = [Host::new(), Host::new()];
        near.cable(&far, "eth0", addresses);
        far.filter(&format!("meta l4proto udp {LOSS}"));
        let subscribers = [&far, &near].map(|host| run_in(host, group, &format!("sub {flags}")));
        let mut publisher = run_in(&near, group, &format!("pub --wait-for 2 {flags}"));
        publisher.feed(input.clone().into());
        for subscriber in subscribers.map(|it| std::thread::spawn(|| it.end())) {
            assert!(subscriber.join().unwrap().text() == input);
        }
        publisher.end().bytes();
        assert_eq!(near.fragments_made(), 0);
    }
}

#[test]
#[ignore = "needs root"]
fn ends_that_wait_in_vain_name_the_interface_taken_by_sockets() {
    let (hosts, guest) = ([Host::new(), Host::new()], Host::new());
    hosts[0].cable(&guest, "docker0", ["172.17.0.1/16", "172.17.0.2/16"]);
    hosts[0].cable(&hosts[1], "eth0", ["10.9.0.1/24", "10.9.0.2/24"]);
    hosts[0].run("ip route add 239.0.0.0/8 dev docker0");
    let ends =
        [(run_on(&hosts[0], "pub --wait-for 1"), "docker0"), (run_on(&hosts[1], "sub"), "eth0")];
    for (mut end, interface) in ends {
        let hint = end.next_error_line();
        assert!(hint.contains(&format!("goes by {interface} (")), "{hint}");
    }
    hosts[1].enter(|| {
        let mut worker =
            crate::support::worker(spinwire::Settings::default().key(crate::process::KEY));
        let (group, now) =
            ("239.1.2.4:7500".parse::<spinwire::Group>().unwrap(), Default::default());
        let mut subscriber = worker.subscribe(group).unwrap();
        let nothing = worker.wait_delivery(&mut subscriber, now).unwrap_err();
        let publisher = worker.publisher(group).unwrap();
        let nobody = worker.wait_for_subscribers(publisher, 2, now).unwrap_err();
        assert!(
            [nothing, nobody]
                .iter()
                .all(|error| error.to_string().contains("goes by eth0 (10.9.0.2)"))
        );
    });
}
