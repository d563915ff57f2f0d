//! Sends numbered messages by the call that suits their size.

use std::collections::VecDeque;
use std::mem::take;

use anyhow::Result;
use spinwire::{Operation, Peer, SendError, Worker};

use super::{CHANNEL, envelope, take_buffer};
use crate::payload::Payload;
use crate::plan::Api;
use crate::session::Session;

/// A program hands over a message this small to be copied, and lends a larger one.
pub const COPIED_UP_TO: usize = 1024;

/// Sends a copy of `data` on a channel or with a tag. False is back-pressure.
#[inline(always)]
pub fn try_send(worker: &mut Worker, api: Api, peer: Peer, label: u8, data: &[u8]) -> Result<bool> {
    match match api {
        Api::Am | Api::Shared => worker.send(peer, label, data),
        Api::Tag => worker.send_tagged(peer, envelope(label.into()), data),
    } {
        Ok(_) => Ok(true),
        Err(SendError::Busy) => Ok(false),
        Err(error) => Err(error.into()),
    }
}

pub struct Outbox {
    pub api: Api,
    pub payload: Payload,
    /// The one buffer of messages that are copied.
    pub scratch: Vec<u8>,
    /// How many buffers may be lent at once; zero if messages are copied.
    pub window: usize,
    lent: VecDeque<Operation>,
}

impl Outbox {
    /// Takes its buffers from the session: `window`, or one if that is zero.
    pub fn new(session: &mut Session, api: Api, payload: Payload, window: usize) -> Self {
        let scratch = if window == 0 { take_buffer(session) } else { Vec::new() };
        Self { api, payload, scratch, window, lent: VecDeque::with_capacity(window) }
    }

    /// Polls through back-pressure.
    #[inline(always)]
    pub fn send(&mut self, session: &mut Session, tag: u64, number: u64) -> Result<()> {
        if self.window != 0 {
            return self.lend(session, tag, number);
        }
        self.payload.write(&mut self.scratch, number);
        while let Err(error) = match self.api {
            Api::Am | Api::Shared => session.worker.send(session.peer, CHANNEL, &self.scratch),
            Api::Tag => session.worker.send_tagged(session.peer, envelope(tag), &self.scratch),
        } {
            session.make_room(error)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn lend(&mut self, session: &mut Session, tag: u64, number: u64) -> Result<()> {
        // The oldest buffer is reused as soon as it is free, so that eager sends stay in the cache.
        let full = self.lent.len() == self.window;
        let freed = match self.lent.front() {
            Some(&oldest) if full => Some(session.finish(oldest)?),
            Some(&oldest) => session.worker.completion_of(oldest),
            None => None,
        };
        let mut buffer = match freed {
            Some(completion) => {
                self.lent.pop_front();
                completion.buffer
            }
            None => take_buffer(session),
        };
        self.payload.write(&mut buffer, number);
        loop {
            let posted = match self.api {
                Api::Am | Api::Shared => {
                    session.worker.post_active(session.peer, CHANNEL, take(&mut buffer))
                }
                Api::Tag => {
                    session.worker.post_send(session.peer, envelope(tag), take(&mut buffer))
                }
            };
            match posted {
                Ok(operation) => break self.lent.push_back(operation),
                Err(rejected) => {
                    buffer = rejected.buffer;
                    session.make_room(rejected.error)?;
                }
            }
        }
        Ok(())
    }

    /// Waits for the lent buffers, and gives all back to the session.
    pub fn close(self, session: &mut Session) -> Result<()> {
        for operation in self.lent {
            let buffer = session.finish(operation)?.buffer;
            session.buffers.push(buffer);
        }
        session.buffers.push(self.scratch);
        Ok(())
    }
}
