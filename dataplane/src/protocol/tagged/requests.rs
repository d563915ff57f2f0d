//! One sender's tagged messages that came as requests to send, until their bytes have a place.

use std::collections::VecDeque;

use super::Status;
use crate::base::{Peer, generation_of};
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

impl Request {
    /// Whether its bytes are at the sender only because that was told to send headers.
    pub fn is_held_back(&self, eager_limit: usize) -> bool {
        let is_synchronous = self.drained_by == Drain::Leaving;
        matches!(self.state, State::AtSender) && self.len <= eager_limit && !is_synchronous
    }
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

/// In order of arrival. Earlier connections in the peer's slot may have left some.
#[derive(Default)]
pub struct Requests(pub VecDeque<Request>);

impl Requests {
    /// The place of a request that is there.
    pub fn place(&self, peer: Peer, message: u64) -> usize {
        let key = |peer, message| {
            (generation_of(peer).wrapping_sub(generation_of(self.0[0].peer)), message)
        };
        let found = self.0.binary_search_by_key(&key(peer, message), |it| key(it.peer, it.message));
        found.expect("a request stays until its message ends")
    }
}
