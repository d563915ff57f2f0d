//! The buffers of failed transfers, while their senders may be in the middle of writing them.

use super::{Operation, Operations};
use crate::base::Failure;
use crate::memory::{Buffer, PendingWrite};

struct Quarantined {
    write: PendingWrite,
    buffer: Buffer,
    /// The receive that waits for the buffer, unless that is ours to free.
    receive: Option<Operation>,
    failure: Failure,
}

#[derive(Default)]
pub struct Quarantine(Vec<Quarantined>);

impl Quarantine {
    /// Fails `receive`, or frees a buffer of ours, as soon as no write to it is pending.
    pub fn release(
        &mut self,
        (buffer, write): (Buffer, Option<PendingWrite>),
        receive: Option<Operation>,
        failure: &Failure,
        operations: &mut Operations,
    ) {
        if let Some(write) = write {
            self.0.push(Quarantined { write, buffer, receive, failure: failure.clone() });
        } else if let Some(receive) = receive {
            operations.fail(receive, buffer, failure);
        }
    }

    /// Releases the buffers that have become safe.
    pub fn review(&mut self, operations: &mut Operations) {
        for held in self.0.extract_if(.., |held| held.write.is_over()) {
            if let Some(receive) = held.receive {
                operations.fail(receive, held.buffer, &held.failure);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whether it has memory that the program lent, and so will use again.
    pub fn has_loans(&self) -> bool {
        self.0.iter().any(|held| held.buffer.is_lent())
    }

    /// Ends a receive at once, for a caller that does not want its vector back.
    pub fn forfeit(&mut self, receive: Operation, operations: &mut Operations) -> Option<Failure> {
        let held = self.0.iter_mut().find(|held| held.receive == Some(receive))?;
        held.receive = None;
        operations.remove(receive);
        Some(held.failure.clone())
    }
}

impl Drop for Quarantine {
    /// The allocator must not have memory back that may yet be written.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.0));
    }
}
