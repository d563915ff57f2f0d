//! A ping-pong of messages in the library's shared memory. Each end builds its next message while the
//! last one travels, and checks the one that it gets before it answers.

use std::time::Duration;

use anyhow::Result;
use spinwire::{SharedBuffer, SharedPool};

use super::CHANNEL;
use super::ping_pong::await_active;
use crate::payload::Payload;
use crate::session::Session;
use crate::timing::PingPong;

/// The memory of a pool, unless that is too little for three buffers.
const POOL_BYTES: usize = 64 << 20;

pub struct Lender<'a> {
    pub session: &'a mut Session,
    payload: Payload,
    pool: SharedPool,
    /// The next message, and its number.
    next: Option<(SharedBuffer, u64)>,
}

impl<'a> Lender<'a> {
    pub fn new(session: &'a mut Session, payload: Payload) -> Result<Self> {
        let pool = match session.pool.take().filter(|it| it.0 == payload.size) {
            Some((_, pool)) => pool,
            None => session
                .worker
                .shared_pool(payload.size, (POOL_BYTES / payload.size.max(1)).clamp(3, 16))?,
        };
        session.worker.share_pool(session.peer, &pool, Duration::MAX)?;
        Ok(Self { session, payload, pool, next: None })
    }

    pub fn close(self) {
        self.session.pool = Some((self.payload.size, self.pool));
    }

    #[inline(always)]
    fn build(&mut self, number: u64) -> Option<SharedBuffer> {
        let mut buffer = self.pool.take()?;
        self.payload.write(&mut buffer, number);
        Some(buffer)
    }
}

impl PingPong for Lender<'_> {
    #[inline(always)]
    fn ping(&mut self, number: u64) -> Result<()> {
        let mut next = self.next.take().filter(|it| it.1 == number).map(|it| it.0);
        loop {
            let Some(buffer) = next.take().or_else(|| self.build(number)) else {
                self.session.poll()?;
                continue;
            };
            let Err(unsent) = self.session.worker.send_shared(self.session.peer, CHANNEL, buffer)
            else {
                break;
            };
            next = Some(unsent.buffer);
            self.session.make_room(unsent.error)?;
        }
        self.next = self.build(number + 1).map(|buffer| (buffer, number + 1));
        Ok(())
    }

    #[inline(always)]
    fn await_pong(&mut self, number: u64) -> Result<()> {
        await_active(self.session, self.payload, number)
    }

    fn poll_in_silence(&mut self) -> Result<()> {
        self.session.poll()
    }
}
