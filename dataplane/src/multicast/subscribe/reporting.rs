//! When a subscriber speaks to a publisher on the network, and what it says.
//!
//! A loss is often everyone's. So a request waits for a random time that grows with the audience,
//! and is never made if the repair that another has asked for comes first.

use std::sync::Arc;

use zerocopy::{FromZeros, IntoBytes};

use super::remote::Remote;
use crate::base::{Counter, MICROSECOND, MILLISECOND, NEVER, Nanos};
use crate::multicast::outlet::{Outlet, charge};
use crate::multicast::timing::heartbeat;
use crate::wire::group::{Beacon, HEADER, Header, Hole, Kind, Point, Report, WirePoint};

/// Up to this many subscribers answer at once. Each further one spreads the answers by this much.
const FEW: u64 = 8;
const SPREAD_EACH: Nanos = 2 * MICROSECOND;
/// The first wait for a welcome, and for a repair. Each doubles, up to a heartbeat.
const FIRST_KNOCK: Nanos = 2 * MILLISECOND;
const FIRST_RETRY: Nanos = 300 * MICROSECOND;
/// How long progress may go unreported: by a publisher that waits for it, and by one that does not.
const PROGRESS_AWAITED: Nanos = MILLISECOND;
const PROGRESS: Nanos = 10 * MILLISECOND;
const MOST_HOLES: usize = 32;
/// The most that one report asks for. The next waits for it, which paces a long repair.
const MOST_ASKED: u64 = 128 << 10;
/// Nothing answers a farewell, so it is repeated blindly.
const FAREWELLS: usize = 3;
/// A first beacon that took longer than this to come is a recording.
const LONGEST_TRIP: Nanos = 50 * MILLISECOND;

/// The subscriber, as it speaks to all of its publishers.
pub struct Voice {
    pub outlet: Outlet,
    pub id: u64,
    pub name: Arc<str>,
    pub timeout: Nanos,
    pub born_at: Nanos,
    /// Of the last report.
    pub count: u64,
    /// The publishers that share the ports' queues.
    pub publishers: u32,
    pub chance: fastrand::Rng,
}

impl Voice {
    fn room(&self) -> u32 {
        self.outlet.room / self.publishers.max(1)
    }

    fn report(&mut self, now: Nanos) -> Report {
        self.count += 1;
        Report {
            subscriber: self.id.into(),
            count: self.count.into(),
            age: (now - self.born_at).into(),
            timeout: self.timeout.into(),
            room: self.room().into(),
            mtu: (self.outlet.mtu as u16).into(),
            name_len: self.name.len() as u8,
            ..Report::new_zeroed()
        }
    }

    /// Asks whoever listens at the far end of `feed` for a beacon.
    pub fn call(&mut self, feed: usize, now: Nanos) {
        let report = self.report(now);
        let body = [report.as_bytes(), self.name.as_bytes()];
        if let Some(sealed) = self.outlet.seal(Header::new(Kind::REPORT, 0, 0), &body) {
            self.outlet.queue(feed, None, &sealed);
            self.outlet.release(sealed);
            self.outlet.flush();
        }
    }
}

/// How a subscriber came upon a publisher.
#[derive(Clone, Copy)]
pub enum Meeting {
    AtFirstBeacon,
    Later,
    /// After taking it for dead, so that it knows where to go on.
    Again,
}

pub struct Reporting {
    meeting: Meeting,
    /// An admission that answers a report up to this one is from an earlier attempt.
    pub began_after: u64,
    due_at: Nanos,
    /// What the last report said, and the room that has been read free since.
    told: (u64, u64),
    freed: u32,
    ask_at: Nanos,
    /// Whether `ask_at` is for a hole that has not been asked for.
    is_armed: bool,
    retry: Nanos,
    /// Where the last request ended, and whether it left holes out.
    asked_until: u64,
    is_partial: bool,
    /// When a feed will no longer be waited for.
    skewed_at: Nanos,
}

