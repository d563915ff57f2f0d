//! The UDP link over loopback.

mod end;

use std::net::{SocketAddr, UdpSocket};
use std::time::Duration;

use end::{End, datagram, wait_until};
use spinwire_dataplane::base::{Counter, Counters, MAX_PACKET};
use spinwire_dataplane::link::{Destination, udp};

fn adopt(socket: UdpSocket, options: &udp::Options) -> (End, udp::Handle) {
    let counters = Counters::default();
    let (port, handle) = udp::open(socket, options, counters.clone()).unwrap();
    (End { port, pool: end::pool(), counters }, handle)
}

fn open(address: &str, options: &udp::Options) -> (End, udp::Handle) {
    adopt(UdpSocket::bind(address).unwrap(), options)
}

fn at(address: SocketAddr) -> Destination {
    Destination::Udp(udp::Destination::new(address))
}

#[test]
fn lone_packets_and_bursts_arrive_as_they_were_cut() {
    for (address, offload) in [("127.0.0.1:0", true), ("[::1]:0", true), ("127.0.0.1:0", false)] {
        let options = udp::Options { offload, ..Default::default() };
        let (mut sender, _) = open(address, &options);
        let (mut receiver, handle) = open(address, &options);
        let to = at(handle.local_address);
        // Twice, so that the receiver goes from one way of receiving to the other and back.
        for _ in 0..2 {
            for lengths in [&[1472; 50][..], &[100; 90], &[900, 900, 48, 900, 901, 48, MAX_PACKET]]
            {
                let sent = sender.burst(&to, lengths);
                assert_eq!(receiver.collect(sent.len()), sent);
            }
            for len in 48..148 {
                sender.send(&to, &datagram(len, len));
                assert_eq!(receiver.collect(1), [datagram(len, len)]);
                assert_eq!(receiver.drain().len(), 0);
            }
        }
        assert_eq!(sender.held(), 0);
        assert_eq!(sender.counters.get(Counter::LinkSendErrors), 0);
    }
}

#[test]
fn a_stream_is_merged_on_its_way() {
    let (mut sender, _) = open("127.0.0.1:0", &Default::default());
    let (mut receiver, handle) = open("127.0.0.1:0", &Default::default());
    let to = at(handle.local_address);
    sender.burst(&to, &[1000; 10]);
    receiver.collect(10);
    sender.burst(&to, &[1000; 40]);
    end::await_readable(&handle);
    assert_eq!(receiver.port.receiver.receive(|_| {}), 40);
}

#[test]
fn a_run_leaves_room_for_the_headers_within_64_segments() {
    let (mut sender, _) = open("127.0.0.1:0", &Default::default());
    let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
    // Over loopback, a socket that merges gets each run as it was sent.
    turn_on(&peer, libc::SOL_UDP, libc::UDP_GRO);
    sender.burst(&at(peer.local_addr().unwrap()), &[100; 70]);
    assert_eq!([(); 2].map(|()| peer.recv(&mut [0; 7000]).unwrap()), [6300, 700]);
}

#[test]
fn icmp_errors_cost_no_packet_and_leave_nothing_behind() {
    for address in ["127.0.0.1:0", "[::1]:0"] {
        // It hears only itself, so all else draws "port unreachable".
        let deaf = UdpSocket::bind(address).unwrap();
        deaf.connect(deaf.local_addr().unwrap()).unwrap();
        let closed = at(deaf.local_addr().unwrap());
        let [(mut end, handle), (mut peer, there)] =
            [(); 2].map(|()| open(address, &Default::default()));
        let (home, there) = (at(handle.local_address), at(there.local_address));
        let is_awake = || end::is_readable_within(&handle, Duration::ZERO);
        let draw_error = |end: &mut End| {
            handle.tidy();
            end.send(&closed, &datagram(0, 64));
            end::await_readable(&handle);
        };

        draw_error(&mut end);
        end.send(&there, &datagram(1, 64));
        assert_eq!((peer.collect(1), is_awake()), (vec![datagram(1, 64)], false));
        draw_error(&mut end);
        let sent = end.burst(&there, &[64; 3]);
        assert_eq!((peer.collect(3), is_awake()), (sent, false));
        handle.tidy();
        end.queue(&closed, &datagram(0, 64));
        let sent = end.burst(&there, &[64; 3]);
        assert_eq!((peer.collect(3), is_awake()), (sent, false));

        // The longer one starts batches, so the last round meets the error there.
        for count in [1, 20, 20] {
            let sent = peer.burst(&home, &vec![64; count]);
            end::await_readable(&handle);
            draw_error(&mut end);
            assert_eq!((end.drain(), is_awake()), (sent, false));
        }
        (0..100).for_each(|number| end.send(&closed, &datagram(number, 64)));
        assert!(!is_awake());
        assert_eq!(end.counters.get(Counter::LinkSendErrors), 0);
    }
}

