//! Polling: from the worker's completions and events to queue entries and counts.

use slab::Slab;
use spinwire::{Event, Outcome};

use super::Endpoint;
use super::arguments::with_status;
use super::operations::Exception;
use super::request::Role;
use crate::errno::Result;
use crate::queue::{CompletionError, CompletionQueue, Entry};
use crate::sys::*;
use crate::wait_object::WaitObject;

/// An event is never what a program is waiting for.
const POLLS_PER_EVENT_CHECK: u8 = 32;
/// Each round's poll may bring more messages, and a flood must not keep the call.
const MULTI_RECEIVE_ROUNDS: usize = 16;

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
        let (work, _) = self.poll_direct(|to, entry| queues[to].push(entry, None));
        if work > 0 {
            self.take_notifications();
        }
        self.regions.count();
        self.flush_deferred(queues);
        work
    }

    /// As [`Self::poll`], and leaves nothing for a later one.
    pub fn poll_thoroughly(&mut self, queues: &mut Slab<CompletionQueue>) -> usize {
        self.polls = POLLS_PER_EVENT_CHECK - 1;
        self.poll(queues)
    }

    /// Has the worker's next work signal `object`. False if it has found some already.
    pub fn arm(&mut self, object: &WaitObject, has_worked: bool) -> Result<bool> {
        let worker = &mut self.operations.worker;
        object.watch(worker.descriptor()?)?;
        if has_worked {
            worker.arm(1)?;
        }
        Ok(worker.arm(0)?)
    }

    /// Defers an entry for each remote write that came with data, and says whether any entry is deferred.
    #[inline(never)]
    pub fn take_notifications(&mut self) -> bool {
        while let Some(entry) = self.regions.next_notification() {
            self.completions.report(entry, None);
        }
        self.has_deferred()
    }

    fn flush_deferred(&mut self, queues: &mut Slab<CompletionQueue>) {
        while let Some((to, entry, error)) = self.completions.deferred.pop_front() {
            queues[to].push(entry, error);
        }
    }

    /// As [`Self::poll`], but `deliver` gets each plain success with its queue, and the rest is deferred.
    /// Also says whether any was.
    #[inline(always)]
    pub fn poll_direct(&mut self, mut deliver: impl FnMut(usize, Entry)) -> (usize, bool) {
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
        let has_chores = self.polls.is_multiple_of(POLLS_PER_EVENT_CHECK)
            || !self.operations.exceptions.is_empty()
            || !self.unacknowledged.is_empty();
        if has_chores {
            self.poll_slow_path();
        } else if self.multi.is_empty() {
            return (work, false);
        }
        self.poll_multi_receives();
        (work, self.has_deferred())
    }

    /// So that an untagged message is not reported after a tagged one that was sent later. Programs on
    /// MPICH count on that, when they look at a window just after a barrier.
    #[inline(never)]
    fn poll_multi_receives(&mut self) {
        for _ in 0..MULTI_RECEIVE_ROUNDS {
            if !self.multi.poll(&mut self.operations, &mut self.completions) {
                return;
            }
            self.poll_deferring();
        }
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
        self.take_notifications();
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
            } else if let Event::UnexpectedFull { setting, .. } = event {
                spinwire_mpi::report_full(setting);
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
            (Role::Acknowledged(peer, number), Outcome::Sent) => {
                self.unacknowledged.push(peer, number, request);
            }
            (_, Outcome::Sent | Outcome::Accessed) => completions.succeed(request, entry),
            (_, Outcome::Denied(denial)) => {
                completions.fail(entry, CompletionError::Denied(denial))
            }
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
