//! Callers behind NAT and firewalls, which reach one port of a listener.

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use spinwire::{Event, Node, Peer, Settings};

use crate::addresses::launch;
use crate::feed::run_on;
use crate::host::Host;
use crate::process::KEY;
use crate::support::command::spinwire;
use crate::support::{until, with};
use crate::talker::{Talker, as_long_as_it_moves};

/// A server at 10.1.0.1 and a client at 10.2.0.1, and a router that passes only what the client starts.
struct Site {
    server: Host,
    router: Host,
    client: Host,
}

impl Site {
    /// `allowed` matches what the client may start.
    fn new(allowed: &str) -> Self {
        let [server, router, client] = [(); 3].map(|()| Host::new());
        server.cable(&router, "outside", ["10.1.0.1/24", "10.1.0.254/24"]);
        client.cable(&router, "inside", ["10.2.0.1/24", "10.2.0.254/24"]);
        client.run("ip route add default via 10.2.0.254");
        router.run(&format!(
            "echo 1 >/proc/sys/net/ipv4/ip_forward
             nft 'table inet wall {{ chain passing {{ type filter hook forward priority 0; policy drop
                  ct state established accept; iifname inside {allowed} accept; }}; }}'"
        ));
        Self { server, router, client }
    }

    /// As Kubernetes does: a service's address and port on the way in, and random ports on the way out.
    fn translate(&self, to: &str) {
        self.router.run(&format!(
            "nft 'table ip service {{
                  chain in {{ type nat hook prerouting priority -100; ip daddr 10.96.0.1 udp dport 80 dnat to {to}; }}
                  chain out {{ type nat hook postrouting priority 100; oifname outside masquerade fully-random; }}
                  }}'"
        ));
    }
}

fn settings(timeout: &str) -> Settings {
    with(
        Settings::default().key(KEY),
        &[("link", "udp"), ("idle", "park"), ("peer_timeout", timeout)],
    )
}

/// Gives the handles at the client and at the server.
fn dial(client: &mut Talker, server: &mut Talker, address: &str) -> (Peer, Peer) {
    let there = client.dial(address).unwrap();
    let up = |event: &Event| if let Event::Up { peer, .. } = event { Some(*peer) } else { None };
    server.events.clear();
    until(|| {
        [&mut *client, &mut *server].into_iter().for_each(Talker::turn);
        server.events.iter().any(|it| up(it).is_some())
    });
    (there, server.events.iter().find_map(up).unwrap())
}

fn talk(client: &mut Talker, server: &mut Talker, (there, here): (Peer, Peer), total: usize) {
    as_long_as_it_moves(|| {
        let is_done = client.step(there, total) & server.step(here, total);
        (!is_done).then(|| (client.received(there), server.received(here)))
    });
}

/// The client sends no message meanwhile.
fn push(client: &mut Talker, server: &mut Talker, (there, here): (Peer, Peer)) {
    let total = server.sent(here) + 1;
    until(|| {
        server.offer(here, total);
        [&mut *client, &mut *server].into_iter().for_each(Talker::turn);
        assert!(client.failures(there).is_empty(), "{:?}", client.events);
        client.received(there) == total
    });
}

#[test]
#[ignore = "needs root"]
fn one_forwarded_port_serves_every_worker_from_whichever_address_was_dialled() {
    for (listen, forwarded) in
        [("10.1.0.1:7400", "10.1.0.1"), ("0.0.0.0:7400", "10.1.0.2"), ("[::]:7400", "10.1.0.2")]
    {
        let site = Site::new("udp dport 7400");
        site.server.run("ip address add 10.1.0.2/24 dev outside");
        site.translate(&format!("{forwarded}:7400"));
        let node = site.server.enter(|| Node::listen(settings("10s"), listen).unwrap());
        let worker = || site.server.enter(|| Talker::on(node.clone()));
        // The server has no route to the address that it is bound to.
        let bound = with(settings("10s"), &[("bind", "10.2.0.1")]);
        let mut client = site.client.enter(|| Talker::start(&bound));
        let mut servers = vec![worker(), worker(), worker()];
        // Callers reach the first that is left. A new worker takes the socket of one that has gone.
        for _ in 0..5 {
            let mut server = servers.remove(0);
            let peers = dial(&mut client, &mut server, "10.96.0.1:80");
            talk(&mut client, &mut server, peers, 50);
            servers.push(worker());
        }
    }
}

