//! The dissector, on real traffic over a lossy cable.

use std::io::{BufRead, BufReader, Read};
use std::net::UdpSocket;

use itertools::Itertools;
use spinwire::{Delivery, Group};
use tempfile::NamedTempFile;

use crate::host::Host;
use crate::support::command::{numbered_lines, program, spinwire, start};
use crate::support::{accepted, until};
use crate::talker::{Talker, bytes};
use crate::tshark::{Packet, decrypted, dissect};

/// What arrives at and leaves the second host during `traffic`, before any of it is dropped.
fn capture(hosts: &[Host; 2], filter: &str, traffic: impl FnOnce()) -> NamedTempFile {
    const LAST: &[u8] = b"the end of the capture\n";
    let mut dumpcap = program("dumpcap");
    dumpcap.args(["-q", "-P", "-B", "32", "-i", "eth0", "-w", "-", "-f"]);
    dumpcap.arg(format!("udp port 9 or {filter}"));
    let mut dumpcap = hosts[1].enter(|| start(&mut dumpcap));
    let (mut output, mut recorded) =
        (BufReader::new(dumpcap.child.stdout.take().unwrap()), vec![0; 24]);
    // The file's header comes once it is capturing.
    output.read_exact(&mut recorded).unwrap();
    traffic();
    hosts[0].enter(|| UdpSocket::bind("10.9.0.1:0")?.send_to(LAST, "10.9.0.2:9")).unwrap();
    while !recorded.ends_with(LAST) {
        assert!(output.read_until(b'\n', &mut recorded).unwrap() > 0, "dumpcap has ended");
    }
    let file = NamedTempFile::new().unwrap();
    std::fs::write(&file, recorded).unwrap();
    file
}

/// Runs a command on each host, of which the first gets an input and the second prints it. The capture
/// must hold none of that until it is decrypted with the second host's log.
fn is_hidden_until_decrypted(filter: &str, [sender, receiver]: [&str; 2]) -> Vec<Packet> {
    let (hosts, log) = (Host::pair(), NamedTempFile::new().unwrap());
    hosts[0].run("ip link set eth0 gso_max_segs 64");
    let input = numbered_lines(1..=500).replace("          ", "an order; ");
    let start_on = |end: usize, words: &str| {
        let mut command = spinwire(&format!("{words} --peer-timeout 60s"));
        command.env_remove("SPINWIRE_BIND").env_remove("SPINWIRE_MULTICAST_TTL");
        command.envs((end == 1).then_some(("SPINWIRE_KEY_LOG", log.path())));
        hosts[end].enter(|| start(command.env("SPINWIRE_NAME", "a telling name")))
    };
    let file = capture(&hosts, filter, || {
        let (receiver, mut sender) = (start_on(1, receiver), start_on(0, sender));
        sender.feed(input.clone().into());
        assert!(receiver.end().text() == input);
        sender.end().bytes();
    });
    let clear = decrypted(file.path(), log.path());
    let [before, after] = [file.path(), &clear].map(|it| std::fs::read(it).unwrap());
    let [before, after] = [&before, &after].map(|it| String::from_utf8_lossy(it));
    assert!(!before.contains("an order") && !before.contains("telling"));
    // Packets cut a few in two.
    assert!(after.matches("an order").count() > 4400 && after.contains("a telling name"));

    let [sealed, packets] = [file.path(), &clear].map(dissect);
    assert!(sealed.len() == packets.len() && !sealed.iter().any(|packet| packet.has("payload")));
    assert!(packets.iter().any(|packet| packet.has("payload")));
    assert!(!packets.iter().any(|packet| packet.has("ciphertext") || packet.has("unreadable")));
    packets
}

#[test]
#[ignore = "needs root and tshark"]
fn a_capture_of_pipe_holds_no_payload_until_it_is_decrypted() {
    let commands = ["pipe --connect 10.9.0.2:7400", "pipe --listen 10.9.0.2:7400"];
    let packets = is_hidden_until_decrypted("(udp and src net 10.9.0.0/24)", commands);
    assert!(packets.iter().any(|packet| packet.get("control.parting") == Some("0")));
}

#[test]
#[ignore = "needs root and tshark"]
fn a_capture_of_pub_holds_no_payload_until_it_is_decrypted() {
    let commands = ["pub 239.1.2.3:7500 --wait-for 1", "sub 239.1.2.3:7500"];
    let packets = is_hidden_until_decrypted("(udp and src net 10.9.0.0/24)", commands);
    assert!(packets.iter().any(|packet| packet.get("group.flags.ended") == Some("1")));
}