#[test]
fn a_burst_is_shared_out_between_its_destinations() {
    let (mut sender, _) = open("127.0.0.1:0", &Default::default());
    let mut ends = [(); 2].map(|()| open("127.0.0.1:0", &Default::default()));
    for number in 0..300 {
        sender.queue(&at(ends[number / 3 % 2].1.local_address), &datagram(number, 64));
    }
    sender.port.transmitter.flush(&mut sender.pool);
    for (side, (receiver, _)) in ends.iter_mut().enumerate() {
        let numbers = (0..300).filter(|number| number / 3 % 2 == side);
        assert_eq!(receiver.collect(150), numbers.map(|n| datagram(n, 64)).collect::<Vec<_>>());
    }
}

#[test]
fn a_refused_offload_loses_nothing() {
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    // The kernel does not segment for a socket that sends without checksums.
    turn_on(&socket, libc::SOL_SOCKET, libc::SO_NO_CHECK);
    let (mut sender, _) = adopt(socket, &Default::default());
    let (mut receiver, handle) = open("127.0.0.1:0", &Default::default());
    for _ in 0..2 {
        let sent = sender.burst(&at(handle.local_address), &[1000; 20]);
        assert_eq!(receiver.collect(20), sent);
    }
    assert_eq!(sender.counters.get(Counter::LinkSendErrors), 0);
}

#[allow(unsafe_code)]
fn turn_on(socket: &UdpSocket, level: i32, option: i32) {
    let (socket, on) = (std::os::fd::AsRawFd::as_raw_fd(socket), 1i32);
    // SAFETY: the pointer and length describe `on`.
    let result = unsafe { libc::setsockopt(socket, level, option, (&raw const on).cast(), 4) };
    assert_eq!(result, 0);
}

#[test]
fn packets_that_cannot_be_sent_are_counted_and_hold_up_no_others() {
    let (mut sender, _) = open("127.0.0.1:0", &Default::default());
    let (mut receiver, handle) = open("127.0.0.1:0", &Default::default());
    let other_family = at("[::1]:9".parse().unwrap());
    sender.send(&other_family, &datagram(0, 64));
    (0..3).for_each(|number| sender.queue(&other_family, &datagram(number, 64)));
    let sent = sender.burst(&at(handle.local_address), &[64; 2]);
    assert_eq!(receiver.collect(2), sent);
    assert_eq!(sender.counters.get(Counter::LinkSendErrors), 4);
    assert_eq!(sender.held(), 0);
}

#[test]
fn capacity_fits_the_granted_buffer_and_overflow_is_counted() {
    let options = udp::Options { receive_buffer: 100_000, ..Default::default() };
    let (mut sender, _) = open("127.0.0.1:0", &options);
    let (mut receiver, handle) = open("127.0.0.1:0", &options);
    assert_eq!(handle.receive_buffer, 100_000);
    let to = at(handle.local_address);
    let capacity = receiver.port.capabilities.capacity;
    (0..capacity).for_each(|number| sender.send(&to, &datagram(number, MAX_PACKET)));
    receiver.collect(capacity);
    assert_eq!(receiver.counters.get(Counter::UdpKernelDrops), 0);

    (0..200).for_each(|number| sender.send(&to, &datagram(number, MAX_PACKET)));
    let arrived = receiver.drain().len() as u64;
    assert!(arrived < 200);
    assert_eq!(receiver.counters.get(Counter::UdpKernelDrops), 200 - arrived);
}

#[test]
fn a_request_past_the_kernels_limit_reports_what_was_granted() {
    let limit = std::fs::read_to_string("/proc/sys/net/core/rmem_max").unwrap();
    let options = udp::Options { receive_buffer: usize::MAX, ..Default::default() };
    let granted = open("127.0.0.1:0", &options).1.receive_buffer;
    assert_eq!(granted, limit.trim().parse::<usize>().unwrap().min(i32::MAX as usize / 2));
}

#[test]
fn options_reach_the_socket() {
    let options =
        udp::Options { traffic_class: 0xb8, interface: Some("lo".into()), ..Default::default() };
    let (_, handle) = open("[::1]:0", &options);
    let socket = socket2::SockRef::from(&handle);
    assert_eq!(socket.tclass_v6().unwrap(), 0xb8);
    assert_eq!(socket.tos_v4().unwrap(), 0xb8);
    assert_eq!(socket.device().unwrap().unwrap(), b"lo");
    assert_eq!(udp::largest_datagram(handle.local_address, &options).unwrap(), MAX_PACKET);
}

#[test]
fn an_unknown_interface_is_named() {
    let options = udp::Options { interface: Some("absent0".into()), ..Default::default() };
    let socket = UdpSocket::bind("127.0.0.1:0").unwrap();
    let error = udp::open(socket, &options, Counters::default()).err().unwrap();
    assert!(error.to_string().contains("\"absent0\""), "{error}");
}

