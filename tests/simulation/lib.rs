//! The shipping workers on a simulated clock and network. `docs/testing.md` says how to run it.
//!
//! A [`world::World`] joins [`host::Host`]s through a [`network::Network`] and plays their control
//! threads. Nothing in it reads real time or unseeded chance, so a seed replays exactly.

pub mod cluster;
pub mod group;
pub mod host;
pub mod hostile;
pub mod network;
pub mod nonces;
pub mod scenario;
pub mod workload;
pub mod world;

#[cfg(test)]
mod checks;

use fastrand::Rng;

/// A number from `low` to `high`, as likely to be of one magnitude as of another.
pub fn spread(rng: &mut Rng, low: u64, high: u64) -> u64 {
    let most = (high - low) >> rng.u32(0..=(high - low).max(1).ilog2());
    low + rng.u64(most / 2..=most)
}

/// One of `options`.
pub fn pick<T: Copy>(rng: &mut Rng, options: &[T]) -> T {
    options[rng.usize(..options.len())]
}

/// `len` bytes of noise that depend on `key`, so that a payload need not be kept to be checked.
pub fn payload(key: usize, len: usize) -> &'static [u8] {
    static NOISE: std::sync::LazyLock<Vec<u8>> = std::sync::LazyLock::new(|| {
        let mut noise = vec![0; 5 << 20];
        Rng::with_seed(0).fill(&mut noise);
        noise
    });
    &NOISE[key * 61 % (1 << 20)..][..len]
}
