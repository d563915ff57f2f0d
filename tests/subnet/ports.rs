//! Nodes on hosts with the ports of real sites, staged by the software adapter.

use std::fs;
use std::time::Duration;

use itertools::Itertools;
use spinwire::{Node, Settings};
use tempfile::NamedTempFile;

use crate::group::{Hearer, JOINED, offer};
use crate::process::{KEY, Process, Stage};
use crate::soft_mlx5::Card;
use crate::subnet::TESTS;
use crate::support::{until, with, worker};
use crate::talker::{Talker, says};

/// Runs `test` on a host that has only the cards that it adds.
fn on_a_host(test: fn(Stage)) {
    let trace = NamedTempFile::new().unwrap();
    let trace = format!("SOFT_MLX5_TRACE={}", trace.path().display());
    let wrapper = [
        "--unset=LD_PRELOAD",
        &trace,
        &format!("{TESTS}/lab/with-soft-mlx5"),
        "--port",
        "state=down",
    ];
    Process::spawn_under(&wrapper, &Settings::default(), test).finish();
}

fn settings(values: &[(&str, &str)]) -> Settings {
    with(crate::nodes::settings().key(KEY).service_level(0), values)
}

fn on(card: &Card, values: &[(&str, &str)]) -> Talker {
    Talker::start(&settings(values).device([&card.name]))
}

/// The one value that all of a card's datagrams to others have had in `field`.
#[track_caller]
fn sent_with(card: &Card, field: &str) -> String {
    let mut sent = card.trace();
    sent.retain(|it| it["slid"] != it["dlid"] || it.get("sgid") != it.get("dgid"));
    sent.iter().map(|it| it[field].clone()).all_equal_value().unwrap()
}

/// The devices between two such nodes, and the notices of one.
fn devices(settings: Settings) -> (Vec<String>, Vec<String>) {
    let [mut near, mut far] = [(); 2].map(|()| Talker::start(&settings));
    let (peer, _) = near.converse(&mut far, 30);
    let rails = near.rails(peer).into_iter().filter_map(|rail| rail.device);
    (rails.map(|port| port.replace(":1", "")).sorted().collect(), near.node.notices())
}

#[track_caller]
fn refusal(settings: Settings) -> String {
    Node::start(settings).and_then(|node| node.worker()).err().unwrap().to_string()
}

