//! Serving one peer's accesses to our regions.

use std::sync::Arc;

use zerocopy::{FromBytes, IntoBytes};

use super::replies::Replies;
use super::{DenialReason, LARGE_GET, LARGE_PUT, MAX_AWAITED, Rights, Via};
use crate::base::Counter;
use crate::memory::{AtomicOp, Atomics, Datatype, Memory, Pull, Reach, Span, Turn};
use crate::wire::{ATOMIC_PIECE, AccessHeader, FileOffer, GET_PIECE, Kind, Record, Verb};

#[derive(Default)]
pub struct Target {
    pub replies: Replies,
    /// The origin sends no other request until it is over.
    large: Option<Large>,
    /// Whether the last request was denied, so that a notification which follows it is void.
    pub was_denied: bool,
}

struct Large {
    /// Declared, and so dropped, before the memory that it may have registered.
    stage: Stage,
    header: AccessHeader,
    memory: Arc<Memory>,
}

enum Stage {
    Pulling(Pull),
    /// To this address of the origin's.
    Pushing(u64),
    Lent,
    /// And whether the origin read it all.
    Returned(Reach, bool),
}

impl Large {
    fn span(&self) -> Span<'_> {
        let span = self.memory.span().part(self.header.offset.get(), self.header.rest.get());
        span.expect("the range was checked")
    }
}

