//! The worker's operations, each with its request. Nothing else posts one or takes a completion.

use spinwire::{
    Buffer, Claim, Envelope, Operation, Outcome, Peer, Rejected, Selector, SendError, Status,
    Worker,
};

use super::request::{Request, Requests, Role};
use crate::buffer::UserBuffer;

type Posted = Result<(), SendError>;

#[derive(Clone, Copy)]
struct Slot {
    operation: Operation,
    word: u64,
    capacity: usize,
}

/// A completion that is more than a plain success.
pub struct Exception {
    pub request: Request,
    pub outcome: Outcome,
    /// The length of a receive's buffer.
    pub capacity: usize,
}

pub struct Operations {
    pub worker: Worker,
    /// By the index of the worker's operation.
    table: Vec<Slot>,
    requests: Requests,
    /// Left by [`Self::poll`], oldest first.
    pub exceptions: Vec<Exception>,
}

impl Operations {
    pub fn new(worker: Worker) -> Self {
        Self { worker, table: Vec::new(), requests: Requests::default(), exceptions: Vec::new() }
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        request: Request,
        peer: Peer,
        envelope: Envelope,
        buffer: Buffer,
    ) -> Posted {
        let posted = self.worker.post_send(peer, envelope, buffer);
        self.record(posted, request, 0)
    }

    #[inline(always)]
    pub fn receive(&mut self, request: Request, selector: Selector, buffer: UserBuffer) -> Posted {
        let capacity = buffer.len();
        let posted = self.worker.post_receive(selector, buffer.into_buffer());
        self.record(posted, request, capacity)
    }

    pub fn receive_claimed(
        &mut self,
        request: Request,
        claim: Claim,
        buffer: UserBuffer,
    ) -> Posted {
        let capacity = buffer.len();
        let posted = self.worker.post_claimed(claim, buffer.into_buffer());
        self.record(posted, request, capacity)
    }

    #[inline(always)]
    fn record(
        &mut self,
        posted: Result<Operation, Rejected>,
        request: Request,
        capacity: usize,
    ) -> Posted {
        let operation = posted.map_err(|rejected| rejected.error)?;
        let word = self.requests.insert(request);
        if operation.index() >= self.table.len() {
            std::hint::cold_path();
            self.table.resize(operation.index() + 1, Slot { operation, word: 0, capacity: 0 });
        }
        self.table[operation.index()] = Slot { operation, word, capacity };
        Ok(())
    }

    /// Cancels a posted receive that has `context`, and says whether there was one.
    pub fn cancel(&mut self, context: usize) -> bool {
        let is_named = |it: Request| it.context == context && !matches!(it.role, Role::Watch);
        let mut named =
            self.table.iter().filter(|it| self.requests.get(it.word).is_some_and(is_named));
        named.any(|slot| self.worker.cancel(slot.operation))
    }

    /// Polls the worker, and returns how much work that was. `succeeded` gets each plain success,
    /// with its status if it is a receive's. The other completions join [`Self::exceptions`].
    #[inline(always)]
    pub fn poll(&mut self, mut succeeded: impl FnMut(Request, Option<Status>)) -> usize {
        let work = self.worker.poll();
        while let Some(completion) = self.worker.next_completion() {
            let slot = &self.table[completion.operation.index()];
            let (request, status) = match (Request::inline(slot.word), completion.outcome) {
                (Some(request), Outcome::Received(status)) => (request, Some(status)),
                (Some(request), Outcome::Sent) => (request, None),
                (_, outcome) => {
                    std::hint::cold_path();
                    let request = self.requests.remove(slot.word);
                    self.exceptions.push(Exception { request, outcome, capacity: slot.capacity });
                    continue;
                }
            };
            succeeded(request, status);
        }
        work
    }
}
