//! The output of the diagnostic tools as people capture it: in any form, with noise, or cut off.

use std::fs;

use itertools::Itertools;
use serde_json::Value;

use crate::site::{Site, TREE, torus};

const TOPOLOGY: &str = "fabric.net";
const TABLES: &str = "dump_fts.txt";
const TIMEOUT: &str = "src/query_smp.c:199; umad (DR path slid 0; dlid 0; 0,1,9 Attr 0x11:0) bad status 110; Connection timed out\n";
const FAILURE: &str =
    "/usr/sbin/ibroute: iberror: failed: dump tables: linear forwarding table get failed";

/// All that the check finds, apart from the names of the files.
#[track_caller]
fn findings(site: &Site, tables: &str) -> Value {
    let mut found = site.run(&format!("check --json --tables {tables}")).exits(0).json();
    found["table_files"].take();
    found
}

/// The tables of `dump_fts`, switch by switch.
fn each_table(site: &Site) -> Vec<String> {
    site.read(TABLES).split_inclusive("dumped \n").map(String::from).collect()
}

#[test]
fn a_topology_reads_alike_in_every_form() {
    let site = Site::recorded(TREE);
    let (clean, usual, ports) =
        (findings(&site, TABLES), site.read(TOPOLOGY), site.read("ports.txt"));
    let prompts =
        "[root@ufm ~]# ibnetdiscover\n[1]+ Done\nswitch [standalone: master] (config) #\n";
    let list = "Switch\t: 0x0002c90300000010 ports 9 \"leaf0\" enhanced port 0 lid 1 lmc 0\n";
    for form in [
        format!("{prompts}{list}{TIMEOUT}ibwarn: [7] mad_rpc: _do_madrpc failed\n{usual}{prompts}"),
        format!("=~=~= PuTTY log =~=~=\r\n{}", usual.replace('\t', "").replace('\n', "\r\n")),
        format!("{prompts}{TIMEOUT}\x1b[?2004l\r{}", ports.replace("n Node", "n\u{a0}Node")),
        ports.lines().filter(|row| row.starts_with("SW")).sorted().join("\n"),
        format!("{ports}{usual}"),
    ] {
        site.write(TOPOLOGY, form);
        assert_eq!(findings(&site, TABLES), clean);
    }
    site.write(TOPOLOGY, format!("{usual}{TIMEOUT}"));
    site.run("check").exits(0).says("any node that did not answer it is missing");
    site.write(TOPOLOGY, list);
    site.run("check").exits(2).says("without -l");
}

#[test]
fn tables_read_alike_from_any_file_or_folder() {
    let site = Site::recorded(TREE);
    let (clean, tables) = (findings(&site, TABLES), each_table(&site));
    fs::create_dir_all(site.path("site/routes")).unwrap();
    for (index, table) in tables.iter().enumerate() {
        site.write(&format!("site/routes/{index}"), table);
    }
    site.edit("site/routes/1", "19 valid lids dumped ", FAILURE);
    site.write("site/routes/of-a-host", "ibroute: iberror: failed: dump tables: not a switch\n");
    site.write("site/routes/other-subnet", tables[0].replace("guid 0x0002", "guid 0x0003"));
    site.write("site/routes/packed.gz", [0x1f; 100_000]);
    let session = tables
        .iter()
        .map(|table| format!("[root@ufm ~]# ibroute\n{FAILURE}\n\x1b[?2004l\r{table}"))
        .join(TIMEOUT);
    let session = session.replace("0x0007 00", "0x0007 0ibwarn: [7] mad_rpc: _do_madrpc failed\n0");
    let session =
        session.replace("0x0009 ", "ibdebug: [7] dump_unicast_tables: Switch top\n0x0009 ");
    site.write(
        "session",
        session + "\n*** WARNING ***: this command has been replaced by dump_fts\n",
    );
    site.write(
        "brief",
        site.read(TABLES).lines().map(|it| it.split(" : ").next().unwrap()).join("\n"),
    );

    site.write("typed-ahead", format!("$ ibwarn: [7] mad_rpc: failed\n{}", tables.concat()));

    let each = (0..5).map(|index| format!("site/routes/{index}")).join(" ");
    for tables in
        ["opensm.fdbs", "session", "typed-ahead", "brief", "site/routes", "site", &each, "."]
    {
        assert_eq!(findings(&site, tables), clean, "{tables}");
    }
    site.run("check --tables site").says("not in the topology: 0x0003c903");
    site.run("check --tables ports.txt").exits(2).says("no unicast forwarding table in ports.txt");
    site.run("check --tables absent").exits(2).says("cannot read absent");
    site.edit("brief", "0x0006 001", "0x0006 002");
    site.run("check --tables .").exits(2).says("one moment only");
}

