//! The C interface: libfabric's tables of calls, and the pointers that come through them.
//!
//! Every `extern` function here relies on the program keeping libfabric's rules: an object is one
//! that we opened and is not closed, a pointer leads to what the manual says, a buffer stays valid
//! until its operation ends, and calls obey the domain's threading model. Safety comments call
//! these "the rules".

mod address_vector;
mod atomic;
mod call;
mod counter;
mod domain;
mod endpoint;
mod fabric;
mod info;
mod memory;
mod object;
mod opened;
mod queue;
mod region;
mod rma;
mod shared;
mod transfer;
mod unsupported;
mod wait;

use std::cell::UnsafeCell;
use std::panic::catch_unwind;

use crate::attributes::NAME;
use crate::log;
use crate::sys::*;

/// libfabric skips a provider whose version is below the program's, and MPICH asks for that of the
/// library that it finds. Releases only append to the structures that we use.
const NEWEST_INTERFACE: u32 = version(2, 0xffff);

const fn number(digits: &str) -> u32 {
    match u32::from_str_radix(digits, 10) {
        Ok(number) => number,
        Err(_) => panic!("a part of the package's version is not a number"),
    }
}

struct Provider(UnsafeCell<fi_provider>);

// SAFETY: only libfabric reads and writes it, under its own lock.
unsafe impl Sync for Provider {}

static PROVIDER: Provider = Provider(UnsafeCell::new(fi_provider {
    version: version(
        number(env!("CARGO_PKG_VERSION_MAJOR")),
        number(env!("CARGO_PKG_VERSION_MINOR")),
    ),
    fi_version: NEWEST_INTERFACE,
    context: fi_context { internal: [std::ptr::null_mut(); 4] },
    name: NAME.as_ptr(),
    getinfo: Some(info::get),
    fabric: Some(fabric::open),
    cleanup: None,
}));

/// What libfabric calls when it has loaded the library.
#[unsafe(no_mangle)]
extern "C" fn fi_prov_ini() -> *mut fi_provider {
    // SAFETY: the provider is static.
    let _ = catch_unwind(|| unsafe { log::start(PROVIDER.0.get()) });
    PROVIDER.0.get()
}
