//! The program's calls on regions, remote accesses and shared messages, and their records' way in.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use super::Core;
use super::lifecycle::cut_off;
use super::session::{Session, Violation};
use crate::base::{Counter, Failure, Peer};
use crate::conduit::Conduit;
use crate::memory::{Buffer, Memory, Region, SharedBuffer, SharedPool, Span};
use crate::protocol::rma::{Action, Remote, Via};
use crate::protocol::{Operation, Outgoing, Rejected, SendError, Unsent, unsent};
use crate::wire::{Kind, Record};

const NOT_ALLOWED: &str = "an access, or an answer to one, that the protocol does not allow";

/// Has `perform` do an access at once, if its region is mapped here and nothing is before it.
#[inline(always)]
fn in_place(
    core: &mut Core,
    (peer, at, action): (Peer, Remote, Action),
    room: usize,
    perform: impl FnOnce(Span),
) -> bool {
    let Some(Session { rma: Some(rma), ending: None, .. }) = core.peers.session(peer) else {
        return false;
    };
    let Ok(len) = action.len(room) else { return false };
    let Some(span) = rma.origin.in_place(at, action, len) else { return false };
    perform(span);
    core.cx.io.counters.bump(Counter::AccessesMapped);
    true
}

#[inline(always)]
pub(super) fn access_in_place(
    core: &mut Core,
    access: (Peer, Remote, Action),
    buffer: &mut Buffer,
) -> bool {
    in_place(
        core,
        access,
        buffer.len(),
        #[inline(always)]
        |span| access.2.perform(span, buffer),
    )
}

#[inline(always)]
pub fn fetch_in_place(core: &mut Core, access: (Peer, Remote, Action), to: &mut [u8]) -> bool {
    in_place(
        core,
        access,
        to.len(),
        #[inline(always)]
        |span| access.2.fetch(span, to),
    )
}

/// Starts an access in any way, and gives its operation if it `completes`.
#[inline(never)]
pub fn access(
    core: &mut Core,
    (peer, at, action): (Peer, Remote, Action),
    (buffer, completes): (Buffer, bool),
) -> Result<Option<Operation>, Rejected> {
    let len = action.len(buffer.len()).map_err(SendError::Invalid);
    let (len, (session, cx)) = match len.and_then(|len| Ok((len, core.contact(peer)?))) {
        Ok(found) => found,
        Err(error) => return Err(error.rejecting(buffer)),
    };
    let (rma, mut via) = session.rma(cx);
    let operation = rma.origin.submit((at, action, len), (buffer, completes), &mut via)?;
    if rma.origin.has_work() {
        // What can leave does so now, as the program may compute next.
        rma.advance(&mut via);
        if !via.cx.io.network.corked {
            via.endpoint
                .conduit
                .datagram_mut()
                .into_iter()
                .for_each(|it| it.service(&mut via.cx.io));
        }
        core.schedule(peer);
    }
    Ok(operation)
}

/// Whether a flush has nothing to wait for, and nothing to report.
#[inline(always)]
pub fn is_flushed(core: &mut Core, peer: Peer) -> bool {
    // Stores to a mapped region must be seen before the program's next load.
    fence(SeqCst);
    let session = core.peers.session(peer);
    session.is_some_and(|it| it.rma.as_ref().is_none_or(|rma| rma.origin.is_settled()))
        && core.cx.unreported.is_empty()
}

pub(super) fn post_flush(
    core: &mut Core,
    peer: Peer,
    user_data: u64,
) -> Result<Operation, SendError> {
    if !core.cx.operations.has_room() {
        return Err(core.cx.busy());
    } else if core.peers.inactive(peer).is_none() {
        core.contact(peer)?;
    }
    fence(SeqCst);
    let operation = core.cx.operations.start_moving(user_data);
    match core
        .peers
        .session(peer)
        .and_then(|it| it.rma.as_mut())
        .filter(|it| !it.origin.is_settled())
    {
        Some(rma) => rma.origin.flush(operation),
        None => core.cx.operations.complete(operation, core.cx.unreported.take(peer)),
    }
    Ok(operation)
}

/// Lets an access or a flush go on without its completion.
pub fn forget_access(core: &mut Core, peer: Peer, operation: Operation) {
    if let Some(Session { rma: Some(rma), .. }) = core.peers.session(peer) {
        rma.origin.forget(operation, &mut core.cx);
    }
}

