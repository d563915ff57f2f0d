//! Messages in the library's shared memory, which a peer on this host gets without a copy.

use std::time::Duration;

use spinwire_dataplane::memory::new_shared_pool;
use spinwire_dataplane::protocol::unsent;
use spinwire_dataplane::worker::one_sided;

use super::Worker;
use crate::topology::Topology;
use crate::{Error, Peer, SendError, SetupError, SharedBuffer, SharedPool, Unsent};

impl Worker {
    /// Makes `count` buffers of `len` bytes each, for [`send_shared`](Self::send_shared) on any worker.
    /// The pool holds one descriptor.
    pub fn shared_pool(&self, len: usize, count: usize) -> Result<SharedPool, Error> {
        Topology::of(self.link.node()).near_device(|| {
            new_shared_pool(len, count)
                .map_err(|error| SetupError::Memory(error.to_string()).into())
        })
    }

    /// Sends `buffer` as an active message, and returns its number. It goes back to its pool when the
    /// peer is done with it, or dead.
    ///
    /// A peer on this host maps the pool when it first hears of it, and from then on its handler reads
    /// the buffer itself. Until then, and across a network, the bytes are sent as any others are.
    #[inline]
    pub fn send_shared(
        &mut self,
        peer: Peer,
        channel: u8,
        buffer: SharedBuffer,
    ) -> Result<u64, Unsent> {
        let mut buffer = Some(buffer);
        let sent =
            self.driver.core(|core| Some(core.sender().send_shared(peer, channel, buffer.take()?)));
        sent.flatten()
            .unwrap_or_else(|| Err(unsent(SendError::Unusable, buffer.expect("it was not sent"))))
    }

    /// Has the peer map `pool` now, so that not even the first message is copied, and polls until it has
    /// answered. False if it cannot: it is on another host, or may not read this process's memory.
    pub fn share_pool(
        &mut self,
        peer: Peer,
        pool: &SharedPool,
        timeout: Duration,
    ) -> Result<bool, Error> {
        match self.wait_for(timeout, |core| one_sided::share_pool(core, peer, pool).transpose())? {
            Some(answer) => Ok(answer?),
            None => Err(Error::TimedOut(format!(
                "after {timeout:?}, {} has not mapped the pool; check that it polls, or wait longer",
                self.describe(peer)
            ))),
        }
    }
}
