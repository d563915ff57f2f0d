//! Which core each polling thread gets.

use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use rustix::thread::{CpuSet, sched_getcpu, sched_setaffinity};
use spinwire_control::settings::Values;
use spinwire_control::{CoreClaim, CoreLease, Node};

use crate::topology::Topology;
use crate::{Error, Idle};

/// One entry for each pinned worker, whatever its node.
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

struct Allowed {
    cores: Vec<usize>,
    /// Fewer than the cores under a CPU quota.
    parallelism: usize,
}

/// Read once and early, since pinning a thread hides the rest of the set from it and its children.
fn allowed() -> &'static Allowed {
    static ALLOWED: OnceLock<Allowed> = OnceLock::new();
    ALLOWED.get_or_init(|| Allowed {
        cores: core_affinity::get_core_ids()
            .unwrap_or_default()
            .iter()
            .map(|core| core.id)
            .collect(),
        parallelism: std::thread::available_parallelism().map_or(1, usize::from),
    })
}

/// The cores that this process may use, in rising order.
pub fn allowed_cores() -> &'static [usize] {
    &allowed().cores
}

fn taken() -> MutexGuard<'static, Vec<usize>> {
    TAKEN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One settings file serves a whole host, so it may name cores that a launcher gave to another rank.
fn preferred(node: &Node, allowed: &[usize]) -> Vec<usize> {
    let (inside, outside): (Vec<usize>, Vec<usize>) =
        Values::of(node.settings()).cores.iter().partition(|core| allowed.contains(core));
    if !outside.is_empty() {
        node.notice(format!(
            "the cores setting names {outside:?}, but this process may use only {allowed:?}; \
             widen its CPU set, as with `taskset`, or change the setting"
        ));
    }
    inside
}

fn users(taken: &[usize], core: usize) -> usize {
    taken.iter().filter(|&&other| other == core).count()
}

/// Undoes the pinning that the calling thread may have inherited, and returns the core that it is on.
pub fn float_this_thread() -> usize {
    let mut set = CpuSet::new();
    allowed_cores().iter().for_each(|&core| set.set(core));
    // If the allowed cores have changed since, the kernel's choice stands.
    let _ = sched_setaffinity(None, &set);
    sched_getcpu()
}

/// A worker's core, which the control thread and other polling threads keep off.
pub struct Placement {
    core: usize,
    _claim: CoreClaim,
    _lease: Option<CoreLease>,
}

impl Placement {
    /// Takes `wanted`, or else one of the cores that this process uses least: the one in the `cores`
    /// setting that other processes use least, or the best by their use and the host's topology.
    pub fn choose(node: &Node, wanted: Option<usize>) -> Result<Self, Error> {
        let Allowed { cores, parallelism } = allowed();
        let mut taken = taken();
        let fewest = cores.iter().map(|&core| users(&taken, core)).min();
        let is_least_used = |&core: &usize| Some(users(&taken, core)) == fewest;
        let least_used = Vec::from_iter(cores.iter().copied().filter(is_least_used));
        let named = match wanted {
            Some(core) => vec![core],
            None => preferred(node, cores).into_iter().filter(is_least_used).collect(),
        };
        let (topology, mut on_host) = (Topology::of(node), 0);
        let (core, lease) = CoreLease::take(cores, |leased| {
            let named = named.iter().copied().min_by_key(|&core| users(leased, core));
            let core = named.or_else(|| topology.best_core(&least_used, leased)).unwrap_or(0);
            on_host = users(leased, core);
            core
        });
        if !cores.contains(&core) {
            return Err(Error::Core { core, allowed: cores.clone() });
        }
        // A program that names a core may know that the other process sleeps meanwhile.
        let is_contended = wanted.is_none() && on_host > 0;
        let spins = Values::of(node.settings()).idle == Idle::Spin;
        if users(&taken, core) > 0 || is_contended && spins {
            node.notice(format!(
                "polling threads share core {core}, so each will wait for the others; give each a \
                 core of its own, or set idle to yield or park"
            ));
        }
        if *parallelism < cores.len() && taken.len() + 1 >= *parallelism {
            node.notice(
                "polling threads can use up this process's CPU quota, and the kernel then pauses \
                 all of its threads; give it a CPU set instead of a quota, or set idle to park"
                    .into(),
            );
        }
        let placement = Self { core, _claim: node.keep_off_core(core)?, _lease: lease };
        taken.push(core);
        Ok(placement)
    }

    pub fn core(&self) -> usize {
        self.core
    }

    pub fn pin_this_thread(&self) -> Result<(), Error> {
        let pinned = core_affinity::set_for_current(core_affinity::CoreId { id: self.core });
        pinned
            .then_some(())
            .ok_or_else(|| Error::Core { core: self.core, allowed: allowed_cores().to_vec() })
    }
}

impl Drop for Placement {
    fn drop(&mut self) {
        let mut taken = taken();
        if let Some(place) = taken.iter().position(|&core| core == self.core) {
            taken.swap_remove(place);
        }
    }
}
