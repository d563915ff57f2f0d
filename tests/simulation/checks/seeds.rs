//! Random runs. `SEEDS=START..END` replaces the quick set.

use std::ops::Range;
use std::panic::{RefUnwindSafe, catch_unwind};

use spinwire_dataplane::base::Counter;

use crate::scenario;

fn seeds(quick: u64) -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else { return 0..quick };
    let number = |text: &str| text.trim().parse().expect("SEEDS is START..END, such as 0..100000");
    let (start, end) = text.split_once("..").unwrap_or_default();
    number(start)..number(end)
}

/// Fails with the commands that replay the first few seeds for which `run` panics.
pub fn check_seeds(test: &str, run: impl Fn(u64) + RefUnwindSafe) {
    check_some_seeds(test, 500, run);
}

/// The same, with a quick set of `quick` seeds.
pub fn check_some_seeds(test: &str, quick: u64, run: impl Fn(u64) + RefUnwindSafe) {
    let fails = |&seed: &u64| catch_unwind(|| run(seed)).is_err();
    let replay =
        |seed| format!("SEEDS={seed}..{} cargo test -p spinwire-simulation {test}", seed + 1);
    let failures: Vec<_> = seeds(quick).filter(fails).take(5).map(replay).collect();
    assert!(failures.is_empty(), "to replay:\n{}", failures.join("\n"));
}

#[test]
fn every_seed_keeps_every_promise() {
    check_seeds("every_seed", |seed| drop(scenario::run(seed)));
}

#[test]
fn a_seed_replays_exactly() {
    (0..20).for_each(|seed| assert_eq!(scenario::run(seed), scenario::run(seed), "seed {seed}"));
}

#[test]
fn the_seeds_reach_every_kind_of_trouble() {
    use Counter::*;
    let runs: Vec<_> = (0..100).map(scenario::run).collect();
    let drops = [
        DroppedMalformed,
        DroppedChecksum,
        DroppedForged,
        DroppedToken,
        DroppedDuplicate,
        DroppedNoRoom,
    ];
    let rest = [
        SendsRefused,
        Rescues,
        PacketsResent,
        CreditStalls,
        RailFailovers,
        TransfersPipelined,
        KeysRenewed,
    ];
    for counter in drops.into_iter().chain(rest) {
        let reached = runs.iter().filter(|run| run[counter as usize] > 0).count();
        assert!(reached >= 5, "only {reached} seeds count {}", counter.name());
    }
}
