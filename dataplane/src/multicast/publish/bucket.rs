//! A token bucket, which caps a rate of bytes.

use crate::base::{MAX_PACKET, Nanos};

/// Tokens are billionths of a byte, which is what a nanosecond earns of a rate.
const UNIT: u64 = 1_000_000_000;

pub struct TokenBucket {
    tokens: u64,
    most: u64,
    filled_at: Nanos,
    bytes_per_second: u64,
}

impl TokenBucket {
    /// It starts with `burst` bytes, and saves up no more.
    pub fn new(bytes_per_second: u64, burst: u64, now: Nanos) -> Self {
        let most = burst.saturating_mul(UNIT);
        Self { tokens: most, most, filled_at: now, bytes_per_second: bytes_per_second.max(1) }
    }

    #[inline]
    pub fn add_share(&mut self, bytes: usize, percent: u8) {
        self.add(bytes as u64 * u64::from(percent) * (UNIT / 100));
    }

    #[inline]
    fn add(&mut self, tokens: u64) {
        self.tokens = self.tokens.saturating_add(tokens).min(self.most);
    }

    /// When it covers any datagram.
    pub fn ready_at(&self) -> Nanos {
        let shortfall = (MAX_PACKET as u64 * UNIT).saturating_sub(self.tokens);
        self.filled_at + shortfall.div_ceil(self.bytes_per_second)
    }

    /// Takes `bytes` once it is [ready](Self::ready_at).
    pub fn take(&mut self, bytes: usize, now: Nanos) {
        let elapsed = now - std::mem::replace(&mut self.filled_at, now);
        self.add(elapsed.saturating_mul(self.bytes_per_second));
        self.tokens -= bytes as u64 * UNIT;
    }
}
