//! Numbers that nobody can guess.

use rustix::rand::{GetRandomFlags, getrandom};

/// From the kernel each time, since a seed in memory would be the same in every forked child.
pub fn random_word() -> u64 {
    let mut bytes = [0; 8];
    let filled = rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()));
    assert_eq!(filled, Ok(bytes.len()), "no node starts without getrandom");
    u64::from_ne_bytes(bytes)
}
