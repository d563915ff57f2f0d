//! A sending queue pair, which is given prebuilt work requests or has its ring written directly.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::completion_queue::Completion;
use super::mlx5::{AddressVector, Remote, SendRing};
use super::{AddressHandle, Domain, QueuePair, Registration};
use crate::base::MAX_PACKET;
use crate::link::verbs::error::CallError;

const INLINE: u32 = ibv_send_flags::IBV_SEND_INLINE.0;
const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;
/// The identifier of a send without a signal, which completes only if it fails.
const NO_SIGNAL: u64 = 0;

type PostFunction =
    unsafe extern "C" fn(*mut ibv_qp, *mut ibv_send_wr, *mut *mut ibv_send_wr) -> c_int;

/// A remote queue pair, and the path to it.
#[derive(Clone)]
pub struct Target {
    /// The newest of `handle` and its successors that a send has seen.
    current: Cell<*const AddressHandle>,
    remote: Cell<Remote>,
    /// Which of a port's send queues it keeps to.
    pub queue: u32,
    pub(super) handle: Arc<AddressHandle>,
}

// SAFETY: `handle` keeps what the pointer leads to, and any thread may use that.
unsafe impl Send for Target {}

impl Target {
    pub fn new(handle: Arc<AddressHandle>, remote_qpn: u32, remote_qkey: u32) -> Self {
        let remote = Cell::new(Remote::new(remote_qpn, remote_qkey, handle.vector));
        Self { current: Cell::new(Arc::as_ptr(&handle)), remote, queue: 0, handle }
    }

    /// The handle of the latest path.
    #[inline(always)]
    fn current(&self) -> &AddressHandle {
        // SAFETY: `handle` keeps itself and its successors alive.
        let current = unsafe { &*self.current.get() };
        if current.successor.get().is_none() { current } else { self.catch_up() }
    }

    #[cold]
    #[inline(never)]
    fn catch_up(&self) -> &AddressHandle {
        let (latest, remote) = (self.handle.latest(), self.remote.get());
        self.remote.set(Remote::new(remote.queue_pair(), remote.qkey(), latest.vector));
        self.current.set(latest);
        latest
    }

    #[inline(always)]
    fn vector(&self) -> AddressVector {
        // First, since it brings `remote` up to date.
        let handle = self.current();
        self.remote.get().at(handle.vector)
    }
}

pub struct Outgoing<'a> {
    pub target: &'a Target,
    /// In registered memory. Unless it is copied, the device reads it until a later signal.
    pub packet: &'a [u8; MAX_PACKET],
    pub len: usize,
    /// Asks for a completion, which gives this number back. It is not zero.
    pub signal: Option<u64>,
}

/// The driver would not take this many sends.
pub struct Refused(pub usize);

#[repr(C)]
struct Request {
    piece: ibv_sge,
    work: ibv_send_wr,
}

/// Its caller keeps count, and never has more sends incomplete than the depth.
pub struct SendQueue {
    pub(super) pair: QueuePair,
    /// The direct path, which takes the place of the next three fields.
    ring: Option<SendRing>,
    /// The provider's own, looked up once.
    post: PostFunction,
    /// One for lone inline sends, then a chain's worth. They point into themselves, so the vector
    /// is reached only through its raw pointer.
    requests: Vec<Request>,
    /// Those that staged requests point to.
    handles: Vec<Arc<AddressHandle>>,
    staged: usize,
    wants_ring: bool,
    memory: Arc<Registration>,
}

