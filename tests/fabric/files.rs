//! Input files as sites have them, and malformed ones.

use fastrand::Rng;
use itertools::Itertools;

use crate::site::{Site, torus};
use crate::wiring::Plan;

const TOPOLOGY: &str = "fabric.net";
const GROUPS: &str = "mcast-members.tsv";

#[track_caller]
fn assert_routes_as_recorded(site: &Site) {
    site.run("route --groups mcast-members.tsv --out ours").exits(0);
    for name in ["opensm-lfts.dump", "opensm.mcfdbs"] {
        assert_eq!(site.read(&format!("ours/{name}")), site.read(name));
    }
}

#[test]
fn grouped_output_reads_like_plain_output() {
    let site = Site::recorded("ring-3");
    let chassis = "Chassis 1 (guid 0x8f104003f15c2)\nHostname: xsigo-1\n\n# Spine Nodes\n\nvendid";
    site.edit(TOPOLOGY, "vendid", chassis);
    site.edit(TOPOLOGY, "(2c90300000010)", "(2c90300000010)\t# ISR9096 Line 1 Chip 1 (rev 2)");
    site.edit(
        TOPOLOGY,
        "sysimgguid=0x2c90300000020",
        "Non-Chassis Nodes\n\nsysimgguid=0x20\t\t# Chassis 1",
    );
    site.edit(TOPOLOGY, "[3]\t\"H-", "[3][ext 12]\t\"H-");
    site.edit(TOPOLOGY, "\"S-0002c90300000010\"[3]", "\"S-0002c90300000010\"[3][ext 12]");
    site.edit(TOPOLOGY, "4xEDR", "4xEDR s=1 w=2 v=4");
    site.edit(TOPOLOGY, "# \"host-0-0-0-0\"\n", "# \"host-0-0-0-0\" (scp)\n");
    site.edit(TOPOLOGY, "enhanced port 0", "base port 0");
    assert_routes_as_recorded(&site);
}

#[test]
fn files_saved_on_windows_read_like_clean_ones() {
    let site = Site::recorded("ring-3");
    for name in [TOPOLOGY, GROUPS, "torus-2QoS.conf"] {
        site.write(name, site.read(name).replace('\n', " \r\n\r\n"));
    }
    site.write(GROUPS, format!("\u{feff}{}", site.read(GROUPS).replace('\t', ";").to_uppercase()));
    let utf_16 = format!("\u{feff}{}", site.read(TOPOLOGY))
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect_vec();
    site.write(TOPOLOGY, utf_16);
    assert_routes_as_recorded(&site);
}

#[test]
fn bare_carriage_returns_are_named_as_the_cause() {
    for (name, status) in [(TOPOLOGY, 2), (GROUPS, 2), ("torus-2QoS.conf", 1)] {
        let site = Site::recorded("ring-3");
        site.write(name, site.read(name).replace('\n', "\r"));
        site.run("route --groups mcast-members.tsv").exits(status).says("bare CR");
    }
}

#[test]
fn the_heading_of_the_groups_file_tells_its_columns() {
    let site = Site::recorded("ring-3");
    site.write(
        GROUPS,
        site.read(GROUPS).lines().map(|row| row.rsplit('\t').join(",") + ",a note").join("\n"),
    );
    assert_routes_as_recorded(&site);
    site.write(GROUPS, "mlid lid");
    site.run("route --groups mcast-members.tsv").exits(0).says("has no member");
}

#[test]
fn odd_descriptions_stay_text_in_generated_files() {
    let mut wiring = torus([3, 3, 1], 1);
    let names = [
        "a \"b\" # lid 9 lmc 3",
        "",
        "x\rnext_seed",
        "guid 0x1 '):",
        "same",
        "same",
        "Größe [1](2) 0x5",
    ];
    for (node, name) in wiring.nodes.iter_mut().step_by(2).zip(names) {
        node.name = name.into();
    }
    let site = Site::of(&wiring);
    site.run("init --torus torus-2QoS.conf --force").exits(0);
    site.run("route --out .").exits(0);
    assert!(
        site.read("opensm-lfts.dump")
            .contains("Lid 1 guid 0x0002c90300000010 ('a \"b\" # lid 9 lmc 3')")
    );
    assert!(!site.read("opensm-lfts.dump").contains('\r'));
    site.run("check --tables .").exits(0);
    site.run("path same 1").exits(2).says("could be same (0x0002c903000000");
}

#[test]
fn every_lid_of_routers_and_dual_port_adapters_is_routed() {
    let wiring =
        Plan { lmc: 2, shuffled: true, ..Plan::torus([3, 3, 1], 4) }.wire(&mut Rng::with_seed(0));
    assert!(
        wiring.hosts().any(|(node, _)| node.kind == "Rt")
            && wiring.hosts().any(|(_, port)| port == 2)
    );
    let site = Site::of(&wiring);
    assert_eq!(site.run("route --out . --json").exits(0).json()["hosts"], 36);
    assert_eq!(site.read("opensm-lfts.dump").matches("portguid").count(), 9 * (9 + 36 * 4));
    site.run("check --tables .").exits(0);
}

