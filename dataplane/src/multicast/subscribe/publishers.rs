//! How a publisher comes to be one of a subscriber's streams, and how it stops being one.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::Context;
use super::local::Local;
use super::remote::Remote;
use super::stream::{Phase, Source, Stream};
use super::{Prepared, Start, Subscriber, Taken, first_wanted};
use crate::base::{Cause, MILLISECOND, NEVER, Nanos, Request};
use crate::link::group::LONGEST_ADDRESS;
use crate::multicast::keys::SealingKey;
use crate::multicast::liveness::heartbeat;
use crate::multicast::rejections::Rejection;
use crate::wire::group::{Admission, Beacon, Header, Point, key_list, open};

/// The most publishers of one subscriber, and of those the most that it has yet to be admitted by.
const MOST_PUBLISHERS: usize = 256;
const MOST_CANDIDATES: usize = 64;
/// Publishers that are remembered after they have gone.
const MOST_PAST: usize = 1024;
/// The heartbeats that a publisher may miss once it has ended, or another has taken its name.
const SHORT_PATIENCE: Nanos = 5;
/// A candidate that is silent for this long, or gives no certificate, may be a recording.
const CANDIDATE_PATIENCE: Nanos = 1000 * MILLISECOND;

struct Past {
    epoch: u64,
    name: Arc<str>,
    /// Where to go on if it turns out to be alive, unless it is to be ignored.
    next: Option<u64>,
}

#[derive(Default)]
pub struct Publishers {
    pub streams: Vec<Stream>,
    /// The stream that was last asked for a delivery.
    turn: usize,
    /// Those that have yet to admit us.
    candidates: Vec<Source>,
    past: VecDeque<Past>,
    /// The epoch and latest age of each candidate that was given up, so that a recording works once.
    given_up: VecDeque<(u64, Nanos)>,
    start: Start,
    /// Whether a message counts as taken only once the program says so.
    is_acknowledging: bool,
}

impl Publishers {
    pub fn new(start: Start) -> Self {
        Self { start, ..Self::default() }
    }

    /// Publishers take turns, so that none can starve another.
    #[inline(never)]
    pub fn take_in_turn(&mut self, cx: &Context, to: &mut Subscriber) -> Taken {
        for _ in 0..self.streams.len() {
            self.turn = if self.turn + 1 < self.streams.len() { self.turn + 1 } else { 0 };
            let taken = self.streams[self.turn].take(to, &cx.clock, &cx.feeds.counters);
            if taken != Taken::Nothing {
                // Or a program could take the end of a predecessor for the end of the feed.
                if self.streams[self.turn].is_over() {
                    self.start_successors();
                }
                return taken;
            }
        }
        Taken::Nothing
    }

    pub fn acknowledge(&mut self, cx: &Context) {
        self.is_acknowledging = true;
        self.streams.iter_mut().for_each(|stream| stream.acknowledge(cx));
    }

    pub fn remotes(&mut self) -> impl Iterator<Item = &mut Remote> {
        let streams = self.streams.iter_mut().map(|it| &mut it.source);
        streams.chain(&mut self.candidates).filter_map(Source::remote)
    }

    pub fn remote(&mut self, epoch: u64) -> Option<&mut Remote> {
        self.remotes().find(|remote| remote.epoch == epoch)
    }

    fn count_remotes(&mut self, cx: &mut Context) {
        cx.remotes = self.remotes().filter(|it| it.reception.buffer.is_some()).count() as u32;
    }

    /// [`Past::next`], if the publisher is remembered.
    fn past(&self, epoch: u64) -> Option<Option<u64>> {
        self.past.iter().rev().find(|past| past.epoch == epoch).map(|past| past.next)
    }

    fn remember(&mut self, past: Past) {
        if self.past.len() == MOST_PAST {
            self.past.pop_front();
        }
        self.past.push_back(past);
    }

    pub fn is_heard(&self, feed: usize) -> bool {
        self.streams.iter().any(|stream| match &stream.source {
            Source::Remote(remote) => !stream.is_over() && remote.reception.feeds[feed].is_heard(),
            Source::Local(_) => false,
        })
    }

    /// Whether a publisher has answered that no feed shows as heard: it has yet to admit us, or has a ring.
    pub fn has_answer(&self) -> bool {
        let is_local = |it: &Stream| !it.is_over() && matches!(it.source, Source::Local(_));
        self.is_joining() || self.streams.iter().any(is_local)
    }

    pub fn heartbeat(&self, cx: &Context) -> Nanos {
        heartbeat(self.timeout(cx))
    }

    pub fn is_joining(&self) -> bool {
        !self.candidates.is_empty()
    }