impl Reporting {
    pub fn new(meeting: Meeting, began_after: u64) -> Self {
        Self {
            meeting,
            began_after,
            due_at: 0,
            told: (0, 0),
            freed: 0,
            ask_at: NEVER,
            is_armed: false,
            retry: FIRST_KNOCK,
            asked_until: 0,
            is_partial: false,
            skewed_at: NEVER,
        }
    }

    pub fn deadline(&self) -> Nanos {
        self.due_at.min(self.ask_at).min(self.skewed_at)
    }

    /// Requests are answered, so there is no cause to make them less often.
    pub fn on_repaired(&mut self) {
        self.retry = FIRST_RETRY;
    }

    #[inline]
    pub fn on_data(&mut self, outlet: &Outlet, len: usize) {
        self.freed = self.freed.saturating_add(charge(outlet.is_socket, len));
    }
}

impl Remote {
    pub fn heartbeat(&self, voice: &Voice) -> Nanos {
        heartbeat(voice.timeout.min(self.beacon.timeout.get()))
    }

    fn spread(&self) -> Nanos {
        u64::from(self.beacon.audience.get()).saturating_sub(FEW) * SPREAD_EACH
    }

    fn backoff(&self, voice: &mut Voice) -> Nanos {
        let longest = self.spread().min(self.heartbeat(voice));
        voice.chance.u64(..=longest)
    }

    fn next_retry(&mut self, voice: &mut Voice) -> Nanos {
        let retry = self.reporting.retry;
        self.reporting.retry = (2 * retry).min(self.heartbeat(voice));
        retry + self.backoff(voice)
    }

    pub fn answer_soon(&mut self, voice: &mut Voice, now: Nanos) {
        self.reporting.due_at = self.reporting.due_at.min(now + self.backoff(voice));
    }

    /// Asks to be admitted at `wanted`, when that is due.
    pub fn knock(&mut self, voice: &mut Voice, wanted: u64, now: Nanos) {
        if now >= self.reporting.due_at {
            let start = WirePoint { position: 0.into(), sequence: wanted.into() };
            self.send(voice, Report::JOINING, start, 0, &[], now);
            // Many may be joining at once, of whom the audience says nothing yet.
            let retry = self.next_retry(voice);
            self.reporting.due_at = now + retry + voice.chance.u64(..=retry);
        }
    }

    pub fn on_admitted(&mut self, voice: &mut Voice, start: Point, now: Nanos) {
        self.jump(start);
        self.answer_soon(voice, now);
    }

    /// Reports if that is due.
    #[inline]
    pub fn speak(&mut self, voice: &mut Voice, at: Point, missed: u64, now: Nanos) {
        if self.reporting.told != (at.position, self.seen) {
            let due_at = now + self.progress_delay(voice, at);
            self.reporting.due_at = self.reporting.due_at.min(due_at);
        }
        self.review_holes(voice, at, now);
        if now >= self.reporting.due_at.min(self.reporting.ask_at) {
            self.report(voice, at, missed, now);
        }
    }

    fn progress_delay(&self, voice: &Voice, at: Point) -> Nanos {
        let taken = at.position - self.reporting.told.0;
        let size = self.window.as_ref().map_or(0, |window| window.size());
        match self.beacon.has(Beacon::WAITS) {
            true if self.reporting.freed >= voice.room() / 3 || taken >= size / 4 => 0,
            true => PROGRESS_AWAITED + 8 * self.spread(),
            false => PROGRESS + 8 * self.spread(),
        }
    }

    /// The positions within which holes are worth asking for.
    fn askable(&mut self, at: Point, now: Nanos) -> std::ops::Range<u64> {
        self.reporting.skewed_at = NEVER;
        match &self.window {
            Some(window) if window.received() < self.seen && !self.is_overrun() => {
                let (lost_below, until) = self.lost_below(now);
                self.reporting.skewed_at = until;
                window.received()..lost_below.min(at.position + window.size())
            }
            _ => 0..0,
        }
    }

