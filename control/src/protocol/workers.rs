//! A node's workers, as the engine knows them.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use spinwire_dataplane::base::Peer;

use super::{Attention, Directory, Key};
use crate::address::WorkerId;
use crate::sync::lock;

struct Worker {
    directory: Arc<Mutex<Directory>>,
    attention: Attention,
    /// Whether it only delivers what it has accepted, and then goes.
    is_leaving: bool,
}

#[derive(Default)]
pub struct Workers {
    open: BTreeMap<WorkerId, Worker>,
    /// Workers are numbered as they are made, so one that is missing above this is yet to come.
    highest_closed: Option<WorkerId>,
    acceptor: Option<WorkerId>,
}

impl Workers {
    pub fn add(&mut self, worker: WorkerId, directory: Arc<Mutex<Directory>>) {
        self.open.insert(
            worker,
            Worker { directory, attention: Attention::default(), is_leaving: false },
        );
    }

    pub fn remove(&mut self, worker: WorkerId) {
        self.open.remove(&worker);
        self.highest_closed = self.highest_closed.max(Some(worker));
    }

    pub fn has(&self, worker: WorkerId) -> bool {
        self.open.contains_key(&worker)
    }

    pub fn is_yet_to_come(&self, worker: WorkerId) -> bool {
        !self.has(worker) && self.highest_closed < Some(worker)
    }

    pub fn accept_on(&mut self, worker: WorkerId) {
        self.acceptor = Some(worker);
    }

    /// The worker that contact by key reaches: the chosen one, or else the first.
    pub fn acceptor(&self) -> Option<WorkerId> {
        self.acceptor.filter(|&it| self.has(it)).or(self.open.keys().next().copied())
    }

    pub fn set_attention(&mut self, worker: WorkerId, attention: Attention) {
        self.open.entry(worker).and_modify(|it| it.attention = attention);
    }

    pub fn set_leaving(&mut self, worker: WorkerId) {
        self.open.entry(worker).and_modify(|it| it.is_leaving = true);
    }

    pub fn is_leaving(&self, worker: WorkerId) -> bool {
        self.open[&worker].is_leaving
    }

    /// Every connection but a closing one has its worker.
    pub fn attention(&self, worker: WorkerId) -> Attention {
        self.open[&worker].attention
    }

    pub fn directory(&self, worker: WorkerId) -> MutexGuard<'_, Directory> {
        lock(&self.open[&worker].directory)
    }

    pub fn directory_if_open(&self, worker: WorkerId) -> Option<MutexGuard<'_, Directory>> {
        self.open.get(&worker).map(|it| lock(&it.directory))
    }

    pub fn find_dormant(&self, key: Key) -> Option<(WorkerId, Peer)> {
        self.open.iter().find_map(|(&id, it)| Some((id, lock(&it.directory).dormant_by_key(key)?)))
    }
}
