//! Time as the state machines see it, and their random numbers.

use spinwire_dataplane::base::{MILLISECOND, NEVER, Nanos};

use crate::key::Secret;

/// Time that stands still while this process is stopped or starved, so that its own pause is not
/// counted against its peers.
pub struct RunningTime {
    now: Nanos,
    last_reading: Nanos,
    /// When the control thread meant to wake.
    alarm: Nanos,
}

impl RunningTime {
    pub fn new() -> Self {
        Self { now: 1, last_reading: 0, alarm: NEVER }
    }

    pub fn now(&self) -> Nanos {
        self.now
    }

    /// Takes a reading of the monotonic clock. Lateness beyond `slack` was a pause.
    pub fn advance(&mut self, reading: Nanos, slack: Nanos) {
        let elapsed = reading.saturating_sub(self.last_reading);
        self.last_reading = reading;
        self.now = (self.now + elapsed).min(self.alarm.max(self.now).saturating_add(slack));
    }

    /// Moves on a little, so that what happens next is later than all before it.
    pub fn step(&mut self) {
        self.now += 1;
    }

    pub fn set_alarm(&mut self, alarm: Nanos) {
        self.alarm = alarm;
    }
}

/// The shortest timeout that either end of any connection has lately used.
pub struct ShortestTimeout {
    timeout: Nanos,
    until: Nanos,
}

impl ShortestTimeout {
    /// Longer timeouts ask nothing special of us.
    const RELAXED: Nanos = 1000 * MILLISECOND;

    pub fn new() -> Self {
        Self { timeout: Self::RELAXED, until: 0 }
    }

    pub fn note(&mut self, now: Nanos, timeout: Nanos) {
        let timeout = timeout.max(10 * MILLISECOND);
        if timeout <= self.timeout(now) {
            *self = Self { timeout, until: now + Self::RELAXED };
        }
    }

    pub fn timeout(&self, now: Nanos) -> Nanos {
        if now < self.until { self.timeout } else { Self::RELAXED }
    }
}

/// Unpredictable numbers that a seed can repeat.
pub struct Random {
    seed: Secret,
    drawn: u64,
}

impl Random {
    pub fn new(seed: &[u8]) -> Self {
        Self { seed: Secret::new(seed), drawn: 0 }
    }

    pub fn bytes<const N: usize>(&mut self) -> [u8; N] {
        self.drawn += 1;
        *self.seed.tag(&self.drawn.to_le_bytes()).first_chunk().expect("at most a tag's length")
    }

    /// Never zero.
    pub fn number(&mut self) -> u64 {
        u64::from_le_bytes(self.bytes()).max(1)
    }

    /// How long to wait after `tries` that went unanswered: doubling up to `longest`, and jittered.
    pub fn backoff(&mut self, tries: u32, longest: Nanos) -> Nanos {
        let wait = ((4 * MILLISECOND) << tries.min(16)).min(longest);
        wait / 2 + self.number() % (wait / 2 + 1)
    }
}
