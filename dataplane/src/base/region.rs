//! Mapped memory that is faulted in before the data path touches it.
#![allow(unsafe_code)]

use std::io;
use std::ops::RangeInclusive;
use std::os::fd::{AsFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::fs::{self, FallocateFlags, MemfdFlags, SealFlags};
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use rustix::process::{Resource, getpid, getrlimit};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

pub(super) type Sizes = RangeInclusive<usize>;

#[derive(Clone, Copy, Debug, Default)]
pub struct MemoryOptions {
    /// Use reserved huge pages if there are enough.
    pub huge_pages: bool,
    /// Keep the memory out of swap.
    pub lock: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum MemoryError {
    #[error(
        "cannot reserve {needed} bytes of memory, with {free} bytes free on the host: {source}; \
         raise the process's memory limit, or lower the buffer and ring sizes"
    )]
    Reserve { needed: usize, free: u64, source: io::Error },
    #[error(
        "cannot lock {needed} more bytes of memory, with a limit of {limit} bytes: {source}; \
         raise it with `ulimit -l unlimited`, or with memlock in /etc/security/limits.conf"
    )]
    Lock { needed: usize, limit: u64, source: io::Error },
    #[error(
        "a ring of {needed} bytes exceeds the file size limit of {limit} bytes; \
         raise it with `ulimit -f`, or lower the ring size"
    )]
    FileLimit { needed: usize, limit: u64 },
    #[error("cannot make shared memory: {0}; raise the limit on open files with `ulimit -n`")]
    Descriptors(io::Error),
    #[error("the peer's shared memory is unusable: {0}")]
    Foreign(&'static str),
}

impl MemoryError {
    pub(super) fn reserve(needed: usize, source: rustix::io::Errno) -> Self {
        if matches!(source, rustix::io::Errno::MFILE | rustix::io::Errno::NFILE) {
            return Self::Descriptors(source.into());
        }
        let host = rustix::system::sysinfo();
        let free = host.freeram * u64::from(host.mem_unit);
        Self::Reserve { needed, free, source: source.into() }
    }

    /// The error for `needed` bytes that could not be locked, or registered with a device.
    pub fn lock(needed: usize, source: io::Error) -> Self {
        let limit = getrlimit(Resource::Memlock).current.unwrap_or(u64::MAX);
        Self::Lock { needed, limit, source }
    }
}

/// A number that differs from those of the processes that this one was forked from. Unlike `getpid`
/// it costs no system call, where the kernel can wipe a page at a fork.
#[inline]
fn process() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    static WIPED: LazyLock<Option<&AtomicU64>> = LazyLock::new(|| {
        // SAFETY: the kernel picks the address of a zeroed page, which is never unmapped.
        unsafe {
            let page =
                mm::mmap_anonymous(ptr::null_mut(), 8, READ_WRITE, MapFlags::PRIVATE).ok()?;
            mm::madvise(page, 8, Advice::LinuxWipeOnFork).ok()?;
            Some(AtomicU64::from_ptr(page.cast()))
        }
    });
    let Some(number) = *WIPED else { return getpid().as_raw_pid() as u64 };
    if number.load(Relaxed) == 0 {
        let _ = number.compare_exchange(0, LAST.fetch_add(1, Relaxed) + 1, Relaxed, Relaxed);
    }
    number.load(Relaxed)
}

pub(super) struct Mapping {
    pub start: NonNull<u8>,
    len: usize,
    /// The process that made it. Most mappings are left out of a fork.
    owner: u64,
}

// SAFETY: a mapping is plain memory, tied to no thread; the types that wrap it govern access.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// A file comes with an offset.
    pub fn new(
        len: usize,
        flags: MapFlags,
        file: Option<(&OwnedFd, u64)>,
    ) -> Result<Self, MemoryError> {
        // SAFETY: the kernel picks the address, so no existing memory is affected.
        let start = unsafe {
            match file {
                Some((file, offset)) => {
                    mm::mmap(ptr::null_mut(), len, READ_WRITE, flags, file, offset)
                }
                None => mm::mmap_anonymous(ptr::null_mut(), len, READ_WRITE, flags),
            }
        };
        let start = start.map_err(|error| MemoryError::reserve(len, error))?;
        Ok(Self {
            start: NonNull::new(start.cast()).expect("mmap gave null"),
            len,
            owner: process(),
        })
    }

    pub fn advise(&self, advice: Advice) -> rustix::io::Result<()> {
        // SAFETY: the range is ours, and no advice given here changes its contents in this process.
        unsafe { mm::madvise(self.start.as_ptr().cast(), self.len, advice) }
    }

    pub fn lock_if(self, wanted: bool) -> Result<Self, MemoryError> {
        if wanted {
            // SAFETY: the range is ours.
            unsafe { mm::mlock(self.start.as_ptr().cast(), self.len) }
                .map_err(|error| MemoryError::lock(self.len, error.into()))?;
        }
        Ok(self)
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the range may by now be something else's.
        if self.owner == process() {
            // SAFETY: the range is ours, and every borrow of it has ended.
            let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
        }
    }
}

/// Zeroed, page-aligned memory that is private to this process.
pub struct Region {
    mapping: Mapping,
    huge: bool,
}

