//! A subscriber's own journal. Each message goes into a ring for the journal's writer before the program has it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::context::Context;
use super::delivery::{Bookmark, Delivery, Subscriber, Taken};
use super::publishers::Publishers;
use crate::base::Cause;
use crate::link::shm::ByteRing;
use crate::multicast::{FrameWriter, JournalGuard, JournalStatus};
use crate::wire::journal::{Frame, Incarnation};

pub struct Recorder {
    pub status: Arc<JournalStatus>,
    /// Until the program's [`Subscriber`] takes it.
    pub(super) guard: Option<JournalGuard>,
    ring: FrameWriter,
    /// What the journal holds, or will: whose feed, and how far.
    name: Option<Arc<str>>,
    next: u64,
    last: Option<Bookmark>,
    /// The publisher that is being recorded.
    current: Incarnation,
    /// The delivery that waits in the subscriber for room in the ring.
    pending: Option<(Taken, Frame)>,
}

impl Recorder {
    pub fn new(
        (status, guard): (Arc<JournalStatus>, JournalGuard),
        ring: ByteRing,
        name: Option<Arc<str>>,
        last: Option<Bookmark>,
    ) -> Self {
        let (ring, next) = (FrameWriter::new(ring), status.written.load(SeqCst));
        let (current, pending) = Default::default();
        Self { status, guard: Some(guard), ring, name, next, last, current, pending }
    }

    #[inline(never)]
    pub(super) fn take(
        &mut self,
        publishers: &mut Publishers,
        cx: &Context,
        to: &mut Subscriber,
    ) -> Taken {
        if let Some(failure) = self.status.failure.get() {
            self.pending = None;
            let why = || format!("is no longer followed: {failure}");
            publishers.streams.iter_mut().for_each(|stream| stream.reject(Cause::Storage, why));
            return publishers.take_in_turn(cx, to);
        }
        let (taken, frame) = match self.pending.take() {
            Some(pending) => pending,
            None => {
                let taken = publishers.take_in_turn(cx, to);
                let Some(frame) = self.frame(taken, publishers, to) else { return taken };
                (taken, frame)
            }
        };
        let name = || self.name.as_deref().unwrap_or_default().as_bytes();
        let is_in = self.ring.put(&frame, if taken == Taken::Message { to.data() } else { name() });
        self.ring.commit();
        if !is_in {
            self.status.ask_for_room();
            self.pending = Some((taken, frame));
            return Taken::Nothing;
        } else if taken == Taken::Message {
            (self.next, self.last) = (frame.sequence.get() + 1, Some(to.bookmark()));
        }
        self.status.wake_if_asleep();
        taken
    }

    /// What is to be recorded of a delivery. A publisher that does not fit the journal is rejected.
    fn frame(
        &mut self,
        taken: Taken,
        publishers: &mut Publishers,
        to: &Subscriber,
    ) -> Option<Frame> {
        let (epoch, next) = match taken.delivery(to)? {
            Delivery::Message { sequence, data, .. } => {
                let origin = (self.current.term, self.current.epoch);
                let live = || Frame::new(Frame::MESSAGE, sequence, data.len(), origin);
                return Some(to.replayed_frame().copied().unwrap_or_else(live));
            }
            Delivery::Joined { epoch, next, .. } => (epoch, next),
            _ => return None,
        };
        let streams = &mut publishers.streams;
        let is_taken = streams
            .iter()
            .any(|it| it.epoch == self.current.epoch && it.epoch != epoch && !it.is_over());
        let stream = streams.iter_mut().find(|stream| stream.epoch == epoch)?;
        if let Some(name) = self.name.as_ref().filter(|&name| *name != stream.name || is_taken) {
            stream.reject(Cause::Refused, || {
                format!("is not recorded, as the journal holds the feed of another, {name}; give it a journal of its own")
            });
        } else if self.last.is_some() && stream.place().last != self.last || next < self.next {
            stream.reject(Cause::Diverged, || {
                "does not carry on from the journal's last message; record it into an empty folder".into()
            });
        }
        (!stream.is_final).then(|| {
            (self.name, self.current) = (Some(stream.name.clone()), stream.incarnation);
            // An empty journal starts there.
            self.next = if self.next == 0 { next } else { self.next };
            Frame::new(Frame::JOINED, next, stream.name.len(), (self.current.term, epoch))
        })
    }

    /// Whether all that the program has had is on disk.
    pub fn is_synced(&self) -> bool {
        self.status.is_synced(self.next)
    }

    pub fn is_settled(&self) -> bool {
        self.status.is_settled(self.next)
    }

    /// Acknowledges what is on disk, and tells of a disk that is full.
    pub(super) fn review(&self, publishers: &mut Publishers, cx: &Context) {
        let synced = self.status.synced.load(Relaxed);
        let limit = match self.pending {
            None if synced >= self.next => u64::MAX,
            _ => synced.max(1),
        };
        publishers.acknowledge(cx, limit);
        while let Some(stall) = self.status.stalls.pop() {
            cx.notice(stall);
        }
    }
}
