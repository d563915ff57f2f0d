//! What is shown of a sound node, and in which forms.

use itertools::Itertools;
use serde_json::{Value, json};
use spinwire::{Node, Selector};

use crate::support::command::{run, spinwire, start};
use crate::support::worker;
use crate::talker::{Talker, says};
use crate::{Folder, eventually, first_peer, items, of_kind, process};

const ODD_NAME: &str = r#"a "b" \n} 1 <é>"#;

#[test]
fn the_counters_seen_from_outside_are_the_programs_own_by_worker_link_and_peer() {
    for link in ["shm", "udp"] {
        let folder = Folder::new();
        let mut near = Talker::start(&folder.settings(link, "near").job("pricing").rank(3));
        let mut far = Talker::start(&folder.settings(link, "far"));
        let (peer, _) = near.converse(&mut far, 40);
        near.post_receive(Selector::new(1).source(peer), vec![]).unwrap();
        let node = folder.node_when("near", |node| {
            let worker = &node["workers"][0];
            [node, worker, &worker["links"][0], first_peer(node)].iter().all(|scope| {
                [
                    "messages_sent",
                    "messages_received",
                    "packets_sent",
                    "packets_resent",
                    "credit_stalls",
                ]
                .iter()
                .all(|&name| scope["counters"][name] == near.count(name))
            })
        });
        let identity = ["pid", "job", "rank", "state"].map(|key| node[key].clone());
        assert_eq!(json!(identity), json!([std::process::id(), "pricing", 3, "running"]));
        let counters = &node["counters"];
        assert!(counters["messages_sent"] == 40 && counters["peers_connected"] == 1);
        let row = first_peer(&node);
        assert_eq!(format!("peer {}", row["peer"].as_str().unwrap()), peer.to_string());
        assert!(row["link"] == link && row["name"].as_str().unwrap().starts_with("far"));
        assert_eq!(row["counters"]["round_trip_ns"] != 0, link == "udp");

        let table = folder.text("stat --job pricing --interval 0");
        assert!(table.contains("near") && !table.contains('\x1b'));
        assert_eq!(table.lines().take_while(|line| !line.is_empty()).count(), 2, "{table}");

        // Totals outlive the connection, and the node's outlive the worker.
        near.abort(peer);
        folder.node_when("near", |node| {
            let link = &node["workers"][0]["links"][0];
            link["peers"] == 0 && link["counters"]["messages_received"] == 40
        });
        let _node = near.node.clone();
        drop(near);
        let node = folder.node_when("near", |node| items(&node["workers"]).is_empty());
        assert_eq!(node["counters"]["messages_sent"], 40);
    }
}

