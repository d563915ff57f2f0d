//! The descriptor of a queue or a counter: an epoll set of its workers' descriptors, and of an eventfd
//! for what other threads do.

use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, OnceLock};

use rustix::event::{EventfdFlags, epoll, eventfd};

use crate::errno::{Errno, Result, explained};
use crate::sys::*;

pub struct WaitObject {
    set: OwnedFd,
    own: OwnedFd,
}

fn refusal(error: rustix::io::Errno) -> Errno {
    let text = format!("cannot make a descriptor to wait on: {error}; check `ulimit -n`");
    explained(error.raw_os_error() as u32, text)
}

impl WaitObject {
    fn new() -> Result<Self> {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).map_err(refusal)?;
        let own = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).map_err(refusal)?;
        let object = Self { set, own };
        object.watch(std::os::fd::AsFd::as_fd(&object.own))?;
        Ok(object)
    }

    pub fn descriptor(&self) -> RawFd {
        self.set.as_raw_fd()
    }

    pub fn watch(&self, other: BorrowedFd<'_>) -> Result<()> {
        match epoll::add(&self.set, other, epoll::EventData::new_u64(0), epoll::EventFlags::IN) {
            Err(rustix::io::Errno::EXIST) => Ok(()),
            added => added.map_err(refusal),
        }
    }

    pub fn signal(&self) {
        // It fails only when it is readable already.
        let _ = rustix::io::write(&self.own, &1_u64.to_ne_bytes());
    }

    pub fn clear(&self) {
        let _ = rustix::io::read(&self.own, &mut [0; 8]);
    }
}

/// What a program chose to wait with. A descriptor is made when it is first asked for.
pub struct Waiting {
    kind: fi_wait_obj,
    object: OnceLock<Arc<WaitObject>>,
}

impl Waiting {
    pub fn new(kind: fi_wait_obj) -> Result<Self> {
        let kind = match kind {
            FI_WAIT_NONE | FI_WAIT_YIELD => kind,
            FI_WAIT_UNSPEC | FI_WAIT_FD => FI_WAIT_FD,
            _ => return Err(Errno(FI_ENOSYS)),
        };
        Ok(Self { kind, object: OnceLock::new() })
    }

    pub fn kind(&self) -> fi_wait_obj {
        self.kind
    }

    pub fn object(&self) -> Result<&Arc<WaitObject>> {
        if self.kind != FI_WAIT_FD {
            return Err(explained(FI_EINVAL, "it has no descriptor; open it with FI_WAIT_FD"));
        } else if let Some(object) = self.object.get() {
            return Ok(object);
        }
        let made = WaitObject::new()?;
        Ok(self.object.get_or_init(|| made.into()))
    }

    pub fn signal(&self) {
        self.object.get().inspect(|object| object.signal());
    }
}
