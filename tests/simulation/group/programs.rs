//! The programs that publish and subscribe, and the promises that they hold each delivery to.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use spinwire_dataplane::base::{Cause, MICROSECOND, NEVER, Nanos, Stamp};
use spinwire_dataplane::link::shm::Mailbox;
use spinwire_dataplane::multicast::{
    Bookmark, Delivery, JournalStatus, LocalSubscriber, Prepared, Publication, Subscriber,
    SubscriberEvent, Subscription,
};
use spinwire_dataplane::wire::journal::Incarnation;

use crate::payload;

/// What a subscriber was told, apart from messages.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Told {
    Joined { next: u64, restarted: bool },
    Gap(Range<u64>),
    Ended,
    Failed(Cause),
}

/// One publisher, as one subscriber's program has seen it.
#[derive(Debug, Default)]
pub struct Account {
    /// The first sequence number that nothing has covered.
    pub next: u64,
    pub messages: u64,
    pub told: Vec<Told>,
}

pub struct Speaker {
    pub publication: Publication,
    pub events: Vec<SubscriberEvent>,
    /// Whom each event named that told of its being held.
    pub holders: Vec<u64>,
    pub published: u64,
    pub incarnation: Incarnation,
    pub(super) status: Option<Arc<JournalStatus>>,
    /// The lengths of the messages that it is yet to publish, and the time between two.
    pub queue: VecDeque<usize>,
    pub spacing: Nanos,
    pub(super) next_at: Nanos,
    pub inbox: Mailbox<LocalSubscriber>,
    pub files: [OwnedFd; 2],
}

pub struct Hearer {
    pub subscription: Subscription,
    pub subscriber: Subscriber,
    /// By epoch.
    pub accounts: BTreeMap<u64, Account>,
    /// All that it has had, whoever from.
    pub messages: Vec<Bookmark>,
    /// Its program takes nothing before this, though its transport runs.
    pub busy_until: Nanos,
    /// Whether what comes is held to the promises, which a hostile publisher need not keep.
    pub is_trusting: bool,
    pub inbox: Mailbox<Prepared>,
}

impl Speaker {
    /// Returns when it wants the next.
    pub(super) fn take_turn(&mut self, now: Nanos, is_rung: bool) -> Nanos {
        if now >= self.next_at
            && let Some(&len) = self.queue.front()
        {
            let data = payload(self.published as usize + 1, len);
            // Every third is timed, and takes the same room in the history.
            let sequence = match data.split_last_chunk().filter(|_| self.published % 3 == 2) {
                Some((data, &time)) => {
                    let sent = Stamp::from_bits(u64::from_le_bytes(time));
                    self.publication.publish_timed(data, sent, false)
                }
                None => self.publication.publish(len, false, |room| room.copy_from_slice(data)),
            };
            self.next_at = now + if sequence == 0 { 200 * MICROSECOND } else { self.spacing };
            if sequence != 0 {
                assert_eq!(sequence, self.published + 1);
                self.published = sequence;
                self.queue.pop_front();
            }
        }
        self.publication.serve(now, is_rung);
        while let Some(event) = self.publication.next_event() {
            match event {
                SubscriberEvent::Held(holder) => self.holders.push(holder.id),
                event => self.events.push(event),
            }
        }
        self.publication.deadline().min(if self.queue.is_empty() { NEVER } else { self.next_at })
    }
}

impl Hearer {
    pub(super) fn take_turn(&mut self, now: Nanos, is_rung: bool, reads_ring: bool) -> Nanos {
        let mut work = self.subscription.serve(now, is_rung);
        while now >= self.busy_until
            && work < 1000
            && let taken = self.subscription.take(&mut self.subscriber)
            && let Some(delivery) = taken.delivery(&self.subscriber)
        {
            if matches!(delivery, Delivery::Message { .. }) {
                self.messages.push(self.subscriber.bookmark());
            }
            if self.is_trusting {
                book(&mut self.accounts, delivery);
            }
            work += 1;
        }
        let again = match work {
            0 if now < self.busy_until => self.busy_until,
            0 if reads_ring => now + 500 * MICROSECOND,
            0 => NEVER,
            _ => now,
        };
        again.min(self.subscription.deadline())
    }
}

/// Holds a delivery to what is promised: in order, once, intact, and never a silent skip.
fn book(accounts: &mut BTreeMap<u64, Account>, delivery: Delivery<'_>) {
    let (epoch, covered, told) = match delivery {
        Delivery::Message { epoch, sequence, data, .. } => {
            assert!(
                data == payload(sequence as usize, data.len()),
                "message {sequence} is damaged"
            );
            (epoch, Some(sequence..sequence + 1), None)
        }
        Delivery::Gap { epoch, missed, .. } => {
            (epoch, Some(missed.clone()), Some(Told::Gap(missed)))
        }
        Delivery::Joined { epoch, next, restarted, .. } => {
            (epoch, None, Some(Told::Joined { next, restarted }))
        }
        Delivery::Ended { epoch, .. } => (epoch, None, Some(Told::Ended)),
        Delivery::Failed { epoch, failure, .. } => {
            (epoch, None, Some(Told::Failed(failure.cause())))
        }
        other => panic!("{other:?}"),
    };
    let account = accounts.entry(epoch).or_default();
    match (account.told.last(), &told) {
        (None, Some(Told::Joined { next, .. })) => account.next = *next,
        (Some(Told::Failed(_)), Some(Told::Joined { next, .. })) => assert_eq!(*next, account.next),
        (None | Some(Told::Ended | Told::Failed(_)), _) | (_, Some(Told::Joined { .. })) => {
            panic!("{told:?} out of turn in {account:?}")
        }
        _ => {}
    }
    if let Some(covered) = covered {
        assert!(covered.start == account.next && !covered.is_empty(), "{covered:?} in {account:?}");
        account.next = covered.end;
    }
    account.messages += u64::from(told.is_none());
    account.told.extend(told);
}
