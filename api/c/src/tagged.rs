//! Tagged messages, and the completions of operations.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use spinwire::{
    Claim, Completion, Envelope, Error, Operation, Outcome, Peer, Selector, Status, Worker,
};

use crate::event::{report, spinwire_cause};
use crate::foreign::{buffer, gathered, iovec, offer, required, slice, timeout, unused};
use crate::peer::spinwire_peer;
use crate::status::{Refusal, remember, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// A send, a receive or an access that is under way. Each has exactly one completion.
pub type spinwire_operation = u64;

/// A message taken out of matching, which only its holder can receive.
pub struct spinwire_claim(Claim);

/// What a tagged message is sent with. Zero is the default of each field.
#[repr(C)]
pub struct spinwire_envelope {
    pub tag: u64,
    /// Data that the receiver sees, and that plays no part in matching.
    pub immediate: u64,
    /// Only receives in the same context match.
    pub context: u32,
    /// Whether a posted send completes only once a receive has matched it.
    pub synchronous: bool,
    /// For later versions. It must be zero.
    pub reserved: u64,
}

impl spinwire_envelope {
    #[inline(always)]
    pub fn checked(self) -> Result<Envelope, Refusal> {
        unused(&[self.reserved], "envelope")?;
        let envelope = Envelope::new(self.tag).immediate(self.immediate).context(self.context);
        Ok(if self.synchronous { envelope.synchronous() } else { envelope })
    }
}

/// Which tagged messages a receive takes. Zero is the default of each field.
#[repr(C)]
pub struct spinwire_selector {
    pub tag: u64,
    /// The bits of the tag that are not compared.
    pub ignore: u64,
    /// Zero for any.
    pub source: spinwire_peer,
    pub context: u32,
    /// For later versions. It must be zero.
    pub reserved: u32,
}

impl spinwire_selector {
    #[inline(always)]
    fn checked(self) -> Result<Selector, Refusal> {
        unused(&[self.reserved.into()], "selector")?;
        let selector = Selector::new(self.tag).ignore(self.ignore).context(self.context);
        Ok(if self.source == 0 { selector } else { selector.source(Peer::from_bits(self.source)) })
    }
}

/// A tagged message that has arrived.
#[repr(C)]
#[derive(Default)]
pub struct spinwire_arrival {
    pub source: spinwire_peer,
    pub tag: u64,
    pub immediate: u64,
    /// The true length, even if the message was truncated.
    pub len: usize,
    /// For later versions.
    pub reserved: u64,
}

impl From<Status> for spinwire_arrival {
    #[inline]
    fn from(Status { source, tag, immediate, len, .. }: Status) -> Self {
        Self { source: source.to_bits(), tag, immediate, len, reserved: 0 }
    }
}

/// How an operation ended.
#[repr(C)]
pub enum spinwire_outcome {
    SPINWIRE_OUTCOME_OTHER = 0,
    /// The send's buffer is free. A synchronous send has also been matched.
    SPINWIRE_OUTCOME_SENT = 1,
    /// The whole message is in the buffer.
    SPINWIRE_OUTCOME_RECEIVED = 2,
    /// The message was longer than the buffer, which holds its start.
    SPINWIRE_OUTCOME_TRUNCATED = 3,
    /// The receive was cancelled before anything matched it.
    SPINWIRE_OUTCOME_CANCELLED = 4,
    /// The peer's connection ended first.
    SPINWIRE_OUTCOME_FAILED = 5,
    /// The access has taken effect, or the flush has nothing to report.
    SPINWIRE_OUTCOME_ACCESSED = 6,
    /// The peer did not allow the access. spinwire_error_message() says why.
    SPINWIRE_OUTCOME_DENIED = 7,
}

/// The end of an operation.
#[repr(C)]
pub struct spinwire_completion {
    pub operation: spinwire_operation,
    pub outcome: spinwire_outcome,
    /// For FAILED.
    pub cause: spinwire_cause,
    /// For RECEIVED and TRUNCATED.
    pub arrival: spinwire_arrival,
    /// What spinwire_set_user_data gave the operation, or zero.
    pub user_data: u64,
    /// For later versions.
    pub reserved: [u64; 1],
}

#[inline(always)]
fn translate(completion: Completion) -> spinwire_completion {
    use spinwire_outcome::*;
    let (mut cause, mut arrival) =
        (spinwire_cause::SPINWIRE_CAUSE_OTHER, spinwire_arrival::default());
    let outcome = match completion.outcome {
        Outcome::Sent => SPINWIRE_OUTCOME_SENT,
        Outcome::Received(status) => {
            arrival = status.into();
            SPINWIRE_OUTCOME_RECEIVED
        }
        Outcome::Truncated(status) => {
            arrival = status.into();
            SPINWIRE_OUTCOME_TRUNCATED
        }
        Outcome::Cancelled => SPINWIRE_OUTCOME_CANCELLED,
        Outcome::Failed(failure) => {
            cause = report(&failure);
            SPINWIRE_OUTCOME_FAILED
        }
        Outcome::Accessed => SPINWIRE_OUTCOME_ACCESSED,
        Outcome::Denied(denial) => {
            remember(&denial);
            SPINWIRE_OUTCOME_DENIED
        }
        _ => SPINWIRE_OUTCOME_OTHER,
    };
    spinwire_completion {
        operation: completion.operation.to_bits(),
        outcome,
        cause,
        arrival,
        user_data: completion.user_data,
        reserved: [0],
    }
}

/// Sends a copy of `data` as a tagged message. It has no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send_tagged(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    envelope: spinwire_envelope,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                number,
                worker.send_tagged(peer, envelope.checked()?, slice(data.cast(), len, "data")?)?,
            )
        })
    }
}

