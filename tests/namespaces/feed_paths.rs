//! `spinwire pub` and `sub` through a slow link, and through a narrow one.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::feed::run_on;
use crate::host::Host;

const WAYS: [(&str, &str); 2] = [("", ""), ("--listen 10.9.0.1:7500", "--connect 10.9.0.1:7500")];

/// 10.9.0.1, a switch whose ports are `eth1` and `eth2`, and 10.9.0.2.
fn switched() -> [Host; 3] {
    let [near, switch, far] = [(); 3].map(|()| Host::new());
    switch.run("ip link add switch up type bridge mcast_snooping 0");
    for (host, number) in [(&near, 1), (&far, 2)] {
        let name = format!("eth{number}");
        switch.cable(host, &name, ["10.8.0.1/32", &format!("10.9.0.{number}/24")]);
        switch.run(&format!("ip address flush dev {name}; ip link set {name} master switch"));
    }
    [near, switch, far]
}

fn throttle(switch: &Host) {
    switch.run("tc qdisc add dev eth2 root tbf rate 20mbit burst 16k limit 64k");
}

/// The packets that have passed the slow link, and those dropped there.
fn fate(switch: &Host) -> [u64; 2] {
    let report = switch.run("tc -s qdisc show dev eth2 | grep Sent");
    let words: Vec<_> = report.split([' ', ',']).filter(|word| !word.is_empty()).collect();
    [3, 6].map(|place| words[place].parse().unwrap())
}

/// Carries `megabytes` in lines of 200 bytes, and returns what the subscriber said beside them.
fn carry(
    [near, _, far]: &[Host; 3],
    (publish, subscribe): (&str, &str),
    megabytes: usize,
) -> String {
    let input: String = (0..5000 * megabytes).map(|line| format!("{line:0199}\n")).collect();
    let subscriber = run_on(far, &format!("sub {subscribe}"));
    let mut publisher = run_on(near, &format!("pub --wait-for 1 {publish}"));
    publisher.feed(input.clone().into());
    let ended = subscriber.end();
    let said = ended.errors.clone();
    assert!(ended.text() == input);
    publisher.end().bytes();
    said
}

#[test]
#[ignore = "needs root"]
fn a_slow_link_drops_under_a_tenth_of_a_feed_that_waits_or_has_a_cap() {
    for way in WAYS.into_iter().chain([("--never-wait --max-rate 2MiB", "")]) {
        let hosts = switched();
        throttle(&hosts[1]);
        carry(&hosts, way, 4);
        let [passed, dropped] = fate(&hosts[1]);
        println!("{way:?}: {passed} passed, {dropped} dropped");
        assert!(9 * dropped < passed, "{way:?}: {passed} passed, {dropped} dropped");
    }
}

#[test]
#[ignore = "needs root"]
fn a_feed_takes_at_most_twice_the_share_of_a_tcp_flow() {
    const MEGABYTES: usize = 5;
    let hosts = switched();
    throttle(&hosts[1]);
    let listener = hosts[2].enter(|| TcpListener::bind("10.9.0.2:7600").unwrap());
    let mut sending = hosts[0].enter(|| TcpStream::connect("10.9.0.2:7600").unwrap());
    let (receiving, bytes) = (listener.accept().unwrap().0, std::sync::Arc::new(AtomicU64::new(0)));
    let (mut reader, counted) = (receiving.try_clone().unwrap(), bytes.clone());
    std::thread::spawn(move || while sending.write_all(&[0; 1 << 16]).is_ok() {});
    std::thread::spawn(move || {
        while let Ok(len @ 1..) = reader.read(&mut [0; 1 << 16]) {
            counted.fetch_add(len as u64, Relaxed);
        }
    });
    carry(&hosts, WAYS[0], MEGABYTES);
    let share = MEGABYTES as f64 * 1e6 / bytes.load(Relaxed) as f64;
    receiving.shutdown(std::net::Shutdown::Both).unwrap();
    println!("{share:.2} times the share of TCP");
    assert!(share < 2.0, "{share}");
}

#[test]
#[ignore = "needs root"]
fn a_hop_that_drops_long_datagrams_without_a_word_is_served_and_named() {
    for way in WAYS.into_iter().chain([("--never-wait", "")]) {
        let hosts = switched();
        hosts[1].run("ip link set eth2 mtu 1400");
        let said = carry(&hosts, way, 1);
        assert!(said.contains("smaller MTU") && said.contains("1372"), "{said}");
        assert_eq!(hosts[0].fragments_made(), 0);
    }
}