#[test]
#[ignore = "needs root"]
fn one_forwarded_port_is_enough_whatever_the_listeners_settings() {
    for (listen, setting) in [
        ("0.0.0.0:7400", ("device", "outside")),
        ("10.1.0.1:7400", ("device", "outside")),
        ("[::]:7400", ("device", "spare,outside")),
        ("10.1.0.1:7400", ("device", "outside,spare")),
        ("0.0.0.0:7400", ("bind", "10.1.0.1")),
        ("0.0.0.0:7400", ("fail_on_timeout", "false")),
    ] {
        let site = Site::new("udp dport 7400");
        site.server.cable(&site.router, "spare", ["10.3.0.1/24", "10.3.0.254/24"]);
        site.translate("10.1.0.1:7400");
        let chosen = with(settings("10s"), &[setting]);
        let mut server = site.server.enter(|| Talker::on(Node::listen(chosen, listen).unwrap()));
        let mut client = site.client.enter(|| Talker::start(&settings("10s")));
        let peers = dial(&mut client, &mut server, "10.96.0.1:80");
        talk(&mut client, &mut server, peers, 50);
    }
}

#[test]
#[ignore = "needs root"]
fn data_keeps_to_the_listeners_device_when_another_was_dialled() {
    for setting in [("device", "data"), ("bind", "10.8.0.1")] {
        let hosts = Host::pair();
        hosts[0].cable(&hosts[1], "data", ["10.8.0.1/24", "10.8.0.2/24"]);
        // Control messages start with SPWC.
        hosts[0].filter("iifname eth0 meta l4proto udp @th,64,32 != 0x53505743 drop");
        let chosen = with(settings("10s"), &[setting]);
        let mut server =
            hosts[0].enter(|| Talker::on(Node::listen(chosen, "0.0.0.0:7400").unwrap()));
        let mut client =
            hosts[1].enter(|| Talker::start(&with(settings("10s"), &[("device", "data")])));
        let peers = dial(&mut client, &mut server, "10.9.0.1:7400");
        talk(&mut client, &mut server, peers, 50);
    }
}

#[test]
#[ignore = "needs root"]
fn a_listener_without_a_timeout_learns_of_each_killed_caller_whichever_socket_gets_the_error() {
    [false, true].into_iter().for_each(learns_of_each_killed_caller);
}

fn learns_of_each_killed_caller(has_timestamps: bool) {
    let hosts = Host::pair();
    hosts[1].run("echo 0 >/proc/sys/net/ipv4/icmp_ratelimit");
    let patient = settings("1500ms").fail_on_timeout(false).timestamps(has_timestamps);
    let node = hosts[0].enter(|| Node::listen(patient, "0.0.0.0:7400").unwrap());
    let mut workers = [(); 4].map(|()| hosts[0].enter(|| Talker::on(node.clone())));
    let call = |()| {
        launch(
            &hosts[1],
            spinwire("pipe --link udp --connect 10.9.0.1:7400").env("SPINWIRE_KEY", KEY),
        )
    };
    let (mut callers, server) = ([(); 4].map(call), &mut workers[0]);
    let count =
        |server: &Talker, is_it: fn(&&Event) -> bool| server.events.iter().filter(is_it).count();
    server.until(|it| count(it, |event| matches!(event, Event::Up { .. })) == 4);
    callers.iter_mut().for_each(|caller| caller.child.kill().unwrap());
    server.until(|it| count(it, |event| matches!(event, Event::Down { .. })) == 4);
}

#[test]
#[ignore = "needs root"]
fn a_feed_by_unicast_comes_from_the_address_that_was_called() {
    for listen in ["0.0.0.0:7400", "[::]:7400"] {
        let site = Site::new("udp dport 7400");
        site.server.run("ip address add 10.1.0.2/24 dev outside");
        site.translate("10.1.0.2:7400");
        let subscriber = run_on(&site.client, "sub --connect 10.96.0.1:80");
        let mut publisher = run_on(&site.server, &format!("pub --wait-for 1 --listen {listen}"));
        publisher.feed(b"a price\n".into());
        assert_eq!(subscriber.end().text(), "a price\n");
    }
}

