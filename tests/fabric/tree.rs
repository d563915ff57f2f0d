//! Fat trees: aggregation nodes, paths, link load, slow links, and what `init` makes of them.

use fastrand::Rng;
use itertools::{Itertools, iproduct};
use serde_json::Value;

use crate::site::{Site, TREE, torus};
use crate::wiring::Wiring;

const AGGREGATION_NODE: &str = "Mellanox Technologies Aggregation Node";

fn list<'a>(found: &'a Value, key: &str) -> impl Iterator<Item = &'a Value> {
    found[key].as_array().unwrap().iter()
}

#[test]
fn aggregation_nodes_are_told_by_description_or_by_device_and_reported_apart() {
    for (from, to) in [(AGGREGATION_NODE, "sharp"), ("devid=0xcf09", "devid=0x0")] {
        let site = Site::recorded(TREE);
        site.write("fabric.net", site.read("fabric.net").replace(from, to));
        let found = site.run("check --tables dump_fts.txt --json").exits(0).json();
        let keys =
            ["hosts", "pairs", "unreachable", "aggregation_nodes", "aggregation_unreachable"];
        assert_eq!(keys.map(|key| &found[key]), [9, 72, 0, 5, 0]);
    }
    let site = Site::recorded(TREE);
    site.edit("dump_fts.txt", "0x0012 009", "0x0012 008");
    site.run("check --tables dump_fts.txt").exits(0).says("that do not arrive: 9");

    // As hosts, those of the two spines have no route to each other.
    let site = Site::recorded(TREE);
    site.write("fabric.net", site.read("ports.txt").replace(AGGREGATION_NODE, "host"));
    site.run("check --tables dump_fts.txt").exits(1).says("Unreachable: 2 of 182");
}

#[test]
fn aggregation_nodes_of_a_torus_are_routed_but_carry_no_load() {
    let mut wiring = torus([3, 3, 1], 2);
    for node in wiring.nodes.iter_mut().filter(|it| it.kind == "Ca" && it.name.ends_with("-1")) {
        node.name = AGGREGATION_NODE.into();
    }
    let site = Site::of(&wiring);
    assert_eq!(site.run("route --out . --json").exits(0).json()["hosts"], 9);
    let found = site.run("check --tables . --json").exits(0).json();
    assert_eq!([&found["aggregation_unreachable"], &found["busiest_link_pairs"]], [0, 3]);
    let study = site.run("what-if --fail-switch sw-1-1-0 --json").json();
    assert_eq!(study["failures"][0]["hosts_lost"], 1);
}

#[test]
fn paths_are_those_of_ibtracert() {
    let site = Site::recorded(TREE);
    let traces = site.read("ibtracert.txt");
    let traces = traces.split("From ").skip(1).map(|it| it.lines().collect_vec()).collect_vec();
    assert_eq!(traces.len(), 9);
    for lines in traces {
        let host = |line: &str| line.split('"').nth(1).unwrap().replace(" mlx5_0", "");
        let (source, destination) = (host(lines[0]), host(lines[lines.len() - 1]));
        let theirs = lines[2..lines.len() - 1].iter().map(|it| &it[1..2]).join(" ");
        let path = site.run(&format!("path --tables dump_fts.txt {source} {destination} --json"));
        let path = path.exits(0).json();
        assert_eq!(list(&path, "hops").map(|hop| &hop["port"]).join(" "), theirs);
    }
    site.run("path node3 spine0 --tables opensm.fdbs").exits(0).says("1xHDR");
    site.run("path spine0 spine1 --tables opensm.fdbs").exits(1).says("has no forwarding entry");
}

#[test]
fn a_path_by_the_tables_of_a_torus_is_that_of_the_model() {
    let site = Site::recorded("torus-6x5-switch-down");
    site.run("route --out .").exits(0);
    let [model, tables] = ["", " --tables ."].map(|more| {
        let path = site.run(&format!("path host-1-2-0-0 host-3-4-0-0 --json{more}"));
        let path = path.exits(0).json();
        let keys = ["switch", "in_port", "port", "vl"];
        list(&path, "hops").map(|hop| keys.map(|key| hop[key].clone())).collect_vec()
    });
    assert_eq!(model, tables);
}

#[test]
fn the_load_of_a_link_is_the_number_of_paths_across_it() {
    let site = Site::recorded(TREE);
    let link = |it: &Value| format!("{}:{}", it["switch"], it["port"]);
    let paths = iproduct!(0..9, 0..9).filter(|(one, other)| one / 3 != other / 3 && one % 3 == 0);
    let crossed = paths.flat_map(|(one, other)| {
        let path = site.run(&format!("path node{one} node{other} --tables dump_fts.txt --json"));
        let path = path.exits(0).json();
        list(&path, "hops").take(2).map(link).collect_vec()
    });
    // One host of each leaf stands for its three.
    let crossed = crossed.counts();
    let found = site.run("check --tables dump_fts.txt --json").exits(0).json();
    assert_eq!(list(&found, "link_load").count(), 12);
    for loaded in list(&found, "link_load") {
        assert_eq!(loaded["pairs"], 3 * crossed.get(&link(loaded)).unwrap_or(&0), "{loaded}");
    }
    assert_eq!(found["busiest_link_pairs"], 3 * crossed.values().max().unwrap());
    assert_eq!(found["mean_hops"], 1.5);
}

