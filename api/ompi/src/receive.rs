//! Receives, probes and cancelling.

use std::ffi::c_int;

use spinwire::{Buffer, Operation, Peer, Rejected, Selector, Status, Worker};

use crate::endpoint::{self, CANCELLED, Endpoint, failed};
use crate::ffi::sys::{MPI_ANY_SOURCE, MPI_ANY_TAG, ompi_status_public_t};
use crate::ffi::{
    self, Active, Call, Communicator, Data, Message, Process, Request, Span, Staging,
};
use crate::{Error, Result, peers, progress};

#[inline(always)]
fn source(communicator: Communicator, rank: c_int) -> Result<Option<Peer>> {
    match communicator.peer(rank) {
        None if rank != MPI_ANY_SOURCE => peers::of_rank(communicator, rank).map(Some),
        peer => Ok(peer),
    }
}

#[inline(always)]
fn selector(communicator: Communicator, source: Option<Peer>, tag: c_int) -> Selector {
    let selector = match tag {
        // Not the negative ones, which are Open MPI's own.
        MPI_ANY_TAG => Selector::new(0).ignore(i32::MAX as u64),
        _ => Selector::new(u64::from(tag as u32)),
    };
    source.map_or(selector, |peer| selector.source(peer)).context(communicator.context())
}

/// The short way, for a message that is waiting already. It does not poll, though the message may tell
/// the program that an earlier receive has ended.
#[inline(always)]
pub fn try_copy(Call { data, rank, tag, communicator }: Call) -> Option<Status> {
    (!Staging::may_await_unpacking()).then_some(())?;
    let source = if rank == MPI_ANY_SOURCE { None } else { Some(communicator.peer(rank)?) };
    let (selector, mut span) = (selector(communicator, source, tag), data.span()?);
    endpoint::with(
        #[inline(always)]
        |endpoint| endpoint.worker.try_receive(selector, span.room()),
    )
}

#[inline(always)]
pub fn blocking(call: Call) -> ompi_status_public_t {
    begin(call).map_or_else(failed, progress::wait)
}

#[inline(always)]
pub fn begin(call: Call) -> Result<Request> {
    let (request, active) = Request::start_new(call.communicator);
    post(active, call).map(|()| request)
}

/// For a persistent request.
pub fn start(active: Active, call: Call) {
    let _ = post(active, call);
}

pub fn begin_claimed(message: Message, data: Data) -> Result<Request> {
    message.open(|claim, communicator| {
        let sender = communicator.process(claim.status().immediate as c_int);
        let (request, active) = Request::start_new(communicator);
        submit(active, data, None, |worker, buffer| worker.post_claimed(claim, buffer))?;
        // Open MPI's own pml does this at once, and programs have come to count on that.
        if sender.is_some_and(Process::is_this_one) {
            progress::until_complete(&request);
        }
        Ok(request)
    })
}

/// An error has also completed the request.
#[inline(always)]
fn post(active: Active, Call { data, rank, tag, communicator }: Call) -> Result<()> {
    let source = match source(communicator, rank) {
        Ok(source) => source,
        Err(error) => return fail(active, error),
    };
    submit(
        active,
        data,
        source,
        #[inline(always)]
        |worker, buffer| worker.post_receive(selector(communicator, source, tag), buffer),
    )
}

#[inline(always)]
fn submit(
    active: Active,
    data: Data,
    source: Option<Peer>,
    post: impl FnOnce(&mut Worker, Buffer) -> std::result::Result<Operation, Rejected>,
) -> Result<()> {
    let span = match data.span().map_or_else(|| stage(&active, data), Ok) {
        Ok(span) => span,
        Err(error) => return fail(active, error),
    };
    let refused = endpoint::with(
        #[inline(always)]
        |endpoint| match post(&mut endpoint.worker, span.lend().user_data(active.word())) {
            Ok(operation) => {
                active.leave_with(operation, source);
                None
            }
            Err(rejected) => Some((active, Error::fatal(rejected))),
        },
    );
    refused.map_or(Ok(()), |(active, error)| fail(active, error))
}

#[cold]
fn stage(active: &Active, data: Data) -> Result<Span> {
    Staging::for_receive(data).map(|staging| active.keep(staging))
}

#[cold]
fn fail(active: Active, error: Error) -> Result<()> {
    active.complete(failed(error));
    Err(error)
}

/// Has `look` seek a waiting message, before and after a poll.
pub fn probe<T>(
    rank: c_int,
    tag: c_int,
    communicator: Communicator,
    look: impl Fn(&mut Worker, Selector) -> Option<T>,
) -> Result<Option<T>> {
    let source = source(communicator, rank)?;
    let selector = selector(communicator, source, tag);
    if let found @ Some(_) = endpoint::with(|it| look(&mut it.worker, selector)) {
        if Staging::may_await_unpacking() {
            progress::poll();
        }
        return Ok(found);
    }
    ffi::progress_all();
    endpoint::with(|Endpoint { worker, peers, .. }| match (look(worker, selector), source) {
        (None, Some(source)) => peers.watch(worker, source).map(|()| None),
        (found, _) => Ok(found),
    })
}

/// Drops the messages that a communicator never received, as the next one may have its context.
pub fn discard_all(communicator: Communicator) {
    let any = Selector::new(0).ignore(u64::MAX).context(communicator.context());
    endpoint::if_open(|endpoint| while endpoint.worker.claim(any).is_some() {});
}

/// A send, or a receive that has its match, ends as it would have.
pub fn cancel(request: &Request) {
    let ended = endpoint::with(|endpoint| {
        let operation = request.operation();
        endpoint.worker.cancel(operation);
        // The worker may instead have ended it already, for its peer's close.
        let completion = endpoint.worker.completion_of(operation).or_else(|| {
            let place = endpoint.ended.iter().position(|it| it.operation == operation)?;
            endpoint.ended.remove(place)
        });
        completion.and_then(|it| endpoint.resolve(it)).or_else(|| {
            let place = endpoint.unmatchable.iter().position(|(it, _)| *it == operation)?;
            Some((endpoint.unmatchable.swap_remove(place).1, CANCELLED))
        })
    });
    ended.into_iter().for_each(|(active, status)| active.complete(status));
}
