//! Receiving from a publisher on the network: what has come, and what is lost.

use super::arrivals::ArrivalLog;
use super::buffer::ReceiveBuffer;
use super::congestion::CongestionWindow;
use super::context::Context;
use super::delivery::Subscriber;
use super::path_mtu::PathMtu;
use crate::base::{MILLISECOND, NEVER, Nanos};
use crate::link::Destination;
use crate::link::shm::Read;
use crate::wire::group::{Beacon, ENTRY_HEADER, Entry, FAR, Point};

/// A feed that has brought nothing for this long, while another has, is not waited for.
const SKEW: Nanos = 10 * MILLISECOND;

/// What one feed has shown of the publisher.
#[derive(Default)]
pub struct FeedState {
    /// The highest position that it has brought or announced.
    seen: u64,
    /// The same of the volume, or zero before the first, and what it has lost of that.
    volume: u64,
    lost: u64,
    /// Since when it has stood still behind another feed.
    behind_since: Nanos,
    /// The age in its latest beacon.
    age: Nanos,
    /// The publisher's port as it was last announced, and once that is resolved.
    pub address: Vec<u8>,
    pub destination: Option<Destination>,
}

impl FeedState {
    pub fn is_heard(&self) -> bool {
        self.age != 0
    }
}

pub struct Reception {
    /// The latest.
    pub beacon: Beacon,
    /// Made on a helper thread.
    pub buffer: Option<ReceiveBuffer>,
    pub feeds: Vec<FeedState>,
    /// The highest of each over the feeds.
    pub seen: u64,
    pub volume: u64,
    pub window: CongestionWindow,
    pub path: PathMtu,
    pub arrivals: ArrivalLog,
}

impl Reception {
    pub fn new(beacon: Beacon, cx: &Context) -> Self {
        let state = |_| FeedState { behind_since: NEVER, ..FeedState::default() };
        let feeds = cx.feeds.ports.iter().map(state).collect();
        let (window, path) = (CongestionWindow::new(cx.unit(&beacon)), PathMtu::new(cx.feeds.mtu));
        Self {
            beacon,
            buffer: None,
            feeds,
            seen: 0,
            volume: 0,
            window,
            path,
            arrivals: ArrivalLog::default(),
        }
    }

    /// The publisher has admitted us. What it sent before that is not lost.
    pub fn start_at(&mut self, start: Point) {
        self.feeds.iter_mut().for_each(|state| (state.volume, state.lost) = (0, 0));
        (self.window, self.path) =
            (CongestionWindow::new(self.window.unit), PathMtu::new(self.path.mtu));
        self.jump(start);
    }

    /// `feed` has brought the publisher's `volume`, and the last `amount` of it has just arrived.
    #[inline]
    pub fn count(&mut self, cx: &Context, feed: usize, volume: u64, amount: u64) {
        let state = &mut self.feeds[feed];
        if state.volume != 0 {
            state.lost += volume.saturating_sub(state.volume + amount);
        }
        state.volume = state.volume.max(volume);
        // The best feed sets the pace, since it alone would do.
        if state.lost != 0
            && let Some(lost @ 1..) = self.working(cx.now).map(|state| state.lost).min()
        {
            self.feeds.iter_mut().for_each(|state| state.lost = 0);
            self.window.on_loss(lost, self.volume, cx.room());
        }
        if volume > self.volume {
            self.volume = volume;
            self.window.on_arrival(amount, volume, cx.room());
        }
    }

    fn working(&self, now: Nanos) -> impl Iterator<Item = &FeedState> {
        self.feeds.iter().filter(move |state| now < state.behind_since.saturating_add(SKEW))
    }

    pub fn received(&self) -> u64 {
        self.buffer.as_ref().map_or(0, ReceiveBuffer::received)
    }

    /// Everything up to `position` has been sent on `feed`.
    #[inline]
    pub fn see(&mut self, feed: usize, position: u64, now: Nanos) {
        if position <= self.feeds[feed].seen {
            return;
        }
        (self.feeds[feed].seen, self.feeds[feed].behind_since) = (position, NEVER);
        self.seen = self.seen.max(position);
        for state in self.feeds.iter_mut().filter(|state| state.seen < self.seen) {
            state.behind_since = state.behind_since.min(now);
        }
    }

    /// Says whether the beacon is newer than any that its feed has brought.
    pub fn on_beacon(&mut self, feed: usize, beacon: &Beacon) -> bool {
        let (age, state) = (beacon.age.get(), &mut self.feeds[feed]);
        let is_new = age > state.age;
        state.age = state.age.max(age);
        if age > self.beacon.age.get() {
            self.beacon = *beacon;
        }
        is_new
    }

    /// What is missing before this position is lost on every feed that works, and is still so at the
    /// time that comes with it unless something arrives.
    pub fn lost_below(&self, now: Nanos) -> (u64, Nanos) {
        let each = self.working(now).map(|it| (it.seen, it.behind_since.saturating_add(SKEW)));
        each.min().unwrap_or((self.seen, NEVER))
    }

    /// Whether something is missing that the publisher no longer holds.
    #[inline]
    pub fn is_overrun(&self) -> bool {
        self.buffer.as_ref().is_some_and(|buffer| buffer.received() < self.beacon.floor.get())
    }

    #[inline]
    pub fn read(&self, at: Point, flag: u64, to: &mut Subscriber) -> Read {
        if let Some(buffer) = &self.buffer
            && let Some(header) = buffer.header(at.position)
        {
            let Some((len, stride)) = Entry::parse(header ^ flag, buffer.size()) else {
                return Read::Corrupt;
            };
            if at.position + stride <= buffer.received() {
                buffer.copy(at.position + ENTRY_HEADER as u64, to.room(len));
                return Read::Message(stride);
            }
        }
        if self.is_overrun() || self.beacon.has(Beacon::ENDED) { Read::Halted } else { Read::Empty }
    }

    pub fn resume_point(&self) -> Option<Point> {
        self.beacon.resume.get().filter(|_| self.is_overrun())
    }

    pub fn jump(&mut self, to: Point) {
        self.buffer.iter_mut().for_each(|buffer| buffer.skip_to(to.position));
        self.path.stuck_at = self.received();
    }

    pub fn extent(&self) -> (u64, bool) {
        (self.beacon.next.get().min(FAR), self.beacon.has(Beacon::ENDED))
    }
}
