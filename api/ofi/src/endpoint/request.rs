//! An operation as the program knows it, and the 64-bit word that stands for it at the worker.

use slab::Slab;
use spinwire::Peer;

use crate::queue::Entry;
use crate::sys::*;

/// What the completion of an operation means.
#[derive(Clone, Copy)]
pub enum Role {
    Plain,
    /// A send that completes only when the peer has acknowledged the message with this number.
    Acknowledged(Peer, u64),
    /// A receive of a claimed message.
    Claimed,
    /// A receive that is meant to lose the message.
    Discard,
    /// One message of a multi-receive.
    Part {
        buffer: usize,
        start: usize,
    },
    /// A receive that nothing matches, which makes the worker watch its source.
    Watch,
}

/// In a request's flags, where none of an entry's lies.
const WANTS_ENTRY: u64 = 1 << 0;
/// In a word whose upper bits are a key in [`Requests`], and not a context.
const IS_KEY: u64 = 1 << 5;
const FLAG_BITS: u32 = 16;

const _: () = {
    let entry_flags =
        FI_SEND | FI_RECV | FI_MSG | FI_TAGGED | FI_READ | FI_WRITE | FI_RMA | FI_ATOMIC;
    assert!(entry_flags >> FLAG_BITS == 0 && entry_flags & (WANTS_ENTRY | IS_KEY) == 0);
};

#[derive(Clone, Copy)]
pub struct Request {
    pub context: usize,
    flags: u64,
    pub role: Role,
}

impl Request {
    /// `entry_flags` are a direction and a kind.
    #[inline(always)]
    pub fn new(context: usize, entry_flags: u64, call_flags: u64) -> Self {
        let wants_entry = if call_flags & FI_COMPLETION == 0 { 0 } else { WANTS_ENTRY };
        Self { context, flags: entry_flags | wants_entry, role: Role::Plain }
    }

    #[inline(always)]
    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    #[inline(always)]
    pub fn wants_entry(self) -> bool {
        self.flags & WANTS_ENTRY != 0
    }

    #[inline(always)]
    pub fn entry(self) -> Entry {
        Entry { context: self.context, flags: self.flags & !WANTS_ENTRY, ..Entry::default() }
    }

    /// The request that is all in `word`, as is usual.
    #[inline(always)]
    pub fn inline(word: u64) -> Option<Self> {
        let (context, flags) = ((word >> FLAG_BITS) as usize, word & ((1 << FLAG_BITS) - 1));
        (word & IS_KEY == 0).then_some(Self { context, flags, role: Role::Plain })
    }
}

/// The requests that do not fit in a word: those with a role, or a context of over 48 bits.
#[derive(Default)]
pub struct Requests(Slab<Request>);

impl Requests {
    #[inline(always)]
    pub fn insert(&mut self, request: Request) -> u64 {
        let Request { context, flags, role } = request;
        match role {
            Role::Plain if (context as u64).leading_zeros() >= FLAG_BITS => {
                (context as u64) << FLAG_BITS | flags
            }
            // Made anew, so that the usual path builds no request in memory.
            Role::Plain => self.insert_by_key(Request { context, flags, role: Role::Plain }),
            role => self.insert_by_key(Request { context, flags, role }),
        }
    }

    #[cold]
    fn insert_by_key(&mut self, request: Request) -> u64 {
        (self.0.insert(request) as u64) << FLAG_BITS | IS_KEY
    }

    pub fn get(&self, word: u64) -> Option<Request> {
        Request::inline(word).or_else(|| self.0.get(key(word)).copied())
    }

    pub fn remove(&mut self, word: u64) -> Request {
        Request::inline(word).unwrap_or_else(|| self.0.remove(key(word)))
    }
}

fn key(word: u64) -> usize {
    (word >> FLAG_BITS) as usize
}
