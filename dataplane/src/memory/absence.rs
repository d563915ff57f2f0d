//! Telling whether a sender on this host has stopped polling, by the chunks that it was asked for.

use crate::base::{MICROSECOND, Nanos};

/// A sender that polls answers well within this time, also from a far core.
const PATIENCE: Nanos = 5 * MICROSECOND;
/// How long it is then not asked, so that waiting for it again costs little.
const ABSENCE: Nanos = 100 * MICROSECOND;

/// Its times are those at which polls began.
#[derive(Default)]
pub struct Absence {
    next_chunk_due: Option<Nanos>,
    /// The wait starts only after this poll, which may itself take long.
    last_chunk_at: Nanos,
    until: Nanos,
}

impl Absence {
    pub fn begin(&mut self, now: Nanos) {
        (self.next_chunk_due, self.until) = (None, now + ABSENCE);
    }

    #[inline]
    pub fn on_chunk(&mut self, now: Nanos) {
        *self = Self { last_chunk_at: now, ..Self::default() };
    }

    /// For a receiver that wants a chunk, and has read those that came.
    pub fn is_on(&mut self, now: Nanos) -> bool {
        if now >= self.until
            && now > self.last_chunk_at
            && now >= *self.next_chunk_due.get_or_insert(now + PATIENCE)
        {
            self.begin(now);
        }
        now < self.until
    }
}
