//! Staged troubles, each of which the plain output of `spinwire stat` must lead to.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use rustix::process::{Resource, Rlimit, setrlimit};
use spinwire::{Idle, Node, Poller};

use crate::process::{Process, drop_capabilities};
use crate::relay::Relay;
use crate::support::{PATIENCE, until, worker};
use crate::talker::{Talker, says};
use crate::{Folder, eventually, first_peer, of_kind, with_all};

#[test]
fn a_link_that_loses_packets_one_way() {
    let (folder, relay) = (Folder::new(), Relay::new());
    let mut chance = fastrand::Rng::with_seed(1);
    relay.drop_if(move |datagram| datagram.is_data && datagram.to == 1 && chance.u8(..10) == 0);
    let [mut near, mut far] = [(0, "near"), (1, "far")]
        .map(|(end, name)| Talker::start(&relay.settings(end).stat_dir(folder.path()).name(name)));
    let (peer, back) = near.converse(&mut far, 0);
    until(|| {
        near.offer(peer, 60);
        near.turn();
        far.turn();
        far.received(back) == 60
    });

    let node = folder.node_when("far", |node| of_kind(&node["findings"], "loss").is_some());
    says(
        of_kind(&node["findings"], "loss").unwrap(),
        &["on udp", "(near, ", "the path loses packets"],
    );
    let node = folder.node_when("near", |node| of_kind(&node["findings"], "resends").is_some());
    assert!(first_peer(&node)["counters"]["packets_resent"].as_u64() >= Some(10));
    assert_eq!(of_kind(&node["findings"], "loss"), None);
    says(folder.text("stat --interval 0"), &["the path loses packets"]);
}

#[test]
fn a_link_that_damages_encrypted_datagrams() {
    let (folder, relay, mut count) = (Folder::new(), Relay::new(), 0);
    relay.set_rule(move |mut datagram| {
        count += usize::from(datagram.is_data && datagram.to == 1);
        *datagram.bytes.last_mut().unwrap() ^= u8::from(datagram.is_data && count == 3);
        count += usize::from(count == 3);
        vec![datagram]
    });
    let [mut near, mut far] = [(0, "near"), (1, "far")]
        .map(|(end, name)| Talker::start(&relay.settings(end).stat_dir(folder.path()).name(name)));
    near.converse(&mut far, 10);
    folder.node_when("far", |node| of_kind(&node["findings"], "dropped_forged").is_some());
    says(folder.text("stat --interval 0"), &["1 encrypted datagrams were damaged or forged"]);
}

#[test]
fn a_receiver_that_has_stopped_polling() {
    for link in ["shm", "udp"] {
        let folder = Folder::new();
        let [mut sender, mut receiver] =
            ["sender", "receiver"].map(|name| Talker::start(&folder.settings(link, name)));
        let (peer, _) = sender.converse(&mut receiver, 1);
        eventually(|| {
            while sender.send(peer, 0, &[0; 1000]).is_ok() {}
            let waiting =
                format!("waiting for it to handle {} messages", sender.progress(peer).sent - 1);
            let mut parts = vec![
                "worker 0 has not been polled for",
                "its messages wait here for this program to poll",
                "nothing has moved for",
                &waiting,
            ];
            parts.extend((link == "udp").then_some("waiting for its credit"));
            with_all(folder.text("stat --interval 0"), &parts)
        });
        sender.abort(peer);
    }
}

#[test]
fn a_neighbour_that_spins_on_a_polling_core() {
    let folder = Folder::new();
    let poller =
        Poller::spawn(worker(folder.settings("shm", "quiet").idle(Idle::Spin)), None, |_| 0)
            .unwrap();
    let (core, is_over, start) = (poller.core(), AtomicBool::new(false), Instant::now());
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let mut cores = rustix::thread::CpuSet::new();
            cores.set(core);
            rustix::thread::sched_setaffinity(None, &cores).unwrap();
            while !is_over.load(Relaxed) && start.elapsed() < PATIENCE {
                std::hint::spin_loop();
            }
        });
        folder.shows(
            "stat",
            &[&format!("waited for core {core} for"), &format!("jitter --cores {core}")],
        );
        is_over.store(true, Relaxed);
    });
}

#[test]
fn a_tiny_limit_on_locked_memory() {
    let folder = Folder::new();
    let _child = Process::spawn(&folder.settings("shm", "locked").lock_memory(true), |stage| {
        drop_capabilities();
        setrlimit(Resource::Memlock, Rlimit { current: Some(65_536), maximum: Some(65_536) })
            .unwrap();
        let node = Node::start(stage.settings).unwrap();
        assert!((0..3).all(|_| node.worker().is_err()));
        stage.line.hear();
    });
    folder.shows("stat --interval 0", &["error (3 times", "limit of 65536 bytes", "ulimit -l"]);
}

#[test]
fn a_cap_on_unmatched_messages_with_its_notice() {
    let folder = Folder::new();
    let mut sender = Talker::start(&folder.settings("shm", "sender"));
    let mut receiver = Talker::start(&folder.settings("shm", "receiver").unexpected_messages(4));
    let (peer, _) = sender.converse(&mut receiver, 1);
    (0..6).for_each(|tag| _ = sender.send_tagged(peer, tag, b"").unwrap());
    let parts =
        ["notice (", "raise unexpected_messages", "as the unexpected_messages cap is reached"];
    folder.shows("stat --interval 0", &parts);
}
