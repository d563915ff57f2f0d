//! Polling: from the worker's completions and events to queue entries and counts.

use slab::Slab;
use spinwire::{Event, Outcome};

use super::Endpoint;
use super::arguments::with_status;
use super::operations::Exception;
use super::request::Role;
use crate::queue::{CompletionError, CompletionQueue, Entry};
use crate::sys::*;

/// An event is never what a program is waiting for.
const POLLS_PER_EVENT_CHECK: u8 = 32;

impl Endpoint {
    /// Whether entries wait for [`Self::poll`]. They are older than anything that the worker has.
    #[inline(always)]
    pub fn has_deferred(&self) -> bool {
        !self.completions.deferred.is_empty()
    }

    /// Polls the worker, puts all entries in their queues, and returns how much work that was.
    #[inline(never)]
    pub fn poll(&mut self, queues: &mut Slab<CompletionQueue>) -> usize {
        self.flush_deferred(queues);
        let work = self.poll_direct(|to, entry| queues[to].push(entry, None));
        self.flush_deferred(queues);
        work
    }

    fn flush_deferred(&mut self, queues: &mut Slab<CompletionQueue>) {
        while let Some((to, entry, error)) = self.completions.deferred.pop_front() {
            queues[to].push(entry, error);
        }
    }

    /// As [`Self::poll`], but `deliver` gets each plain success with its queue, and the rest is deferred.
    #[inline(always)]
    pub fn poll_direct(&mut self, mut deliver: impl FnMut(usize, Entry)) -> usize {
        if !self.multi.is_empty() {
            self.multi.poll(&mut self.operations, &mut self.completions);
        }
        let completions = &self.completions;
        let work = self.operations.poll(
            #[inline(always)]
            |request, status| {
                let (direction, entry) = match status {
                    Some(status) => (&completions.receive, with_status(request.entry(), status)),
                    None => (&completions.send, request.entry()),
                };
                direction.count(true);
                if let (Some(queue), true) = (direction.queue, request.wants_entry()) {
                    deliver(queue, entry);
                }
            },
        );
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_EVENT_CHECK)
            || !self.operations.exceptions.is_empty()
            || !self.unacknowledged.is_empty()
        {
            self.poll_slow_path();
        }
        work
    }

    /// A poll from a call that has no queue to deliver to.
    #[inline(never)]
    pub(super) fn poll_deferring(&mut self) {
        self.operations.poll(|request, status| {
            let entry =
                status.map_or(request.entry(), |status| with_status(request.entry(), status));
            self.completions.succeed(request, entry);
        });
        self.poll_slow_path();
    }

    #[inline(never)]
    fn poll_slow_path(&mut self) {
        // First, as they tell what a failed receive means.
        self.read_events();
        let mut exceptions = std::mem::take(&mut self.operations.exceptions);
        exceptions.drain(..).for_each(|exception| self.complete(exception));
        self.operations.exceptions = exceptions;
        self.unacknowledged.poll(&mut self.operations.worker, &mut self.completions);
    }

    fn read_events(&mut self) {
        while let Some(event) = self.operations.worker.next_event() {
            let is_down = matches!(event, Event::Down { .. });
            if let Event::Down { peer, ref failure, untaken, .. } = event {
                self.departed.note(&mut self.operations.worker, peer, failure.clone(), untaken);
            }
            // An injected message has no operation to fail, so its loss is an entry without a context.
            if let Some(failure) = self.peers.note(event, &self.operations.worker) {
                let entry = Entry { flags: FI_SEND, ..Entry::default() };
                self.completions.fail(entry, CompletionError::Peer(failure));
            }
            if is_down {
                self.fail_multi_receives();
            }
        }
    }

    pub(super) fn fail_multi_receives(&mut self) {
        self.multi.fail(
            |from| self.peers.failure(from),
            &mut self.operations,
            &mut self.completions,
        );
    }

    fn complete(&mut self, Exception { request, outcome, capacity }: Exception) {
        let mut entry = request.entry();
        if let Role::Part { start, .. } = request.role {
            entry.buffer = start;
        }
        let completions = &mut self.completions;
        match (request.role, outcome) {
            (Role::Watch, _) => {}
            (Role::Acknowledged(peer), Outcome::Sent) => {
                self.unacknowledged.push(&mut self.operations.worker, peer, request);
            }
            (_, Outcome::Sent) => completions.succeed(request, entry),
            (Role::Discard, Outcome::Truncated(status)) | (_, Outcome::Received(status)) => {
                completions.succeed(request, with_status(entry, status));
            }
            (_, Outcome::Truncated(status)) => completions.fail(
                Entry { len: capacity, ..with_status(entry, status) },
                CompletionError::Truncated { excess: status.len - capacity },
            ),
            (Role::Plain, Outcome::Failed(failure))
                if entry.flags & FI_RECV != 0 && self.peers.is_orderly(&failure) =>
            {
                self.unmatchable.push(request);
            }
            (_, Outcome::Failed(failure)) => {
                completions.fail(entry, CompletionError::Peer(failure))
            }
            _ => completions.fail(entry, CompletionError::Cancelled),
        }
        if let Role::Part { buffer, .. } = request.role {
            self.multi.release(buffer, completions);
        }
    }
}
