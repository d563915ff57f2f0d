//! `spinwire selftest`, between devices of the software adapter.

#[path = "support/soft_mlx5.rs"]
mod soft_mlx5;
mod support;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::Value;
use soft_mlx5::Card;
use support::command::{Ended, KEY, listen, run, spinwire};

fn on(cards: &[Card]) -> Command {
    let mut command = spinwire("selftest --peer-timeout 60s");
    command.env("SPINWIRE_IDLE", "park").env_remove("SPINWIRE_MULTICAST_TTL");
    command.args(cards.iter().flat_map(|card| ["--device", &card.name]));
    command
}

/// Runs both ends, which must agree on the verdict, and gives the connector's end and its report.
fn between(listener: &mut Command, connector: &mut Command, words: &str) -> (Ended, Value) {
    let (folder, (listener, address)) = (tempfile::tempdir().unwrap(), listen(listener));
    connector.current_dir(&folder).args(["--connect", &address]).args(words.split(' '));
    let ended = run(connector);
    assert_eq!(listener.end().code, ended.code, "{}", ended.errors);
    let report = fs::read_to_string(folder.path().join("spinwire-selftest.json")).unwrap();
    assert!(!report.contains(KEY));
    (ended, serde_json::from_str(&report).unwrap())
}

/// What the step has shown on each data path, all with this status.
#[track_caller]
fn found(report: &Value, name: &str, status: &str) -> Vec<String> {
    let steps = report["steps"].as_array().unwrap().iter().filter(|step| step["name"] == name);
    let found = steps.map(|step| {
        assert_eq!(step["status"], status, "{name}: {}", step["found"]);
        step["found"].as_str().unwrap().into()
    });
    Some(Vec::from_iter(found)).filter(|found| !found.is_empty()).expect(name)
}

#[test]
#[ignore = "needs the software adapter: tests/lab/run"]
fn two_hosts_with_two_ports_pass_and_are_described() {
    let hosts = [(); 2].map(|()| [(); 2].map(|()| Card::add("link=roce")));
    let steps = ["inline", "not-inline", "chunks", "rails", "multicast", "latency"];
    let words = format!("--duration 5ms --only {}", steps.join(","));
    let (ended, report) = between(&mut on(&hosts[0]), &mut on(&hosts[1]), &words);
    for step in steps {
        found(&report, step, "ok");
    }
    found(&report, "path", "skip");
    assert!(ended.text().contains(" 1 skip, 0 fail; the report is in spinwire-selftest.json"));
    assert!(hosts.iter().flatten().all(|card| card.get("sent") > 0));
    assert_eq!(report["complete"], true);
    let measured = report["steps"].as_array().unwrap().last().unwrap();
    let median = measured["connector"]["output"]["p50_ns"].as_f64().unwrap();
    assert_eq!(measured["figure"], median);
    assert_eq!(report["steps"][1]["connector"]["output"]["verify"], true);
    for (end, cards) in ["listener", "connector"].into_iter().zip(&hosts) {
        assert!(report[end]["settings"]["device"].as_str().unwrap().starts_with(&cards[0].name));
        assert!(report[end]["doctor"]["output"]["checks"].is_array());
    }
}

#[test]
#[ignore = "needs the software adapter: tests/lab/run"]
fn it_goes_on_past_a_failure_and_a_hang_and_gives_the_others_the_paths_level() {
    let (cards, folder) =
        ([Card::add("lid=901"), Card::add("lid=902")], tempfile::tempdir().unwrap());
    let (table, stuck) = (folder.path().join("paths"), folder.path().join("ucx_perftest"));
    fs::write(&table, "901 902 5\n902 901 5\n").unwrap();
    fs::write(&stuck, "#!/bin/sh\necho \"level $UCX_IB_SL\"; exec sleep 600\n").unwrap();
    fs::set_permissions(&stuck, fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", folder.path().display(), std::env::var("PATH").unwrap());
    let [mut listener, mut connector] = [on(&cards[..1]), on(&cards[1..])];
    for end in [&mut listener, &mut connector] {
        end.env("PATH", &path).env("SPINWIRE_PATH_TABLE", &table);
        end.env("SPINWIRE_READ_QUEUE_PAIRS", "0");
    }
    let words = "--duration 1ms --step-timeout 15s --only read,rails,latency-ucx,rate";
    let (ended, report) = between(&mut listener, &mut connector, words);
    assert_eq!(ended.code, Some(1));
    assert_eq!(found(&report, "path", "ok"), ["service level 5, from path_table"]);
    assert!(found(&report, "read", "fail")[0].ends_with("transfers_read is 0"));
    found(&report, "rails", "skip");
    assert!(found(&report, "latency-ucx", "fail")[0].ends_with("its time was up: level 5"));
    found(&report, "rate", "ok");
}

#[test]
fn a_host_without_the_port_gets_a_report_that_says_so() {
    let end = || spinwire("selftest --device absent_0");
    let (ended, report) = between(&mut end(), &mut end(), "--only INLINE");
    assert_eq!((ended.code, &report["complete"]), (Some(1), &Value::Bool(true)));
    for step in ["path", "inline"] {
        assert!(found(&report, step, "fail")[0].contains("error: "), "{}", report["steps"]);
    }
}

#[test]
fn wrong_usage_is_refused_before_any_contact() {
    for (words, complaint) in [
        ("--only inlin", "inline"),
        ("--link udp", "verbs alone"),
        ("--duration 40s", "twice --duration"),
        ("--report /dev/null/report", "cannot write /dev/null/report"),
    ] {
        run(&mut spinwire(&format!("selftest --connect 127.0.0.1:0 {words}")))
            .assert_fails(2, complaint);
    }
}
