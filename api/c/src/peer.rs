//! Making, watching and ending connections.

use std::ffi::c_char;
use std::mem::MaybeUninit;
use std::time::Duration;

use spinwire::{Address, Dial, DialOptions, Error, LinkKind, Peer};

use crate::foreign::{offer, required, timeout, unused, write_text};
use crate::group::{addresses, host_port};
use crate::status::{Refusal, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// One worker's handle for another, never zero. It stands for one connection.
pub type spinwire_peer = u64;

/// What another worker needs to reach this one. It holds a secret: whoever has it may send here.
#[repr(C)]
pub struct spinwire_address {
    pub bytes: [u8; 64],
}

/// The kind of link that carries messages.
#[repr(C)]
pub enum spinwire_link {
    SPINWIRE_LINK_OTHER = 0,
    SPINWIRE_LINK_SHM = 1,
    SPINWIRE_LINK_UDP = 2,
    SPINWIRE_LINK_VERBS = 3,
    SPINWIRE_LINK_XDP = 4,
}

pub fn link_of(kind: LinkKind) -> spinwire_link {
    match kind {
        LinkKind::Shm => spinwire_link::SPINWIRE_LINK_SHM,
        LinkKind::Udp => spinwire_link::SPINWIRE_LINK_UDP,
        LinkKind::Verbs => spinwire_link::SPINWIRE_LINK_VERBS,
        LinkKind::Xdp => spinwire_link::SPINWIRE_LINK_XDP,
        _ => spinwire_link::SPINWIRE_LINK_OTHER,
    }
}

fn parse(address: Option<&spinwire_address>) -> Result<Address, Refusal> {
    Address::from_bytes(&required(address, "address")?.bytes).map_err(Refusal::invalid)
}

/// The worker's own address, to hand to its peers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_worker_address(
    worker: *mut spinwire_worker,
    address: Option<&mut MaybeUninit<spinwire_address>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(address, spinwire_address { bytes: worker.address().to_bytes() })
        })
    }
}

/// The handle for the worker at `address`. Contact is made when it is first needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_at(
    worker: *mut spinwire_worker,
    address: Option<&spinwire_address>,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |worker| offer(peer, worker.peer(&parse(address)?)?.to_bits())) }
}

/// Connects to the worker at `address` now, polling meanwhile, up to the peer timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_connect(
    worker: *mut spinwire_worker,
    address: Option<&spinwire_address>,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| offer(peer, worker.connect(&parse(address)?)?.to_bits()))
    }
}

/// Connects to the node that listens at "host:port", trying for the peer timeout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_dial(
    worker: *mut spinwire_worker,
    address: *const c_char,
    peer: Option<&mut MaybeUninit<spinwire_peer>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(peer, worker.dial(host_port(address, "address")?)?.to_bits())
        })
    }
}

/// One worker's handle for a dial that goes on in the background, never zero.
pub type spinwire_dial_id = u64;

/// How to dial in the background. A field that is zero has its default.
#[repr(C)]
pub struct spinwire_dial_options {
    /// Never give up, and start again from the first address whenever the connection ends.
    pub redial: bool,
    /// How long an address has to answer before the next is tried: 500 ms by default. Less than 10 ms counts as that.
    /// It doubles with each pass over the list, until it reaches two seconds.
    pub attempt_timeout_ns: u64,
    /// For later versions. It must be zero.
    pub reserved: [u64; 4],
}

/// Starts to dial `count` addresses of the form "host:port", one at a time and in order, and returns at
/// once. Polls then bring a SPINWIRE_EVENT_UP that has the dial and the peer, or a
/// SPINWIRE_EVENT_DIAL_FAILED. The addresses are copied. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_start_dial(
    worker: *mut spinwire_worker,
    list: *const *const c_char,
    count: usize,
    options: Option<&spinwire_dial_options>,
    dial: Option<&mut MaybeUninit<spinwire_dial_id>>,
) -> spinwire_status {
    let start = |worker: &mut spinwire::Worker| {
        // SAFETY: passed on from the caller.
        let list = unsafe { addresses(list, count, "list") }?;
        let mut chosen = DialOptions::new(list.iter().map(|address| &address.0));
        if let Some(options) = options {
            unused(&options.reserved, "options")?;
            chosen = chosen.redial(options.redial);
            if options.attempt_timeout_ns != 0 {
                chosen = chosen.attempt_timeout(Duration::from_nanos(options.attempt_timeout_ns));
            }
        }
        offer(dial, worker.start_dial(chosen)?.to_bits())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, start) }
}

