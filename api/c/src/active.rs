//! Active messages, and the sender that handlers and batches are lent.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use spinwire::{Peer, Sender};

use crate::foreign::{Context, buffer, offer, required, slice};
use crate::peer::spinwire_peer;
use crate::slot::Usage;
use crate::status::{Outcome, guarded, spinwire_status};
use crate::tagged::{spinwire_envelope, spinwire_operation};
use crate::timing::{spinwire_timing, time_source};
use crate::worker::{spinwire_worker, with_worker};

/// A worker's sending side, which a handler or a batch may use until it returns.
pub struct spinwire_sender {
    pub(crate) sender: *mut Sender<'static>,
    pub(crate) usage: Usage,
}

/// An active message, which lasts until its handler returns. Later versions may add fields at its end.
#[repr(C)]
pub struct spinwire_message {
    pub peer: spinwire_peer,
    pub data: *const c_void,
    pub len: usize,
    pub channel: u8,
    /// Whether a packet of it had to be sent again, so that it may be late.
    pub was_resent: bool,
    /// The clock of the three times, or zero if the message is not timed.
    pub clock: c_int,
    pub sent_ns: u64,
    pub received_ns: u64,
    /// As in spinwire_timing.
    pub arrived_ns: u64,
}

/// Runs on the thread that polls, and must not block, throw, or use the worker itself. It returns
/// false to have the message offered again later, as when a reply met back-pressure.
pub type spinwire_handler = Option<
    unsafe extern "C" fn(
        context: *mut c_void,
        sender: *mut spinwire_sender,
        message: *const spinwire_message,
    ) -> bool,
>;

/// Writes all `len` bytes of a message at `room`.
pub type spinwire_filler =
    Option<unsafe extern "C" fn(context: *mut c_void, room: *mut c_void, len: usize)>;

/// Makes the sends of a batch.
pub type spinwire_batcher =
    Option<unsafe extern "C" fn(context: *mut c_void, sender: *mut spinwire_sender)>;

#[inline(always)]
fn lend<T>(sender: &mut Sender<'_>, callback: impl FnOnce(*mut spinwire_sender) -> T) -> T {
    callback(&mut spinwire_sender {
        sender: std::ptr::from_mut(sender).cast(),
        usage: Usage::default(),
    })
}

#[inline(always)]
pub unsafe fn with_sender(
    sender: *mut spinwire_sender,
    call: impl FnOnce(&mut Sender<'_>) -> Outcome,
) -> spinwire_status {
    guarded(|| {
        // SAFETY: the caller passes what `lend` gave the callback that it is in, or null.
        let handle = required(unsafe { sender.as_ref() }, "sender")?;
        handle.usage.check_free()?;
        // SAFETY: it lasts as long as the callback, and no slot has it.
        call(unsafe { &mut *handle.sender })
    })
}

/// Has `handler` take the messages of `channel`; null removes it. A message whose channel has no
/// handler is not lost: it waits for one, and the sender's later ones on that channel wait too.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_on_message(
    worker: *mut spinwire_worker,
    channel: u8,
    handler: spinwire_handler,
    context: *mut c_void,
) -> spinwire_status {
    let context = Context::new(context);
    let set = |worker: &mut spinwire::Worker| {
        let Some(handler) = handler else {
            worker.clear_handler(channel);
            return Ok(());
        };
        worker.on_message(channel, move |sender, message| {
            let spinwire_timing { clock, sent_ns, arrived_ns, received_ns, .. } =
                message.timing().map(spinwire_timing::from).unwrap_or_default();
            let (peer, was_resent) = (message.peer().to_bits(), message.was_resent());
            let (data, len) = (message.data().as_ptr().cast(), message.data().len());
            let shown = spinwire_message {
                peer,
                data,
                len,
                channel,
                was_resent,
                clock,
                sent_ns,
                received_ns,
                arrived_ns,
            };
            // SAFETY: the caller's own function and context.
            if !lend(sender, |sender| unsafe { handler(context.get(), sender, &shown) }) {
                message.put_back();
            }
        });
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, set) }
}

/// Sends a copy of `data` as an active message. `number`, here and below, may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(number, worker.send(peer, channel, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// Sends an active message of `len` bytes, which `fill` writes straight into the link's buffer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send_in_place(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    len: usize,
    fill: spinwire_filler,
    context: *mut c_void,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller, whose own function and context these are.
    unsafe {
        with_worker(worker, |worker| {
            let fill = required(fill, "fill")?;
            let fill = |room: &mut [u8]| fill(context, room.as_mut_ptr().cast(), room.len());
            offer(number, worker.send_in_place(Peer::from_bits(peer), channel, len, fill)?)
        })
    }
}

/// As spinwire_send, and the receiver sees when it was sent, arrived and was handed over, on a SPINWIRE_CLOCK.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_send_timed(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    clock: c_int,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(
                number,
                worker.send_timed(
                    peer,
                    channel,
                    slice(data.cast(), len, "data")?,
                    time_source(clock)?,
                )?,
            )
        })
    }
}

/// Sends `data` as an active message without copying a large one. Leave it alone until the
/// operation completes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_post_active(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(operation, worker.post_active(peer, channel, buffer(data, len)?)?.to_bits())
        })
    }
}

/// Packs the messages that `sends` makes into as few packets and system calls as they fit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_batch(
    worker: *mut spinwire_worker,
    sends: spinwire_batcher,
    context: *mut c_void,
) -> spinwire_status {
    // SAFETY: passed on from the caller, whose own function and context these are.
    unsafe {
        with_worker(worker, |worker| {
            let sends = required(sends, "sends")?;
            Ok(worker.batch(|sender| {
                lend(sender, |sender| sends(context, sender));
                Ok(())
            })?)
        })
    }
}

/// spinwire_send, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_send(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            offer(number, sender.send(peer, channel, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// spinwire_send_timed, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_send_timed(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    clock: c_int,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            let (data, clock) = (slice(data.cast(), len, "data")?, time_source(clock)?);
            offer(number, sender.send_timed(Peer::from_bits(peer), channel, data, clock)?)
        })
    }
}

/// spinwire_send_tagged, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_send_tagged(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    envelope: spinwire_envelope,
    data: *const c_void,
    len: usize,
    number: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            offer(
                number,
                sender.send_tagged(peer, envelope.checked()?, slice(data.cast(), len, "data")?)?,
            )
        })
    }
}

/// spinwire_post_active, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_post_active(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    channel: u8,
    data: *const c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            offer(operation, sender.post_active(peer, channel, buffer(data, len)?)?.to_bits())
        })
    }
}

/// spinwire_post_send, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_post_send(
    sender: *mut spinwire_sender,
    peer: spinwire_peer,
    envelope: spinwire_envelope,
    data: *const c_void,
    len: usize,
    operation: Option<&mut MaybeUninit<spinwire_operation>>,
) -> spinwire_status {
    let peer = Peer::from_bits(peer);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            offer(
                operation,
                sender.post_send(peer, envelope.checked()?, buffer(data, len)?)?.to_bits(),
            )
        })
    }
}
