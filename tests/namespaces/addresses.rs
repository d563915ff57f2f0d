//! Interfaces that lead nowhere, and names as hosts really have them.

use std::fs;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spinwire::{Delivery, DialOptions, Event, Idle, Node, Settings, SubscriberOptions};
use tempfile::NamedTempFile;

use crate::feed::run_in;
use crate::host::Host;
use crate::process::KEY;
use crate::support::command::{Running, program, spinwire, start};
use crate::support::{PATIENCE, settings, until, with, worker};
use crate::talker::Talker;

/// Two hosts that have the same `dead_ends`, and after those a cable between them.
fn cluttered(dead_ends: &[(&str, &str)], addresses: [&str; 2]) -> [Host; 2] {
    let hosts = [Host::new(), Host::new()];
    for (host, (name, address)) in
        hosts.iter().flat_map(|it| dead_ends.iter().map(move |end| (it, end)))
    {
        host.run(&format!(
            "ip link add {name} up type veth peer name x{name}
             ip link set x{name} up
             ip address add {address} dev {name}"
        ));
    }
    hosts[0].cable(&hosts[1], "eth0", addresses);
    hosts.iter().for_each(Host::await_carriers);
    hosts
}

#[test]
#[ignore = "needs root"]
fn dead_ends_that_are_listed_first_do_no_harm_on_ipv4_or_on_ipv6_alone() {
    let unknown = [("usb0", "10.1.0.1/30"), ("mgmt0", "10.2.0.1/24")];
    let known =
        [("docker0", "172.17.0.1/16"), ("virbr0", "192.168.122.1/24"), ("idrac", "169.254.1.2/24")];
    let (ipv4, ipv6) = (["10.9.0.1/24", "10.9.0.2/24"], ["fd00::1/64", "fd00::2/64"]);
    for (dead_ends, addresses, route) in [
        (&unknown[..], ipv4, Some("default via 10.9.0.254")),
        (&unknown, ipv4, Some("10.0.0.0/8 via 10.9.0.254")),
        (&unknown, ipv4, None),
        (&unknown, ipv6, Some("default via fd00::fe")),
        (&known, ipv4, None),
        (&known, ipv6, None),
    ] {
        let hosts = cluttered(dead_ends, addresses);
        for (host, route) in hosts.iter().flat_map(|host| route.map(|route| (host, route))) {
            host.run(&format!("ip route add {route}"));
        }
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
        near.converse(&mut far, 10);
    }
}

pub fn launch(host: &Host, command: &mut Command) -> Running {
    host.enter(|| start(command.env_remove("SPINWIRE_BIND").env_remove("SPINWIRE_MULTICAST_TTL")))
}

#[test]
#[ignore = "needs root"]
fn a_feed_passes_dockers_bridge_by_and_an_end_that_waits_names_its_interface() {
    let hosts = cluttered(&[("docker0", "172.17.0.1/16")], ["10.9.0.1/24", "10.9.0.2/24"]);
    let mut subscriber = launch(&hosts[1], &mut spinwire("sub 239.1.2.3:7500"));
    let mut publisher = launch(&hosts[0], &mut spinwire("pub 239.1.2.4:7500 --wait-for 1"));
    assert!(subscriber.next_error_line().contains("eth0 (10.9.0.2)"));
    assert!(publisher.next_error_line().contains("eth0 (10.9.0.1)"));
    let mut publisher = launch(&hosts[0], &mut spinwire("pub 239.1.2.3:7500 --wait-for 1"));
    publisher.feed(b"a price\n".into());
    assert_eq!(subscriber.end().text(), "a price\n");
}

#[test]
#[ignore = "needs root"]
fn an_ipv6_feed_passes_dockers_bridge_by_unless_a_route_leads_there() {
    let hosts = cluttered(&[("docker0", "172.17.0.1/16")], ["fd00::1/64", "fd00::2/64"]);
    let subscriber = run_in(&hosts[1], "[ff15::1]:7500", "sub");
    let mut publisher = run_in(&hosts[0], "[ff15::1]:7500", "pub --wait-for 1");
    publisher.feed(b"a price\n".into());
    assert_eq!(subscriber.end().text(), "a price\n");
    hosts[1].run("ip address add fd01::1/64 dev docker0 nodad");
    hosts[1].run("ip route add multicast ff15::/16 dev docker0 table local");
    let advice = run_in(&hosts[1], "[ff15::1]:7500", "sub").next_error_line();
    assert!(advice.contains("goes by docker0"), "{advice}");
}

