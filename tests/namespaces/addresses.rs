//! Interfaces that lead nowhere, and names as hosts really have them.

use std::fs;
use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use spinwire::Node;
use tempfile::NamedTempFile;

use crate::host::Host;
use crate::process::KEY;
use crate::support::command::{Running, program, spinwire, start};
use crate::support::settings;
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

fn launch(host: &Host, command: &mut Command) -> Running {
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

/// `spinwire pipe` with `names` for its `/etc/hosts`.
fn pipe(host: &Host, names: &NamedTempFile, flags: &str) -> Running {
    let mut command = program("unshare");
    command.args(["--mount", "sh", "-c", r#"mount --bind "$0" /etc/hosts && exec "$@""#]);
    command.arg(names.path()).args([env!("CARGO_BIN_EXE_spinwire"), "pipe"]).args(flags.split(' '));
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
    gone.set_read_timeout(Some(crate::support::PATIENCE)).unwrap();
    hosts[0].run("ip address add 10.8.0.1/24 dev eth0");
    hosts[1].run("ip address add 10.8.0.2/24 dev eth0");
    let caller = pipe(&hosts[1], &names, "--connect alpha:7400");
    std::thread::sleep(std::time::Duration::from_millis(300));
    fs::write(&names, "10.9.0.1 alpha\n").unwrap();
    gone.recv(&mut [0; 1]).unwrap();
    fs::write(&names, "10.8.0.1 alpha\n").unwrap();
    carries(pipe(&hosts[0], &names, "--listen 10.8.0.1:7400"), caller);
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
