//! The keys of an encrypted connection.
//!
//! They form one chain, along which each direction moves when its sender renews. A nonce is a packet
//! number, whose top bit says which direction it is.

use crate::base::{MILLISECOND, Nanos};
use crate::wire::{ConnectionId, Flags, Form, Header, Key, PacketNumber, ReplayWindow};

/// A key that is in use is renewed after this long, or after so many datagrams.
const SECOND: Nanos = 1000 * MILLISECOND;
const LIFETIME: Nanos = 60 * SECOND;
const MOST_DATAGRAMS: u64 = 1 << 24;
/// How long a renewal waits for the peer to show that it has followed the last one.
const POSTPONEMENT: Nanos = 100 * MILLISECOND;

/// A key, and the bits of a datagram's first byte that say that it was used.
#[derive(Clone, Copy)]
pub struct Phase {
    key: Key,
    bits: u8,
}

impl Phase {
    pub fn first(key: Key) -> Self {
        Self { key, bits: Form::ENCRYPTED }
    }

    pub fn next(&self) -> Self {
        Self { key: self.key.next(), bits: self.bits ^ Form::KEY_PHASE }
    }

    #[inline]
    fn has_sealed(&self, datagram: &[u8]) -> bool {
        datagram[0] & (Form::ENCRYPTED | Form::KEY_PHASE) == self.bits
    }

    /// Leaves the datagram as it would have been sent in the clear, but for its tag.
    #[inline]
    pub fn open(&self, nonce: u64, datagram: &mut [u8]) -> bool {
        let is_authentic = self.key.open_packet(nonce.into(), datagram);
        datagram[0] &= !self.bits;
        datagram[1] &= !Flags::WIDE;
        is_authentic
    }
}

/// The whole of a datagram's number, which lies near `known`.
#[inline]
fn number_of(datagram: &[u8], known: u64) -> Option<u64> {
    let low = PacketNumber::from(Header::of(datagram)?.packet_number);
    known.checked_add_signed((low.0.wrapping_sub(known as u32) as i32).into())
}

/// One direction's place in the chain.
struct Direction {
    current: Phase,
    /// For datagrams that the renewal has overtaken.
    previous: Phase,
    renewals: u64,
    nonce_bit: u64,
}

impl Direction {
    fn new(current: Phase, from: ConnectionId, to: ConnectionId) -> Self {
        Self { current, previous: current, renewals: 0, nonce_bit: u64::from(to.0 > from.0) << 63 }
    }

    fn advance(&mut self, next: Phase) {
        self.previous = std::mem::replace(&mut self.current, next);
        self.renewals += 1;
    }
}

/// Why a datagram was not opened.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unopened {
    Replayed,
    Forged,
}

pub struct Keys {
    outgoing: Direction,
    incoming: Direction,
    /// The first packet number under the outgoing key, if that has been renewed.
    pub renewed_at: Option<u64>,
    /// The next renewal is due at this time, or at this packet number.
    due: (Nanos, u64),
    window: ReplayWindow,
}

impl Keys {
    /// For two ends that are both at `phase`. Each pair has our part first: the ids, which differ, and
    /// the last packet numbers.
    pub fn new(
        phase: Phase,
        [ours, theirs]: [ConnectionId; 2],
        [sent, received]: [u64; 2],
    ) -> Self {
        Self {
            outgoing: Direction::new(phase, ours, theirs),
            incoming: Direction::new(phase, theirs, ours),
            renewed_at: None,
            due: (0, sent),
            window: ReplayWindow::new(received),
        }
    }

    /// The second in which the renewal is due, as far as a dormant connection has room for it.
    pub fn due_second(&self) -> u8 {
        (self.due.0 / SECOND) as u8
    }

    /// Goes on with the lifetime that [`Self::due_second`] ends, unless that is over.
    pub fn resume_lifetime(&mut self, due_second: u8, last_number: u64, now: Nanos) {
        let left = Nanos::from(due_second.wrapping_sub((now / SECOND) as u8)) * SECOND;
        self.due = (if left <= LIFETIME { now + left } else { now }, last_number + MOST_DATAGRAMS);
    }

    pub fn start_lifetime(&mut self, last_number: u64, now: Nanos) {
        self.due = (now + LIFETIME, last_number + MOST_DATAGRAMS);
    }

    /// Where both directions are, and the largest number received, unless one of them is ahead.
    pub fn at_rest(&self) -> Option<(Phase, u64)> {
        (self.outgoing.renewals == self.incoming.renewals)
            .then(|| (self.outgoing.current, self.window.largest()))
    }

    /// `datagram` ends with room for the tag. A chunk's bytes may still be in `source`.
    #[inline(never)]
    pub fn seal(&self, number: u64, datagram: &mut [u8], source: Option<&[u8]>) {
        let Direction { current, nonce_bit, .. } = &self.outgoing;
        datagram[0] |= current.bits;
        current.key.seal_packet((number | nonce_bit).into(), datagram, source);
    }

    /// Decrypts a datagram of our own, so that it can be sealed again under a new number.
    pub fn unseal(&self, last_number: u64, datagram: &mut [u8]) -> bool {
        let Direction { current, previous, nonce_bit, .. } = &self.outgoing;
        let phase = if current.has_sealed(datagram) { current } else { previous };
        number_of(datagram, last_number).is_some_and(|it| phase.open(it | nonce_bit, datagram))
    }

    /// Decrypts a datagram of the peer's in place. Nothing here changes unless it is authentic and new.
    #[inline]
    pub fn open(&mut self, datagram: &mut [u8]) -> Result<(), Unopened> {
        let number = number_of(datagram, self.window.largest()).ok_or(Unopened::Forged)?;
        if !self.window.is_new(number) {
            return Err(Unopened::Replayed);
        }
        let Direction { current, nonce_bit, .. } = &self.incoming;
        let is_authentic = match current.has_sealed(datagram) {
            true => current.open(number | nonce_bit, datagram),
            false => self.open_in_other_phase(number, datagram),
        };
        is_authentic.then(|| self.window.insert(number)).ok_or(Unopened::Forged)
    }

    #[cold]
    fn open_in_other_phase(&mut self, number: u64, datagram: &mut [u8]) -> bool {
        let nonce = number | self.incoming.nonce_bit;
        if number < self.window.largest() {
            return self.incoming.previous.open(nonce, datagram);
        }
        let next = self.incoming.current.next();
        let is_authentic = next.open(nonce, datagram);
        if is_authentic {
            self.incoming.advance(next);
            if self.incoming.renewals > self.outgoing.renewals {
                self.due.0 = 0;
            }
        }
        is_authentic
    }

    #[inline]
    pub fn is_due(&self, last_number: u64, now: Nanos) -> bool {
        now >= self.due.0 || last_number >= self.due.1
    }

    pub fn renew(&mut self, last_number: u64, now: Nanos) {
        self.outgoing.advance(self.outgoing.current.next());
        self.renewed_at = Some(last_number + 1);
        if self.outgoing.renewals < self.incoming.renewals {
            self.postpone(last_number, now)
        } else {
            self.start_lifetime(last_number, now)
        }
    }

    pub fn postpone(&mut self, last_number: u64, now: Nanos) {
        self.due = (now + POSTPONEMENT, last_number + MOST_DATAGRAMS);
    }
}
