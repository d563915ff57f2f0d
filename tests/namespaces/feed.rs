//! `spinwire pub` and `sub` between hosts that lose packets.

use std::io::{BufRead, BufReader, Write};

use crate::host::Host;
use crate::support::command::{Running, numbered_lines, spinwire, start};

const LOSS: &str = "numgen random mod 100 < 5 counter drop";

pub fn run_on(host: &Host, words: &str) -> Running {
    let mut command = spinwire(&format!("{words} 239.1.2.3:7500 --peer-timeout 60s"));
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
