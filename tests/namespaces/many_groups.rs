//! A worker with a thousand publishers and a thousand subscribers. `benches/groups.rs` has the times.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use spinwire::{
    Delivery, Group, LinkKind, Publisher, PublisherOptions, Settings, Subscriber, Worker,
};

use crate::host::Host;
use crate::process::{KEY, Process, Stage};
use crate::support::{PATIENCE, accepted, counter, until, with, worker};

const MANY: u32 = 1000;
const USUAL_LIMIT: [&str; 2] = ["prlimit", "--nofile=1024"];

fn group(number: u32) -> Group {
    SocketAddrV4::new(Ipv4Addr::from_bits(0xef01_0000 + number), 7500).try_into().unwrap()
}

fn publishers(worker: &mut Worker, groups: impl Iterator<Item = Group>) -> Vec<Publisher> {
    let open = |group| worker.publisher(PublisherOptions::new(group).history(64 << 10)).unwrap();
    groups.map(open).collect()
}

fn subscribers(worker: &mut Worker, groups: impl Iterator<Item = Group>) -> Vec<Subscriber> {
    groups.map(|group| worker.subscribe(group).unwrap()).collect()
}

fn descriptors() -> usize {
    std::fs::read_dir("/proc/self/fd").unwrap().count()
}

fn parking(values: &[(&str, &str)]) -> Settings {
    with(with(Settings::default().key(KEY), &[("idle", "park")]), values)
}

fn idle(worker: &mut Worker, span: Duration) {
    let start = Instant::now();
    while start.elapsed() < span {
        let work = worker.poll();
        worker.idle(work);
    }
}

/// Publishes `count` messages to each group that tell which it is, and has them taken in order.
fn carry(
    near: &mut Worker,
    feeds: &[Publisher],
    far: &mut Worker,
    readers: &mut [Subscriber],
    count: u32,
) {
    let message = |group: usize, number: u32| {
        [group as u32, number].map(u32::to_le_bytes).concat().repeat(200)
    };
    let (mut sent, mut taken) = (vec![0; feeds.len()], vec![0; feeds.len()]);
    until(|| {
        for (at, (&feed, reader)) in feeds.iter().zip(&mut *readers).enumerate() {
            while sent[at] < count && accepted(near.publish(feed, &message(at, sent[at]))) {
                sent[at] += 1;
            }
            if at % 16 == 0 {
                near.poll();
                far.poll();
            }
            while let Some(delivery) = far.next_delivery(reader) {
                match delivery {
                    Delivery::Message { data, .. } => assert!(data == message(at, taken[at])),
                    Delivery::Joined { restarted: false, .. } => continue,
                    other => panic!("group {at}: {other:?}"),
                }
                taken[at] += 1;
            }
        }
        taken.iter().all(|&taken| taken == count)
    });
}

fn await_all(near: &mut Worker, feeds: &[Publisher]) {
    feeds.iter().for_each(|&feed| near.wait_for_subscribers(feed, 1, PATIENCE).unwrap());
}

fn on_loopback(wrapper: &[&str], settings: &Settings, role: fn(Stage)) -> Process {
    let host = Host::new();
    host.run("ip link set lo up");
    let path = format!("--net={}", host.path());
    let process = Process::spawn_under(&[&["nsenter", &path], wrapper].concat(), settings, role);
    process.line.expect("inside");
    process
}

#[test]
#[ignore = "needs root"]
fn idle_groups_take_few_descriptors_and_system_calls_and_give_them_back() {
    let role = |stage: Stage| {
        stage.line.say("inside");
        let mut worker = worker(stage.settings);
        let before = descriptors();
        let feeds = publishers(&mut worker, (0..MANY).map(group));
        let readers = subscribers(&mut worker, (MANY..2 * MANY).map(group));
        assert!(descriptors() < before + 80, "{} descriptors", descriptors());
        idle(&mut worker, Duration::from_secs(3));
        stage.line.say("idle");
        while !stage.line.has_news() {
            idle(&mut worker, Duration::from_millis(100));
        }
        feeds.into_iter().for_each(|feed| worker.abort_publisher(feed));
        drop(readers);
        until(|| worker.poll() == 0 && descriptors() <= before + 3);
    };
    let process = on_loopback(&USUAL_LIMIT, &parking(&[]), role);
    process.line.expect("idle");
    let (start, pid) = (Instant::now(), process.pid().as_raw_pid().to_string());
    let mut strace = std::process::Command::new("timeout");
    strace.args(["5", "strace", "-f", "-e", "trace=connect,sendto", "-p", &pid]);
    let trace = String::from_utf8(strace.output().unwrap().stderr).unwrap();
    let seconds = 1 + start.elapsed().as_secs() as usize;
    process.line.say("enough");
    process.finish();
    let [connects, sends] = ["connect(", "sendto("].map(|call| trace.matches(call).count());
    assert!(connects <= seconds && (1..400 * seconds).contains(&sends), "{connects} and {sends}");
}

