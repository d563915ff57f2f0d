//! Peers that come and are killed leave nothing behind.
#![allow(unsafe_code)]

use std::collections::HashSet;
use std::time::Duration;

use spinwire::{Address, Event, Node, Selector};

use crate::on_each_link;
use crate::process::{Process, Stage, die, heap, segments};
use crate::support::{accepted, until, with};
use crate::talker::Talker;

const AT_ONCE: usize = 20;

/// Forks peers that join and are killed with messages on offer, which is quicker than starting them.
fn nursery(stage: Stage) {
    let survivor = Address::from_bytes(&stage.line.hear()).unwrap();
    // The first node of a process calibrates the clock.
    drop(Node::start(stage.settings.clone()));
    while stage.line.hear() == b"more" {
        for _ in 0..AT_ONCE {
            // SAFETY: the only other thread is the harness's, which waits and holds no lock.
            let child = unsafe { libc::fork() };
            if child == 0 {
                let mut talker = Talker::start(&stage.settings);
                let peer = talker.connect(&survivor).unwrap();
                assert!(accepted(talker.send_tagged(peer, 1, &[0; 40_000])));
                assert!(accepted(talker.send(peer, 0, &[0; 5000])));
                assert!(accepted(talker.send(peer, 0, &[0; 100_000])));
                die();
            }
            let mut status = 0;
            // SAFETY: `status` outlives the call.
            unsafe { libc::waitpid(child, &raw mut status, 0) };
            assert_eq!(libc::WTERMSIG(status), libc::SIGKILL);
        }
        stage.line.say("killed");
    }
}

fn survivor(stage: Stage) {
    let nursery = Process::spawn(&stage.settings, nursery);
    let mut worker = crate::support::worker(stage.settings);
    worker.on_message(0, |_, _| {});
    nursery.line.say(worker.address().to_bytes());
    let mut highest_index = 0;
    let batch = |_| {
        nursery.line.say("more");
        let (mut live, mut dead, mut receives) = (HashSet::new(), 0, 0);
        let mut are_killed = false;
        until(|| {
            let work = worker.poll();
            worker.idle(work);
            while let Some(event) = worker.next_event() {
                if let Event::Up { peer, .. } = event {
                    highest_index = highest_index.max(peer.index());
                    live.insert(peer);
                    worker.post_receive(Selector::new(2).source(peer), vec![0; 8]).unwrap();
                    worker.send_tagged(peer, 3, &[0; 40_000]).ok();
                } else if let Event::Down { peer, .. } = event {
                    dead += usize::from(live.remove(&peer));
                }
            }
            are_killed |= nursery.line.has_news();
            for &peer in live.iter().filter(|_| are_killed) {
                // It is refused if the peer has just ended.
                worker.set_peer_timeout(peer, Duration::from_millis(10)).ok();
            }
            receives += std::iter::from_fn(|| worker.next_completion()).count();
            (dead, receives) == (AT_ONCE, AT_ONCE)
        });
        nursery.line.expect("killed");
        until(|| segments() == 0);
        (heap(), std::fs::read_dir("/proc/self/fd").unwrap().count())
    };
    let (heaps, descriptors): (Vec<_>, Vec<_>) = (0..1000 / AT_ONCE).map(batch).unzip();
    assert_eq!(descriptors.first(), descriptors.last());
    assert!(highest_index < 2 * AT_ONCE);
    // Tables grow in a few steps to their bounds, such as that of the last words to the latest
    // 1,024 dead. A leak would show in every batch.
    let mut steps: Vec<_> = heaps.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).collect();
    steps.sort_unstable();
    assert!(steps[steps.len() / 3] < 16 * AT_ONCE, "{heaps:?}");
    assert!(heaps[heaps.len() - 1] < heaps[0] + (4 << 20), "{heaps:?}");
    nursery.line.say("enough");
    nursery.finish();
}

#[test]
fn after_a_thousand_joins_and_kills_memory_descriptors_and_slots_are_back() {
    let small = [
        ("send_buffers", "1024"),
        ("held_packets", "64"),
        ("copy_bytes", "1MiB"),
        ("idle", "park"),
    ];
    // The allocator counts what its threads cache as in use.
    let uncached = ["GLIBC_TUNABLES=glibc.malloc.tcache_count=0"];
    on_each_link(|it| Process::spawn_under(&uncached, &with(it, &small), survivor).finish());
}