/// Ends every access to one of the worker's regions, and gives its vector back.
pub fn deregister(core: &mut Core, mut region: Region) -> Vec<u8> {
    if core.cx.regions.revoke(&mut region) {
        cancel_closed(core);
    }
    region.into_vec()
}

/// Lets go of the regions that have been dropped, and returns their memory for the caller to free.
pub fn sweep_regions(core: &mut Core) -> Vec<Arc<Memory>> {
    let dropped = core.cx.regions.sweep();
    if !dropped.is_empty() {
        cancel_closed(core);
    }
    dropped
}

/// Ends the large accesses to regions that have been closed.
pub(super) fn cancel_closed(core: &mut Core) {
    for peer in core.peers.awake().to_vec() {
        if let Some(session) = core.peers.session(peer).filter(|it| it.rma.is_some()) {
            let (rma, mut via) = session.rma(&mut core.cx);
            rma.target.cancel(false, &mut via);
            core.schedule(peer);
        }
    }
}

/// Whether messages in the pool are lent to `peer`. Nothing until that is known.
pub fn share_pool(core: &mut Core, peer: Peer, pool: &SharedPool) -> Result<Option<bool>, Failure> {
    let (Session { endpoint, pools, .. }, cx) = core.contact(peer)?;
    Ok(match endpoint.conduit {
        Conduit::Connecting => None,
        Conduit::Ring(_) if cx.io.limits.direct_copy => {
            pools.get_or_insert_default().share(pool, endpoint, &mut cx.io)
        }
        _ => Some(false),
    })
}

#[inline]
pub(super) fn send_shared(
    core: &mut Core,
    peer: Peer,
    outgoing: &Outgoing,
    mut buffer: SharedBuffer,
) -> Result<u64, Unsent> {
    let (Session { endpoint, pools, sends, .. }, cx) = match core.contact(peer) {
        Ok(found) => found,
        Err(failure) => return Err(unsent(SendError::from(failure), buffer)),
    };
    let limits = &cx.io.limits;
    if let (Conduit::Ring(_), Some(channel)) = (&endpoint.conduit, outgoing.stream.channel())
        && limits.direct_copy
        && buffer.len() <= limits.max_message
    {
        buffer = match pools.get_or_insert_default().lend(
            buffer,
            (channel, outgoing.is_reply),
            endpoint,
            cx,
        ) {
            Ok(number) => return Ok(number),
            Err((buffer, Some(error))) => return Err(unsent(error, buffer)),
            Err((buffer, None)) => buffer,
        };
    }
    outgoing.send_shared(buffer, endpoint, sends, cx)
}

/// The short way for a packet that holds one request or one reply. False if it does not.
#[inline(always)]
pub(super) fn take_alone(core: &mut Core, peer: Peer, record: Record) -> bool {
    let Some(Session { rma: Some(rma), ending: None, endpoint, mover, .. }) =
        core.peers.session(peer)
    else {
        return false;
    };
    let via = &mut Via { endpoint, mover, cx: &mut core.cx };
    let is_allowed = match record.header.kind() {
        Kind::ACCESS_REPLY => rma.origin.on_answer(record, via),
        Kind::ACCESS => (rma.target.on_request(record, via))
            .map(|()| rma.target.replies.after_requests(via.endpoint, &mut via.cx.io)),
        _ => return false,
    };
    match is_allowed {
        None => cut_off(core, peer, NOT_ALLOWED.into()),
        Some(()) if rma.has_work() => core.schedule(peer),
        Some(()) => {}
    }
    true
}

/// Takes in a record of the main lane that is no message.
#[inline(never)]
pub(super) fn on_record(core: &mut Core, peer: Peer, record: Record) -> Result<(), Violation> {
    let session = core.peers.session(peer).expect("delivery removes no session");
    let (kind, is_over) = (record.header.kind(), session.ending.is_some());
    let is_allowed = match kind {
        // Nobody would hear of it, or of its denial.
        Kind::ACCESS if is_over => {
            session.rma(&mut core.cx).0.target.was_denied = true;
            Some(())
        }
        Kind::POOL_OFFER | Kind::POOL_ANSWER => {
            session.pools.get_or_insert_default().on_record(record, &session.mover, &core.cx.io)
        }
        _ => match session.rma(&mut core.cx) {
            (rma, mut via) if kind == Kind::ACCESS => rma.target.on_request(record, &mut via),
            (rma, mut via) => rma.origin.on_answer(record, &mut via),
        },
    };
    is_allowed.ok_or_else(|| NOT_ALLOWED.into())
}
