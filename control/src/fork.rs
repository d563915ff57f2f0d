//! Closing the control sockets in a forked child. Peers take a socket that is there for proof that
//! its node lives, and a child that kept one would have them wait for a parent that is gone. The same goes
//! for all on the listening port, which a successor could not bind.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::os::fd::{AsRawFd, BorrowedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};

use crate::sync::lock;

static DESCRIPTORS: Mutex<Vec<RawFd>> = Mutex::new(Vec::new());

thread_local! {
    static HELD_OVER_FORK: RefCell<Option<MutexGuard<'static, Vec<RawFd>>>> =
        const { RefCell::new(None) };
}

/// Drop it before the sockets.
pub struct ClosedOnFork(Vec<RawFd>);

impl ClosedOnFork {
    pub fn new<'a>(sockets: impl Iterator<Item = BorrowedFd<'a>>) -> Self {
        static HOOKS: Once = Once::new();
        HOOKS.call_once(|| {
            // SAFETY: it takes plain functions, and fails only for lack of memory.
            unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(close)) };
        });
        let descriptors = Vec::from_iter(sockets.map(|socket| socket.as_raw_fd()));
        lock(&DESCRIPTORS).extend(&descriptors);
        Self(descriptors)
    }
}

impl Drop for ClosedOnFork {
    fn drop(&mut self) {
        lock(&DESCRIPTORS).retain(|descriptor| !self.0.contains(descriptor));
    }
}

extern "C" fn hold() {
    let _ = HELD_OVER_FORK.try_with(|held| held.replace(Some(lock(&DESCRIPTORS))));
}

extern "C" fn release() {
    let _ = HELD_OVER_FORK.try_with(RefCell::take);
}

extern "C" fn close() {
    if let Ok(Some(mut descriptors)) = HELD_OVER_FORK.try_with(RefCell::take) {
        let flags = SocketFlags::CLOEXEC;
        let Ok(dummy) = socket_with(AddressFamily::UNIX, SocketType::DGRAM, flags, None) else {
            return;
        };
        for descriptor in descriptors.drain(..) {
            // SAFETY: a socket that leads nowhere takes its number, so its owner may yet close that.
            unsafe { libc::dup3(dummy.as_raw_fd(), descriptor, libc::O_CLOEXEC) };
        }
    }
}
