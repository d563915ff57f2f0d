//! Standard error, for what will end the job, and libfabric's log, which `FI_LOG_LEVEL` turns on.
//!
//! The log's functions are looked up in the libfabric that is already loaded. One that is built into an
//! MPI library hides them, and then nothing is logged.

use std::ffi::{CStr, CString, c_char, c_int, c_void};
use std::fmt::Display;
use std::mem::transmute;
use std::sync::OnceLock;

pub use spinwire_mpi::fatal;

use crate::sys::*;

type Enabled = unsafe extern "C" fn(*const fi_provider, fi_log_level, fi_log_subsys) -> c_int;
type Write = unsafe extern "C" fn(
    *const fi_provider,
    fi_log_level,
    fi_log_subsys,
    *const c_char,
    c_int,
    *const c_char,
    ...
);
type Define = unsafe extern "C" fn(
    *const fi_provider,
    *const c_char,
    fi_param_type,
    *const c_char,
    ...
) -> c_int;

/// With the address of the provider.
static LOG: OnceLock<(Enabled, Write, usize)> = OnceLock::new();

/// Finds the log, reports panics, and lists our parameter for `fi_info -e`.
///
/// # Safety
///
/// `provider` stays valid for good.
pub unsafe fn start(provider: *mut fi_provider) {
    spinwire_mpi::report_panics();
    // SAFETY: nothing new is loaded, and each function is given the type that its header declares.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD);
        if library.is_null() {
            return;
        }
        let find = |name: &CStr| libc::dlsym(library, name.as_ptr());
        let enabled = transmute::<*mut c_void, Option<Enabled>>(find(c"fi_log_enabled"));
        let write = transmute::<*mut c_void, Option<Write>>(find(c"fi_log"));
        if let Some((enabled, write)) = enabled.zip(write) {
            LOG.get_or_init(|| (enabled, write, provider.expose_provenance()));
        }
        if let Some(define) = transmute::<*mut c_void, Option<Define>>(find(c"fi_param_define")) {
            let help = c"A folder to which each endpoint writes its counters when it closes.";
            define(provider, c"counters_dir".as_ptr(), FI_PARAM_STRING, help.as_ptr());
        }
        // The reference is kept, so that the functions outlive any thread of ours.
    }
}

pub fn warn(text: impl Display) {
    write(FI_LOG_WARN, &text);
}

pub fn info(text: impl Display) {
    write(FI_LOG_INFO, &text);
}

fn write(level: fi_log_level, text: &dyn Display) {
    let Some(&(enabled, write, provider)) = LOG.get() else { return };
    let provider = std::ptr::with_exposed_provenance(provider);
    // SAFETY: the format takes one string, and gets one.
    unsafe {
        if enabled(provider, level, FI_LOG_CORE) != 0 {
            let text = CString::new(text.to_string()).unwrap_or_default();
            write(provider, level, FI_LOG_CORE, c"".as_ptr(), 0, c"%s\n".as_ptr(), text.as_ptr());
        }
    }
}