// SAFETY: the pointers that are followed lead only into memory that the queue owns.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// The most sends that can be staged.
    pub const CHAIN: usize = 32;

    pub fn new(
        domain: &Arc<Domain>,
        memory: &Arc<Registration>,
        depth: usize,
        inline: usize,
        is_direct: bool,
    ) -> Result<Self, CallError> {
        let mut requests = Vec::<Request>::with_capacity(1 + Self::CHAIN);
        for index in 0..=Self::CHAIN {
            // SAFETY: all zeros is a valid request.
            let mut request: Request = unsafe { mem::zeroed() };
            request.piece.lkey = memory.key();
            request.work.sg_list = requests.as_mut_ptr().wrapping_add(index).cast();
            request.work.num_sge = 1;
            request.work.opcode = ibv_wr_opcode::IBV_WR_SEND;
            request.work.send_flags = INLINE;
            request.work.wr_id = NO_SIGNAL;
            requests.push(request);
        }
        let mut queue = Self {
            pair: QueuePair::new(domain, (None, false), depth, 1, inline)?,
            ring: None,
            // SAFETY: the context is open.
            post: unsafe { (*domain.device().context.raw()).ops.post_send }
                .expect("libibverbs fills in every call"),
            requests,
            handles: Vec::with_capacity(Self::CHAIN),
            staged: 0,
            wants_ring: is_direct,
            memory: memory.clone(),
        };
        queue.restart();
        Ok(queue)
    }

    /// Goes on from where a repair has left the queue pair, and discards its completions.
    pub fn restart(&mut self) {
        // SAFETY: the pair is ours, and our caller keeps to the depth.
        let ring = || unsafe { SendRing::new(&self.pair, self.pair.sends(), self.memory.key()) };
        self.ring = self.wants_ring.then(ring).flatten();
        while self.poll().is_some() {}
    }

    pub fn pair(&self) -> &QueuePair {
        &self.pair
    }

    pub fn pair_mut(&mut self) -> &mut QueuePair {
        &mut self.pair
    }

    pub fn is_direct(&self) -> bool {
        self.ring.is_some()
    }

    #[inline]
    pub fn inline_limit(&self) -> usize {
        self.pair.inline_limit
    }

    #[inline]
    pub fn staged(&self) -> usize {
        self.staged
    }

    /// The quickest way to send, for short datagrams on the direct path while nothing is staged.
    /// It sends without a signal, and only if `take_slot` agrees.
    #[inline(always)]
    pub fn try_post_short<'a>(
        &mut self,
        target: &Target,
        packet: impl FnOnce() -> &'a [u8; MAX_PACKET],
        len: usize,
        take_slot: impl FnOnce() -> bool,
    ) -> bool {
        let Some(ring) = self.ring.as_mut().filter(|ring| ring.is_short(len) && take_slot()) else {
            return false;
        };
        ring.post_short(target.vector(), packet(), len);
        true
    }

    /// Has libibverbs send a copy of `bytes`, without a signal, while nothing is staged.
    #[inline(always)]
    pub fn post_inline(&mut self, target: &Target, bytes: &[u8]) -> Result<(), Refused> {
        debug_assert!(!self.is_direct());
        let request = self.requests.as_mut_ptr();
        // SAFETY: the first request is ours, and what it is aimed at is borrowed throughout.
        unsafe {
            self.aim(request, target, bytes);
            self.submit(request, 1)
        }
    }

    /// Sends what is staged, and this, which is copied if it fits inline.
    #[inline]
    pub fn post(&mut self, outgoing: Outgoing<'_>) -> Result<(), Refused> {
        self.write(outgoing);
        self.ring()
    }

    /// Adds a send to those of the next [`ring`](Self::ring). Only the direct path copies it now.
    #[inline]
    pub fn stage(&mut self, outgoing: Outgoing<'_>) {
        let handle = &outgoing.target.handle;
        if !self.is_direct() && !self.handles.last().is_some_and(|last| Arc::ptr_eq(last, handle)) {
            self.handles.push(handle.clone());
        }
        self.write(outgoing);
    }

    #[inline]
    fn write(&mut self, Outgoing { target, packet, len, signal }: Outgoing<'_>) {
        assert!(self.staged < Self::CHAIN);
        self.staged += 1;
        if let Some(ring) = &mut self.ring {
            return ring.stage(target.vector(), packet, len, signal);
        }
        let request = self.requests.as_mut_ptr().wrapping_add(self.staged);
        let copied = if len <= self.inline_limit() { INLINE } else { 0 };
        // SAFETY: the request is ours.
        unsafe {
            self.aim(request, target, &packet[..len]);
            (*request).work.send_flags = copied | signal.map_or(0, |_| SIGNALLED);
            (*request).work.wr_id = signal.unwrap_or(NO_SIGNAL);
            let next = request.wrapping_add(1).wrapping_byte_add(mem::offset_of!(Request, work));
            (*request).work.next = next.cast();
        }
    }

    /// Sends what is staged, with one ring of the device's doorbell.
    #[inline]
    pub fn ring(&mut self) -> Result<(), Refused> {
        let staged @ 1.. = mem::take(&mut self.staged) else { return Ok(()) };
        if let Some(ring) = &mut self.ring {
            ring.ring(staged);
            return Ok(());
        }
        let requests = self.requests.as_mut_ptr();
        // SAFETY: these requests have been written. Their handles are kept or still borrowed, and
        // their bytes are in the registered pool, which outlives the link.
        let posted = unsafe {
            (*requests.add(staged)).work.next = ptr::null_mut();
            self.submit(requests.add(1), staged)
        };
        self.handles.clear();
        posted
    }

    /// # Safety
    /// `request` is one of `self.requests`.
    #[inline]
    unsafe fn aim(&self, request: *mut Request, target: &Target, bytes: &[u8]) {
        debug_assert!(Arc::ptr_eq(&target.handle.domain, &self.pair.domain), "another adapter's");
        let (remote_qpn, remote_qkey) =
            (target.remote.get().queue_pair(), target.remote.get().qkey());
        // SAFETY: the caller's promise.
        unsafe {
            (*request).piece.addr = bytes.as_ptr().expose_provenance() as u64;
            (*request).piece.length = bytes.len() as u32;
            (*request).work.wr.ud =
                ud_t { ah: target.current().raw.raw(), remote_qpn, remote_qkey };
        }
    }

    /// # Safety
    /// `first` starts a chain of `count` requests whose targets and bytes are still alive.
    #[inline]
    unsafe fn submit(&self, first: *mut Request, count: usize) -> Result<(), Refused> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the caller's promise.
        match unsafe {
            (self.post)(self.pair.raw.raw(), &raw mut (*first).work, refused.as_mut_ptr())
        } {
            0 => Ok(()),
            _ => Err(Refused(count)),
        }
    }

    /// The next completion. Its identifier is the send's signal, or else no higher than one given before.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        match &mut self.ring {
            Some(ring) => ring.poll(),
            None => self.pair.completions.poll(),
        }
    }
}
