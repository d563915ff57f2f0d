//! Shared memory as `loom` sees it.
//!
//! The code under test finds its atomics by address, so each word of real memory has a twin that
//! loom knows. Plain writes go to the real word, and reach the twin as relaxed stores before the
//! next atomic operation. Loom switches threads only at those, so the right thread makes them.
#![allow(unsafe_code)]

use real::cell::{Cell, RefCell};
use real::rc::Rc;
use real::vec::Vec;

const WORDS: usize = 64;

#[repr(C, align(64))]
struct Memory {
    words: [Cell<u64>; WORDS],
    /// What each word held when its twin last heard of it.
    known: [Cell<u64>; WORDS],
    /// Of the first words' halves too, which only the gate uses.
    twins: Vec<loom::sync::atomic::AtomicU64>,
    half_twins: Vec<loom::sync::atomic::AtomicU32>,
    /// Words that stand for atomics outside the region, each of which holds its word's offset.
    lent: Cell<usize>,
    /// A memory file is too large to have twins. These are the offsets that it has used, which get
    /// the words from the last one down.
    file_offsets: RefCell<Vec<usize>>,
    has_file: Cell<bool>,
    futex: (loom::sync::Mutex<()>, loom::sync::Condvar),
}

real::thread_local! {
    /// A model has one region, and all of loom's threads run on one real thread.
    static MEMORY: RefCell<real::rc::Weak<Memory>> = RefCell::default();
}

loom::thread_local! {
    static WAS_SEQ_CST: Cell<bool> = Cell::new(false);
}

fn memory() -> Rc<Memory> {
    MEMORY.with_borrow(real::rc::Weak::upgrade).expect("a region")
}

/// Loom takes a `SeqCst` access for `AcqRel`. In a memory file, two in a row get the fence that
/// keeps them in order.
fn keep_order(memory: &Memory, order: sync::atomic::Ordering) {
    let is_seq_cst = order == sync::atomic::Ordering::SeqCst;
    if memory.has_file.get() && WAS_SEQ_CST.with(|was| was.replace(is_seq_cst)) && is_seq_cst {
        loom::sync::atomic::fence(order);
    }
}

fn pass_on_plain_writes() -> Rc<Memory> {
    let memory = memory();
    let written: Vec<_> = (0..WORDS)
        .map(|index| (index, memory.words[index].get()))
        .filter(|&(index, word)| memory.known[index].replace(word) != word)
        .collect();
    for (index, word) in written {
        memory.twins[index].store(word, sync::atomic::Ordering::Relaxed);
    }
    memory
}

/// Passes on the plain writes, and finds the offset of `address`.
fn locate<T: Copy + Into<u64>>(address: &Cell<T>) -> (Rc<Memory>, usize) {
    let memory = pass_on_plain_writes();
    let offset = real::ptr::from_ref(address).addr().wrapping_sub(memory.words.as_ptr().addr());
    let offset = if offset < 8 * WORDS { offset } else { address.get().into() as usize };
    (memory, offset)
}

pub mod base {
    use super::sync::atomic::{AtomicU32, AtomicU64};
    use super::{Cell, MEMORY, Memory, Rc, WORDS, memory};
    use crate::os::fd::OwnedFd;
    pub use spinwire_dataplane::base::{Cursor, MemoryError, prefetch_to_write, zero_lines};

    type Sizes = real::ops::RangeInclusive<usize>;

    #[derive(PartialEq)]
    pub enum Frame {
        Interrupted,
        Elsewhere,
    }

    pub fn find_frame(_: u64) -> Frame {
        Frame::Elsewhere
    }

    pub fn store_stack_pointer(word: &AtomicU64) {
        word.store(1, super::sync::atomic::Ordering::Relaxed);
    }

    pub use store_stack_pointer as store_thread;

    pub struct Limits;

    impl Limits {
        /// So that a ring of four lines is allowed, and wraps within a few records.
        pub const MAX_EAGER: usize = 0;
    }

    /// The start of the model's region. Nothing may run over its end, as it is mapped only once.
    pub struct Mirror(Rc<Memory>);

    impl Mirror {
        pub fn thin(&self) {}

        pub const SIZE: usize = 128;

        pub fn create(_: &str, _: usize, _: bool) -> Result<(Self, OwnedFd), MemoryError> {
            Ok((Self(memory()), OwnedFd))
        }

