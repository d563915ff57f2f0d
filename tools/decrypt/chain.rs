//! Following one direction of a connection along its chain of keys.
//!
//! A datagram shows only the lowest bit of its count of renewals, and the low half of its number. In a
//! capture that begins late, the rest is found by trial.

use std::iter::successors;

use spinwire_dataplane::wire::{ConnectionId, Form, Header, Key};

/// How many keys are tried for the first datagram, and how many more after a gap.
const MOST_RENEWALS: usize = 1 << 16;
const LONGEST_GAP: usize = 1 << 10;
/// A key lasts for 2^24 datagrams or a few more, so the high half rises more slowly than this.
const RENEWALS_PER_WRAP: usize = 224;

pub struct Chain {
    first: Key,
    /// Where the last datagram was.
    place: Place,
    has_opened: bool,
    misses: u64,
}

#[derive(Clone, Copy)]
struct Place {
    /// The key before the datagram's own, if there is one, as a renewal may overtake datagrams.
    key: Key,
    renewals: usize,
    number: u64,
}

impl Chain {
    pub fn new(id: ConnectionId, first: Key) -> Self {
        let place = Place { key: first, renewals: 0, number: id.origin().0.0.into() };
        Self { first, place, has_opened: false, misses: 0 }
    }

    /// The datagram with its body in the clear.
    pub fn open(&mut self, datagram: &[u8]) -> Option<Vec<u8>> {
        let low = Header::of(datagram)?.packet_number.get();
        let Place { key, renewals, number } = self.place;
        let near = number.wrapping_add_signed((low.wrapping_sub(number as u32) as i32).into());
        let found = search(datagram, key, renewals..renewals + 3, |_| [near]).or_else(|| {
            // A full search may take seconds, so a damaged capture gets ever fewer of them.
            if self.misses != 0 && !self.misses.is_power_of_two() {
                return None;
            }
            let most = if self.has_opened { renewals + LONGEST_GAP } else { MOST_RENEWALS };
            search(datagram, self.first, 0..most, |renewals| {
                let highest = 1 + (renewals + 1) / RENEWALS_PER_WRAP;
                (0..=highest as u64).map(move |high| high << 32 | u64::from(low))
            })
        });
        let Some((place, clear)) = found else {
            self.misses += 1;
            return None;
        };
        (self.place, self.has_opened) = (place, true);
        Some(clear)
    }
}

/// Tries `key` and those after it, each with the `numbers` that it may have sealed.
fn search<Numbers: IntoIterator<Item = u64>>(
    datagram: &[u8],
    key: Key,
    renewals: std::ops::Range<usize>,
    numbers: impl Fn(usize) -> Numbers,
) -> Option<(Place, Vec<u8>)> {
    let header = Header::of(datagram)?;
    let phase = usize::from(header.form & Form::KEY_PHASE != 0);
    // The initiator's id is the greater, by this bit.
    let direction = header.id().0 & 1 << 63;
    let (mut before, mut clear) = ((key, renewals.start), datagram.to_vec());
    for (renewals, key) in renewals.zip(successors(Some(key), |key| Some(key.next()))) {
        for number in numbers(renewals).into_iter().take_while(|_| renewals % 2 == phase) {
            if key.open_packet((number | direction).into(), &mut clear) {
                return Some((Place { key: before.0, renewals: before.1, number }, clear));
            }
            clear.copy_from_slice(datagram);
        }
        before = (key, renewals);
    }
    None
}
