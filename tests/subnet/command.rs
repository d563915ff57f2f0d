//! `spinwire path`.

use std::fs;

use serde_json::json;
use tempfile::NamedTempFile;

use crate::subnet::{Subnet, TORUS, compile_guest, recorded_levels, table_of};
use crate::support::command::{Ended, run, spinwire, start};

#[test]
#[ignore = "needs opensm, ibsim-utils and libumad2sim0"]
fn every_host_is_told_the_recorded_path_and_a_service_id_picks_the_level() {
    let (subnet, levels) = (Subnet::start(TORUS), recorded_levels(TORUS));
    for (index, from) in subnet.hosts.iter().enumerate() {
        let to = &subnet.hosts[index * 7 % subnet.hosts.len()];
        let (asked, level) = match index % 3 {
            0 => (format!("--to-lid {}", to.lid), 0),
            1 => (format!("--to-gid {} --service-id 2", to.gid()), 0),
            _ => (format!("--to-lid {:#x} --service-id 1 --device ibsim0:1", to.lid), 8),
        };
        let expected = json!({
            "slid": from.lid, "dlid": to.lid, "sl": levels[&(from.lid, to.lid)] + level,
            "mtu": 2048, "pkey": 0xffff, "gigabits_per_s": 100.0, "source": "libibumad",
        });
        assert_eq!(subnet.path(from, &format!("{asked} --json")).json(), expected);
    }
    let from = &subnet.hosts[1];
    subnet.path(from, "--to-lid 999").assert_fails(1, "LID 999: the subnet administrator knows no");
    subnet.path(from, "--to-lid 1 --device ibsim7").assert_fails(1, "port named \"ibsim7\"");
}

#[test]
#[ignore = "needs opensm, ibsim-utils and libumad2sim0"]
fn a_query_fails_in_time_without_a_manager_and_outlasts_its_restart() {
    let mut subnet = Subnet::start("ring-3");
    subnet.kill_manager();
    let (from, to) = (&subnet.hosts[1], subnet.hosts[4].lid.to_string());
    let level = recorded_levels("ring-3")[&(from.lid, subnet.hosts[4].lid)];
    subnet.path(from, &format!("--to-lid {to} --timeout 300ms")).assert_fails(1, "does not answer");
    let mut command = subnet.command(from, env!("CARGO_BIN_EXE_spinwire"));
    let asking = start(command.args(["path", "--json", "--timeout", "60s", "--to-lid", &to]));
    subnet.start_manager(8, &[]);
    assert_eq!(asking.end().json()["sl"], level + 8);
}

#[test]
#[ignore = "needs opensm, ibsim-utils and libumad2sim0"]
fn a_path_is_in_the_full_membership_and_between_the_chosen_lids() {
    let subnet = Subnet::start_with("ring-3", |folder| {
        // With no rule for the default partition, all but the manager are limited members of it.
        fs::write(folder.join("partitions.conf"), "job=0x12 : ALL=full ;\n").unwrap();
        fs::write(folder.join("opensm.args"), "--lmc 2").unwrap();
    });
    let ask = |bits: &str| {
        let mut command = subnet.command(&subnet.hosts[1], env!("CARGO_BIN_EXE_spinwire"));
        command.args(["path", "--json", "--to-gid", &subnet.hosts[4].gid().to_string()]);
        run(command.env("SPINWIRE_SOURCE_PATH_BITS", bits))
    };
    let [first, fourth] = ["0", "3"].map(|bits| ask(bits).json());
    assert_eq!([&first["pkey"], &fourth["pkey"]], [0x8012; 2]);
    for end in ["slid", "dlid"] {
        assert_eq!(fourth[end], first[end].as_u64().unwrap() + 3);
    }
    ask("4").assert_fails(1, "does not fit the LMC");
}

