//! A queue pair's place in a multicast group. This is local: the network is told by other means.

use std::net::Ipv6Addr;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use rdma_sys::{ibv_gid, ibv_qp};

use super::QueuePair;
use super::library::{Library, Owned, check};
use crate::link::verbs::error::CallError;

/// It must be dropped before its queue pair, which cannot be destroyed while it is attached.
pub(super) struct Attached(Arc<Attachment>);

/// The side that other threads may hold, to follow the group to another LID.
pub struct Attachment {
    library: &'static Library,
    pub gid: Ipv6Addr,
    process: u32,
    state: Mutex<State>,
}

struct State {
    /// Until the queue pair is about to be destroyed.
    pair: Option<NonNull<ibv_qp>>,
    lid: Option<u16>,
}

// SAFETY: libibverbs lets any thread attach and detach a queue pair.
unsafe impl Send for State {}

impl Attached {
    pub fn new(pair: &QueuePair, gid: Ipv6Addr, lid: u16) -> Result<Self, CallError> {
        let state = Mutex::new(State { pair: NonNull::new(pair.raw.raw()), lid: None });
        let (library, process) = (pair.domain.library(), std::process::id());
        let attached = Self(Arc::new(Attachment { library, gid, process, state }));
        attached.0.move_to(Some(lid))?;
        Ok(attached)
    }

    /// Puts `pair` in the place of the present queue pair, unless it fails.
    pub fn transfer(&self, pair: &Owned<ibv_qp>) -> Result<(), CallError> {
        let mut state = self.0.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut next = State { pair: NonNull::new(pair.raw()), lid: None };
        state.lid.map_or(Ok(()), |lid| self.0.place(&mut next, Some(lid)))?;
        self.0.place(&mut std::mem::replace(&mut state, next), None)
    }

    pub fn share(&self) -> Weak<Attachment> {
        Arc::downgrade(&self.0)
    }
}

impl Drop for Attached {
    fn drop(&mut self) {
        // A forked child would detach its parent.
        if self.0.process == std::process::id() {
            let _ = self.0.move_to(None);
        }
    }
}

impl Attachment {
    /// `None` detaches for good.
    pub fn move_to(&self, lid: Option<u16>) -> Result<(), CallError> {
        self.place(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner), lid)
    }

    fn place(&self, state: &mut State, lid: Option<u16>) -> Result<(), CallError> {
        let Some(pair) = state.pair else { return Ok(()) };
        let (library, gid) = (self.library, ibv_gid { raw: self.gid.octets() });
        // A device may go by the GID alone, so the old attachment is undone first.
        if let Some(old) = state.lid.take_if(|old| Some(*old) != lid) {
            // SAFETY: the queue pair is alive while `state` has it.
            unsafe { (library.ibv_detach_mcast)(pair.as_ptr(), &gid, old) };
        }
        match lid {
            None => state.pair = None,
            Some(lid) if state.lid.is_none() => {
                // SAFETY: as above.
                let result = unsafe { (library.ibv_attach_mcast)(pair.as_ptr(), &gid, lid) };
                check("attach a queue pair to the group", result)?;
                state.lid = Some(lid);
            }
            Some(_) => {}
        }
        Ok(())
    }
}
