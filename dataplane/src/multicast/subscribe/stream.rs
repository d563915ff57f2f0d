//! One publisher's messages on their way to the program, with the notifications that belong between them.
//!
//! Where the live messages start beyond the one that is wanted, there is a gap. If the publisher has a
//! journal, a replay fills it, while the live messages wait. They may be overrun meanwhile, which makes
//! another gap and another replay, until the program has caught up.

use std::sync::Arc;

use super::context::Context;
use super::delivery::{Bookmark, Notification, Subscriber, Taken};
use super::replay::{Replay, Replayed};
use super::source::Source;
use crate::base::{Cause, Counter, Counters, Failure, Nanos, new_failure};
use crate::link::shm::Read;
use crate::wire::group::Point;
use crate::wire::journal::{Incarnation, Term};

/// Messages before the start that one call passes over.
const MOST_SKIPPED: usize = 4096;
/// Replayed messages from one word to the publisher to the next.
const REPORT_EVERY: u64 = 64;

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

/// What a publisher is told of the program, beside its place among the live messages.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Progress {
    /// The first message that it is not done with, if that comes before its place.
    pub unacknowledged: Option<u64>,
    pub missed: u64,
    pub replayed: u64,
    pub successor: Term,
}

/// How far the program has come with the publishers of one name.
#[derive(Clone, Copy)]
pub struct Place {
    pub next: u64,
    pub last: Option<Bookmark>,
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
    /// The last message that it has had, from this publisher or an earlier one. Not kept while steady.
    last: Option<Bookmark>,
    /// Whether the publisher has yet to show that it has that very message.
    is_in_doubt: bool,
    pub replay: Option<Box<Replay>>,
    /// Its `unacknowledged` is the program's own word.
    progress: Progress,
    pub incarnation: Incarnation,
    /// Whether the failure stands, whatever is heard of the publisher.
    pub is_final: bool,
    pub name: Arc<str>,
    /// Why nothing more will come, once what has come is taken.
    failure: Option<Failure>,
    /// Since when another publisher has had the same name.
    pub replaced_at: Option<Nanos>,
}

impl Stream {
    pub fn new(
        cx: &Context,
        source: Source,
        name: Arc<str>,
        at: Point,
        place: Place,
        restarted: bool,
    ) -> Self {
        let (epoch, incarnation) = (source.epoch(), source.incarnation());
        let earlier = place.last.filter(|last| last.origin != epoch);
        let mut stream = Self {
            source,
            epoch,
            at,
            phase: Phase::Waiting { restarted },
            wanted: place.next,
            is_ahead: false,
            last: place.last,
            is_in_doubt: earlier.is_some(),
            replay: None,
            progress: Progress::default(),
            incarnation,
            is_final: false,
            name,
            failure: None,
            replaced_at: None,
        };
        if let Some(last) =
            earlier.filter(|it| it.sequence >= incarnation.first || !incarnation.has_journal())
        {
            stream.diverge(last.sequence, incarnation.first.min(last.sequence));
        }
        stream.report(cx);
        stream
    }

    pub fn place(&self) -> Place {
        match self.phase {
            Phase::Steady if self.at.sequence > self.wanted => {
                let last = Bookmark { sequence: self.at.sequence - 1, origin: self.epoch };
                Place { next: self.at.sequence, last: Some(last) }
            }
            _ => Place { next: self.wanted, last: self.last },
        }
    }

    /// The program is done with all that it has had before `limit`.
    pub fn acknowledge(&mut self, cx: &Context, limit: u64) {
        self.progress.unacknowledged = Some(self.owed().unwrap_or(self.at.sequence).min(limit));
        self.report(cx);
    }

    /// The first message that is to come by replay, if any is.
    fn owed(&self) -> Option<u64> {
        let is_behind =
            self.phase != Phase::Steady && (self.wanted < self.at.sequence || self.is_in_doubt);
        let first =
            self.last.filter(|_| self.is_in_doubt).map_or(self.wanted, |last| last.sequence);
        (is_behind && self.incarnation.has_journal() && !self.is_final).then_some(first.max(1))
    }

    fn report(&mut self, cx: &Context) {
        let unacknowledged = self.progress.unacknowledged.into_iter().chain(self.owed()).min();
        self.source.report(cx, self.at, Progress { unacknowledged, ..self.progress });
    }

    pub fn replayed(&self) -> u64 {
        self.progress.replayed
    }

    pub fn is_over(&self) -> bool {
        matches!(self.phase, Phase::Failed | Phase::Ended)
    }

    pub fn is_superseded(&self) -> bool {
        self.progress.successor != Term::NONE
    }

