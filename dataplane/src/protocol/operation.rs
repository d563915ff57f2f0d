//! Sends and receives that are under way, and how each ends: exactly once.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Status;
use super::rma::Denial;
use crate::base::{Failure, Fifo};
use crate::memory::Buffer;

/// Operations that a worker can have under way or uncollected.
const MAX_OPERATIONS: usize = 1 << 22;

/// A send or a receive that is under way. To another worker it is unknown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operation(u64);

impl Operation {
    /// A small number that no other uncollected operation of the worker has, fit to index a table.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize % MAX_OPERATIONS
    }

    /// The next operation to have the same index.
    #[inline]
    fn successor(self) -> Self {
        Self(self.0.wrapping_add(MAX_OPERATIONS as u64))
    }

    /// The handle as a number, for foreign interfaces.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The reverse of [`Self::to_bits`]. A number that is no handle gives one that is unknown.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// How an operation ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The whole message is in the buffer.
    Received(Status),
    /// The send's buffer is free. A synchronous send has also been matched.
    Sent,
    /// The message was longer than the buffer, which holds its start.
    Truncated(Status),
    /// The receive was cancelled before anything matched it.
    Cancelled,
    /// The peer's connection ended first.
    Failed(Failure),
    /// The put, get or atomic has taken effect, and what it fetched is in the buffer. Of a flush: so
    /// have all before it that have no completion.
    Accessed,
    /// The peer did not allow the access. Of a flush: one before it that has no completion.
    Denied(Denial),
}

/// The end of an operation.
#[non_exhaustive]
pub struct Completion {
    /// The operation that ended.
    pub operation: Operation,
    /// How it ended.
    pub outcome: Outcome,
    /// The caller's vector at the length that it had, or an empty one if the buffer was borrowed.
    pub buffer: Vec<u8>,
    /// The [word](Buffer::user_data) that came with the buffer, or zero.
    pub user_data: u64,
    /// The length of the buffer, even of one that was borrowed.
    pub buffer_len: usize,
}

impl Completion {
    /// The part of `buffer` that a receive or an access filled.
    #[inline]
    pub fn data(&self) -> &[u8] {
        match self.outcome {
            Outcome::Received(status) | Outcome::Truncated(status) => {
                &self.buffer[..status.len.min(self.buffer.len())]
            }
            Outcome::Accessed => &self.buffer,
            _ => &[],
        }
    }
}

impl std::fmt::Debug for Completion {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{:?}: {:?}", self.operation, self.outcome)
    }
}

#[derive(Clone, Copy)]
enum State {
    Free,
    /// A receive that waits for a match.
    Posted,
    /// It can no longer be cancelled.
    Moving,
    Complete,
}

struct Entry {
    /// In a free entry, the next operation to have it.
    operation: Operation,
    /// In a free entry, the index of another.
    next_free: usize,
    state: State,
    user_data: u64,
    buffer: Buffer,
    /// Of a complete operation. Any other has one that owns nothing.
    outcome: Outcome,
}

impl Entry {
    #[inline(always)]
    fn complete(&mut self, outcome: Outcome) {
        self.state = State::Complete;
        std::mem::forget(std::mem::replace(&mut self.outcome, outcome));
    }
}

pub struct Operations {
    entries: Vec<Entry>,
    /// The first of a chain of free entries, which ends at the index that a new entry would have.
    free: usize,
    /// In order of completion. Those that were collected out of turn linger until they are passed.
    completed: Fifo<Operation>,
    lingering: usize,
    /// The high bits of each entry's first handle.
    origin: u64,
}

impl Default for Operations {
    fn default() -> Self {
        // Multiples of the golden ratio stay far apart, so no two workers' handles meet.
        static WORKERS: AtomicU64 = AtomicU64::new(1);
        let origin = WORKERS.fetch_add(1, Relaxed).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        let (origin, completed) = (origin & !(MAX_OPERATIONS as u64 - 1), Fifo::default());
        Self { entries: Vec::new(), free: 0, completed, lingering: 0, origin }
    }
}

impl Operations {
    #[inline(always)]
    pub fn has_room(&self) -> bool {
        self.free < MAX_OPERATIONS
    }

    pub fn is_empty(&self) -> bool {
        self.entries.iter().all(|entry| matches!(entry.state, State::Free))
    }

    pub fn uncollected(&self) -> usize {
        self.completed.as_slice().len() - self.lingering
    }

    #[inline(always)]
    fn start(&mut self, state: State, buffer: Buffer) -> Operation {
        let entry = match self.entries.get_mut(self.free) {
            Some(entry) => entry,
            None => grow(&mut self.entries, self.origin),
        };
        (self.free, entry.state) = (entry.next_free, state);
        entry.user_data = buffer.user_data;
        // A free entry owns nothing, so there is nothing to drop.
        entry.buffer.overwrite(buffer);
        entry.operation
    }

    /// Starts a receive that waits for a match, unless there are too many operations.
    #[inline(always)]
    pub fn post(&mut self, buffer: Buffer) -> Result<Operation, Buffer> {
        if self.free >= self.entries.len() {
            std::hint::cold_path();
            if !self.has_room() {
                return Err(buffer);
            }
        }
        Ok(self.start(State::Posted, buffer))
    }

    /// Starts an operation whose buffer is kept elsewhere.
    pub fn start_moving(&mut self, user_data: u64) -> Operation {
        self.start(State::Moving, Buffer::default().user_data(user_data))
    }

    /// Notes that a receive has its match, and shows its buffer.
    pub fn set_moving(&mut self, operation: Operation) -> &mut Buffer {
        let entry = self.entry(operation);
        entry.state = State::Moving;
        &mut entry.buffer
    }

