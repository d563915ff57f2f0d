//! Keeping a ring's reader off the heels of a writer that streams.
//!
//! A reader that is close behind takes cache lines from the writer before they are filled, which
//! cuts the rate to a third. So in a long, dense stream that we do not answer, the reader keeps its
//! distance. Requests and replies, and bursts, are never held up.

use super::{MICROSECOND, Nanos};

/// A poll that found fewer messages than this does not start a stream, and skips the clock.
const STREAMING: usize = 3;
/// A stream is at least this many messages, on average at most this far apart.
const LONG: u64 = 1024;
const DENSE: Nanos = 100;
const REST: Nanos = 8 * MICROSECOND;

pub struct Pace {
    /// The most messages in a poll that is no news.
    ignores: usize,
    /// Zero unless the reader is resting.
    resting_until: Nanos,
    /// The stream so far, and the time by which it must go on to count as one.
    messages: u64,
    lapses_at: Nanos,
    /// Our count of messages to the writer when the stream began.
    sent: u64,
}

impl Default for Pace {
    fn default() -> Self {
        Self { ignores: STREAMING - 1, resting_until: 0, messages: 0, lapses_at: 0, sent: 0 }
    }
}

impl Pace {
    #[inline(always)]
    pub fn is_resting(&mut self, now: impl FnOnce() -> Nanos) -> bool {
        if self.resting_until != 0 && now() >= self.resting_until {
            self.resting_until = 0;
        }
        self.resting_until != 0
    }

    /// Whether a poll that took `count` messages is worth reading the clock for.
    #[inline(always)]
    pub fn cares_about(&self, count: usize) -> bool {
        count > self.ignores
    }

    /// A poll took `count` messages.
    pub fn on_read(
        &mut self,
        count: usize,
        is_far_behind: impl FnOnce() -> bool,
        sent: u64,
        now: Nanos,
    ) {
        if sent != self.sent || now > self.lapses_at + count as Nanos * DENSE {
            (self.messages, self.sent) = (0, sent);
        }
        self.messages += count as u64;
        self.ignores = if self.messages >= LONG { 0 } else { STREAMING - 1 };
        self.lapses_at = now + MICROSECOND;
        if self.messages >= LONG && !is_far_behind() {
            self.resting_until = now + REST;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the reader ever rests in 10,000 polls of eight messages each.
    fn rests(apart: Nanos, answer_every: u64) -> bool {
        let mut pace = Pace::default();
        (1..10_000).any(|poll| {
            pace.on_read(8, || false, poll / answer_every, poll * apart);
            pace.is_resting(|| poll * apart)
        })
    }

    #[test]
    fn only_a_dense_stream_without_answers_is_let_ahead() {
        assert!(rests(200, u64::MAX));
        assert!(!rests(200, 64));
        assert!(!rests(5_000, u64::MAX));
    }
}
