//! A sending queue pair and its prebuilt work requests.

use std::cell::Cell;
use std::ffi::c_int;
use std::mem::{self, MaybeUninit};
use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::completion_queue::Completion;
use super::{AddressHandle, Domain, QueuePair, Registration};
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
    remote_qpn: u32,
    remote_qkey: u32,
    pub(super) handle: Arc<AddressHandle>,
}

// SAFETY: `handle` keeps what the pointer leads to, and any thread may use that.
unsafe impl Send for Target {}

impl Target {
    pub fn new(handle: Arc<AddressHandle>, remote_qpn: u32, remote_qkey: u32) -> Self {
        Self { current: Cell::new(Arc::as_ptr(&handle)), remote_qpn, remote_qkey, handle }
    }

    #[inline]
    fn current(&self) -> &AddressHandle {
        // SAFETY: `handle` keeps itself and its successors alive.
        unsafe { &*self.current.get() }
    }

    /// Takes the latest path.
    #[inline]
    pub fn up_to_date(&self) -> &Self {
        if self.current().successor.get().is_some() {
            std::hint::cold_path();
            self.current.set(self.current().latest());
        }
        self
    }
}

pub struct Outgoing<'a> {
    pub target: &'a Target,
    /// In registered memory. Unless they fit inline, the device reads them until a later signal.
    pub bytes: &'a [u8],
    /// Asks for a completion, which gives this number back. It is not zero.
    pub signal: Option<u64>,
}

/// The driver would not take a send.
pub struct Refused;

#[repr(C)]
struct Request {
    piece: ibv_sge,
    work: ibv_send_wr,
}

pub struct SendQueue {
    pair: QueuePair,
    /// The provider's own, looked up once.
    post: PostFunction,
    /// One for lone inline sends, then a chain's worth. They point into themselves, so the vector
    /// is reached only through its raw pointer.
    requests: Vec<Request>,
    _memory: Arc<Registration>,
}

// SAFETY: the pointers that are followed lead only into memory that the queue owns.
unsafe impl Send for SendQueue {}

impl SendQueue {
    /// The most sends in one post.
    pub const CHAIN: usize = 32;

    pub fn new(
        domain: &Arc<Domain>,
        memory: &Arc<Registration>,
        depth: usize,
        inline: usize,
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
        Ok(Self {
            pair: QueuePair::new(domain, None, depth, 1, inline)?,
            // SAFETY: the context is open.
            post: unsafe { (*domain.device().context.raw()).ops.post_send }
                .expect("libibverbs fills in every call"),
            requests,
            _memory: memory.clone(),
        })
    }

    pub fn pair(&self) -> &QueuePair {
        &self.pair
    }

    #[inline]
    pub fn inline_limit(&self) -> usize {
        self.pair.inline_limit
    }

    /// Sends a copy of `bytes`, without a signal.
    #[inline]
    pub fn post_inline(&mut self, target: &Target, bytes: &[u8]) -> Result<(), Refused> {
        let request = self.requests.as_mut_ptr();
        // SAFETY: the first request is ours, and what it is aimed at is borrowed throughout.
        unsafe {
            self.aim(request, target, bytes);
            self.submit(request)
        }
    }

    /// Sends up to [`CHAIN`](Self::CHAIN) datagrams with one ring of the device's doorbell.
    #[inline]
    pub fn post<'a>(
        &mut self,
        chain: impl IntoIterator<Item = Outgoing<'a>>,
    ) -> Result<(), Refused> {
        let first = self.requests.as_mut_ptr().wrapping_add(1);
        let mut next = first;
        // SAFETY: at most `CHAIN` requests from `first` on are touched, and they are ours. What
        // they are aimed at is borrowed throughout.
        unsafe {
            for Outgoing { target, bytes, signal } in chain.into_iter().take(Self::CHAIN) {
                let request = next;
                next = request.add(1);
                self.aim(request, target, bytes);
                let copied = if bytes.len() <= self.inline_limit() { INLINE } else { 0 };
                (*request).work.send_flags = copied | signal.map_or(0, |_| SIGNALLED);
                (*request).work.wr_id = signal.unwrap_or(NO_SIGNAL);
                (*request).work.next =
                    next.wrapping_byte_add(mem::offset_of!(Request, work)).cast();
            }
            if next == first {
                return Ok(());
            }
            (*next.sub(1)).work.next = ptr::null_mut();
            self.submit(first)
        }
    }

    /// # Safety
    /// `request` is one of `self.requests`.
    #[inline]
    unsafe fn aim(&self, request: *mut Request, target: &Target, bytes: &[u8]) {
        debug_assert!(Arc::ptr_eq(&target.handle.domain, &self.pair.domain), "another adapter's");
        let Target { remote_qpn, remote_qkey, .. } = *target;
        // SAFETY: the caller's promise.
        unsafe {
            (*request).piece.addr = bytes.as_ptr().expose_provenance() as u64;
            (*request).piece.length = bytes.len() as u32;
            (*request).work.wr.ud =
                ud_t { ah: target.up_to_date().current().raw.raw(), remote_qpn, remote_qkey };
        }
    }

    /// # Safety
    /// `first` starts a chain of requests whose targets and bytes are still alive.
    #[inline]
    unsafe fn submit(&self, first: *mut Request) -> Result<(), Refused> {
        let mut refused = MaybeUninit::uninit();
        // SAFETY: the caller's promise.
        match unsafe {
            (self.post)(self.pair.raw.raw(), &raw mut (*first).work, refused.as_mut_ptr())
        } {
            0 => Ok(()),
            _ => Err(Refused),
        }
    }

    /// The next completion. Its identifier is the send's signal, or zero.
    #[inline]
    pub fn poll(&mut self) -> Option<Completion> {
        self.pair.completions.poll()
    }
}
