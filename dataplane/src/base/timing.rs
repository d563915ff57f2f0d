//! The system's clocks, on which messages are timed.

use std::num::NonZeroU64;

use rustix::time::{ClockId, clock_gettime};

use super::{MICROSECOND, Nanos};

/// The clock on which a message is timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TimeSource {
    /// `CLOCK_MONOTONIC`: never steps, but compares only within one host.
    Monotonic = 1,
    /// `CLOCK_REALTIME`: compares between hosts as well as they are synchronised.
    Realtime = 2,
}

impl TimeSource {
    /// The time on this clock, in nanoseconds.
    pub fn now_ns(self) -> u64 {
        let time = clock_gettime(match self {
            Self::Monotonic => ClockId::Monotonic,
            Self::Realtime => ClockId::Realtime,
        });
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }

    /// The label of a record on `channel` that is timed on this clock.
    pub(crate) fn label(self, channel: u8) -> u32 {
        u32::from(channel) | (self as u32) << 8
    }

    pub(crate) fn of_label(label: u32) -> Option<Self> {
        [Self::Monotonic, Self::Realtime].into_iter().find(|&clock| clock as u32 == label >> 8)
    }

    /// What `read` gives of another clock, and the time on this one just afterwards. It reads again if
    /// the thread was held up between the two.
    pub(crate) fn compare<T>(self, mut read: impl FnMut() -> T) -> (T, u64) {
        const TRIES: usize = 4;
        const CLOSE: Nanos = 10 * MICROSECOND;
        let mut tries = 1;
        loop {
            let (before, other, after) = (self.now_ns(), read(), self.now_ns());
            if after.wrapping_sub(before) < CLOSE || tries == TRIES {
                return (other, after);
            }
            tries += 1;
        }
    }
}

/// When a timed message was sent, arrived, and was handed over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Timing {
    /// The clock that the sender chose.
    pub clock: TimeSource,
    /// When it was sent or published, on the sender's host.
    pub sent_ns: u64,
    /// When it reached this host's adapter or kernel, which takes the `timestamps` setting here. Through
    /// shared memory it is `sent_ns`.
    pub arrived_ns: Option<u64>,
    /// When the program was given it, on this host.
    pub received_ns: u64,
}

impl Timing {
    /// That of a message which is being handed over now.
    pub(crate) fn new(clock: TimeSource, sent_ns: u64, arrived: Option<Stamp>) -> Self {
        let (arrived_ns, received_ns) = (arrived.map(|it| it.on(clock)), clock.now_ns());
        Self { clock, sent_ns, arrived_ns: arrived_ns.map(|it| it.min(received_ns)), received_ns }
    }
}

/// A time on either clock, in one word.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stamp(NonZeroU64);

impl Stamp {
    const IS_REALTIME: u64 = 1 << 63;

    pub fn new(clock: TimeSource, ns: u64) -> Self {
        let flag = if clock == TimeSource::Realtime { Self::IS_REALTIME } else { 0 };
        Self::from_bits(ns & !Self::IS_REALTIME | flag)
    }

    pub fn from_bits(bits: u64) -> Self {
        Self(NonZeroU64::new(bits).unwrap_or(NonZeroU64::MIN))
    }

    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    pub fn clock(self) -> TimeSource {
        match self.to_bits() & Self::IS_REALTIME {
            0 => TimeSource::Monotonic,
            _ => TimeSource::Realtime,
        }
    }

    pub fn later(self, other: Self) -> Self {
        if other.on(self.clock()) > self.on(self.clock()) { other } else { self }
    }

    /// The time on `clock`. On the other than its own, that is off by any step of the real time since.
    pub fn on(self, clock: TimeSource) -> u64 {
        let ns = self.to_bits() & !Self::IS_REALTIME;
        if clock == self.clock() {
            return ns;
        }
        let (own_now, now) = clock.compare(|| self.clock().now_ns());
        now.saturating_sub(own_now.saturating_sub(ns))
    }
}

#[cfg(test)]
mod tests {
    use super::TimeSource::{Monotonic, Realtime};
    use super::*;

    #[test]
    fn a_stamp_keeps_its_age_on_the_other_clock() {
        const AGE: u64 = 1_000_000_000;
        for (own, other) in [(Monotonic, Realtime), (Realtime, Monotonic)] {
            let (before, ns) = (other.now_ns(), own.now_ns() - AGE);
            let stamp = Stamp::from_bits(Stamp::new(own, ns).to_bits());
            assert_eq!((stamp.clock(), stamp.on(own)), (own, ns));
            assert!([before, stamp.on(other) + AGE, other.now_ns()].is_sorted());
        }
    }

    #[test]
    fn nothing_arrives_after_it_is_handed_over() {
        for clock in [Monotonic, Realtime] {
            let timing = Timing::new(Realtime, 0, Some(Stamp::new(clock, u64::MAX)));
            assert!(timing.arrived_ns.is_some_and(|it| it <= timing.received_ns));
        }
    }
}
