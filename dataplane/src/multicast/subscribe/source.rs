//! Where a publisher's live messages come from: its ring, or the network.

use super::context::Context;
use super::delivery::Subscriber;
use super::local::Local;
use super::remote::Remote;
use super::stream::Progress;
use crate::base::{Clock, Stamp, Timing};
use crate::link::shm::Read;
use crate::wire::group::{Entry, Point};
use crate::wire::journal::Incarnation;

#[allow(clippy::large_enum_variant, reason = "a ring is read without following a pointer")]
pub enum Source {
    Local(Local),
    Remote(Box<Remote>),
}

impl Source {
    pub fn epoch(&self) -> u64 {
        match self {
            Self::Local(local) => local.publisher.incarnation.epoch,
            Self::Remote(remote) => remote.epoch,
        }
    }

    pub fn remote(&mut self) -> Option<&mut Remote> {
        if let Self::Remote(remote) = self { Some(remote) } else { None }
    }

    /// Whether the two ends no longer have a key in common.
    pub fn is_refused(&self) -> bool {
        match self {
            Self::Local(local) => local.publisher.status.is_refused(),
            Self::Remote(remote) => remote.trust.is_refused,
        }
    }

    #[inline(always)]
    pub fn read(&mut self, at: Point, to: &mut Subscriber, clock: &Clock) -> Read {
        self.read_as(at, 0, to, clock)
    }

    #[inline(always)]
    fn read_as(&mut self, at: Point, flag: u64, to: &mut Subscriber, clock: &Clock) -> Read {
        match self {
            Self::Local(local) => local.read(at, flag, to, clock),
            Self::Remote(remote) => remote.reception.read(at, flag, to),
        }
    }

    /// As [`Self::read`], which takes a timed message for corrupt.
    pub fn read_any(&mut self, at: Point, to: &mut Subscriber, clock: &Clock) -> Read {
        let read = self.read(at, to, clock);
        let Read::Corrupt = read else { return read };
        let read = self.read_as(at, Entry::TIMED, to, clock);
        let Read::Message(stride) = read else { return read };
        let Some(sent) = to.take_time().map(Stamp::from_bits) else { return Read::Corrupt };
        let arrived = match self {
            Self::Local(_) => Some(sent),
            Self::Remote(remote) => remote.reception.arrivals.whole_at(at.position + stride),
        };
        let timing = Timing::new(sent.clock(), sent.on(sent.clock()), arrived);
        to.timed = Some((self.epoch(), at.sequence, timing));
        read
    }

    /// Where to go on, if what comes at `at` is gone for good.
    pub fn resume_point(&self, at: Point) -> Option<Point> {
        let point = match self {
            Self::Local(local) => local.resume_point(at),
            Self::Remote(remote) => remote.reception.resume_point(),
        };
        point.filter(|it| it.position > at.position && it.sequence > at.sequence)
    }

    pub fn jump(&mut self, to: Point) {
        match self {
            Self::Local(local) => local.jump(to),
            Self::Remote(remote) => remote.reception.jump(to),
        }
    }

    pub fn report(&mut self, cx: &Context, at: Point, progress: Progress) {
        match self {
            Self::Local(local) => local.report(&progress),
            Self::Remote(remote) => remote.set_progress(cx, at, progress),
        }
    }

    /// Tells a publisher that may have admitted us that we have gone.
    pub fn leave(&self, cx: &mut Context, at: Point) {
        match self {
            Self::Local(local) if local.admission(cx.id).is_some() => local.leave(),
            Self::Remote(remote) if remote.trust.incarnation.epoch != 0 => remote.leave(cx, at),
            _ => {}
        }
    }

    /// That of one on the network is known from its certificate on.
    pub fn incarnation(&self) -> Incarnation {
        match self {
            Self::Local(local) => local.publisher.incarnation,
            Self::Remote(remote) => remote.trust.incarnation,
        }
    }

    /// The oldest message in its journal, or zero if it has none.
    pub fn oldest(&self) -> u64 {
        match self {
            Self::Local(local) => local.publisher.control.oldest(),
            Self::Remote(remote) => remote.reception.beacon.oldest.get(),
        }
    }

    /// The sequence number after the last that is known of, and whether the publisher has ended there.
    pub fn extent(&self) -> (u64, bool) {
        match self {
            Self::Local(local) => local.extent(),
            Self::Remote(remote) => remote.reception.extent(),
        }
    }
}