#[test]
#[ignore = "needs root"]
fn a_firewall_passes_the_answers_of_a_second_ipv6_address() {
    let site = Site::new("udp dport 7400");
    let add = |host: &Host, address, name| {
        host.run(&format!("ip address add {address}/64 dev {name} nodad"))
    };
    for (host, net, name) in [(&site.server, 1, "outside"), (&site.client, 2, "inside")] {
        add(host, format!("fd0{net}::1"), name);
        add(&site.router, format!("fd0{net}::fe"), name);
        // Neighbours are asked for from a link-local address.
        add(&site.router, "fe80::fe".into(), name);
        host.run(&format!("ip route add ::/0 via fd0{net}::fe"));
    }
    add(&site.server, "fd01::2".into(), "outside");
    site.router.run("echo 1 >/proc/sys/net/ipv6/conf/all/forwarding");
    let mut server =
        site.server.enter(|| Talker::on(Node::listen(settings("10s"), "[::]:7400").unwrap()));
    for address in ["[fd01::1]:7400", "[fd01::2]:7400"] {
        let mut client = site.client.enter(|| Talker::start(&settings("10s")));
        let peers = dial(&mut client, &mut server, address);
        talk(&mut client, &mut server, peers, 50);
    }
}

#[test]
#[ignore = "needs root"]
fn a_connection_survives_new_ports_and_a_new_address_of_a_caller_that_says_nothing() {
    let site = Site::new("udp dport 7400");
    site.translate("10.1.0.1:7400");
    let mut server =
        site.server.enter(|| Talker::on(Node::listen(settings("5s"), "0.0.0.0:7400").unwrap()));
    let mut client = site.client.enter(|| Talker::start(&settings("5s")));
    let peers = dial(&mut client, &mut server, "10.96.0.1:80");
    talk(&mut client, &mut server, peers, 20);
    for (total, host, change) in [
        (
            40,
            &site.client,
            "ip address flush inside; ip address add 10.2.0.2/24 dev inside; ip route add default via 10.2.0.254",
        ),
        (60, &site.router, "ip address flush outside; ip address add 10.1.0.253/24 dev outside"),
    ] {
        host.run(change);
        push(&mut client, &mut server, peers);
        talk(&mut client, &mut server, peers, total);
    }
}

#[test]
#[ignore = "needs root"]
fn watched_connections_keep_their_flows_open_however_long_their_timeout() {
    let site = Site::new("");
    site.server.run("ip route add default via 10.1.0.254");
    site.router.run(
        "cd /proc/sys/net/netfilter
         echo 14 | tee nf_conntrack_udp_timeout nf_conntrack_udp_timeout_stream",
    );
    let mut server =
        site.server.enter(|| Talker::on(Node::listen(settings("1h"), "0.0.0.0:7400").unwrap()));
    let mut client = site.client.enter(|| Talker::start(&settings("1h")));
    let dialled = dial(&mut client, &mut server, "10.1.0.1:7400");
    let by_address = client.converse(&mut server, 1);
    for _ in 0..220 {
        for end in [&mut client, &mut server] {
            end.turn_for(Duration::from_millis(50));
        }
    }
    // Both control and data for each, of which the control sockets have one in common.
    assert_eq!(site.router.run("grep -c 'udp.*ASSURED' /proc/net/nf_conntrack").trim(), "3");
    [dialled, by_address].into_iter().for_each(|peers| push(&mut client, &mut server, peers));
}

#[test]
fn a_port_that_is_shared_is_still_one_listeners_and_merged_datagrams_are_taken_apart() {
    let settings = crate::support::settings("udp").key(KEY);
    let mut server = Talker::on(Node::listen(settings.clone(), "127.0.0.1:0").unwrap());
    let address: SocketAddr = server.node.local_addr();
    assert!(Node::listen(settings, address).is_err_and(|it| it.to_string().contains("in use")));
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    nix::sys::socket::setsockopt(&socket, nix::sys::socket::sockopt::UdpGsoSegment, &100).unwrap();
    socket.send_to(&[0; 250], address).unwrap();
    until(|| server.count("control_malformed") == 3);
}