#[test]
#[ignore = "needs root and tshark"]
fn every_message_and_every_resend_of_a_conversation_is_found() {
    const EACH_WAY: usize = 22;
    let hosts = Host::pair();
    hosts[0].run("ip link set eth0 gso_max_segs 64");
    hosts.iter().for_each(|host| host.filter("meta length > 1000 numgen inc mod 9 == 2 drop"));
    let log = NamedTempFile::new().unwrap();
    let key_log = ("key_log", log.path().to_str().unwrap());
    let mut ends = [0, 1].map(|end| hosts[end].start(&[("name", ["near", "far"][end]), key_log]));
    let resent = |ends: &mut [Talker; 2]| {
        ends.iter_mut().map(|it| it.count("packets_resent") as usize).sum()
    };
    let mut resent_by_then = 0;
    let file = capture(&hosts, "udp portrange 7000-7001", || {
        let [near, far] = &mut ends;
        near.converse(far, EACH_WAY);
        resent_by_then = resent(&mut ends);
    });
    let packets = dissect(&decrypted(file.path(), log.path()));
    let (control, data): (Vec<_>, Vec<_>) = packets.iter().partition(|it| it.has("control.kind"));
    assert!(!packets.iter().any(|packet| packet.has("unreadable")));
    assert!(data.iter().tuple_windows().any(|(one, next)| one.frame == next.frame), "no burst");

    let (again, fresh): (Vec<&Packet>, Vec<_>) = data.iter().partition(|it| it.has("resend"));
    assert!(resent_by_then > 0 && (resent_by_then..=resent(&mut ends)).contains(&again.len()));
    assert!(again.iter().all(|packet| packet.has("first_sent_in")));

    let kinds = fresh.iter().flat_map(|packet| packet.all("record.kind"));
    assert_eq!(kinds.filter(|kind| ["1", "4"].contains(kind)).count(), 2 * EACH_WAY);
    let first = bytes(0, 8).iter().map(|byte| format!("{byte:02x}")).join(":");
    assert_eq!(fresh.iter().find_map(|packet| packet.get("payload")), Some(&*first));

    let values = |packets: &[&Packet], name| {
        packets
            .iter()
            .filter_map(|it| it.get(name).map(String::from))
            .sorted()
            .dedup()
            .collect_vec()
    };
    assert_eq!(values(&control, "control.name"), ["far", "near"]);
    assert!(
        values(&data, "connection")
            .iter()
            .all(|it| values(&control, "control.connection_id").contains(it))
    );
}

#[test]
#[ignore = "needs root and tshark"]
fn the_packets_of_a_group_are_told_apart_and_its_repairs_are_marked() {
    const MESSAGES: usize = 30;
    let hosts = Host::pair();
    hosts[1].filter("meta length > 1000 numgen inc mod 9 == 2 drop");
    let log = NamedTempFile::new().unwrap();
    let key_log = ("key_log", log.path().to_str().unwrap());
    let values = [("device", "eth0"), ("port_range", "auto"), ("name", "desk"), key_log];
    let [mut near, mut far] = hosts.each_ref().map(|host| host.start(&values));
    let group: Group = "239.1.2.3:7500".parse().unwrap();
    let (mut subscriber, mut repaired_by_then) = (None, 0);
    let file = capture(&hosts, "(udp and src net 10.9.0.0/24)", || {
        let subscriber = subscriber.insert(hosts[1].enter(|| far.subscribe(group)).unwrap());
        let publisher = hosts[0].enter(|| near.publisher(group)).unwrap();
        let (mut sent, mut received) = (0, 0);
        until(|| {
            near.poll();
            far.poll();
            while let Some(delivery) = far.next_delivery(subscriber) {
                received += usize::from(matches!(delivery, Delivery::Message { .. }));
            }
            let is_heard = !near.publisher_info(publisher).unwrap().subscribers.is_empty();
            if is_heard && sent < MESSAGES {
                sent += usize::from(accepted(near.publish(publisher, bytes(sent, 1200))));
            }
            received == MESSAGES
        });
        repaired_by_then = near.count("group_packets_resent");
    });
    let packets = dissect(&decrypted(file.path(), log.path()));
    let kinds = packets.iter().filter_map(|packet| packet.get("group.kind"));
    // A run of chance losses brings probes.
    let kinds = kinds.filter(|&kind| kind != "8");
    assert_eq!(kinds.sorted().dedup().collect_vec(), ["1", "2", "3", "4", "5", "6"]);
    assert!(packets.iter().any(|packet| packet.has("group.hole.len")));
    assert!(packets.iter().any(|packet| packet.get("group.subscriber_name") == Some("desk")));
    let repairs = packets.iter().filter(|packet| packet.has("resend")).count() as u64;
    assert!((repaired_by_then..=near.count("group_packets_resent")).contains(&repairs));
}
