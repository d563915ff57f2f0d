//! One access at its origin: how it is done in place, or cut into requests.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::fence;

use zerocopy::IntoBytes;

use super::regions::judge;
use super::{Denial, Remote, Rights, Via};
use crate::conduit::Io;
use crate::memory::{AtomicOp, Atomics, Buffer, Datatype, Mappings, Span};
use crate::protocol::{Context, Endpoint, Operation, SendError};
use crate::wire::{
    ATOMIC_PIECE, AccessHeader, AccessNotification, Drain, GET_PIECE, Kind, Stream, Verb,
    copy_bytes,
};

/// A put of no more than this is one request, however many packets that takes.
const WHOLE_PUT: usize = 16 << 10;

/// What an access does. It comes with a buffer, which gets what is fetched.
#[derive(Clone, Copy)]
pub enum Action<'a> {
    Put(&'a [u8]),
    PutBuffer,
    Get,
    Atomics(Atomics<'a>),
}

impl Action<'_> {
    /// The bytes of the region that it reaches, given those of its buffer.
    #[inline(always)]
    pub fn len(&self, room: usize) -> Result<usize, &'static str> {
        match self {
            Self::Put(bytes) => Ok(bytes.len()),
            Self::PutBuffer | Self::Get => Ok(room),
            Self::Atomics(atomics) => atomics.len(room),
        }
    }

    /// The bytes that it reaches, if they are mapped here and it is allowed. The target is left to say
    /// what is wrong with any other.
    #[inline(always)]
    pub fn in_place<'m>(&self, at: Remote, len: usize, mappings: &'m Mappings) -> Option<Span<'m>> {
        let mapped = mappings.get(at.key).filter(|it| !it.file.is_closed())?;
        let needs = match self {
            Self::Put(_) | Self::PutBuffer => (Rights::WRITE, 1),
            Self::Get => (Rights::READ, 1),
            Self::Atomics(atomics) => (Rights::ATOMIC, atomics.datatype.size()),
        };
        judge((mapped.file.contents(), mapped.rights), (at.offset, len as u64), needs).ok()
    }

    #[inline(always)]
    pub fn perform(&self, span: Span, buffer: &mut Buffer) {
        match self {
            Self::Put(bytes) => span.write(bytes),
            Self::PutBuffer => span.write_from(buffer),
            Self::Get => {
                // A processor lets a load pass earlier stores.
                fence(SeqCst);
                span.read_into(buffer);
            }
            Self::Atomics(atomics) if buffer.len() == 0 => atomics.apply(span, |_, _| ()),
            Self::Atomics(atomics) => atomics.apply(span, |at, old| buffer.write(at, old)),
        }
    }

    /// As [`Self::perform`], for one that fetches.
    #[inline(always)]
    pub fn fetch(&self, span: Span, to: &mut [u8]) {
        match self {
            Self::Atomics(atomics) => atomics.fetch(span, to),
            _ => {
                fence(SeqCst);
                span.read(to);
            }
        }
    }

    /// The most bytes of the region that one request reaches.
    #[inline]
    pub(super) fn piece(&self, len: usize, endpoint: &Endpoint) -> usize {
        match self {
            Self::Put(_) | Self::PutBuffer if len <= WHOLE_PUT => WHOLE_PUT,
            Self::Put(_) | Self::PutBuffer => {
                endpoint.conduit.best_len() - size_of::<AccessHeader>()
            }
            Self::Get => GET_PIECE,
            Self::Atomics(_) => ATOMIC_PIECE,
        }
    }

    /// Whether the target answers with bytes.
    #[inline]
    pub(super) fn fetches(&self, buffer: &Buffer) -> bool {
        matches!(self, Self::Get | Self::Atomics(_)) && buffer.len() != 0
    }

    /// Sends the request for `count` of its `len` bytes from `start` on, unless the conduit is full.
    #[inline(always)]
    pub(super) fn request(
        &self,
        (at, buffer): (Remote, &Buffer),
        [start, count, len]: [usize; 3],
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) -> bool {
        let header = (at, start, len);
        match self {
            Self::Put(bytes) => {
                let fill = |to: &mut [u8]| copy_bytes(to, &bytes[start..start + count]);
                send_request(Verb::PUT.into(), header, (count, fill), endpoint, io)
            }
            Self::PutBuffer => {
                let fill = |to: &mut [u8]| buffer.read(start, to);
                send_request(Verb::PUT.into(), header, (count, fill), endpoint, io)
            }
            Self::Get => {
                send_request(Verb::GET.into(), header, (0, |_: &mut [u8]| ()), endpoint, io)
            }
            Self::Atomics(atomics) => {
                let Atomics { op, datatype, operands, seconds } = atomics.part(start, count);
                let verb = if self.fetches(buffer) { Verb::FETCH_ATOMIC } else { Verb::ATOMIC };
                let label = u32::from_le_bytes([verb, op as u8, datatype as u8, 0]);
                let fill = |to: &mut [u8]| {
                    copy_bytes(to, operands);
                    copy_bytes(&mut to[operands.len()..], seconds);
                };
                send_request(label, header, (operands.len() + seconds.len(), fill), endpoint, io)
            }
        }
    }
}

