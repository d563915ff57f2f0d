//! Publishers and subscribers with real sockets, rings and processes. Nothing leaves loopback.

#[path = "../support/group.rs"]
mod group;
#[path = "../support/process.rs"]
mod process;
#[path = "../support/mod.rs"]
mod support;
#[path = "../support/talker.rs"]
mod talker;

mod calls;
mod commands;
mod journal;
mod journal_commands;
mod keys;
mod processes;
mod slots;
mod timing;

use group::{Venue, WAYS};

/// Runs `test` on every way at once, as most of it is waiting.
fn on_each_way(test: impl Fn(Venue) + Sync) {
    std::thread::scope(|scope| {
        for way in WAYS {
            let name = format!("{} by {way:?}", std::thread::current().name().unwrap());
            let (thread, test) = (std::thread::Builder::new().name(name), &test);
            thread.spawn_scoped(scope, move || test(Venue::new(way))).unwrap();
        }
    });
}