        pub fn open(_: &OwnedFd, _: Sizes, _: bool) -> Result<Self, MemoryError> {
            Ok(Self(memory()))
        }

        pub fn size(&self) -> u64 {
            Self::SIZE as u64
        }

        pub fn at(&self, position: u64) -> *mut u8 {
            let start: *mut u8 = self.0.words.as_ptr().cast_mut().cast();
            start.wrapping_add(position as usize % Self::SIZE)
        }
    }

    /// The model's region, or with a size the one memory file that lies within it.
    pub struct SharedRegion(Rc<Memory>, Option<usize>);

    impl SharedRegion {
        pub fn create(_: &str, len: usize, lock: bool) -> Result<(Self, OwnedFd), MemoryError> {
            Ok((Self::open(&OwnedFd, len..=len, lock)?, OwnedFd))
        }

        pub fn open(_: &OwnedFd, sizes: Sizes, _: bool) -> Result<Self, MemoryError> {
            memory().has_file.set(true);
            Ok(Self(memory(), Some(*sizes.end())))
        }

        pub fn is_inherited(&self) -> bool {
            false
        }

        fn word_of_file(&self, offset: usize) -> usize {
            let mut used = self.0.file_offsets.borrow_mut();
            let index = used.iter().position(|&it| it == offset).unwrap_or_else(|| {
                used.push(offset);
                used.len() - 1
            });
            8 * (WORDS - 1 - index)
        }

        pub fn zeroed() -> Self {
            let memory = Rc::new(Memory {
                words: [const { Cell::new(0) }; WORDS],
                known: [const { Cell::new(0) }; WORDS],
                twins: (0..WORDS).map(|_| Default::default()).collect(),
                half_twins: (0..4).map(|_| Default::default()).collect(),
                lent: Cell::new(0),
                file_offsets: Default::default(),
                has_file: Cell::new(false),
                futex: Default::default(),
            });
            MEMORY.set(Rc::downgrade(&memory));
            Self(memory, None)
        }

        pub fn wiped_on_fork(_: usize) -> Result<Self, MemoryError> {
            Ok(Self::zeroed())
        }

        pub fn size(&self) -> usize {
            self.1.unwrap_or(8 * WORDS)
        }

        pub fn as_ptr(&self) -> *mut u8 {
            self.0.words.as_ptr().cast_mut().cast()
        }

        pub fn word(&self, offset: usize) -> &AtomicU64 {
            assert!(offset < self.size());
            let offset = self.1.map_or(offset, |_| self.word_of_file(offset));
            // SAFETY: inside the region, and only the address is used.
            unsafe { &*self.as_ptr().add(offset).cast() }
        }

        pub fn half_word(&self, offset: usize) -> &AtomicU32 {
            assert!(offset < self.size());
            // A file has only one.
            let offset = self.1.map_or(offset, |_| 0);
            // SAFETY: as above.
            unsafe { &*self.as_ptr().add(offset).cast() }
        }
    }
}

pub mod cell {
    /// Each pointer that is taken counts as a write.
    pub struct UnsafeCell<T>(real::cell::UnsafeCell<T>, loom::cell::UnsafeCell<()>);

    impl<T> UnsafeCell<T> {
        pub fn new(value: T) -> Self {
            Self(value.into(), loom::cell::UnsafeCell::new(()))
        }

        pub fn get(&self) -> *mut T {
            self.1.with_mut(|_| self.0.get())
        }
    }
}

pub mod sync {
    pub use loom::sync::Mutex;
    pub use real::sync::{Arc, PoisonError};

    pub mod atomic {
        /// With a `membarrier` on the other side, it acts as a full fence.
        pub use loom::sync::atomic::fence as compiler_fence;
        pub use real::sync::atomic::Ordering;

        use super::super::{Cell, keep_order, locate, memory, pass_on_plain_writes};

        pub fn fence(order: Ordering) {
            pass_on_plain_writes();
            loom::sync::atomic::fence(order);
        }

        macro_rules! forward {
            ($twins:ident, $($method:ident($($name:ident: $kind:ty),*) $(by $order:ident)? -> $result:ty;)*) => {$(
                pub fn $method(&self, $($name: $kind),*) -> $result {
                    let (memory, offset) = locate(&self.0);
                    $(keep_order(&memory, $order);)?
                    memory.$twins[offset / size_of::<Self>()].$method($($name),*)
                }
            )*};
        }

