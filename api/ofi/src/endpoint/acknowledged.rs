//! Sends whose buffers are free, but which complete only when their peer acknowledges them.

use std::collections::VecDeque;

use spinwire::{Peer, Worker};

use super::completions::Completions;
use super::request::Request;
use crate::queue::CompletionError;

/// For each peer its sends, each with the number of its message.
#[derive(Default)]
pub struct Unacknowledged(Vec<(Peer, VecDeque<(u64, Request)>)>);

impl Unacknowledged {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline(never)]
    pub fn push(&mut self, peer: Peer, number: u64, request: Request) {
        let send = (number, request);
        match self.0.iter_mut().find(|(other, _)| *other == peer) {
            Some((_, sends)) => sends.push_back(send),
            None => self.0.push((peer, [send].into())),
        }
    }

    #[inline(never)]
    pub fn poll(&mut self, worker: &mut Worker, completions: &mut Completions) {
        self.0.retain_mut(|(peer, sends)| {
            while let Some(&(number, request)) = sends.front() {
                match worker.is_handled(*peer, number) {
                    Ok(false) => return true,
                    Ok(true) => completions.succeed(request, request.entry()),
                    Err(failure) => {
                        completions.fail(request.entry(), CompletionError::Peer(failure))
                    }
                }
                sends.pop_front();
            }
            false
        });
    }
}
