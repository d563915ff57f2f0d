//! Publishing to a group.

use std::ffi::{c_char, c_void};
use std::mem::MaybeUninit;
use std::time::Duration;

use spinwire::{Policy, Publisher, PublisherOptions, SubscriberInfo};

use crate::active::{spinwire_filler, spinwire_sender, with_sender};
use crate::foreign::{offer, required, slice, text, timeout, unused, write_text};
use crate::group::{SPINWIRE_NAME_SIZE, addresses, name_of, parse_group};
use crate::journal::{journal_options, spinwire_journal_options};
use crate::peer::{link_of, spinwire_link};
use crate::status::{Refusal, spinwire_status};
use crate::worker::{spinwire_worker, with_worker};

/// A worker's handle for one of its publishers. It is never zero.
pub type spinwire_publisher = u64;

/// How to publish. A field that is zero or null has its default.
#[repr(C)]
pub struct spinwire_publisher_options {
    /// By which subscribers know a restart: up to 64 bytes. By default the node's.
    pub name: *const c_char,
    /// Gives a slow subscriber a gap, rather than the publisher SPINWIRE_BUSY.
    pub never_wait: bool,
    /// The bytes held for repair and for slow or late subscribers: a power of two from 64 KiB to
    /// 1 GiB, and 8 MiB by default. One message may take up a quarter.
    pub history: usize,
    /// Caps repairs at `repair_percent` of the bytes of new data, plus `repair_bytes_per_s`. With
    /// both zero, that is 25% plus 32 MiB/s. A share without a rate is refused.
    pub repair_percent: u8,
    pub repair_bytes_per_s: u64,
    /// The group of a second feed, which takes the second rail if there is one.
    pub feed_b: *const c_char,
    /// In place of multicast: a "host:port" for each feed, to which subscribers connect.
    pub listen: *const *const c_char,
    pub listen_count: usize,
    /// Caps what it sends on the network. What is published faster waits in the history.
    pub max_bytes_per_s: u64,
    /// Keeps every message, carries on the numbers that it finds there, and serves subscribers that lack
    /// an older message. If a subscriber has recorded it, the publisher takes over, in the next term.
    pub journal: *const spinwire_journal_options,
    pub waiting: *const spinwire_waiting_options,
    /// For later versions. It must be zero.
    pub reserved: [u64; 1],
}

/// Who may hold a publisher up. A field that is zero or null has its default.
#[repr(C)]
pub struct spinwire_waiting_options {
    /// Only subscribers whose node has one of these names. All others are observers.
    pub only_for: *const *const c_char,
    pub only_for_count: usize,
    /// One that leaves it without room for this long is an observer until it has caught up.
    pub max_wait_ns: u64,
    /// For later versions. It must be zero.
    pub reserved: [u64; 2],
}

/// How a publisher stands.
#[repr(C)]
pub struct spinwire_publisher_info {
    pub name: [c_char; SPINWIRE_NAME_SIZE],
    /// A random number, new each time that it starts.
    pub epoch: u64,
    /// The sequence numbers of the oldest message that it holds, and of its next.
    pub oldest: u64,
    pub next: u64,
    pub max_message: usize,
    pub subscribers: usize,
    /// Zero if it has no journal.
    pub term: u32,
    /// For how long it has had no room for a message, in all.
    pub blocked_ns: u64,
    /// For later versions.
    pub reserved: [u64; 2],
}

/// How one subscriber stands, as far as its publisher has heard.
#[repr(C)]
pub struct spinwire_subscriber_info {
    /// Of its node.
    pub name: [c_char; SPINWIRE_NAME_SIZE],
    /// Whether the publisher does not wait for it, and whether its next message is only in the journal.
    pub is_observer: bool,
    pub is_replaying: bool,
    pub link: spinwire_link,
    /// A number that no other subscriber has.
    pub id: u64,
    /// The first message that its program has yet to take, how many there are from there on, and
    /// what they take up in the history.
    pub next: u64,
    pub lag: u64,
    pub lag_bytes: u64,
    /// The messages that it has lost to gaps.
    pub missed: u64,
    /// Those that it has had from the journal.
    pub replayed: u64,
    /// For later versions.
    pub reserved: [u64; 1],
}

