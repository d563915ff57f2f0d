//! A stream of bytes from one thread or process to another. Each end keeps its own position, and what it
//! reads of the other's is unchecked input.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Release};

use crate::base::{MemoryError, SharedRegion};

const WRITTEN: usize = 0;
const CONSUMED: usize = 128;
const BYTES: usize = 4096;
const FILE_SIZE: usize = BYTES + ByteRing::SIZE;

#[derive(Clone)]
pub struct ByteRing(Arc<SharedRegion>);

impl ByteRing {
    pub const SIZE: usize = 1 << 20;

    pub fn create() -> Result<(Self, OwnedFd), MemoryError> {
        let (region, file) = SharedRegion::create("spinwire-journal", FILE_SIZE, false)?;
        Ok((Self(region.into()), file))
    }

    pub fn open(file: &OwnedFd) -> Result<Self, MemoryError> {
        SharedRegion::open(file, FILE_SIZE..=FILE_SIZE, false).map(|region| Self(region.into()))
    }

    #[inline]
    pub fn written(&self) -> u64 {
        self.0.word(WRITTEN).load(Acquire)
    }

    #[inline]
    pub fn set_written(&self, position: u64) {
        self.0.word(WRITTEN).store(position, Release);
    }

    #[inline]
    pub fn consumed(&self) -> u64 {
        self.0.word(CONSUMED).load(Acquire)
    }

    #[inline]
    pub fn set_consumed(&self, position: u64) {
        self.0.word(CONSUMED).store(position, Release);
    }

    /// Where `len` bytes from `position` start, how many of them lie there, and where the rest do.
    #[inline]
    fn places(&self, position: u64, len: usize) -> (*mut u8, usize, *mut u8) {
        assert!(len <= Self::SIZE);
        let (bytes, start) = (self.0.as_ptr().wrapping_add(BYTES), position as usize % Self::SIZE);
        (bytes.wrapping_add(start), len.min(Self::SIZE - start), bytes)
    }

    #[inline]
    pub fn write(&self, position: u64, from: &[u8]) {
        let (first, len, second) = self.places(position, from.len());
        let (front, back) = from.split_at(len);
        // SAFETY: both places lie inside the mapping, to which there is no reference.
        unsafe {
            first.copy_from_nonoverlapping(front.as_ptr(), front.len());
            if !back.is_empty() {
                second.copy_from_nonoverlapping(back.as_ptr(), back.len());
            }
        }
    }

    #[inline]
    pub fn read(&self, position: u64, to: &mut [u8]) {
        let (first, len, second) = self.places(position, to.len());
        let (front, back) = to.split_at_mut(len);
        // SAFETY: as in `write`. Any bytes are valid, whatever the other end does meanwhile.
        unsafe {
            first.copy_to_nonoverlapping(front.as_mut_ptr(), front.len());
            if !back.is_empty() {
                second.copy_to_nonoverlapping(back.as_mut_ptr(), back.len());
            }
        }
    }
}
