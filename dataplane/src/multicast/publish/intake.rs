//! A message's way into the history, and the room that it needs there.

use super::Publication;
use crate::base::{Counter, Nanos, Stamp};
use crate::link::shm::BroadcastWriter;
use crate::multicast::JournalStatus;
use crate::wire::group::Entry;

/// How far the ring is zeroed in one go, and how near to the end of that a message asks for more.
const ZERO_AHEAD: u64 = 1024;
const NEAR: u64 = 256;
/// Messages closer together than this are a stream, which its readers trail.
const DENSE: Nanos = 100;
/// Synced messages that one poll moves into the history.
const MOST_RELEASED: usize = 4096;

impl Publication {
    /// Publishes the `len` bytes that `fill` writes, and returns their sequence number. Zero is a
    /// refusal, so that the result stays in a register. While `is_corked`, packets wait to be filled.
    #[inline(always)]
    pub fn publish(&mut self, len: usize, is_corked: bool, fill: impl FnOnce(&mut [u8])) -> u64 {
        self.publish_as(len, 0, is_corked, fill)
    }

    /// The same for `data` and the time at which it was `sent`.
    pub fn publish_timed(&mut self, data: &[u8], sent: Stamp, is_corked: bool) -> u64 {
        self.publish_as(data.len() + Entry::TIME, Entry::TIMED, is_corked, |room| {
            let (message, time) = room.split_at_mut(data.len());
            message.copy_from_slice(data);
            time.copy_from_slice(&sent.to_bits().to_le_bytes());
        })
    }