#[test]
#[ignore = "needs root"]
fn a_thousand_groups_on_one_host_fit_the_usual_limit_by_ring_or_else_by_network() {
    let role = |stage: Stage| {
        stage.line.say("inside");
        let node = spinwire::Node::start(stage.settings).unwrap();
        let (mut near, mut far) = (node.worker().unwrap(), node.worker().unwrap());
        let mut readers = subscribers(&mut far, (0..MANY).map(group));
        let feeds = publishers(&mut near, (0..MANY).map(group));
        await_all(&mut near, &feeds);
        carry(&mut near, &feeds, &mut far, &mut readers, 3);
        let links = feeds.iter().map(|&it| near.publisher_info(it).unwrap().subscribers[0].link);
        let rings = links.filter(|&link| link == LinkKind::Shm).count();
        assert!((1..250).contains(&rings) && descriptors() < 850, "{rings}, {}", descriptors());
        assert!(node.notices().iter().any(|notice| notice.contains("ulimit -n")));
    };
    on_loopback(&USUAL_LIMIT, &parking(&[("peer_timeout", "60s")]), role).finish();
}

#[test]
#[ignore = "needs root"]
fn a_history_moves_whole_into_a_ring_when_the_first_subscriber_of_its_host_comes() {
    let host = Host::new();
    host.run("ip link set lo up");
    host.enter(|| {
        let [mut near, mut far] = [(); 2].map(|()| worker(parking(&[("link", "shm")])));
        let feeds = publishers(&mut near, (0..8).map(group));
        let (feed, mut next) = (feeds[7], 1_u64);
        until(|| {
            next += u64::from(accepted(near.publish(feed, &next.to_le_bytes().repeat(25))));
            next > 1000
        });
        let _others = subscribers(&mut far, (0..7).map(group));
        let options = spinwire::SubscriberOptions::new(group(7)).start(spinwire::Start::Sequence(800));
        let mut reader = far.subscribe(options).unwrap();
        await_all(&mut near, &feeds);
        near.publish(feed, &next.to_le_bytes().repeat(25)).unwrap();
        assert!(matches!(far.wait_delivery(&mut reader, PATIENCE), Ok(Delivery::Joined { next: 800, .. })));
        for number in 800..=next {
            let delivery = far.wait_delivery(&mut reader, PATIENCE).unwrap();
            assert!(matches!(delivery, Delivery::Message { data, .. } if data == number.to_le_bytes().repeat(25)));
        }
    });
}

#[test]
#[ignore = "needs root"]
fn groups_that_share_sockets_keep_apart_under_loss_and_outlast_a_rest_on_either_ip_version() {
    for is_ipv6 in [false, true] {
        let hosts = [Host::new(), Host::new()];
        let addresses = [["10.9.0.1/24", "10.9.0.2/24"], ["fd09::1/64", "fd09::2/64"]];
        hosts[0].cable(&hosts[1], "eth0", addresses[usize::from(is_ipv6)]);
        hosts
            .iter()
            .for_each(|host| host.filter("meta l4proto udp numgen random mod 100 < 5 drop"));
        let name =
            |it| if is_ipv6 { format!("[ff15::{it}]:7500").parse().unwrap() } else { group(it) };
        let settings = parking(&[("peer_timeout", "6s")]);
        let [mut near, mut far] =
            hosts.each_ref().map(|host| host.enter(|| worker(settings.clone())));
        let feeds = hosts[0].enter(|| publishers(&mut near, (1..=200).map(name)));
        let mut readers = hosts[1].enter(|| subscribers(&mut far, (1..=200).map(name)));
        await_all(&mut near, &feeds);
        carry(&mut near, &feeds, &mut far, &mut readers, 60);
        assert!(counter(&mut near, "group_packets_resent") > 100);
        std::thread::scope(|scope| {
            scope.spawn(|| idle(&mut near, Duration::from_secs(7)));
            idle(&mut far, Duration::from_secs(7));
        });
        carry(&mut near, &feeds, &mut far, &mut readers, 2);
    }
}

#[test]
#[ignore = "needs root"]
fn one_that_subscribes_during_a_rest_gets_the_message_that_ends_it() {
    let hosts = Host::pair();
    let [mut near, mut far] = hosts.each_ref().map(|host| host.enter(|| worker(parking(&[]))));
    let feeds = hosts[0].enter(|| publishers(&mut near, (0..MANY).map(group)));
    feeds.iter().for_each(|&feed| _ = near.publish(feed, b"before").unwrap());
    // A busy machine may be too slow for one try.
    let is_from_the_start = |number: u32| {
        idle(&mut near, Duration::from_secs(1));
        let mut reader = hosts[1].enter(|| far.subscribe(group(number)).unwrap());
        near.publish(feeds[number as usize], b"after").unwrap();
        let mut first = 0;
        until(|| {
            near.poll();
            far.poll();
            if let Some(Delivery::Joined { next, .. }) = far.next_delivery(&mut reader) {
                first = next;
            }
            first != 0
        });
        first == 2
    };
    assert!((500..520).any(is_from_the_start));
}
