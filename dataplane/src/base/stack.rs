//! Telling, at the process's exit, whether the exiting thread is the one that is inside a call.
#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::atomic::AtomicU64;

/// Stores the stack pointer, which is never zero. That costs no more than storing a constant.
#[inline(always)]
pub fn store_stack_pointer(word: &AtomicU64) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: an aligned store, which is what a relaxed one compiles to.
    unsafe {
        std::arch::asm!("mov [{}], rsp", in(reg) word, options(nostack, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    {
        let local = std::mem::MaybeUninit::<u8>::uninit();
        word.store(local.as_ptr().addr() as u64, std::sync::atomic::Ordering::Relaxed);
    }
}

/// No stack pointer has this bit.
const IS_THREAD: u64 = 1 << 63;

#[inline(always)]
fn this_thread() -> u64 {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr() as u64) | IS_THREAD
}

/// In place of a stack pointer, for a function that is about to return. Its thread counts as its frame.
#[inline(always)]
pub fn store_thread(word: &AtomicU64) {
    word.store(this_thread(), std::sync::atomic::Ordering::Relaxed);
}

/// How the function that stored a stack pointer, and has not returned, stands to this thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Frame {
    /// It has called what runs now.
    Caller,
    /// A signal came between it and what runs now, so it may have been stopped anywhere.
    Interrupted,
    /// It is on another stack, or beyond a function that has no unwind table.
    Elsewhere,
}

#[derive(Default)]
#[repr(C)]
struct Walk {
    /// The stack pointers of the innermost frame, and of the last that was seen.
    lowest: usize,
    highest: usize,
    wanted: usize,
    has_met_signal: bool,
}

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, &mut Walk) -> c_int,
        walk: &mut Walk,
    ) -> c_int;
    fn _Unwind_GetCFA(frame: *mut c_void) -> usize;
    fn _Unwind_GetIPInfo(frame: *mut c_void, is_interrupted: &mut c_int) -> usize;
}

/// Goes outwards until it has passed the wanted address.
extern "C" fn visit(frame: *mut c_void, walk: &mut Walk) -> c_int {
    let mut is_interrupted = 0;
    // SAFETY: the unwinder's own frame, during its call.
    walk.highest = unsafe {
        _Unwind_GetIPInfo(frame, &mut is_interrupted);
        _Unwind_GetCFA(frame)
    };
    walk.lowest = walk.lowest.min(walk.highest);
    walk.has_met_signal |= is_interrupted != 0;
    (walk.highest > walk.wanted).into()
}

pub fn find_frame(stack_pointer: u64) -> Frame {
    if stack_pointer & IS_THREAD != 0 {
        return if stack_pointer == this_thread() { Frame::Caller } else { Frame::Elsewhere };
    }
    let mut walk = Walk { lowest: usize::MAX, wanted: stack_pointer as usize, ..Walk::default() };
    // SAFETY: it only reads the stack, and `visit` takes what it is given.
    unsafe { _Unwind_Backtrace(visit, &mut walk) };
    match (walk.lowest..walk.highest).contains(&walk.wanted) {
        false => Frame::Elsewhere,
        true if walk.has_met_signal => Frame::Interrupted,
        true => Frame::Caller,
    }
}
