//! How many of our messages the peer's program has been handed.

use super::probing::Inquiry;

#[derive(Default)]
pub struct Confirmations {
    /// Messages accepted.
    pub sent: u64,
    /// How many of them the peer had handled when we last worked that out.
    known: u64,
    /// The low bits of its latest word on that, which every header carries.
    pub low_bits: u16,
    /// Whether the program is waiting for the count to catch up.
    is_awaited: bool,
}

impl Confirmations {
    /// With all of `sent` handled.
    pub fn settled(sent: u64) -> Self {
        Self { sent, known: sent, low_bits: sent as u16, is_awaited: false }
    }

    /// Low bits can only understate it.
    #[inline]
    pub fn count(&self) -> u64 {
        let count = self.known + u64::from(self.low_bits.wrapping_sub(self.known as u16));
        if count <= self.sent { count } else { self.known }
    }

    /// The same, and remembers it, so that the low bits cannot come round meanwhile.
    #[inline]
    pub fn review(&mut self) -> u64 {
        self.known = self.count();
        self.known
    }

    /// The peer has given the whole count.
    pub fn on_count(&mut self, count: u64) {
        if self.count() < count && count <= self.sent {
            (self.known, self.low_bits) = (count, count as u16);
        }
    }

    /// The program wants to know of all. Says whether that is news.
    pub fn await_all(&mut self) -> bool {
        self.count() < self.sent && !std::mem::replace(&mut self.is_awaited, true)
    }

    /// As of the last [review](Self::review).
    #[inline]
    pub fn inquiry(&mut self) -> Inquiry {
        self.is_awaited &= self.known < self.sent;
        match self.known < self.sent {
            true if self.is_awaited => Inquiry::Urgent,
            true => Inquiry::Idle,
            false => Inquiry::None,
        }
    }
}
