//! Keys: where they come from, what they open, and how they are kept. `docs/security.md` describes them.

mod credential;
mod file;
mod group;
mod lines;
mod log;
mod ring;
mod secret;
mod store;
mod watcher;

use std::io;

pub use file::{create, fuzz, write_new_key};
pub use group::{GroupSecret, GroupSecrets, for_worker};
pub use log::KeyLog;
pub use ring::{GivenKeys, Keyring, MOST_KEYS};
use rustix::rand::{GetRandomFlags, getrandom};
pub use secret::{Secret, TAG_LEN};
pub use store::KeyStore;
pub use watcher::KeyWatcher;

pub fn random<const N: usize>() -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    fill_with_random(&mut bytes).map(|()| bytes)
}

/// The kernel never cuts short a request of up to 256 bytes.
fn fill_with_random(bytes: &mut [u8]) -> io::Result<()> {
    rustix::io::retry_on_intr(|| getrandom(&mut *bytes, GetRandomFlags::empty()))?;
    Ok(())
}