    #[inline(always)]
    fn publish_as(
        &mut self,
        len: usize,
        flag: u64,
        is_corked: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> u64 {
        if len >= self.takes_below {
            return 0;
        } else if self.staging.is_some() {
            return self.stage(len, flag, fill);
        }
        let end = self.history.ring.end_of(len);
        if end >= self.history.ring.zeroed() && !self.make_room(end) {
            return 0;
        }
        self.append(len, end, flag, is_corked, fill)
    }

    /// Room for a message of up to `len` bytes, unless [`Self::publish`] would refuse that. The next call
    /// is [`Self::close_claim`].
    pub fn claim(&mut self, len: usize, is_corked: bool) -> Option<&mut [u8]> {
        // Long claims keep the zeroes so far ahead that no message comes near their end, which is when
        // marks are made. Without marks nothing could be freed.
        if self.history.is_mark_due() {
            self.after_append(is_corked);
        }
        (len < self.takes_below).then_some(())?;
        let end = self.intake().line_end_of(len);
        let has_room = match self.staging.as_mut().map(|staging| staging.make_room(end)) {
            Some(Ok(())) => true,
            Some(Err(until)) => {
                self.serve(self.clock.now(), false);
                self.refuse(until);
                false
            }
            // It may fail while it makes room.
            None => {
                end < self.history.ring.zeroed() || self.make_room(end) && self.takes_below != 0
            }
        };
        has_room.then(|| &mut self.intake().room(len)[..len])
    }

    /// Publishes the bytes that are `kept` of those `claimed`, and returns their number, or zero.
    pub fn close_claim(&mut self, claimed: usize, kept: Option<usize>, is_corked: bool) -> u64 {
        // Readers would take the rest for a header.
        self.intake().room(claimed)[kept.unwrap_or(0)..].fill(0);
        kept.map_or(0, |len| self.publish(len, is_corked, |_| ()))
    }

    /// The ring that the program's messages go into.
    fn intake(&mut self) -> &mut BroadcastWriter {
        &mut self.staging.as_mut().map_or(&mut self.history, |staging| &mut staging.messages).ring
    }

    #[inline(always)]
    fn append(
        &mut self,
        len: usize,
        end: u64,
        flag: u64,
        is_corked: bool,
        fill: impl FnOnce(&mut [u8]),
    ) -> u64 {
        self.history.ring.append(len, end, flag, fill);
        let sequence = self.history.next;
        self.history.next = sequence + 1;
        self.sender.feeds.counters.bump(Counter::GroupMessagesPublished);
        let is_near = end + NEAR >= self.history.ring.zeroed();
        if is_near | self.members.has_remotes() | self.history.control.has_sleepers() {
            self.after_append(is_corked);
        }
        sequence
    }

    #[cold]
    #[inline(never)]
    fn stage(&mut self, len: usize, flag: u64, fill: impl FnOnce(&mut [u8])) -> u64 {
        let Some(staging) = &mut self.staging else { return 0 };
        let staged = staging.publish(len, flag, fill);
        // A program may well go on without a poll, and keep a rescue out by that.
        self.serve(self.clock.now(), false);
        staged.inspect_err(|&until| self.refuse(until)).unwrap_or(0)
    }

    /// Moves what has been synced into the history, and returns how many messages that was.
    pub(super) fn release(&mut self) -> usize {
        // Out of the way, since an append may serve.
        let (Some(mut staging), mut count) = (self.staging.take(), 0) else { return 0 };
        while count < MOST_RELEASED
            && let Some((message, flag, after)) = staging.peek()
            && let end = self.history.ring.end_of(message.len())
            && (end < self.history.ring.zeroed() || self.free(end))
        {
            self.append(message.len(), end, flag, true, |room| room.copy_from_slice(message));
            staging.release_until(after);
            count += 1;
        }
        if count > 0 {
            self.uncork();
        }
        self.sender.is_blocked |= count == 0 && staging.peek().is_some();
        self.staging = Some(staging);
        if self.takes_below == 0 {
            self.end();
        }
        count
    }

    #[cold]
    #[inline(never)]
    fn make_room(&mut self, end: u64) -> bool {
        let has_room = self.free(end) || {
            // A program may well try again without a poll, and keep a rescue out by that.
            self.serve(self.clock.now(), false);
            self.refresh();
            self.free(end)
        };
        if has_room {
            self.holdup.end(self.sender.now);
        } else {
            self.refuse((end + 1).next_multiple_of(64));
        }
        has_room
    }

    /// Frees the ring for a message that ends at `end`, and for the header after it.
    fn free(&mut self, end: u64) -> bool {
        let until = (end + 1).next_multiple_of(64);
        self.history.free(until, self.keep_from()) && {
            self.history.ring.zero(end, until);
            true
        }
    }

    fn refuse(&mut self, until: u64) {
        self.sender.is_blocked = true;
        self.sender.feeds.counters.bump(Counter::SendsRefused);
        self.holdup.begin(until, self.sender.now);
        self.journal()
            .filter(|_| self.waits_for_journal())
            .into_iter()
            .for_each(JournalStatus::ask_for_room);
    }

    /// The position from which on the history must be kept.
    pub(super) fn keep_from(&self) -> u64 {
        self.kept_for_members().min(self.journal.as_ref().map_or(u64::MAX, |it| it.keep_from()))
    }

    fn kept_for_members(&self) -> u64 {
        let summary = &self.members.summary;
        match self.sender.waits {
            false => u64::MAX,
            true if self.startup > 0 && self.journal.is_none() => 0,
            true if summary.awaits_sending => summary.taken.min(self.sender.sent),
            true => summary.taken,
        }
    }

    /// Whether it is the journal that room is lacking for, and no subscriber.
    pub(super) fn waits_for_journal(&self) -> bool {
        match &self.staging {
            Some(staging) => staging.peek().is_none(),
            None => self.keep_from() < self.kept_for_members(),
        }
    }

    /// All that comes after a message is in the ring, so that no reader there waits for it.
    #[inline(never)]
    pub(super) fn after_append(&mut self, is_corked: bool) {
        let has_sleepers = self.history.control.has_sleepers();
        if has_sleepers {
            self.members.wake(&self.history.control);
        }
        let (tail, zeroed) = (self.history.ring.tail(), self.history.ring.zeroed());
        let is_unsent = self.members.has_remotes() && self.sender.sent < tail;
        if is_unsent {
            self.sender.send_data(&self.history, &self.members, is_corked, usize::MAX);
        }
        self.journal().filter(|_| has_sleepers).into_iter().for_each(JournalStatus::wake_if_asleep);
        let marked = self.history.mark();
        if tail + NEAR >= zeroed && self.history.free(zeroed + ZERO_AHEAD, self.keep_from()) {
            self.history.ring.zero(zeroed, zeroed + ZERO_AHEAD);
        }
        if marked.is_some() || is_unsent && !is_corked {
            self.serve(self.clock.now(), false);
        }
        if let Some(messages) = marked {
            let is_dense = self.sender.now - self.marked_at < messages * DENSE;
            self.history.ring.set_padded(self.members.summary.locals > 0 && !is_dense);
            self.marked_at = self.sender.now;
        }
    }
}
