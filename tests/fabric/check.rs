//! `fabric check`.

use fastrand::Rng;
use itertools::Itertools;
use serde_json::Value;

use crate::naive::Naive;
use crate::site::{Site, torus};
use crate::wiring::Plan;

#[test]
fn opensms_torus_tables_pass_and_its_minhop_tables_do_not() {
    let sound = Site::recorded("mixed-6x3-dateline").run("check --tables . --json").exits(0).json();
    assert_eq!((&sound["credit_loop"], &sound["unreachable"]), (&Value::Null, &0.into()));
    let minhop = Site::recorded("credit-loop-minhop-5x3");
    minhop.run("check --tables .").exits(1).says("sw-1-0-0:1 to sw-0-0-0 on VL 0");
}

#[test]
fn a_loop_that_needs_multicast_is_a_warning() {
    let site = Site::recorded("torus-6x5-switch-down");
    site.run("route --groups mcast-members.tsv --out ours").exits(0);
    let found =
        site.run("check --tables ours --json").exits(0).says("warning: multicast closes").json();
    assert!(found["credit_loop"].is_null());
    let links = found["multicast_credit_loop"].as_array().unwrap().iter();
    let links =
        links.map(|link| format!("{}/{}", &link["switch"].as_str().unwrap()[3..6], link["vl"]));
    assert_eq!(links.sorted().join(" "), "2-1/0 2-2/0 2-3/2 3-0/0 3-1/2 3-3/0 3-4/0");
}

#[test]
fn each_way_to_lose_a_packet_is_named() {
    for (file, from, to, unreachable, cause) in [
        ("opensm-lfts.dump", "0x0006 002", "#", 2, "sw-0-0-0 has no forwarding entry"),
        ("opensm-lfts.dump", "0x0006 002", "0x0006 009", 2, "sw-0-0-0:9, which has no cable"),
        (
            "opensm-lfts.dump",
            "0x0006 002",
            "0x0006 003",
            2,
            "wrongly, by sw-0-0-0:3 to host-0-0-0-0",
        ),
        ("opensm-lfts.dump", "0x0006 003", "0x0006 001", 5, "in a circle"),
        ("opensm-sl2vl.dump", "3   2   : 0 ", "3   2   : 15", 2, "sw-0-0-0:2 maps the SL to VL 15"),
        ("opensm-sl2vl.dump", "3   2   :", "#", 2, "no row for output sw-0-0-0:2"),
        ("opensm-sl2vl.dump", "0   0   : 0 ", "0   0   : 15", 3, "the sender maps the SL to VL 15"),
        ("path-sl.tsv", "4\t9\t1\n", "", 1, "no path SL"),
    ] {
        let site = Site::recorded("ring-3");
        site.edit(file, from, to);
        assert_eq!(
            site.run("check --tables . --json").exits(1).says(cause).json()["unreachable"],
            unreachable,
            "{cause}"
        );
    }
    let site = Site::recorded("ring-3");
    site.edit("opensm.mcfdbs", "0x003", "0x009");
    site.run("check --tables .").exits(0).says("MLID 0xC001: it is sent to sw-0-0-0:9");
}

#[test]
fn without_sls_a_loop_counts_only_if_there_is_said_to_be_one_lane() {
    for (radix, unasked, status) in [([6, 5, 1], 2, 1), ([3, 3, 1], 0, 0)] {
        let site = Site::of(&torus(radix, 1));
        site.run("route --out .").exits(0);
        std::fs::remove_file(site.path("path-sl.tsv")).unwrap();
        let ran = site.run("check --tables .").exits(unasked);
        assert_eq!(ran.stderr.contains("--one-lane"), unasked == 2);
        site.run("check --tables . --one-lane").exits(status);
    }
}

#[test]
fn malformed_tables_get_their_line() {
    for (file, from, to, message) in [
        ("opensm-lfts.dump", "0x0002 002", "0x0002 two", "line 3: \"two\" is not a valid port"),
        (
            "opensm-lfts.dump",
            "guid 0x0002",
            "guid 0x0003",
            "line 1: 0x0003c90300000010 is not in the topology",
        ),
        ("opensm-sl2vl.dump", "0   1   : 0 ", "0   1   : 16", "line 4: VL 16 is over 15"),
        ("opensm-sl2vl.dump", "0   1   :", "0   7   :", "line 4: sw-0-0-0 has no port 7"),
        ("path-sl.tsv", "4\t5\t0", "4\t5", "line 3: the SL is missing"),
        ("opensm.mcfdbs", "0xC001", "0x0001", "line 4: MLID 0x1 is not within"),
    ] {
        let site = Site::recorded("ring-3");
        site.edit(file, from, to);
        site.run("check --tables .").exits(2).says(&format!("{file}, {message}"));
    }
}

/// Gives a few rows of a file another number in one column.
fn spoil(site: &Site, name: &str, column: usize, values: &[usize], rng: &mut Rng) {
    let mut lines = site.read(name).lines().map(String::from).collect_vec();
    let rows = lines.iter().positions(|line| {
        line.starts_with(|it: char| it.is_ascii_digit()) && !line.ends_with("dumped")
    });
    let (rows, count) = (rows.collect_vec(), [0, 0, 3, 30][rng.usize(..4)]);
    for row in rng.choose_multiple(rows, count) {
        let mut words = lines[row].split_whitespace().map(String::from).collect_vec();
        // The naive reading knows no hosts' tables.
        if words[..2] != ["0", "0"] {
            words[column] = rng.choice(values).unwrap().to_string();
            lines[row] = words.join(" ");
        }
    }
    site.write(name, lines.join("\n"));
}

#[test]
fn spoilt_tables_get_the_verdict_of_a_naive_check() {
    let mut verdicts = Vec::new();
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let plan = Plan {
            width: [1, 2, 1],
            hosts: 1..=2,
            lmc: rng.u8(..2),
            shuffled: true,
            ..Plan::torus([5, 4, 1], 0)
        };
        let wiring = plan.wire(rng);
        let site = Site::of(&wiring);
        site.run("route --out .").exits(0);
        spoil(&site, "opensm-lfts.dump", 1, &[0, 1, 2, 3, 4, 5, 6, 7, 8], rng);
        spoil(&site, "opensm-sl2vl.dump", 3, &[1, 2, 15], rng);
        spoil(&site, "path-sl.tsv", 2, &[0, 1, 2, 3], rng);

        let naive = Naive::of(&wiring, &site, ".");
        let verdict = (naive.has_credit_loop(), naive.unreachable > 0);
        let found =
            site.run("check --tables . --json").exits((verdict != (false, false)).into()).json();
        assert_eq!(found["unreachable"], naive.unreachable, "seed {seed}");
        assert_eq!(found["credit_loop"].is_array(), verdict.0, "seed {seed}");
        let channels = found["credit_loop"].as_array().into_iter().flatten().map(|link| {
            let switch = wiring.nodes.iter().position(|node| link["switch"] == node.name).unwrap();
            let number = |key| link[key].as_u64().unwrap() as usize;
            ((switch, number("port")), number("vl"))
        });
        for (held, wanted) in channels.collect_vec().into_iter().circular_tuple_windows() {
            assert!(naive.waits.contains(&[held, wanted]), "seed {seed}: the loop is not real");
        }
        verdicts.push(verdict);
    }
    assert_eq!(verdicts.iter().unique().count(), 4, "some kind of verdict was not tried");
}