pub fn describe(subscriber: Option<&SubscriberInfo>) -> spinwire_subscriber_info {
    let [id, next, lag, lag_bytes, missed, replayed] = subscriber
        .map_or([0; 6], |it| [it.id, it.next, it.lag, it.lag_bytes, it.missed, it.replayed]);
    let [is_observer, is_replaying] =
        subscriber.map_or([false; 2], |it| [it.is_observer, it.is_replaying]);
    let name = name_of(subscriber.map_or("", |it| &it.name));
    let link = subscriber.map_or(spinwire_link::SPINWIRE_LINK_OTHER, |it| link_of(it.link));
    spinwire_subscriber_info {
        name,
        is_observer,
        is_replaying,
        link,
        id,
        next,
        lag,
        lag_bytes,
        missed,
        replayed,
        reserved: [0],
    }
}

unsafe fn apply(
    given: &spinwire_publisher_options,
    mut options: PublisherOptions,
) -> Result<PublisherOptions, Refusal> {
    unused(&given.reserved, "options")?;
    if given.never_wait {
        options = options.policy(Policy::NeverWait);
    }
    if given.history != 0 {
        options = options.history(given.history);
    }
    if given.max_bytes_per_s != 0 {
        options = options.max_rate(given.max_bytes_per_s);
    }
    if given.repair_percent != 0 || given.repair_bytes_per_s != 0 {
        options = options.repair_limit(given.repair_percent, given.repair_bytes_per_s);
    }
    // SAFETY: passed on from the caller.
    unsafe {
        if !given.name.is_null() {
            options = options.name(text(given.name, "name")?);
        }
        if !given.feed_b.is_null() {
            options = options.feed_b(parse_group(given.feed_b, "feed_b")?);
        }
        if let Some(journal) = given.journal.as_ref() {
            options = options.journal(journal_options(journal)?);
            if journal.term != 0 {
                options = options.term(journal.term);
            }
            if journal.release_only_synced {
                options = options.release_only_synced();
            }
        }
        if let Some(waiting) = given.waiting.as_ref() {
            unused(&waiting.reserved, "waiting")?;
            for &name in slice(waiting.only_for, waiting.only_for_count, "only_for")? {
                options = options.wait_only_for(text(name, "only_for")?);
            }
            if waiting.max_wait_ns != 0 {
                options = options.max_wait(Duration::from_nanos(waiting.max_wait_ns));
            }
        }
        let listen = addresses(given.listen, given.listen_count, "listen")?;
        listen.iter().try_fold(options, |options, address| {
            Ok(options.listen(address.to_listen_on().map_err(spinwire::Error::Resolve)?))
        })
    }
}

/// Starts publishing to `group`, such as "239.1.2.3:7500". Only subscribers with the same key hear
/// it, and they come and go as events. `options` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_open_publisher(
    worker: *mut spinwire_worker,
    group: *const c_char,
    options: Option<&spinwire_publisher_options>,
    publisher: Option<&mut MaybeUninit<spinwire_publisher>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(publisher, "publisher")?;
            let usual = PublisherOptions::new(parse_group(group, "group")?);
            let options =
                options.into_iter().try_fold(usual, |usual, given| apply(given, usual))?;
            out.write(worker.publisher(options)?.to_bits());
            Ok(())
        })
    }
}

/// Publishes a copy of `data`. `sequence`, here and below, gets its number from 1, and may be null.
/// SPINWIRE_BUSY means that the history is full of messages that a subscriber has yet to take.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_publish(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    data: *const c_void,
    len: usize,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let publisher = Publisher::from_bits(publisher);
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            offer(sequence, worker.publish(publisher, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// Publishes a message of `len` bytes, which `fill` writes straight into the history.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_publish_in_place(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    len: usize,
    fill: spinwire_filler,
    context: *mut c_void,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    // SAFETY: passed on from the caller, whose own function and context these are.
    unsafe {
        with_worker(worker, |worker| {
            let fill = required(fill, "fill")?;
            let fill = |room: &mut [u8]| fill(context, room.as_mut_ptr().cast(), room.len());
            offer(sequence, worker.publish_in_place(Publisher::from_bits(publisher), len, fill)?)
        })
    }
}

/// spinwire_publish, from a handler or a batch.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_sender_publish(
    sender: *mut spinwire_sender,
    publisher: spinwire_publisher,
    data: *const c_void,
    len: usize,
    sequence: Option<&mut MaybeUninit<u64>>,
) -> spinwire_status {
    let publisher = Publisher::from_bits(publisher);
    // SAFETY: passed on from the caller.
    unsafe {
        with_sender(sender, |sender| {
            offer(sequence, sender.publish(publisher, slice(data.cast(), len, "data")?)?)
        })
    }
}

