//! The worker's operations, each with its request as its word.
//! Nothing else posts one or takes a completion.

use spinwire::{
    Buffer, Claim, Completion, Envelope, Operation, Outcome, Peer, Rejected, Remote, Selector,
    SendError, Status, Worker,
};

use super::access::Access;
use super::request::{Request, Requests, Role};
use crate::buffer::UserBuffer;

type Posted = Result<(), SendError>;

/// A completion that is more than the plain success of a send or a receive.
pub struct Exception {
    pub request: Request,
    pub outcome: Outcome,
    /// The length of a receive's buffer.
    pub capacity: usize,
}

pub struct Operations {
    pub worker: Worker,
    requests: Requests,
    /// Left by [`Self::poll`], oldest first.
    pub exceptions: Vec<Exception>,
}

impl Operations {
    pub fn new(worker: Worker) -> Self {
        Self { worker, requests: Requests::default(), exceptions: Vec::new() }
    }

    #[inline(always)]
    pub fn send(
        &mut self,
        request: Request,
        peer: Peer,
        envelope: Envelope,
        buffer: Buffer,
    ) -> Posted {
        let word = self.requests.insert(request);
        let posted = self.worker.post_send(peer, envelope, buffer.user_data(word));
        self.check(posted, word)
    }

    #[inline(always)]
    pub fn receive(&mut self, request: Request, selector: Selector, buffer: UserBuffer) -> Posted {
        let word = self.requests.insert(request);
        let posted = self.worker.post_receive(selector, buffer.into_buffer().user_data(word));
        self.check(posted, word)
    }

    pub fn receive_claimed(
        &mut self,
        request: Request,
        claim: Claim,
        buffer: UserBuffer,
    ) -> Posted {
        let word = self.requests.insert(request);
        let posted = self.worker.post_claimed(claim, buffer.into_buffer().user_data(word));
        self.check(posted, word)
    }

    pub fn access(
        &mut self,
        request: Request,
        (peer, place): (Peer, Remote),
        access: Access,
        buffer: Buffer,
    ) -> Posted {
        let word = self.requests.insert(request);
        let (worker, buffer) = (&mut self.worker, buffer.user_data(word));
        let posted = match access {
            Access::Read => worker.post_get(peer, place, buffer),
            Access::Write => worker.post_put(peer, place, buffer),
            Access::Atomic { atomics, .. } => worker.post_atomics(peer, place, atomics, buffer),
        };
        self.check(posted, word)
    }

    #[inline(always)]
    fn check(&mut self, posted: Result<Operation, Rejected>, word: u64) -> Posted {
        posted.map(drop).map_err(|rejected| {
            self.requests.remove(word);
            rejected.error
        })
    }

    /// Cancels a posted receive that has `context`, and says whether there was one.
    pub fn cancel(&mut self, context: usize) -> bool {
        let is_named = |it: Request| it.context == context && !matches!(it.role, Role::Watch);
        self.worker.cancel_by_user_data(|word| self.requests.get(word).is_some_and(is_named))
    }

    /// Polls the worker, and returns how much work that was. `succeeded` gets each plain success,
    /// with its status if it is a receive's. The other completions join [`Self::exceptions`].
    #[inline(always)]
    pub fn poll(&mut self, mut succeeded: impl FnMut(Request, Option<Status>)) -> usize {
        let polled = self.worker.poll_completions(
            #[inline(always)]
            |Completion { user_data: word, outcome, buffer_len: capacity, .. }| {
                let (request, status) = match (Request::inline(word), outcome) {
                    (Some(request), Outcome::Received(status)) => (request, Some(status)),
                    (Some(request), Outcome::Sent) => (request, None),
                    (_, outcome) => {
                        std::hint::cold_path();
                        let request = self.requests.remove(word);
                        return self.exceptions.push(Exception { request, outcome, capacity });
                    }
                };
                succeeded(request, status);
            },
        );
        polled.unwrap_or_else(|_| self.poll_unusable())
    }

    /// A plain poll reports a rescue that has panicked.
    #[cold]
    #[inline(never)]
    fn poll_unusable(&mut self) -> usize {
        self.worker.poll()
    }
}
