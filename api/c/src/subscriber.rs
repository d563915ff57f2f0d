//! Subscribing to a group.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;

use spinwire::{Bookmark, Delivery, Start, Subscriber, SubscriberOptions};

use crate::event::{report, spinwire_cause};
use crate::foreign::{required, timeout, unused};
use crate::group::{SPINWIRE_NAME_SIZE, addresses, name_of, parse_group};
use crate::journal::{journal_options, spinwire_bookmark, spinwire_journal_options};
use crate::status::{Refusal, guarded, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// A subscription to a group, which holds the delivery that was last taken.
pub struct spinwire_subscriber {
    pub(crate) subscriber: Subscriber,
    name: [c_char; SPINWIRE_NAME_SIZE],
}

/// How to subscribe. A field that is zero or null has its default.
#[repr(C)]
pub struct spinwire_subscriber_options {
    /// Start with this message, after a gap if it is no longer held. By default a publisher that is
    /// already running is followed from now.
    pub from_sequence: u64,
    /// Start with the oldest message that is held.
    pub from_oldest: bool,
    /// The group of a second feed, which takes the second rail if there is one.
    pub feed_b: *const c_char,
    /// In place of multicast: the "host:port" of each publisher, or of each of a publisher's feeds.
    /// While no publisher is heard, a name is looked up again and each of its addresses is tried.
    pub connect: *const *const c_char,
    pub connect_count: usize,
    /// Start with the message after this one. If the publisher has another of that number, or has not come
    /// so far, FAILED comes with the cause DIVERGED.
    pub after: *const spinwire_bookmark,
    /// Records each message that the program takes. Unless it is empty, it decides the start.
    pub journal: *const spinwire_journal_options,
    /// Never hold a publisher up.
    pub observer: bool,
    /// For later versions. It must be zero.
    pub reserved: [u64; 1],
}

/// Each publisher gives JOINED, then messages and gaps that cover its sequence numbers in order and
/// once, and last ENDED or FAILED. Later versions may add kinds, which a program should pass over.
#[repr(C)]
pub enum spinwire_delivery_kind {
    SPINWIRE_DELIVERY_OTHER = 0,
    SPINWIRE_DELIVERY_MESSAGE = 1,
    /// `missed` messages from `sequence` on are no longer held, and will never come.
    SPINWIRE_DELIVERY_GAP = 2,
    /// A publisher's messages start at `sequence`, or go on there after it was taken for dead.
    SPINWIRE_DELIVERY_JOINED = 3,
    /// A publisher has ended in good order.
    SPINWIRE_DELIVERY_ENDED = 4,
    /// A publisher has died, been replaced or broken the protocol. It may have published more.
    SPINWIRE_DELIVERY_FAILED = 5,
}

use spinwire_delivery_kind::*;

/// What a subscriber gets next. What it points to lasts until the next call on that subscriber.
#[repr(C)]
pub struct spinwire_delivery {
    pub kind: spinwire_delivery_kind,
    /// For FAILED.
    pub cause: spinwire_cause,
    /// Tells a group's publishers apart.
    pub epoch: u64,
    pub sequence: u64,
    /// For MESSAGE.
    pub data: *const c_void,
    pub len: usize,
    /// The publisher's, for every other kind.
    pub name: *const c_char,
    /// For GAP.
    pub missed: u64,
    /// For JOINED: whether it follows an earlier publisher of the same name.
    pub restarted: bool,
    /// For JOINED: the publisher's term, or zero if it has no journal.
    pub term: u32,
    /// For later versions.
    pub reserved: [u64; 2],
}

#[inline(always)]
fn translate(delivery: Delivery, room: &mut [c_char; SPINWIRE_NAME_SIZE]) -> spinwire_delivery {
    let plain = |kind, epoch, sequence| spinwire_delivery {
        kind,
        cause: spinwire_cause::SPINWIRE_CAUSE_OTHER,
        epoch,
        sequence,
        data: std::ptr::null(),
        len: 0,
        name: std::ptr::null(),
        missed: 0,
        restarted: false,
        term: 0,
        reserved: [0; 2],
    };
    let mut news = |kind, epoch, sequence, name| {
        *room = name_of(name);
        spinwire_delivery { name: room.as_ptr(), ..plain(kind, epoch, sequence) }
    };
    match delivery {
        Delivery::Message { epoch, sequence, data, .. } => spinwire_delivery {
            data: data.as_ptr().cast(),
            len: data.len(),
            ..plain(SPINWIRE_DELIVERY_MESSAGE, epoch, sequence)
        },
        Delivery::Gap { epoch, name, missed, .. } => spinwire_delivery {
            missed: missed.end - missed.start,
            ..news(SPINWIRE_DELIVERY_GAP, epoch, missed.start, name)
        },
        Delivery::Joined { epoch, name, next, restarted, term, .. } => spinwire_delivery {
            restarted,
            term,
            ..news(SPINWIRE_DELIVERY_JOINED, epoch, next, name)
        },
        Delivery::Ended { epoch, name, .. } => news(SPINWIRE_DELIVERY_ENDED, epoch, 0, name),
        Delivery::Failed { epoch, name, failure, .. } => spinwire_delivery {
            cause: report(failure),
            ..news(SPINWIRE_DELIVERY_FAILED, epoch, 0, name)
        },
        _ => news(SPINWIRE_DELIVERY_OTHER, 0, 0, ""),
    }
}

unsafe fn apply(
    given: &spinwire_subscriber_options,
    options: SubscriberOptions,
) -> Result<SubscriberOptions, Refusal> {
    unused(&given.reserved, "options")?;
    // SAFETY: passed on from the caller.
    unsafe {
        let mut options =
            options.start(match (given.from_sequence, given.from_oldest, given.after.as_ref()) {
                (0, false, None) => Start::Now,
                (0, true, None) => Start::Oldest,
                (sequence, false, None) => Start::Sequence(sequence),
                (0, false, Some(&spinwire_bookmark { sequence, origin })) => {
                    Start::After(Bookmark { sequence, origin })
                }
                _ => {
                    return Err(Refusal::invalid(
                        "give from_sequence or from_oldest, and not both, or else after",
                    ));
                }
            });
        if given.observer {
            options = options.observer();
        }
        if let Some(journal) = given.journal.as_ref() {
            if journal.term != 0 || journal.release_only_synced {
                return Err(Refusal::invalid("term and release_only_synced are for a publisher"));
            }
            options = options.journal(journal_options(journal)?);
        }
        if !given.feed_b.is_null() {
            options = options.feed_b(parse_group(given.feed_b, "feed_b")?);
        }
        let connect = addresses(given.connect, given.connect_count, "connect")?;
        Ok(connect.into_iter().map(|it| it.0).fold(options, SubscriberOptions::connect_by_name))
    }
}

/// Subscribes to `group`, such as "239.1.2.3:7500". It does not wait: each publisher with the same
/// key appears as a JOINED delivery. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_subscribe(
    worker: *mut spinwire_worker,
    group: *const c_char,
    options: Option<&spinwire_subscriber_options>,
    subscriber: Option<&mut MaybeUninit<Box<spinwire_subscriber>>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(subscriber, "subscriber")?;
            let usual = SubscriberOptions::new(parse_group(group, "group")?);
            let options =
                options.into_iter().try_fold(usual, |usual, given| apply(given, usual))?;
            let subscriber = worker.subscribe(options)?;
            out.write(Box::new(spinwire_subscriber { subscriber, name: name_of("") }));
            Ok(())
        })
    }
}

