//! What a worker tells its program, apart from messages and completions.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::base::{Cause, Counter, Counters, Dial, Failure, Peer, new_failure};
use crate::multicast::{Publisher, SubscriberEvent, SubscriberInfo};

/// Events kept for a program that does not collect them; older ones are dropped and counted, unless
/// they tell of an end or of how a dial came out.
const MAX_EVENTS: usize = 1 << 14;

/// News of a peer, or of a publisher's subscriber.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Messages can flow to and from the peer. It comes before the peer's first message.
    #[non_exhaustive]
    Up {
        /// The peer, which may have made the contact itself.
        peer: Peer,
        /// The name that it has proven, if it dialled this node with a credential for that name.
        name: Option<Arc<str>>,
        /// The dial of this worker's that has reached it, if one that does not block has.
        dial: Option<Dial>,
        /// Which of that dial's addresses answered, counted from 0.
        address: Option<usize>,
    },
    /// Every address of a dial has refused it, or none has connected for the peer timeout.
    #[non_exhaustive]
    DialFailed {
        /// The dial.
        dial: Dial,
        /// What became of each address.
        failure: Failure,
        /// Whether the dial is over. One that redials goes on.
        is_final: bool,
    },
    /// The peer's process is alive, but its program has not polled for the peer timeout.
    #[non_exhaustive]
    Stalled {
        /// The peer.
        peer: Peer,
    },
    /// A stalled peer polls again.
    #[non_exhaustive]
    Resumed {
        /// The peer.
        peer: Peer,
    },
    /// One of the peer's rails does not answer, though another does. Nothing is lost.
    #[non_exhaustive]
    RailDown {
        /// The peer.
        peer: Peer,
        /// Which of its rails, counted from 0.
        rail: usize,
    },
    /// A rail that was down carries traffic again.
    #[non_exhaustive]
    RailUp {
        /// The peer.
        peer: Peer,
        /// Which of its rails, counted from 0.
        rail: usize,
    },
    /// The connection has ended, or could not be made. It comes once, and is never dropped. It comes
    /// after the peer's last message, unless `untaken` says otherwise.
    #[non_exhaustive]
    Down {
        /// The peer.
        peer: Peer,
        /// Why: closed, dead, restarted, unreachable and so on.
        failure: Failure,
        /// Our messages up to this number were handled: an active one was handed to the peer's
        /// program, and a tagged one was matched or was waiting there for a match.
        handled: u64,
        /// The number of our last message. Those after `handled` are in doubt.
        sent: u64,
        /// Messages of a failed peer that arrived whole, and that the program has left for a second.
        /// They are offered until they are taken, or the peer is aborted.
        untaken: u64,
    },
    /// A message waits for a handler, and the peer's later messages on that channel behind it.
    #[non_exhaustive]
    Unhandled {
        /// The sender.
        peer: Peer,
        /// The channel that has no handler.
        channel: u8,
    },
    /// Handlers wait for each other in a cycle: each puts a message back because it cannot send on
    /// a channel whose handler does the same. Replies on a channel of their own never do this.
    #[non_exhaustive]
    Deadlock {
        /// The sender of the message that is put back here.
        peer: Peer,
        /// Its channel.
        channel: u8,
    },
    /// Tagged messages that no receive matches have reached a cap, and senders now wait.
    #[non_exhaustive]
    UnexpectedFull {
        /// The sender with the most messages waiting.
        heaviest: Peer,
        /// The name of the setting that is the cap.
        setting: &'static str,
    },
    /// A publisher has a new subscriber, or one that it had taken for dead is back.
    #[non_exhaustive]
    Subscribed {
        /// The publisher.
        publisher: Publisher,
        /// The subscriber.
        subscriber: SubscriberInfo,
    },
    /// A subscriber has fallen out of a publisher's history, and gets a gap.
    #[non_exhaustive]
    Overrun {
        /// The publisher.
        publisher: Publisher,
        /// The subscriber.
        subscriber: SubscriberInfo,
    },
    /// A subscriber has left or is dead, and is no longer waited for.
    #[non_exhaustive]
    Unsubscribed {
        /// The publisher.
        publisher: Publisher,
        /// The subscriber, with the lag that it was last known to have.
        subscriber: SubscriberInfo,
        /// Why: closed or dead, or aborted if it was evicted.
        failure: Failure,
    },
    /// A publisher has had no room for 10 ms. It comes at most once a second.
    #[non_exhaustive]
    Held {
        /// The publisher.
        publisher: Publisher,
        /// The subscriber that it waits for.
        subscriber: SubscriberInfo,
    },
    /// A subscriber has held a publisher up for its `max_wait`, and is an observer until it catches up.
    #[non_exhaustive]
    Demoted {
        /// The publisher.
        publisher: Publisher,
        /// The subscriber.
        subscriber: SubscriberInfo,
    },
    /// A publisher's journal is full, or so slow that it holds the publisher up. Nothing is lost, and
    /// the write is tried again.
    #[non_exhaustive]
    JournalStalled {
        /// The publisher.
        publisher: Publisher,
        /// Why.
        failure: Failure,
    },
    /// A publisher takes no more messages, and is only to be aborted.
    #[non_exhaustive]
    PublisherFailed {
        /// The publisher.
        publisher: Publisher,
        /// Why: it is superseded, or its storage has failed.
        failure: Failure,
    },
}

