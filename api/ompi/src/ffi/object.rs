//! The counts of references to Open MPI's objects. With one thread they are plain numbers.

use super::sys::*;
use super::uses_threads;

/// # Safety
///
/// `object` is live.
#[inline(always)]
pub unsafe fn retain(object: *mut opal_object_t) {
    // SAFETY: the caller's promise.
    unsafe {
        if uses_threads() { spinwire_retain(object) } else { (*object).obj_reference_count += 1 }
    }
}

/// # Safety
///
/// The caller has retained `object`, and uses it no more.
#[inline(always)]
pub unsafe fn release(object: *mut opal_object_t) {
    // SAFETY: the caller's promise.
    unsafe {
        if uses_threads() || (*object).obj_reference_count == 1 {
            spinwire_release(object)
        } else {
            (*object).obj_reference_count -= 1
        }
    }
}
