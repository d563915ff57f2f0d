//! News of peers, and of publishers' subscribers.

use std::mem::MaybeUninit;

use spinwire::{Cause, Dial, Event, Failure, Publisher, SubscriberInfo};

use crate::foreign::{required, timeout};
use crate::group::name_of;
use crate::peer::{spinwire_dial_id, spinwire_peer};
use crate::publisher::{describe, spinwire_publisher, spinwire_subscriber_info};
use crate::status::{Refusal, remember, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// Later versions may add kinds, which a program should pass over.
#[repr(C)]
pub enum spinwire_event_kind {
    SPINWIRE_EVENT_OTHER = 0,
    /// Messages can flow. It comes before the peer's first message. `subscriber.name` is the name that
    /// the peer has proven, if it dialled with a credential, and is empty otherwise.
    SPINWIRE_EVENT_UP = 1,
    /// The peer's process is alive, but has not polled for the peer timeout.
    SPINWIRE_EVENT_STALLED = 2,
    /// A stalled peer polls again.
    SPINWIRE_EVENT_RESUMED = 3,
    /// The connection has ended or could not be made. It comes once, after the peer's last message
    /// but for those that `untaken` counts.
    SPINWIRE_EVENT_DOWN = 4,
    /// A message on `channel` waits for a handler, and the peer's later ones on that channel behind it.
    SPINWIRE_EVENT_UNHANDLED = 5,
    /// Unmatched tagged messages have reached a cap. `peer` has the most.
    SPINWIRE_EVENT_UNEXPECTED_FULL = 6,
    /// The peer's rail number `rail` does not answer, though another does. Nothing is lost.
    SPINWIRE_EVENT_RAIL_DOWN = 7,
    /// A rail that was down carries traffic again.
    SPINWIRE_EVENT_RAIL_UP = 8,
    /// `publisher` has a new subscriber, or one that it had taken for dead is back.
    SPINWIRE_EVENT_SUBSCRIBED = 9,
    /// A subscriber has fallen out of the history, and gets a gap.
    SPINWIRE_EVENT_OVERRUN = 10,
    /// A subscriber has left or is dead, and is no longer waited for.
    SPINWIRE_EVENT_UNSUBSCRIBED = 11,
    /// The handler of `channel` puts a message of `peer` back, in a cycle of handlers that each
    /// wait for room to send to the next.
    SPINWIRE_EVENT_DEADLOCK = 12,
    /// `publisher` has had no room for 10 ms, as it waits for `subscriber`. At most once a second.
    SPINWIRE_EVENT_HELD = 13,
    /// A subscriber has used up `max_wait_ns`, and is an observer until it catches up.
    SPINWIRE_EVENT_DEMOTED = 14,
    /// The journal of `publisher` is full or slow. Nothing is lost, and the write is tried again.
    SPINWIRE_EVENT_JOURNAL_STALLED = 15,
    /// `publisher` takes no more messages, for `cause`, and is only to be aborted.
    SPINWIRE_EVENT_PUBLISHER_FAILED = 16,
    /// Every address of `dial` has refused it, or none has connected for the peer timeout. Unless
    /// `is_final`, it goes on.
    SPINWIRE_EVENT_DIAL_FAILED = 17,
}

/// Why a connection ended. spinwire_error_message() has the whole story.
#[repr(C)]
pub enum spinwire_cause {
    SPINWIRE_CAUSE_OTHER = 0,
    /// One end closed the connection in good order.
    SPINWIRE_CAUSE_CLOSED = 1,
    /// This end aborted it.
    SPINWIRE_CAUSE_ABORTED = 2,
    /// The peer aborted it, or had declared this end dead.
    SPINWIRE_CAUSE_DROPPED = 3,
    /// The peer's process is gone, or was silent for the whole peer timeout.
    SPINWIRE_CAUSE_DEAD = 4,
    /// Another process now answers at the peer's address.
    SPINWIRE_CAUSE_RESTARTED = 5,
    /// The peer's process answers, but data does not get through on any rail.
    SPINWIRE_CAUSE_UNREACHABLE = 6,
    /// The two ends could not agree on a key, a protocol version, a link or a subscriber's start.
    SPINWIRE_CAUSE_REFUSED = 7,
    /// The peer sent something that the protocol does not allow.
    SPINWIRE_CAUSE_PROTOCOL = 8,
    /// A publisher of the same name has taken over, with a later term or after a restart.
    SPINWIRE_CAUSE_SUPERSEDED = 9,
    /// The publisher's journal lacks messages that this subscriber has had from an earlier publisher.
    SPINWIRE_CAUSE_DIVERGED = 10,
    /// A journal cannot be written.
    SPINWIRE_CAUSE_STORAGE = 11,
}

use spinwire_cause::*;
use spinwire_event_kind::*;

/// The code of a failure, whose text becomes the last error's.
#[cold]
pub fn report(failure: &Failure) -> spinwire_cause {
    remember(failure);
    match failure.cause() {
        Cause::Closed => SPINWIRE_CAUSE_CLOSED,
        Cause::Aborted => SPINWIRE_CAUSE_ABORTED,
        Cause::Dropped => SPINWIRE_CAUSE_DROPPED,
        Cause::Dead => SPINWIRE_CAUSE_DEAD,
        Cause::Restarted => SPINWIRE_CAUSE_RESTARTED,
        Cause::Unreachable => SPINWIRE_CAUSE_UNREACHABLE,
        Cause::Refused => SPINWIRE_CAUSE_REFUSED,
        Cause::Protocol => SPINWIRE_CAUSE_PROTOCOL,
        Cause::Superseded => SPINWIRE_CAUSE_SUPERSEDED,
        Cause::Diverged => SPINWIRE_CAUSE_DIVERGED,
        Cause::Storage => SPINWIRE_CAUSE_STORAGE,
        _ => SPINWIRE_CAUSE_OTHER,
    }
}

/// News of a peer, or of a publisher's subscriber.
#[repr(C)]
pub struct spinwire_event {
    pub kind: spinwire_event_kind,
    /// For DOWN, UNSUBSCRIBED, PUBLISHER_FAILED and DIAL_FAILED.
    pub cause: spinwire_cause,
    pub peer: spinwire_peer,
    /// For DOWN: our messages after number `handled`, up to `sent`, are in doubt.
    pub handled: u64,
    pub sent: u64,
    /// For UNHANDLED and DEADLOCK.
    pub channel: u8,
    /// For RAIL_DOWN and RAIL_UP, counted from 0.
    pub rail: u8,
    /// For news of a publisher or of its subscribers.
    pub publisher: spinwire_publisher,
    /// For news of a subscriber, and its `name` for UP.
    pub subscriber: spinwire_subscriber_info,
    /// For DOWN: messages of a failed peer that are still offered, until taken or aborted.
    pub untaken: u64,
    /// For DIAL_FAILED, and for the UP of a peer that spinwire_start_dial has reached. Otherwise zero.
    pub dial: spinwire_dial_id,
    /// For such an UP: which of the dial's addresses answered, counted from 0.
    pub address: u32,
    /// For DIAL_FAILED: whether the dial is over.
    pub is_final: bool,
    /// For later versions.
    pub reserved: [u64; 1],
}

fn translate(event: Event) -> spinwire_event {
    let about = |kind, peer: spinwire_peer| spinwire_event {
        kind,
        cause: SPINWIRE_CAUSE_OTHER,
        peer,
        handled: 0,
        sent: 0,
        channel: 0,
        rail: 0,
        publisher: 0,
        subscriber: describe(None),
        untaken: 0,
        dial: 0,
        address: 0,
        is_final: false,
        reserved: [0; 1],
    };
    let about_subscriber = |kind, publisher: Publisher, it: SubscriberInfo| spinwire_event {
        publisher: publisher.to_bits(),
        subscriber: describe(Some(&it)),
        ..about(kind, 0)
    };
    let about_publisher = |kind, publisher: Publisher, failure| spinwire_event {
        publisher: publisher.to_bits(),
        cause: report(&failure),
        ..about(kind, 0)
    };
    match event {
        Event::Up { peer, name, dial, address, .. } => {
            let mut up = about(SPINWIRE_EVENT_UP, peer.to_bits());
            up.subscriber.name = name_of(name.as_deref().unwrap_or(""));
            (up.dial, up.address) = (dial.map_or(0, Dial::to_bits), address.unwrap_or(0) as u32);
            up
        }
        Event::DialFailed { dial, failure, is_final, .. } => spinwire_event {
            cause: report(&failure),
            dial: dial.to_bits(),
            is_final,
            ..about(SPINWIRE_EVENT_DIAL_FAILED, 0)
        },
        Event::Stalled { peer, .. } => about(SPINWIRE_EVENT_STALLED, peer.to_bits()),
        Event::Resumed { peer, .. } => about(SPINWIRE_EVENT_RESUMED, peer.to_bits()),
        Event::Down { peer, failure, handled, sent, untaken, .. } => spinwire_event {
            cause: report(&failure),
            handled,
            sent,
            untaken,
            ..about(SPINWIRE_EVENT_DOWN, peer.to_bits())
        },
        Event::Unhandled { peer, channel, .. } => {
            spinwire_event { channel, ..about(SPINWIRE_EVENT_UNHANDLED, peer.to_bits()) }
        }
        Event::Deadlock { peer, channel, .. } => {
            spinwire_event { channel, ..about(SPINWIRE_EVENT_DEADLOCK, peer.to_bits()) }
        }
        Event::UnexpectedFull { heaviest, .. } => {
            about(SPINWIRE_EVENT_UNEXPECTED_FULL, heaviest.to_bits())
        }
        Event::RailDown { peer, rail, .. } => {
            spinwire_event { rail: rail as u8, ..about(SPINWIRE_EVENT_RAIL_DOWN, peer.to_bits()) }
        }
        Event::RailUp { peer, rail, .. } => {
            spinwire_event { rail: rail as u8, ..about(SPINWIRE_EVENT_RAIL_UP, peer.to_bits()) }
        }
        Event::Subscribed { publisher, subscriber, .. } => {
            about_subscriber(SPINWIRE_EVENT_SUBSCRIBED, publisher, subscriber)
        }
        Event::Overrun { publisher, subscriber, .. } => {
            about_subscriber(SPINWIRE_EVENT_OVERRUN, publisher, subscriber)
        }
        Event::Unsubscribed { publisher, subscriber, failure, .. } => spinwire_event {
            cause: report(&failure),
            ..about_subscriber(SPINWIRE_EVENT_UNSUBSCRIBED, publisher, subscriber)
        },
        Event::Held { publisher, subscriber, .. } => {
            about_subscriber(SPINWIRE_EVENT_HELD, publisher, subscriber)
        }
        Event::Demoted { publisher, subscriber, .. } => {
            about_subscriber(SPINWIRE_EVENT_DEMOTED, publisher, subscriber)
        }
        Event::JournalStalled { publisher, failure, .. } => {
            about_publisher(SPINWIRE_EVENT_JOURNAL_STALLED, publisher, failure)
        }
        Event::PublisherFailed { publisher, failure, .. } => {
            about_publisher(SPINWIRE_EVENT_PUBLISHER_FAILED, publisher, failure)
        }
        _ => about(SPINWIRE_EVENT_OTHER, 0),
    }
}

/// The oldest event that polls have left, or SPINWIRE_NONE.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_next_event(
    worker: *mut spinwire_worker,
    event: Option<&mut MaybeUninit<spinwire_event>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            required(event, "event")?.write(translate(worker.next_event().ok_or(Refusal::NONE)?));
            Ok(())
        })
    }
}

/// Polls until there is an event.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_event(
    worker: *mut spinwire_worker,
    timeout_ns: i64,
    event: Option<&mut MaybeUninit<spinwire_event>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            required(event, "event")?.write(translate(worker.wait_event(timeout(timeout_ns))?));
            Ok(())
        })
    }
}
