//! The order in which the adapter sees our loads and stores.
//!
//! Rings and doorbell records are ordinary cached memory, which the adapter reaches coherently. Its
//! registers are mapped write-combining. Each function is also a barrier to the compiler.
//!
//! On aarch64 Rust's fences will not do: they are for the inner shareable domain, which is the
//! cores, and a device is in the outer one.

/// On other processors there is no direct path.
pub const ARE_KNOWN: bool =
    cfg!(all(any(target_arch = "x86_64", target_arch = "aarch64"), target_endian = "little"));

/// The widest store that every such processor has.
#[cfg(target_arch = "x86_64")]
pub type Wide = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
pub type Wide = std::arch::aarch64::uint32x4_t;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub type Wide = u128;

macro_rules! barrier {
    (x86_64: $x86_64:literal, aarch64: $aarch64:literal) => {
        // SAFETY: a barrier changes no register and no memory.
        unsafe {
            #[cfg(target_arch = "x86_64")]
            std::arch::asm!($x86_64, options(nostack, preserves_flags));
            #[cfg(target_arch = "aarch64")]
            std::arch::asm!($aarch64, options(nostack, preserves_flags));
        }
    };
}

/// Earlier stores to memory are seen before later ones.
///
/// x86-64 keeps stores to cached memory in order, and `memcpy` fences any that bypass the cache.
/// aarch64 keeps no order between stores to different addresses.
#[inline(always)]
pub fn stores() {
    barrier!(x86_64: "", aarch64: "dmb oshst");
}

/// Earlier loads are done before later loads and stores.
///
/// x86-64 lets neither pass a load from cached memory: a load that ran early is replayed if the
/// adapter writes its line meanwhile. On aarch64 a branch on a loaded value holds no later load back.
#[inline(always)]
pub fn loads() {
    barrier!(x86_64: "", aarch64: "dmb oshld");
}

/// Earlier stores, to memory or to a register, leave the core before later ones.
///
/// On x86-64 write-combining stores are outside the usual order, and wait in a buffer until
/// `sfence` empties it. On aarch64 `dmb` would only order them, and `dsb` waits until they are done.
#[inline(always)]
pub fn flush() {
    barrier!(x86_64: "sfence", aarch64: "dsb st");
}
