//! What becomes of a publisher's subscribers, and whether those that it waited for have everything.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Result, bail};
use spinwire::{Cause, Event, SubscriberInfo};

use crate::exit::note;

#[derive(Default)]
pub struct Audience {
    /// The last that is known of those that the input was held for, by id. An onlooker who comes and
    /// goes fails nothing.
    awaited: BTreeMap<u64, SubscriberInfo>,
    /// The first of them that has had a gap.
    overrun: Option<Arc<str>>,
    /// The first of them that has come back further on, and the lines in between.
    skipped: Option<(Arc<str>, u64, u64)>,
    pub has_had_any: bool,
}

impl Audience {
    pub fn of(awaited: Vec<SubscriberInfo>) -> Self {
        let has_had_any = !awaited.is_empty();
        let awaited = awaited.into_iter().filter(|it| !it.is_observer).map(|it| (it.id, it));
        Self { has_had_any, awaited: awaited.collect(), ..Self::default() }
    }

    pub fn hear(&mut self, event: Event) {
        match event {
            Event::Subscribed { subscriber, .. } => {
                self.has_had_any = true;
                // One that could not map the ring comes back by the network, where it starts afresh.
                if let Some(known) = self.awaited.get(&subscriber.id)
                    && known.link != subscriber.link
                    && known.next < subscriber.next
                {
                    self.skipped.get_or_insert((subscriber.name, known.next, subscriber.next - 1));
                }
            }
            Event::Overrun { subscriber, .. } => {
                note(format_args!(
                    "warning: subscriber {} wants lines that are no longer held, and gets a gap",
                    subscriber.name
                ));
                self.update(subscriber, true);
            }
            Event::Unsubscribed { subscriber, failure, .. } => {
                if subscriber.lag > 0 || failure.cause() != Cause::Closed {
                    note(format_args!("warning: before line {}, {failure}", subscriber.next));
                }
                self.update(subscriber, false);
            }
            Event::Demoted { subscriber, .. } => {
                note(format_args!(
                    "warning: subscriber {} has used up --max-wait",
                    subscriber.name
                ));
            }
            _ => {}
        }
    }

    fn update(&mut self, subscriber: SubscriberInfo, is_overrun: bool) {
        let Some(known) = self.awaited.get_mut(&subscriber.id) else { return };
        if is_overrun || subscriber.missed > 0 {
            self.overrun.get_or_insert_with(|| subscriber.name.clone());
        }
        *known = subscriber;
    }

    /// Judges a feed of `lines` lines, given the subscribers that were still there at its end.
    pub fn judge(mut self, lines: u64, present: Vec<SubscriberInfo>) -> Result<()> {
        present.into_iter().for_each(|subscriber| self.update(subscriber, false));
        let last = self.awaited.into_values().min_by_key(|it| it.next);
        let unfinished = last.filter(|it| it.next <= lines).map(|it| (it.name, it.next, lines));
        match (self.skipped.or(unfinished), self.overrun) {
            (Some((name, first, last)), _) => {
                bail!("subscriber {name} is not known to have lines {first} to {last}")
            }
            (_, Some(name)) => bail!(
                "subscriber {name} has had a gap; raise --history, or with a journal check its retention and run `spinwire journal`"
            ),
            _ => Ok(()),
        }
    }
}
