//! `spinwire ping` on one host.

use rustix::process::{Signal, getpid, kill_process};
use serde_json::json;

use crate::support::command::{Ended, run, spinwire};
use crate::{SPINWIRE, bad_report, shell_ranks};

#[test]
fn every_ordered_pair_passes_on_each_link() {
    for (ranks, link, size) in [(2, "udp", "1"), (5, "udp", "100k"), (12, "shm", "8k")] {
        let flags = format!("ping --json --peer-timeout 60s --link {link} --size {size}");
        let report =
            run(spinwire(&format!("run -n {ranks} --")).arg(SPINWIRE).args(flags.split(' ')))
                .json();
        assert_eq!([&report["ranks"], &report["pairs_ok"]], [ranks, ranks * (ranks - 1)]);
        assert_eq!(report["pairs_encrypted"], if link == "udp" { ranks * (ranks - 1) } else { 0 });
        let slowest = report["slowest"].as_array().unwrap();
        let times = slowest.iter().map(|pair| pair["round_trip_ns"].as_u64().unwrap());
        assert!(times.rev().is_sorted() && slowest[0]["link"] == link, "{report}");
        assert_eq!(slowest[0]["encrypted"], link == "udp");
    }
}

#[test]
fn calls_that_take_all_the_room_for_copies_are_still_echoed() {
    let mut job = shell_ranks("-n 5", r#""$0" ping --json --peer-timeout 30s --size 1MiB"#);
    assert_eq!(run(job.env("SPINWIRE_COPY_BYTES", "64KiB")).json()["pairs_ok"], 20);
}

#[test]
fn the_text_names_hosts_and_alone_it_suggests_a_launcher() {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let text = run(&mut shell_ranks("-n 2", r#""$0" ping"#)).text();
    assert!(text.starts_with("2 ranks on 1 host: 2 of 2 ordered pairs ok\n"), "{text}");
    assert!(text.contains("Encrypted: 0 of those 2\n"), "{text}");
    assert!(text.contains(&format!("rank 0 on {0} and rank 1 on {0}", host.trim())), "{text}");
    assert!(run(&mut spinwire("ping")).text().contains("spinwire run -n"));
    let alone = run(&mut spinwire("ping --json")).json();
    assert_eq!([&alone["ranks"], &alone["pairs_ok"]], [1, 0]);
}

#[test]
fn a_pair_that_fails_is_reported_with_its_cause_even_if_it_holds_rank_0() {
    let script = r#"set -- shm auto udp auto; shift $PMI_RANK; "$0" ping --json --peer-timeout 60s --link $1"#;
    let report = bad_report(&run(&mut shell_ranks("-n 4", script)));
    assert_eq!([&report["pairs_ok"], &report["pairs_failed"]], [10, 2], "{report}");
    let failed = &report["failed"][0];
    assert_eq!([&failed["from"], &failed["to"]], [0, 2]);
    assert!(failed["error"].as_str().unwrap().contains("no usable link in common"), "{failed}");
}

#[test]
fn a_rank_that_never_starts_is_listed_by_the_lowest_that_did() {
    // The launcher, as if busy, takes longer than that timeout to answer at all.
    let script = r#"[ $PMI_RANK != 0 ] || exec sleep 600
        kill -STOP $PPID; (sleep 0.3; kill -CONT $PPID) & "$0" ping --json --join-timeout 20ms"#;
    let ended = run(&mut shell_ranks("-n 2", script));
    ended.assert_fails(1, "rank 0 of 2 did not join the job within 20ms");
    let report = bad_report(&ended);
    assert_eq!((&report["missing"], &report["pairs_ok"]), (&json!([0]), &json!(0)));
}

/// Pings in a job whose last rank is the current test, playing `part`.
fn ping_beside(part: &str, ranks: usize, flags: &str) -> Ended {
    let script = format!(
        r#"[ $((PMI_RANK + 1)) = {ranks} ] || exec "$0" ping --json {flags}; exec "$1" --exact "$2" >&2"#
    );
    let mut job = shell_ranks(&format!("-n {ranks}"), &script);
    job.arg(std::env::current_exe().unwrap()).arg(std::thread::current().name().unwrap());
    run(job.env(crate::PART, part))
}

#[test]
fn a_rank_that_dies_after_joining_is_reported_with_the_findings_of_the_rest() {
    if crate::is_playing("deserter") {
        return drop(spinwire::Job::join(spinwire::Settings::load().unwrap()).unwrap());
    }
    let ended = ping_beside("deserter", 4, "--peer-timeout 30s --link shm");
    ended.assert_fails(1, "rank 3 of 4 ended");
    let report = bad_report(&ended);
    assert_eq!((&report["missing"], &report["pairs_ok"]), (&json!([3]), &json!(6)), "{report}");
}

#[test]
fn a_rank_that_stops_after_joining_holds_the_report_up_for_a_bounded_time() {
    if crate::is_playing("sleeper") {
        let _joined = spinwire::Job::join(spinwire::Settings::load().unwrap()).unwrap();
        return kill_process(getpid(), Signal::STOP).unwrap();
    }
    let ended = ping_beside("sleeper", 2, "--peer-timeout 100ms");
    ended.assert_fails(1, "rank 1 of 2 did not reach the barrier within 5s");
    let report = bad_report(&ended);
    assert_eq!((&report["missing"], &report["failed"][0]["to"]), (&json!([1]), &json!(1)));
}

#[test]
fn a_launcher_that_cannot_be_used_is_an_error_and_not_a_job_of_one() {
    for (name, value, words) in [
        ("PMI_FD", "99", "PMI_FD does not name the launcher's socket"),
        ("PMI_FD", "1", "PMI_FD does not name the launcher's socket"),
        ("PMI_PORT", "localhost:1", "without -pmi-port"),
        ("SLURM_STEP_NUM_TASKS", "4", "add --mpi=pmi2 or --mpi=pmix"),
        ("PMI_SIZE", "4", "offers neither PMI_FD nor PMIx"),
    ] {
        run(spinwire("ping").env(name, value)).assert_fails(1, words);
    }
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let words = format!("on {}: PMI_RANK and PMI_SIZE do not give a rank", host.trim());
    run(&mut shell_ranks("-n 1", r#"PMI_RANK=5 "$0" ping"#)).assert_fails(1, &words);
    run(&mut spinwire("ping --size 0")).assert_fails(2, "from 1 to 16MiB");
    run(&mut spinwire("ping --join-timeout 1ms")).assert_fails(2, "from 10ms");
}
