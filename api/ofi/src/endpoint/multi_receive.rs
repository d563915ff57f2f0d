//! Multi-receive: one buffer takes untagged messages, end to end, until it is nearly full.
//!
//! A message's place is known only when it is there, so these buffers are not posted to the worker.
//! Each poll claims what has arrived for them. Plain receives that come later wait behind them.

use std::collections::VecDeque;

use slab::Slab;
use spinwire::{Failure, Selector};

use super::arguments::Kind;
use super::completions::Completions;
use super::operations::Operations;
use super::request::{Request, Role};
use crate::buffer::UserBuffer;
use crate::errno::{Errno, Result, explained};
use crate::queue::{CompletionError, Entry};
use crate::sys::*;

const MAX_WAITING: usize = 1 << 16;

struct Waiting {
    request: Request,
    from: fi_addr_t,
    selector: Selector,
    free: UserBuffer,
    /// For a multi-receive, its key among the buffers.
    buffer: Option<usize>,
    is_unused: bool,
}

/// A multi-receive buffer that has not been released to the program.
struct MultiBuffer {
    entry: Entry,
    /// One for each message on its way in, and one while the buffer waits for more.
    references: usize,
    error: Option<CompletionError>,
}

pub struct MultiReceives {
    waiting: VecDeque<Waiting>,
    buffers: Slab<MultiBuffer>,
    /// A buffer with less free space than this is released.
    pub min_free: usize,
}

impl Default for MultiReceives {
    fn default() -> Self {
        Self { waiting: VecDeque::new(), buffers: Slab::new(), min_free: 64 }
    }
}

impl MultiReceives {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn push(
        &mut self,
        request: Request,
        from: fi_addr_t,
        selector: Selector,
        free: UserBuffer,
        is_multi: bool,
    ) -> Result<()> {
        if self.waiting.len() >= MAX_WAITING {
            return Err(Errno(FI_EAGAIN));
        } else if is_multi && free.start().is_none() {
            return Err(explained(FI_EINVAL, "a multi-receive buffer must be in one piece"));
        }
        let buffer = MultiBuffer { entry: request.entry(), references: 1, error: None };
        let buffer = is_multi.then(|| self.buffers.insert(buffer));
        self.waiting.push_back(Waiting { request, from, selector, free, buffer, is_unused: true });
        Ok(())
    }

    /// Gives each waiting receive, oldest first, the messages that are there for it. Says whether any was.
    pub fn poll(&mut self, operations: &mut Operations, completions: &mut Completions) -> bool {
        let any = Selector::new(0).context(Kind::Untagged as u32);
        let (mut place, mut has_matched) = (0, false);
        while place < self.waiting.len() && operations.worker.probe(any).is_some() {
            let matched = self.match_one(place, operations);
            has_matched |= matched.is_some();
            match matched {
                Some(true) => self.retire(place, None, operations, completions),
                Some(false) => {}
                None => place += 1,
            }
        }
        has_matched
    }

    /// Gives one receive one message. Says whether it is now spent, unless there was none for it.
    fn match_one(&mut self, place: usize, operations: &mut Operations) -> Option<bool> {
        let waiting = &mut self.waiting[place];
        let len = operations.worker.probe(waiting.selector)?.len;
        if len > waiting.free.len() && !waiting.is_unused {
            // The next buffer may hold all of it.
            return Some(true);
        }
        let claim = operations.worker.claim(waiting.selector)?;
        let (target, role) = match (waiting.buffer, waiting.free.start()) {
            (Some(buffer), Some(start)) => {
                (waiting.free.split_off_front(claim.status().len), Role::Part { buffer, start })
            }
            _ => (std::mem::take(&mut waiting.free), Role::Claimed),
        };
        waiting.is_unused = false;
        operations.receive_claimed(waiting.request.with_role(role), claim, target).ok()?;
        if let Role::Part { buffer, .. } = role {
            self.buffers[buffer].references += 1;
        }
        Some(waiting.free.len() < self.min_free.max(1))
    }

    fn retire(
        &mut self,
        place: usize,
        error: Option<CompletionError>,
        operations: &mut Operations,
        completions: &mut Completions,
    ) {
        let Waiting { request, buffer, .. } = self.waiting.remove(place).expect("it was found");
        if let Some(buffer) = buffer {
            self.buffers[buffer].error = error;
            self.release(buffer, completions);
        } else if let Some(error) = error {
            completions.fail(request.entry(), error);
        }
        // Plain receives with no buffer ahead of them are the worker's to match.
        while let Some(next) = self.waiting.pop_front_if(|next| next.buffer.is_none()) {
            if operations.receive(next.request, next.selector, next.free).is_err() {
                completions.fail(next.request.entry(), CompletionError::Cancelled);
            }
        }
    }

    /// Drops one reference to a buffer. The last gives it back, by an entry of its own.
    pub fn release(&mut self, buffer: usize, completions: &mut Completions) {
        self.buffers[buffer].references -= 1;
        if self.buffers[buffer].references == 0 {
            let MultiBuffer { entry, error, .. } = self.buffers.remove(buffer);
            match error {
                Some(error) => {
                    completions.fail(Entry { flags: entry.flags | FI_MULTI_RECV, ..entry }, error)
                }
                None => completions.report(Entry { flags: FI_MULTI_RECV, ..entry }, None),
            }
        }
    }

    pub fn cancel(
        &mut self,
        context: usize,
        operations: &mut Operations,
        completions: &mut Completions,
    ) {
        if let Some(place) = self.waiting.iter().position(|it| it.request.context == context) {
            self.retire(place, Some(CompletionError::Cancelled), operations, completions);
        }
    }

    /// Ends the receives whose source has a `failure`, once they have what it had sent.
    pub fn fail(
        &mut self,
        mut failure: impl FnMut(fi_addr_t) -> Option<Failure>,
        operations: &mut Operations,
        completions: &mut Completions,
    ) {
        self.poll(operations, completions);
        // From the back, as retiring the first also removes some behind it.
        for place in (0..self.waiting.len()).rev() {
            if let Some(failure) = failure(self.waiting[place].from) {
                self.retire(place, Some(CompletionError::Peer(failure)), operations, completions);
            }
        }
    }
}
