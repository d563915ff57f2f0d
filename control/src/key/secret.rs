//! A secret, from which tags and further keys are made.

use std::ops::Range;
use std::sync::Arc;
use std::{fmt, io};

use hmac::{Hmac, Mac};
use memmap2::{Advice, MmapMut};
use sha2::Sha256;

pub const TAG_LEN: usize = 32;
/// More than hashing takes of the stack, even unoptimised.
const STACK_USED: usize = 8 << 10;

/// Zeroed memory that no core dump holds.
pub fn hidden_memory(len: usize) -> io::Result<MmapMut> {
    let memory = MmapMut::map_anon(len.max(1))?;
    memory.advise(Advice::DontDump).map(|()| memory)
}

/// Runs `work`, and then wipes what it has left on the stack.
pub fn leaving_no_trace<T>(work: impl FnOnce() -> T) -> T {
    wiping::<STACK_USED, T>(work)
}

/// The same, for work that takes up to `STACK` bytes.
pub fn wiping<const STACK: usize, T>(work: impl FnOnce() -> T) -> T {
    #[inline(never)]
    fn in_own_frame<T>(work: impl FnOnce() -> T) -> T {
        work()
    }
    let outcome = in_own_frame(work);
    zeroize::zeroize_stack::<STACK>();
    outcome
}

#[derive(Clone)]
pub struct Secret(Place);

#[derive(Clone)]
enum Place {
    Heap(Arc<[u8]>),
    /// One of several in [`hidden_memory`].
    Hidden(Arc<MmapMut>, Range<usize>),
    /// The tag of a purpose. It is worked out at each use, so that it stands nowhere.
    Derived(Arc<(Secret, String)>),
}

pub fn hash(key: &[u8], bytes: &[u8]) -> Hmac<Sha256> {
    Hmac::new_from_slice(key).map(|mac: Hmac<_>| mac.chain_update(bytes)).expect("any key")
}

impl Secret {
    /// For one that ends with the process, such as an address's.
    pub fn new(bytes: &[u8]) -> Self {
        Self(Place::Heap(bytes.into()))
    }

    pub(super) fn hidden(memory: Arc<MmapMut>, place: Range<usize>) -> Self {
        Self(Place::Hidden(memory, place))
    }

    /// A secret that gives nothing away of this one, nor of those for other purposes.
    pub fn derive(&self, purpose: String) -> Self {
        Self(Place::Derived(Arc::new((self.clone(), purpose))))
    }

    /// The bytes, if they are as many as an address holds.
    pub fn of_address(&self) -> Option<[u8; 16]> {
        let Place::Heap(bytes) = &self.0 else { return None };
        bytes[..].try_into().ok()
    }

    pub fn with_bytes<T>(&self, work: impl FnOnce(&[u8]) -> T) -> T {
        match &self.0 {
            Place::Heap(bytes) => work(bytes),
            Place::Hidden(memory, at) => leaving_no_trace(|| work(&memory[at.clone()])),
            Place::Derived(from) => leaving_no_trace(|| work(&from.0.tag(from.1.as_bytes()))),
        }
    }

    pub fn tag(&self, bytes: &[u8]) -> [u8; TAG_LEN] {
        self.with_bytes(|key| hash(key, bytes).finalize().into_bytes().into())
    }

    /// The first bytes of the tag.
    pub fn short_tag<const N: usize>(&self, bytes: &[u8]) -> [u8; N] {
        *self.tag(bytes).first_chunk().expect("a tag is longer")
    }

    /// Checks a tag, or its first bytes, in constant time.
    pub fn verifies(&self, bytes: &[u8], tag: &[u8]) -> bool {
        self.with_bytes(|key| hash(key, bytes).verify_truncated_left(tag).is_ok())
    }
}

impl PartialEq for Secret {
    fn eq(&self, other: &Self) -> bool {
        self.verifies(b"", &other.tag(b""))
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("(secret)")
    }
}
