//! The publishers that a subscriber has had, and how a new one follows those of its name.

use std::collections::VecDeque;
use std::sync::Arc;

use super::stream::{Phase, Place, Stream};
use crate::wire::journal::{Incarnation, Term};

/// Publishers that are remembered after they have gone.
pub const MOST_PAST: usize = 1024;

struct Entry {
    incarnation: Incarnation,
    name: Arc<str>,
    place: Place,
    /// Whether it is not to be heard again.
    is_ignored: bool,
}

#[derive(Default)]
pub struct Past(VecDeque<Entry>);

impl Past {
    pub fn remember(&mut self, stream: &Stream) {
        if self.0.len() == MOST_PAST {
            self.0.pop_front();
        }
        // One that is superseded is heard again, to be told so.
        let is_ignored =
            stream.phase != Phase::Failed || stream.is_final && !stream.is_superseded();
        let (incarnation, name, place) = (stream.incarnation, stream.name.clone(), stream.place());
        self.0.push_back(Entry { incarnation, name, place, is_ignored });
    }

    /// If the publisher is remembered: where to go on if it turns out to be alive, unless it is ignored.
    pub fn of(&self, epoch: u64) -> Option<Option<Place>> {
        let entry = self.0.iter().rev().find(|it| it.incarnation.epoch == epoch)?;
        Some((!entry.is_ignored).then_some(entry.place))
    }

    /// Those of a name, gone or not, and the latest last.
    pub fn namesakes<'a>(
        &'a self,
        streams: &'a [Stream],
        name: &'a str,
    ) -> impl Iterator<Item = (Incarnation, Place)> + 'a {
        let gone = self.0.iter().map(|it| (&it.name, it.incarnation, it.place));
        let all = gone.chain(streams.iter().map(|it| (&it.name, it.incarnation, it.place())));
        all.filter(move |it| **it.0 == *name).map(|(_, incarnation, place)| (incarnation, place))
    }

    /// The term of a publisher that has taken the place of `new`.
    pub fn successor(&self, streams: &[Stream], name: &str, new: &Incarnation) -> Option<Term> {
        self.namesakes(streams, name).find(|(it, _)| it.supersedes(new)).map(|(it, _)| it.term)
    }

    /// How far the program has come with those whose place `new` takes.
    pub fn inherited(&self, streams: &[Stream], name: &str, new: &Incarnation) -> Option<Place> {
        let earlier = self.namesakes(streams, name).filter(|(it, _)| new.supersedes(it));
        let latest = earlier.max_by_key(|(it, _)| (it.term, it.has_journal().then_some(it.epoch)));
        // With no message had, a number that the new one has not reached means nothing.
        latest.map(|(_, place)| place).filter(|it| it.last.is_some() || it.next <= new.first)
    }
}