#[inline(always)]
pub(super) fn send_request(
    label: u32,
    (at, start, len): (Remote, usize, usize),
    (count, fill): (usize, impl FnOnce(&mut [u8])),
    endpoint: &mut Endpoint,
    io: &mut Io,
) -> bool {
    // An offset that would wrap round must stay out of range.
    let (offset, rest) = (at.offset.saturating_add(start as u64), (len - start) as u64);
    let header = AccessHeader { key: at.key.into(), offset: offset.into(), rest: rest.into() };
    let fill = |body: &mut [u8]| {
        let (first, payload) = body.split_at_mut(size_of::<AccessHeader>());
        first.copy_from_slice(header.as_bytes());
        fill(payload);
    };
    endpoint.send_unnumbered(Kind::ACCESS, label, size_of::<AccessHeader>() + count, fill, io)
}

/// Sends the notification that `at` asks for, if any. Unless the access is known to have taken effect,
/// it must directly follow its last request. False if it must wait.
pub(super) fn notify(
    (at, len): (Remote, usize),
    has_taken_effect: bool,
    endpoint: &mut Endpoint,
    cx: &mut Context,
) -> bool {
    let Some((channel, immediate)) = at.notice else { return true };
    let [immediate, key, offset, len] = [immediate, at.key, at.offset, len as u64].map(Into::into);
    let news = AccessNotification { immediate, key, offset, len };
    let kind = if has_taken_effect { Kind::ACTIVE } else { Kind::NOTIFICATION };
    let (record, stream) = ((kind, channel.into(), size_of_val(&news)), Stream::of(channel));
    let fill = |to: &mut [u8]| to.copy_from_slice(news.as_bytes());
    // It was admitted, so a pause since then must not hold up the accesses behind it.
    endpoint.send(record, fill, (stream, false), cx).is_ok()
}

/// Whether the peer takes another access, and the notification that `at` asks for.
#[inline]
pub(super) fn admit(at: Remote, via: &Via) -> Result<(), SendError> {
    match at.notice {
        Some((channel, _)) => via.endpoint.admit(Stream::of(channel), false, via.cx).map(drop),
        None if via.endpoint.conduit.peer_signals().drain == Drain::Leaving => {
            Err(via.endpoint.left().into())
        }
        None => Ok(()),
    }
}

/// An [`Action`] that borrows nothing.
pub(super) enum Kept {
    Put,
    Get,
    /// The operands, and the masks or expected values after them.
    Atomics(AtomicOp, Datatype, Vec<u8>),
    /// It only waits for the accesses before it.
    Flush,
}

impl Kept {
    pub fn action(&self) -> Option<Action<'_>> {
        Some(match *self {
            Self::Put => Action::PutBuffer,
            Self::Get => Action::Get,
            Self::Atomics(op, datatype, ref both) => {
                let (operands, seconds) =
                    both.split_at(both.len() - op.operand_lens(both.len() / 2).1);
                Action::Atomics(Atomics::new(op, datatype, operands, seconds))
            }
            Self::Flush => return None,
        })
    }
}

/// An access that has a completion to give, or something yet to send.
pub(super) struct Access {
    pub at: Remote,
    pub kept: Kept,
    /// A large get takes the buffer away for a while.
    pub buffer: Buffer,
    pub is_lent: bool,
    pub operation: Option<Operation>,
    pub len: usize,
    /// The bytes that have been asked for, and that have been fetched or denied.
    pub asked: usize,
    pub answered: usize,
    /// The numbers of its requests so far.
    pub requests: std::ops::Range<u64>,
    /// Whether its last request has left, or it needs none.
    pub is_sent: bool,
    pub has_taken_effect: bool,
    /// Whether it must go in pieces, however large it is.
    pub is_indirect: bool,
    pub denial: Option<Denial>,
    /// The bytes that were copied for it.
    pub copied: usize,
}

impl Access {
    /// Unless it `is_sent`, this copies what `action` borrows.
    #[inline(always)]
    pub fn new(
        (at, action, len): (Remote, Option<Action>, usize),
        mut buffer: Buffer,
        operation: Option<Operation>,
        is_sent: bool,
    ) -> Self {
        let mut copied = 0;
        let mut copy = |parts: &[&[u8]]| {
            let copy = if is_sent { Vec::new() } else { parts.concat() };
            copied = copy.len();
            copy
        };
        let kept = match action {
            Some(Action::Put(bytes)) => {
                buffer = copy(&[bytes]).into();
                Kept::Put
            }
            Some(Action::PutBuffer) => Kept::Put,
            Some(Action::Get) => Kept::Get,
            Some(Action::Atomics(it)) => {
                Kept::Atomics(it.op, it.datatype, copy(&[it.operands, it.seconds]))
            }
            None => Kept::Flush,
        };
        let (answered, requests, has_taken_effect, is_indirect, denial) = Default::default();
        let asked = if is_sent { len } else { 0 };
        Self {
            at,
            kept,
            is_lent: buffer.is_lent(),
            buffer,
            operation,
            len,
            asked,
            answered,
            requests,
            is_sent,
            has_taken_effect,
            is_indirect,
            denial,
            copied,
        }
    }

    pub fn has_more_to_ask(&self) -> bool {
        !(self.is_sent || self.denial.is_some() || matches!(self.kept, Kept::Flush))
    }

    /// Whether it does more than look.
    pub fn is_change(&self) -> bool {
        self.at.notice.is_some()
            || !matches!(self.kept, Kept::Get | Kept::Flush | Kept::Atomics(AtomicOp::Load, ..))
    }

    /// The bytes that its oldest unanswered request is yet to fetch.
    pub fn awaited(&self) -> usize {
        let piece = match self.kept {
            Kept::Get => GET_PIECE,
            Kept::Atomics(..) if self.buffer.len() != 0 => ATOMIC_PIECE,
            _ => return 0,
        };
        (piece - self.answered % piece).min(self.asked - self.answered)
    }
}
