//! The table of `make compare`, from rounds that are given to it.

use crate::support::command::{program, run};

const ROUNDS: &str = "\
shm:rate:8 am 100e6 80 80
shm:rate:8 am 120e6 75 85
shm:rate:8 am 900e6 80 300
shm:rate:8 am 50e6 300 300
shm:rate:8 floor 1000e6 80 80
shm:rate:8 floor 200e6 290 310
shm:latency:8 am 90 80 80
shm:latency:8 floor 300 300 300
";

#[test]
#[ignore = "needs jq, nft and a network namespace"]
fn the_table_sets_like_against_like_and_shows_what_is_missing() {
    let samples = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&samples, ROUNDS).unwrap();
    let mut command = program(concat!(env!("CARGO_MANIFEST_DIR"), "/perf/compare/run"));
    command.args([
        "--passes",
        "0",
        "--only",
        r"\|am\|(floor|aeron)\|",
        "--skip",
        "udp|cold|first|handoff",
    ]);
    command.arg("--samples").arg(samples.path()).arg(env!("CARGO_BIN_EXE_spinwire"));
    let table = run(command.env("PATH", "/usr/bin:/bin")).text();
    let rows = table.lines().skip(2).map(|row| row.split('|').map(str::trim).collect::<Vec<_>>());
    assert_eq!(
        rows.map(|cells| cells.join("|")).collect::<Vec<_>>(),
        [
            "|shm latency|||floor|||≤ 1.1|no like rounds||",
            "|shm latency|||Aeron||||missing||",
            "|shm rate|near|110 M/s|floor|1000 M/s|0.11|≥ 0.2|**short**|2, 1|",
            "|shm rate|far|50 M/s|floor|200 M/s|0.25|≥ 0.2|met|1, 1|",
            "|shm rate|||Aeron|||≥ 2|missing||",
        ]
    );
}
