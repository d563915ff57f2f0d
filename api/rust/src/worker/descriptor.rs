//! Sleeping in the program's own `epoll` or `poll`.

use std::os::fd::BorrowedFd;

use spinwire_control::sync::without_signals;
use spinwire_dataplane::worker::{Driver, Waker};

use super::Worker;
use crate::{Error, SendError};

impl Worker {
    /// A descriptor that becomes readable when the worker should be polled, once it is
    /// [armed](Self::arm). Only wait on it: the worker reads it. The first call starts a thread.
    pub fn descriptor(&mut self) -> Result<BorrowedFd<'_>, Error> {
        Ok(started(&mut self.waker, &mut self.driver)?.descriptor())
    }

    /// Says whether the thread may now sleep on the [descriptor](Self::descriptor) and miss nothing.
    ///
    /// Call it last in each turn of a loop that polls, takes what the poll has left, and sends. `work`
    /// is how much that turn did. It polls, handlers included, and after `false` the loop goes on.
    pub fn arm(&mut self, work: usize) -> Result<bool, Error> {
        let waker = started(&mut self.waker, &mut self.driver)?;
        let work = work.max(self.alarm.set().into());
        Ok(waker.arm(work, &mut self.driver).ok_or(SendError::Unusable)?)
    }
}

fn started<'a>(waker: &'a mut Option<Waker>, driver: &mut Driver) -> Result<&'a mut Waker, Error> {
    driver.core(|_| ()).ok_or(SendError::Unusable)?;
    match waker {
        Some(waker) => Ok(waker),
        None => {
            Ok(waker.insert(without_signals(|| Waker::new(driver)).map_err(Error::Descriptor)?))
        }
    }
}
