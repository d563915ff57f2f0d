//! The commands over verbs, from one Soft-RoCE device to the other.

mod support;

use std::io::Write;

use support::command::{
    Running, listen, numbered_lines, program, run, spinwire, start, under_memlock,
};
use support::pattern;

/// A listener on rxe0, and its connector on rxe1.
fn across(command: &str, connector_flags: &str) -> (Running, Running) {
    let words = format!("{command} --link verbs --peer-timeout 60s --device");
    let (listener, address) = listen(&mut spinwire(&format!("{words} rxe0")));
    (listener, start(&mut spinwire(&format!("{words} rxe1 --connect {address} {connector_flags}"))))
}

#[test]
#[ignore = "needs Soft-RoCE: tests/lab/run"]
fn pipe_carries_a_file_intact() {
    let (listener, mut connector) = across("pipe", "");
    let mut input = connector.child.stdin.take().unwrap();
    std::thread::spawn(move || input.write_all(&pattern(1, 3_000_001)));
    assert!(listener.end().bytes() == pattern(1, 3_000_001));
    assert_eq!(connector.end().text(), "");
}

#[test]
#[ignore = "needs Soft-RoCE: tests/lab/run"]
fn perf_latency_prints_its_histogram() {
    let (listener, connector) = across("perf latency", "--duration 300ms");
    let report = connector.end().text();
    assert!(["verbs", "p99.9", "%  #"].iter().all(|part| report.contains(part)), "{report}");
    assert_eq!(listener.end().code, Some(0));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/lab/run"]
fn doctor_opens_the_ports_and_finds_too_little_locked_memory_for_them() {
    let ended = run(&mut under_memlock(64, &spinwire("doctor --link verbs --timeout 100s")));
    let report = String::from_utf8(ended.output).unwrap();
    for line in [
        "ok    rdma_ports: rxe0:1 (RoCE, ",
        "is active, and opens",
        "ok    rdma_gids: rxe0:1 sends from GID 1 (192.0.2.1, RoCE v2)",
        "ok    mtu: veth0 takes 4200",
        "fail  locked_memory: the limit is 64KiB, and a worker locks 24.4 MiB",
        "fail  start_up: ",
    ] {
        assert!(report.contains(line), "{report}");
    }
    assert_eq!(ended.code, Some(1));
}

/// A refused copy would be a warning.
#[test]
#[ignore = "needs the lab's kernel, which has Yama: tests/lab/run"]
fn the_ranks_of_a_job_copy_directly_under_yama() {
    let job = r#": "${SOFT_ROCE_LAB:?}"; scope=/proc/sys/kernel/yama/ptrace_scope
        trap "echo $(cat $scope) >$scope" EXIT; echo 1 >$scope
        setpriv --bounding-set -sys_ptrace "$0" run -n 2 -- \
            "$0" ping --link shm --size 1MiB --peer-timeout 60s --join-timeout 100s"#;
    let ended = run(program("sh").args(["-ec", job, env!("CARGO_BIN_EXE_spinwire")]));
    assert_eq!((ended.code, &*ended.errors), (Some(0), ""));
}

#[test]
#[ignore = "needs Soft-RoCE: tests/lab/run"]
fn pub_reaches_two_subscribers_by_ud_multicast() {
    let on = |words: &str| {
        let mut command =
            spinwire(&format!("{words} 239.1.2.3:7500 --link verbs --peer-timeout 60s"));
        start(command.env_remove("SPINWIRE_MULTICAST_TTL"))
    };
    let input = numbered_lines(1..=500);
    let subscribers = [on("sub --device rxe1"), on("sub --device rxe1")];
    let mut publisher = on("pub --wait-for 2 --history 256k --device rxe0");
    publisher.feed(input.clone().into());
    subscribers.into_iter().for_each(|subscriber| assert!(subscriber.end().text() == input));
    publisher.end().bytes();
}
