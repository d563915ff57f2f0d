//! Loading libibverbs at run time, so that a program starts on a host without it.
//!
//! rdma-sys gives the types and the header's inline functions, which call through tables in the
//! device's context. Nothing here may call one of its `extern` functions: that would link them.

use std::ffi::{c_char, c_int, c_void};
use std::io;
use std::ptr::NonNull;
use std::sync::LazyLock;

use rdma_sys::*;

use crate::link::verbs::Error;
use crate::link::verbs::error::CallError;

/// `ibv_async_event`, with a plain number for the kind: a newer library may send one unknown to us.
#[repr(C)]
pub struct RawEvent {
    pub element: ibv_async_event_element_t,
    pub kind: u32,
}

macro_rules! functions {
    ($($name:ident($($argument:ty),*) $(-> $result:ty)?;)*) => {
        pub struct Library {
            $(pub $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            /// Whether a forked child gets its own copy of registered pages.
            pub is_fork_safe: bool,
        }

        impl Library {
            fn find(library: &'static libloading::Library) -> Result<Self, libloading::Error> {
                // SAFETY: each signature is the header's, and the library is never unloaded.
                unsafe {
                    let status = library.get::<unsafe extern "C" fn() -> u32>(b"ibv_is_fork_initialized");
                    let is_fork_safe = status.is_ok_and(|status| status() == IBV_FORK_UNNEEDED);
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* is_fork_safe })
                }
            }
        }
    };
}

functions! {
    ibv_get_device_list(*mut c_int) -> *mut *mut ibv_device;
    ibv_free_device_list(*mut *mut ibv_device);
    ibv_get_device_name(*mut ibv_device) -> *const c_char;
    ibv_open_device(*mut ibv_device) -> *mut ibv_context;
    ibv_close_device(*mut ibv_context) -> c_int;
    ibv_query_device(*mut ibv_context, *mut ibv_device_attr) -> c_int;
    ibv_query_port(*mut ibv_context, u8, *mut ibv_port_attr) -> c_int;
    ibv_query_pkey(*mut ibv_context, u8, c_int, *mut u16) -> c_int;
    _ibv_query_gid_table(*mut ibv_context, *mut ibv_gid_entry, usize, u32, usize) -> isize;
    ibv_get_async_event(*mut ibv_context, *mut RawEvent) -> c_int;
    ibv_ack_async_event(*mut RawEvent);
    ibv_alloc_pd(*mut ibv_context) -> *mut ibv_pd;
    ibv_dealloc_pd(*mut ibv_pd) -> c_int;
    ibv_reg_mr(*mut ibv_pd, *mut c_void, usize, c_int) -> *mut ibv_mr;
    ibv_dereg_mr(*mut ibv_mr) -> c_int;
    ibv_create_ah(*mut ibv_pd, *mut ibv_ah_attr) -> *mut ibv_ah;
    ibv_destroy_ah(*mut ibv_ah) -> c_int;
    ibv_create_comp_channel(*mut ibv_context) -> *mut ibv_comp_channel;
    ibv_destroy_comp_channel(*mut ibv_comp_channel) -> c_int;
    ibv_get_cq_event(*mut ibv_comp_channel, *mut *mut ibv_cq, *mut *mut c_void) -> c_int;
    ibv_ack_cq_events(*mut ibv_cq, u32);
    ibv_create_cq(*mut ibv_context, c_int, *mut c_void, *mut ibv_comp_channel, c_int) -> *mut ibv_cq;
    ibv_destroy_cq(*mut ibv_cq) -> c_int;
    ibv_create_qp(*mut ibv_pd, *mut ibv_qp_init_attr) -> *mut ibv_qp;
    ibv_modify_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int) -> c_int;
    ibv_query_qp(*mut ibv_qp, *mut ibv_qp_attr, c_int, *mut ibv_qp_init_attr) -> c_int;
    ibv_destroy_qp(*mut ibv_qp) -> c_int;
    ibv_attach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_detach_mcast(*mut ibv_qp, *const ibv_gid, u16) -> c_int;
    ibv_fork_init() -> c_int;
}

impl Library {
    pub fn get() -> Result<&'static Self, Error> {
        static LIBRARY: LazyLock<Result<Library, String>> =
            LazyLock::new(|| Library::load().map_err(|error| error.to_string()));
        LIBRARY.as_ref().map_err(|cause| Error::NoLibrary(cause.clone()))
    }

    fn load() -> Result<Self, libloading::Error> {
        // SAFETY: the library's initialisers have no preconditions.
        let library = unsafe { libloading::Library::new("libibverbs.so.1") }?;
        let functions = Self::find(Box::leak(Box::new(library)))?;
        // It hides registered pages from children, and in older libraries even where the kernel
        // copies them. It fails only if the host has registered memory already, and our own buffers
        // are left out of a fork in any case.
        if !functions.is_fork_safe {
            // SAFETY: it has no preconditions.
            unsafe { (functions.ibv_fork_init)() };
        }
        Ok(functions)
    }
}

/// For calls that return zero or an error number.
#[inline]
pub fn check(action: &'static str, result: c_int) -> Result<(), CallError> {
    match result {
        0 => Ok(()),
        number => Err(CallError { action, source: io::Error::from_raw_os_error(number) }),
    }
}

/// An object of the library's. Its holder keeps alive the objects that it was made from.
pub struct Owned<T> {
    raw: NonNull<T>,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
    process: u32,
}

// SAFETY: libibverbs lets any thread use any object, and locks where it must. The queues that we
// have told it not to lock are used only through `&mut` of their port.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `raw` has just been returned by the call that `destroy` undoes.
    pub unsafe fn new(
        action: &'static str,
        raw: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> Result<Self, CallError> {
        let raw =
            NonNull::new(raw).ok_or(CallError { action, source: io::Error::last_os_error() })?;
        Ok(Self { raw, destroy, process: std::process::id() })
    }

    #[inline]
    pub fn raw(&self) -> *mut T {
        self.raw.as_ptr()
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // A forked child shares the device's descriptor, and would destroy its parent's object.
        if self.process == std::process::id() {
            // SAFETY: the object is ours, and nothing that was made from it is left.
            unsafe { (self.destroy)(self.raw()) };
        }
    }
}
