//! What a program's pointers lead to, and the way from there into the domain.

use std::ffi::c_void;
use std::sync::Arc;

use super::shared::Shared;
use crate::endpoint::Endpoint;
use crate::errno::Result;
use crate::sys::*;

/// libfabric's structure for an object, followed by what is ours.
#[repr(C)]
pub struct Object<Public, Own> {
    public: Public,
    pub shared: Arc<Shared>,
    pub own: Own,
}

/// With the version of the interface that the program asked for.
pub type DomainObject = Object<fid_domain, u32>;
pub type EndpointObject = Object<fid_ep, usize>;

impl EndpointObject {
    /// A data call.
    #[inline(always)]
    pub fn with<R>(&self, work: impl FnOnce(&mut Endpoint) -> R) -> R {
        let key = self.own;
        self.shared.data(
            #[inline(always)]
            move |domain| work(&mut domain.endpoints[key]),
            |_| true,
        )
    }

    pub fn control<R>(&self, work: impl FnOnce(&mut Endpoint) -> R) -> R {
        self.shared.control(|domain| work(&mut domain.endpoints[self.own]))
    }
}

impl<Public, Own> Object<Public, Own> {
    /// The pointer that the program holds until it closes the object.
    pub fn open(public: Public, shared: &Arc<Shared>, own: Own) -> *mut Public {
        Box::into_raw(Box::new(Self { public, shared: shared.clone(), own })).cast()
    }

    /// # Safety
    ///
    /// `pointer` came from [`Self::open`], and is not closed while the result is used.
    #[inline(always)]
    pub unsafe fn at<'a, Any>(pointer: *mut Any) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*pointer.cast() }
    }

    /// Frees the object, unless `release` refuses.
    ///
    /// # Safety
    ///
    /// `pointer` came from [`Self::open`], and is not used again after a success.
    pub unsafe fn close(
        pointer: *mut fid,
        release: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            release(Self::at(pointer))?;
            drop(Box::from_raw(pointer.cast::<Self>()));
        }
        Ok(())
    }
}

/// The start of every object.
pub fn header(class: u32, context: *mut c_void, calls: &'static fi_ops) -> fid {
    fid { fclass: class as usize, context, ops: pointer(calls) }
}

/// libfabric never writes to a table, though its pointers would let it.
pub fn pointer<T>(table: &'static T) -> *mut T {
    std::ptr::from_ref(table).cast_mut()
}