    pub fn is_corrupt(&self) -> bool {
        self.failure.as_ref().is_some_and(|failure| failure.cause() == Cause::Protocol)
    }

    fn leave_steady(&mut self) {
        if self.phase == Phase::Steady {
            Place { next: self.wanted, last: self.last } = self.place();
            self.phase = Phase::Checking;
        }
    }

    pub fn fail(&mut self, cause: Cause, why: impl FnOnce() -> String) {
        if self.failure.is_none() {
            self.failure = Some(new_failure(cause, format!("publisher {} {}", self.name, why())));
            self.leave_steady();
        }
    }

    /// Gives the program nothing more of the publisher, not even what has arrived.
    pub fn reject(&mut self, cause: Cause, why: impl FnOnce() -> String) {
        if !std::mem::replace(&mut self.is_final, true) {
            self.failure = None;
            self.fail(cause, why);
        }
    }

    pub fn supersede(&mut self, cx: &Context, by: Term) {
        self.reject(Cause::Superseded, || {
            format!("is superseded by a later one, in term {}", by.number())
        });
        // The program need not hear of one that it has never heard of.
        if matches!(self.phase, Phase::Waiting { .. } | Phase::Announcing { .. }) {
            self.phase = Phase::Failed;
        }
        self.progress.successor = by;
        self.report(cx);
    }

    /// The program has had the message `last`, and the publisher has another from `differs` on at the latest.
    fn diverge(&mut self, last: u64, differs: u64) {
        self.reject(Cause::Diverged, || {
            format!(
                "does not have messages {differs} to {last} as this subscriber got them, and may use their \
                 numbers for others; build the state anew, from a snapshot or from its oldest message"
            )
        });
    }

    /// The publisher has been heard, whatever was thought of it.
    pub fn revive(&mut self) {
        if !self.is_final && self.failure.take().is_some() && self.phase == Phase::Failed {
            self.phase = Phase::Announcing { restarted: false };
        }
    }

    #[inline(always)]
    pub fn take(&mut self, to: &mut Subscriber, cx: &Context) -> Taken {
        if self.phase == Phase::Steady {
            match self.source.read(self.at, to, &cx.clock) {
                Read::Message(stride) => return self.deliver(stride, to, &cx.feeds.counters),
                Read::Empty => return Taken::Nothing,
                Read::Halted | Read::Corrupt => {}
            }
        }
        self.take_slowly(to, cx)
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
    fn take_slowly(&mut self, to: &mut Subscriber, cx: &Context) -> Taken {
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
            if self.is_final && !self.is_corrupt() {
                return self.tell_failure(to);
            } else if self.phase == Phase::Refused && reached() >= self.wanted {
                return self.announce(to, false);
            } else if let Some(first) = self.owed() {
                let Some(taken) = self.take_replayed(first, to, cx) else { continue };
                return taken;
            } else if self.at.sequence > self.wanted {
                return self.tell_gap(to, self.at.sequence, cx);
            }
            if let (Some(_), Source::Local(local)) = (&self.failure, &mut self.source) {
                // Its ring goes on, but no longer for us.
                if local.publisher.status.is_refused() {
                    return self.conclude(to, cx);
                }
                local.stop_resting();
            }
            let is_due = self.at.sequence == self.wanted;
            match self.source.read_any(self.at, to, &cx.clock) {
                Read::Message(stride) if is_due => {
                    self.last = Some(Bookmark { sequence: self.wanted, origin: self.epoch });
                    self.wanted += 1;
                    if self.failure.is_none() {
                        self.phase = Phase::Steady;
                    }
                    return self.deliver(stride, to, &cx.feeds.counters);
                }
                Read::Message(stride) => self.step(stride),
                Read::Corrupt => {
                    self.reject(Cause::Protocol, || "wrote what is no message; restart it".into());
                    return self.conclude(to, cx);
                }
                Read::Empty | Read::Halted => match self.source.resume_point(self.at) {
                    Some(resume) => {
                        self.at = resume;
                        // First, or the publisher could take the jump for progress.
                        self.report(cx);
                        self.source.jump(resume);
                    }
                    None => return self.conclude(to, cx),
                },
            }
        }
        Taken::Nothing
    }