#[test]
#[ignore = "needs opensm, ibsim-utils, libumad2sim0 and librdmacm-dev"]
fn a_guest_asks_with_a_global_route_or_else_through_rdma_cm_one_query_at_a_time() {
    let subnet = Subnet::start("ring-3");
    compile_guest(subnet.folder.path());
    let ask = |sends: &str| {
        let mut command = subnet.command(&subnet.hosts[1], "sh");
        command.args(["-c", r#"LD_PRELOAD=$PWD/librdmacm.so.1:$LD_PRELOAD exec "$@""#, "sh"]);
        command.args([env!("CARGO_BIN_EXE_spinwire"), "path", "--json", "--timeout", "60s"]);
        command.args(["--to-gid", &subnet.hosts[4].gid().to_string()]);
        // Slower than any one try waits.
        let path = run(command.env("GUEST_SENDS", sends).env("GUEST_DELAY_MS", "2500")).json();
        (path["source"].clone(), path["dlid"].clone())
    };
    assert_eq!(ask("global"), (json!("libibumad"), json!(subnet.hosts[4].lid)));
    assert_eq!(ask("none"), (json!("rdma_cm"), json!(80)));
    let queries = fs::read_to_string(subnet.folder.path().join("queries")).unwrap();
    assert!("1 80000\n1 80000\n1 80000\n1 20000\n".starts_with(&queries), "{queries}");
}

fn look_up(table: impl AsRef<[u8]>) -> Ended {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, table).unwrap();
    run(spinwire("path --from-lid 7 --to-lid 9 --path-table").arg(file.path()))
}

#[test]
fn a_table_gives_what_was_recorded() {
    let ((from, to), level) = recorded_levels(TORUS).into_iter().find(|it| it.1 == 3).unwrap();
    let mut command = spinwire(&format!("path --from-lid {from} --to-lid {to} --json"));
    let expected = json!({
        "slid": from, "dlid": to, "sl": level,
        "mtu": null, "pkey": null, "gigabits_per_s": null, "source": "path_table",
    });
    assert_eq!(run(command.env("SPINWIRE_PATH_TABLE", table_of(TORUS))).json(), expected);
}

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let utf16 = "\u{feff}slid\tdlid\tsl\r\n7\t9\t3\r\n".encode_utf16().flat_map(u16::to_le_bytes);
    for table in [
        &b"7 9 3"[..],
        b"\xef\xbb\xbfSLID,DLID,SL\r\n\r\n,,\r\n\"7\",\"9\",\"3\"\r\n9,7,1\r\n",
        b"# from the old manager\n  0x7;0X09;3  # across the dateline\n7;9;3\n",
        b"sl\thost\tdlid\tslid\n3\tn7\t9\t7\n1\tn9\t7\t9\n",
        &utf16.collect::<Vec<_>>(),
    ] {
        assert_eq!(look_up(table).text(), "LID 7 to LID 9: SL 3 (path_table)\n");
    }
}

#[test]
fn a_table_that_is_wrong_or_lacks_the_path_says_where() {
    for (table, code, words) in [
        ("7 8 3\n", 1, "no row from LID 7 to it"),
        ("8 9 3\n", 2, "no row from LID 7;"),
        ("", 2, "no row from LID 7;"),
        ("7 9 3\n7 8 16\n", 2, "line 2: \"16\" is not an SL"),
        ("7 9 3\n8 0 1\n", 2, "line 2: \"0\" is not a LID"),
        ("7 9 3\n\n7 9 2\n", 2, "line 3: an earlier row gives another SL"),
        ("7 9 3\n7 8", 2, "line 2: \"7 8\" is not a row of 3 cells"),
        ("1,007 9 3\n", 2, "line 1: \"1,007 9 3\" is not a row of 3 cells"),
    ] {
        look_up(table).assert_fails(code, words);
    }
    run(&mut spinwire("path --from-lid 7 --to-lid 9 --path-table /absent"))
        .assert_fails(2, "/absent");
}

#[test]
fn wrong_usage_and_a_missing_port_are_told_apart() {
    for (arguments, code, words) in [
        ("", 2, "--to-lid"),
        ("--to-lid 0", 2, "from 1 to 49151"),
        ("--to-lid 0xc000", 2, "from 1 to 49151"),
        ("--to-lid 1 --from-lid 2", 2, "--from-lid needs --path-table"),
        ("--to-lid 1 --service-id gold", 2, "--service-id cannot be"),
        ("--to-lid 1 --device absent0", 1, "no active InfiniBand port named \"absent0\""),
    ] {
        run(&mut spinwire(&format!("path {arguments}"))).assert_fails(code, words);
    }
}
