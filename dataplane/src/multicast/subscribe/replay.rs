//! What a subscriber lacks of a publisher's history, on its way from that one's journal.

use std::ops::Range;

use super::Prepared;
use super::context::Context;
use super::delivery::Subscriber;
use super::fetcher::Fetcher;
use super::remote::Remote;
use super::source::Source;
use crate::base::{MILLISECOND, NEVER, Nanos};
use crate::link::shm::ByteRing;
use crate::multicast::FrameReader;
use crate::multicast::rejections::Rejection;
use crate::wire::journal::Frame;

/// A replay that brings nothing for this long is asked for anew, and then has twice as long.
const FIRST_PATIENCE: Nanos = 1000 * MILLISECOND;
const MOST_DOUBLINGS: usize = 4;

pub enum ReplaySource {
    Ring(ByteRing),
    Network(Box<Fetcher>),
}

pub enum Replayed {
    Message(Frame),
    /// The journal lacks all before this message.
    Gap(u64),
    Empty,
    Corrupt,
}

pub struct Replay {
    pub id: u64,
    range: Range<u64>,
    /// The first message that no frame has covered.
    next: u64,
    frames: FrameReader,
    /// Made on a helper thread.
    pub source: Option<ReplaySource>,
    /// How far it had come when it was found empty, and when that was.
    starved: Option<(u64, Nanos)>,
    /// Those for the same messages that were given up.
    attempts: usize,
}

impl Replay {
    pub fn open(cx: &Context, publisher: &Source, range: Range<u64>, attempts: usize) -> Box<Self> {
        let id = fastrand::Rng::with_seed(cx.id ^ cx.now ^ range.start.rotate_left(32)).u64(..);
        let epoch = publisher.epoch();
        match publisher {
            Source::Local(local) => {
                let (open, range) = (local.publisher.open_replay.clone(), range.clone());
                cx.prepare(move || Prepared::Replay {
                    epoch,
                    id,
                    source: open(range).map(ReplaySource::Ring),
                });
            }
            Source::Remote(remote) => {
                let feeds = &remote.reception.feeds;
                let heard = (0..feeds.len()).filter(|&feed| feeds[feed].is_heard());
                let feed = heard.cycle().nth(attempts).unwrap_or(0);
                let membership = cx.feeds.ports[feed].membership.clone();
                cx.prepare(move || {
                    let source = membership.direct().and_then(|direct| {
                        let fetcher = Fetcher::new(feed, direct).ok_or("there is no memory")?;
                        Ok(ReplaySource::Network(fetcher.into()))
                    });
                    Prepared::Replay { epoch, id, source }
                });
            }
        }
        let (frames, source, starved) = Default::default();
        Self { id, next: range.start, range, frames, source, starved, attempts }.into()
    }

    pub fn is_done(&self) -> bool {
        self.next >= self.range.end
    }

    #[inline]
    pub fn read(&mut self, to: &mut Subscriber) -> Replayed {
        let frame = match &self.source {
            Some(ReplaySource::Ring(ring)) => self.frames.read_ring(ring, |len| to.room(len)),
            Some(ReplaySource::Network(fetcher)) => {
                let buffer = &fetcher.buffer;
                self.frames.read(
                    || buffer.received(),
                    |at, to| buffer.copy(at, to),
                    |len| to.room(len),
                )
            }
            None => None,
        };
        let Some(frame) = frame else { return Replayed::Empty };
        let sequence = frame.sequence.get();
        match frame.kind.get() {
            Frame::MESSAGE if sequence == self.next => {
                self.next += 1;
                Replayed::Message(frame)
            }
            Frame::GAP if sequence > self.next && sequence <= self.range.end => {
                self.next = sequence;
                Replayed::Gap(sequence)
            }
            _ => Replayed::Corrupt,
        }
    }

    /// For one that is empty. Gives its successor if it has been so for too long.
    pub fn renewed(&mut self, cx: &Context, publisher: &Source) -> Option<Box<Self>> {
        let (end, now) = (self.frames.end(), cx.liveness.now());
        self.starved.take_if(|(then, _)| *then != end);
        let (_, since) = *self.starved.get_or_insert((end, now));
        (now - since >= FIRST_PATIENCE << self.attempts.min(MOST_DOUBLINGS)).then(|| {
            cx.notice(
                "a replay has stalled, and is asked for again; check the publisher's disk, and that \
                 datagrams from its port reach this host's ports",
            );
            Self::open(cx, publisher, self.next..self.range.end, self.attempts + 1)
        })
    }

    pub fn on_datagram(
        &mut self,
        cx: &Context,
        remote: &Remote,
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        let Some(ReplaySource::Network(fetcher)) = &mut self.source else { return Ok(()) };
        fetcher.on_datagram(cx, remote, (self.id, self.frames.at), datagram)
    }

    /// Does a bounded amount of work and returns how much.
    pub fn serve(&mut self, cx: &mut Context, remote: &Remote) -> usize {
        let Some(ReplaySource::Network(fetcher)) = &mut self.source else { return 0 };
        fetcher.serve(cx, remote, (self.id, self.frames.at), &self.range)
    }

    pub fn deadline(&self, now: Nanos) -> Nanos {
        let Some(ReplaySource::Network(fetcher)) = &self.source else { return NEVER };
        fetcher.deadline(now, self.frames.at)
    }
}