impl Event {
    pub(crate) fn of_publisher(publisher: Publisher, event: SubscriberEvent) -> Self {
        match event {
            SubscriberEvent::Joined(subscriber) => Self::Subscribed { publisher, subscriber },
            SubscriberEvent::Overrun(subscriber) => Self::Overrun { publisher, subscriber },
            SubscriberEvent::Left(subscriber, failure) => {
                Self::Unsubscribed { publisher, subscriber, failure }
            }
            SubscriberEvent::Held(subscriber) => Self::Held { publisher, subscriber },
            SubscriberEvent::Demoted(subscriber) => Self::Demoted { publisher, subscriber },
            SubscriberEvent::JournalStalled(failure) => Self::JournalStalled { publisher, failure },
            SubscriberEvent::Failed(failure) => Self::PublisherFailed { publisher, failure },
        }
    }
}

/// What the program must hear of, however late it asks.
enum Kept {
    /// Without its text: the peer, the cause, and the three counts.
    Down(Peer, Cause, [u64; 3]),
    Whole(Box<Event>),
}

#[derive(Default)]
pub struct Events {
    older: VecDeque<Kept>,
    recent: VecDeque<Event>,
}

impl Events {
    pub fn push(&mut self, event: Event, counters: &Counters) {
        if self.recent.len() == MAX_EVENTS {
            match self.recent.pop_front() {
                Some(Event::Down { peer, failure, handled, sent, untaken }) => {
                    self.older.push_back(Kept::Down(
                        peer,
                        failure.cause(),
                        [handled, sent, untaken],
                    ));
                }
                Some(
                    end @ (Event::Unsubscribed { .. }
                    | Event::PublisherFailed { .. }
                    | Event::Up { dial: Some(_), .. }
                    | Event::DialFailed { is_final: true, .. }),
                ) => self.older.push_back(Kept::Whole(end.into())),
                _ => counters.bump(Counter::EventsDropped),
            }
        }
        self.recent.push_back(event);
    }

    pub fn withdraw_down(&mut self, peer: Peer) {
        self.recent.retain(|event| !matches!(event, Event::Down { peer: it, .. } if *it == peer));
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Event> {
        if self.older.is_empty() { self.recent.pop_front() } else { self.pop_older() }
    }

    #[cold]
    fn pop_older(&mut self) -> Option<Event> {
        Some(match self.older.pop_front()? {
            Kept::Down(peer, cause, [handled, sent, untaken]) => {
                let text =
                    format!("{peer} ended as {cause:?}; collect events sooner to learn more");
                Event::Down { peer, failure: new_failure(cause, text), handled, sent, untaken }
            }
            Kept::Whole(event) => *event,
        })
    }
}
