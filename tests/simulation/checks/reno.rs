//! A TCP flow that shares a bottleneck.

use std::collections::VecDeque;

use fastrand::Rng;
use spinwire_dataplane::base::{MICROSECOND, MILLISECOND, Nanos};

use crate::network::Bottleneck;

pub struct Reno {
    delay: Nanos,
    /// When each packet is acknowledged or known lost, and which.
    flight: VecDeque<(Nanos, bool)>,
    window: f64,
    recovering: usize,
    pub bytes: u32,
    rng: Rng,
}

impl Reno {
    /// The time between its turns.
    pub const STEP: Nanos = 100 * MICROSECOND;

    pub fn new(delay: Nanos) -> Self {
        let (flight, rng) = (VecDeque::new(), Rng::with_seed(1));
        Self { delay, flight, window: 10.0, recovering: 0, bytes: 0, rng }
    }

    pub fn turn(&mut self, now: Nanos, link: &mut Bottleneck) {
        while let Some((_, has_passed)) = self.flight.pop_front_if(|(at, _)| *at <= now) {
            self.recovering -= usize::from(self.recovering > 0);
            if has_passed {
                self.window += 1.0 / self.window;
                self.bytes += 1448;
            } else if self.recovering == 0 {
                self.window = f64::max(self.window / 2.0, 2.0);
                self.recovering = self.flight.len() + 1;
            }
        }
        if self.flight.len() < self.window as usize {
            let has_passed = link.pass(now, 1472).is_some();
            // On time to the microsecond, one of the two would always meet the full queue.
            let late = self.rng.u64(..2 * MILLISECOND);
            self.flight.push_back((link.free_at + 2 * self.delay + late, has_passed));
        }
    }
}
