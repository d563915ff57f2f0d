//! Monotonic time from the processor's cycle counter.

/// Nanoseconds, as a span or since a [`Clock`] started.
pub type Nanos = u64;

pub const MICROSECOND: Nanos = 1_000;
pub const MILLISECOND: Nanos = 1_000_000;
/// The deadline of a timer that is not set.
pub const NEVER: Nanos = Nanos::MAX;

#[derive(Clone)]
pub struct Clock {
    source: quanta::Clock,
    start: u64,
}

impl Clock {
    pub fn monotonic() -> Self {
        #[cfg(feature = "simulated-clock")]
        if let Some((clock, _)) = SIMULATED.get() {
            return clock.clone();
        }
        Self::starting_now(quanta::Clock::new())
    }

    /// A clock that stands still until its handle moves it.
    pub fn simulated() -> (Self, std::sync::Arc<quanta::Mock>) {
        let (source, handle) = quanta::Clock::mock();
        (Self::starting_now(source), handle)
    }

    fn starting_now(source: quanta::Clock) -> Self {
        Self { start: source.raw(), source }
    }

    #[inline]
    pub fn now(&self) -> Nanos {
        self.source.delta_as_nanos(self.start, self.source.raw())
    }
}

#[cfg(feature = "simulated-clock")]
static SIMULATED: std::sync::OnceLock<(Clock, std::sync::Arc<quanta::Mock>)> =
    std::sync::OnceLock::new();

/// Nodes that start after the first call have a clock that only these calls move.
#[cfg(feature = "simulated-clock")]
#[allow(unsafe_code)]
#[unsafe(no_mangle)]
pub extern "C" fn spinwire_advance_clock(by: Nanos) {
    SIMULATED.get_or_init(Clock::simulated).1.increment(by);
}
