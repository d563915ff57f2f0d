//! One sender's tagged messages that came as requests to send, until their bytes have a place.

use super::Status;
use crate::base::{Peer, SortedQueue, generation_of};
use crate::protocol::Operation;
use crate::wire::Drain;

pub struct Request {
    pub peer: Peer,
    pub message: u64,
    pub address: u64,
    pub len: usize,
    pub drained_by: Drain,
    pub state: State,
}

/// Where the bytes are.
pub enum State {
    AtSender,
    /// On their way to the buffer of a receive, or to none if the message is discarded.
    Receiving(Option<(Operation, Status)>),
    /// On their way to a vector of ours, since the sender cannot wait.
    Buffering,
    /// The same, and the message has been received or discarded meanwhile.
    Forwarding(Option<(Operation, Status)>),
    Buffered(Vec<u8>),
}

/// A request's connection, counted from the oldest that has any, and its message.
type Key = (u32, u64);

const STAYS: &str = "a request stays until its message ends";

/// In order of arrival. Earlier connections in the peer's slot may have left some.
#[derive(Default)]
pub struct Requests {
    queue: SortedQueue<Key, Request>,
    first_generation: u32,
    /// Where each search goes on: the one for those that are held back, and then one for each [`Drain`].
    /// What a search has passed over, it never wants later.
    resume_at: [Key; 4],
}

impl Requests {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    fn key(&self, peer: Peer, message: u64) -> Key {
        (generation_of(peer).wrapping_sub(self.first_generation), message)
    }

    pub fn push(&mut self, request: Request) {
        if self.is_empty() {
            (self.first_generation, self.resume_at) =
                (generation_of(request.peer), Default::default());
        }
        self.queue.push(self.key(request.peer, request.message), request);
    }

    pub fn get(&mut self, peer: Peer, message: u64) -> &mut Request {
        self.queue.get_mut(self.key(peer, message)).expect(STAYS)
    }

    pub fn remove(&mut self, peer: Peer, message: u64) -> Request {
        self.queue.remove(self.key(peer, message)).expect(STAYS)
    }

    /// The oldest of `peer` whose bytes `drain` asks us to take.
    pub fn next_to_drain(&mut self, peer: Peer, drain: Drain) -> Option<(Peer, u64)> {
        (drain != Drain::None).then_some(())?;
        self.search(drain as usize, |it| it.peer == peer && it.drained_by <= drain)
    }

    /// The oldest whose bytes are at a live sender only because that was told to send headers.
    pub fn next_held_back(
        &mut self,
        eager_limit: usize,
        is_alive: &mut dyn FnMut(Peer) -> bool,
    ) -> Option<(Peer, u64)> {
        let is_synchronous = |it: &Request| it.drained_by == Drain::Leaving;
        self.search(0, |it| it.len <= eager_limit && !is_synchronous(it) && is_alive(it.peer))
    }

    fn search(
        &mut self,
        which: usize,
        mut wants: impl FnMut(&Request) -> bool,
    ) -> Option<(Peer, u64)> {
        for (key, request) in self.queue.starting_at(self.resume_at[which]) {
            if matches!(request.state, State::AtSender) && wants(request) {
                return Some((request.peer, request.message));
            }
            self.resume_at[which] = (key.0, key.1 + 1);
        }
        None
    }
}