    #[inline]
    fn review_holes(&mut self, voice: &mut Voice, at: Point, now: Nanos) {
        let range = self.askable(at, now);
        let (Some(window), false) = (&self.window, range.is_empty()) else {
            (self.reporting.ask_at, self.reporting.is_armed) = (NEVER, false);
            self.reporting.retry = FIRST_RETRY;
            return;
        };
        let Reporting { is_armed, is_partial, asked_until, ask_at, .. } = self.reporting;
        let is_awaiting = is_partial && range.start < asked_until;
        let is_new = || window.holes(asked_until..range.end).next().is_some();
        if ask_at == NEVER || !is_armed && !is_awaiting && is_new() {
            self.reporting.ask_at = ask_at.min(now + self.backoff(voice));
            self.reporting.is_armed = true;
        }
    }

    #[inline(never)]
    fn report(&mut self, voice: &mut Voice, at: Point, missed: u64, now: Nanos) {
        let (mut holes, mut count) = ([Hole::new_zeroed(); MOST_HOLES], 0);
        if now >= self.reporting.ask_at {
            let fit = (voice.outlet.mtu - HEADER - size_of::<Report>() - voice.name.len())
                / size_of::<Hole>();
            count = self.list_holes(&mut holes[..fit.min(MOST_HOLES)], voice, at, now);
            self.reporting.ask_at = now + self.next_retry(voice);
            voice.outlet.counters.bump(Counter::GroupRequests);
        }
        self.send(voice, 0, at.into(), missed, &holes[..count], now);
        let heartbeat = self.heartbeat(voice);
        self.reporting.due_at = now + voice.chance.u64(heartbeat / 2..=heartbeat);
        (self.reporting.told, self.reporting.freed) = ((at.position, self.seen), 0);
    }

    /// Returns how many it has put into `holes`.
    fn list_holes(&mut self, holes: &mut [Hole], voice: &Voice, at: Point, now: Nanos) -> usize {
        let range = self.askable(at, now);
        let (Some(window), reporting) = (&self.window, &mut self.reporting) else { return 0 };
        // The answer must fit the port's queue, whatever the size of the datagrams.
        let mut budget = MOST_ASKED.min(u64::from(voice.room()) / 16).max(256);
        let mut count = 0;
        for (hole, place) in window.holes(range.clone()).zip(holes) {
            let len = budget.min(hole.end - hole.start);
            let offset = (hole.start - range.start) as u32;
            *place = Hole { offset: offset.into(), len: (len as u32).into() };
            (reporting.asked_until, budget, count) = (hole.start + len, budget - len, count + 1);
            if budget == 0 {
                break;
            }
        }
        reporting.is_partial = window.holes(reporting.asked_until..range.end).next().is_some();
        reporting.is_armed = false;
        count
    }

    pub fn leave(&mut self, voice: &mut Voice, at: Point, missed: u64, now: Nanos) {
        (0..FAREWELLS).for_each(|_| self.send(voice, Report::LEAVING, at.into(), missed, &[], now));
    }

    fn send(
        &self,
        voice: &mut Voice,
        flags: u8,
        taken: WirePoint,
        missed: u64,
        holes: &[Hole],
        now: Nanos,
    ) {
        let usual = voice.report(now);
        let age = match self.reporting.meeting {
            // The beacons that follow show up a recording of the first.
            Meeting::AtFirstBeacon if self.beacon.age.get() <= usual.age.get() + LONGEST_TRIP => {
                u64::MAX
            }
            Meeting::AtFirstBeacon | Meeting::Later => usual.age.get(),
            Meeting::Again => 0,
        };
        let report = Report {
            echo: self.beacon.age,
            age: age.into(),
            seen: self.seen.into(),
            taken,
            missed: missed.into(),
            flags: flags | if self.beacon.has(Beacon::ENDED) { Report::KNOWS_END } else { 0 },
            ..usual
        };
        let received = self.window.as_ref().map_or(0, |window| window.received());
        let body = [report.as_bytes(), voice.name.as_bytes(), holes.as_bytes()];
        let header = Header::new(Kind::REPORT, self.epoch, received);
        let Some(sealed) = voice.outlet.seal(header, &body) else { return };
        for (feed, track) in self.tracks.iter().enumerate().filter(|(_, track)| track.is_heard()) {
            voice.outlet.queue(feed, track.way.as_ref(), &sealed);
        }
        voice.outlet.release(sealed);
        voice.outlet.flush();
    }
}