#[test]
fn a_fabric_without_lids_can_be_planned_but_gets_no_tables() {
    let mut wiring = torus([3, 3, 1], 1);
    for node in &mut wiring.nodes {
        node.lids.fill(if node.kind == "Switch" { 0 } else { 0xFFFF });
    }
    let site = Site::of(&wiring);
    site.run("init").exits(0).says("torus 3 3 1");
    site.run("path host-0-0-0-0 host-1-1-0-0").exits(0).says("made-up LIDs").says("2 hops");
    site.run("route --out ours").exits(2).says("no unicast LID for sw-0-0-0");
}

#[test]
fn a_malformed_topology_gets_its_line_and_cause() {
    for (from, to, message) in [
        ("Switch\t4", "Swatch\t4", "line 11: a port comes before any Switch"),
        ("Switch\t4", "Switch\tfour", "line 10: \"four\" is not a valid number of ports"),
        ("Switch\t4", "#", "line 11: a port comes before any Switch"),
        (
            "lid 1 lmc 0",
            "lid 49152 lmc 0",
            "line 10: LID 49152 is beyond InfiniBand's 49151 unicast LIDs",
        ),
        ("lid 1 lmc 0", "lid 1 lmc 8", "line 10: LMC 8 is over 7"),
        ("lid 2 lmc 0", "lid 1 lmc 0", "line 20: LID 1 is already in use on line 10"),
        ("[2]\t\"S", "[1]\t\"S", "line 12: port 1 is already listed on line 11"),
        ("[2]\t\"S", "[5]\t\"S", "line 12: there is no port 5"),
        ("\"S-0002c90300000030\"[2]", "\"S-99\"[2]", "line 11: node \"S-99\" is not defined"),
        (
            "\"S-0002c90300000030\"[2]",
            "\"S-0002c90300000030\"[1]",
            "line 11: this cable leads to port 1 of",
        ),
        (
            "switchguid=0x2c90300000020",
            "switchguid=0x2c90300000010",
            "line 20: GUID 0x0002c90300000010 is already",
        ),
    ] {
        let site = Site::recorded("ring-3");
        site.edit(TOPOLOGY, from, to);
        site.run("route").exits(2).says(&format!("fabric.net, {message}"));
    }
    let site = Site::recorded("ring-3");
    site.write(TOPOLOGY, "");
    site.run("route").exits(2).says("has no switch");
    site.write(TOPOLOGY, vec![0; 1 << 20]);
    site.run("route").exits(2).says("line 1: the line is over");
    std::fs::remove_file(site.path(TOPOLOGY)).unwrap();
    site.run("route").exits(2).says("cannot read fabric.net");
}

#[test]
fn more_ports_than_lids_are_refused_at_the_first_too_many() {
    let site = Site::recorded("ring-3");
    site.write(TOPOLOGY, (1..60_000).map(|guid| format!("Switch 8 \"S-{guid:x}\"\n")).join(""));
    site.run("route").exits(2).says("line 49152: the fabric needs more than InfiniBand's 49151");
}

#[test]
fn malformed_groups_get_their_line_and_cause() {
    for (row, message) in [
        ("0xC001", "expected two columns"),
        ("5\t4", "MLID 0x5 is not within"),
        ("0xC001\t99", "no port of the topology has LID 99"),
    ] {
        let site = Site::recorded("ring-3");
        site.edit(GROUPS, "0xC001\t5", row);
        site.run("route --groups mcast-members.tsv")
            .exits(2)
            .says(&format!("{GROUPS}, line 3: {message}"));
    }
}

#[test]
fn no_mangling_of_any_input_causes_a_panic() {
    let rng = &mut Rng::with_seed(0);
    let commands = [
        "route --groups mcast-members.tsv",
        "check --tables .",
        "what-if",
        "init",
        "draw --path 4 9",
    ];
    let files = [
        TOPOLOGY,
        "torus-2QoS.conf",
        GROUPS,
        "opensm-lfts.dump",
        "opensm-sl2vl.dump",
        "opensm.mcfdbs",
    ];
    for name in files.repeat(12) {
        let site = Site::recorded("ring-3");
        let mut bytes = site.read(name).into_bytes();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..bytes.len());
            bytes[at] = *rng.choice(b"0123456789\"[]()# \n\xff").unwrap();
        }
        site.write(name, bytes);
        for ran in commands.map(|command| site.run(command)) {
            assert!(ran.status <= 2, "{ran:#?}");
        }
    }
}