/// Tells how the publisher stands, and how the first `capacity` of its subscribers do.
/// `subscribers` may be null if `capacity` is zero.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_describe_publisher(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    info: Option<&mut MaybeUninit<spinwire_publisher_info>>,
    subscribers: *mut spinwire_subscriber_info,
    capacity: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller, who has room for `capacity` subscribers.
    unsafe {
        with_worker(worker, |worker| {
            let out = required(info, "info")?;
            required((capacity == 0 || !subscribers.is_null()).then_some(()), "subscribers")?;
            let info = worker.publisher_info(Publisher::from_bits(publisher))?;
            for (index, subscriber) in info.subscribers.iter().take(capacity).enumerate() {
                subscribers.add(index).write(describe(Some(subscriber)));
            }
            out.write(spinwire_publisher_info {
                name: name_of(&info.name),
                epoch: info.epoch,
                oldest: info.oldest,
                next: info.next,
                max_message: info.max_message,
                subscribers: info.subscribers.len(),
                term: info.term,
                blocked_ns: info.blocked.as_nanos() as u64,
                reserved: [0; 2],
            });
            Ok(())
        })
    }
}

/// Writes the "host:port" on which the publisher's feed `index` listens. SPINWIRE_NONE past the last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_publisher_address(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    index: usize,
    text: *mut c_char,
    size: usize,
) -> spinwire_status {
    // SAFETY: passed on from the caller.
    unsafe {
        with_worker(worker, |worker| {
            let listening = worker.publisher_info(Publisher::from_bits(publisher))?.listening;
            write_text(&listening.get(index).ok_or(Refusal::NONE)?.to_string(), text, size)
        })
    }
}

/// Polls until the publisher has `count` subscribers. They get all that is published afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_wait_for_subscribers(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    count: usize,
    timeout_ns: i64,
) -> spinwire_status {
    let (publisher, timeout) = (Publisher::from_bits(publisher), timeout(timeout_ns));
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |it| Ok(it.wait_for_subscribers(publisher, count, timeout)?)) }
}

/// Stops serving the subscriber with this `id`, which gets FAILED. SPINWIRE_NONE if there is none.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_evict(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    id: u64,
) -> spinwire_status {
    let publisher = Publisher::from_bits(publisher);
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |it| it.evict(publisher, id)?.then_some(()).ok_or(Refusal::NONE)) }
}

/// Polls until every message is in the journal, if there is one, and has been taken by the program of
/// every subscriber but the observers. One that leaves or dies is no longer waited for,
/// and an UNSUBSCRIBED event tells its lag.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_flush_publisher(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    timeout_ns: i64,
) -> spinwire_status {
    let (publisher, timeout) = (Publisher::from_bits(publisher), timeout(timeout_ns));
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |worker| Ok(worker.flush_publisher(publisher, timeout)?)) }
}

/// Tells subscribers that the publisher has ended, flushes it and closes it. It is closed even if
/// the time runs out: those who then lack a message get a gap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_close_publisher(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
    timeout_ns: i64,
) -> spinwire_status {
    let (publisher, timeout) = (Publisher::from_bits(publisher), timeout(timeout_ns));
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, |worker| Ok(worker.close_publisher(publisher, timeout)?)) }
}

/// Closes the publisher at once. Its subscribers get FAILED rather than ENDED.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn spinwire_abort_publisher(
    worker: *mut spinwire_worker,
    publisher: spinwire_publisher,
) -> spinwire_status {
    let abort = |worker: &mut spinwire::Worker| {
        worker.abort_publisher(Publisher::from_bits(publisher));
        Ok(())
    };
    // SAFETY: passed on from the caller.
    unsafe { with_worker(worker, abort) }
}
