//! When a publisher's stream arrived, for a subscriber whose ports have timestamps.

use std::collections::VecDeque;
use std::ops::Range;

use crate::base::Stamp;

/// Datagrams that the program has yet to take, beyond which further ones get no time.
const MOST: usize = 1 << 16;

/// The part of the stream that each datagram made whole, in order.
#[derive(Default)]
pub struct ArrivalLog(VecDeque<(Range<u64>, Stamp)>);

impl ArrivalLog {
    /// The program has all before the position `taken`.
    pub fn note(&mut self, part: Range<u64>, stamp: Stamp, taken: u64) {
        while self.0.pop_front_if(|(it, _)| it.end <= taken).is_some() {}
        if !part.is_empty() && self.0.len() < MOST {
            self.0.push_back((part, stamp));
        }
    }

    /// When the stream was whole up to `end`.
    pub fn whole_at(&self, end: u64) -> Option<Stamp> {
        let (part, stamp) = self.0.get(self.0.partition_point(|(it, _)| it.end < end))?;
        (part.start < end).then_some(*stamp)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_has_the_time_of_its_last_byte_or_none() {
        let (mut log, at) = (ArrivalLog::default(), Stamp::from_bits);
        for (time, part) in [(1, 0..16), (2, 16..16), (3, 16..64), (4, 128..144)] {
            log.note(part, at(time), 0);
        }
        let times = [16, 24, 64, 128, 144, 152].map(|end| log.whole_at(end).map(Stamp::to_bits));
        assert_eq!(times, [Some(1), Some(3), Some(3), None, Some(4), None]);
        (144..144 + 2 * MOST as u64).for_each(|from| log.note(from..from + 1, at(5), 64));
        assert_eq!((log.0.len(), log.whole_at(64), log.whole_at(144)), (MOST, None, Some(at(4))));
    }
}