    /// Takes a step in the replay from `first` on. Gives nothing if another step is to follow at once.
    #[inline]
    fn take_replayed(&mut self, first: u64, to: &mut Subscriber, cx: &Context) -> Option<Taken> {
        let is_alive = self.failure.is_none();
        if self.replay.is_none() && is_alive {
            self.replay = Some(Replay::open(cx, &self.source, first..self.at.sequence, 0));
        }
        let is_readable = !self.source.is_refused();
        let replay = self.replay.as_mut().filter(|_| is_readable);
        let taken = match replay.map_or(Replayed::Empty, |replay| replay.read(to)) {
            Replayed::Message(frame) => {
                let (sequence, origin) = (frame.sequence.get(), frame.epoch.get());
                if std::mem::take(&mut self.is_in_doubt)
                    && self.last != Some(Bookmark { sequence, origin })
                {
                    self.diverge(sequence, sequence);
                }
                (sequence == self.wanted).then(|| {
                    (to.epoch, to.sequence, to.replayed) =
                        (self.epoch, sequence, (self.epoch, frame));
                    (self.wanted, self.last) = (sequence + 1, Some(Bookmark { sequence, origin }));
                    self.progress.replayed += 1;
                    cx.feeds.counters.bump(Counter::GroupMessagesReceived);
                    cx.feeds.counters.bump(Counter::GroupMessagesReplayed);
                    Taken::Message
                })
            }
            Replayed::Gap(until) => {
                self.is_in_doubt = false;
                (until > self.wanted).then(|| self.tell_gap(to, until, cx))
            }
            Replayed::Corrupt => {
                self.reject(Cause::Protocol, || "replayed what is no message; restart it".into());
                return Some(self.tell_failure(to));
            }
            Replayed::Empty if is_alive => {
                if let Some(renewed) =
                    self.replay.as_mut().and_then(|it| it.renewed(cx, &self.source))
                {
                    cx.discard(self.replay.replace(renewed));
                }
                return Some(Taken::Nothing);
            }
            Replayed::Empty => {
                self.replay.take().into_iter().for_each(|replay| cx.discard(replay));
                // Unless it has ended, a successor may yet have them.
                return Some(match self.source.extent().1 && !self.is_in_doubt {
                    true => self.tell_gap(to, self.at.sequence, cx),
                    false => self.tell_failure(to),
                });
            }
        };
        let is_owed = self.owed().is_some();
        if let Some(replay) = self.replay.take_if(|replay| !is_owed || replay.is_done()) {
            cx.discard(replay);
        }
        if !is_owed || self.wanted.is_multiple_of(REPORT_EVERY) {
            self.report(cx);
        }
        taken
    }

    fn tell_failure(&mut self, to: &mut Subscriber) -> Taken {
        let is_told = std::mem::replace(&mut self.phase, Phase::Failed) == Phase::Refused;
        let failure = self.failure.clone().filter(|_| !is_told);
        failure.map_or(Taken::Nothing, |failure| self.tell(to, Notification::Failed(failure)))
    }

    /// There is no next message. Tells why, if there never will be.
    fn conclude(&mut self, to: &mut Subscriber, cx: &Context) -> Taken {
        let (extent, has_ended) = self.source.extent();
        // Even what is only passed over must be read, or the publisher would wait for that for ever.
        let covered = if self.failure.is_some() { self.wanted } else { self.at.sequence };
        let is_refused = self.phase == Phase::Refused;
        // What a journal has may yet come, from a successor.
        let is_lost = has_ended || !self.incarnation.has_journal();
        let (phase, notification) = match &self.failure {
            // It has got there since the last look, which the next call tells.
            _ if is_refused && extent >= self.wanted && !self.is_corrupt() => {
                return Taken::Nothing;
            }
            Some(_) if !is_refused && is_lost && extent > self.wanted => {
                return self.tell_gap(to, extent, cx);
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
        let term = self.incarnation.term.number();
        self.tell(to, Notification::Joined { next: self.wanted, restarted, term })
    }

    fn refusal(&self, what: &str, next: u64) -> Notification {
        let text = format!(
            "publisher {} {what} message {}: its next is {next}. If it was started anew, its \
             numbers began again at 1; start from its oldest message",
            self.name, self.wanted
        );
        Notification::Failed(new_failure(Cause::Refused, text))
    }

    fn tell_gap(&mut self, to: &mut Subscriber, until: u64, cx: &Context) -> Taken {
        let missed = std::mem::replace(&mut self.wanted, until)..until;
        self.progress.missed += missed.end - missed.start;
        self.report(cx);
        let counters = &cx.feeds.counters;
        counters.bump(Counter::GroupGaps);
        counters.add(Counter::GroupMessagesMissed, missed.end - missed.start);
        self.tell(to, Notification::Gap(missed))
    }

    fn tell(&self, to: &mut Subscriber, notification: Notification) -> Taken {
        to.tell(self.epoch, &self.name, notification)
    }
}
