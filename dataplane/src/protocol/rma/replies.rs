//! A target's answers, and those that wait for room in the conduit.

use zerocopy::IntoBytes;

use super::DenialReason;
use crate::base::Nanos;
use crate::conduit::Io;
use crate::memory::Span;
use crate::protocol::Endpoint;
use crate::wire::{AccessDenial, AccessHeader, Kind, Record, RecordQueue};

/// Each answer's label counts the requests before its own that were done and needed no bytes.
#[derive(Default)]
pub struct Replies {
    /// Those since the last answer.
    passed: u32,
    waiting: RecordQueue,
    /// The time of the poll in which a count last left at once.
    counted_at: Nanos,
}

impl Replies {
    pub fn is_empty(&self) -> bool {
        self.passed == 0 && self.waiting.is_empty()
    }

    pub fn waiting_bytes(&self) -> usize {
        self.waiting.len()
    }

    pub fn pass(&mut self) {
        self.passed = self.passed.wrapping_add(1);
    }

    /// Has `fill` write a body of `len` bytes now, even if it must leave later.
    #[inline]
    pub fn send(
        &mut self,
        (kind, len): (u8, usize),
        mut fill: impl FnMut(&mut [u8]),
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) {
        let passed = std::mem::take(&mut self.passed);
        if !(self.waiting.is_empty() && endpoint.send_unnumbered(kind, passed, len, &mut fill, io))
        {
            fill(self.waiting.push(kind, passed, len));
        }
    }

    pub fn send_bytes(&mut self, span: Span, endpoint: &mut Endpoint, io: &mut Io) {
        let most = endpoint.conduit.best_len();
        let corked = io.network.corked;
        for start in (0..span.len()).step_by(most) {
            // The last sends them all together.
            io.network.corked = corked || start + most < span.len();
            let len = most.min(span.len() - start);
            self.send((Kind::ACCESS_REPLY, len), |to| span.from(start).read(to), endpoint, io);
        }
    }

    /// With no reason, the origin is to ask again in pieces.
    #[cold]
    pub fn deny(
        &mut self,
        (header, reason): (&AccessHeader, Option<DenialReason>),
        endpoint: &mut Endpoint,
        io: &mut Io,
    ) {
        let reason = reason.map_or(0, |it| it as u8);
        let denial = AccessDenial { key: header.key, offset: header.offset, reason };
        let fill = |to: &mut [u8]| to.copy_from_slice(denial.as_bytes());
        self.send((Kind::ACCESS_DENIAL, size_of::<AccessDenial>()), fill, endpoint, io);
    }

    /// Answers a run of requests. After a poll's first packet the rest wait for its end, to share one answer.
    #[inline(always)]
    pub fn after_requests(&mut self, endpoint: &mut Endpoint, io: &mut Io) {
        if self.passed != 0 && (self.counted_at != io.now || endpoint.conduit.datagram().is_none())
        {
            self.flush(endpoint, io);
            self.counted_at = io.now;
        }
    }

    /// Sends what waits, as far as the conduit takes it. Returns how many records that was.
    #[inline]
    pub fn flush(&mut self, endpoint: &mut Endpoint, io: &mut Io) -> usize {
        let mut count = 0;
        while let Some(Record { header, body }) = self.waiting.front()
            && let fill = (|to: &mut [u8]| to.copy_from_slice(body))
            && endpoint.send_unnumbered(header.kind(), header.label(), body.len(), fill, io)
        {
            self.waiting.pop();
            count += 1;
        }
        if self.passed != 0
            && self.waiting.is_empty()
            && endpoint.send_unnumbered(Kind::ACCESS_REPLY, self.passed, 0, |_| (), io)
        {
            (self.passed, count) = (0, count + 1);
        }
        count
    }

    pub fn trim(&mut self) {
        self.waiting.trim();
    }
}