#[test]
#[ignore = "needs root"]
fn link_local_addresses_are_enough_for_a_job_a_call_and_a_feed() {
    let hosts = cluttered(&[], ["fe80::1/64", "fe80::2/64"]);
    for settings in [&[][..], &[("device", "eth0")]] {
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(settings));
        near.converse(&mut far, 10);
    }
    for listen in ["[::]:7400", "[fe80::1%eth0]:7400", "[::]:7400 --device eth0"] {
        let listener = launch(&hosts[0], &mut spinwire(&format!("pipe --listen {listen}")));
        let mut caller = launch(&hosts[1], &mut spinwire("pipe --connect [fe80::1%eth0]:7400"));
        caller.feed(b"hello".into());
        assert_eq!(listener.end().text(), "hello");
    }
    for (publish, subscribe) in [
        ("--device eth0", "--device eth0"),
        ("--listen [::]:7400", "--connect [fe80::1%eth0]:7400"),
    ] {
        let subscriber = run_in(&hosts[1], "[ff02::99]:7500", &format!("sub {subscribe}"));
        let mut publisher =
            run_in(&hosts[0], "[ff02::99]:7500", &format!("pub --wait-for 1 {publish}"));
        publisher.feed(b"a price\n".into());
        assert_eq!(subscriber.end().text(), "a price\n");
    }
}

fn pipe(host: &Host, names: &NamedTempFile, flags: &str) -> Running {
    with_names(host, names, &format!("pipe {flags}"))
}

/// `spinwire` with `names` for its `/etc/hosts`.
fn with_names(host: &Host, names: &NamedTempFile, words: &str) -> Running {
    let mut command = program("unshare");
    command.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
    command.arg(names.path()).arg(env!("CARGO_BIN_EXE_spinwire")).args(words.split(' '));
    launch(host, command.env("SPINWIRE_PEER_TIMEOUT", "60s"))
}

#[test]
#[ignore = "needs root"]
fn a_name_is_tried_at_all_its_addresses_and_looked_up_again_and_one_for_loopback_is_pointed_out() {
    let (hosts, names) = (Host::pair(), NamedTempFile::new().unwrap());
    hosts[0].run("ip link set lo up");
    let carries = |listener: Running, mut caller: Running| {
        caller.feed(b"hello".into());
        assert_eq!(listener.end().text(), "hello");
    };
    fs::write(&names, "127.0.0.1 localhost\n::1 localhost\n127.0.1.1 alpha\n").unwrap();
    for listen in ["--listen 127.0.0.1:7400", "--listen [::1]:7400"] {
        carries(
            pipe(&hosts[0], &names, listen),
            pipe(&hosts[0], &names, "--connect localhost:7400"),
        );
    }
    let warning = pipe(&hosts[0], &names, "--listen alpha:7400").next_error_line();
    assert!(warning.contains("loopback address 127.0.1.1"), "{warning}");

    // The name appears late, and at first has the address of a listener that has gone.
    fs::write(&names, "").unwrap();
    let gone = hosts[0].enter(|| UdpSocket::bind("10.9.0.1:7400").unwrap());
    gone.set_read_timeout(Some(PATIENCE)).unwrap();
    hosts[0].run("ip address add 10.8.0.1/24 dev eth0");
    hosts[1].run("ip address add 10.8.0.2/24 dev eth0");
    let caller = pipe(&hosts[1], &names, "--connect alpha:7400");
    std::thread::sleep(std::time::Duration::from_millis(300));
    fs::write(&names, "10.9.0.1 alpha\n").unwrap();
    gone.recv(&mut [0; 1]).unwrap();
    fs::write(&names, "10.8.0.1 alpha\n").unwrap();
    carries(pipe(&hosts[0], &names, "--listen 10.8.0.1:7400"), caller);
}

#[test]
#[ignore = "needs root"]
fn every_command_that_connects_follows_a_name_that_moves() {
    let (hosts, names) = (Host::pair(), NamedTempFile::new().unwrap());
    hosts[0].run("ip address add 10.9.0.3/24 dev eth0");
    for (caller, listener) in [
        ("sub 239.1.2.3:7500", "pub 239.1.2.3:7500 --wait-for 1"),
        ("perf first --duration 10ms", "perf first"),
    ] {
        fs::write(&names, "10.9.0.3 alpha\n").unwrap();
        let gone = hosts[0].enter(|| UdpSocket::bind("10.9.0.3:7400").unwrap());
        gone.set_read_timeout(Some(PATIENCE)).unwrap();
        let caller = with_names(&hosts[1], &names, &format!("{caller} --connect alpha:7400"));
        gone.recv(&mut [0; 1]).unwrap();
        // Both ends have to pass over an address that is nobody's.
        fs::write(&names, "10.9.0.4 alpha\n10.9.0.1 alpha\n").unwrap();
        let mut listener =
            with_names(&hosts[0], &names, &format!("{listener} --listen alpha:7400"));
        listener.feed(b"a price\n".into());
        assert!(!caller.end().text().is_empty());
    }
}