/// Sends `data` as a tagged message without copying a large one. Leave it alone until the operation
/// completes. `operation`, here and below, may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_send(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    envelope: spinwire_envelope,
    data: *const c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                operation,
                worker.post_send(peer, envelope.checked()?, buffer(data, len)?)?.to_bits(),
            )
        })
    }
}

/// As spinwire_post_send, from several pieces. The list itself is free at once.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_sendv(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    envelope: spinwire_envelope,
    pieces: *const iovec,
    count: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                operation,
                worker.post_send(peer, envelope.checked()?, gathered(pieces, count)?)?.to_bits(),
            )
        })
    }
}

/// Receives the oldest message that `selector` takes. Leave `data` alone until the operation completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_receive(
    worker: *mut spinwire_worker,
    selector: spinwire_selector,
    data: *mut c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                operation,
                worker.post_receive(selector.checked()?, buffer(data, len)?)?.to_bits(),
            )
        })
    }
}

/// As spinwire_post_receive, into several pieces.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_receivev(
    worker: *mut spinwire_worker,
    selector: spinwire_selector,
    pieces: *const iovec,
    count: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                operation,
                worker.post_receive(selector.checked()?, gathered(pieces, count)?)?.to_bits(),
            )
        })
    }
}

/// Describes the oldest waiting message that `selector` takes, or gives SPINWIRE_NONE. It does not
/// poll. With `claim`, the message is taken out of matching, for spinwire_post_claimed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_probe(
    worker: *mut spinwire_worker,
    selector: spinwire_selector,
    arrival: Option<&mut MaybeUninit<spinwire_arrival>>,
    claim: Option<&mut MaybeUninit<Box<spinwire_claim>>>,
) -> spinwire_status {
    let probe = |worker: &mut spinwire::Worker| {
        let selector = selector.checked()?;
        let status = match claim {
            Some(out) => out
                .write(Box::new(spinwire_claim(worker.claim(selector).ok_or(Refusal::NONE)?)))
                .0
                .status(),
            None => worker.probe(selector).ok_or(Refusal::NONE)?,
        };
        offer(arrival, status.into())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, probe) }
}

/// Receives a claimed message, and frees the claim. A length of zero discards the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_claimed(
    worker: *mut spinwire_worker,
    claim: *mut spinwire_claim,
    data: *mut c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller, who had the claim from a box and gives it up.
    unsafe {
        with_worker(worker, |worker| {
            let buffer = buffer(data, len)?;
            let claim = Box::from_raw(required(claim.as_mut(), "claim")?);
            offer(operation, worker.post_claimed(claim.0, buffer)?.to_bits())
        })
    }
}

/// Completes a receive as cancelled, or gives SPINWIRE_NONE if it has been matched.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_cancel(
    worker: *mut spinwire_worker,
    operation: spinwire_operation,
) -> spinwire_status {
    let operation = Operation::from_bits(operation);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| worker.cancel(operation).then_some(()).ok_or(Refusal::NONE))
    }
}

/// The oldest completion that has not been collected, or SPINWIRE_NONE. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_next_completion(
    worker: *mut spinwire_worker,
    completion: Option<&mut MaybeUninit<spinwire_completion>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            required(completion, "completion")?
                .write(translate(worker.next_completion().ok_or(Refusal::NONE)?));
            Ok(())
        })
    }
}

/// The completion of `operation`, or SPINWIRE_NONE unless it has ended and is still to be
/// collected. It does not poll.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_completion_of(
    worker: *mut spinwire_worker,
    operation: spinwire_operation,
    completion: Option<&mut MaybeUninit<spinwire_completion>>,
) -> spinwire_status {
    let operation = Operation::from_bits(operation);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            required(completion, "completion")?
                .write(translate(worker.completion_of(operation).ok_or(Refusal::NONE)?));
            Ok(())
        })
    }
}

/// Polls until `operation` ends. After a timeout it is still under way.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait(
    worker: *mut spinwire_worker,
    operation: spinwire_operation,
    timeout_ns: i64,
    completion: Option<&mut MaybeUninit<spinwire_completion>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(completion, "completion")?;
            out.write(translate(
                worker.wait(Operation::from_bits(operation), timeout(timeout_ns))?,
            ));
            Ok(())
        })
    }
}

/// Gives an operation a word of the caller's, which comes back in its completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_set_user_data(
    worker: *mut spinwire_worker,
    operation: spinwire_operation,
    user_data: u64,
) -> spinwire_status {
    let set = |worker: &mut Worker| {
        let is_set = worker.set_user_data(Operation::from_bits(operation), user_data);
        Ok(is_set.then_some(()).ok_or(Error::UnknownOperation)?)
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, set) }
}

/// Takes a completion. It must not use the worker.
pub type spinwire_completion_sink =
    Option<unsafe extern "C" fn(context: *mut c_void, completion: *const spinwire_completion)>;

/// As spinwire_poll, and `sink` gets every completion that has not been collected, oldest first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_poll_completions(
    worker: *mut spinwire_worker,
    sink: spinwire_completion_sink,
    context: *mut c_void,
) -> c_int {
    let mut work = 0;
    let poll = |worker: &mut Worker| {
        let sink = required(sink, "sink")?;
        // SAFETY: the caller's function, with the context that it gave.
        let sink = |completion| unsafe { sink(context, &translate(completion)) };
        work = worker.poll_completions(sink)?.min(c_int::MAX as usize) as c_int;
        Ok(())
    };
    // SAFETY: passed on from the caller.
    (unsafe { with_worker(worker, poll) }) as c_int + work
}
