//! A reliable-connected queue pair that carries RDMA READs one way, and the memory that they use.

use std::ffi::c_int;
use std::sync::Arc;
use std::{io, mem, ptr};

use rdma_sys::ibv_qp_attr_mask as Mask;
use rdma_sys::*;
use zerocopy::FromZeros;

use super::completion_queue::CompletionQueue;
use super::library::{Owned, check};
use super::objects::register;
use super::queue_pair::{create, enter};
use super::{Domain, Target};
use crate::base::random_word;
use crate::link::verbs::CallError;
use crate::wire::PairTerms;

/// An unanswered READ is tried again after 4 µs × 2^16, or 268 ms, and fails at the eighth try.
const TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;

/// The path that a rail's datagrams take.
pub struct PathAttributes {
    domain: Arc<Domain>,
    attributes: ibv_ah_attr,
    pkey_index: u16,
    mtu: usize,
}

impl PathAttributes {
    /// Both ends must give the same `mtu`.
    pub(in crate::link::verbs) fn new(target: &Target, pkey_index: u16, mtu: usize) -> Self {
        let (domain, attributes) =
            (target.handle.domain.clone(), target.handle.latest().attributes);
        Self { domain, attributes, pkey_index, mtu }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Reader,
    Lender,
}

/// What opens lent memory to the other end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RemoteKey {
    pub address: u64,
    pub key: u32,
}

/// A protection domain for one queue pair, so that its keys are of no use to any other peer.
struct Protection {
    raw: Owned<ibv_pd>,
    device: Arc<Domain>,
}

/// Memory that is yet to be registered. Its holder keeps it mapped for as long as this.
pub struct Extent {
    protection: Arc<Protection>,
    start: usize,
    len: usize,
    access: ibv_access_flags,
}

impl Extent {
    /// This sleeps for the device, and so does dropping the result.
    pub fn pin(&self) -> Result<Pinned, CallError> {
        let Self { protection, start, len, access } = self;
        let memory = (ptr::with_exposed_provenance_mut(*start), *len);
        let raw = register(protection.device.library(), &protection.raw, memory, access.0)?;
        Ok(Pinned { raw, _protection: protection.clone() })
    }
}

/// Memory that the device can reach until this is dropped, and from then on cannot: a READ that is
/// under way fails. Its holder drops it before the memory is put to any other use.
pub struct Pinned {
    raw: Owned<ibv_mr>,
    _protection: Arc<Protection>,
}

impl Pinned {
    pub fn remote_key(&self) -> RemoteKey {
        // SAFETY: the object is alive.
        let memory = unsafe { &*self.raw.raw() };
        RemoteKey { address: memory.addr.addr() as u64, key: memory.rkey }
    }
}

/// Making, connecting and dropping one can each block.
pub struct ReliablePair {
    raw: Owned<ibv_qp>,
    completions: CompletionQueue,
    protection: Arc<Protection>,
    path: PathAttributes,
    terms: PairTerms,
    is_connected: bool,
}

impl ReliablePair {
    /// The most READs that may be posted at a time.
    pub const DEPTH: usize = 8;

    pub fn new(path: PathAttributes, role: Role) -> Result<Self, CallError> {
        let (library, context) = (path.domain.library(), path.domain.device().context.raw());
        if !library.is_fork_safe {
            let source = io::Error::other("that takes Linux 5.13 and rdma-core 35");
            return Err(CallError {
                action: "keep a fork from losing pages that are lent",
                source,
            });
        }
        let port_number = path.attributes.port_num;
        // SAFETY: the context is open, and all zeros are valid values for the calls to fill in.
        let (device, port) = unsafe {
            let (mut device, mut port): (ibv_device_attr, ibv_port_attr) = mem::zeroed();
            check("query the device", (library.ibv_query_device)(context, &mut device))?;
            check("query the port", (library.ibv_query_port)(context, port_number, &mut port))?;
            (device, port)
        };
        let protection = path.domain.device().allocate_domain()?;
        let completions = CompletionQueue::new(&path.domain, None, Self::DEPTH, false)?;
        let room = [Self::DEPTH, 1, 0];
        let (raw, _) = create(library, &protection, &completions, ibv_qp_type::IBV_QPT_RC, room)?;
        // SAFETY: the object is alive.
        let queue_pair = unsafe { (*raw.raw()).qp_num };
        let depth = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        // Random, so that packets for an earlier queue pair of this number are refused.
        let first_packet = random_word() as u32 & PairTerms::LAST_NUMBER;
        let terms = PairTerms {
            queue_pair: queue_pair.into(),
            first_packet: first_packet.into(),
            depth: depth.clamp(1, Self::DEPTH as c_int) as u8,
            longest: port.max_msg_sz.into(),
            ..PairTerms::new_zeroed()
        };
        let protection = Arc::new(Protection { raw: protection, device: path.domain.clone() });
        let pair = Self { raw, completions, protection, path, terms, is_connected: false };
        let given = Mask::IBV_QP_PORT | Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_ACCESS_FLAGS;
        pair.enter(ibv_qp_state::IBV_QPS_INIT, given, |attributes| {
            (attributes.port_num, attributes.pkey_index) = (port_number, pair.path.pkey_index);
            if role == Role::Lender {
                attributes.qp_access_flags = ibv_access_flags::IBV_ACCESS_REMOTE_READ.0;
            }
        })?;
        Ok(pair)
    }