/// The subscriber's next delivery, or SPINWIRE_NONE. It is spinwire_poll that reads the network.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_next_delivery(
    worker: *mut spinwire_worker,
    subscriber: Option<&mut spinwire_subscriber>,
    delivery: Option<&mut MaybeUninit<spinwire_delivery>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(delivery, "delivery")?;
            let spinwire_subscriber { subscriber, name } = required(subscriber, "subscriber")?;
            out.write(translate(worker.next_delivery(subscriber).ok_or(Refusal::NONE)?, name));
            Ok(())
        })
    }
}

/// Tells the publishers that the program is done with the subscriber's deliveries so far. From the
/// first call on, a message counts as taken only once it is acknowledged.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_acknowledge(
    worker: *mut spinwire_worker,
    subscriber: Option<&spinwire_subscriber>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            worker.acknowledge(&required(subscriber, "subscriber")?.subscriber);
            Ok(())
        })
    }
}

/// Polls until the subscriber has a delivery.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_delivery(
    worker: *mut spinwire_worker,
    subscriber: Option<&mut spinwire_subscriber>,
    timeout_ns: i64,
    delivery: Option<&mut MaybeUninit<spinwire_delivery>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(delivery, "delivery")?;
            let spinwire_subscriber { subscriber, name } = required(subscriber, "subscriber")?;
            out.write(translate(worker.wait_delivery(subscriber, timeout(timeout_ns))?, name));
            Ok(())
        })
    }
}

/// Leaves the group and frees, before or after its worker is freed. It waits until the subscriber's
/// journal, if it has one, is on disk and closed.
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_subscriber_free(subscriber: Option<Box<spinwire_subscriber>>) {
    guarded(|| {
        drop(subscriber);
        Ok(())
    });
}
