//! A publisher on the network: when a subscriber reports to it, and what it says.
//!
//! A loss is often everyone's. So a request waits for a random time that grows with the audience,
//! and is never made if the repair that another has asked for comes first.

use std::ops::Range;

use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::Prepared;
use super::buffer::ReceiveBuffer;
use super::context::Context;
use super::reception::Reception;
use super::stream::Progress;
use super::trust::Trust;
use crate::base::{Counter, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::multicast::feeds::charge;
use crate::multicast::keepalive::Target;
use crate::multicast::keys::SealingKey;
use crate::multicast::liveness::heartbeat;
use crate::multicast::rejections::Rejection;
use crate::wire::Key;
use crate::wire::group::{
    Beacon, FAR, Header, Hole, Keepalive, Kind, OVERHEAD, Point, Report, open,
};

/// Up to this many subscribers answer at once. Each further one spreads the answers by this much.
const FEW: u64 = 8;
const SPREAD_EACH: Nanos = 2 * MICROSECOND;
/// The first wait for a welcome, and for a repair. Each doubles, up to a heartbeat.
const FIRST_JOIN_RETRY: Nanos = 2 * MILLISECOND;
const FIRST_RETRY: Nanos = 300 * MICROSECOND;
/// How long progress may go unreported: by a publisher that waits for it, and by one that does not.
const PROGRESS_AWAITED: Nanos = MILLISECOND;
const PROGRESS: Nanos = 10 * MILLISECOND;
const MOST_HOLES: usize = 32;
/// The most that one report asks for. The next waits for it, which paces a long repair.
const MOST_ASKED: u64 = 128 << 10;
/// The same without multicast, where lost repairs do not show in the volume.
const MOST_ASKED_ALONE: u64 = 32 << 10;
/// Nothing answers a leaving report, so it is repeated blindly.
const LEAVING_REPORTS: usize = 3;
/// What a report's age allows for its own trip.
const LONGEST_TRIP: Nanos = 50 * MILLISECOND;
/// How long the ring of a publisher on this host is waited for, before the network will have to do.
const RING_FIRST: Nanos = 500 * MILLISECOND;

#[derive(Default)]
struct Timers {
    /// No report goes before this.
    join_from: Nanos,
    /// Whether the buffer has been asked for.
    is_preparing: bool,
    report_at: Nanos,
    ask_at: Nanos,
    /// Whether `ask_at` is for a hole that has not been asked for.
    is_armed: bool,
    retry: Nanos,
    /// When a feed will no longer be waited for.
    skewed_at: Nanos,
}

pub struct Remote {
    pub epoch: u64,
    pub reception: Reception,
    pub heard_at: Nanos,
    /// The age in its latest keepalive.
    keepalive_age: Nanos,
    pub trust: Trust,
    /// Of the last data.
    pub is_encrypted: Option<bool>,
    /// Until a beacon shows that the publisher is older than the subscriber.
    may_be_early: bool,
    timers: Timers,
    /// The position taken and the volume in the last report, and its time.
    told: (u64, u64),
    told_at: Nanos,
    /// Whether something has come since.
    is_reached: bool,
    pub progress: Progress,
    /// The bytes of the last request while they are awaited, where it ended, and whether it left holes out.
    asked: u64,
    asked_until: u64,
    is_partial: bool,
}

impl Remote {
    pub fn new(
        epoch: u64,
        key: SealingKey,
        beacon: Beacon,
        is_first_contact: bool,
        cx: &Context,
    ) -> Self {
        let (ask_at, skewed_at, retry) = (NEVER, NEVER, FIRST_JOIN_RETRY);
        let is_near = cx.place != 0 && cx.place == beacon.place.get();
        let join_from = cx.now + if is_near { RING_FIRST } else { 0 };
        Self {
            epoch,
            reception: Reception::new(beacon, cx),
            heard_at: cx.liveness.now(),
            keepalive_age: 0,
            trust: Trust::new(key, cx),
            is_encrypted: None,
            may_be_early: is_first_contact,
            timers: Timers { join_from, ask_at, skewed_at, retry, ..Timers::default() },
            told: (0, 0),
            progress: Progress::default(),
            told_at: 0,
            is_reached: false,
            asked: 0,
            asked_until: 0,
            is_partial: false,
        }
    }

    pub fn deadline(&self) -> Nanos {
        let Timers { join_from, is_preparing, report_at, ask_at, skewed_at, .. } = self.timers;
        match self.reception.buffer {
            _ if self.trust.is_refused => NEVER,
            Some(_) => report_at.min(ask_at).min(skewed_at),
            None if is_preparing => NEVER,
            None => report_at.max(join_from),
        }
    }

    /// The program has taken all before the position `taken`.
    #[inline]
    pub fn on_data(
        &mut self,
        cx: &Context,
        feed: usize,
        header: &Header,
        datagram: &mut [u8],
        taken: u64,
    ) -> Result<(), Rejection> {
        let (len, reception) = (datagram.len(), &mut self.reception);
        let is_unwanted = header.is_clear() && cx.wants_encryption || self.trust.is_refused;
        if is_unwanted || header.key != reception.beacon.generation {
            cx.feeds.counters.bump(Counter::GroupUnneeded);
            return Ok(());
        }
        let body = open(&Key(reception.beacon.key), datagram).ok_or(Rejection::Forged)?;
        (reception.path.longest, self.is_reached) = (reception.path.longest.max(len), true);
        if header.kind() == Kind::PROBE {
            self.on_probe(cx, len);
            return Ok(());
        }
        self.is_encrypted = Some(!header.is_clear());
        let position = header.position.get();
        let end = position + body.len() as u64;
        if end > reception.seen && self.trust.is_certified() && self.trust.has_sound_stream_key {
            self.heard_at = cx.liveness.now();
        }
        reception.see(feed, end, cx.now);
        if header.number < FAR {
            reception.count(cx, feed, header.number.get(), charge(cx.feeds.is_socket, len).into());
        }
        let is_new = reception.buffer.as_mut().is_some_and(|it| it.store(position, body, taken));
        // Requests are answered, so there is no cause to make them less often.
        if is_new && header.kind() == Kind::REPAIR {
            self.timers.retry = FIRST_RETRY;
        }
        let counter = if is_new { Counter::GroupPacketsReceived } else { Counter::GroupUnneeded };
        cx.feeds.counters.bump(counter);
        Ok(())
    }

    #[cold]
    fn on_probe(&mut self, cx: &Context, len: usize) {
        let Reception { path, beacon, .. } = &mut self.reception;
        if path.on_probe(len, beacon.mtu.into(), cx.liveness.now()) {
            (self.timers.ask_at, self.timers.retry) = (cx.now, FIRST_RETRY);
            cx.notice(format_args!(
                "datagrams of {} bytes do not arrive, as from a hop with a smaller MTU, so their \
                 publisher is asked for {} at most; set mtu to that to spare the delay",
                beacon.mtu, path.mtu
            ));
        }
    }

    /// Opens an answer to a report, unless it is under the key of other subscribers.
    pub fn open<'a>(
        &self,
        header: &Header,
        datagram: &'a mut [u8],
    ) -> Result<Option<&'a [u8]>, Rejection> {
        let is_ours = header.key == self.trust.key.id && !self.trust.is_refused;
        is_ours.then(|| open(&self.trust.key.key, datagram).ok_or(Rejection::Forged)).transpose()
    }

    #[cold]
    pub fn on_certificate(
        &mut self,
        cx: &Context,
        header: &Header,
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        if !self.trust.is_certified()
            && let Some(body) = self.open(header, datagram)?
        {
            self.trust.on_certificate(cx, self.epoch, body)?;
            if self.trust.is_certified() {
                self.heard_at = cx.liveness.now();
                (self.timers.report_at, self.timers.retry) = (cx.now, FIRST_JOIN_RETRY);
                self.trust.log_keys(cx, &self.reception.beacon);
            }
        }
        Ok(())
    }

    #[cold]
    pub fn on_keepalive(
        &mut self,
        cx: &Context,
        header: &Header,
        datagram: &mut [u8],
    ) -> Result<(), Rejection> {
        let Some(body) = self.open(header, datagram)? else { return Ok(()) };
        let keepalive = Keepalive::read_from_bytes(body).map_err(|_| Rejection::Malformed)?;
        let (age, latest) = (keepalive.age.get(), self.reception.beacon.age.get());
        if keepalive.subscriber == 0
            && age > self.keepalive_age.max(latest)
            && self.trust.is_certified()
        {
            (self.keepalive_age, self.heard_at) = (age, cx.liveness.now());
        }
        Ok(())
    }

    /// Adds where our keepalives go, and returns the publisher's timeout.
    pub fn list_targets(&self, cx: &Context, targets: &mut Vec<Target>) -> Nanos {
        for (feed, state) in self.reception.feeds.iter().enumerate() {
            let to = cx.feeds.ports[feed].to.as_ref().or(state.destination.as_ref());
            let target = |to| Target { epoch: self.epoch, key: self.trust.key, feed, to };
            targets.extend(to.filter(|_| !self.trust.is_refused).cloned().map(target));
        }
        self.reception.beacon.timeout.get()
    }

    pub fn on_dropped_key(&mut self, cx: &mut Context) {
        self.trust.doubt(cx);
        self.choose_key(cx);
        self.report_soon(cx);
    }

    /// The publisher waits to hear under which key we go on, if under any.
    fn choose_key(&mut self, cx: &mut Context) {
        if self.trust.choose_key(cx, self.epoch) {
            self.timers.report_at = cx.now;
            self.trust.log_keys(cx, &self.reception.beacon);
        }
    }

    /// `accepted` is the beacon's key list.
    pub fn on_beacon(
        &mut self,
        cx: &mut Context,
        feed: usize,
        header: &Header,
        (accepted, beacon, address): (&[U32], &Beacon, &[u8]),
    ) {
        let (latest, has_stream_key) = (self.reception.beacon, accepted.contains(&header.key));
        let is_newer = beacon.age.get() > latest.age.get();
        if beacon.age.get() >= latest.age.get() {
            self.trust.set_accepted(accepted);
            self.choose_key(cx);
        }
        if !has_stream_key || !self.reception.on_beacon(feed, beacon) {
            return;
        }
        self.trust.has_sound_stream_key |= is_newer;
        self.is_reached |= is_newer;
        if is_newer && self.trust.is_certified() {
            self.heard_at = cx.liveness.now();
        }
        if self.reception.beacon.generation != latest.generation {
            self.trust.log_keys(cx, &self.reception.beacon);
        }
        // The time at which the poll began may be from before the beacon was sent.
        self.may_be_early &= cx.clock.now() + 1 >= cx.born_at + beacon.age.get();
        self.reception.see(feed, header.position.get(), cx.now);
        if is_newer {
            let (reception, full) = (&mut self.reception, beacon.mtu.into());
            let is_lost = self.told_at != 0 && beacon.volume > reception.volume;
            let is_missing = is_lost || self.timers.ask_at != NEVER;
            reception.path.on_beacon(reception.received(), is_missing, full, cx.liveness.now());
            reception.window.unit = cx.unit(beacon);
            let (age, arrival) = (beacon.age.get(), [cx.drained_at, cx.clock.now()]);
            if reception.window.is_queueing(age, age - latest.age.get(), arrival) {
                reception.window.on_loss(0, reception.volume, cx.room());
            }
        }
        self.reception.count(cx, feed, beacon.volume.get(), 0);
        if beacon.has(Beacon::ASKS) || latest.pause != 0 {
            self.report_soon(cx);
        }
        let (port, state) = (&cx.feeds.ports[feed], &mut self.reception.feeds[feed]);
        if port.to.is_none() && (state.address != address || state.address.is_empty()) {
            state.address = address.to_vec();
            let (epoch, membership, address) =
                (self.epoch, port.membership.clone(), address.to_vec());
            cx.prepare(move || {
                let resolved = membership.resolve(&address);
                Prepared::Address { epoch, feed, address, resolved }
            });
        }
    }

    fn heartbeat(&self, cx: &Context) -> Nanos {
        heartbeat(cx.liveness.timeout.min(self.reception.beacon.timeout.get()))
    }

    fn spread(&self) -> Nanos {
        u64::from(self.reception.beacon.audience.get()).saturating_sub(FEW) * SPREAD_EACH
    }

    fn backoff(&self, cx: &mut Context) -> Nanos {
        let longest = self.spread().min(self.heartbeat(cx));
        cx.rng.u64(..=longest)
    }

    fn next_retry(&mut self, cx: &mut Context) -> Nanos {
        let retry = self.timers.retry;
        self.timers.retry = (2 * retry).min(self.heartbeat(cx));
        retry + self.backoff(cx)
    }

    pub fn report_soon(&mut self, cx: &mut Context) {
        self.timers.report_at = self.timers.report_at.min(cx.now + self.backoff(cx));
    }

    /// Asks for a certificate, has the buffer made, and asks to be admitted at `wanted`, each when it
    /// is due. So a recording costs no buffer.
    pub fn request_join(&mut self, cx: &mut Context, wanted: u64) {
        if self.trust.is_certified() && !std::mem::replace(&mut self.timers.is_preparing, true) {
            let (epoch, size) = (self.epoch, self.reception.beacon.history_size());
            cx.prepare(move || Prepared::Buffer {
                epoch,
                buffer: size.and_then(ReceiveBuffer::new),
            });
        } else if cx.now >= self.deadline() {
            self.send(cx, Report::JOINING, Point { position: 0, sequence: wanted }, &[]);
            // Many may be joining at once, of whom the audience says nothing yet.
            let retry = self.next_retry(cx) + cx.join_slack / 2;
            self.timers.report_at = cx.now + retry + cx.rng.u64(..=retry);
        }
    }

    /// Reports if that is due.
    #[inline]
    pub fn serve(&mut self, cx: &mut Context, at: Point) {
        if self.trust.is_refused {
            return self.leave_refused(cx, at);
        }
        if self.told != (at.position, self.reception.volume) {
            self.timers.report_at = self.timers.report_at.min(cx.now + self.progress_delay(cx, at));
        }
        self.review_holes(cx, at);
        if cx.now >= self.timers.report_at.min(self.timers.ask_at) {
            self.report(cx, at);
        }
    }

    pub fn set_progress(&mut self, cx: &Context, at: Point, progress: Progress) {
        if std::mem::replace(&mut self.progress, progress) != progress {
            self.timers.report_at = self.timers.report_at.min(cx.now + self.progress_delay(cx, at));
        }
    }

    /// Takes its leave once, and at once, however long the program takes to hear of it.
    #[cold]
    fn leave_refused(&mut self, cx: &mut Context, at: Point) {
        if std::mem::replace(&mut self.timers.report_at, NEVER) != NEVER {
            self.leave(cx, at);
        }
    }

    /// How much may be on its way: what both the path and the ports take.
    fn window(&self, cx: &Context) -> u64 {
        // Repairs for us alone are not in the volume. A byte takes the room of two.
        let repairs = if cx.feeds.is_addressed() { 2 * self.asked } else { 0 };
        self.reception.window.size.min(cx.room()).saturating_sub(repairs)
    }

    fn progress_delay(&self, cx: &Context, at: Point) -> Nanos {
        let size = self.reception.buffer.as_ref().map_or(0, |buffer| buffer.size());
        let freed = self.reception.volume - self.told.1;
        match self.reception.beacon.has(Beacon::WAITS) {
            true if freed >= self.window(cx) / 3 || at.position - self.told.0 >= size / 4 => 0,
            true => PROGRESS_AWAITED + 8 * self.spread(),
            false => PROGRESS + 8 * self.spread(),
        }
    }

    /// The positions within which holes are worth asking for.
    fn askable(&mut self, at: Point, now: Nanos) -> Range<u64> {
        self.timers.skewed_at = NEVER;
        match &self.reception.buffer {
            Some(it) if it.received() < self.reception.seen && !self.reception.is_overrun() => {
                let lost_below;
                (lost_below, self.timers.skewed_at) = self.reception.lost_below(now);
                it.received()..lost_below.min(at.position + it.size())
            }
            _ => 0..0,
        }
    }

    #[inline]
    fn review_holes(&mut self, cx: &mut Context, at: Point) {
        let range = self.askable(at, cx.now);
        let (Some(buffer), false) = (&self.reception.buffer, range.is_empty()) else {
            (self.timers.ask_at, self.timers.is_armed, self.asked) = (NEVER, false, 0);
            self.timers.retry = FIRST_RETRY;
            return;
        };
        let is_awaiting = self.is_partial && range.start < self.asked_until;
        let is_new = || buffer.holes(self.asked_until..range.end).next().is_some();
        if self.timers.ask_at == NEVER || !self.timers.is_armed && !is_awaiting && is_new() {
            self.timers.ask_at = self.timers.ask_at.min(cx.now + self.backoff(cx));
            self.timers.is_armed = true;
        }
    }

    #[inline(never)]
    fn report(&mut self, cx: &mut Context, at: Point) {
        let (mut holes, mut count) = ([Hole::new_zeroed(); MOST_HOLES], 0);
        if cx.now >= self.timers.ask_at {
            let room = self.reception.path.mtu - OVERHEAD - size_of::<Report>() - cx.name.len();
            count = self.list_holes(&mut holes[..MOST_HOLES.min(room / size_of::<Hole>())], cx, at);
            self.timers.ask_at = cx.now + self.next_retry(cx);
            cx.feeds.counters.bump(Counter::GroupRequests);
            cx.requests += 1;
        }
        self.reception.window.validate(self.reception.volume, cx.now);
        self.send(cx, 0, at, &holes[..count]);
        // One that rests is answered at each beacon.
        let heartbeat = self.heartbeat(cx).max(4 * Nanos::from(self.reception.beacon.pause.get()));
        self.timers.report_at = cx.now + cx.rng.u64(heartbeat / 2..=heartbeat);
        (self.told, self.told_at) = ((at.position, self.reception.volume), cx.now);
        self.is_reached = false;
    }

    /// Returns how many it has put into `holes`.
    fn list_holes(&mut self, holes: &mut [Hole], cx: &Context, at: Point) -> usize {
        let range = self.askable(at, cx.now);
        let Some(buffer) = &self.reception.buffer else { return 0 };
        // The answer must fit the port's queue, whatever the size of the datagrams.
        let most = match cx.feeds.is_addressed() && self.reception.beacon.has(Beacon::WAITS) {
            true => MOST_ASKED_ALONE.min(self.reception.window.size / 4),
            false => MOST_ASKED,
        };
        let most = most.min(cx.room() / 16).max(256);
        let (mut budget, mut count) = (most, 0);
        for (hole, place) in buffer.holes(range.clone()).zip(holes) {
            let len = budget.min(hole.end - hole.start);
            let offset = (hole.start - range.start) as u32;
            *place = Hole { offset: offset.into(), len: (len as u32).into() };
            (self.asked_until, budget, count) = (hole.start + len, budget - len, count + 1);
            if budget == 0 {
                break;
            }
        }
        self.asked = most - budget;
        self.is_partial = buffer.holes(self.asked_until..range.end).next().is_some();
        self.timers.is_armed = false;
        count
    }

    pub fn leave(&self, cx: &mut Context, at: Point) {
        (0..LEAVING_REPORTS).for_each(|_| self.send(cx, Report::LEAVING, at, &[]));
    }

    fn send(&self, cx: &mut Context, flags: u8, taken: Point, holes: &[Hole]) {
        let Reception { beacon, feeds, seen, volume, path, .. } = &self.reception;
        let age = if self.may_be_early { cx.now - cx.born_at + LONGEST_TRIP } else { 0 };
        let Progress { unacknowledged, missed, replayed, successor } = self.progress;
        let taken = Point { sequence: unacknowledged.unwrap_or(taken.sequence), ..taken };
        let is_drained = self.is_reached && cx.drained_at >= self.told_at;
        let report = Report {
            beacon_age: beacon.age,
            age: age.into(),
            seen: (*seen).into(),
            taken: taken.into(),
            missed: missed.into(),
            replayed: replayed.into(),
            successor: successor.0.into(),
            volume: (*volume).into(),
            window: (self.window(cx) as u32).into(),
            mtu: (path.mtu as u16).into(),
            probe: (path.wanted(cx.liveness.now()) as u16).into(),
            flags: flags
                | if cx.is_observer { Report::OBSERVER } else { 0 }
                | if is_drained { Report::DRAINED } else { 0 }
                | if path.is_unreachable(&cx.liveness) { Report::UNREACHABLE } else { 0 }
                | if beacon.has(Beacon::ENDED) { Report::KNOWS_END } else { 0 }
                | if self.trust.is_certified() { 0 } else { Report::CHALLENGE }
                | if cx.wants_encryption { Report::WANTS_ENCRYPTION } else { 0 },
            ..cx.next_report()
        };
        let header = Header::new(Kind::REPORT, self.epoch, self.reception.received());
        let body = [report.as_bytes(), cx.name.as_bytes(), holes.as_bytes()];
        let heard = (0..feeds.len()).filter(|&feed| feeds[feed].is_heard());
        cx.feeds.send_on(heard, &self.trust.key, header, &body, |feed| &feeds[feed].destination);
        cx.feeds.flush();
    }
}
