//! A worker that sleeps on its doorbell, and those who ring it.

use loom::thread;
use real::time::Duration;

use crate::base::SharedRegion;
use crate::doorbell::Doorbell;
use crate::models::{cells, explore};

#[test]
fn no_ring_is_slept_through_and_each_shows_the_work_that_came_before_it() {
    explore(3, || {
        let _region = SharedRegion::zeroed();
        let (doorbell, work) = (Doorbell::create().expect("a doorbell").0, cells(2));
        let peers = [0, 1].map(|peer| {
            let (doorbell, work) = (doorbell.clone(), work.clone());
            thread::spawn(move || {
                work[peer].with_mut(|_| ());
                doorbell.ring_for_peer(peer as u32);
            })
        });
        let mut answered = 0;
        while answered < peers.len() {
            doorbell.wait(Duration::MAX);
            let calls = doorbell.answer();
            answered += (0..2)
                .filter(|&peer| calls.peer(peer))
                .inspect(|&peer| work[peer].with(|_| ()))
                .count();
        }
        peers.into_iter().for_each(|peer| peer.join().expect("a peer"));
        assert!(!doorbell.has_rung());
    });
}
