//! A message on its way out, active or tagged, and the choice between sending it eagerly and by
//! rendezvous.

use zerocopy::{FromZeros, IntoBytes};

use super::rendezvous::RendezvousSends;
use super::tagged::INLINE;
use super::{Context, Endpoint, Envelope, Operation, Rejected, SendError, Unsent, unsent};
use crate::base::TimeSource;
use crate::conduit::Io;
use crate::memory::{Buffer, SharedBuffer};
use crate::wire::{Kind, Stream, TagHeader, copy_bytes};

#[derive(Clone, Copy)]
pub struct Outgoing {
    pub stream: Stream,
    pub(super) label: u32,
    pub(super) tags: TagHeader,
    /// The kind of its eager record, and how many bytes from the end of `tags` precede the data there.
    kind: u8,
    prefix: u8,
    pub(super) is_synchronous: bool,
    /// Whether a handler sends it.
    pub is_reply: bool,
}

impl Outgoing {
    #[inline]
    pub fn active(channel: u8, is_reply: bool) -> Self {
        let (stream, label, tags) = (Stream::of(channel), channel.into(), TagHeader::new_zeroed());
        Self { stream, label, tags, kind: Kind::ACTIVE, prefix: 0, is_synchronous: false, is_reply }
    }

    pub fn timed(channel: u8, clock: TimeSource, is_reply: bool) -> Self {
        let tags = TagHeader { tag: 0.into(), immediate: clock.now_ns().into() };
        let (label, kind) = (clock.label(channel), Kind::TIMED_ACTIVE);
        Self { label, tags, kind, prefix: 8, ..Self::active(channel, is_reply) }
    }

    #[inline]
    pub fn tagged(envelope: Envelope, is_reply: bool) -> Self {
        let Envelope { context: label, tag, immediate, synchronous: is_synchronous } = envelope;
        let (tags, kind) =
            (TagHeader { tag: tag.into(), immediate: immediate.into() }, Kind::TAGGED);
        Self { stream: Stream::TAGGED, label, tags, kind, prefix: 16, is_synchronous, is_reply }
    }

    /// As [`Self::send_copy`], for a small message that can share a packet with earlier ones.
    #[inline(always)]
    pub fn try_pack(
        &self,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) -> Option<u64> {
        (len <= io.limits.eager_limit && !self.is_synchronous).then_some(())?;
        let body =
            endpoint.conduit.try_pack(self.kind, self.label, usize::from(self.prefix) + len, io)?;
        self.write(body, fill);
        endpoint.sent += 1;
        Some(endpoint.sent)
    }

    #[inline(always)]
    fn write(&self, body: &mut [u8], fill: &mut dyn FnMut(&mut [u8])) {
        let (prefix, data) = body.split_at_mut(self.prefix.into());
        if !prefix.is_empty() {
            copy_bytes(prefix, &self.tags.as_bytes()[size_of::<TagHeader>() - prefix.len()..]);
        }
        fill(data);
    }

    /// Sends `len` bytes that `fill` writes, and returns the message's number.
    pub fn send_copy(
        &self,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
        endpoint: &mut Endpoint,
        sends: &mut RendezvousSends,
        cx: &mut Context,
    ) -> Result<u64, SendError> {
        if self.is_eager(len, endpoint, cx)? {
            self.send_eagerly(len, fill, endpoint, cx)
        } else {
            sends.send_copy(self, len, fill, endpoint, cx)
        }
    }

    /// Sends `buffer` itself, so that a large message is not copied first.
    pub fn post(
        &self,
        buffer: Buffer,
        endpoint: &mut Endpoint,
        sends: &mut RendezvousSends,
        cx: &mut Context,
    ) -> Result<Operation, Rejected> {
        let sent = match self.is_eager(buffer.len(), endpoint, cx) {
            Ok(_) if !cx.operations.has_room() => Err(cx.busy()),
            Ok(false) => return sends.post(self, buffer, endpoint, cx),
            Ok(true) => self.send_eagerly(buffer.len(), &mut |to| buffer.read(0, to), endpoint, cx),
            Err(error) => Err(error),
        };
        match sent {
            Ok(_) => Ok(cx.operations.sent(buffer)),
            Err(error) => Err(error.rejecting(buffer)),
        }
    }

    /// Sends a buffer of a pool that the peer has not mapped.
    pub fn send_shared(
        &self,
        buffer: SharedBuffer,
        endpoint: &mut Endpoint,
        sends: &mut RendezvousSends,
        cx: &mut Context,
    ) -> Result<u64, Unsent> {
        let sent = match self.is_eager(buffer.len(), endpoint, cx) {
            Ok(false) => return sends.send_shared(self, buffer, endpoint, cx),
            Ok(true) => {
                self.send_eagerly(buffer.len(), &mut |to| copy_bytes(to, &buffer), endpoint, cx)
            }
            Err(error) => Err(error),
        };
        sent.map_err(|error| unsent(error, buffer))
    }

    fn is_eager(&self, len: usize, endpoint: &Endpoint, cx: &Context) -> Result<bool, SendError> {
        let (is_small, limit) = (len <= cx.io.limits.eager_limit, cx.io.limits.max_message);
        if self.stream != Stream::TAGGED && len > limit && !is_small {
            return Err(SendError::TooLarge { size: len, limit });
        }
        let signals = endpoint.admit(self.stream, self.is_reply, cx)?;
        Ok(match self.stream {
            Stream::TAGGED if self.is_synchronous => false,
            Stream::TAGGED => len <= INLINE || is_small && !signals.headers_only,
            _ => is_small,
        })
    }

    fn send_eagerly(
        &self,
        len: usize,
        fill: &mut dyn FnMut(&mut [u8]),
        endpoint: &mut Endpoint,
        cx: &mut Context,
    ) -> Result<u64, SendError> {
        let record = (self.kind, self.label, usize::from(self.prefix) + len);
        endpoint.send(record, |body| self.write(body, fill), (self.stream, self.is_reply), cx)
    }
}