    /// When to [review](Self::review) next, at the latest, if that was last done at `reviewed_at`.
    pub fn review_by(&self, cx: &Context, reviewed_at: Nanos) -> Nanos {
        let is_steady = |it: &Stream| !it.is_over() && it.replaced_at.is_none();
        match self.streams.len() {
            _ if self.is_joining() || !self.streams.iter().all(is_steady) => 0,
            0 => NEVER,
            _ => reviewed_at + self.timeout(cx) / 20,
        }
    }

    fn timeout(&self, cx: &Context) -> Nanos {
        let timeouts = self.streams.iter().map(|stream| match &stream.source {
            Source::Local(local) => local.publisher.timeout,
            Source::Remote(remote) => remote.reception.beacon.timeout.get(),
        });
        timeouts.fold(cx.liveness.timeout, Nanos::min)
    }

    pub fn deadline(&self) -> Nanos {
        let all = self.streams.iter().map(|it| &it.source).chain(&self.candidates);
        all.fold(NEVER, |earliest, source| match source {
            Source::Remote(remote) => earliest.min(remote.deadline()),
            Source::Local(_) => earliest,
        })
    }

    pub fn on_beacon(
        &mut self,
        cx: &mut Context,
        feed: usize,
        header: &Header,
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        let (epoch, id) = (header.epoch(), header.key.get());
        let list = Header::parse(datagram).and_then(|(_, body)| key_list(body));
        let (accepted, _) = list.ok_or(Rejection::Malformed)?;
        // It comes under each key of its list, and one copy will do.
        let key = match (self.remote(epoch).map(|it| &it.trust), cx.key(id)) {
            (Some(trust), _) if trust.is_refused => return Ok(()),
            (Some(trust), _) if trust.key.id == id => trust.key,
            (Some(trust), _) if accepted.contains(&trust.key.id.into()) => return Ok(()),
            (_, Some(key)) => SealingKey::of_epoch(key, epoch),
            _ if accepted.iter().any(|id| cx.key(id.get()).is_some()) => return Ok(()),
            _ => return Err(Rejection::OtherKey),
        };
        let body = open(&key.key, datagram).ok_or(Rejection::Forged)?;
        let (accepted, rest) = key_list(body).ok_or(Rejection::Malformed)?;
        let parts = Beacon::parse(rest).filter(|(_, address)| address.len() <= LONGEST_ADDRESS);
        let (beacon, address) = parts.ok_or(Rejection::Malformed)?;
        if let Some(remote) = self.remote(epoch) {
            remote.on_beacon(cx, feed, header, (accepted, beacon, address));
        } else if !accepted.iter().any(|id| cx.key(id.get()).is_some()) {
            return Err(Rejection::OtherKey);
        } else if accepted.contains(&header.key)
            && !beacon.has(Beacon::CLOSED)
            && self.past(epoch) != Some(None)
            && !self.given_up.iter().any(|&(it, age)| it == epoch && beacon.age.get() <= age)
            && self.make_room(cx)
        {
            let mut remote = Remote::new(epoch, key, *beacon, self.past(epoch).is_none(), cx);
            remote.on_beacon(cx, feed, header, (accepted, beacon, address));
            self.candidates.push(Source::Remote(remote.into()));
        }
        Ok(())
    }

    /// Says whether there is room for a candidate. Recordings must not keep a living publisher out.
    fn make_room(&mut self, cx: &Context) -> bool {
        let has_room = |all: &Self| {
            all.candidates.len()
                < MOST_CANDIDATES.min(MOST_PUBLISHERS.saturating_sub(all.streams.len()))
        };
        let is_unproven =
            |it: &Source| matches!(it, Source::Remote(it) if !it.trust.is_certified());
        if self.streams.len() >= MOST_PUBLISHERS {
            cx.notice(format!("publishers beyond {MOST_PUBLISHERS} go unheard; use more groups"));
        } else if !has_room(self)
            && let Some(oldest) = self.candidates.iter().position(is_unproven)
        {
            self.give_up(cx, oldest);
        }
        has_room(self)
    }

    fn give_up(&mut self, cx: &Context, index: usize) {
        let candidate = self.candidates.remove(index);
        if let Source::Remote(remote) = &candidate {
            self.given_up.retain(|&(epoch, _)| epoch != remote.epoch);
            self.given_up.truncate(MOST_PAST - 1);
            self.given_up.push_front((remote.epoch, remote.reception.beacon.age.get()));
        }
        cx.discard(candidate);
    }

