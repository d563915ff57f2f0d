//! One address handle for each destination port, shared by all that send there.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::address::Route;
use super::sys::AddressHandle;

/// How long an unused handle is kept for sends that the device has not finished.
const GRACE: Duration = Duration::from_secs(1);

/// It holds every handle to the end, so that none is destroyed on a polling core.
#[derive(Default)]
pub struct Cache {
    shared: HashMap<Route, Arc<AddressHandle>>,
    /// With the time at which each was first found unused.
    retired: Vec<(Route, Arc<AddressHandle>, Option<Instant>)>,
}

pub struct Move {
    handle: Arc<AddressHandle>,
    from: Route,
    pub to: Route,
}

fn is_used(handle: &Arc<AddressHandle>) -> bool {
    Arc::strong_count(handle) > 1
}

impl Cache {
    /// An unused handle is not offered again: on RoCE it holds a MAC address that may have moved.
    pub fn get(&self, route: &Route) -> Option<Arc<AddressHandle>> {
        self.shared.get(route).filter(|handle| is_used(handle)).cloned()
    }

    /// Keeps `made`, unless another thread has made the same meanwhile.
    pub fn share(&mut self, route: Route, made: AddressHandle) -> Arc<AddressHandle> {
        self.get(&route).unwrap_or_else(|| {
            let made = Arc::new(made);
            self.retired
                .extend(self.shared.insert(route, made.clone()).map(|old| (route, old, None)));
            made
        })
    }

    /// Offers none of the present handles again.
    pub fn retire_all(&mut self) {
        self.retired.extend(self.shared.drain().map(|(route, handle)| (route, handle, None)));
    }

    /// The handles in use, but for those that have a successor, to which `change` gives another route.
    pub fn moves(&self, change: impl Fn(Route) -> Option<Route>) -> Vec<Move> {
        let all = self.shared.iter().chain(self.retired.iter().map(|(route, it, _)| (route, it)));
        all.filter(|(_, handle)| is_used(handle) && handle.successor.get().is_none())
            .filter_map(|(&from, handle)| {
                let to = change(from).filter(|to| *to != from)?;
                Some(Move { handle: handle.clone(), from, to })
            })
            .collect()
    }

    /// Has all that send by the move's handle take `made`.
    pub fn complete(&mut self, Move { handle, from, to }: Move, made: AddressHandle) {
        let successor = self.share(to, made);
        // It is never offered again, so no chain of successors can close into a ring.
        self.retired.extend(self.shared.remove(&from).map(|handle| (from, handle, None)));
        let _ = handle.successor.set(successor);
    }

    /// Destroys what has long been unused, and returns how many handles are left.
    pub fn sweep(&mut self, now: Instant) -> usize {
        let unused = self.shared.extract_if(|_, handle| !is_used(handle));
        self.retired.extend(unused.map(|(route, handle)| (route, handle, None)));
        self.retired.retain_mut(|(_, handle, since)| {
            is_used(handle) || now.duration_since(*since.get_or_insert(now)) < GRACE
        });
        self.shared.len() + self.retired.len()
    }
}
