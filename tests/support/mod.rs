//! What the whole-system tests share.
#![allow(dead_code, reason = "each test target uses a part")]

pub mod command;
pub mod timing;

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use spinwire::{Node, Peer, SendError, Settings, Worker};

/// Far longer than anything should take on a busy machine, so that only a hang runs into it.
pub const PATIENCE: Duration = Duration::from_secs(60);
/// A peer timeout that is soon over, yet outlasts a pause of a second at one end.
pub const TIMEOUT: Duration = Duration::from_millis(1500);

/// Settings that stay on loopback and give way to other tests.
pub fn settings(link: &str) -> Settings {
    with(Settings::default().bind(Ipv4Addr::LOCALHOST), &[("link", link), ("idle", "yield")])
}

pub fn with(mut settings: Settings, values: &[(&str, &str)]) -> Settings {
    values.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
    settings
}

pub fn worker(settings: Settings) -> Worker {
    Node::start(settings).unwrap().worker().unwrap()
}

/// Bytes that differ with `seed` and repeat at no convenient length.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    const PERIOD: usize = 251 * 256;
    let byte = |at: usize| (at * 31 + at / 251 + seed * 7) as u8;
    let mut bytes = (0..len.min(PERIOD)).map(byte).collect::<Vec<_>>().repeat(len.div_ceil(PERIOD));
    bytes.truncate(len);
    bytes
}

/// Calls `turn` until it says true.
#[track_caller]
pub fn until(mut turn: impl FnMut() -> bool) {
    let start = Instant::now();
    // A nap now and then lets the other end run. On a busy machine a yield would take far longer.
    while !(0..100).any(|_| turn()) {
        assert!(start.elapsed() < PATIENCE, "no progress");
        std::thread::sleep(Duration::from_micros(20));
    }
}

/// Whether a send was accepted; only back-pressure may refuse it.
#[track_caller]
pub fn accepted<T>(sent: Result<T, SendError>) -> bool {
    match sent {
        Ok(_) => true,
        Err(SendError::Busy) => false,
        Err(error) => panic!("{error}"),
    }
}

/// Two connected workers of two nodes, for one thread to drive.
pub struct Pair {
    pub near: Worker,
    pub far: Worker,
    pub to_far: Peer,
    pub to_near: Peer,
}

impl Pair {
    pub fn new(settings: Settings) -> Self {
        let (mut near, mut far) = (worker(settings.clone()), worker(settings));
        let to_far = near.connect(&far.address()).unwrap();
        let to_near = far.connect(&near.address()).unwrap();
        Self { near, far, to_far, to_near }
    }

    /// Polls both until `done` says true.
    #[track_caller]
    pub fn until(&mut self, mut done: impl FnMut(&mut Self) -> bool) {
        until(|| {
            self.near.poll();
            self.far.poll();
            done(self)
        });
    }
}

pub fn counter(worker: &mut Worker, name: &str) -> u64 {
    worker.counters().get(name).unwrap()
}
