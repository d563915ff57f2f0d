//! `spinwire perf` between real processes. Nothing here depends on how fast they are.

mod compare;
mod fanout;
mod load;
mod results;
#[path = "../support/mod.rs"]
mod support;

use std::sync::{Mutex, MutexGuard, PoisonError};

use serde_json::Value;
use support::command::{Running, listen, program, run, spinwire, start};
use support::until;

/// Each benchmark spins on two cores.
fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

fn perf(arguments: &str) -> Value {
    run(&mut spinwire(&format!("perf {arguments} --duration 10ms --json"))).json()
}

#[track_caller]
fn assert_positive(report: &Value, key: &str) {
    assert!(report[key].as_f64().is_some_and(|value| value > 0.0), "{key} in {report}");
}

#[test]
fn every_workload_reports_its_keys_on_every_link_and_api() {
    let _turn = alone();
    for (link, api) in [("shm", "am"), ("shm", "tag"), ("udp", "am"), ("udp", "tag")] {
        for (workload, size, key) in [
            ("latency", 8, "mean_ns"),
            ("latency --size 100k", 100 << 10, "p50_ns"),
            ("rate --size 0", 0, "messages_per_s"),
            ("rate --batch 64 --size 13", 13, "messages_per_s"),
            ("rate --lone", 8, "messages_per_s"),
            ("bandwidth", 1 << 20, "bytes_per_s"),
            ("load --rate 5k --burst 5 --size 40k", 40 << 10, "p999_ns"),
            ("incast --ranks 3", 8, "messages_per_s"),
            ("alltoall --ranks 3 --threads 2 --size 40k", 40 << 10, "bytes_per_s"),
            ("first", 8, "p50_ns"),
            ("cold --silence 2ms --keep-warm --evict 64k --size 2k", 2 << 10, "p50_ns"),
        ] {
            let report = perf(&format!("{workload} --link {link} --api {api}"));
            assert!(
                report["link"] == link && report["api"] == api && report["size"] == size,
                "{report}"
            );
            assert_positive(&report, key);
        }
    }
}

#[test]
fn accesses_and_shared_messages_are_timed_and_take_the_way_that_they_name() {
    let _turn = alone();
    for (workload, link, counter) in [
        ("put", "shm", "accesses_mapped"),
        ("get --size 1M", "shm", "accesses_mapped"),
        ("atomic --registered", "shm", "accesses_sent"),
        ("put --registered --size 1M", "shm", "accesses_sent"),
        ("get --size 3", "udp", "accesses_sent"),
        ("atomic", "udp", "accesses_sent"),
        ("latency --shared --size 4M", "shm", "messages_lent"),
        ("latency --shared --size 100k", "udp", "transfers_pipelined"),
    ] {
        let report = perf(&format!("{workload} --link {link}"));
        assert_positive(&report, "p50_ns");
        assert!(report.to_string().contains(counter), "{report}");
    }
}

#[test]
fn latency_shows_rising_percentiles_and_a_histogram() {
    let _turn = alone();
    let report = perf("latency --idle-peer");
    assert_eq!(report["link"], "shm");
    assert_positive(&report, "samples");
    assert!(
        ["p50_ns", "p99_ns", "p999_ns", "max_ns"]
            .map(|key| report[key].as_u64().unwrap())
            .is_sorted()
    );
    let text = run(&mut spinwire("perf latency --duration 10ms")).text();
    assert!(text.contains("p99.9") && text.contains("%  #"), "{text}");
}

#[test]
fn waiting_messages_are_matched_and_weighed() {
    let _turn = alone();
    for link in ["shm", "udp"] {
        let report = perf(&format!("match --depth 2000 --link {link}"));
        assert_eq!(report["depth"], 2000);
        assert_positive(&report, "ns_per_match");
        let mut capped = spinwire(&format!("perf unexpected --depth 3000 --json --link {link}"));
        assert_positive(&run(capped.env("SPINWIRE_UNEXPECTED_BYTES", "1MiB")).json(), "held_bytes");
    }
    let mut too_deep = spinwire("perf match --depth 2000");
    run(too_deep.env("SPINWIRE_UNEXPECTED_MESSAGES", "100")).assert_fails(1, "unexpected_messages");
}

#[test]
fn each_floor_runs_beside_its_workload() {
    let _turn = alone();
    for (arguments, name, key) in [
        ("latency", "cache-line-ring", "p50_ns"),
        ("handoff", "cache-line-ring", "p50_ns"),
        ("first", "cache-line-ring", "p50_ns"),
        ("cold --silence 2ms --link udp", "polled-sockets", "p50_ns"),
        ("rate", "packed-ring", "messages_per_s"),
        ("latency --link udp", "polled-sockets", "p50_ns"),
        ("bandwidth --link udp", "offloaded-sockets", "bytes_per_s"),
    ] {
        let floor = &perf(&format!("{arguments} --floor"))["floor"];
        assert_eq!(floor["name"], name);
        assert_positive(floor, key);
        assert_positive(&floor["rounds"][0], "figure");
    }
}