#[test]
#[ignore = "needs root and the software adapter"]
fn the_fastest_class_of_port_is_used_but_for_those_that_fail() {
    on_a_host(|_| {
        let [slow, ethernet, unlisted, broken, first, second] = [
            "gbits=25 link=roce pkeys=0xffff,0x8034",
            "link=roce pkeys=0xffff,0x8034",
            "pkeys=0",
            "refuse_create=1",
            "",
            "",
        ]
        .map(Card::add);
        let (used, notices) = devices(settings(&[]));
        assert_eq!(used, [&*first.name, &second.name]);
        let [no_partition, slower, no_queue] = &notices[..] else { panic!("{notices:?}") };
        says(no_partition, &[&unlisted.name, "no partition"]);
        says(slower, &[&slow.name, &ethernet.name, "name it in device"]);
        says(no_queue, &[&broken.name, "Cannot allocate"]);

        assert_eq!(devices(settings(&[]).device([&slow.name])).0, [&*slow.name]);
        says(refusal(settings(&[]).device([&first.name, &broken.name])), &[&broken.name]);
        says(refusal(settings(&[("link", "auto"), ("pkey", "0x34")])), &["P_Key 0x0034"]);
        [&broken, &first, &second].iter().for_each(|card| card.set("pkeys=0"));
        assert_eq!(devices(settings(&[])).0, [&*ethernet.name]);
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn a_device_of_another_kind_is_named_as_such() {
    on_a_host(|_| {
        let efa = Card::add("");
        fs::write(format!("/sys/class/infiniband/{}/node_type", efa.name), "7: unspecified\n")
            .unwrap();
        let mut talker = Talker::start(&settings(&[("link", "auto")]));
        talker.has_one_notice(&[&efa.name, "EFA", "use UDP"]);
        says(refusal(settings(&[]).device([&efa.name])), &[&efa.name, "EFA", "use UDP"]);
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn limited_members_of_the_default_partition_talk_in_their_own_and_stay_there() {
    on_a_host(|_| {
        let cards = ["pkeys=0x7fff,0x8012", "pkeys=0x7fff,0x34,0x8012"].map(Card::add);
        let [mut near, mut far] = cards.each_ref().map(|card| on(card, &[]));
        near.converse(&mut far, 10);
        // Events are taken in order, so the notice shows that the new table has been read.
        cards[0].set("pkeys=0xffff,0x8012 state=down state=up");
        near.has_one_notice(&["went down"]);
        near.converse(&mut on(&cards[1], &[]), 10);
        assert_eq!(cards.each_ref().map(|card| sent_with(card, "pkey")), ["0x8012"; 2]);
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn roce_v2_is_ecn_capable_and_takes_the_class_of_the_host() {
    on_a_host(|_| {
        for (of_host, values, class) in [
            ("", &[][..], "2"),
            ("Global tclass=104\n", &[], "106"),
            ("Global tclass=104\n", &[("traffic_class", "0")], "2"),
            ("", &[("traffic_class", "33")], "33"),
            ("", &[("traffic_class", "32"), ("gid_index", "0")], "32"),
        ] {
            let [card, other] = ["link=roce"; 2].map(Card::add);
            let folder = format!("/sys/class/infiniband/{}/tc/1", card.name);
            fs::create_dir_all(&folder).unwrap();
            fs::write(format!("{folder}/traffic_class"), of_host).unwrap();
            on(&card, values).converse(&mut on(&other, values), 3);
            assert_eq!(sent_with(&card, "class"), class);
        }
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn both_ways_take_the_pair_of_lids_that_the_ends_chose_on_its_own_level() {
    on_a_host(|_| {
        let cards = ["lid=16 lmc=2", "lid=32 lmc=2"].map(Card::add);
        let table = NamedTempFile::new().unwrap();
        fs::write(&table, "16 32 1\n17 35 2\n32 16 3\n").unwrap();
        let [mut near, mut far] = [(0, "1"), (1, "3")].map(|(card, bits)| {
            let path = table.path().to_str().unwrap();
            on(
                &cards[card],
                &[("source_path_bits", bits), ("service_level", "auto"), ("path_table", path)],
            )
        });
        near.converse(&mut far, 10);
        let path = |card| ["slid", "dlid", "sl"].map(|field| sent_with(card, field));
        assert_eq!(cards.each_ref().map(path), [["17", "35", "2"], ["35", "17", "3"]]);
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn a_connection_follows_a_peer_whose_lid_alone_changes() {
    on_a_host(|_| {
        let table = NamedTempFile::new().unwrap();
        let rows = [10, 20, 21].into_iter().permutations(2);
        fs::write(&table, rows.map(|lids| format!("{} {} 4\n", lids[0], lids[1])).join(""))
            .unwrap();
        let by_table = [("service_level", "auto"), ("path_table", table.path().to_str().unwrap())];
        let cards = ["lid=10", "lid=20"].map(Card::add);
        let mut pairs = [&[][..], &by_table].map(|values| {
            let settings = settings(values).peer_timeout(Duration::from_secs(10));
            cards.each_ref().map(|card| Talker::start(&settings.clone().device([&card.name])))
        });
        for lid in ["lid=20", "lid=21", "lid=20"] {
            cards[1].set(lid);
            pairs.iter_mut().for_each(|[near, far]| _ = near.converse(far, 20));
        }
        pairs.iter_mut().flatten().for_each(|end| assert_eq!(end.count("peers_failed"), 0));
    });
}

#[test]
#[ignore = "needs root and the software adapter"]
fn a_feed_with_no_time_to_live_never_reaches_the_adapter() {
    on_a_host(|_| {
        let (card, group) = (Card::add("link=roce"), crate::feeds::group());
        for (ttl, is_sent) in [("0", false), ("1", true)] {
            let settings = settings(&[("link", "auto"), ("multicast_ttl", ttl)]);
            let mut hearer = Hearer::new(worker(settings.clone()), group.into());
            let mut worker = worker(settings);
            let (before, publisher) = (card.get("sent"), worker.publisher(group).unwrap());
            until(|| {
                _ = (worker.poll(), hearer.turn());
                hearer.told == [JOINED]
                    && offer(&mut worker, publisher, 20) == 20
                    && hearer.next > 20
            });
            drop((hearer, worker));
            assert_eq!(card.get("sent") > before, is_sent);
        }
        let refused = worker(settings(&[("multicast_ttl", "0")])).publisher(group);
        says(refused.unwrap_err(), &["multicast_ttl is 0"]);
    });
}
