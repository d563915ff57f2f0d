//! Where the messages of a publisher that releases only what is synced wait for that. The journal reads
//! this ring in place of the history.

use std::sync::Arc;

use super::History;
use crate::multicast::JournalStatus;
use crate::wire::group::{ENTRY_HEADER, Entry, Point};

pub struct Staging {
    pub messages: History,
    /// The first that is yet to go into the history.
    unreleased: Point,
    status: Arc<JournalStatus>,
}

impl Staging {
    pub fn new(messages: History, status: Arc<JournalStatus>) -> Self {
        Self { unreleased: messages.head(), messages, status }
    }

    pub fn next(&self) -> u64 {
        self.messages.next
    }

    pub fn is_empty(&self) -> bool {
        self.unreleased.sequence == self.next()
    }

    pub fn free(&mut self, until: u64) -> bool {
        self.messages.free(until, self.unreleased.position)
    }

    /// For a message that ends at `end`. An error is the position up to which it lacks room.
    pub fn make_room(&mut self, end: u64) -> Result<(), u64> {
        let until = (end + 1).next_multiple_of(64);
        if end >= self.messages.ring.zeroed() {
            self.free(until).then(|| self.messages.ring.zero(end, until)).ok_or(until)?;
        }
        Ok(())
    }

    /// Gives the message's number, or the error of [`Self::make_room`].
    pub fn publish(
        &mut self,
        len: usize,
        flag: u64,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, u64> {
        let end = self.messages.ring.end_of(len);
        self.make_room(end)?;
        self.messages.ring.append(len, end, flag, fill);
        self.messages.next += 1;
        self.messages.mark();
        self.status.is_synced(self.next());
        Ok(self.next() - 1)
    }

    /// The next message, if it is on disk, with its flag and where the one after it starts.
    pub fn peek(&self) -> Option<(&[u8], u64, Point)> {
        let (ring, Point { position, sequence }) = (&self.messages.ring, self.unreleased);
        (!self.is_empty() && self.status.is_synced(sequence + 1)).then_some(())?;
        let header = u64::from_le_bytes(*ring.read(position, ENTRY_HEADER).first_chunk()?);
        let (len, stride) = Entry::parse(header & !Entry::TIMED, ring.size())?;
        let after = Point { position: position + stride, sequence: sequence + 1 };
        Some((ring.read(position + ENTRY_HEADER as u64, len), header & Entry::TIMED, after))
    }

    pub fn release_until(&mut self, after: Point) {
        self.unreleased = after;
    }
}
