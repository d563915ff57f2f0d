//! Where an endpoint's completions go: a queue and a counter for each direction.

use std::collections::VecDeque;
use std::sync::Arc;

use spinwire::Failure;

use super::arguments::Options;
use super::request::Request;
use crate::attributes::Attributes;
use crate::counter::Counter;
use crate::errno::{Errno, Result};
use crate::log;
use crate::queue::{CompletionError, Entry};
use crate::sys::*;

/// Entries that calls may leave for the next poll: answers to peeks, and failed operations.
const MAX_DEFERRED: usize = 1 << 16;

#[derive(Default)]
pub struct Direction {
    pub queue: Option<usize>,
    pub counter: Option<Arc<Counter>>,
    pub default_flags: u64,
    /// `FI_COMPLETION`, unless completion is selective.
    pub forced_flags: u64,
}

impl Direction {
    #[inline(always)]
    pub fn flags(&self, options: Options) -> u64 {
        options.flags.unwrap_or(self.default_flags) | self.forced_flags
    }

    #[inline(always)]
    pub fn count(&self, succeeded: bool) {
        if let Some(counter) = &self.counter {
            counter.count(succeeded);
        }
    }
}

pub struct Completions {
    pub send: Direction,
    pub receive: Direction,
    /// Accesses have the queue and the flags of sends, but counters of their own.
    pub reads: Option<Arc<Counter>>,
    pub writes: Option<Arc<Counter>>,
    /// Entries that were made off the fast path, each with its queue. A poll delivers them.
    pub deferred: VecDeque<(usize, Entry, Option<CompletionError>)>,
}

impl Completions {
    pub fn new(attributes: &Attributes) -> Self {
        let direction = |default_flags| Direction { default_flags, ..Direction::default() };
        let (send, receive) = (attributes.send.op_flags, attributes.receive.op_flags);
        Self {
            send: direction(send),
            receive: direction(receive),
            reads: None,
            writes: None,
            deferred: VecDeque::new(),
        }
    }

    /// The directions that `flags` name.
    pub fn directions(&mut self, flags: u64) -> impl Iterator<Item = &mut Direction> {
        let both = [(FI_SEND, &mut self.send), (FI_RECV, &mut self.receive)];
        both.into_iter().filter(move |(flag, _)| flags & flag != 0).map(|(_, it)| it)
    }

    /// Counts a success, and reports it if the program wants that.
    pub fn succeed(&mut self, request: Request, entry: Entry) {
        self.count(entry, true);
        if request.wants_entry() {
            self.report(entry, None);
        }
    }

    /// Counts an error, and reports it even if no entry is wanted.
    pub fn fail(&mut self, entry: Entry, error: CompletionError) {
        error.text().into_iter().for_each(log::fatal);
        self.count(entry, false);
        self.report(entry, Some(error));
    }

    /// An operation on a peer that has failed ends as one that was under way then: in an error entry.
    #[cold]
    pub fn fail_at_once(&mut self, request: Request, failure: Failure) -> Result<()> {
        self.check_space()?;
        self.fail(request.entry(), CompletionError::Peer(failure));
        Ok(())
    }

    /// Queues an entry, and counts nothing.
    pub fn report(&mut self, entry: Entry, error: Option<CompletionError>) {
        if let Some(queue) = self.direction_of(entry).queue {
            self.deferred.push_back((queue, entry, error));
        }
    }

    pub fn check_space(&self) -> Result<()> {
        if self.deferred.len() < MAX_DEFERRED { Ok(()) } else { Err(Errno(FI_EAGAIN)) }
    }

    fn count(&self, entry: Entry, succeeded: bool) {
        let counter = match entry.flags & (FI_READ | FI_WRITE) {
            FI_READ => &self.reads,
            FI_WRITE => &self.writes,
            _ => &self.direction_of(entry).counter,
        };
        counter.iter().for_each(|counter| counter.count(succeeded));
    }

    fn direction_of(&self, entry: Entry) -> &Direction {
        if entry.flags & (FI_SEND | FI_READ | FI_WRITE) == 0 { &self.receive } else { &self.send }
    }
}
