//! Ends and paths that take packets of different sizes, over IPv4 and IPv6.

use crate::host::Host;

#[test]
#[ignore = "needs root"]
fn the_smaller_mtu_is_used_and_no_packet_is_fragmented() {
    for addresses in [["10.9.0.1/24", "10.9.0.2/24"], ["fd09::1/64", "fd09::2/64"]] {
        for mtus in [[9000, 1280], [1280, 9000]] {
            let hosts = [Host::new(), Host::new()];
            hosts[0].cable(&hosts[1], "eth0", addresses);
            for (host, mtu) in hosts.iter().zip(mtus) {
                host.run(&format!("ip link set eth0 mtu {mtu}"));
            }
            let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
            near.converse(&mut far, 200);
            assert_eq!([near.count("link_send_errors"), far.count("link_send_errors")], [0, 0]);
            assert_eq!(hosts.each_ref().map(Host::fragments_made), [0, 0]);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn a_black_hole_that_opens_in_mid_transfer_loses_nothing() {
    for addresses in [["10.9.0.1/24", "10.9.0.2/24"], ["fd09::1/64", "fd09::2/64"]] {
        let hosts = [Host::new(), Host::new()];
        hosts[0].cable(&hosts[1], "eth0", addresses);
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
        let (to_far, _) = near.converse(&mut far, 100);
        near.offer(to_far, 200);
        hosts.iter().for_each(|host| host.filter("meta length > 1300 drop"));
        near.converse(&mut far, 300);
        assert_eq!(hosts.each_ref().map(Host::fragments_made), [0, 0]);
    }
}

#[test]
#[ignore = "needs root"]
fn the_handshake_passes_a_black_hole_of_576_bytes() {
    let hosts = Host::pair();
    hosts.iter().for_each(|host| host.filter("meta length > 576 drop"));
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
    near.converse(&mut far, 50);
    assert_eq!(hosts.each_ref().map(Host::fragments_made), [0, 0]);
}

#[test]
#[ignore = "needs root"]
fn an_interface_whose_mtu_is_lowered_loses_nothing() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&[]));
    near.converse(&mut far, 100);
    hosts.iter().for_each(|host| _ = host.run("ip link set eth0 mtu 1000"));
    near.converse(&mut far, 300);
}

#[test]
#[ignore = "needs root"]
fn a_narrow_hop_that_a_router_reports_loses_nothing() {
    let [left, first, second, right] = [(); 4].map(|()| Host::new());
    left.cable(&first, "eth0", ["10.9.0.1/24", "10.9.0.9/24"]);
    first.cable(&second, "hop", ["10.9.1.1/24", "10.9.1.2/24"]);
    right.cable(&second, "eth0", ["10.9.2.1/24", "10.9.2.9/24"]);
    let hosts = [left, first, second, right];
    for (host, via) in hosts.iter().zip(["10.9.0.9", "10.9.1.2", "10.9.1.1", "10.9.2.9"]) {
        host.run(&format!("ip route add default via {via}"));
    }
    for router in &hosts[1..3] {
        router.run("ip link set hop mtu 1300; echo 1 >/proc/sys/net/ipv4/ip_forward");
    }
    let (mut near, mut far) = (hosts[0].start(&[]), hosts[3].start(&[]));
    near.converse(&mut far, 100);
    assert_eq!(hosts.each_ref().map(Host::fragments_made), [0; 4]);
}
