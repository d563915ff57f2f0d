//! The buffers of ended transfers, while a sender may be writing them or a device has them registered.

use super::{Operation, Operations, Outcome};
use crate::base::Failure;
use crate::memory::{Buffer, Reach};

struct Quarantined {
    reach: Reach,
    buffer: Buffer,
    /// The operation that waits for the buffer, unless that is ours to free.
    operation: Option<Operation>,
    outcome: Outcome,
}

#[derive(Default)]
pub struct Quarantine(Vec<Quarantined>);

impl Quarantine {
    /// Completes `operation`, or frees a buffer of ours, as soon as nothing can reach it.
    pub fn release(
        &mut self,
        (reach, buffer): (Reach, Buffer),
        operation: Option<Operation>,
        outcome: Outcome,
        operations: &mut Operations,
    ) {
        if reach.write.is_some() || !reach.pins.is_empty() {
            self.0.push(Quarantined { reach, buffer, operation, outcome });
        } else if let Some(operation) = operation {
            operations.complete_with(operation, buffer, outcome);
        }
    }

    /// Releases the buffers that have become safe.
    pub fn review(&mut self, operations: &mut Operations) {
        for held in self.0.extract_if(.., |held| held.reach.is_over()) {
            if let Some(operation) = held.operation {
                operations.complete_with(operation, held.buffer, held.outcome);
            }
        }
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn has_pins(&self) -> bool {
        self.0.iter().any(|held| !held.reach.pins.is_empty())
    }

    /// Deregisters on this thread what helpers have not, for a caller that will not poll again first.
    pub fn unpin(&mut self, operations: &mut Operations) {
        self.0.iter_mut().for_each(|held| held.reach.pins.clear());
        self.review(operations);
    }

    /// Whether it has memory that the program lent, and so will use again.
    pub fn has_loans(&self) -> bool {
        self.0.iter().any(|held| held.buffer.is_lent())
    }

    /// Ends a receive at once, for a caller that does not want its vector back.
    pub fn forfeit(&mut self, receive: Operation, operations: &mut Operations) -> Option<Failure> {
        let held = self.0.iter_mut().find(|held| held.operation == Some(receive))?;
        let Outcome::Failed(failure) = &held.outcome else { return None };
        held.operation = None;
        operations.remove(receive);
        Some(failure.clone())
    }
}

impl Drop for Quarantine {
    /// The allocator must not have memory back that may yet be written.
    fn drop(&mut self) {
        std::mem::forget(std::mem::take(&mut self.0));
    }
}