#[test]
fn links_with_less_than_their_neighbours_are_named() {
    let site = Site::recorded(TREE);
    site.run("check")
        .exits(0)
        .says("2 links")
        .says("leaf1:MQM8700/U1:4 to MF0;spine0:MQM8700/U1:2: 1xHDR, narrower than 4xHDR")
        .says("leaf2:MQM8700/U1:2 to node7 mlx5_0: 4xEDR, slower than 4xHDR");

    let even = site.read("ports.txt").replace("1x HDR", "4x HDR").replace("4x EDR", "4x HDR");
    for (slowed, rate, named) in [
        ("node", "2x HDR", 0),
        (AGGREGATION_NODE, "1x SDR", 0),
        ("spine1", "4x EDR", 3),
        // No link between switches is any better, but those of the hosts are.
        ("spine", "1x HDR", 6),
        ("spine1", "2x HDR", 3),
        ("node4", "4x ???", 0),
        ("node4", "4x FDR10", 1),
    ] {
        let rows = even.lines().map(|row| match row.contains(slowed) {
            true => row.replace("4x HDR", rate),
            false => row.into(),
        });
        site.write("fabric.net", { rows }.join("\n"));
        let found = site.run("check --json").exits(0).json();
        assert_eq!(list(&found, "slow_links").count(), named, "{slowed} at {rate}");
    }
}

#[test]
fn the_links_of_a_switch_that_may_be_older_are_marked_and_come_last() {
    let site = Site::recorded(TREE);
    let ports = site.read("ports.txt");
    let rows = ports.lines().map(|row| match row.contains("spine1") {
        true => row.replace("4x HDR", "4x SDR"),
        false => row.into(),
    });
    site.write("fabric.net", { rows }.join("\n"));
    site.run("check").exits(0).says("than 4xHDR; MF0;spine1:MQM8700/U1 runs no link faster");
    let found = site.run("check --json").json();
    let marked = list(&found, "slow_links").map(|it| it["slow_switch"].is_string());
    assert_eq!(marked.collect_vec(), [false, false, true, true, true]);
}

#[test]
fn init_calls_a_tree_a_tree() {
    let two_levels = |leaves: usize, spines, on_spines| {
        let hosts = [vec![2; leaves], vec![on_spines; spines]].concat();
        Wiring::irregular(&hosts, &iproduct!(0..leaves, leaves..leaves + spines).collect_vec())
    };
    let shapes = [(2, 1, 0), (3, 1, 2), (2, 2, 0), (3, 2, 0), (3, 3, 0), (3, 3, 2), (32, 16, 0)];
    let mut trees =
        shapes.map(|(leaves, spines, hosts)| two_levels(leaves, spines, hosts)).to_vec();
    for half in [2, 3, 6] {
        let (pods, level) = (2 * half, 2 * half * half);
        let cables = iproduct!(0..pods, 0..half, 0..half).flat_map(|(pod, middle, other)| {
            let switch = level + pod * half + middle;
            [(pod * half + other, switch), (switch, 2 * level + middle * half + other)]
        });
        let hosts = [vec![1; level], vec![0; level + half * half]].concat();
        trees.push(Wiring::irregular(&hosts, &cables.collect_vec()));
    }
    let mut damaged = two_levels(6, 3, 0);
    damaged.separate(0, 6);
    damaged.add_stray_cable(&mut Rng::with_seed(0));
    for tree in trees.into_iter().chain([damaged]) {
        let ran = Site::of(&tree).run("init").exits(1).says("is a tree").says("fabric check");
        assert!(ran.stdout.is_empty() && !ran.stderr.contains("miscabled"), "{ran:#?}");
    }
}

#[test]
fn init_does_not_call_a_fabric_that_has_grown_piecemeal_a_miscabled_mesh() {
    let cables = [(0, 1, 2), (1, 2, 1), (1, 3, 1), (2, 4, 9), (3, 4, 9), (4, 5, 8), (4, 6, 9)];
    let cables = cables.into_iter().chain([(2, 7, 9), (3, 7, 9), (7, 5, 9), (7, 6, 9), (6, 8, 1)]);
    let cables = cables.flat_map(|(one, other, width)| vec![(one, other); width]).collect_vec();
    let wiring = Wiring::irregular(&[5, 9, 9, 9, 0, 9, 9, 0, 9], &cables);
    let ran = Site::of(&wiring).run("init").exits(1).says("fabric check");
    assert!(!ran.stderr.contains("miscabled"), "{ran:#?}");
}
