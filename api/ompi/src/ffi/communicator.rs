//! Communicators, each with a table from its ranks to peers, and the processes behind those ranks.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use spinwire::{Address, Peer};

use super::sys::*;

/// It lives as long as the call, the request or the message that it came with.
#[derive(Clone, Copy)]
pub struct Communicator(pub(super) *mut ompi_communicator_t);

struct Table {
    context: u32,
    /// The bits of each rank's peer, or zero until it is first named.
    peers: Box<[AtomicU64]>,
}

impl Communicator {
    /// # Safety
    ///
    /// Open MPI is adding the communicator.
    pub(super) unsafe fn attach_table(self) {
        // SAFETY: the field is the component's, and the remote group is the local one unless there are two.
        unsafe {
            let ranks = 0..(*(*self.0).c_remote_group).grp_proc_count;
            let peers = ranks.map(|_| AtomicU64::new(0)).collect();
            let table = Table { context: spinwire_context(self.0), peers };
            (*self.0).c_pml_comm = Box::into_raw(Box::new(table)).cast();
        }
    }

    /// # Safety
    ///
    /// Open MPI is deleting the communicator, which it had added.
    pub(super) unsafe fn drop_table(self) {
        // SAFETY: the box that `attach_table` made.
        drop(unsafe { Box::<Table>::from_raw(std::mem::take(&mut (*self.0).c_pml_comm).cast()) });
    }

    #[inline(always)]
    fn table(&self) -> &Table {
        // SAFETY: Open MPI adds a communicator before it is used.
        unsafe { &*(*self.0).c_pml_comm.cast() }
    }

    #[inline(always)]
    pub fn context(self) -> u32 {
        self.table().context
    }

    #[inline(always)]
    pub fn own_rank(self) -> c_int {
        // SAFETY: it is live.
        unsafe { (*self.0).c_my_rank }
    }

    #[inline(always)]
    fn place(&self, rank: c_int) -> Option<&AtomicU64> {
        self.table().peers.get(rank as usize)
    }

    /// The peer of `rank`, if it has been [noted](Self::note_peer).
    #[inline(always)]
    pub fn peer(self, rank: c_int) -> Option<Peer> {
        let bits = self.place(rank)?.load(Relaxed);
        (bits != 0).then_some(Peer::from_bits(bits))
    }

    pub fn note_peer(self, rank: c_int, peer: Peer) {
        self.place(rank).into_iter().for_each(|place| place.store(peer.to_bits(), Relaxed));
    }

    pub fn process(self, rank: c_int) -> Option<Process> {
        // SAFETY: the rank is one of the communicator's.
        self.place(rank).map(|_| Process(unsafe { spinwire_peer_lookup(self.0, rank) }))
    }
}

#[derive(Clone, Copy)]
pub struct Process(pub(super) *mut ompi_proc_t);

impl Process {
    /// Its job, and its rank there.
    pub fn name(self) -> (u32, u32) {
        // SAFETY: it lives as long as the call that it came with.
        let name = unsafe { (*self.0).super_.proc_name };
        (name.jobid, name.vpid)
    }

    pub fn is_this_one(self) -> bool {
        // SAFETY: it is set before any component is started.
        self.0 == unsafe { ompi_proc_local_proc }
    }

    /// What it published as it started. This may ask the launcher, and block.
    pub fn address(self) -> Option<Address> {
        let mut bytes = [0u8; Address::LEN];
        // SAFETY: it writes no more than that length.
        let is_known =
            unsafe { spinwire_modex_receive(self.0, bytes.as_mut_ptr().cast(), bytes.len()) };
        Address::from_bytes(&bytes).ok().filter(|_| is_known)
    }
}
