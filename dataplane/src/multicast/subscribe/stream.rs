//! One publisher's messages on their way to the program, with the notifications that belong between them.

use std::sync::Arc;

use super::context::Context;
use super::delivery::{Notification, Subscriber, Taken};
use super::local::Local;
use super::remote::Remote;
use crate::base::{Cause, Clock, Counter, Counters, Failure, Nanos, new_failure};
use crate::link::shm::Read;
use crate::wire::group::Point;

/// Messages before the start that one call passes over.
const MOST_SKIPPED: usize = 4096;

pub enum Source {
    Local(Local),
    Remote(Box<Remote>),
}

impl Source {
    pub fn epoch(&self) -> u64 {
        match self {
            Self::Local(local) => local.publisher.epoch,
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
    fn read(&mut self, at: Point, to: &mut Subscriber, clock: &Clock) -> Read {
        match self {
            Self::Local(local) => local.read(at, to, clock),
            Self::Remote(remote) => remote.reception.read(at, to),
        }
    }

    /// Where to go on, if what comes at `at` is gone for good.
    fn resume_point(&mut self, at: Point) -> Option<Point> {
        let is_later = |it: &Point| it.position > at.position && it.sequence > at.sequence;
        match self {
            Self::Local(local) => {
                local.resume_point(at).filter(is_later).inspect(|&to| local.jump(to))
            }
            Self::Remote(remote) => {
                let reception = &mut remote.reception;
                reception.resume_point().filter(is_later).inspect(|&to| reception.jump(to))
            }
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// It is yet to be announced, after the earlier publisher of its name if that one is silent.
    Waiting {
        restarted: bool,
    },
    Announcing {
        restarted: bool,
    },
    /// The publisher has not reached the start. That is yet to be told, or has been.
    Refusing,
    Refused,
    /// Each message is simply the next.
    Steady,
    /// A gap, the start or the end may come next.
    Checking,
    Failed,
    Ended,
}

pub struct Stream {
    pub source: Source,
    pub epoch: u64,
    pub at: Point,
    pub phase: Phase,
    /// The first sequence number that the program has had no word of. Not kept while steady.
    wanted: u64,
    /// Whether the publisher had not reached that when it admitted us, until that is told.
    pub is_ahead: bool,
    pub missed: u64,
    pub name: Arc<str>,
    /// Why nothing more will come, once what has come is taken.
    failure: Option<Failure>,
    /// Since when another publisher has had the same name.
    pub replaced_at: Option<Nanos>,
}

impl Stream {
    pub fn new(source: Source, name: Arc<str>, at: Point, wanted: u64, restarted: bool) -> Self {
        let (epoch, phase) = (source.epoch(), Phase::Waiting { restarted });
        let (is_ahead, missed, failure, replaced_at) = Default::default();
        Self { source, epoch, at, phase, wanted, is_ahead, missed, name, failure, replaced_at }
    }

    pub fn next(&self) -> u64 {
        if self.phase == Phase::Steady { self.at.sequence } else { self.wanted }
    }

    pub fn acknowledge(&mut self, cx: &Context) {
        match &mut self.source {
            Source::Local(local) => local.acknowledge(self.at.sequence),
            Source::Remote(remote) => remote.acknowledge(cx, self.at),
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Failed | Phase::Ended)
    }

    pub fn is_corrupt(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.cause() == Cause::Protocol)
    }

    fn leave_steady(&mut self) {
        if self.phase == Phase::Steady {
            (self.wanted, self.phase) = (self.at.sequence, Phase::Checking);
        }
    }

    pub fn fail(&mut self, cause: Cause, why: impl FnOnce() -> String) {
        if self.failure.is_none() {
            self.failure = Some(new_failure(cause, format!("publisher {} {}", self.name, why())));
            self.leave_steady();
        }
    }

    /// The publisher has been heard, whatever was thought of it.
    pub fn revive(&mut self) {
        if !self.is_corrupt() && self.failure.take().is_some() && self.phase == Phase::Failed {
            self.phase = Phase::Announcing { restarted: false };
        }
    }

    #[inline(always)]
    pub fn take(&mut self, to: &mut Subscriber, clock: &Clock, counters: &Counters) -> Taken {
        if self.phase == Phase::Steady {
            match self.source.read(self.at, to, clock) {
                Read::Message(stride) => return self.deliver(stride, to, counters),
                Read::Empty => return Taken::Nothing,
                Read::Halted | Read::Corrupt => {}
            }
        }
        self.take_slowly(to, clock, counters)
    }

    #[inline(always)]
    fn step(&mut self, stride: u64) {
        self.at = Point { position: self.at.position + stride, sequence: self.at.sequence + 1 };
    }

    #[inline(always)]
    fn deliver(&mut self, stride: u64, to: &mut Subscriber, counters: &Counters) -> Taken {
        (to.epoch, to.sequence) = (self.epoch, self.at.sequence);
        self.step(stride);
        counters.bump(Counter::GroupMessagesReceived);
        Taken::Message
    }

    #[cold]
    #[inline(never)]
    fn take_slowly(&mut self, to: &mut Subscriber, clock: &Clock, counters: &Counters) -> Taken {
        self.leave_steady();
        match self.phase {
            Phase::Checking | Phase::Refused => {}
            Phase::Announcing { restarted } => {
                return self.announce(to, restarted);
            }
            Phase::Refusing => {
                self.phase = Phase::Refused;
                return self.tell(to, self.refusal("has not reached", self.at.sequence));
            }
            _ => return Taken::Nothing,
        }
        for _ in 0..MOST_SKIPPED {
            let reached = || self.at.sequence.max(self.source.extent().0);
            if self.phase == Phase::Refused && reached() >= self.wanted {
                return self.announce(to, false);
            } else if self.at.sequence > self.wanted {
                return self.tell_gap(to, self.at.sequence, counters);
            }
            if let (Some(_), Source::Local(local)) = (&self.failure, &mut self.source) {
                // Its ring goes on, but no longer for us.
                if local.publisher.status.is_refused() {
                    return self.conclude(to, counters);
                }
                local.stop_resting();
            }
            let is_due = self.at.sequence == self.wanted;
            match self.source.read(self.at, to, clock) {
                Read::Message(stride) if is_due => {
                    self.wanted += 1;
                    if self.failure.is_none() {
                        self.phase = Phase::Steady;
                    }
                    return self.deliver(stride, to, counters);
                }
                Read::Message(stride) => self.step(stride),
                Read::Corrupt => {
                    self.failure = None;
                    self.fail(Cause::Protocol, || "wrote what is no message; restart it".into());
                    return self.conclude(to, counters);
                }
                Read::Empty | Read::Halted => match self.source.resume_point(self.at) {
                    Some(resume) => self.at = resume,
                    None => return self.conclude(to, counters),
                },
            }
        }
        Taken::Nothing
    }

    /// There is no next message. Tells why, if there never will be.
    fn conclude(&mut self, to: &mut Subscriber, counters: &Counters) -> Taken {
        let (extent, has_ended) = self.source.extent();
        // Even what is only passed over must be read, or the publisher would wait for that for ever.
        let covered = if self.failure.is_some() { self.wanted } else { self.at.sequence };
        let is_refused = self.phase == Phase::Refused;
        let (phase, notification) = match &self.failure {
            // It has got there since the last look, which the next call tells.
            _ if is_refused && extent >= self.wanted && !self.is_corrupt() => {
                return Taken::Nothing;
            }
            Some(_) if !is_refused && extent > self.wanted => {
                return self.tell_gap(to, extent, counters);
            }
            _ if has_ended && extent <= covered && extent < self.wanted => {
                (Phase::Ended, self.refusal("has ended before", extent))
            }
            _ if has_ended && extent <= covered => (Phase::Ended, Notification::Ended),
            Some(failure) => (Phase::Failed, Notification::Failed(failure.clone())),
            None => {
                if self.at.sequence == self.wanted {
                    self.phase = Phase::Steady;
                }
                return Taken::Nothing;
            }
        };
        self.phase = phase;
        if is_refused { Taken::Nothing } else { self.tell(to, notification) }
    }

    fn announce(&mut self, to: &mut Subscriber, restarted: bool) -> Taken {
        self.phase =
            if std::mem::take(&mut self.is_ahead) { Phase::Refusing } else { Phase::Checking };
        self.tell(to, Notification::Joined { next: self.wanted, restarted })
    }

    fn refusal(&self, what: &str, next: u64) -> Notification {
        let text = format!(
            "publisher {} {what} message {}: its next is {next}. If it was started anew, its \
             numbers began again at 1; start from its oldest message",
            self.name, self.wanted
        );
        Notification::Failed(new_failure(Cause::Refused, text))
    }

    fn tell_gap(&mut self, to: &mut Subscriber, until: u64, counters: &Counters) -> Taken {
        let missed = std::mem::replace(&mut self.wanted, until)..until;
        self.missed += missed.end - missed.start;
        if let Source::Local(local) = &self.source {
            local.set_missed(self.missed);
        }
        counters.bump(Counter::GroupGaps);
        counters.add(Counter::GroupMessagesMissed, missed.end - missed.start);
        self.tell(to, Notification::Gap(missed))
    }

    fn tell(&self, to: &mut Subscriber, notification: Notification) -> Taken {
        to.tell(self.epoch, &self.name, notification)
    }
}
