//! The direct path: the rings of an mlx5 queue pair, written and read without libmlx5.
//!
//! libibverbs still makes the objects and moves them between states. `mlx5dv_init_obj` says where
//! their rings are, and `<infiniband/mlx5dv.h>` has the layouts, which are big-endian.
//!
//! A ring takes its position from the doorbell records. So one that is made again after a repair
//! is right, whether the queue pair was resumed, reset or replaced.

mod barrier;
mod completions;
mod receive;
mod send;
#[cfg(test)]
#[path = "../../../../../tests/mlx5_entries/mod.rs"]
mod tests;

use std::ffi::{c_int, c_void};
use std::mem;
use std::sync::LazyLock;

use rdma_sys::{ibv_ah, ibv_device};

use super::library::Owned;
use super::{Domain, QueuePair};
pub use receive::ReceiveRing;
pub use send::SendRing;

/// The unit of the send queue, and the size of a completion.
const BLOCK: usize = 64;
/// The unit of a work queue entry.
const SEGMENT: usize = 16;
type Segment = [u32; 4];

/// `mlx5_wqe_av`: the part of an entry that says where the datagram goes.
pub type AddressVector = [Segment; 3];

#[repr(C)]
struct WorkQueue {
    start: *mut u8,
    count: u32,
    stride: u32,
}

/// `mlx5dv_qp`.
#[repr(C)]
struct PairLayout {
    /// The doorbell records of the receive queue and the send queue.
    records: *mut u32,
    sends: WorkQueue,
    receives: WorkQueue,
    register: *mut u8,
    /// Of each half. Zero if the register takes no entries.
    register_size: u32,
    _optional: [u64; 5],
}

/// `mlx5dv_cq`.
#[repr(C)]
struct CompletionLayout {
    start: *mut u8,
    /// The doorbell records for the consumer's index and for arming.
    records: *mut u32,
    count: u32,
    stride: u32,
    registers: *mut u8,
    number: u32,
    _optional: u64,
}

/// The places of objects in `mlx5dv_obj`, and their bits in its mask.
const QUEUE_PAIR: usize = 0;
const COMPLETION_QUEUE: usize = 1;
const ADDRESS_HANDLE: usize = 5;

struct Library {
    is_supported: unsafe extern "C" fn(*mut ibv_device) -> bool,
    init_obj: unsafe extern "C" fn(*mut [[*mut c_void; 2]; 8], u64) -> c_int,
}

/// libmlx5, if it is the provider of `domain`.
fn library(domain: &Domain) -> Option<&'static Library> {
    // SAFETY: the library's initialisers have no preconditions, each signature is the header's, and
    // the library is never unloaded.
    static LIBRARY: LazyLock<Option<Library>> = LazyLock::new(|| unsafe {
        let library = Box::leak(Box::new(libloading::Library::new("libmlx5.so.1").ok()?));
        Some(Library {
            is_supported: *library.get(b"mlx5dv_is_supported").ok()?,
            init_obj: *library.get(b"mlx5dv_init_obj").ok()?,
        })
    });
    // SAFETY: the context is open, and keeps its device.
    LIBRARY
        .as_ref()
        .filter(|it| unsafe { (it.is_supported)((*domain.device().context.raw()).device) })
}

pub fn is_mlx5(domain: &Domain) -> bool {
    library(domain).is_some()
}

/// # Safety
/// `object` is of `domain` and of this `kind`, and `Layout` is what libmlx5 fills in for that.
unsafe fn layout<T, Layout>(domain: &Domain, kind: usize, object: &Owned<T>) -> Option<Layout> {
    let init_obj = library(domain).filter(|_| barrier::ARE_KNOWN)?.init_obj;
    // SAFETY: the caller's promise. All zeros ask for none of the optional fields.
    unsafe {
        let (mut objects, mut layout): ([[*mut c_void; 2]; 8], Layout) = mem::zeroed();
        objects[kind] = [object.raw().cast(), (&raw mut layout).cast()];
        (init_obj(&mut objects, 1 << kind) == 0).then_some(layout)
    }
}

fn pair_layout(pair: &QueuePair) -> Option<PairLayout> {
    // SAFETY: the kind and the layout are a queue pair's.
    let layout: PairLayout = unsafe { layout(&pair.domain, QUEUE_PAIR, &pair.raw) }?;
    // Receives are longer when MLX5_QP_SIGNATURE has every entry signed.
    let strides = [layout.sends.stride, layout.receives.stride];
    (strides == [BLOCK as u32, SEGMENT as u32]).then_some(layout)
}

/// With no queue pair or Q_Key yet. All zeros on other providers.
pub fn address_vector(domain: &Domain, handle: &Owned<ibv_ah>) -> AddressVector {
    // SAFETY: `mlx5dv_ah` is a pointer into the handle, and a mask.
    unsafe {
        let found = layout::<_, [*const AddressVector; 2]>(domain, ADDRESS_HANDLE, handle);
        found.map(|it| *it[0]).unwrap_or_default()
    }
}

/// The first segment of an address vector: a remote queue pair's Q_Key and number, and the path's
/// LID, rate and service level.
#[derive(Clone, Copy)]
pub struct Remote {
    qkey: u32,
    rest: [u32; 2],
}

impl Remote {
    const EXTENDED_VECTOR: u32 = 1 << 31;

    /// `vector` is that of the path's address handle.
    pub fn new(queue_pair: u32, qkey: u32, [[.., path], ..]: AddressVector) -> Self {
        Self { qkey: qkey.to_be(), rest: [(queue_pair | Self::EXTENDED_VECTOR).to_be(), path] }
    }

    #[inline(always)]
    pub fn qkey(self) -> u32 {
        u32::from_be(self.qkey)
    }

    #[inline(always)]
    pub fn queue_pair(self) -> u32 {
        u32::from_be(self.rest[0]) & !Self::EXTENDED_VECTOR
    }

    /// The whole vector.
    #[inline(always)]
    pub fn at(self, [_, second, third]: AddressVector) -> AddressVector {
        let first: [u64; 2] = [self.qkey.into(), zerocopy::transmute!(self.rest)];
        [zerocopy::transmute!(first), second, third]
    }
}

/// `mlx5_wqe_data_seg`: registered memory for the adapter to read or write.
#[inline]
fn data_segment(start: *const u8, len: usize, key: u32) -> Segment {
    let address = start.expose_provenance() as u64;
    [len as u32, key, (address >> 32) as u32, address as u32].map(u32::to_be)
}
