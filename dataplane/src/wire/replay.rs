//! Which of the latest datagrams have arrived, so that none is taken twice.

const WORDS: usize = 256;

pub struct ReplayWindow {
    largest: u64,
    /// A bit for each number, at that number modulo the window.
    seen: [u64; WORDS],
}

impl ReplayWindow {
    /// A datagram that this many have overtaken counts as seen.
    pub const SPAN: u64 = 64 * (WORDS as u64 - 1);

    /// With every number up to `largest` seen.
    pub fn new(largest: u64) -> Self {
        let mut seen = [u64::MAX; WORDS];
        seen[word(largest)] >>= 63 - largest % 64;
        Self { largest, seen }
    }

    pub fn largest(&self) -> u64 {
        self.largest
    }

    #[inline]
    pub fn is_new(&self, number: u64) -> bool {
        number > self.largest
            || self.largest - number < Self::SPAN && self.seen[word(number)] & bit(number) == 0
    }

    /// Only for a new number of an authentic datagram.
    #[inline]
    pub fn insert(&mut self, number: u64) {
        if number > self.largest {
            for passed in (self.largest / 64..number / 64).take(WORDS) {
                self.seen[(passed + 1) as usize % WORDS] = 0;
            }
            self.largest = number;
        }
        self.seen[word(number)] |= bit(number);
    }
}

fn word(number: u64) -> usize {
    (number / 64) as usize % WORDS
}

fn bit(number: u64) -> u64 {
    1 << (number % 64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_number_within_the_span_is_new_once() {
        let mut rng = fastrand::Rng::with_seed(1);
        let first = (1 << 32) - 77;
        let (mut window, mut seen) = (ReplayWindow::new(first), std::collections::HashSet::new());
        for _ in 0..100_000 {
            let reach = rng.choice([3, 100, 3 * ReplayWindow::SPAN]).unwrap();
            let number = window.largest() + reach / 4 - rng.u64(..reach) + 1;
            let is_within = number > first && number + ReplayWindow::SPAN > window.largest();
            assert_eq!(window.is_new(number), is_within && seen.insert(number));
            if window.is_new(number) {
                window.insert(number);
            }
        }
    }
}
