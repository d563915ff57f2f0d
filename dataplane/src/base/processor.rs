//! The make of the processor, for the few choices that were measured to depend on it.

use std::sync::LazyLock;

pub fn is_intel() -> bool {
    // Under a hypervisor, asking takes tens of microseconds.
    static IS_INTEL: LazyLock<bool> = LazyLock::new(|| {
        #[cfg(target_arch = "x86_64")]
        return std::arch::x86_64::__cpuid(0).ebx.to_le_bytes() == *b"Genu";
        #[cfg(not(target_arch = "x86_64"))]
        false
    });
    *IS_INTEL
}