#[test]
fn multicast_tables_are_read_as_marks_and_as_masks() {
    let site = Site::recorded(TREE);
    let (marks, masks) = ("dump_fts-M.txt", "dump_fts-M-n.txt");
    for (name, from, to) in [(marks, "x x x x    ", "x x x x   x"), (masks, " 001e", " 005e")] {
        let check = format!("check --tables {TABLES} {name}");
        assert_eq!(site.run(&check).exits(0).stderr, "");
        site.edit(name, from, to);
        site.run(&check).exits(0).says("U1:6, which has no cable");
    }
}

#[test]
fn a_dump_that_is_cut_anywhere_is_never_a_broken_fabric() {
    let site = Site::recorded(TREE);
    for (name, tables) in
        [(TOPOLOGY, TABLES), ("ports.txt", TABLES), (TABLES, "cut"), ("opensm.fdbs", "cut")]
    {
        let (whole, topology) = (site.read(name), site.read(TOPOLOGY));
        let mut verdicts = 0;
        for length in (whole.len() / 4..whole.len()).step_by(whole.len() / 23) {
            site.write(if tables == "cut" { "cut" } else { TOPOLOGY }, &whole[..length]);
            let ran = site.run(&format!("check --tables {tables}"));
            if ran.status == 0 {
                verdicts += 1;
                ran.says("All 72 ordered pairs");
            } else {
                ran.exits(2).says("incomplete");
            }
        }
        assert!(verdicts < 4, "{name}");
        site.write(TOPOLOGY, topology);
    }
}

#[test]
fn a_damaged_table_is_named_and_its_routes_are_left_unchecked() {
    let site = Site::recorded(TREE);
    let tables = each_table(&site);
    let (first, rest) = (&tables[0], tables[1..].concat());
    let start = &first[..first.find("0x000c").unwrap()];
    let failed = "SubnGet(LFT) failed on switch 'spine0' DR path 0,1 Node GUID 0x2c90300000040 SMA LID 4; MAD status 0x0 AM 0x0\n";
    for (damaged, flaw) in [
        (String::new(), "there is no table for MF0;spine0"),
        (start.into(), "line 1: the table of MF0;spine0:MQM8700/U1 breaks off after LID 11"),
        (format!("{start}0x000c 00\n"), "breaks off after LID 11"),
        (format!("{start}17 valid lids dumped\n"), "has only 10 of its 17 entries"),
        (format!("{start}0x0006 003\n"), "has LID 6 more than once"),
        (format!("{failed}{}", first.replace(" 003 ", " 002 ")), "did not answer every query"),
    ] {
        site.write(TABLES, damaged + &rest);
        let found = site.run("check --tables dump_fts.txt --json").exits(2).says(flaw).json();
        assert!(found["unreachable"] == 0 && found["unchecked"] != 0, "{found:#}");
        site.run("path node0 node6 --tables dump_fts.txt").exits(2).says("incomplete");
    }
    // What is there can still prove a fault.
    site.write(TABLES, rest.replacen("0x000e 003", "0x000e 001", 1));
    site.run("check --tables dump_fts.txt").exits(1).says("incomplete").says("delivered wrongly");
    site.write(TABLES, tables.concat().replacen("17 valid lids dumped", "", 1));
    site.run("check --tables dump_fts.txt").exits(0).says("incomplete").says("All 72");
}

#[test]
fn lanes_and_path_sls_that_are_cut_off_are_incomplete() {
    for (name, lines) in [("path-sl.tsv", 2), ("path-sl.tsv", 12), ("opensm-sl2vl.dump", 60)] {
        let site = Site::recorded("ring-3");
        site.write(name, site.read(name).lines().dropping_back(lines).join("\n"));
        site.run("check --tables .").exits(2).says(&format!("{name} is incomplete"));
    }
}

#[test]
fn the_lid_that_the_tools_leave_out_is_no_fault() {
    let site = Site::of(&torus([4, 4, 1], 3));
    site.run("route --out .").exits(0);
    let tables = site.read("opensm-lfts.dump").replace("):\n", "):\n  Lid  Out   Destination\n");
    site.write(TABLES, tables.lines().filter(|it| !it.starts_with("0x0040")).join("\n"));
    let ran = site.run("check --json --tables dump_fts.txt opensm-sl2vl.dump path-sl.tsv");
    assert_eq!(ran.exits(0).says("a multiple of 64").json()["unchecked"], 47);
}

#[test]
fn a_host_that_only_the_tables_have_is_pointed_out() {
    let site = Site::recorded(TREE);
    let ports = site.read("ports.txt");
    site.write(TOPOLOGY, ports.lines().filter(|row| !row.contains("node8")).join("\n"));
    site.run("check --tables dump_fts.txt").exits(0).says("ports of 1 LID in the tables: 14");
}

#[test]
fn ports_and_lids_that_have_changed_are_pointed_out() {
    let site = Site::recorded(TREE);
    site.edit(TABLES, "portguid 0x0002c90300000061", "portguid 0x0002c90300000071");
    site.run("check --tables dump_fts.txt").says("not of the same moment");
    site.edit(TOPOLOGY, "# lid 14 lmc 0", "# lid 65535 lmc 0");
    site.run("check --tables dump_fts.txt").exits(1).says("out of reach: node8");
}
