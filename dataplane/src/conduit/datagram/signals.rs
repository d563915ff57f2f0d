//! [`Signals`] as records, which may overtake each other. The highest serial counts.

use zerocopy::FromBytes;

use crate::wire::{SignalRecord, Signals};

#[derive(Default)]
pub struct SignalExchange {
    /// Ours, until they are queued.
    pub unsent: Option<Signals>,
    pub theirs: Signals,
    /// Of the last sent, and of the last received since the connection woke.
    pub serial: u16,
    their_serial: Option<u16>,
}

impl SignalExchange {
    /// The record that is to be sent, if any is.
    #[inline]
    pub fn record(&self, handled: u64) -> Option<SignalRecord> {
        let words = self.unsent?.to_words().map(Into::into);
        Some(SignalRecord {
            words,
            handled: handled.into(),
            serial: self.serial.wrapping_add(1).into(),
        })
    }

    pub fn on_queued(&mut self) {
        (self.unsent, self.serial) = (None, self.serial.wrapping_add(1));
    }

    /// Gives the count of handled messages in a record, unless `body` is none.
    pub fn on_record(&mut self, body: &[u8]) -> Option<u64> {
        let record = SignalRecord::read_from_bytes(body).ok()?;
        if self.their_serial.is_none_or(|last| record.serial.get().wrapping_sub(last) as i16 > 0) {
            self.their_serial = Some(record.serial.get());
            self.theirs = Signals::from_words(record.words.map(|word| word.get()));
        }
        Some(record.handled.get())
    }
}
