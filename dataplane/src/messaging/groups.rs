//! Where messaging meets multicast: publishing from a handler, and news of subscribers as events.

use super::{Event, Messenger, SendError};
use crate::base::{Cause, Failure, new_failure};
use crate::multicast::{Publisher, Refusal, SubscriberEvent};

impl Messenger {
    #[inline(always)]
    pub(super) fn publish(
        &mut self,
        publisher: Publisher,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, SendError> {
        let sequence = match self.groups.publication(publisher) {
            Some(publication) => publication.publish(len, self.network.corked, fill),
            None => 0,
        };
        if sequence != 0 { Ok(sequence) } else { Err(self.refusal_to_publish(publisher, len)) }
    }

    #[cold]
    #[inline(never)]
    fn refusal_to_publish(&mut self, publisher: Publisher, size: usize) -> SendError {
        match self.groups.publication(publisher).map_or(Refusal::Closed, |it| it.refusal(size)) {
            Refusal::Busy => SendError::Busy,
            Refusal::TooLarge { limit } => SendError::ExceedsHistory { size, limit },
            Refusal::Closed => publisher_closed().into(),
        }
    }

    /// Does a bounded amount of work for publishers and subscribers, and returns how much.
    #[inline(never)]
    pub fn serve_groups(&mut self, is_rung: bool) -> usize {
        let (events, counters) = (&mut self.events, &self.network.counters);
        self.groups.serve(self.network.now, is_rung, &*self.control, |publisher, event| {
            let event = match event {
                SubscriberEvent::Joined(subscriber) => Event::Subscribed { publisher, subscriber },
                SubscriberEvent::Overrun(subscriber) => Event::Overrun { publisher, subscriber },
                SubscriberEvent::Left(subscriber, failure) => {
                    Event::Unsubscribed { publisher, subscriber, failure }
                }
            };
            events.push(event, counters);
        })
    }
}

pub fn publisher_closed() -> Failure {
    new_failure(Cause::Closed, "the publisher is closed, or is another worker's; make a new one")
}
