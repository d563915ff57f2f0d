//! How a publisher comes to be one of a subscriber's streams, and how it stops being one.

use std::collections::VecDeque;
use std::sync::Arc;

use super::context::Context;
use super::local::Local;
use super::past::{MOST_PAST, Past};
use super::remote::Remote;
use super::source::Source;
use super::stream::{Phase, Place, Progress, Stream};
use super::verdict::{EVICTED, is_finished};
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
/// The heartbeats that a publisher may miss once it has ended, or another has taken its name.
const SHORT_PATIENCE: Nanos = 5;
/// A candidate that is silent for this long, or gives no certificate, may be a recording.
const CANDIDATE_PATIENCE: Nanos = 1000 * MILLISECOND;

#[derive(Default)]
pub struct Publishers {
    pub streams: Vec<Stream>,
    /// The stream that was last asked for a delivery.
    turn: usize,
    /// Those that have yet to admit us.
    candidates: Vec<Source>,
    past: Past,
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
            let taken = self.streams[self.turn].take(to, cx);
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

    /// The program is done with all that it has had before `limit`.
    pub fn acknowledge(&mut self, cx: &Context, limit: u64) {
        self.is_acknowledging = true;
        self.streams.iter_mut().for_each(|stream| stream.acknowledge(cx, limit));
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

    pub fn deadline(&self, now: Nanos) -> Nanos {
        let replays =
            self.streams.iter().filter(|it| !it.is_over()).filter_map(|it| it.replay.as_ref());
        let replay = replays.map(|replay| replay.deadline(now)).fold(NEVER, Nanos::min);
        let all = self.streams.iter().map(|it| &it.source).chain(&self.candidates);
        all.fold(replay, |earliest, source| match source {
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
            && !matches!(self.past.of(epoch), Some(None))
            && !self.given_up.iter().any(|&(it, age)| it == epoch && beacon.age.get() <= age)
            && self.make_room(cx)
        {
            let mut remote = Remote::new(epoch, key, *beacon, self.past.of(epoch).is_none(), cx);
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
        if let Some(stream) = self.streams.iter_mut().find(|it| it.epoch == header.epoch())
            && let Some(remote) = stream.source.remote()
            && let Some(admissions) = remote.open(header, datagram)?.and_then(Admission::parse_all)
            && remote
                .trust
                .ours(cx, admissions)
                .is_some_and(|it| it.flags & Admission::EVICTED != 0)
        {
            stream.reject(Cause::Dropped, || EVICTED.into());
            return Ok(());
        }
        let is_stream = self.streams.iter().any(|stream| stream.epoch == header.epoch());
        let candidates = self.candidates.iter_mut().enumerate().filter(|_| !is_stream);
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
            Prepared::Replay { source: Err(why), .. } => {
                cx.notice(format!("a replay cannot be had: {why}"))
            }
            Prepared::Replay { epoch, id, source: Ok(source) } => {
                let stream = self.streams.iter_mut().find(|stream| stream.epoch == epoch);
                match stream.and_then(|it| it.replay.as_mut()).filter(|replay| replay.id == id) {
                    Some(replay) => replay.source = Some(source),
                    None => cx.discard(source),
                }
            }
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
            let wanted =
                self.past.of(epoch).flatten().map_or(first_wanted(self.start), |it| it.next);
            if self.dismiss_if_superseded(cx, index) {
                continue;
            }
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

    /// Tells a candidate that another has taken its place, if that is so and it can be told by now.
    fn dismiss_if_superseded(&mut self, cx: &mut Context, index: usize) -> bool {
        let candidate = &mut self.candidates[index];
        let name = match &*candidate {
            Source::Local(it) => it.admission(cx.id).map(|_| &it.publisher.name),
            Source::Remote(it) => it.trust.name.as_ref(),
        };
        let successor =
            name.and_then(|it| self.past.successor(&self.streams, it, &candidate.incarnation()));
        let Some(successor) = successor else { return false };
        candidate.report(cx, Point::FIRST, Progress { successor, ..Progress::default() });
        candidate.leave(cx, Point::FIRST);
        self.give_up(cx, index);
        true
    }

    /// Where the program is to start with a publisher that has just admitted us at `start`.
    fn place_for(&self, source: &Source, start: Point, is_early: bool, restarted: bool) -> Place {
        let incarnation = source.incarnation();
        let is_anew = restarted && is_early && !incarnation.has_journal();
        let next = match self.start {
            Start::After(last) => {
                return Place { next: first_wanted(self.start), last: Some(last) };
            }
            Start::Sequence(_) if !is_anew => first_wanted(self.start),
            Start::Oldest if incarnation.has_journal() => source.oldest().clamp(1, start.sequence),
            _ if is_early => incarnation.first.clamp(1, start.sequence),
            _ => start.sequence,
        };
        Place { next, last: None }
    }

    /// Makes a stream of a candidate. `flags` are those of its [`Admission`].
    fn admit(&mut self, cx: &mut Context, index: usize, name: Arc<str>, start: Point, flags: u8) {
        if self.dismiss_if_superseded(cx, index) {
            return;
        }
        let source = self.candidates.remove(index);
        let (epoch, incarnation) = (source.epoch(), source.incarnation());
        let past = self.past.of(epoch);
        if matches!(past, Some(None)) || self.streams.iter().any(|stream| stream.epoch == epoch) {
            return cx.discard(source);
        }
        let restarted = self.past.namesakes(&self.streams, &name).next().is_some();
        let inherited = self.past.inherited(&self.streams, &name, &incarnation);
        for namesake in self.streams.iter_mut().filter(|stream| stream.name == name) {
            namesake.replaced_at = Some(cx.liveness.now());
            if incarnation.supersedes(&namesake.incarnation) {
                namesake.supersede(cx, incarnation.term);
            }
        }
        let is_early = flags & Admission::EARLY != 0;
        let own = || self.place_for(&source, start, is_early, restarted);
        let place = past.flatten().or(inherited).unwrap_or_else(own);
        let is_local = matches!(source, Source::Local(_));
        let mut stream = Stream::new(cx, source, name, start, place, restarted && past.is_none());
        stream.is_ahead = flags & Admission::AHEAD != 0 && inherited.is_none() && !stream.is_final;
        if self.is_acknowledging {
            stream.acknowledge(cx, u64::MAX);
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
            self.past.remember(&stream);
            // It may be we who were silent, and it may still wait for our report.
            let is_owed = |it: &Remote| {
                (stream.phase == Phase::Ended || stream.is_final)
                    && !it.reception.beacon.has(Beacon::CLOSED)
            };
            if !matches!(&stream.source, Source::Remote(it) if !is_owed(it)) {
                stream.source.leave(cx, stream.at);
            }
            cx.discard((stream.source, stream.replay));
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
        self.streams.iter().for_each(|stream| stream.source.leave(cx, stream.at));
        // We may have been admitted without having heard of it.
        self.candidates.iter().for_each(|candidate| candidate.leave(cx, Point::FIRST));
    }
}
