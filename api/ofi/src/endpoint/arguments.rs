//! What a program gives with a send or a receive, and how that travels in a tagged message.

use spinwire::{Envelope, Selector, Status};

use crate::attributes::DATA_SIZE;
use crate::queue::Entry;
use crate::sys::*;

/// Set in a message's immediate data, above the program's bits, if the program gave any.
const HAS_DATA: u64 = 1 << (8 * DATA_SIZE);

/// Untagged messages are Spinwire's tagged ones too, in a context of their own and with tag 0.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Tagged,
    Untagged,
}

/// A context in which nothing is ever sent.
pub const UNUSED_CONTEXT: u32 = 2;

impl Kind {
    #[inline(always)]
    pub fn flag(self) -> u64 {
        if self == Self::Tagged { FI_TAGGED } else { FI_MSG }
    }
}

#[derive(Clone, Copy)]
pub struct Options {
    pub context: usize,
    /// Those of a `…msg` call. The others take the endpoint's defaults.
    pub flags: Option<u64>,
}

/// Where a message goes, and what travels with it.
#[derive(Clone, Copy)]
pub struct Destination {
    pub to: fi_addr_t,
    pub kind: Kind,
    pub tag: u64,
    pub data: Option<u64>,
}

impl Destination {
    #[inline(always)]
    pub(super) fn envelope(self) -> Envelope {
        let immediate = self.data.map_or(0, |data| data & (HAS_DATA - 1) | HAS_DATA);
        Envelope::new(self.tag).context(self.kind as u32).immediate(immediate)
    }
}

/// Which messages a receive takes.
#[derive(Clone, Copy)]
pub struct Filter {
    pub from: fi_addr_t,
    pub kind: Kind,
    pub tag: u64,
    pub ignore: u64,
}

impl Filter {
    #[inline(always)]
    pub(super) fn any_source(self) -> Selector {
        Selector::new(self.tag).ignore(self.ignore).context(self.kind as u32)
    }
}

/// `entry`, with what it says of the message that was received.
#[inline(always)]
pub fn with_status(entry: Entry, status: Status) -> Entry {
    let has_data = if status.immediate & HAS_DATA == 0 { 0 } else { FI_REMOTE_CQ_DATA };
    let data = status.immediate & (HAS_DATA - 1);
    Entry { flags: entry.flags | has_data, len: status.len, data, tag: status.tag, ..entry }
}
