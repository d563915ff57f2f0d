//! The program's end of a subscription.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use crate::base::{Cause, Failure, Timing, new_failure};
use crate::link::shm::Waker;
use crate::multicast::{JournalGuard, JournalStatus};
use crate::wire::group::{Entry, FAR};
use crate::wire::journal::Frame;

/// Messages up to this size never make the buffer grow.
const FIRST_BUFFER: usize = 4096;

/// Where a subscriber starts with a publisher that is already running. It always has a later one
/// from the first message on, unless it asks for a sequence number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// With the first message published after the publisher has heard of it.
    #[default]
    Now,
    /// With the oldest message that the publisher holds, in its history or its journal.
    Oldest,
    /// With this message. If it is no longer held, a gap comes first, and then the oldest. If it lies
    /// beyond a running publisher's next message, or a publisher ends short of it, the subscriber gets
    /// [`Delivery::Failed`] with [`Cause::Refused`]. It does not apply to the restart of a publisher
    /// without a journal, whose numbers begin again.
    Sequence(u64),
    /// With the message after this one. If the publisher has another message of that number, or has
    /// not come so far, the subscriber gets [`Delivery::Failed`] with [`Cause::Diverged`].
    After(Bookmark),
}

/// Names one message for good. A program stores it with its state, to go on from there.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Bookmark {
    /// The message's number.
    pub sequence: u64,
    /// The epoch of the publisher that first published it.
    pub origin: u64,
}

/// The sequence number to ask a publisher for, which starts as near to it as it can.
pub fn first_wanted(start: Start) -> u64 {
    match start {
        Start::Now => FAR,
        Start::Oldest => 1,
        Start::Sequence(sequence) => sequence.clamp(1, FAR - 1),
        Start::After(last) => last.sequence.min(FAR - 2) + 1,
    }
}

/// What a subscriber gets next. `epoch` tells a group's publishers apart.
///
/// Each publisher gives `Joined`, then messages and gaps that cover its sequence numbers in order
/// and once, and last `Ended` or `Failed`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delivery<'a> {
    /// A message.
    #[non_exhaustive]
    Message {
        /// Its publisher.
        epoch: u64,
        /// Its number, from 1.
        sequence: u64,
        /// Its bytes, which are the subscriber's own copy.
        data: &'a [u8],
    },
    /// These messages are no longer held, and will never come.
    #[non_exhaustive]
    Gap {
        /// Their publisher.
        epoch: u64,
        /// Its name.
        name: &'a str,
        /// Their sequence numbers.
        missed: Range<u64>,
    },
    /// A publisher's messages start, or go on after a failure.
    #[non_exhaustive]
    Joined {
        /// The publisher.
        epoch: u64,
        /// Its name.
        name: &'a str,
        /// The first sequence number that a message or a gap will cover.
        next: u64,
        /// Whether it follows an earlier publisher of the same name.
        restarted: bool,
        /// Its term, or zero if it has no journal.
        term: u32,
    },
    /// A publisher has ended in good order, and all its messages are accounted for.
    #[non_exhaustive]
    Ended {
        /// The publisher.
        epoch: u64,
        /// Its name.
        name: &'a str,
    },
    /// A publisher has died, been replaced or broken the protocol, and may have published more. Or it
    /// has not reached the [`Start::Sequence`] that was asked for.
    #[non_exhaustive]
    Failed {
        /// The publisher.
        epoch: u64,
        /// Its name.
        name: &'a str,
        /// Why: dead, restarted and so on.
        failure: &'a Failure,
    },
}

pub enum Notification {
    Gap(Range<u64>),
    Joined { next: u64, restarted: bool, term: u32 },
    Ended,
    Failed(Failure),
}

/// What has been put into a [`Subscriber`]. It fits a register, as a [`Delivery`] would not.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Taken {
    Nothing,
    Message,
    Notification,
}

/// A subscription to a group, which holds the delivery that was last taken. Dropping it leaves the
/// group, and waits until its journal, if it has one, is on disk and closed.
pub struct Subscriber {
    /// Zero once it has been told that its worker does not know it.
    pub(in crate::multicast) handle: u64,
    pub(super) epoch: u64,
    pub(super) sequence: u64,
    len: usize,
    buffer: Vec<u8>,
    name: Arc<str>,
    notification: Notification,
    /// The subscription lasts as long as this.
    alive: Option<Arc<()>>,
    waker: Waker,
    /// The last message that came from a journal, and the epoch of the publisher that sent it.
    pub(super) replayed: (u64, Frame),
    /// The epoch and the number of the last timed message.
    pub(super) timed: Option<(u64, u64, Timing)>,
    pub(super) journal: Option<(Arc<JournalStatus>, JournalGuard)>,
}