    #[cold]
    pub fn on_welcome(
        &mut self,
        cx: &mut Context,
        feed: usize,
        header: &Header,
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        let candidates = self.candidates.iter_mut().enumerate();
        let mut remotes = candidates.filter_map(|(index, it)| Some((index, it.remote()?)));
        if let Some((index, remote)) = remotes.find(|(_, it)| it.epoch == header.epoch())
            && let (Some(name), Some(_)) = (&remote.trust.name, &remote.reception.buffer)
            && let Some(body) = remote.open(header, datagram)?
            && let admissions = Admission::parse_all(body).ok_or(Rejection::Malformed)?
            && let Some(admission) = remote.trust.ours(cx, admissions)
            && let Some(start) = admission.start.get()
        {
            let name = name.clone();
            remote.reception.see(feed, header.position.get(), cx.now);
            remote.reception.start_at(start);
            remote.report_soon(cx);
            self.admit(cx, index, name, start, admission.flags);
        }
        Ok(())
    }

    pub fn on_prepared(&mut self, cx: &mut Context, prepared: Prepared) {
        match prepared {
            Prepared::Local(publisher) => {
                self.candidates.push(Source::Local(Local::new(publisher, &cx.liveness)));
            }
            Prepared::Buffer { buffer: None, .. } => {
                cx.notice("there is no memory for a publisher's history; lower its size");
            }
            Prepared::Buffer { epoch, buffer } => match self.remote(epoch) {
                Some(it) if it.reception.buffer.is_none() => it.reception.buffer = buffer,
                _ => cx.discard(buffer),
            },
            Prepared::Address { epoch, feed, address, resolved } => {
                let Some(remote) = self.remote(epoch) else { return };
                let state = &mut remote.reception.feeds[feed];
                match resolved {
                    _ if state.address != address => {}
                    Ok(destination) => {
                        state.destination = Some(destination);
                        remote.report_soon(cx);
                    }
                    Err(reason) => {
                        // The next beacon brings another try.
                        state.address.clear();
                        cx.notice(format!("a publisher cannot be answered: {reason}"));
                    }
                }
            }
        }
    }

    /// Takes each candidate a step further, and returns how many were admitted. They keep the order
    /// in which they came, by which a restart is told from its predecessor.
    #[inline]
    pub fn advance_joins(&mut self, cx: &mut Context) -> usize {
        let (before, mut index) = (self.streams.len(), 0);
        while let Some(epoch) = self.candidates.get(index).map(Source::epoch) {
            self.count_remotes(cx);
            let wanted = self.past(epoch).flatten().unwrap_or(first_wanted(self.start));
            match &mut self.candidates[index] {
                Source::Local(local) => {
                    if let Some((start, flags)) = local.admission(cx.id) {
                        let name = local.publisher.name.clone();
                        self.admit(cx, index, name, start, flags);
                        continue;
                    }
                }
                Source::Remote(remote) => remote.request_join(cx, wanted),
            }
            index += 1;
        }
        self.streams.len() - before
    }

    /// Makes a stream of a candidate. `flags` are those of its [`Admission`].
    fn admit(&mut self, cx: &Context, index: usize, name: Arc<str>, start: Point, flags: u8) {
        let source = self.candidates.remove(index);
        let (epoch, is_early) = (source.epoch(), flags & Admission::EARLY != 0);
        let past = self.past(epoch);
        if past == Some(None) || self.streams.iter().any(|stream| stream.epoch == epoch) {
            return cx.discard(source);
        }
        let mut restarted = self.past.iter().any(|past| past.name == name);
        for namesake in self.streams.iter_mut().filter(|stream| stream.name == name) {
            (namesake.replaced_at, restarted) = (Some(cx.liveness.now()), true);
        }
        let wanted = match (past.flatten(), self.start) {
            (Some(next), _) => next,
            (_, Start::Sequence(_)) if !(restarted && is_early) => first_wanted(self.start),
            _ if is_early => 1,
            _ => start.sequence,
        };
        let is_local = matches!(source, Source::Local(_));
        let mut stream = Stream::new(source, name, start, wanted, restarted && past.is_none());
        stream.is_ahead = flags & Admission::AHEAD != 0;
        if self.is_acknowledging {
            stream.acknowledge(cx);
        }
        self.streams.push(stream);
        self.start_successors();
        // What a publisher on this host sends to others would only fill our queues.
        for port in cx.feeds.ports.iter().filter(|_| is_local) {
            let locals = self.streams.iter().filter(|it| matches!(it.source, Source::Local(_)));
            let epochs: Vec<_> = locals.map(|stream| stream.epoch).collect();
            let membership = port.membership.clone();
            cx.control.request(Request::Run(Box::new(move || membership.ignore(&epochs))));
        }
    }

    /// A restarted publisher starts once its predecessor is over, or has proved alive.
    fn start_successors(&mut self) {
        for index in 0..self.streams.len() {
            let Phase::Waiting { restarted } = self.streams[index].phase else { continue };
            let name = &self.streams[index].name;
            let mut earlier =
                self.streams[..index].iter().filter(|it| it.name == *name && !it.is_over());
            if earlier.clone().all(|stream| stream.replaced_at.is_none()) {
                let restarted = restarted && earlier.next().is_none();
                self.streams[index].phase = Phase::Announcing { restarted };
            }
        }
    }

