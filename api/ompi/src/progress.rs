//! Polling, from the worker's completions to those of requests, and waiting.

use spinwire::Outcome;
use spinwire_mpi::AdaptiveYield;

use crate::endpoint::{self, EMPTY, Endpoint, failed, status_of};
use crate::ffi::sys::ompi_status_public_t;
use crate::ffi::{self, Active, Request};

/// An event is never what a program is waiting for.
const POLLS_PER_EVENT_CHECK: u8 = 64;
/// Nor is the rest of Open MPI, in a blocking call of ours.
const POLLS_PER_FULL_PROGRESS: u32 = 64;

static YIELDING: AdaptiveYield = AdaptiveYield::new();

/// Polls the worker once, and returns how much work that was.
#[inline(always)]
pub fn poll() -> usize {
    #[allow(clippy::redundant_closure, reason = "the function itself would not be inlined")]
    let polled = endpoint::if_open(
        #[inline(always)]
        |endpoint| poll_worker(endpoint),
    );
    let Some((mut work, has_chores)) = polled else { return 0 };
    if has_chores {
        work += do_chores();
    }
    if work == 0 {
        YIELDING.after_empty_poll()
    } else {
        YIELDING.after_work()
    }
    work
}

#[inline(always)]
fn poll_worker(Endpoint { worker, ended, backlog, polls, .. }: &mut Endpoint) -> (usize, bool) {
    let polled = worker.poll_completions(
        #[inline(always)]
        |completion| {
            let Some(active) = Active::of(&completion) else { return };
            match completion.outcome {
                Outcome::Received(status) if active.is_plain() => {
                    active.complete_plain(status_of(status))
                }
                Outcome::Sent if active.is_plain() => active.complete_plain(EMPTY),
                _ => {
                    std::hint::cold_path();
                    active.leave();
                    ended.push_back(completion);
                }
            }
        },
    );
    *polls = polls.wrapping_add(1);
    let has_chores =
        polls.is_multiple_of(POLLS_PER_EVENT_CHECK) || !ended.is_empty() || !backlog.is_empty();
    (polled.unwrap_or_else(|_| poll_unusable(worker)), has_chores)
}

/// A plain poll reports a rescue that has panicked.
#[cold]
#[inline(never)]
fn poll_unusable(worker: &mut spinwire::Worker) -> usize {
    worker.poll()
}

#[inline(never)]
fn do_chores() -> usize {
    let (work, refused, has_lost_messages) =
        endpoint::with(|Endpoint { worker, peers, backlog, .. }| {
            peers.read_events(worker);
            let (work, refused) = backlog.resend(worker, peers);
            (work, refused, peers.has_lost_messages)
        });
    if has_lost_messages {
        ffi::abort_job();
    }
    refused.into_iter().for_each(|(active, error)| active.complete(failed(error)));
    complete_ended();
    work
}

/// One at a time, as a callback may poll.
fn complete_ended() {
    while let Some(resolved) =
        endpoint::with(|it| it.ended.pop_front().map(|ended| it.resolve(ended)))
    {
        resolved.into_iter().for_each(|(active, status)| active.complete(status));
    }
}

/// Polls until the request is complete, and frees it.
#[inline(always)]
pub fn wait(request: Request) -> ompi_status_public_t {
    until_complete(&request);
    request.status()
}

#[inline(always)]
pub fn until_complete(request: &Request) {
    if ffi::uses_threads() {
        // An eager send has ended already, and must not sleep until another thread's poll finds that.
        poll();
        request.wait_among_threads();
    } else {
        let mut polls = 0u32;
        while !request.is_complete() {
            polls = polls.wrapping_add(1);
            if polls.is_multiple_of(POLLS_PER_FULL_PROGRESS) {
                ffi::progress_all()
            } else {
                _ = poll()
            }
        }
    }
}
