//! What is particular to the xdp link. `tests/lab/run` also runs the other suites on it.

use std::net::UdpSocket;
use std::time::Instant;

use spinwire::{LinkKind, Node, PublisherOptions, Settings, SubscriberOptions};

use crate::group::{Hearer, offer};
use crate::host::{DATA_PORT, Host};
use crate::process::KEY;
use crate::support::command::{Running, run, spinwire, start};
use crate::support::timing::{messages_arrive_meanwhile, publications_arrive_meanwhile};
use crate::support::{PATIENCE, accepted, counter, until, with};
use crate::talker::{Talker, says};

pub const XDP: [(&str, &str); 2] = [("link", "xdp"), ("device", "eth0")];

pub fn has_program(host: &Host) -> bool {
    host.run("ip link show eth0").contains("prog/xdp")
}

pub fn command(host: &Host, words: &str) -> Running {
    host.enter(|| start(spinwire(words).env_remove("SPINWIRE_BIND")))
}

/// Two hosts on a cable with several queues.
pub fn pair_with_queues(queues: usize) -> [Host; 2] {
    let (hosts, queues) =
        ([Host::new(), Host::new()], format!("numrxqueues {queues} numtxqueues {queues}"));
    hosts[0].run(&format!(
        "ip link add eth0 {queues} type veth peer name eth0 {queues} netns {}",
        hosts[1].path()
    ));
    for (host, number) in hosts.iter().zip(1..) {
        host.run(&format!(
            "ip address add 10.9.0.{number}/24 dev eth0; ip link set eth0 up; ip link set lo up"
        ));
    }
    hosts
}

/// Sends lone messages each way until each of these counters of `near` has risen by 20.
fn until_it_counts(near: &mut Talker, far: &mut Talker, counters: &[&str]) {
    let read = |near: &mut Talker| Vec::from_iter(counters.iter().map(|it| near.count(it)));
    let ((there, here), before) = (near.converse(far, 1), read(near));
    let mut tag = 0;
    until(|| {
        tag += 1;
        let receives = [&mut *near, &mut *far].map(|it| it.post_receive(tag, vec![0; 8]).unwrap());
        until(|| (near.poll(), far.poll(), accepted(near.send_tagged(there, tag, b"lone"))).2);
        until(|| (near.poll(), far.poll(), accepted(far.send_tagged(here, tag, b"lone"))).2);
        let mut left = receives.len();
        until(|| {
            left -= [&mut *near, &mut *far]
                .map(|it| (it.poll(), it.next_completion()).1)
                .iter()
                .flatten()
                .count();
            left == 0
        });
        read(near).iter().zip(&before).all(|(now, before)| *now >= before + 20)
    });
}

const BOTH_WAYS: [&str; 2] = ["xdp_frames_sent", "xdp_frames_received"];