#[test]
fn each_cold_sample_follows_a_whole_silence() {
    let _turn = alone();
    let report = run(&mut spinwire("perf cold --silence 40ms --duration 100ms --json")).json();
    assert!((1..=3).contains(&report["samples"].as_u64().unwrap()), "{report}");
    assert!(report["silence_ns"] == 40_000_000 && report["page_faults"].is_u64(), "{report}");
}

#[test]
fn a_group_counts_every_pair_of_its_ranks() {
    let _turn = alone();
    for (workload, pairs) in [("incast --ranks 8", 7), ("alltoall --ranks 5", 20)] {
        let messages = perf(workload)["messages"].as_u64().unwrap();
        assert!(messages > 0 && messages.is_multiple_of(pairs), "{workload}: {messages}");
    }
}

#[test]
fn a_sweep_covers_every_power_of_two() {
    let _turn = alone();
    let report =
        run(&mut spinwire("perf bandwidth --api tag --sweep --duration 1ms --json")).json();
    let rows = report["sweep"].as_array().unwrap();
    assert!(rows.iter().map(|row| row["size"].as_u64().unwrap()).eq((0..=26).map(|bit| 1 << bit)));
    rows.iter().for_each(|row| assert_positive(row, "bytes_per_s"));
}

#[test]
fn the_connector_chooses_the_work_and_reports() {
    let _turn = alone();
    let (listener, address) = listen(&mut spinwire("perf latency"));
    let report = perf(&format!("rate --size 64 --link udp --connect {address}"));
    assert!(report["link"] == "udp" && report["size"] == 64, "{report}");
    assert_positive(&report, "messages_per_s");
    assert_eq!(report["other_end"]["host"]["kernel"], report["host"]["kernel"]);
    assert_eq!(listener.end().text(), "");
}

#[test]
fn it_finishes_on_one_core_with_a_warning_and_no_key() {
    let _turn = alone();
    let mut command = program("taskset");
    command.args(["-c", &spinwire::allowed_cores()[0].to_string(), env!("CARGO_BIN_EXE_spinwire")]);
    command.args(["perf", "latency", "--duration", "10ms", "--floor", "--json"]);
    let ended = run(command.env_remove("SPINWIRE_KEY").env("SPINWIRE_KEY_FILE", "/dev/null/key"));
    assert!(ended.errors.contains("only one core"), "{}", ended.errors);
    assert_positive(&ended.json(), "samples");
}

#[test]
fn wrong_usage_is_refused_with_the_remedy() {
    for (arguments, words) in [
        ("latency --size big", "such as 8, 4k or 1MiB"),
        ("latency --size 2GiB", "at most 1GiB"),
        ("latency --duration 2", "with its unit"),
        ("latency --cores 1", "two core numbers"),
        ("latency --cores 0,99999", "choose --cores from"),
        ("latency --peer-timeout 1ns", "--peer-timeout cannot be"),
        ("latency --config /dev/null/spinwire.toml", "cannot read the settings file"),
        ("latency --connect 127.0.0.1", "host:port"),
        ("latency --floor --size 64", "no floor"),
        ("rate --batch 0", "from 1 to 4096"),
        ("rate --batch 2 --lone", "leave out --lone or --batch"),
        ("load --rate 0", "from 1 to 1000M"),
        ("load --rate fast", "such as 5000, 250k"),
        ("load --size 2MiB", "at most 1MiB"),
        ("incast --ranks 1", "from 2 to 64"),
        ("handoff --size 64", "leave out --size"),
        ("cold --silence 1h", "at most 10min"),
        ("rate --hdr-log /dev/null", "leave out --hdr-log"),
        ("latency --report /dev/null/page.html", "its folder does not exist"),
        ("show a.json --report b.json", "would not be JSON"),
        ("match --api am", "only tagged messages"),
    ] {
        run(&mut spinwire(&format!("perf {arguments}"))).assert_fails(2, words);
    }
}

/// The second process of a benchmark, once it is serving the first.
fn child_of(parent: &Running) -> rustix::process::Pid {
    let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
    let is_child = |id: &i32| {
        read(format!("/proc/{id}/status")).contains(&format!("PPid:\t{}\n", parent.child.id()))
            && read(format!("/proc/{id}/maps")).contains("spinwire-floor")
    };
    let mut found = None;
    until(|| {
        let names = std::fs::read_dir("/proc").unwrap().map(|entry| entry.unwrap().file_name());
        found = names.filter_map(|name| name.to_str()?.parse().ok()).find(is_child);
        found.is_some()
            && read(format!("/proc/{}/maps", parent.child.id())).contains("spinwire-floor")
    });
    rustix::process::Pid::from_raw(found.unwrap()).unwrap()
}

#[test]
fn neither_process_outlives_the_other() {
    let _turn = alone();
    let endless = || start(&mut spinwire("perf rate --duration 1h --peer-timeout 5s"));
    let parent = endless();
    rustix::process::kill_process(child_of(&parent), rustix::process::Signal::KILL).unwrap();
    parent.end().assert_fails(1, "error");

    // The child must not wait out its peer timeout.
    let mut parent = start(&mut spinwire("perf rate --duration 1h --peer-timeout 1h --link udp"));
    let child = child_of(&parent).as_raw_nonzero();
    parent.child.kill().unwrap();
    until(|| std::fs::read(format!("/proc/{child}/cmdline")).unwrap_or_default().is_empty());
}