    /// On RoCE this waits for the neighbour's answer, for about a second if there is none.
    pub fn connect(mut self, theirs: PairTerms) -> Result<Self, CallError> {
        self.terms.depth = self.terms.depth.min(theirs.depth);
        self.terms.longest = self.terms.longest.min(theirs.longest);
        let to_receive = Mask::IBV_QP_AV
            | Mask::IBV_QP_PATH_MTU
            | Mask::IBV_QP_DEST_QPN
            | Mask::IBV_QP_RQ_PSN
            | Mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | Mask::IBV_QP_MIN_RNR_TIMER;
        self.enter(ibv_qp_state::IBV_QPS_RTR, to_receive, |attributes| {
            attributes.ah_attr = self.path.attributes;
            // 1 stands for 256 bytes, and 5 for 4096.
            attributes.path_mtu = self.path.mtu.clamp(256, 4096).ilog2() - 7;
            (attributes.dest_qp_num, attributes.rq_psn) =
                (theirs.queue_pair.get(), theirs.first_packet.get());
            attributes.max_dest_rd_atomic = self.terms.depth;
        })?;
        let to_send = Mask::IBV_QP_SQ_PSN
            | Mask::IBV_QP_MAX_QP_RD_ATOMIC
            | Mask::IBV_QP_TIMEOUT
            | Mask::IBV_QP_RETRY_CNT
            | Mask::IBV_QP_RNR_RETRY;
        self.enter(ibv_qp_state::IBV_QPS_RTS, to_send, |attributes| {
            attributes.sq_psn = self.terms.first_packet.get();
            attributes.max_rd_atomic = self.terms.depth;
            (attributes.timeout, attributes.retry_cnt) = (TIMEOUT, RETRIES);
        })?;
        self.is_connected = true;
        Ok(self)
    }

    fn enter(
        &self,
        state: ibv_qp_state::Type,
        given: Mask,
        fill: impl FnOnce(&mut ibv_qp_attr),
    ) -> Result<(), CallError> {
        enter(self.path.domain.library(), &self.raw, state, given, fill)
    }

    /// What the other end needs in order to connect. Once connected, the limits are the lesser of the two ends'.
    pub fn terms(&self) -> PairTerms {
        self.terms
    }

    pub fn is_connected(&self) -> bool {
        self.is_connected
    }

    /// Once pinned, it lets the other end read `bytes`, and nothing else.
    pub fn loan(&self, bytes: &[u8]) -> Extent {
        self.extent(bytes.as_ptr(), bytes.len(), ibv_access_flags::IBV_ACCESS_REMOTE_READ)
    }

    /// Once pinned, it lets our own READs land in `room`. The other end cannot reach it.
    pub fn room(&self, room: &mut [u8]) -> Extent {
        self.extent(room.as_mut_ptr(), room.len(), ibv_access_flags::IBV_ACCESS_LOCAL_WRITE)
    }

    fn extent(&self, start: *const u8, len: usize, access: ibv_access_flags) -> Extent {
        Extent {
            protection: self.protection.clone(),
            start: start.expose_provenance(),
            len,
            access,
        }
    }

    /// Starts to fill all of `room`. The completion gives `label` back.
    pub fn read(&mut self, from: RemoteKey, room: &Pinned, label: usize) -> Result<(), CallError> {
        // SAFETY: the objects are alive, and all zeros is a valid request. The driver copies the
        // request, and the device writes only while `room` is registered.
        check("post a READ", unsafe {
            let room = &*room.raw.raw();
            let (addr, length) = (room.addr.addr() as u64, room.length as u32);
            let mut piece = ibv_sge { addr, length, lkey: room.lkey };
            let mut work: ibv_send_wr = mem::zeroed();
            (work.wr_id, work.opcode) = (label as u64, ibv_wr_opcode::IBV_WR_RDMA_READ);
            (work.sg_list, work.num_sge) = (&raw mut piece, 1);
            work.send_flags = ibv_send_flags::IBV_SEND_SIGNALED.0;
            work.wr.rdma = rdma_t { remote_addr: from.address, rkey: from.key };
            ibv_post_send(self.raw.raw(), &mut work, &mut ptr::null_mut())
        })
    }

    /// The label of the next READ that has ended, and whether it succeeded. None does after one
    /// has failed.
    pub fn next_completion(&mut self) -> Option<(usize, bool)> {
        self.completions.poll().map(|completion| (completion.id as usize, completion.succeeded))
    }
}
