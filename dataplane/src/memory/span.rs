//! Bytes that other threads and processes may change at any moment, so that no reference may lead to them.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64, fence};

use super::Buffer;
use crate::base::SharedRegion;

/// A call that the compiler cannot see into, so that it assumes nothing of bytes that others change meanwhile.
///
/// # Safety
///
/// Both places have `len` bytes.
#[inline(always)]
unsafe fn copy(to: *mut u8, from: *const u8, len: usize) {
    static MOVE: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
        libc::memmove;
    // SAFETY: the caller's promise.
    unsafe { (&raw const MOVE).read_volatile()(to.cast(), from.cast(), len) };
}

#[derive(Clone, Copy)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a ()>,
}

impl<'a> Span<'a> {
    #[inline(always)]
    pub(super) fn of_mapping(mapping: &'a SharedRegion) -> Self {
        Self { start: mapping.as_ptr(), len: mapping.size(), memory: PhantomData }
    }

    /// Nothing if the buffer is in several pieces.
    #[inline(always)]
    pub(super) fn of_buffer(buffer: &'a Buffer) -> Option<Self> {
        Some(Self { start: buffer.start()?, len: buffer.len(), memory: PhantomData })
    }

    #[inline(always)]
    pub(crate) fn len(self) -> usize {
        self.len
    }

    #[inline(always)]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// Nothing if it reaches past the end.
    #[inline(always)]
    pub fn part(self, offset: u64, len: u64) -> Option<Self> {
        let is_inside = offset.checked_add(len)? <= self.len as u64;
        let start = self.start.wrapping_add(offset as usize);
        is_inside.then_some(Self { start, len: len as usize, ..self })
    }

    #[inline(always)]
    pub fn is_aligned(self, size: usize) -> bool {
        self.start.addr() & (size - 1) == 0
    }

    #[inline(always)]
    pub fn word(self, at: usize) -> &'a AtomicU64 {
        let word = self.part(at as u64, 8).filter(|it| it.is_aligned(8));
        // SAFETY: aligned and inside, and any bits are a valid atomic.
        unsafe { AtomicU64::from_ptr(word.expect("8 aligned bytes of the region").start.cast()) }
    }

    #[inline(always)]
    pub fn half_word(self, at: usize) -> &'a AtomicU32 {
        let word = self.part(at as u64, 4).filter(|it| it.is_aligned(4));
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(word.expect("4 aligned bytes of the region").start.cast()) }
    }

    /// Copies the first bytes out. An aligned number alone is never torn.
    #[inline(always)]
    pub fn read(self, to: &mut [u8]) {
        assert!(to.len() <= self.len);
        match to.len() {
            8 if self.is_aligned(8) => {
                to.copy_from_slice(&self.word(0).load(Acquire).to_ne_bytes())
            }
            4 if self.is_aligned(4) => {
                to.copy_from_slice(&self.half_word(0).load(Acquire).to_ne_bytes());
            }
            len => {
                // SAFETY: inside, and any bytes are valid, whoever changes them meanwhile.
                unsafe { copy(to.as_mut_ptr(), self.start, len) };
                fence(Acquire);
            }
        }
    }

    /// Replaces the first bytes, after all earlier writes. An aligned number alone is never torn.
    #[inline(always)]
    pub fn write(self, from: &[u8]) {
        assert!(from.len() <= self.len);
        if let Some(word) = from.as_array().filter(|_| self.is_aligned(8)) {
            self.word(0).store(u64::from_ne_bytes(*word), Release);
        } else if let Some(word) = from.as_array().filter(|_| self.is_aligned(4)) {
            self.half_word(0).store(u32::from_ne_bytes(*word), Release);
        } else {
            fence(Release);
            // SAFETY: inside, and no reference leads there.
            unsafe { copy(self.start, from.as_ptr(), from.len()) };
        }
    }

    /// As [`Self::read`], into all of a buffer.
    #[inline]
    pub fn read_into(self, buffer: &mut Buffer) {
        buffer.each_slice_mut(|at, to| self.from(at).read(to));
    }

    #[inline]
    pub fn write_from(self, buffer: &Buffer) {
        buffer.each_slice(|at, from| self.from(at).write(from));
    }

    /// What follows the first `offset` bytes.
    #[inline(always)]
    pub fn from(self, offset: usize) -> Self {
        assert!(offset <= self.len);
        Self { start: self.start.wrapping_add(offset), len: self.len - offset, ..self }
    }

    /// The bytes, for the kernel or a device to read, or where the protocol lets nobody change them. A
    /// peer that breaks it can change what they are, but not where.
    #[inline(always)]
    pub fn as_bytes(self) -> &'a [u8] {
        // SAFETY: initialised, and alive for `'a`.
        unsafe { std::slice::from_raw_parts(self.start, self.len) }
    }
}