/// Moves this thread to a network of its own, and opens a port at each end of a veth pair there.
#[allow(unsafe_code)]
fn across_a_cable(options: udp::Options) -> (End, End, SocketAddr, udp::Options) {
    // SAFETY: only the network namespace is left, which no memory depends on.
    assert_eq!(unsafe { libc::unshare(libc::CLONE_NEWNET) }, 0);
    std::fs::write("/proc/sys/net/ipv4/conf/all/accept_local", "1").unwrap();
    std::fs::write("/proc/sys/net/ipv4/conf/all/rp_filter", "0").unwrap();
    std::fs::write("/proc/sys/net/ipv4/conf/default/rp_filter", "0").unwrap();
    end::run("ip link add near mtu 1500 type veth peer name far address 02:00:00:00:00:02");
    for (name, host) in [("near", 1), ("far", 2)] {
        end::run(&format!("ip address add 192.0.2.{host}/24 dev {name}"));
        end::run(&format!("ip link set {name} up"));
    }
    let options = udp::Options { interface: Some("near".into()), ..options };
    let (receiver, handle) = open("192.0.2.2:0", &Default::default());
    (open("192.0.2.1:0", &options).0, receiver, handle.local_address, options)
}

#[test]
#[ignore = "needs root"]
fn what_exceeds_the_routes_mtu_is_lost_and_never_fragmented() {
    let (mut sender, mut receiver, address, options) = across_a_cable(Default::default());
    assert_eq!(udp::largest_datagram(address, &options).unwrap(), 1472);
    sender.send(&at(address), &datagram(0, 1473));
    sender.burst(&at(address), &[1473; 3]);
    let sent = sender.burst(&at(address), &[1472; 3]);
    assert_eq!(receiver.collect(3), sent);
    assert_eq!(sender.counters.get(Counter::LinkSendErrors), 4);
}

#[test]
#[ignore = "needs root"]
fn a_full_send_buffer_makes_a_backlog() {
    let options = udp::Options { send_buffer: 8192, ..Default::default() };
    let (mut sender, mut receiver, address, _) = across_a_cable(options);
    // Datagrams that wait for the neighbour's address fill the sender's buffer.
    end::run("ip link set far arp off");
    let sent: Vec<_> = (0..50).map(|number| datagram(number, 1000)).collect();
    sent.iter().for_each(|bytes| sender.send(&at(address), bytes));
    assert!(sender.reap() && sender.held() > 0);
    end::run("ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:02 dev near");
    end::wait_until("the backlog is sent", || !sender.reap());
    let mut arrived = receiver.collect(50);
    arrived.sort();
    assert_eq!(arrived, sent);
    assert_eq!((sender.held(), sender.counters.get(Counter::LinkSendErrors)), (0, 0));
}

#[test]
#[ignore = "needs root"]
fn what_the_queueing_discipline_refuses_is_counted() {
    let options = udp::Options { connect_busiest: true, ..Default::default() };
    let (mut sender, _receiver, address, _) = across_a_cable(options);
    let to = at(address);
    end::run("ip neighbour replace 192.0.2.2 lladdr 02:00:00:00:00:02 dev near");
    // The second round goes through the connected socket.
    for round in 1..=2 {
        end::run("tc qdisc add dev near root pfifo limit 0");
        sender.send(&to, &datagram(0, 64));
        sender.burst(&to, &[64, 64, 64, 100]);
        assert_eq!(sender.counters.get(Counter::UdpQueueDrops), 5 * round);
        end::run("tc qdisc delete dev near root");
        (0..300).for_each(|number| sender.send(&to, &datagram(number, 64)));
    }
    assert_eq!((sender.held(), sender.counters.get(Counter::LinkSendErrors)), (0, 0));
}

/// The bytes that wait in each IPv4 socket bound to the broadcast address at `port`, and its peer's port.
fn connected_sockets(port: u16) -> Vec<(u64, u16)> {
    let table = std::fs::read_to_string("/proc/self/net/udp").unwrap();
    let rows = table.lines().map(|row| row.split_whitespace().collect::<Vec<_>>());
    let after_colon = |field: &str| u64::from_str_radix(&field[9..], 16).unwrap();
    let ours = rows.filter(|row| row[1] == format!("FFFFFFFF:{port:04X}"));
    ours.map(|row| (after_colon(row[4]), after_colon(row[2]) as u16)).collect()
}

#[test]
fn the_busiest_destination_gets_a_connected_socket_and_sees_no_change() {
    let options = udp::Options { connect_busiest: true, ..Default::default() };
    let (mut sender, handle) = open("127.0.0.1:0", &options);
    let home = handle.local_address;
    assert!(UdpSocket::bind(home).is_err());
    for count in [300, 600] {
        let peer = UdpSocket::bind("127.0.0.1:0").unwrap();
        let there = peer.local_addr().unwrap();
        let mut room = [0; 64];
        for number in 0..count {
            sender.send(&at(there), &datagram(number, 64));
            assert_eq!(peer.recv_from(&mut room).unwrap(), (64, home));
            peer.send_to(&room, home).unwrap();
            assert_eq!(sender.collect(1), [datagram(number, 64)]);
        }
        for sent in sender.burst(&at(there), &[64; 3]) {
            assert_eq!((peer.recv_from(&mut room).unwrap(), &room[..]), ((64, home), &sent[..]));
        }
        wait_until("the table lists it", || connected_sockets(home.port()) == [(0, there.port())]);
    }
}