#[test]
fn rates_are_given_while_messages_flow() {
    let folder = Folder::new();
    let [mut near, mut far] =
        ["near", "far"].map(|name| Talker::start(&folder.settings("shm", name)));
    eventually(|| {
        let mut stat = start(&mut folder.command("stat --json"));
        while stat.child.try_wait().unwrap().is_none() {
            near.converse(&mut far, 1);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
        let node = stat.end().json()["nodes"][0].take();
        // At most one message leaves in two milliseconds, and counting lags by a look.
        let rates = [&node, first_peer(&node)].map(|it| it["rates"]["messages_sent"].as_f64());
        let are_right = rates.iter().all(|rate| rate.is_some_and(|it| (1.0..700.0).contains(&it)));
        assert!(node["rates"]["unexpected_bytes"].is_null());
        if are_right { Ok(()) } else { Err(node.to_string()) }
    });
}

#[test]
fn rows_for_peers_are_bounded_and_go_first_to_those_that_something_waits_on() {
    let folder = Folder::new();
    let hub = Node::listen(folder.settings("udp", "hub"), "127.0.0.1:0").unwrap();
    let (_hub, mut spoke) = (hub.worker().unwrap(), worker(folder.settings("udp", "spoke")));
    let peers = Vec::from_iter((0..70).map(|_| spoke.dial(hub.local_addr()).unwrap()));
    peers[..69].iter().for_each(|&peer| _ = spoke.send_tagged(peer, 1, b"busier").unwrap());
    spoke.post_receive(Selector::new(5).source(peers[69]), vec![]).unwrap();
    folder.node_when("spoke", |node| {
        let worker = &node["workers"][0];
        assert!(items(&worker["peers"]).len() <= 64);
        worker["counters"]["peers"] == 70
            && worker["peers_left_out"] == 70 - items(&worker["peers"]).len()
            && of_kind(&first_peer(node)["waits"], "receive").is_some()
    });
    folder.shows(&format!("stat --interval 0 {}", std::process::id()), &["peers left out"]);
}

#[test]
fn neither_the_key_nor_an_addresss_secret_is_written() {
    let folder = Folder::new();
    let hub = Node::listen(folder.settings("udp", "hub"), "127.0.0.1:0").unwrap();
    let (first, mut spoke) = (hub.worker().unwrap(), worker(folder.settings("udp", "spoke")));
    // One peer of each making, the last of which never answers and so is known by its address.
    let gone = worker(folder.settings("udp", "gone")).address();
    let peers = [spoke.dial(hub.local_addr()), spoke.connect(&first.address()), spoke.peer(&gone)];
    for peer in peers {
        spoke.post_receive(Selector::any().source(peer.unwrap()), vec![]).unwrap();
    }
    let mentions =
        |node: &Value| [&node["workers"][0]["peers"], &node["errors"]].map(|it| items(it).len());
    folder.node_when("spoke", |node| mentions(node).iter().sum::<usize>() == 3);

    let mut secrets = vec![process::KEY.as_bytes().to_vec()];
    for address in [first.address(), spoke.address(), gone] {
        let secret = &address.to_bytes()[48..];
        let hex: String = secret.iter().map(|byte| format!("{byte:02x}")).collect();
        secrets.extend([secret.to_vec(), hex.into()]);
    }
    assert_eq!(folder.files().len(), 2);
    for bytes in folder.files().iter().map(|file| std::fs::read(file).unwrap()) {
        assert!(!secrets.iter().any(|secret| bytes.windows(secret.len()).any(|it| it == secret)));
    }
}

#[test]
fn each_peer_is_shown_as_encrypted_or_not_and_with_the_name_that_it_proved() {
    let mut derive = spinwire("key dial");
    let credential = run(derive.arg(ODD_NAME).env("SPINWIRE_KEY", process::KEY)).text();
    for (link, asks, encrypted) in
        [("udp", true, true), ("udp", false, false), ("shm", true, false)]
    {
        let folder = Folder::new();
        let settings = |name| folder.settings(link, name).encryption(asks);
        let hub = Node::listen(settings("hub"), "127.0.0.1:0").unwrap();
        let (_hub, mut spoke) = (hub.worker().unwrap(), worker(settings("spoke").key(&credential)));
        let peer = spoke.dial(hub.local_addr()).unwrap();
        assert_eq!(spoke.is_encrypted(peer), encrypted);
        for (name, proven) in [("hub", json!(ODD_NAME)), ("spoke", Value::Null)] {
            let node = folder.node_when(name, |node| first_peer(node)["encrypted"] == encrypted);
            assert_eq!(first_peer(&node)["proven_name"], proven);
        }
        let text = folder.text(&format!("stat --interval 0 {}", std::process::id()));
        let cells = format!("{link} {} {ODD_NAME}", if encrypted { "yes" } else { "no" });
        says(text.split_whitespace().join(" "), &["LINK ENCRYPTED PROVEN AS", &cells]);
        let metrics = folder.text("stat --prometheus");
        let series = metrics.lines().filter(|line| line.starts_with("spinwire_peer_encrypted{"));
        assert!(series.map(|line| line.ends_with(" 1")).eq([encrypted; 2]), "{metrics}");
        says(metrics, &[r#",proven_name="a \"b\" \\n} 1 <é>"} 1"#]);
        spoke.abort(peer);
        assert!(!spoke.is_encrypted(peer));
    }
}

#[test]
fn names_stay_text_in_metrics() {
    let folder = Folder::new();
    let settings = folder.settings("udp", ODD_NAME).job(ODD_NAME).rank(0);
    let (mut near, mut far) = (Talker::start(&settings), Talker::start(&settings));
    let (peer, _) = near.converse(&mut far, 5);
    near.post_receive(Selector::any().source(peer), vec![]).unwrap();
    let metrics = folder
        .shows("stat --prometheus", &["spinwire_peer_round_trip_seconds{", "link=\"udp\"} 5\n"]);
    let escaped = r#"a \"b\" \\n} 1 <é>"#;
    says(
        &metrics,
        &[
            &format!(",name=\"{escaped}\",job_name=\"{escaped}\",rank=\"0\"}} 1\n"),
            &format!(",peer_name=\"{escaped}, worker 0"),
            "# TYPE spinwire_node_messages_sent_total counter\n",
            "# TYPE spinwire_worker_unexpected_bytes gauge\n",
            "# TYPE spinwire_worker_longest_poll_gap_seconds gauge\n",
        ],
    );
    assert!(metrics.lines().all(|line| line.starts_with("spinwire_") || line.starts_with("# ")));
}

#[test]
fn no_node_is_an_empty_list_or_for_a_pid_a_failure_and_a_closed_pipe_is_none() {
    let folder = Folder::new();
    assert_eq!(run(&mut folder.command("stat --json")).json(), json!({"nodes": []}));
    says(folder.text("stat"), &["no nodes in"]);
    run(&mut folder.command("stat 4294967295")).assert_fails(1, "has no node to show");
    run(&mut folder.command("stat --dir /no/such/folder")).assert_fails(2, "/no/such/folder");

    let _node = worker(folder.settings("shm", "one"));
    for form in ["--interval 0", "--json --interval 0", "--prometheus"] {
        let (_, writer) = std::io::pipe().unwrap();
        let ended = run(folder.command(&format!("stat {form}")).stdout(writer));
        assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
    }
}
