//! Receives, peeks, claims and cancelling.

use spinwire::Selector;

use super::Endpoint;
use super::arguments::{Filter, Kind, Options, UNUSED_CONTEXT, with_status};
use super::request::{Request, Role};
use crate::buffer::UserBuffer;
use crate::errno::{Errno, Result, explained};
use crate::queue::{CompletionError, Entry};
use crate::sys::*;

impl Endpoint {
    #[inline(always)]
    pub fn receive(
        &mut self,
        mut filter: Filter,
        options: Options,
        buffer: UserBuffer,
    ) -> Result<()> {
        let flags = self.completions.receive.flags(options);
        // Made in each branch, which keeps it in registers on the usual one.
        let (context, entry_flags) = (options.context, FI_RECV | filter.kind.flag());
        let request = move || Request::new(context, entry_flags, flags);
        filter.from = if self.is_directed { filter.from } else { NO_ADDRESS };
        // Of the endpoint's defaults none makes a tagged receive unusual.
        let unusual =
            options.flags.unwrap_or(0) & (FI_PEEK | FI_CLAIM | FI_DISCARD | FI_MULTI_RECV);
        match filter.kind {
            Kind::Tagged if unusual & FI_PEEK != 0 => self.peek(filter, request(), flags),
            Kind::Tagged if unusual & FI_CLAIM != 0 => {
                self.receive_claimed(request(), flags, buffer)
            }
            Kind::Tagged if unusual != 0 => Err(Errno(FI_EBADFLAGS)),
            Kind::Untagged if unusual & !FI_MULTI_RECV != 0 => Err(Errno(FI_EBADFLAGS)),
            Kind::Untagged if flags & FI_MULTI_RECV != 0 || !self.multi.is_empty() => {
                self.receive_in_turn(filter, request(), flags, buffer)
            }
            _ => {
                let (selector, has_ended) = self.selector(filter)?;
                if has_ended && self.operations.worker.probe(selector).is_none() {
                    return self.receive_from_ended(filter.from, request());
                }
                Ok(self.operations.receive(request(), selector, buffer)?)
            }
        }
    }

    /// With whether the connection to its source is known to have ended.
    #[inline(always)]
    fn selector(&mut self, filter: Filter) -> Result<(Selector, bool)> {
        if filter.from == NO_ADDRESS {
            return Ok((filter.any_source(), false));
        }
        match self.peers.get(filter.from) {
            Some(known) => Ok((filter.any_source().source(known.peer), known.failure.is_some())),
            None => Err(self.unknown(filter.from)),
        }
    }

    #[cold]
    fn receive_from_ended(&mut self, from: fi_addr_t, request: Request) -> Result<()> {
        match self.peers.failure(from) {
            Some(failure) => self.completions.fail_at_once(request, failure)?,
            None => self.unmatchable.push(request),
        }
        Ok(())
    }

    /// The worker watches only the peers that its own receives name.
    fn watch(&mut self, address: fi_addr_t) {
        if let Some(known) = self.peers.get(address).filter(|it| !it.is_watched) {
            let request = Request::new(0, FI_RECV, 0).with_role(Role::Watch);
            let selector = Selector::new(0).context(UNUSED_CONTEXT).source(known.peer);
            known.is_watched =
                self.operations.receive(request, selector, UserBuffer::default()).is_ok();
        }
    }

    #[inline(never)]
    fn receive_in_turn(
        &mut self,
        filter: Filter,
        request: Request,
        flags: u64,
        buffer: UserBuffer,
    ) -> Result<()> {
        let (selector, has_ended) = self.selector(filter)?;
        self.multi.push(request, filter.from, selector, buffer, flags & FI_MULTI_RECV != 0)?;
        self.watch(filter.from);
        if has_ended {
            self.fail_multi_receives();
        }
        Ok(())
    }

    #[inline(never)]
    fn peek(&mut self, filter: Filter, request: Request, flags: u64) -> Result<()> {
        self.completions.check_space()?;
        let (selector, _) = self.selector(filter)?;
        if flags & FI_CLAIM != 0 && self.claims.contains_key(&request.context) {
            return Err(explained(FI_EINVAL, "the context holds a claim; receive that first"));
        }
        self.poll_deferring();
        let Some(status) = self.operations.worker.probe(selector) else {
            if let Some(failure) = self.peers.failure(filter.from) {
                return self.completions.fail_at_once(request, failure);
            }
            self.watch(filter.from);
            let miss = Entry { tag: filter.tag, ..request.entry() };
            self.completions.report(miss, Some(CompletionError::NoMessage));
            return Ok(());
        };
        if flags & (FI_CLAIM | FI_DISCARD) != 0 {
            let claim = self.operations.worker.claim(selector).ok_or(Errno(FI_EAGAIN))?;
            if flags & FI_DISCARD != 0 {
                let request = request.with_role(Role::Discard);
                return Ok(self.operations.receive_claimed(
                    request,
                    claim,
                    UserBuffer::default(),
                )?);
            }
            self.completions.report(with_status(request.entry(), claim.status()), None);
            self.claims.insert(request.context, claim);
        } else {
            self.completions.report(with_status(request.entry(), status), None);
        }
        Ok(())
    }

    #[inline(never)]
    fn receive_claimed(&mut self, request: Request, flags: u64, buffer: UserBuffer) -> Result<()> {
        let unclaimed = || explained(FI_EINVAL, "the context holds no claim; pass the peek's");
        let claim = self.claims.remove(&request.context).ok_or_else(unclaimed)?;
        let (role, buffer) = match flags & FI_DISCARD {
            0 => (Role::Claimed, buffer),
            _ => (Role::Discard, UserBuffer::default()),
        };
        Ok(self.operations.receive_claimed(request.with_role(role), claim, buffer)?)
    }

    /// An operation that is too far along ends as it would have, so there is no error to give.
    pub fn cancel(&mut self, context: usize) {
        if self.operations.cancel(context) {
            return;
        }
        // The worker may have ended the receive for its peer's close, since the last poll.
        self.poll_deferring();
        if let Some(place) = self.unmatchable.iter().position(|it| it.context == context) {
            let request = self.unmatchable.swap_remove(place);
            self.completions.fail(request.entry(), CompletionError::Cancelled);
        } else if !self.operations.cancel(context) {
            self.multi.cancel(context, &mut self.operations, &mut self.completions);
        }
    }
}
