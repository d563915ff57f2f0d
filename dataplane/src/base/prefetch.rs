//! Hints that bring memory, or code, into this core's caches. They do nothing except on x86-64.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};

/// Where the caller's own code lies, once this is inlined there.
#[inline(always)]
pub fn code_address() -> usize {
    #[cfg_attr(not(target_arch = "x86_64"), allow(unused_mut))]
    let mut address = 0;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it only copies one register to another.
    unsafe {
        std::arch::asm!("lea {}, [rip]", inout(reg) address, options(nomem, nostack, preserves_flags));
    }
    address
}

/// The addresses need not be mapped.
#[inline]
pub fn prefetch(addresses: Range<usize>) {
    for _line in addresses.step_by(64) {
        #[cfg(target_arch = "x86_64")]
        // SAFETY: a prefetch reads nothing into the program, and cannot fault.
        unsafe {
            use std::arch::x86_64::{_MM_HINT_T1, _mm_prefetch};
            _mm_prefetch::<_MM_HINT_T1>(std::ptr::without_provenance(_line));
        }
    }
}

/// Starts to take a line from the other cores, so that a store finds it here.
#[inline(always)]
pub fn prefetch_to_write(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: as above. CPUs that lack the instruction ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) _address, options(nostack, preserves_flags, readonly));
    }
}

/// Where a writer's next bytes go. Clones share it, so that they can prefetch there.
#[derive(Clone, Default)]
pub struct Cursor(Arc<AtomicPtr<u8>>);

impl Cursor {
    #[inline(always)]
    pub fn get(&self) -> *mut u8 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, next: *mut u8) {
        self.0.store(next, Relaxed);
    }
}
