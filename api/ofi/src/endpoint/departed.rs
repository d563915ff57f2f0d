//! Peers whose connection has ended while messages of theirs wait. An address that is inserted now
//! must give the handle which those messages carry.

use std::collections::HashMap;

use spinwire::{Failure, Peer, Selector, Worker};

use super::arguments::Kind;

struct Departure {
    failure: Failure,
    /// It had messages behind a cap, which a probe does not find.
    had_untaken: bool,
}

pub struct Departed {
    peers: HashMap<Peer, Departure>,
    /// At this many, those whose messages have been received since are dropped.
    sweep_at: usize,
}

impl Departed {
    pub fn new(worker: &mut Worker) -> Self {
        worker.remember_ended();
        Self { peers: HashMap::new(), sweep_at: 1 }
    }

    pub fn note(&mut self, worker: &mut Worker, peer: Peer, failure: Failure, untaken: u64) {
        self.peers.insert(peer, Departure { failure, had_untaken: untaken > 0 });
        if self.peers.len() >= self.sweep_at {
            self.peers.retain(|&peer, departure| departure.keep_or_forget(worker, peer));
            self.sweep_at = 2 * self.peers.len();
        }
    }

    /// Forgets `peer` if it has departed and none of its messages waits, and says whether it did.
    pub fn forget_if_spent(&mut self, worker: &mut Worker, peer: Peer) -> bool {
        let is_spent = self.peers.get(&peer).is_some_and(|it| !it.keep_or_forget(worker, peer));
        is_spent && self.peers.remove(&peer).is_some()
    }

    pub fn failure(&self, peer: Peer) -> Option<Failure> {
        self.peers.get(&peer).map(|departure| departure.failure.clone())
    }
}

impl Departure {
    /// Says whether it is kept.
    fn keep_or_forget(&self, worker: &mut Worker, peer: Peer) -> bool {
        let any = |kind| Selector::new(0).ignore(u64::MAX).context(kind as u32).source(peer);
        let has_messages = self.had_untaken
            || [Kind::Tagged, Kind::Untagged].into_iter().any(|it| worker.probe(any(it)).is_some());
        if !has_messages {
            worker.forget_ended(peer);
        }
        has_messages
    }
}
