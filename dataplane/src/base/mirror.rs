//! A memory file mapped twice in a row, so that no run of bytes in a ring wraps.
#![allow(unsafe_code)]

use std::os::fd::OwnedFd;

use rustix::fs::{self, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::MemoryError;
use super::region::{Mapping, Sizes, memory_file, sealed_size};

pub struct Mirror {
    mapping: Mapping,
    mask: u64,
}

impl Mirror {
    /// `size` is a power of two, and at least a page. Whoever is given the file can only read it.
    pub fn create(name: &str, size: usize, lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
        let file = memory_file(name, size)?;
        let mirror = Self::map(&file, size, ProtFlags::READ | ProtFlags::WRITE, lock)?;
        // A hint, which spares each page's first write a fault.
        let _ = mirror.mapping.advise(Advice::LinuxPopulateWrite);
        let seals = SealFlags::SHRINK | SealFlags::GROW | SealFlags::FUTURE_WRITE | SealFlags::SEAL;
        fs::fcntl_add_seals(&file, seals).map_err(|error| MemoryError::reserve(size, error))?;
        Ok((mirror, file))
    }

    /// Maps a peer's file of one of `sizes`, for reading only.
    pub fn open(file: &OwnedFd, sizes: Sizes, lock: bool) -> Result<Self, MemoryError> {
        let size = sealed_size(file, sizes)?;
        if !size.is_power_of_two() || size < rustix::param::page_size() {
            return Err(MemoryError::Foreign("its size is no power of two"));
        }
        Self::map(file, size, ProtFlags::READ, lock)
    }

    fn map(
        file: &OwnedFd,
        size: usize,
        access: ProtFlags,
        lock: bool,
    ) -> Result<Self, MemoryError> {
        let mapping = Mapping::new(2 * size, MapFlags::PRIVATE | MapFlags::NORESERVE, None)?;
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        for half in [0, size].map(|offset| mapping.start.as_ptr().wrapping_add(offset)) {
            // SAFETY: it replaces a part of our own mapping, which nothing refers to yet.
            unsafe { mm::mmap(half.cast(), size, access, flags, file, 0) }
                .map_err(|error| MemoryError::reserve(size, error))?;
        }
        // A hint, which keeps a forked child from holding the memory after we have gone.
        let _ = mapping.advise(Advice::LinuxDontFork);
        Ok(Self { mapping: mapping.lock_if(lock)?, mask: size as u64 - 1 })
    }

    /// Has the second half faulted in only where it is used, since it counts as resident once more.
    pub fn thin(&self) {
        let half = self.at(0).wrapping_add(self.size() as usize);
        // SAFETY: the range is ours, and a shared mapping keeps its contents.
        _ = unsafe { mm::madvise(half.cast(), self.size() as usize, Advice::LinuxDontNeed) };
    }

    #[inline(always)]
    pub fn size(&self) -> u64 {
        self.mask + 1
    }

    /// At least [`Self::size`] bytes lie behind the pointer.
    #[inline(always)]
    pub fn at(&self, position: u64) -> *mut u8 {
        self.mapping.start.as_ptr().wrapping_add((position & self.mask) as usize)
    }
}
