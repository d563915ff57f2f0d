//! A datagram queue pair with a completion queue of its own, and the moves between its states.

use std::ffi::c_int;
use std::mem;
use std::sync::Arc;

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::completion_queue::CompletionQueue;
use super::library::{Library, Owned, check};
use super::objects::ThreadDomain;
use super::{Channel, Domain};
use crate::link::verbs::error::CallError;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ready,
    SendError,
    Other,
}

pub struct QueuePair {
    pub(super) raw: Owned<ibv_qp>,
    pub(super) completions: CompletionQueue,
    pub(super) thread_domain: Option<ThreadDomain>,
    pub(super) inline_limit: usize,
    pub(super) channel: Option<Arc<Channel>>,
    pub(super) domain: Arc<Domain>,
}

/// A queue pair, and how much of `inline` it got. The caller keeps the other objects for longer.
pub(super) fn create(
    library: &Library,
    protection: &Owned<ibv_pd>,
    completions: &CompletionQueue,
    qp_type: ibv_qp_type::Type,
    [sends, receives, inline]: [usize; 3],
) -> Result<(Owned<ibv_qp>, usize), CallError> {
    let (send_cq, recv_cq) = (completions.raw.raw(), completions.raw.raw());
    let cap = ibv_qp_cap {
        max_send_wr: sends as u32,
        max_recv_wr: receives as u32,
        max_send_sge: 1,
        max_recv_sge: 1,
        max_inline_data: inline as u32,
    };
    // SAFETY: the objects are alive, and all zeros are valid attributes.
    unsafe {
        let mut wish = ibv_qp_init_attr { send_cq, recv_cq, cap, qp_type, ..mem::zeroed() };
        let raw = (library.ibv_create_qp)(protection.raw(), &mut wish);
        let granted = inline.min(wish.cap.max_inline_data as usize);
        Ok((Owned::new("create a queue pair", raw, library.ibv_destroy_qp)?, granted))
    }
}

/// Moves `pair` to `state`. `fill` sets the attributes that `given` names.
pub(super) fn enter(
    library: &Library,
    pair: &Owned<ibv_qp>,
    state: ibv_qp_state::Type,
    given: Mask,
    fill: impl FnOnce(&mut ibv_qp_attr),
) -> Result<(), CallError> {
    // SAFETY: all zeros is a valid value.
    let mut attributes: ibv_qp_attr = unsafe { mem::zeroed() };
    attributes.qp_state = state;
    fill(&mut attributes);
    let (modify, mask) = (library.ibv_modify_qp, (given | Mask::IBV_QP_STATE).0);
    // SAFETY: the object is alive, and the attributes are plain values.
    check("start a queue pair", unsafe { modify(pair.raw(), &mut attributes, mask as c_int) })
}

impl QueuePair {
    /// Asks for less inline room until the device agrees.
    pub(super) fn new(
        domain: &Arc<Domain>,
        channel: Option<&Arc<Channel>>,
        sends: usize,
        receives: usize,
        mut inline: usize,
    ) -> Result<Self, CallError> {
        let library = domain.library();
        // A failed request completes even if it is unsignalled, so there is room for all of them.
        let completions =
            CompletionQueue::new(domain, channel.map(Arc::as_ref), sends.max(receives))?;
        // Doorbell registers are few, and a pair that receives rings none.
        let thread_domain = (sends > receives).then(|| ThreadDomain::new(domain)).flatten();
        let protection = thread_domain.as_ref().map_or(&domain.raw, |it| &it.parent);
        loop {
            let kind = ibv_qp_type::IBV_QPT_UD;
            match create(library, protection, &completions, kind, [sends, receives, inline]) {
                Ok((raw, inline_limit)) => {
                    let (channel, domain) = (channel.cloned(), domain.clone());
                    return Ok(Self {
                        raw,
                        completions,
                        thread_domain,
                        inline_limit,
                        channel,
                        domain,
                    });
                }
                Err(_) if inline > 0 => inline = inline.saturating_sub(32),
                Err(error) => return Err(error),
            }
        }
    }

    pub fn number(&self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { (*self.raw.raw()).qp_num }
    }

    pub fn state(&self) -> State {
        let query = self.domain.library().ibv_query_qp;
        // SAFETY: all zeros are valid values for the call to fill in. Left so, they say "reset".
        let state = unsafe {
            let (mut now, mut at_first): (ibv_qp_attr, ibv_qp_init_attr) = mem::zeroed();
            query(self.raw.raw(), &mut now, Mask::IBV_QP_STATE.0 as c_int, &mut at_first);
            now.qp_state
        };
        match state {
            ibv_qp_state::IBV_QPS_RTS => State::Ready,
            ibv_qp_state::IBV_QPS_SQE => State::SendError,
            _ => State::Other,
        }
    }

    /// From the reset state to ready.
    pub fn start(&self, port: u8, pkey_index: u16, qkey: u32) -> Result<(), CallError> {
        let identity = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_QKEY;
        self.enter(ibv_qp_state::IBV_QPS_INIT, identity, |attributes| {
            (attributes.port_num, attributes.pkey_index, attributes.qkey) =
                (port, pkey_index, qkey);
        })?;
        self.enter(ibv_qp_state::IBV_QPS_RTR, Mask(0), |_| {})?;
        self.enter(ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN, |_| {})
    }

    /// From a send error to ready.
    pub fn resume(&self) -> Result<(), CallError> {
        self.enter(ibv_qp_state::IBV_QPS_RTS, Mask(0), |_| {})
    }

    /// Discards all that is posted.
    pub fn reset(&self) -> Result<(), CallError> {
        self.enter(ibv_qp_state::IBV_QPS_RESET, Mask(0), |_| {})
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        given: Mask,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), CallError> {
        enter(self.domain.library(), &self.raw, state, given, fill)
    }
}
