//! The receiving queue pair and its ring of buffers.
//!
//! Receives complete in the order that they were posted. So each buffer's work request is built
//! once, chained to the others of its group, and a group is posted again with one call.

use std::ptr;
use std::sync::Arc;

use rdma_sys::*;

use super::completion_queue::Completion;
use super::library::check;
use super::mlx5::ReceiveRing;
use super::{Channel, Domain, QueuePair, Registration};
use crate::base::{MAX_PACKET, Region};
use crate::link::verbs::error::CallError;

/// The device puts this much room for a global route header before each datagram.
pub(super) const GRH: usize = 40;
/// Where a datagram starts in its buffer: on a cache line.
const PAYLOAD: usize = 64;
pub(super) const STRIDE: usize = PAYLOAD + MAX_PACKET;
pub(super) const ROOM: usize = GRH + MAX_PACKET;
pub(super) const GROUP: usize = 16;

#[repr(C)]
struct Request {
    work: ibv_recv_wr,
    piece: ibv_sge,
}

/// A receive that completed with an error.
pub struct Failed;

pub struct ReceiveQueue {
    pair: QueuePair,
    /// The direct path, which takes the place of `requests`.
    ring: Option<ReceiveRing>,
    wants_ring: bool,
    /// They point to one another, so the vector is reached only through its raw pointer.
    requests: Vec<Request>,
    /// The first buffer that is not posted, and how many from there on are not.
    oldest: usize,
    spent: usize,
    registration: Registration,
    buffers: Region,
}

// SAFETY: the pointers lead only into memory that the queue owns.
unsafe impl Send for ReceiveQueue {}

impl ReceiveQueue {
    /// The size of the region for `depth` buffers.
    pub fn bytes_for(depth: usize) -> usize {
        depth / GROUP * GROUP * STRIDE
    }

    pub fn new(
        domain: &Arc<Domain>,
        channel: &Arc<Channel>,
        buffers: Region,
        depth: usize,
        is_direct: bool,
        is_stamped: bool,
    ) -> Result<Self, CallError> {
        let depth = depth / GROUP * GROUP;
        assert!(depth > GROUP && buffers.bytes().len() >= depth * STRIDE);
        let access = ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0;
        let registration = Registration::new(domain, &buffers, access)?;
        let mut requests = Vec::<Request>::with_capacity(depth);
        for index in 0..depth {
            let datagram = (buffers.as_ptr().expose_provenance() + index * STRIDE + PAYLOAD) as u64;
            let request = requests.as_mut_ptr().wrapping_add(index);
            let is_last = (index + 1) % GROUP == 0;
            let next = if is_last { ptr::null_mut() } else { request.wrapping_add(1).cast() };
            // SAFETY: `request` is within the vector's allocation, which never moves.
            let sg_list = unsafe { &raw mut (*request).piece };
            let length = ROOM as u32;
            requests.push(Request {
                work: ibv_recv_wr { wr_id: datagram, next, sg_list, num_sge: 1 },
                piece: ibv_sge { addr: datagram - GRH as u64, length, lkey: registration.key() },
            });
        }
        Ok(Self {
            pair: QueuePair::new(domain, (Some(channel), is_stamped), 1, depth, 0)?,
            ring: None,
            wants_ring: is_direct,
            requests,
            oldest: 0,
            spent: 0,
            registration,
            buffers,
        })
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

    /// How many buffers are always posted between two polls.
    pub fn capacity(&self) -> usize {
        self.requests.len() - GROUP
    }

    /// Fills a queue pair that has just been started.
    #[cold]
    pub fn post_all(&mut self) -> Result<(), CallError> {
        let (first, depth) = (self.buffers.as_ptr().wrapping_add(PAYLOAD), self.requests.len());
        // SAFETY: the pair is empty, and it and the buffers are ours.
        let ring =
            || unsafe { ReceiveRing::new(&self.pair, first, depth, self.registration.key()) };
        self.ring = self.wants_ring.then(ring).flatten();
        while self.ring.is_none() && self.pair.completions.poll().is_some() {}
        (self.oldest, self.spent) = (0, self.requests.len());
        (0..self.requests.len() / GROUP).try_for_each(|_| self.post_group())
    }

    /// The next datagram, where it landed. It borrows the queue, so its buffer cannot be posted again
    /// meanwhile. If `IS_STAMPED`, `stamp` gets the adapter's cycles at its arrival.
    #[inline(always)]
    pub fn poll<const IS_STAMPED: bool>(
        &mut self,
        stamp: &mut Option<u64>,
    ) -> Option<Result<&mut [u8], Failed>> {
        let (start, len, cycles) = match &mut self.ring {
            Some(ring) => ring.poll().map(|(start, len, cycles)| (start, len, Some(cycles)))?,
            None => {
                let Completion { id, succeeded, len, cycles } =
                    self.pair.completions.poll_for::<IS_STAMPED>()?;
                (ptr::with_exposed_provenance(id as usize), if succeeded { len } else { 0 }, cycles)
            }
        };
        *stamp = cycles.filter(|_| IS_STAMPED);
        self.spent += 1;
        let len = len.wrapping_sub(GRH as u32) as usize;
        if len > MAX_PACKET {
            return Some(Err(Failed));
        }
        // SAFETY: that is in a buffer that the device has finished with.
        Some(Ok(unsafe { std::slice::from_raw_parts_mut(start.cast_mut(), len) }))
    }

    #[inline]
    pub fn has_spent_group(&self) -> bool {
        self.spent >= GROUP
    }

    /// Gives the device the oldest spent group back.
    #[inline]
    pub fn post_group(&mut self) -> Result<(), CallError> {
        assert!(self.has_spent_group());
        let index = self.oldest;
        self.spent -= GROUP;
        self.oldest += GROUP;
        if self.oldest == self.requests.len() {
            self.oldest = 0;
        }
        if let Some(ring) = &mut self.ring {
            ring.post_group(index);
            return Ok(());
        }
        let (first, mut refused) =
            (self.requests.as_mut_ptr().wrapping_add(index), ptr::null_mut());
        // SAFETY: the chain and its buffers are ours, and outlive the queue pair.
        check("post receives", unsafe {
            ibv_post_recv(self.pair.raw.raw(), first.cast(), &mut refused)
        })
    }

    /// Has the next completion make the channel readable.
    pub fn arm(&mut self) {
        let events = self.pair.channel.as_ref().map_or(0, |channel| channel.clear());
        if let Some(ring) = &mut self.ring {
            return ring.arm(events);
        }
        // SAFETY: the object is alive.
        unsafe { ibv_req_notify_cq(self.pair.completions.raw.raw(), 0) };
    }
}
