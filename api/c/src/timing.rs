//! Clocks, timed publishing, and the times of a message.

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;

use spinwire::{Publisher, TimeSource, Timing};

use crate::active::{spinwire_sender, with_sender};
use crate::foreign::{offer, required, slice};
use crate::publisher::spinwire_publisher;
use crate::status::{Refusal, guarded, spinwire_status};
use crate::subscriber::spinwire_subscriber;
use crate::worker::{spinwire_worker, with_worker};

/// CLOCK_MONOTONIC, which compares only within one host.
pub const SPINWIRE_CLOCK_MONOTONIC: c_int = 1;
/// CLOCK_REALTIME, which compares between hosts as well as they are synchronised.
pub const SPINWIRE_CLOCK_REALTIME: c_int = 2;

pub fn time_source(clock: c_int) -> Result<TimeSource, Refusal> {
    match clock {
        SPINWIRE_CLOCK_MONOTONIC => Ok(TimeSource::Monotonic),
        SPINWIRE_CLOCK_REALTIME => Ok(TimeSource::Realtime),
        _ => Err(Refusal::invalid(
            "there is no such clock; give SPINWIRE_CLOCK_MONOTONIC or _REALTIME",
        )),
    }
}

/// The times of a timed message, on the clock that its sender chose.
#[derive(Default)]
#[repr(C)]
pub struct spinwire_timing {
    pub clock: c_int,
    pub sent_ns: u64,
    /// When it reached this host's adapter or kernel, which takes the `timestamps` setting here, or else
    /// zero. Through shared memory it is `sent_ns`.
    pub arrived_ns: u64,
    /// When the program was given it.
    pub received_ns: u64,
    /// For later versions.
    pub reserved: [u64; 2],
}

impl From<Timing> for spinwire_timing {
    fn from(Timing { clock, sent_ns, arrived_ns, received_ns, .. }: Timing) -> Self {
        let is_real = clock == TimeSource::Realtime;
        let clock = if is_real { SPINWIRE_CLOCK_REALTIME } else { SPINWIRE_CLOCK_MONOTONIC };
        Self { clock, sent_ns, arrived_ns: arrived_ns.unwrap_or(0), received_ns, reserved: [0; 2] }
    }
}

/// As spinwire_publish, with the time on a SPINWIRE_CLOCK, which counts as 8 more bytes of the message.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_publish_timed(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    data: *const c_void,
    len: usize,
    clock: c_int,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let (data, clock) = (slice(data.cast(), len, "data")?, time_source(clock)?);
            offer(sequence, worker.publish_timed(Publisher::from_bits(publisher), data, clock)?)
        })
    }
}

/// spinwire_publish_timed, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_publish_timed(
    sender: *mut spinwire_sender,
    publisher: spinwire_publisher,
    data: *const c_void,
    len: usize,
    clock: c_int,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            let (data, clock) = (slice(data.cast(), len, "data")?, time_source(clock)?);
            offer(sequence, sender.publish_timed(Publisher::from_bits(publisher), data, clock)?)
        })
    }
}

/// The times of the message that was just delivered. SPINWIRE_NONE if it was published without them, or
/// came from the publisher's journal.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_subscriber_timing(
    subscriber: Option<&spinwire_subscriber>,
    timing: Option<&mut MaybeUninit<spinwire_timing>>,
) -> spinwire_status {
    guarded(|| {
        let found = required(subscriber, "subscriber")?.subscriber.timing();
        required(timing, "timing")?.write(found.ok_or(Refusal::NONE)?.into());
        Ok(())
    })
}
