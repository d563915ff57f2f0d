//! What goes wrong in the field, staged with real processes, signals and limits. None needs root.

#[path = "../support/process.rs"]
mod process;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/talker.rs"]
mod talker;

mod absent_senders;
mod beyond_4_gib;
mod buffers;
mod churn;
mod closing;
mod cores;
mod damaged_packets;
mod exits;
mod floods;
mod forbidden_copy;
mod forks;
mod full_queues;
mod half_made_rings;
mod interrupts;
mod killed;
mod late_receivers;
mod limits;
mod paused;
mod regions;
mod relay;
mod restarts;
mod rotation;
mod scale;
mod seccomp;
mod stopped_mid_copy;
mod stopped_receivers;
mod stuck_peers;
mod wall_clock;

use spinwire::Settings;
use support::{TIMEOUT, with};

fn settings(link: &str) -> Settings {
    with(support::settings(link), &[("mtu", "1472"), ("idle", "spin")]).key(process::KEY)
}

/// Runs `test` on shared memory and on UDP at once, as most of it is waiting. Under the software
/// adapter, where `tests/lab/run` runs these tests again, it takes the two data paths of verbs.
fn on_each_link(test: impl Fn(Settings) + Sync) {
    // That adapter has no subnet manager, and no reliable connections.
    let on_model = [("service_level", "0"), ("read_queue_pairs", "0"), ("huge_pages", "false")];
    let verbs = |direct| with(settings("verbs"), &on_model).mlx5_direct(direct);
    let links = match std::env::var_os("SPINWIRE_TEST_VERBS") {
        Some(_) => [("mlx5", verbs(true)), ("libibverbs", verbs(false))],
        None => ["shm", "udp"].map(|link| (link, settings(link))),
    };
    std::thread::scope(|scope| {
        for (link, settings) in links {
            let test = &test;
            let name = format!("{} on {link}", std::thread::current().name().unwrap());
            let thread = std::thread::Builder::new().name(name);
            thread.spawn_scoped(scope, move || test(settings)).unwrap();
        }
    });
}