impl Subscriber {
    pub(super) fn new(alive: Arc<()>, waker: Waker) -> Self {
        Self {
            handle: 0,
            epoch: 0,
            sequence: 0,
            len: 0,
            buffer: vec![1; FIRST_BUFFER],
            name: "".into(),
            notification: Notification::Ended,
            alive: Some(alive),
            waker,
            replayed: Default::default(),
            timed: None,
            journal: None,
        }
    }

    /// Names the message that was just delivered, for [`Start::After`].
    pub fn bookmark(&self) -> Bookmark {
        let origin = self.replayed_frame().map_or(self.epoch, |frame| frame.epoch.get());
        Bookmark { sequence: self.sequence, origin }
    }

    /// The times of the message that was just delivered, if it was published with them and did not come
    /// from the publisher's journal.
    pub fn timing(&self) -> Option<Timing> {
        let (epoch, sequence, timing) = self.timed?;
        ((epoch, sequence) == (self.epoch, self.sequence)).then_some(timing)
    }

    /// When the message that was just delivered was stored, if it came from the publisher's journal.
    pub fn stored_at(&self) -> Option<SystemTime> {
        let since = Duration::from_nanos(self.replayed_frame()?.time.get());
        Some(SystemTime::UNIX_EPOCH + since)
    }

    /// The number of the last message that its own journal has on disk, if it keeps one.
    pub fn synced(&self) -> Option<u64> {
        self.journal.as_ref().map(|(status, _)| status.last_synced())
    }

    pub(super) fn replayed_frame(&self) -> Option<&Frame> {
        let (epoch, frame) = &self.replayed;
        ((*epoch, frame.sequence.get()) == (self.epoch, self.sequence)).then_some(frame)
    }

    /// The bytes of the message that was just delivered.
    pub fn data(&self) -> &[u8] {
        &self.buffer[..self.len]
    }

    /// Where the next message goes.
    #[inline(always)]
    pub(super) fn room(&mut self, len: usize) -> &mut [u8] {
        if len > self.buffer.len() {
            self.grow(len);
        }
        self.len = len;
        &mut self.buffer[..len]
    }

    /// Takes the time off the end of a timed message.
    pub(super) fn take_time(&mut self) -> Option<u64> {
        let time = u64::from_le_bytes(*self.data().last_chunk()?);
        self.len -= Entry::TIME;
        Some(time)
    }

    #[cold]
    fn grow(&mut self, len: usize) {
        self.buffer = vec![0; len.next_power_of_two()];
    }

    pub(super) fn tell(
        &mut self,
        epoch: u64,
        name: &Arc<str>,
        notification: Notification,
    ) -> Taken {
        (self.epoch, self.name, self.notification) = (epoch, name.clone(), notification);
        Taken::Notification
    }
}

impl Taken {
    /// Says, once, that nothing can come this way.
    #[cold]
    pub fn disowning(subscriber: &mut Subscriber) -> Self {
        if std::mem::take(&mut subscriber.handle) == 0 {
            return Self::Nothing;
        }
        let text =
            "this subscriber is another worker's, or its worker is unusable; subscribe again";
        subscriber.tell(0, &"".into(), Notification::Failed(new_failure(Cause::Aborted, text)))
    }

    #[inline(always)]
    pub fn delivery(self, subscriber: &Subscriber) -> Option<Delivery<'_>> {
        let (epoch, name) = (subscriber.epoch, &*subscriber.name);
        Some(match (self, &subscriber.notification) {
            (Self::Nothing, _) => return None,
            (Self::Message, _) => Delivery::Message {
                epoch,
                sequence: subscriber.sequence,
                data: &subscriber.buffer[..subscriber.len],
            },
            (_, Notification::Gap(missed)) => Delivery::Gap { epoch, name, missed: missed.clone() },
            (_, &Notification::Joined { next, restarted, term }) => {
                Delivery::Joined { epoch, name, next, restarted, term }
            }
            (_, Notification::Ended) => Delivery::Ended { epoch, name },
            (_, Notification::Failed(failure)) => Delivery::Failed { epoch, name, failure },
        })
    }
}

impl Drop for Subscriber {
    fn drop(&mut self) {
        self.alive = None;
        if !self.waker.doorbell.is_inherited() {
            self.waker.wake();
        }
    }
}

impl std::fmt::Debug for Subscriber {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Subscriber").finish_non_exhaustive()
    }
}