#[test]
#[ignore = "needs root"]
fn a_subscriber_looks_its_name_up_again_when_it_rejoins() {
    let (hosts, names) = (Host::pair(), NamedTempFile::new().unwrap());
    hosts[0].run("ip address add 10.9.0.3/24 dev eth0");
    hosts[1].enter(|| {
        crate::host::mount_privately(names.path(), "/etc/hosts");
        // The control thread, and so each look-up, inherits this thread's mounts.
        let mut worker =
            worker(Settings::default().key(crate::support::command::KEY).idle(Idle::Park));
        let options = SubscriberOptions::new("239.1.2.3:7500".parse().unwrap());
        let mut subscriber = worker.subscribe(options.connect_by_name("alpha:7400")).unwrap();
        for address in ["10.9.0.1", "10.9.0.3"] {
            fs::write(&names, format!("{address} alpha\n")).unwrap();
            let words = format!("pub --wait-for 1 --listen {address}:7400");
            let mut publisher = run_in(&hosts[0], "239.1.2.3:7500", &words);
            publisher.feed(address.into());
            let mut heard = Vec::new();
            until(|| {
                worker.poll();
                match worker.next_delivery(&mut subscriber) {
                    Some(Delivery::Message { data, .. }) => heard.extend_from_slice(data),
                    other => return matches!(other, Some(Delivery::Ended { .. })),
                }
                false
            });
            assert_eq!(heard, address.as_bytes());
            publisher.end().bytes();
        }
    });
}

#[test]
#[ignore = "needs root"]
fn a_dial_in_the_background_follows_a_name_that_comes_late_and_moves() {
    let (hosts, [names, sources]) = (Host::pair(), [(); 2].map(|()| NamedTempFile::new().unwrap()));
    hosts[0].run("ip address add 10.9.0.3/24 dev eth0");
    fs::write(&sources, "hosts: files\n").unwrap();
    let keyed = with(Settings::default().key(KEY).idle(Idle::Park), &[("peer_timeout", "3s")]);
    hosts[1].enter(|| {
        crate::host::mount_privately(names.path(), "/etc/hosts");
        crate::host::mount_privately(sources.path(), "/etc/nsswitch.conf");
        let mut caller = worker(keyed.clone());
        caller.start_dial(DialOptions::from("alpha:7400").redial(true)).unwrap();
        let event = caller.wait_event(PATIENCE).unwrap();
        let Event::DialFailed { failure, is_final: false, .. } = event else { panic!("{event:?}") };
        assert!(failure.to_string().starts_with("alpha:7400 cannot be found"), "{failure}");
        for address in ["10.9.0.1", "10.9.0.3"] {
            let listen = || Node::listen(keyed.clone(), (address, 7400)).unwrap().worker().unwrap();
            let mut listener = hosts[0].enter(listen);
            fs::write(&names, format!("{address} alpha\n")).unwrap();
            let peer = loop {
                if let Event::Up { peer, .. } = caller.wait_event(PATIENCE).unwrap() {
                    break peer;
                }
            };
            caller.send_tagged(peer, 1, b"order").unwrap();
            assert_eq!(listener.receive(1, vec![0; 8], PATIENCE).unwrap().data(), b"order");
        }
    });
}

/// A name that is not found at its first two look-ups.
struct LateName(AtomicUsize, SocketAddr);

impl ToSocketAddrs for LateName {
    type Iter = std::option::IntoIter<SocketAddr>;

    fn to_socket_addrs(&self) -> std::io::Result<Self::Iter> {
        match self.0.fetch_add(1, Relaxed) {
            0 | 1 => Err(std::io::Error::other("no such host")),
            _ => self.1.to_socket_addrs(),
        }
    }
}

#[test]
fn a_program_waits_for_a_name_too_and_hears_that_its_own_is_loopback() {
    let settings = settings("udp").key(KEY);
    let mut listener = Talker::on(Node::listen(settings.clone(), "127.0.1.1:0").unwrap());
    listener.has_one_notice(&["no other host can connect to 127.0.1.1"]);
    let name = LateName(AtomicUsize::new(0), listener.node.local_addr());
    Talker::start(&settings).dial(&name).unwrap();
    assert!(name.0.load(Relaxed) > 2);
}
