//! Reading the ring of a publisher on this host.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::delivery::Subscriber;
use super::stream::Progress;
use crate::base::{Clock, MICROSECOND, Nanos, Pace};
use crate::link::shm::{BroadcastReader, ByteRing, ControlBlock, Read, SlotField};
use crate::multicast::RingStatus;
use crate::multicast::liveness::Liveness;
use crate::wire::group::{Admission, FAR, Point};
use crate::wire::journal::Incarnation;

/// How long a reader goes on looking after it has asked to be woken. The writer has no fence between
/// publishing and looking, so it may have just missed that; its message is visible long before.
const GRACE: Nanos = 20 * MICROSECOND;

/// Makes a ring, and asks a publisher to fill it with a replay. It may block.
pub type OpenReplay = Arc<dyn Fn(Range<u64>) -> Result<ByteRing, String> + Send + Sync>;

/// A publisher on this host that has proved the key.
pub struct LocalPublisher {
    pub incarnation: Incarnation,
    pub open_replay: OpenReplay,
    pub name: Arc<str>,
    pub timeout: Nanos,
    pub ring: BroadcastReader,
    pub control: ControlBlock,
    pub slot: u8,
    pub status: Arc<RingStatus>,
}

pub struct Local {
    pub publisher: LocalPublisher,
    pace: Pace,
    /// Messages read since the ring was last found empty.
    run: usize,
    /// The publisher's heartbeat and our position when last we looked.
    signs: [u64; 2],
    pub heard_at: Nanos,
    asked_at: Nanos,
}

impl Local {
    pub fn new(publisher: LocalPublisher, liveness: &Liveness) -> Self {
        let heard_at = liveness.now();
        Self { publisher, pace: Pace::default(), run: 0, signs: [0; 2], heard_at, asked_at: 0 }
    }

    fn field(&self, field: SlotField) -> &AtomicU64 {
        self.publisher.control.slot(self.publisher.slot, field)
    }

    /// Where to start and the flags of the admission, once the publisher has prepared the slot for `id`.
    pub fn admission(&self, id: u64) -> Option<(Point, u8)> {
        (self.field(SlotField::Owner).load(Acquire) == id).then_some(())?;
        let [position, sequence] =
            [SlotField::Position, SlotField::Sequence].map(|it| self.field(it).load(Acquire));
        let start = Point::checked(position, sequence)?;
        Some((start, self.field(SlotField::Flags).load(Relaxed) as u8))
    }

    #[inline(always)]
    pub fn read(&mut self, at: Point, flag: u64, to: &mut Subscriber, clock: &Clock) -> Read {
        let LocalPublisher { ring, control, slot, .. } = &self.publisher;
        if self.pace.is_resting(|| clock.now()) {
            return Read::Empty;
        }
        let read = ring.read(control, at.position, flag, |len| to.room(len));
        if let Read::Message(stride) = read {
            self.run += 1;
            let next = Point { position: at.position + stride, sequence: at.sequence + 1 };
            control.set_progress(*slot, next);
        } else if self.run != 0
            // A timed message is read again at once, and a rest would hide it.
            && !matches!(read, Read::Corrupt)
            && let run = std::mem::take(&mut self.run)
            && self.pace.cares_about(run)
        {
            self.pace.on_read(run, || false, 0, clock.now());
        }
        read
    }

    /// A rest would pass for the end of what it has written.
    pub fn stop_resting(&mut self) {
        self.pace = Pace::default();
    }

    pub fn resume_point(&self, at: Point) -> Option<Point> {
        let control = &self.publisher.control;
        let [position, sequence] = (control.floor() > at.position).then(|| control.resume())??;
        Point::checked(position, sequence)
    }

    pub fn jump(&self, to: Point) {
        self.publisher.control.set_progress(self.publisher.slot, to);
    }

    pub fn extent(&self) -> (u64, bool) {
        let last = self.publisher.control.last().min(FAR);
        (last, last != 0)
    }

    pub fn report(&self, progress: &Progress) {
        self.field(SlotField::Missed).store(progress.missed, Relaxed);
        self.field(SlotField::Replayed).store(progress.replayed, Relaxed);
        self.field(SlotField::Successor).store(progress.successor.0, Relaxed);
        self.field(SlotField::Unacknowledged).store(progress.unacknowledged.unwrap_or(0), Release);
    }

    pub fn is_evicted(&self) -> bool {
        self.field(SlotField::Flags).load(Relaxed) as u8 & Admission::EVICTED != 0
    }

    /// Gives a sign of life, and looks for one.
    pub fn tick(&mut self, now: Nanos, at: Point, liveness: &Liveness) {
        self.field(SlotField::Heartbeat).store(now, Relaxed);
        let signs = [self.publisher.control.heartbeat(), at.position];
        if std::mem::replace(&mut self.signs, signs) != signs {
            self.heard_at = liveness.now();
        }
    }

    pub fn is_gone(&self) -> bool {
        self.publisher.status.is_gone()
    }

    /// Asks to be woken. Says whether that was long enough ago to sleep on it.
    pub fn request_wakeup(&mut self, now: Nanos) -> bool {
        if self.field(SlotField::Asleep).swap(1, SeqCst) == 0 {
            self.publisher.control.set_sleepers(true);
            self.asked_at = now;
        }
        now >= self.asked_at + GRACE
    }

    pub fn leave(&self) {
        self.field(SlotField::Left).store(1, Release);
    }
}
