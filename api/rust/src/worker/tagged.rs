//! Tagged messages: each is matched with a receive, by MPI's rules.

use std::time::Duration;

use spinwire_dataplane::worker::Core;

use super::Worker;
use crate::{
    Buffer, Claim, Completion, Envelope, Error, Operation, Outcome, Peer, Rejected, Selector,
    SendError, Status,
};

impl Worker {
    /// Sends a copy of `data` as a tagged message, and returns its number. It has no completion.
    ///
    /// One sender's tagged messages never overtake each other. After [`SendError::Busy`], poll and
    /// try again.
    #[inline(always)]
    pub fn send_tagged(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        data: &[u8],
    ) -> Result<u64, SendError> {
        self.driver.send(
            #[inline(always)]
            move |sender| sender.send_tagged(peer, envelope, data),
        )
    }

    /// Sends `buffer` as a tagged message without copying a large one. Its completion returns it.
    #[inline]
    pub fn post_send(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver
            .post(buffer.into(), |core, buffer| core.sender().post_send(peer, envelope, buffer))
    }

    /// Receives the oldest message that `selector` takes into `buffer`, whose length is the room.
    /// Of several receives that fit a message, the oldest gets it.
    #[inline(always)]
    pub fn post_receive(
        &mut self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver.post(
            buffer.into(),
            #[inline(always)]
            move |core, buffer| core.post_receive(selector.into(), buffer),
        )
    }

    /// Receives the oldest waiting message that `selector` takes, with no operation, if it came
    /// eagerly and fits `room`. Otherwise nothing changes, and the caller
    /// [posts](Self::post_receive) a receive. It does not poll.
    #[inline(always)]
    pub fn try_receive(
        &mut self,
        selector: impl Into<Selector>,
        room: &mut [u8],
    ) -> Option<Status> {
        self.driver.core(
            #[inline(always)]
            move |core| core.try_receive(selector.into(), room),
        )?
    }

    /// The oldest waiting message that `selector` takes, which stays where it is. It does not poll.
    pub fn probe(&mut self, selector: impl Into<Selector>) -> Option<Status> {
        self.driver.core(|core| core.probe(selector.into())).flatten()
    }

    /// As [`probe`](Self::probe), and no receive but [`post_claimed`](Self::post_claimed) can take
    /// the message afterwards.
    pub fn claim(&mut self, selector: impl Into<Selector>) -> Option<Claim> {
        self.driver.core(|core| core.claim(selector.into())).flatten()
    }

    /// Receives a claimed message into `buffer`. An empty buffer discards it.
    /// Another worker's claim is rejected.
    pub fn post_claimed(
        &mut self,
        claim: Claim,
        buffer: impl Into<Buffer>,
    ) -> Result<Operation, Rejected> {
        self.driver.post(buffer.into(), |core, buffer| core.receive_claimed(claim, buffer))
    }

    /// Completes a receive as cancelled if nothing has matched it yet, and says whether it did.
    /// Either way the operation has exactly one completion.
    pub fn cancel(&mut self, operation: Operation) -> bool {
        self.driver.core(|core| core.cancel(operation)).unwrap_or(false)
    }

    /// [Cancels](Self::cancel) one unmatched receive whose [word](Buffer::user_data) is `wanted`, and
    /// says whether there was one. It looks through all operations.
    pub fn cancel_by_user_data(&mut self, wanted: impl FnMut(u64) -> bool) -> bool {
        let found = self.driver.core(|core| core.cx.operations.find_posted(wanted));
        found.flatten().is_some_and(|operation| self.cancel(operation))
    }

    /// Replaces the [word](Buffer::user_data) that the completion of `operation` will have. False if the
    /// operation has been collected, or is another worker's.
    #[inline]
    pub fn set_user_data(&mut self, operation: Operation, user_data: u64) -> bool {
        self.driver.core(|core| core.sender().set_user_data(operation, user_data)).unwrap_or(false)
    }

