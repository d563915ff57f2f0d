//! Keeping the control thread off polling cores.

use rustix::process::getpid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

pub struct Affinity {
    allowed: Vec<usize>,
    /// A core stands here once for each claim on it.
    claimed: Vec<usize>,
}

impl Affinity {
    /// The thread that starts a node may be pinned already, so the main thread's cores count too.
    pub fn of_process() -> Self {
        let sets =
            [None, Some(getpid())].map(|thread| sched_getaffinity(thread).unwrap_or_default());
        let allowed = (0..CpuSet::MAX_CPU).filter(|&core| sets.iter().any(|set| set.is_set(core)));
        Self { allowed: allowed.collect(), claimed: Vec::new() }
    }

    pub fn claim(&mut self, core: usize) {
        self.claimed.push(core);
        self.apply();
    }

    pub fn release(&mut self, core: usize) {
        if let Some(place) = self.claimed.iter().position(|&claimed| claimed == core) {
            self.claimed.swap_remove(place);
        }
        self.apply();
    }

    /// Moves the calling thread.
    pub fn apply(&self) {
        let is_free = |core: &&usize| !self.claimed.contains(core);
        let none_free = !self.allowed.iter().any(|core| is_free(&core));
        let mut set = CpuSet::new();
        self.allowed
            .iter()
            .filter(|core| none_free || is_free(core))
            .for_each(|&core| set.set(core));
        // If the allowed cores have changed since, the kernel's choice stands.
        let _ = sched_setaffinity(None, &set);
    }
}