/// Ends a dial, which adds no event from now on. A connection that is up stays so, but is not made again.
/// Closing or aborting a connection that is up also ends its dial.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_stop_dial(
    worker: *mut spinwire_worker,
    dial: spinwire_dial_id,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            worker.stop_dial(Dial::from_bits(dial));
            Ok(())
        })
    }
}

/// The link that carries the peer's messages, or SPINWIRE_NONE while it is not connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_link(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    link: Option<&mut MaybeUninit<spinwire_link>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(link, link_of(worker.link(Peer::from_bits(peer)).ok_or(Refusal::NONE)?))
        })
    }
}

/// Whether the peer is connected, and its messages are encrypted. On shared memory they never are.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_is_encrypted(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    is_encrypted: Option<&mut MaybeUninit<bool>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(is_encrypted, worker.is_encrypted(Peer::from_bits(peer)))
        })
    }
}

/// Tells of the peer's rail number `rail`, or gives SPINWIRE_NONE past the last; shared memory has
/// none. `text` gets the name of its device at this end, which is empty if it is tied to none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_rail(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    rail: usize,
    is_up: Option<&mut MaybeUninit<bool>>,
    text: *mut c_char,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let rails = worker.rails(Peer::from_bits(peer));
            let rail = rails.get(rail).ok_or(Refusal::NONE)?;
            write_text(rail.device.as_deref().unwrap_or(""), text, size)?;
            offer(is_up, rail.is_up)
        })
    }
}

/// How many messages were accepted for the peer, and how many it is known to have handled.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_progress(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    sent: Option<&mut MaybeUninit<u64>>,
    handled: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let progress = worker.progress(Peer::from_bits(peer));
            offer(sent, progress.sent).and(offer(handled, progress.handled))
        })
    }
}

/// Writes the peer's name and whereabouts, for a log.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_peer_describe(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    text: *mut c_char,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            write_text(&worker.describe(Peer::from_bits(peer)), text, size)
        })
    }
}

/// Gives one peer its own timeout, from 10 ms up, and watches it even while it is idle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_set_peer_timeout(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    timeout_ns: i64,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            Ok(worker.set_peer_timeout(Peer::from_bits(peer), timeout(timeout_ns))?)
        })
    }
}

/// Goes over the way that a message to the peer takes and delivers nothing, so that the next one
/// after a silence finds it in the caches. Call it every 50 us or so while waiting. On a network each
/// call sends an empty packet. It does nothing unless the peer is connected.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_keep_warm(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            worker.keep_warm(Peer::from_bits(peer));
            Ok(())
        })
    }
}

/// Polls until the peer's program has been handed every message sent so far, or has them waiting
/// for a match. The peer then has the bytes of each that was copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_flush(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    timeout_ns: i64,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| Ok(worker.flush(Peer::from_bits(peer), timeout(timeout_ns))?))
    }
}

/// spinwire_flush up to the message `number`, for a caller that polls by itself. SPINWIRE_NONE means
/// not yet, and the peer is then asked. SPINWIRE_FAILED means that they are in doubt for good.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_is_handled(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    number: u64,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let is_handled = worker.is_handled(Peer::from_bits(peer), number).map_err(Error::from);
            is_handled?.then_some(()).ok_or(Refusal::NONE)
        })
    }
}

/// Flushes and closes the connection. It is closed even if the flush fails.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_close(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
    timeout_ns: i64,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| Ok(worker.close(Peer::from_bits(peer), timeout(timeout_ns))?))
    }
}

/// Ends the connection at once. Its operations fail, and the peer is told.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_abort(
    worker: *mut spinwire_worker,
    peer: spinwire_peer,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            worker.abort(Peer::from_bits(peer));
            Ok(())
        })
    }
}