    /// The oldest completion that has not been collected. It does not poll.
    #[inline(always)]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.driver.completion(None)
    }

    /// The completion of `operation`, if it has ended. It does not poll.
    #[inline(always)]
    pub fn completion_of(&mut self, operation: Operation) -> Option<Completion> {
        self.driver.completion(Some(operation))
    }

    /// Polls until `operation` ends. After a timeout it is still under way.
    #[inline]
    pub fn wait(&mut self, operation: Operation, timeout: Duration) -> Result<Completion, Error> {
        let ended = self.wait_for(timeout, |core| match core.completion_of(operation) {
            None if core.cx.operations.knows(operation) => None,
            completion => Some(completion.ok_or(Error::UnknownOperation)),
        })?;
        ended.unwrap_or_else(|| {
            Err(self.timed_out(
                format!("the operation has not ended after {timeout:?}"),
                "check that the peer polls and makes the matching call, or wait longer",
            ))
        })
    }

    /// A cap on unexpected messages is the likelier cause, once one is reached.
    #[cold]
    fn timed_out(&mut self, what: String, remedy: &str) -> Error {
        Error::TimedOut(match self.driver.core(|it| it.tagged.unexpected.reported_full).flatten() {
            Some(cap) => format!(
                "{what}, and messages that no receive matches have reached the {cap} cap, which \
                 holds up those behind them; post receives for them, or raise {cap}"
            ),
            None => format!("{what}; {remedy}"),
        })
    }

    /// Sends `buffer` as a tagged message, polling through back-pressure, and returns it when it is
    /// free. A timeout gives [`Error::NotSent`] or [`Error::Unfinished`]. Once the message is under
    /// way, an interrupt gives `Unfinished` too, and stays pending.
    pub fn send_blocking(
        &mut self,
        peer: Peer,
        envelope: impl Into<Envelope>,
        buffer: Vec<u8>,
        timeout: Duration,
    ) -> Result<Vec<u8>, Error> {
        let envelope = envelope.into();
        let (operation, left) = self.post_patiently(buffer, timeout, |core, buffer| {
            core.sender().post_send(peer, envelope, buffer)
        })?;
        match self.keep_waiting(left, |core| core.completion_of(operation)) {
            Ok(Some(Completion { outcome: Outcome::Failed(failure), .. })) => Err(failure.into()),
            Ok(Some(Completion { buffer, .. })) => Ok(buffer),
            Ok(None) => Err(Error::Unfinished(operation)),
            Err(Error::Interrupted) => Err(self.leave_unfinished(operation)),
            Err(error) => Err(error),
        }
    }

    /// The caller must learn of the operation, so the interrupt is left for its next wait.
    #[cold]
    fn leave_unfinished(&mut self, operation: Operation) -> Error {
        self.interrupter.interrupt();
        Error::Unfinished(operation)
    }

    /// Receives the oldest message that `selector` takes into `buffer`, polling until it is there.
    ///
    /// The timeout is for the match: a message that has begun to arrive is waited for until it is
    /// whole or its sender fails. An interrupt then gives [`Error::Unfinished`], and stays pending.
    pub fn receive(
        &mut self,
        selector: impl Into<Selector>,
        buffer: Vec<u8>,
        timeout: Duration,
    ) -> Result<Completion, Error> {
        self.check_interrupt()?;
        let operation = self.post_receive(selector, buffer)?;
        // A failure returns no buffer, so it need not wait for one that a stopped sender may write.
        let end = |core: &mut Core| {
            core.completion_of(operation).map(Ok).or_else(|| core.forfeit(operation).map(Err))
        };
        let mut patience = timeout;
        let completion = loop {
            match self.keep_waiting(patience, end) {
                Ok(Some(ended)) => break ended?,
                Ok(None) => _ = self.cancel(operation),
                Err(Error::Interrupted) if !self.cancel(operation) => {
                    return Err(self.leave_unfinished(operation));
                }
                Err(error) => {
                    self.completion_of(operation);
                    return Err(error);
                }
            }
            patience = Duration::MAX;
        };
        match completion.outcome {
            Outcome::Failed(failure) => Err(failure.into()),
            Outcome::Cancelled => Err(self.timed_out(
                format!("no message matched within {timeout:?}"),
                "check the sender's tag and context, or wait longer",
            )),
            _ => Ok(completion),
        }
    }
}
