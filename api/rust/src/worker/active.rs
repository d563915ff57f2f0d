//! Active messages: each goes to the handler of its channel.

use spinwire_dataplane::worker::Recipient;

use super::Worker;
use crate::{
    Buffer, Error, Message, Operation, Peer, Rejected, SendError, Sender, Slot, TimeSource,
};

impl Worker {
    /// Has `handler` take the messages of `channel`, in place of any earlier one. It may reply
    /// through the [`Sender`], and must not block.
    ///
    /// A message whose channel has no handler is not lost: it waits for one, and the sender's later
    /// messages on that channel wait behind it.
    pub fn on_message(
        &mut self,
        channel: u8,
        handler: impl FnMut(&mut Sender<'_>, Message<'_>) + Send + 'static,
    ) {
        self.driver.set_handler(channel, Some(Box::new(handler)));
    }

    /// Removes the handler of `channel`.
    pub fn clear_handler(&mut self, channel: u8) {
        self.driver.set_handler(channel, None);
    }

    /// Sends a copy of `data` as an active message, and returns its number.
    ///
    /// Once accepted it is delivered exactly once, in order with the others on its channel, or
    /// else [`Event::Down`](crate::Event::Down) says that it is in doubt. After
    /// [`SendError::Busy`], poll and try again.
    #[inline(always)]
    pub fn send(&mut self, peer: Peer, channel: u8, data: &[u8]) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.send(peer, channel, data),
        )
    }

    /// As [`send`](Self::send), of `len` bytes that `fill` writes straight into the link's buffer.
    /// It must write them all: the buffer starts out with the bytes of earlier messages.
    #[inline(always)]
    pub fn send_in_place(
        &mut self,
        peer: Peer,
        channel: u8,
        len: usize,
        fill: impl FnOnce(&mut [u8]),
    ) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.send_in_place(peer, channel, len, fill),
        )
    }

    /// Claims room for an active message of up to `len` bytes, which is at most `eager_limit`. Write it,
    /// and then commit or abort. On shared memory the room is in the ring itself.
    #[inline]
    pub fn claim_slot(
        &mut self,
        peer: Peer,
        channel: u8,
        len: usize,
    ) -> Result<Slot<'_>, SendError> {
        self.driver.claim_slot(Recipient::Peer(peer, channel), len)
    }

    /// As [`send`](Self::send), and the receiver sees when it was sent, arrived and was handed over, on `clock`.
    pub fn send_timed(
        &mut self,
        peer: Peer,
        channel: u8,
        data: &[u8],
        clock: TimeSource,
    ) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.send_timed(peer, channel, data, clock),
        )
    }

    /// Sends `buffer` as an active message without copying a large one. Its completion returns it.
    pub fn post_active(
        &mut self,
        peer: Peer,
        channel: u8,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver
            .post(buffer.into(), |core, buffer| core.sender().post_active(peer, channel, buffer))
    }

    /// Packs the messages that `sends` makes into as few packets and system calls as they fit.
    /// They have left when this returns, as far as the peers' credit allows.
    #[inline]
    pub fn batch<T>(
        &mut self,
        sends: impl FnOnce(&mut Sender<'_>) -> Result<T, SendError>,
    ) -> Result<T, SendError> {
        self.driver.batch(sends).unwrap_or(Err(SendError::Unusable))
    }

    /// From now on, small sends that come in a row share UDP packets, for a caller that cannot
    /// [`batch`](Self::batch) them since it does not know when the last has come.
    ///
    /// The first few leave at once. The rest wait for the next poll, but only if a poll
    /// has promptly followed the program's last few bursts. If none comes this time, the control
    /// thread sends them after 200 µs.
    pub fn coalesce_sends(&mut self) -> Result<(), Error> {
        let alarm = self.link.alarm()?;
        Ok(self.driver.core(|core| core.coalesce_sends(alarm)).ok_or(SendError::Unusable)?)
    }
}
