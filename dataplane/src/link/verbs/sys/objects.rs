//! The small objects of a device. In each, the object is declared, and so dropped, before those
//! that it was made from.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use rdma_sys::*;

use super::Device;
use super::device::{Extensions, set_nonblocking};
use super::library::{Library, Owned};
use super::mlx5::{AddressVector, address_vector};
use crate::base::Region;
use crate::link::verbs::error::CallError;

/// A protection domain: address handles and registered memory serve any queue pair in it.
pub struct Domain {
    pub(super) raw: Owned<ibv_pd>,
    pub(super) extensions: Extensions,
    device: Device,
}

impl Domain {
    pub fn new(device: Device, extended: bool) -> Result<Arc<Self>, CallError> {
        let raw = device.allocate_domain()?;
        let extensions = if extended { device.extensions() } else { Extensions::default() };
        Ok(Arc::new(Self { raw, extensions, device }))
    }

    pub fn device(&self) -> &Device {
        &self.device
    }

    pub(super) fn library(&self) -> &'static Library {
        self.device.library
    }
}

/// A domain whose queue pairs one thread at a time uses. They take no locks, and on mlx5 have a
/// doorbell register of their own.
pub(super) struct ThreadDomain {
    pub parent: Owned<ibv_pd>,
    _thread: Owned<ibv_td>,
}

impl ThreadDomain {
    /// Nothing if the provider has none, or none left. The caller keeps `domain` for longer.
    pub fn new(domain: &Domain) -> Option<Self> {
        let (calls, context) = (domain.extensions, domain.device.context.raw());
        let (action, free) = ("allocate a thread domain", calls.dealloc_td?);
        // SAFETY: the context and both domains are alive, and all zeros are valid attributes.
        unsafe {
            let raw = calls.alloc_td?(context, &mut mem::zeroed());
            let thread = Owned::new(action, raw, free).ok()?;
            let (pd, td) = (domain.raw.raw(), thread.raw());
            let mut attributes = ibv_parent_domain_init_attr { pd, td, ..mem::zeroed() };
            let raw = calls.alloc_parent_domain?(context, &mut attributes);
            let parent = Owned::new(action, raw, domain.library().ibv_dealloc_pd).ok()?;
            Some(Self { parent, _thread: thread })
        }
    }
}

/// Registers memory with relaxed PCIe ordering. That is safe while nothing reads what the device
/// writes before its completion, which still follows the bytes.
pub(super) fn register(
    library: &Library,
    protection: &Owned<ibv_pd>,
    (start, len): (*mut u8, usize),
    access: u32,
) -> Result<Owned<ibv_mr>, CallError> {
    // SAFETY: the kernel checks the range, and pins its pages until they are deregistered.
    let attempt = |access: u32| unsafe {
        let raw = (library.ibv_reg_mr)(protection.raw(), start.cast(), len, access as _);
        Owned::new("register memory", raw, library.ibv_dereg_mr)
    };
    // A driver should ignore the flag if it lacks the feature, but some versions refuse it.
    attempt(access | ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0).or_else(|_| attempt(access))
}

pub struct Registration {
    raw: Owned<ibv_mr>,
    _domain: Arc<Domain>,
}

impl Registration {
    pub fn for_sending(domain: &Arc<Domain>, region: &Region) -> Result<Self, CallError> {
        Self::new(domain, region, 0)
    }

    pub(super) fn new(
        domain: &Arc<Domain>,
        region: &Region,
        access: u32,
    ) -> Result<Self, CallError> {
        let memory = (region.as_ptr(), region.bytes().len());
        let raw = register(domain.library(), &domain.raw, memory, access)?;
        Ok(Self { raw, _domain: domain.clone() })
    }

    pub(super) fn key(&self) -> u32 {
        // SAFETY: the object is alive.
        unsafe { (*self.raw.raw()).lkey }
    }
}

pub struct AddressHandle {
    pub(super) raw: Owned<ibv_ah>,
    pub(super) domain: Arc<Domain>,
    pub(super) attributes: ibv_ah_attr,
    pub(super) vector: AddressVector,
    /// The handle to use instead, once the path has changed.
    pub successor: OnceLock<Arc<Self>>,
}

impl AddressHandle {
    pub fn new(domain: &Arc<Domain>, mut attributes: ibv_ah_attr) -> Result<Self, CallError> {
        let library = domain.library();
        // SAFETY: the domain is alive, and the attributes are plain values.
        let raw = unsafe {
            let raw = (library.ibv_create_ah)(domain.raw.raw(), &mut attributes);
            Owned::new("create an address handle", raw, library.ibv_destroy_ah)
        }?;
        let vector = address_vector(domain, &raw);
        Ok(Self { raw, domain: domain.clone(), attributes, vector, successor: OnceLock::new() })
    }

    pub(super) fn latest(&self) -> &Self {
        std::iter::successors(Some(self), |it| it.successor.get().map(Arc::as_ref))
            .last()
            .unwrap_or(self)
    }
}

/// A descriptor that an armed completion queue makes readable.
pub struct Channel {
    pub(super) raw: Owned<ibv_comp_channel>,
    domain: Arc<Domain>,
}

impl Channel {
    pub fn new(domain: &Arc<Domain>) -> Result<Arc<Self>, CallError> {
        let library = domain.library();
        // SAFETY: the context is open.
        let raw = unsafe {
            let raw = (library.ibv_create_comp_channel)(domain.device.context.raw());
            Owned::new("create a completion channel", raw, library.ibv_destroy_comp_channel)
        }?;
        let channel = Self { raw, domain: domain.clone() };
        set_nonblocking(channel.as_fd())?;
        Ok(Arc::new(channel))
    }

    /// Makes the descriptor unreadable again, and returns how many events there were.
    pub(super) fn clear(&self) -> u32 {
        let library = self.domain.library();
        let (mut queue, mut context, mut events) = (ptr::null_mut(), ptr::null_mut(), 0);
        // SAFETY: an event names a live queue, whose destruction waits for the acknowledgement.
        unsafe {
            while (library.ibv_get_cq_event)(self.raw.raw(), &mut queue, &mut context) == 0 {
                (library.ibv_ack_cq_events)(queue, 1);
                events += 1;
            }
        }
        events
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw((*self.raw.raw()).fd) }
    }
}
