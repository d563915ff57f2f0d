//! Sends, in all of MPI's modes, and those that wait for room.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use spinwire::{Envelope, Peer, SendError, Worker};

use crate::endpoint::{self, EMPTY, Endpoint, failed};
use crate::ffi::sys::{
    MCA_PML_BASE_SEND_BUFFERED as BUFFERED, MCA_PML_BASE_SEND_SYNCHRONOUS as SYNCHRONOUS,
    mca_pml_base_send_mode_t as Mode,
};
use crate::ffi::{self, Active, Call, Data, Request, Span, Staging};
use crate::peers::{self, Peers};
use crate::{Error, Result};

/// Up to this size a message is copied whatever the worker's eager limit, and so needs no request.
const SMALL: usize = 2048;
/// How long a buffered send waits for room. Word that an earlier one has arrived may be on its way.
const WAIT_FOR_ROOM: Duration = Duration::from_millis(200);

/// Gives a request, unless the send is over already.
#[inline(always)]
pub fn begin(call: Call, mode: Mode) -> Result<Option<Request>> {
    if try_copy(call, mode) { Ok(None) } else { begin_with_request(call, mode) }
}

#[inline(never)]
fn begin_with_request(call: Call, mode: Mode) -> Result<Option<Request>> {
    if mode == BUFFERED {
        return buffer(call).map(|()| None);
    }
    let (request, active) = Request::start_new(call.communicator);
    post(active, call, mode);
    Ok(Some(request))
}

/// For a persistent request.
pub fn start(active: Active, call: Call, mode: Mode) {
    if try_copy(call, mode) {
        active.complete(EMPTY);
    } else if mode == BUFFERED {
        active.complete(buffer(call).map_or_else(failed, |()| EMPTY));
    } else {
        post(active, call, mode);
    }
}

/// Negative tags are Open MPI's own. A tag takes the low 32 bits, so that they differ in one bit.
#[inline(always)]
fn envelope(Call { tag, communicator, .. }: Call) -> Envelope {
    let (tag, rank) = (u64::from(tag as u32), communicator.own_rank() as u64);
    Envelope::new(tag).context(communicator.context()).immediate(rank)
}

/// The short way, which gives up at the least trouble.
#[inline(always)]
fn try_copy(call: Call, mode: Mode) -> bool {
    let (Some(peer), Some(span)) = (call.communicator.peer(call.rank), call.data.span()) else {
        return false;
    };
    !matches!(mode, SYNCHRONOUS | BUFFERED)
        && span.len() <= SMALL
        && endpoint::with(
            #[inline(always)]
            |Endpoint { worker, backlog, .. }| {
                backlog.is_empty() && worker.send_tagged(peer, envelope(call), span.bytes()).is_ok()
            },
        )
}

/// Sends a copy from the attached buffer, under a request that the program never sees.
fn buffer(call: Call) -> Result<()> {
    let peer = peers::of_rank(call.communicator, call.rank)?;
    let staging = (call.data.len() != 0).then(|| copy_to_attached(call.data)).transpose()?;
    let (_, active) = Request::start_new(call.communicator);
    let span = staging.map_or(Span::EMPTY, |staging| active.keep(staging));
    submit(peer, Send { active, envelope: envelope(call), span })
}

/// Only a poll gives back the room of the sends that have ended.
fn copy_to_attached(data: Data) -> Result<Box<Staging>> {
    let (mut deadline, mut is_late) = (None, false);
    loop {
        match Staging::for_buffered_send(data) {
            Err(_) if !is_late => {}
            outcome => return outcome,
        }
        let now = Instant::now();
        is_late = now >= *deadline.get_or_insert(now + WAIT_FOR_ROOM);
        ffi::progress_all();
    }
}

/// An error completes the request.
fn post(active: Active, call: Call, mode: Mode) {
    let prepare = || {
        let peer = peers::of_rank(call.communicator, call.rank)?;
        let pack = || Staging::for_send(call.data).map(|staging| active.keep(staging));
        Ok((peer, call.data.span().map_or_else(pack, Ok)?))
    };
    let envelope = if mode == SYNCHRONOUS { envelope(call).synchronous() } else { envelope(call) };
    match prepare() {
        Ok((peer, span)) => _ = submit(peer, Send { active, envelope, span }),
        Err(error) => active.complete(failed(error)),
    }
}

/// An error has also completed the request.
fn submit(peer: Peer, send: Send) -> Result<()> {
    let submitted = endpoint::with(|Endpoint { worker, peers, backlog, .. }| {
        if let Some(waiting) = backlog.0.get_mut(&peer) {
            waiting.push_back(send);
            // The program may only send and compute. Any other error than `Busy` is left to a poll.
            if let Some((refused, _)) = post_in_order(waiting, worker, peer) {
                waiting.push_front(refused);
            }
            return Ok(());
        }
        match send.post(worker, peer) {
            Ok(()) => {}
            Err((send, SendError::Busy)) => _ = backlog.0.insert(peer, [send].into()),
            Err((send, error)) => return Err((send.active, peers.explain(peer, error))),
        }
        Ok(())
    });
    submitted.map_err(|(active, error)| {
        active.complete(failed(error));
        error
    })
}

struct Send {
    active: Active,
    envelope: Envelope,
    span: Span,
}

impl Send {
    #[inline]
    fn post(self, worker: &mut Worker, peer: Peer) -> std::result::Result<(), (Self, SendError)> {
        match worker.post_send(peer, self.envelope, self.span.lend().user_data(self.active.word()))
        {
            Ok(_) => self.active.leave(),
            Err(rejected) => return Err((self, rejected.error)),
        }
        Ok(())
    }
}

/// Stops at the first send that the worker does not take, and returns it.
fn post_in_order(
    waiting: &mut VecDeque<Send>,
    worker: &mut Worker,
    peer: Peer,
) -> Option<(Send, SendError)> {
    std::iter::from_fn(|| waiting.pop_front()).find_map(|send| send.post(worker, peer).err())
}

/// For each peer that has pushed back, its sends in order. `MPI_Isend` may neither wait nor refuse.
#[derive(Default)]
pub struct Backlog(HashMap<Peer, VecDeque<Send>>);

impl Backlog {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns how many sends have left the backlog, and those of them that the worker will never take.
    pub fn resend(&mut self, worker: &mut Worker, peers: &Peers) -> (usize, Vec<(Active, Error)>) {
        let (mut gone, mut refused) = (0, Vec::new());
        self.0.retain(|&peer, waiting| {
            let before = waiting.len();
            while let Some((send, error)) = post_in_order(waiting, worker, peer) {
                if error == SendError::Busy {
                    waiting.push_front(send);
                    break;
                }
                refused.push((send.active, peers.explain(peer, error)));
            }
            gone += before - waiting.len();
            !waiting.is_empty()
        });
        (gone, refused)
    }
}
