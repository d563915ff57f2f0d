//! Remote memory access: puts, gets and atomics on a peer's regions.
//!
//! The *origin* asks and the *target* answers, both on the main lane and in order, so each access
//! takes effect once and in its turn. These records are not messages: they have no number, and wait
//! for no handler. An origin that has mapped a region needs no records at all.

mod access;
mod bulk;
mod origin;
mod regions;
mod replies;
mod target;
mod terms;

pub use access::Action;
pub use origin::{Origin, Unreported};
pub use regions::Regions;
pub use target::Target;
pub use terms::{Denial, DenialReason, Notification, RegionKey, Remote, Rights};

use super::{Context, Endpoint};
use crate::memory::{Means, Mover};

/// Requests that an origin may have unanswered, and bytes that it may await.
const MAX_REQUESTS: u64 = 4096;
const MAX_AWAITED: usize = 1 << 20;

/// The ids by which the movers know the one large put, and the one large get, of a connection.
const LARGE_PUT: u64 = u64::MAX;
const LARGE_GET: u64 = u64::MAX - 1;

/// One peer's accesses to our regions, and ours to its.
#[derive(Default)]
pub struct Rma {
    pub origin: Origin,
    pub target: Target,
}

/// What an access may use on its way.
pub struct Via<'a> {
    pub endpoint: &'a mut Endpoint,
    pub mover: &'a mut Mover,
    pub cx: &'a mut Context,
}

impl Via<'_> {
    fn means(&mut self) -> (&mut Mover, Means<'_>) {
        let (peer, conduit) = (self.endpoint.peer, &mut self.endpoint.conduit);
        (self.mover, Means { peer, conduit, reads: &mut self.cx.reads, io: &mut self.cx.io })
    }
}

impl Rma {
    pub fn has_work(&self) -> bool {
        self.origin.has_work() || self.target.has_work()
    }

    pub fn is_settled(&self) -> bool {
        self.origin.is_settled() && self.target.is_settled()
    }

    /// Takes one bounded step at each end, and returns the work done.
    pub fn advance(&mut self, via: &mut Via) -> usize {
        // The pieces of a long access leave together when this poll ends.
        let corked = std::mem::replace(&mut via.cx.io.network.corked, true);
        let work = self.target.advance(via) + self.origin.advance(via);
        via.cx.io.network.corked = corked;
        work
    }

    /// The bytes that the peer may fetch by RDMA READ under this id.
    pub fn bytes_of(&self, id: u64) -> Option<&[u8]> {
        match id {
            LARGE_PUT => self.origin.lent(),
            LARGE_GET => self.target.lent(),
            _ => None,
        }
    }
}