    /// A send whose buffer is free at once.
    #[inline(always)]
    pub fn sent(&mut self, buffer: Buffer) -> Operation {
        self.ended(buffer, Outcome::Sent)
    }

    #[inline(always)]
    pub fn ended(&mut self, buffer: Buffer, outcome: Outcome) -> Operation {
        let operation = self.start(State::Moving, buffer);
        self.complete(operation, outcome);
        operation
    }

    pub fn complete_with(&mut self, operation: Operation, buffer: Buffer, outcome: Outcome) {
        self.entry(operation).buffer = buffer;
        self.complete(operation, outcome);
    }

    pub fn fail(&mut self, operation: Operation, buffer: Buffer, failure: &Failure) {
        self.complete_with(operation, buffer, Outcome::Failed(failure.clone()));
    }

    pub fn set_user_data(&mut self, operation: Operation, user_data: u64) -> bool {
        self.find(operation).map(|entry| entry.user_data = user_data).is_some()
    }

    pub fn is_posted(&mut self, operation: Operation) -> bool {
        self.find(operation).is_some_and(|entry| matches!(entry.state, State::Posted))
    }

    /// The receives that wait for a match.
    pub fn posted(&self) -> impl Iterator<Item = Operation> {
        self.entries.iter().filter(|it| matches!(it.state, State::Posted)).map(|it| it.operation)
    }

    /// A receive that waits for a match, and whose word is `wanted`.
    pub fn find_posted(&self, mut wanted: impl FnMut(u64) -> bool) -> Option<Operation> {
        let mut posted = self.entries.iter().filter(|it| matches!(it.state, State::Posted));
        posted.find(|entry| wanted(entry.user_data)).map(|entry| entry.operation)
    }

    /// Whether `operation` is under way or waits to be collected.
    pub fn knows(&mut self, operation: Operation) -> bool {
        self.find(operation).is_some()
    }

    /// The entry of an operation that may be stale, or another worker's.
    #[inline(always)]
    fn find(&mut self, operation: Operation) -> Option<&mut Entry> {
        let entry = self.entries.get_mut(operation.index())?;
        (entry.operation == operation && !matches!(entry.state, State::Free)).then_some(entry)
    }

    #[inline(always)]
    fn entry(&mut self, operation: Operation) -> &mut Entry {
        &mut self.entries[operation.index()]
    }

    #[inline(always)]
    pub fn complete(&mut self, operation: Operation, outcome: Outcome) {
        self.entry(operation).complete(outcome);
        self.completed.push(operation);
    }

    /// Completes a receive with all the bytes of its message.
    #[inline(always)]
    pub fn fill(&mut self, operation: Operation, status: Status, data: &[u8]) {
        let entry = self.entry(operation);
        if data.len() <= entry.buffer.len() {
            entry.complete(Outcome::Received(status));
            entry.buffer.write(0, data);
        } else {
            entry.complete(Outcome::Truncated(status));
            truncate(&mut entry.buffer, data);
        }
        self.completed.push(operation);
    }

    /// Forgets an operation that will have no completion.
    pub fn remove(&mut self, operation: Operation) {
        self.release(operation).buffer = Buffer::default();
    }

    #[inline(always)]
    fn release(&mut self, operation: Operation) -> &mut Entry {
        let entry = &mut self.entries[operation.index()];
        entry.next_free = std::mem::replace(&mut self.free, operation.index());
        (entry.operation, entry.state) = (operation.successor(), State::Free);
        entry
    }

    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        let mut operation = self.completed.pop()?;
        if self.lingering != 0 {
            operation = self.pass_lingering(operation)?;
        }
        Some(self.collect(operation))
    }

    #[cold]
    fn pass_lingering(&mut self, mut operation: Operation) -> Option<Operation> {
        while self.entry(operation).operation != operation {
            self.lingering -= 1;
            operation = self.completed.pop()?;
        }
        Some(operation)
    }

    #[inline(always)]
    pub fn completion_of(&mut self, operation: Operation) -> Option<Completion> {
        if !matches!(self.find(operation)?.state, State::Complete) {
            return None;
        } else if self.completed.pop_if(|first| *first == operation).is_none() {
            self.let_linger();
        }
        Some(self.collect(operation))
    }

    #[inline(never)]
    fn let_linger(&mut self) {
        if self.lingering > self.completed.as_slice().len() / 2 + 8 {
            self.completed.retain(|kept| self.entries[kept.index()].operation == *kept);
            self.lingering = 0;
        }
        self.lingering += 1;
    }

    #[inline(always)]
    fn collect(&mut self, operation: Operation) -> Completion {
        let entry = self.release(operation);
        let (user_data, buffer_len) = (entry.user_data, entry.buffer.len());
        let buffer = entry.buffer.take_vec();
        // Field by field: a move of the whole would wait until the stores that wrote it have left.
        let outcome = match entry.outcome {
            Outcome::Sent => Outcome::Sent,
            Outcome::Received(Status { source, tag, immediate, len }) => {
                Outcome::Received(Status { source, tag, immediate, len })
            }
            _ => std::mem::replace(&mut entry.outcome, Outcome::Sent),
        };
        Completion { operation, outcome, buffer, user_data, buffer_len }
    }
}

#[cold]
fn grow(entries: &mut Vec<Entry>, origin: u64) -> &mut Entry {
    let index = entries.len();
    entries.push_mut(Entry {
        operation: Operation(origin | index as u64),
        next_free: index + 1,
        state: State::Free,
        user_data: 0,
        buffer: Buffer::default(),
        outcome: Outcome::Sent,
    })
}

#[cold]
fn truncate(buffer: &mut Buffer, data: &[u8]) {
    buffer.write(0, &data[..buffer.len()]);
}