#[test]
#[ignore = "needs root"]
fn frames_carry_the_messages_in_each_mode_and_version_to_either_link() {
    for addresses in
        [["10.9.0.1/24", "10.9.0.2/24"], ["fd09::1/64", "fd09::2/64"], ["fe80::1/64", "fe80::2/64"]]
    {
        for (mode, theirs) in [("native", "xdp"), ("generic", "xdp"), ("native", "udp")] {
            let hosts = [Host::new(), Host::new()];
            hosts[0].cable(&hosts[1], "eth0", addresses);
            let start = |host: &Host, link| {
                host.start(&[("link", link), ("device", "eth0"), ("xdp_mode", mode)])
            };
            let (mut near, mut far) = (start(&hosts[0], "xdp"), start(&hosts[1], theirs));
            until_it_counts(&mut near, &mut far, &BOTH_WAYS);
            let (peer, _) = near.converse(&mut far, 100);
            assert!(near.link(peer) == Some(LinkKind::Xdp) && near.is_encrypted(peer));
            assert_eq!([near.count("dropped_forged"), far.count("dropped_forged")], [0, 0]);
            assert!(
                hosts[1]
                    .run("nstat -asz '*CsumErrors'")
                    .lines()
                    .skip(1)
                    .all(|it| it.contains(" 0 "))
            );
            drop(near);
            until(|| !has_program(&hosts[0]));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn the_program_says_when_a_frame_arrived() {
    for mode in ["native", "generic"] {
        let hosts = Host::pair();
        let ports = ("port_range", "7000-7010");
        let values = [XDP[0], XDP[1], ports, ("xdp_mode", mode), ("timestamps", "true")];
        let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&values));
        until_it_counts(&mut far, &mut near, &BOTH_WAYS);
        let ((to_far, _), frames) = (near.converse(&mut far, 1), far.count("xdp_frames_received"));
        messages_arrive_meanwhile(&mut near, to_far, &mut far);
        // The eight short messages and four requests to send. In generic mode bursts come by the socket.
        let frames = far.count("xdp_frames_received") - frames;
        assert!(frames >= if mode == "native" { 100 } else { 12 }, "{frames} in {mode} mode");

        let group: spinwire::Group = "239.9.0.1:7500".parse().unwrap();
        let mut subscriber = hosts[1].enter(|| far.subscribe(group).unwrap());
        let publisher = hosts[0].enter(|| near.publisher(group).unwrap());
        // A group's first datagrams come by the socket.
        until(|| {
            let frames = far.count("xdp_frames_received");
            publications_arrive_meanwhile((&mut near, publisher), (&mut far, &mut subscriber));
            far.count("xdp_frames_received") >= frames + 8
        });
    }
}

#[test]
#[ignore = "needs root"]
fn bursts_that_were_never_cut_into_datagrams_reach_a_program_in_generic_mode() {
    let hosts = pair_with_queues(1);
    let (mut near, mut far) = (hosts[0].start(&XDP), hosts[1].start(&[]));
    let (_, to_near) = near.converse(&mut far, 300);
    far.batch(|it| (0..2).try_for_each(|_| it.send_tagged(to_near, 1, &[7; 800]).map(drop)))
        .unwrap();
    (0..2).for_each(|_| _ = near.receive(1, vec![0; 800], PATIENCE).unwrap());
    assert_eq!(near.count("dropped_forged") + near.count("dropped_malformed"), 0);
}

#[test]
#[ignore = "needs root"]
fn only_our_own_datagrams_are_taken() {
    let hosts = Host::pair();
    let (mut near, mut far) =
        (hosts[0].start(&[XDP[0], XDP[1], ("xdp_mode", "native")]), hosts[1].start(&[]));
    until_it_counts(&mut near, &mut far, &BOTH_WAYS);
    hosts[0].run("ip address add 10.9.0.7/24 dev eth0");
    let sender = hosts[1].enter(|| UdpSocket::bind("10.9.0.2:0").unwrap());
    for address in [("10.9.0.1", DATA_PORT + 7), ("10.9.0.7", DATA_PORT)] {
        let other = hosts[0].enter(|| UdpSocket::bind(address).unwrap());
        other.set_read_timeout(Some(PATIENCE)).unwrap();
        sender.send_to(&[1; 64], address).unwrap();
        assert_eq!(other.recv(&mut [0; 100]).unwrap(), 64);
    }
}

#[test]
#[ignore = "needs root"]
fn a_new_neighbour_route_and_address_of_ours_are_followed() {
    let [near_host, router, far_host] = [(); 3].map(|()| Host::new());
    near_host.cable(&router, "eth0", ["10.9.0.1/24", "10.9.0.9/24"]);
    far_host.cable(&router, "eth1", ["10.9.1.1/24", "10.9.1.9/24"]);
    router.run("echo 1 >/proc/sys/net/ipv4/ip_forward");
    far_host.run("ip route add default via 10.9.1.9");
    // So that the kernel soon doubts a neighbour, and soon gives up on its old address.
    near_host.run(
        "ip route add default via 10.9.0.9
         ip ntable change name arp_cache dev eth0 base_reachable 100 delay_probe 50 retrans 50",
    );
    let patient = ("peer_timeout", "1m");
    let (mut near, mut far) =
        (near_host.start(&[XDP[0], XDP[1], patient]), far_host.start(&[patient]));
    for (host, change) in [
        (&near_host, "true"),
        (&router, "ip link set eth0 address 02:00:00:00:00:01"),
        (&near_host, "ip link set eth0 address 02:00:00:00:00:02"),
        (
            &router,
            "ip address replace 10.9.0.8/24 dev eth0; ip link set eth0 address 02:00:00:00:00:03",
        ),
        (&near_host, "ip route replace default via 10.9.0.8"),
    ] {
        host.run(change);
        until_it_counts(&mut near, &mut far, &["xdp_frames_sent"]);
    }
}

#[test]
#[ignore = "needs root"]
fn workers_and_processes_share_an_interface_and_a_kill_leaves_nothing_attached() {
    let hosts = pair_with_queues(3);
    let listen = || {
        let mut listener = command(&hosts[0], "pipe --link xdp --device eth0 --listen 10.9.0.1:0");
        (listener.next_error_line().replace("listening on", "pipe --connect"), listener)
    };
    let first = listen();
    until(|| has_program(&hosts[0]));
    let start_worker = || {
        let settings = with(Settings::default().key(KEY), &XDP);
        hosts[0].enter(|| Node::start(settings).unwrap().worker())
    };
    let ours = [(); 2].map(|()| start_worker().unwrap());
    says(start_worker().unwrap_err(), &["all 3 are taken", "ethtool -L eth0 combined 4"]);
    drop(first);
    assert!(has_program(&hosts[0]));
    let (call, second) = listen();
    drop(ours);
    let mut caller = command(&hosts[1], call.trim());
    caller.feed(vec![7; 300_000]);
    assert!(second.end().bytes() == vec![7; 300_000]);
    let killed = listen();
    until(|| has_program(&hosts[0]));
    drop(killed);
    until(|| !has_program(&hosts[0]));
}

#[test]
#[ignore = "needs root"]
fn a_listener_and_its_caller_both_use_frames() {
    let hosts = pair_with_queues(1);
    let _listener =
        command(&hosts[0], "perf latency --link xdp --device eth0 --listen 0.0.0.0:7100");
    let report = command(
        &hosts[1],
        "perf latency --link xdp --device eth0 --connect 10.9.0.1:7100 --duration 200ms --json",
    )
    .end()
    .json();
    assert_eq!(report["link"], "xdp");
    for counters in report["counters"].as_array().unwrap() {
        assert!(BOTH_WAYS.iter().all(|it| counters[it].as_u64() > Some(0)), "{counters}");
    }
}

#[test]
#[ignore = "needs root"]
fn another_program_on_the_interface_is_named_and_left_there() {
    let hosts = Host::pair();
    let folder = tempfile::tempdir().unwrap();
    let (source, object) = (folder.path().join("other.s"), folder.path().join("other.o"));
    // It returns XDP_PASS. The loader takes an object file of no machine for BPF's.
    let text = ".section xdp,\"ax\"\n.globl stranger\n.type stranger,@function\nstranger: .quad 0x2000000b7, 0x95\n\
                .size stranger,16\n.section license,\"aw\"\n.asciz \"MIT\"\n";
    std::fs::write(&source, text).unwrap();
    hosts[0].run(&format!("cc -c -o {} {}", object.display(), source.display()));
    let mut bytes = std::fs::read(&object).unwrap();
    bytes[18..20].copy_from_slice(&247_u16.to_le_bytes());
    std::fs::write(&object, bytes).unwrap();
    hosts[0].run(&format!("ip link set eth0 xdpgeneric object {} section xdp", object.display()));
    command(&hosts[0], "info --link xdp --device eth0")
        .end()
        .assert_fails(1, "another XDP program, \"stranger\"");
    assert!(has_program(&hosts[0]));
}

#[test]
#[ignore = "needs root"]
fn info_says_what_it_got_and_doctor_how_to_steer() {
    let hosts = pair_with_queues(2);
    let info = command(&hosts[0], "info --link xdp --device eth0").end().text();
    assert!(info.contains("queue 0 of 2, generic mode, with a copy, by interrupt"), "{info}");
    let doctor = command(&hosts[0], "doctor --link xdp --device eth0 --timeout 60s --json").end();
    assert!(
        String::from_utf8_lossy(&doctor.output)
            .contains("ethtool -N eth0 flow-type udp4 dst-ip 10.9.0.1")
    );
    command(&hosts[0], "info --link xdp").end().assert_fails(1, "set device to one of");
    command(&hosts[0], "info --link xdp --device lo").end().assert_fails(1, "lo is not Ethernet");
    let short =
        crate::support::command::under_memlock(64, &spinwire("info --link xdp --device eth0"));
    hosts[0].enter(|| run({ short }.env_remove("SPINWIRE_BIND"))).assert_fails(1, "ulimit -l");
}

#[test]
#[ignore = "needs root"]
fn a_group_goes_in_frames_until_another_socket_of_the_host_joins_it() {
    for (addresses, group) in [
        (["10.9.0.1/24", "10.9.0.2/24"], "239.1.2.3:7500"),
        (["fd09::1/64", "fd09::2/64"], "[ff15::1]:7500"),
    ] {
        let (hosts, group) =
            ([Host::new(), Host::new()], group.parse::<spinwire::Group>().unwrap());
        hosts[0].cable(&hosts[1], "eth0", addresses);
        hosts[0].run("ip link set lo up");
        let start = |host: &Host, link| {
            let values = [("link", link), ("device", "eth0"), ("peer_timeout", "1m")];
            host.enter(|| crate::support::worker(with(Settings::default().key(KEY), &values)))
        };
        let hear = |host: &Host, link| {
            let worker = start(host, link);
            host.enter(|| Hearer::new(worker, SubscriberOptions::new(group)))
        };
        let mut source = start(&hosts[0], "xdp");
        let publisher = hosts[0].enter(|| source.publisher(PublisherOptions::new(group)).unwrap());
        let (mut hearers, mut total) = (vec![hear(&hosts[1], "xdp")], 0);
        let mut turn = |hearers: &mut [Hearer]| {
            total = offer(&mut source, publisher, total + 1);
            source.poll();
            hearers.iter_mut().for_each(|it| _ = it.turn());
            counter(&mut source, "xdp_frames_sent")
        };
        until(|| {
            turn(&mut hearers) > 100 && counter(&mut hearers[0].worker, "xdp_frames_received") > 100
        });
        hearers.extend(hosts.iter().map(|host| hear(host, "udp")));
        let start = Instant::now();
        while hearers.iter_mut().any(|it| counter(&mut it.worker, "group_messages_received") < 200)
        {
            turn(&mut hearers);
            let heard = Vec::from_iter(hearers.iter().map(|it| (it.next, &it.told)));
            assert!(start.elapsed() < PATIENCE, "{group}: {heard:?}");
        }
    }
}