    /// Judges who is alive, and lets go of those that nothing more is to be done for.
    pub fn review(&mut self, cx: &mut Context) {
        let short_patience = SHORT_PATIENCE * self.heartbeat(cx);
        for index in (0..self.streams.len()).rev() {
            if !is_finished(&mut self.streams[index], cx, short_patience) {
                continue;
            }
            let stream = self.streams.remove(index);
            let next =
                (stream.phase == Phase::Failed && !stream.is_corrupt()).then(|| stream.next());
            self.remember(Past { epoch: stream.epoch, name: stream.name, next });
            match &stream.source {
                Source::Local(local) => local.leave(),
                // It may be we who were silent, and it may still wait for our report.
                Source::Remote(it) => {
                    if stream.phase == Phase::Ended && !it.reception.beacon.has(Beacon::CLOSED) {
                        it.leave(cx, stream.at, stream.missed);
                    }
                }
            }
            cx.discard(stream.source);
        }
        for index in (0..self.candidates.len()).rev() {
            let candidate = &self.candidates[index];
            let is_lost = match candidate {
                // It may have come and gone, and left its messages behind.
                Source::Local(it) => it.is_gone() && it.admission(cx.id).is_none(),
                Source::Remote(it) => {
                    let patience = CANDIDATE_PATIENCE + 8 * cx.join_slack;
                    it.trust.is_refused || cx.liveness.now() - it.heard_at >= patience
                }
            };
            if is_lost || self.streams.iter().any(|stream| stream.epoch == candidate.epoch()) {
                self.give_up(cx, index);
            }
        }
        self.start_successors();
        self.count_remotes(cx);
    }

    pub fn leave(&mut self, cx: &mut Context) {
        let streams = self.streams.iter().map(|it| (&it.source, it.at, it.missed));
        // We may have been admitted without having heard of it.
        let candidates = self.candidates.iter().map(|it| (it, Point::FIRST, 0));
        for (source, at, missed) in streams.chain(candidates) {
            match source {
                Source::Local(local) if local.admission(cx.id).is_some() => local.leave(),
                Source::Remote(it) if it.reception.buffer.is_some() => it.leave(cx, at, missed),
                _ => {}
            }
        }
    }
}

/// Judges whether a stream's publisher is alive, and says whether nothing more is to be done for it.
fn is_finished(stream: &mut Stream, cx: &Context, short_patience: Nanos) -> bool {
    let (heard_at, is_gone, is_local) = match &mut stream.source {
        Source::Local(local) => {
            local.tick(cx.now, stream.at, &cx.liveness);
            (local.heard_at, local.is_gone(), true)
        }
        Source::Remote(it) => (it.heard_at, it.reception.beacon.has(Beacon::CLOSED), false),
    };
    let is_refused = stream.source.is_refused();
    let is_gone = is_gone || is_refused;
    let pause = stream.source.remote().map_or(0, |it| Nanos::from(it.reception.beacon.pause.get()));
    let is_quiet = cx.liveness.now() - heard_at >= short_patience + pause / 4 * 5;
    // What it sent just before it died may come in after its successor's welcome.
    stream.replaced_at.take_if(|since| !is_gone && heard_at > *since + short_patience / 2);
    if is_refused {
        stream.fail(Cause::Refused, || {
            format!(
                "no longer has a key in common with this node, as one of the two has dropped it; \
                 put one of its keys in {}, or a credential made from one",
                cx.control.key_source()
            )
        });
    } else if stream.replaced_at.is_some() && (is_gone || is_quiet) {
        stream.fail(Cause::Restarted, || "has been started anew".into());
    } else if is_gone {
        stream.fail(Cause::Dead, || "is dead: it has gone without ending".into());
    } else if cx.liveness.has_lapsed(heard_at) {
        stream.fail(Cause::Dead, || cx.liveness.verdict());
    } else if stream
        .source
        .remote()
        .is_some_and(|it| it.reception.path.is_unreachable(&cx.liveness))
    {
        let why = "is out of reach: its beacons arrive, but no datagram of 256 bytes that is asked \
                   for; check the MTU and the firewalls of the path, in both directions";
        stream.fail(Cause::Unreachable, || why.into());
    } else {
        stream.revive();
    }
    // One that has ended is answered until it closes, and one that is only stopped keeps our slot.
    let is_awaited = !is_gone && (is_local || !is_quiet);
    // Reports that stop short of the end would hold it for ever.
    let is_short = stream.phase == Phase::Ended && stream.at.sequence < stream.source.extent().0;
    stream.is_over() && (!is_awaited || is_short || stream.is_corrupt())
}
