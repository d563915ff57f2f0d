//! Spinwire as an external libfabric provider, and so as a network for Open MPI and MPICH.
//!
//! A domain is a node, and an endpoint is a worker that the program polls by reading a completion
//! queue or a counter. [`ffi`] turns libfabric's calls and pointers into safe values; the other
//! modules hold the rules, and import nothing from it.

mod address_vector;
mod atomic;
mod attributes;
#[allow(unsafe_code)]
mod buffer;
mod counter;
mod domain;
mod endpoint;
mod errno;
#[allow(unsafe_code)]
mod ffi;
#[allow(unsafe_code)]
mod log;
mod naming;
mod queue;
mod wait_object;

/// libfabric's types and constants.
#[allow(warnings, unsafe_code, unsafe_op_in_unsafe_fn)]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks)]
mod sys {
    include!(concat!(env!("OUT_DIR"), "/libfabric.rs"));

    /// `FI_ADDR_UNSPEC` and `FI_ADDR_NOTAVAIL`, which the headers write as casts.
    pub const NO_ADDRESS: fi_addr_t = fi_addr_t::MAX;

    impl fi_domain_attr {
        /// It is in a union since libfabric 2.0.
        pub fn data_progress(&mut self) -> &mut fi_progress {
            #[cfg(libfabric_1)]
            return &mut self.data_progress;
            #[cfg(not(libfabric_1))]
            return unsafe { &mut self.__bindgen_anon_1.data_progress };
        }
    }

    /// `FI_VERSION`.
    pub const fn version(major: u32, minor: u32) -> u32 {
        major << 16 | minor
    }
}
