//! The sender's end: it registers each part that is asked for, and gives out the key.

use std::collections::VecDeque;

use super::pair::{Fault, Pair};
use super::{Outbox, PART, SLOTS};
use crate::base::Nanos;
use crate::conduit::Io;
use crate::link::verbs::Pinned;
use crate::wire::{Kind, PartKey, PartRequest};

pub struct Lender {
    /// Each with the number of the message that it is a part of.
    loans: [Option<(u64, Pinned)>; SLOTS],
    requests: VecDeque<PartRequest>,
    pub pair: Pair,
}

impl Lender {
    pub fn new(pair: Pair) -> Self {
        Self { loans: Default::default(), requests: VecDeque::with_capacity(SLOTS), pair }
    }

    /// Withdraws every key.
    pub fn into_pair(self) -> Pair {
        self.pair
    }

    pub fn is_busy(&self) -> bool {
        self.pair.is_away() || !self.requests.is_empty()
    }

    pub fn idle_since(&self) -> Option<Nanos> {
        let is_idle = self.requests.is_empty() && self.loans.iter().all(Option::is_none);
        is_idle.then_some(self.pair.used_at)
    }

    #[inline(never)]
    pub fn revoke(&mut self, message: u64) {
        for loan in &mut self.loans {
            loan.take_if(|(lent, _)| *lent == message);
        }
    }

    /// Nothing if the request is one that no reader makes.
    pub fn on_request(&mut self, request: PartRequest) -> Option<()> {
        let is_sound = (request.slot.get() as usize) < SLOTS
            && (1..=PART as u64).contains(&request.len.get())
            && self.requests.len() < SLOTS
            && self.pair.connected().is_some();
        is_sound.then(|| self.requests.push_back(request))
    }

    /// Answers one request.
    pub fn advance<'a>(
        &mut self,
        bytes_of: impl Fn(u64) -> Option<&'a [u8]>,
        outbox: &mut Outbox,
        io: &Io,
    ) -> Result<usize, Fault> {
        if self.pair.collect(io)? {
            self.pair.introduce(Kind::READ_ACCEPT, outbox);
        }
        let (Some(queue), Some(request)) = (self.pair.connected(), self.requests.pop_front())
        else {
            return Ok(0);
        };
        let loan = &mut self.loans[request.slot.get() as usize];
        *loan = None;
        // No breach of the protocol: a reader that gave up may have finished in chunks meanwhile.
        let (start, len) = (request.offset.get() as usize, request.len.get() as usize);
        let part = bytes_of(request.message.get()).and_then(|bytes| bytes.get(start..)?.get(..len));
        let pinned = queue.lend(part.ok_or(Fault::Transfer)?)?;
        let remote = pinned.remote_key();
        *loan = Some((request.message.get(), pinned));
        let (address, key) = (remote.address.into(), remote.key.into());
        let answer = PartKey { pair: request.pair, slot: request.slot, address, key };
        outbox.push(Kind::READ_KEY, &answer);
        self.pair.used_at = io.now;
        Ok(1)
    }
}