/// What a request asks for.
enum Asked<'a> {
    Put(&'a [u8]),
    Get,
    Atomics(Atomics<'a>, usize),
    Large(u64),
}

/// Nothing if no correct origin asks so.
#[inline(always)]
fn parse(label: u32, rest: u64, payload: &[u8]) -> Option<(Asked<'_>, (Rights, usize))> {
    let [verb, op, datatype, _] = label.to_le_bytes();
    let large = || Some(Asked::Large(u64::read_from_bytes(payload).ok().filter(|_| rest != 0)?));
    Some(match verb {
        Verb::PUT if payload.len() as u64 <= rest => (Asked::Put(payload), (Rights::WRITE, 1)),
        Verb::GET => (Asked::Get, (Rights::READ, 1)),
        Verb::ATOMIC | Verb::FETCH_ATOMIC => {
            let op = *AtomicOp::ALL.get(usize::from(op))?;
            let datatype = *Datatype::ALL.get(usize::from(datatype))?;
            let len = rest.min(ATOMIC_PIECE as u64) as usize;
            let (operands, seconds) = payload.split_at_checked(op.operand_lens(len).0)?;
            let atomics = Atomics::new(op, datatype, operands, seconds);
            (Asked::Atomics(atomics, atomics.len(len).ok()?), (Rights::ATOMIC, datatype.size()))
        }
        Verb::PULL => (large()?, (Rights::WRITE, 1)),
        Verb::PUSH | Verb::LEND => (large()?, (Rights::READ, 1)),
        _ => return None,
    })
}

impl Target {
    pub fn has_work(&self) -> bool {
        !self.replies.is_empty() || self.is_moving()
    }

    pub fn is_moving(&self) -> bool {
        self.large.as_ref().is_some_and(|it| !matches!(it.stage, Stage::Lent))
    }

    pub fn is_settled(&self) -> bool {
        self.replies.is_empty() && self.large.is_none()
    }

    pub fn lent(&self) -> Option<&[u8]> {
        Some(self.large.as_ref().filter(|it| matches!(it.stage, Stage::Lent))?.span().as_bytes())
    }

    /// Does what a request asks for. Nothing if the protocol does not allow it. The caller
    /// [answers](Replies::after_requests) a run of these.
    pub fn on_request(&mut self, Record { header, body }: Record, via: &mut Via) -> Option<()> {
        let (verb, label) = (header.label() as u8, header.label());
        let (header, payload) = AccessHeader::ref_from_prefix(body).ok()?;
        if verb == Verb::RETURN {
            return self.on_return(u64::read_from_bytes(payload).ok()? != 0, via);
        } else if self.large.is_some() || self.replies.waiting_bytes() > 2 * MAX_AWAITED {
            return None;
        }
        let (asked, needs) = parse(label, header.rest.get(), payload)?;
        let (endpoint, io, regions) = (&mut *via.endpoint, &mut via.cx.io, &mut via.cx.regions);
        regions.accessed_at = Some(io.now);
        let checked = regions.check(header, needs);
        self.was_denied = checked.is_err();
        let grant = match checked {
            Ok(grant) => grant,
            Err(reason) => {
                io.counters.bump(Counter::AccessesDenied);
                self.replies.deny((header, Some(reason)), endpoint, io);
                return Some(());
            }
        };
        if via.mover.is_local()
            && io.limits.direct_copy
            && let Some(offer) = grant.offer(header.key.get(), endpoint.peer)
        {
            let fill = |to: &mut [u8]| to.copy_from_slice(offer.as_bytes());
            self.replies.send((Kind::REGION_OFFER, size_of::<FileOffer>()), fill, endpoint, io);
        }
        let (memory, offset, rest) = (&grant.memory, header.offset.get(), header.rest.get());
        let piece = |len: usize| memory.span().part(offset, rest.min(len as u64));
        let (span, is_write) = match asked {
            Asked::Put(bytes) => (piece(bytes.len())?, true),
            Asked::Get => (piece(GET_PIECE)?, false),
            Asked::Atomics(atomics, len) => (piece(len)?, atomics.op != AtomicOp::Load),
            Asked::Large(address) => {
                let stage = match verb {
                    Verb::PULL => {
                        Stage::Pulling(Pull::new((LARGE_PUT, address), memory, offset, rest))
                    }
                    Verb::PUSH => Stage::Pushing(address),
                    _ => Stage::Lent,
                };
                matches!(stage, Stage::Lent).then(|| self.replies.pass());
                self.large = Some(Large { stage, header: *header, memory: memory.clone() });
                return Some(());
            }
        };
        match asked {
            Asked::Get if span.len() != 0 => self.replies.send_bytes(span, endpoint, io),
            Asked::Atomics(atomics, len @ 1..) if verb == Verb::FETCH_ATOMIC => {
                let fill = |to: &mut [u8]| atomics.fetch(span, to);
                self.replies.send((Kind::ACCESS_REPLY, len), fill, endpoint, io);
            }
            Asked::Atomics(atomics, _) => {
                atomics.apply(span, |_, _| ());
                self.replies.pass();
            }
            Asked::Put(bytes) => {
                span.write(bytes);
                self.replies.pass();
            }
            _ => self.replies.pass(),
        }
        if span.len() as u64 == rest {
            memory.count_served(is_write);
            io.counters.bump(Counter::AccessesServed);
        }
        Some(())
    }

    fn on_return(&mut self, has_read: bool, via: &mut Via) -> Option<()> {
        match &mut self.large {
            Some(Large { stage: stage @ Stage::Lent, .. }) => {
                let pins = via.cx.reads.revoke(via.endpoint.peer, LARGE_GET, &via.cx.io);
                *stage = Stage::Returned(Reach { write: None, pins }, has_read);
            }
            Some(_) => return None,
            // The region was deregistered meanwhile.
            None => self.replies.pass(),
        }
        Some(())
    }

    pub fn advance(&mut self, via: &mut Via) -> usize {
        let mut work = 0;
        if let Some(large) = &mut self.large {
            let (is_write, has_worked, outcome) = match &mut large.stage {
                Stage::Pulling(Pull { transfer, .. }) if via.mover.is_local() => {
                    (true, true, via.mover.read_part(transfer, &mut via.cx.io))
                }
                Stage::Pulling(Pull { transfer, .. }) => {
                    let (mover, mut means) = via.means();
                    (true, mover.step(transfer, &mut Turn::Free, &mut means), transfer.outcome())
                }
                &mut Stage::Pushing(address) => (
                    false,
                    true,
                    via.mover.write_part(address, large.span().as_bytes(), &mut via.cx.io),
                ),
                Stage::Lent => (false, false, None),
                Stage::Returned(reach, _) => (false, false, reach.is_over().then_some(true)),
            };
            work += usize::from(has_worked);
            match outcome {
                Some(true) if matches!(large.stage, Stage::Returned(_, false)) => {
                    self.replies.pass()
                }
                Some(true) => {
                    large.memory.count_served(is_write);
                    via.cx.io.counters.bump(Counter::AccessesServed);
                    self.replies.pass();
                }
                Some(false) => {
                    self.replies.deny((&large.header, None), via.endpoint, &mut via.cx.io)
                }
                None => {}
            }
            self.large.take_if(|_| outcome.is_some());
        }
        work + self.replies.flush(via.endpoint, &mut via.cx.io)
    }

    /// Ends a large access whose region has been closed, or any if the connection `is_over`. This
    /// waits for the device, and for no peer.
    pub fn cancel(&mut self, is_over: bool, via: &mut Via) {
        let Some(Large { stage, header, memory }) =
            self.large.take_if(|it| is_over || it.memory.is_closed())
        else {
            return;
        };
        let (peer, cx) = (via.endpoint.peer, &mut *via.cx);
        let is_denied = matches!(stage, Stage::Pulling(_) | Stage::Pushing(_));
        match &stage {
            Stage::Pulling(_) => cx.reads.stop_reading(peer, &cx.io),
            Stage::Lent => drop(cx.reads.revoke(peer, LARGE_GET, &cx.io)),
            Stage::Returned(..) => self.replies.pass(),
            Stage::Pushing(_) => {}
        }
        drop((stage, memory));
        if is_denied && !is_over {
            cx.io.counters.bump(Counter::AccessesDenied);
            self.replies.deny((&header, Some(DenialReason::Key)), via.endpoint, &mut cx.io);
        }
    }
}
