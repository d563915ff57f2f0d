//! What happens to a datagram between two ports.

use std::collections::{BTreeMap, HashMap};

use fastrand::Rng;
use spinwire_dataplane::base::{NEVER, Nanos};

use crate::nonces::Nonces;

/// The same for every path. Chances are for each datagram.
#[derive(Clone, Copy, Debug)]
pub struct Weather {
    pub delay: Nanos,
    /// What each port sends, and takes from its switch, in Gbit/s.
    pub rate: u64,
    /// The bytes that a switch queues for one port before it drops.
    pub queue: u64,
    pub loss: f64,
    /// The chance that the next few datagrams are all lost.
    pub bursts: f64,
    pub duplication: f64,
    pub reordering: f64,
    /// The longest that a reordered or duplicated datagram is late.
    pub lateness: Nanos,
    /// The chance that a bit is flipped or the end cut off.
    pub damage: f64,
    /// The chance that another job's datagram comes along.
    pub strangers: f64,
    /// Longer datagrams vanish.
    pub path_mtu: usize,
}

impl Weather {
    /// A round trip of 7 µs between hosts that answer at once.
    pub const FAIR: Self = Self {
        delay: 3_500,
        rate: 100,
        queue: 16 << 20,
        loss: 0.0,
        bursts: 0.0,
        duplication: 0.0,
        reordering: 0.0,
        lateness: 0,
        damage: 0.0,
        strangers: 0.0,
        path_mtu: usize::MAX,
    };

    /// The same paths without their faults.
    pub fn healed(self) -> Self {
        Self { delay: self.delay, rate: self.rate, queue: self.queue, ..Self::FAIR }
    }
}

/// One direction of one rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Path {
    pub from: usize,
    pub to: usize,
    pub rail: usize,
}

/// A slow link to one host, with a queue that drops what does not fit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Bottleneck {
    pub megabits: u64,
    pub queue: u64,
    pub passed: u64,
    pub dropped: u64,
    pub free_at: Nanos,
}

impl Bottleneck {
    /// When `len` bytes that come at `now` are through.
    pub fn pass(&mut self, now: Nanos, len: usize) -> Option<Nanos> {
        let time_for = |bytes: u64| 8000 * bytes / self.megabits;
        let through = self.free_at.max(now) + time_for(len as u64);
        if through > now + time_for(self.queue) {
            self.dropped += 1;
            return None;
        }
        (self.passed, self.free_at) = (self.passed + 1, through);
        Some(through)
    }
}

pub type Filter = Box<dyn FnMut(Path, &[u8]) -> bool>;

pub struct Network {
    pub weather: Weather,
    /// Paths that carry nothing.
    pub cuts: Vec<Path>,
    /// By the host that each leads to.
    pub bottlenecks: HashMap<usize, Bottleneck>,
    /// Sees every datagram first, and says whether it passes.
    pub filter: Option<Filter>,
    pub nonces: Nonces,
    rng: Rng,
    burst_left: u32,
    /// By time of arrival, and then in the order sent.
    travelling: BTreeMap<(Nanos, u64), (Path, Vec<u8>)>,
    launched: u64,
    /// When each host's port on each rail has sent all that it was given, and its switch has.
    port_free: HashMap<(usize, usize), Nanos>,
    switch_free: HashMap<(usize, usize), Nanos>,
    /// Datagrams that have yet to leave their port, by when they will have.
    leaving: BTreeMap<(Nanos, u64), (Path, Vec<u8>)>,
}

impl Network {
    pub fn new(rng: Rng, weather: Weather) -> Self {
        Self {
            weather,
            cuts: Vec::new(),
            bottlenecks: HashMap::new(),
            filter: None,
            nonces: Nonces::default(),
            rng,
            burst_left: 0,
            travelling: BTreeMap::new(),
            launched: 0,
            port_free: HashMap::new(),
            switch_free: HashMap::new(),
            leaving: BTreeMap::new(),
        }
    }

    pub fn next_event(&self) -> Nanos {
        let firsts = [self.leaving.first_key_value(), self.travelling.first_key_value()];
        firsts.into_iter().flatten().map(|(key, _)| key.0).min().unwrap_or(NEVER)
    }

    /// A datagram that has arrived by `now`.
    pub fn arrival(&mut self, now: Nanos) -> Option<(Path, Vec<u8>)> {
        while let Some(first) = self.leaving.first_entry().filter(|first| first.key().0 <= now) {
            let (path, datagram) = first.remove();
            self.switch(now, path, datagram);
        }
        Some(self.travelling.first_entry().filter(|first| first.key().0 <= now)?.remove())
    }

    pub fn send(&mut self, now: Nanos, path: Path, datagram: Vec<u8>) {
        self.nonces.check(&datagram);
        if self.filter.as_mut().is_none_or(|passes| passes(path, &datagram)) {
            let duration = self.time_for(datagram.len() as u64);
            let free = self.port_free.entry((path.from, path.rail)).or_default();
            *free = now.max(*free) + duration;
            self.launched += 1;
            self.leaving.insert((*free, self.launched), (path, datagram));
        }
    }

    /// Has `datagram` arrive at `time`, whatever the weather.
    pub fn inject(&mut self, time: Nanos, path: Path, datagram: Vec<u8>) {
        self.launched += 1;
        self.travelling.insert((time, self.launched), (path, datagram));
    }

    fn time_for(&self, bytes: u64) -> Nanos {
        (8 * bytes).div_ceil(self.weather.rate)
    }

    fn happens(&mut self, chance: f64) -> bool {
        chance > 0.0 && self.rng.f64() < chance
    }

    fn switch(&mut self, now: Nanos, path: Path, mut datagram: Vec<u8>) {
        let weather = self.weather;
        if self.happens(weather.bursts) {
            self.burst_left = self.rng.u32(2..40);
        }
        if self.burst_left > 0 && weather.bursts > 0.0 {
            self.burst_left -= 1;
            return;
        } else if self.happens(weather.loss)
            || datagram.len() > weather.path_mtu
            || self.cuts.contains(&path)
        {
            return;
        }
        let (duration, longest) =
            (self.time_for(datagram.len() as u64), self.time_for(weather.queue));
        let free = self.switch_free.entry((path.to, path.rail)).or_default();
        if *free > now + longest {
            return;
        }
        *free = now.max(*free) + duration;
        let narrow = self.bottlenecks.get_mut(&path.to);
        let through = narrow.map_or(Some(*free), |it| it.pass(*free, datagram.len()));
        let Some(mut time) = through.map(|time| time + weather.delay) else { return };

        if self.happens(weather.duplication) {
            let late = time + self.rng.u64(..=weather.lateness);
            self.inject(late, path, datagram.clone());
        }
        if self.happens(weather.strangers) {
            let mut foreign = datagram.clone();
            let end = if self.rng.bool() { 16 } else { foreign.len() };
            self.rng.fill(&mut foreign[8..end]);
            self.inject(time, path, foreign);
        }
        if self.happens(weather.damage) {
            match self.rng.usize(..datagram.len()) {
                place if self.rng.bool() => datagram.truncate(place),
                place => datagram[place] ^= 1 << self.rng.u8(..8),
            }
        }
        if self.happens(weather.reordering) {
            time += self.rng.u64(..=weather.lateness);
        }
        self.inject(time, path, datagram);
    }
}
