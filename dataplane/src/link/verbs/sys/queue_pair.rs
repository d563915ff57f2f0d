//! A datagram queue pair with a completion queue of its own, and the moves between its states.

use std::ffi::c_int;
use std::io::ErrorKind;
use std::mem;
use std::net::Ipv6Addr;
use std::sync::{Arc, Weak};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;

use super::attachment::{Attached, Attachment};
use super::completion_queue::CompletionQueue;
use super::library::{Library, Owned, check};
use super::objects::ThreadDomain;
use super::{Channel, Domain};
use crate::link::verbs::error::CallError;

/// No device finds a send queue this deep too large.
const SURE_DEPTH: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ready,
    SendError,
    Other,
}

pub struct QueuePair {
    // Declared first, so that it is dropped before the queue pair.
    group: Option<Attached>,
    pub(super) raw: Owned<ibv_qp>,
    pub(super) completions: CompletionQueue,
    pub(super) thread_domain: Option<ThreadDomain>,
    sends: usize,
    receives: usize,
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
    /// Asks for less until the device agrees: fewer sends if those are too many for this much inline
    /// room, as over 8,192 are on mlx5, and else less of that room.
    pub(super) fn new(
        domain: &Arc<Domain>,
        (channel, is_stamped): (Option<&Arc<Channel>>, bool),
        mut sends: usize,
        receives: usize,
        mut inline: usize,
    ) -> Result<Self, CallError> {
        let library = domain.library();
        // A failed request completes even if it is unsignalled, so there is room for all of them.
        let completions = CompletionQueue::new(
            domain,
            channel.map(Arc::as_ref),
            sends.max(receives),
            is_stamped,
        )?;
        // Doorbell registers are few, and a pair that receives rings none.
        let thread_domain = (sends > receives).then(|| ThreadDomain::new(domain)).flatten();
        let protection = thread_domain.as_ref().map_or(&domain.raw, |it| &it.parent);
        let attempt =
            |size| create(library, protection, &completions, ibv_qp_type::IBV_QPT_UD, size);
        let (raw, inline_limit) = loop {
            match attempt([sends, receives, inline]) {
                Ok(made) => break made,
                Err(error)
                    if error.source.kind() == ErrorKind::InvalidInput
                        && sends > SURE_DEPTH
                        && attempt([SURE_DEPTH, receives, inline]).is_ok() =>
                {
                    sends = sends.next_power_of_two() / 2;
                }
                Err(_) if inline > 0 => inline = inline.saturating_sub(32),
                Err(error) => return Err(error),
            }
        };
        let (group, channel, domain) = (None, channel.cloned(), domain.clone());
        Ok(Self {
            group,
            raw,
            completions,
            thread_domain,
            sends,
            receives,
            inline_limit,
            channel,
            domain,
        })
    }

    /// Puts a new queue pair, in the reset state and with another number, in this one's place and
    /// group. If that fails, nothing has changed.
    pub fn replace(&mut self) -> Result<(), CallError> {
        let protection = self.thread_domain.as_ref().map_or(&self.domain.raw, |it| &it.parent);
        let (kind, size) =
            (ibv_qp_type::IBV_QPT_UD, [self.sends, self.receives, self.inline_limit]);
        let (raw, _) = create(self.domain.library(), protection, &self.completions, kind, size)?;
        self.group.iter().try_for_each(|group| group.transfer(&raw))?;
        self.raw = raw;
        Ok(())
    }

    /// Has a group's datagrams arrive here too.
    pub fn attach(&mut self, gid: Ipv6Addr, lid: u16) -> Result<Weak<Attachment>, CallError> {
        let attached = Attached::new(self, gid, lid)?;
        Ok(self.group.insert(attached).share())
    }

    /// How many sends may be incomplete.
    pub fn sends(&self) -> usize {
        self.sends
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