impl Region {
    pub fn new(len: usize, options: MemoryOptions) -> Result<Self, MemoryError> {
        let huge_flags = MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB;
        let reserved = options
            .huge_pages
            .then(|| Mapping::new(len.next_multiple_of(HUGE_PAGE), huge_flags, None).ok())
            .flatten();
        let huge = reserved.is_some();
        let mapping = reserved.map_or_else(|| Mapping::new(len, MapFlags::PRIVATE, None), Ok)?;
        // Both are hints. Left out of a fork, the pages never need copying under a polling core.
        let _ = mapping.advise(Advice::LinuxHugepage);
        let _ = mapping.advise(Advice::LinuxDontFork);
        let mut region = Self { mapping: mapping.lock_if(options.lock)?, huge };
        region.bytes_mut().fill(0);
        Ok(region)
    }

    /// Whether reserved huge pages back the region.
    pub fn is_huge(&self) -> bool {
        self.huge
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the mapping is initialised, private, and lives as long as the borrow.
        unsafe { std::slice::from_raw_parts(self.mapping.start.as_ptr(), self.mapping.len) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as above, and the borrow is exclusive.
        unsafe { std::slice::from_raw_parts_mut(self.mapping.start.as_ptr(), self.mapping.len) }
    }

    /// For devices, which read and write the region behind the compiler's back.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.mapping.start.as_ptr()
    }
}

/// A memory file that is yet to be sealed, with all of its space reserved.
pub(super) fn memory_file(name: &str, len: usize) -> Result<OwnedFd, MemoryError> {
    // Going past this limit would raise SIGXFSZ, which ends the host's process.
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&most| most < len as u64) {
        return Err(MemoryError::FileLimit { needed: len, limit });
    }
    // The kernel would go on reserving until it had to kill something.
    let host = rustix::system::sysinfo();
    if len as u64 > host.totalram * u64::from(host.mem_unit) {
        return Err(MemoryError::reserve(len, rustix::io::Errno::NOMEM));
    }
    let reserve = || {
        let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        rustix::io::retry_on_intr(|| fs::fallocate(&file, FallocateFlags::empty(), 0, len as u64))?;
        Ok(file)
    };
    reserve().map_err(|error| MemoryError::reserve(len, error))
}

/// The size of a peer's file, if it is one of `sizes` and sealed against shrinking.
pub(super) fn sealed_size(file: &OwnedFd, sizes: Sizes) -> Result<usize, MemoryError> {
    if !fs::fcntl_get_seals(file.as_fd()).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err(MemoryError::Foreign("it is not sealed"));
    }
    let len = fs::fstat(file).map_or(0, |status| status.st_size as usize);
    if !sizes.contains(&len) {
        return Err(MemoryError::Foreign("its size is out of range"));
    }
    Ok(len)
}

/// Memory that someone else may change at any moment: another process, or the kernel at a fork.
pub struct SharedRegion(Mapping);

impl SharedRegion {
    /// Makes a sealed memory file, with all of its space reserved so that no access can fault.
    pub fn create(name: &str, len: usize, lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
        let file = memory_file(name, len)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)
            .map_err(|error| MemoryError::reserve(len, error))?;
        Ok((Self::of_file(&file, len, lock)?, file))
    }

    /// Maps a peer's file of one of `sizes`, if it is sealed against shrinking.
    pub fn open(file: &OwnedFd, sizes: Sizes, lock: bool) -> Result<Self, MemoryError> {
        Self::of_file(file, sealed_size(file, sizes)?, lock)
    }

    /// Maps a file whose space is reserved. An access past its end, were it cut, is a bus error.
    pub fn of_file(file: &OwnedFd, len: usize, lock: bool) -> Result<Self, MemoryError> {
        Ok(Self(Self::of_part(file, 0, len)?.0.lock_if(lock)?))
    }

    pub fn of_part(file: &OwnedFd, offset: u64, len: usize) -> Result<Self, MemoryError> {
        let mapping =
            Mapping::new(len, MapFlags::SHARED | MapFlags::POPULATE, Some((file, offset)))?;
        // Hints: the first spares the first write a walk of the page table, and the second keeps a
        // forked child from holding the memory after we have gone.
        let _ = mapping.advise(Advice::LinuxPopulateWrite);
        let _ = mapping.advise(Advice::LinuxDontFork);
        Ok(Self(mapping))
    }

    /// Private memory that reads as zeros in a forked child.
    pub fn wiped_on_fork(len: usize) -> Result<Self, MemoryError> {
        let mapping = Mapping::new(len, MapFlags::PRIVATE | MapFlags::POPULATE, None)?;
        mapping
            .advise(Advice::LinuxWipeOnFork)
            .map_err(|error| MemoryError::reserve(len, error))?;
        Ok(Self(mapping))
    }

    /// Has a forked child share it too.
    pub fn keep_over_fork(&self) {
        let _ = self.0.advise(Advice::LinuxDoFork);
    }

    /// Whether this process is a fork of the one that mapped the region.
    #[inline]
    pub fn is_inherited(&self) -> bool {
        self.0.owner != process()
    }

    pub fn size(&self) -> usize {
        self.0.len
    }

    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.0.start.as_ptr()
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // No mapping is less than a page, which spares a constant offset its check.
        assert!(offset.is_multiple_of(8) && offset + 8 <= self.0.len.max(4096));
        // SAFETY: aligned and in bounds, and any bits are a valid atomic.
        unsafe { AtomicU64::from_ptr(self.as_ptr().add(offset).cast()) }
    }

    #[inline]
    pub fn half_word(&self, offset: usize) -> &AtomicU32 {
        assert!(offset.is_multiple_of(4) && offset + 4 <= self.0.len);
        // SAFETY: as above.
        unsafe { AtomicU32::from_ptr(self.as_ptr().add(offset).cast()) }
    }
}
