//! A job that is stuck, has crashed, or meets one error again and again.

use std::sync::mpsc;

use spinwire::{Envelope, Node, Selector};

use crate::process::Process;
use crate::support::{PATIENCE, accepted, until, worker};
use crate::talker::{Talker, says};
use crate::{Folder, first_peer, items, of_kind};

fn connected(folder: &Folder, link: &str) -> (Talker, Talker, spinwire::Peer, spinwire::Peer) {
    let [mut near, mut far] =
        ["near", "far"].map(|name| Talker::start(&folder.settings(link, name)));
    let (to_far, to_near) = near.converse(&mut far, 1);
    (near, far, to_far, to_near)
}

#[test]
fn tags_that_do_not_match_are_shown_at_both_ends_though_neither_polls() {
    for link in ["shm", "udp"] {
        let folder = Folder::new();
        let (mut near, mut far, to_far, to_near) = connected(&folder, link);
        far.post_receive(Selector::new(8).context(2).source(to_near), vec![]).unwrap();
        far.post_receive(Selector::any().context(9), vec![]).unwrap();
        near.send_tagged(to_far, Envelope::new(7).context(2), &[0; 1000]).unwrap();
        near.post_send(to_far, Envelope::new(7).context(2), vec![0; 1 << 20]).unwrap();

        let node =
            folder.node_when("far", |it| first_peer(it)["counters"]["unexpected_messages"] == 2);
        let row = first_peer(&node);
        says(of_kind(&row["waits"], "receive").unwrap(), &["1 receive", "tag 8 in context 2"]);
        says(of_kind(&row["waits"], "unmatched").unwrap(), &["2 messages", "tag 7 in context 2"]);
        says(of_kind(&node["workers"][0]["waits"], "receive").unwrap(), &["any tag in context 9"]);
        assert_eq!(row["counters"]["unexpected_bytes"], 1000);
        folder.node_when("near", |node| of_kind(&first_peer(node)["waits"], "offer").is_some());
    }
}

#[test]
fn a_drop_that_waits_for_its_receiver_says_for_what() {
    for link in ["shm", "udp"] {
        let folder = Folder::new();
        let mut near = Talker::start(&folder.settings(link, "near"));
        let mut far = Talker::start(&folder.settings(link, "far").unexpected_bytes(1 << 20));
        let (to_far, _) = near.converse(&mut far, 1);
        near.post_send(to_far, 7, vec![1; 4 << 20]).unwrap();
        let dropping = std::thread::spawn(move || drop(near));
        folder.shows(
            "stat --interval 0",
            &["is being dropped, and waits for it", "unexpected_bytes"],
        );
        assert!(far.receive(7, vec![0; 4 << 20], PATIENCE).unwrap().data() == vec![1; 4 << 20]);
        dropping.join().unwrap();
    }
}

#[test]
fn a_worker_that_is_stuck_in_a_handler_is_named_with_its_gap() {
    let folder = Folder::new();
    let (mut near, mut far, to_far, to_near) = connected(&folder, "shm");
    far.post_receive(Selector::new(3).source(to_near), vec![]).unwrap();
    folder.node_when("far", |node| of_kind(&first_peer(node)["waits"], "receive").is_some());
    let (release, released) = mpsc::channel::<()>();
    far.on_message(1, move |_, _| _ = released.recv_timeout(PATIENCE));
    near.send(to_far, 1, b"hang").unwrap();
    let polling =
        std::thread::spawn(move || until(|| far.poll() > 0 && far.count("messages_received") == 2));

    let parts =
        ["inside one handler or call", "tag 3 in context 0", "waiting for it to handle 1 message"];
    folder.shows("stat --interval 0", &parts);
    let node = folder.node_when("far", |node| {
        node["workers"][0]["counters"]["longest_poll_gap_ns"].as_u64() > Some(500_000_000)
    });
    assert_eq!(node["workers"][0]["state"], "in_a_call");
    drop(release);
    polling.join().unwrap();
}

#[test]
fn a_message_without_a_handler_is_named_with_its_channel() {
    let folder = Folder::new();
    let (mut near, mut far, to_far, _) = connected(&folder, "udp");
    near.send(to_far, 9, b"nobody listens").unwrap();
    let (_over, is_over) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        while is_over.recv_timeout(std::time::Duration::from_millis(1))
            != Err(mpsc::RecvTimeoutError::Disconnected)
        {
            far.poll();
        }
    });
    folder.shows("stat --interval 0", &["its messages wait here for a handler on channel 9"]);
}

#[test]
fn a_stopped_node_is_frozen_and_a_killed_one_keeps_its_last_state() {
    let folder = Folder::new();
    let mut child = Process::spawn(&folder.settings("udp", "victim"), |stage| {
        let (mut talker, peer) = stage.join();
        talker.post_receive(Selector::new(42).source(peer), vec![]).unwrap();
        assert!(accepted(talker.send_tagged(peer, 1, b"last words")));
        stage.line.hear();
    });
    let mut survivor = Talker::start(&folder.settings("udp", "survivor"));
    child.line.meet(&mut survivor);
    folder.node_when("victim", |node| first_peer(node)["counters"]["messages_sent"] == 1);
    child.stop();
    folder.node_when("victim", |node| node["state"] == "frozen");
    says(folder.text("stat --clear"), &["cleared: 0"]);

    child.kill();
    let node = folder.node_when("victim", |node| node["state"] == "dead");
    assert!(
        node["counters"]["messages_sent"] == 1
            && first_peer(&node)["counters"]["packets_resent"].is_u64()
    );
    let last = ["was killed", "(survivor, worker 0", "tag 42 in context 0", "RESENT"];
    says(folder.text(&format!("stat {}", child.pid().as_raw_pid())), &last);

    says(folder.text("stat --clear"), &["cleared: 1"]);
    assert!(matches!(&folder.nodes()[..], [only] if only["name"] == "survivor"));
}

#[test]
fn an_error_that_repeats_is_one_line_with_a_count() {
    let folder = Folder::new();
    let hub = Node::listen(folder.settings("udp", "hub"), "127.0.0.1:0").unwrap();
    let (_hub, mut spoke) = (hub.worker().unwrap(), worker(folder.settings("udp", "spoke")));
    for _ in 0..25 {
        let peer = spoke.dial(hub.local_addr()).unwrap();
        spoke.abort(peer);
    }
    let node = folder.node_when("hub", |node| node["errors"][0]["count"] == 25);
    assert_eq!(items(&node["errors"]).len(), 1);
    let text = folder.text("stat --interval 0");
    assert_eq!(text.matches("aborted the connection").count(), 1);
    says(text, &["error (25 times, last ", "(spoke, worker 0"]);
}