        pub struct AtomicU32(Cell<u32>);

        impl AtomicU32 {
            pub fn store(&self, value: u32, order: Ordering) {
                let (memory, offset) = locate(&self.0);
                match memory.has_file.get() {
                    // Loom gives a store no place in the order of the swaps that it races with.
                    true => _ = self.swap(value, order),
                    false => memory.half_twins[offset / 4].store(value, order),
                }
            }

            forward! { half_twins,
                load(order: Ordering) by order -> u32;
                swap(value: u32, order: Ordering) by order -> u32;
            }
        }

        pub struct AtomicU64(Cell<u64>);

        impl Default for AtomicU64 {
            fn default() -> Self {
                let memory = memory();
                Self(Cell::new(8 * memory.lent.replace(memory.lent.get() + 1) as u64))
            }
        }

        impl AtomicU64 {
            pub unsafe fn from_ptr<'a>(word: *mut u64) -> &'a Self {
                // SAFETY: the caller's promise, as for the real one.
                unsafe { &*word.cast() }
            }

            pub fn store(&self, value: u64, order: Ordering) {
                let (memory, offset) = locate(&self.0);
                keep_order(&memory, order);
                // So that zeroing it again shows as a change.
                memory.words[offset / 8].set(value);
                memory.known[offset / 8].set(value);
                memory.twins[offset / 8].store(value, order);
            }

            forward! { twins,
                load(order: Ordering) by order -> u64;
                swap(value: u64, order: Ordering) by order -> u64;
                fetch_add(value: u64, order: Ordering) by order -> u64;
                fetch_and(value: u64, order: Ordering) by order -> u64;
                fetch_or(value: u64, order: Ordering) by order -> u64;
                fetch_update(set: Ordering, get: Ordering, change: impl FnMut(u64) -> Option<u64>)
                    -> Result<u64, u64>;
            }
        }
    }
}

pub mod os {
    pub mod fd {
        pub struct OwnedFd;
    }
}

pub mod wire {
    use super::sync::atomic::{AtomicU64, Ordering::Relaxed};
    pub use crate::record::*;

    pub mod group {
        pub use spinwire_dataplane::wire::group::{ENTRY_HEADER, Entry, Point};

        use crate::base::Mirror;

        pub const HISTORY_SIZES: real::ops::RangeInclusive<usize> = Mirror::SIZE..=Mirror::SIZE;
    }

    /// A copy out of the region may race with a writer, so it sees whatever relaxed loads could.
    pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
        if !super::memory().words.as_ptr_range().contains(&from.as_ptr().cast()) {
            return crate::record::copy_bytes(to, from);
        }
        for (to, from) in to.chunks_mut(8).zip(from.chunks(8)) {
            // SAFETY: inside the region, and only the address is used.
            let word = unsafe { AtomicU64::from_ptr(from.as_ptr().cast_mut().cast()) };
            to.copy_from_slice(&word.load(Relaxed).to_ne_bytes()[..to.len()]);
        }
    }
}

pub mod thread {
    pub use real_rustix::thread::MembarrierCommand;

    /// Without a time limit, so that a lost wakeup is a deadlock.
    pub mod futex {
        pub use real_rustix::thread::futex::{Flags, Timespec};

        use super::super::memory;
        use crate::sync::atomic::{AtomicU32, Ordering::Relaxed};

        pub fn wait(word: &AtomicU32, _: Flags, expected: u32, _: Option<&Timespec>) -> bool {
            let (lock, queue) = &memory().futex;
            let guard = lock.lock().expect("no panic");
            word.load(Relaxed) == expected && queue.wait(guard).is_ok()
        }

        pub fn wake(_: &AtomicU32, _: Flags, _: u32) -> bool {
            let (lock, queue) = &memory().futex;
            lock.lock().map(|_guard| queue.notify_one()).is_ok()
        }
    }

    pub fn sleep(_: real::time::Duration) {
        loom::thread::yield_now();
    }

    pub fn membarrier(_: MembarrierCommand) -> Result<(), ()> {
        loom::sync::atomic::fence(super::sync::atomic::Ordering::SeqCst);
        Ok(())
    }
}
