//! One message at a time, there and back.

use std::mem::take;

use anyhow::Result;
use quanta::Clock;
use spinwire::SendError;

use super::outbox::{COPIED_UP_TO, Outbox};
use super::shared::Lender;
use super::{CHANNEL, LAST, selector, stock, take_buffer};
use crate::order::{Done, Ready};
use crate::payload::{Payload, damaged};
use crate::plan::Api;
use crate::session::Session;
use crate::tally::Tally;
use crate::timing::{PingPong, UNTIMED, answer, time};

pub struct Player<'a> {
    session: &'a mut Session,
    outbox: Outbox,
    inbox: Vec<u8>,
}

impl<'a> Player<'a> {
    pub fn new(session: &'a mut Session, api: Api, payload: Payload) -> Self {
        stock(session, payload, 2);
        let outbox = Outbox::new(session, api, payload, usize::from(payload.size > COPIED_UP_TO));
        Self { inbox: take_buffer(session), session, outbox }
    }

    pub fn close(self) -> Result<()> {
        self.session.buffers.push(self.inbox);
        self.outbox.close(self.session)
    }
}

impl PingPong for Player<'_> {
    #[inline(always)]
    fn ping(&mut self, number: u64) -> Result<()> {
        self.outbox.send(self.session, 0, number)
    }

    #[inline(always)]
    fn await_pong(&mut self, number: u64) -> Result<()> {
        let payload = self.outbox.payload;
        if self.outbox.api == Api::Tag {
            let selector = selector(self.session, 0);
            let receive = self.session.worker.post_receive(selector, take(&mut self.inbox))?;
            let completion = self.session.finish(receive)?;
            payload.check(completion.data(), number)?;
            self.inbox = completion.buffer;
            return Ok(());
        }
        await_active(self.session, payload, number)
    }

    #[inline(always)]
    fn poll_in_silence(&mut self) -> Result<()> {
        self.session.poll()
    }

    #[inline(always)]
    fn keep_warm(&mut self) {
        self.session.worker.keep_warm(self.session.peer);
    }
}

/// Plays with copied active messages alone. A [`Player`] has the code of every way to send and
/// receive in its loop, which no real program does.
pub struct Simple<'a> {
    pub session: &'a mut Session,
    pub payload: Payload,
    pub message: &'a mut [u8],
}

impl Simple<'_> {
    pub fn suits(api: Api, payload: Payload) -> bool {
        api == Api::Am && payload.size <= COPIED_UP_TO
    }
}

impl PingPong for Simple<'_> {
    #[inline(always)]
    fn ping(&mut self, number: u64) -> Result<()> {
        self.payload.write(self.message, number);
        while let Err(error) = self.session.worker.send(self.session.peer, CHANNEL, self.message) {
            self.session.make_room(error)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn await_pong(&mut self, number: u64) -> Result<()> {
        await_active(self.session, self.payload, number)
    }

    #[inline(always)]
    fn poll_in_silence(&mut self) -> Result<()> {
        self.session.poll_with(|_, message| message.put_back())
    }

    #[inline(always)]
    fn keep_warm(&mut self) {
        self.session.worker.keep_warm(self.session.peer);
    }
}

#[inline(always)]
pub fn await_active(session: &mut Session, payload: Payload, number: u64) -> Result<()> {
    let mut intact = None;
    while intact.is_none() {
        session.poll_with(
            #[inline(always)]
            |_, message| intact = Some(payload.is_intact(message.data(), number)),
        )?;
    }
    if intact == Some(true) { Ok(()) } else { damaged(number) }
}

#[inline(never)]
pub fn lead(
    session: &mut Session,
    api: Api,
    payload: Payload,
    count: u64,
    clock: &Clock,
    tally: &mut Tally,
) -> Result<()> {
    if api == Api::Shared {
        let mut lender = Lender::new(session, payload)?;
        let Ready = lender.session.hear()?;
        time(&mut lender, count, clock, tally)?;
        lender.close();
    } else if Simple::suits(api, payload) {
        let message = &mut [0; COPIED_UP_TO][..payload.size];
        let Ready = session.hear()?;
        time(&mut Simple { session, payload, message }, count, clock, tally)?;
    } else {
        let mut player = Player::new(session, api, payload);
        let Ready = player.session.hear()?;
        time(&mut player, count, clock, tally)?;
        player.close()?;
    }
    session.hear().map(|Done| ())
}

#[inline(never)]
pub fn follow(session: &mut Session, api: Api, payload: Payload, count: u64) -> Result<()> {
    if api == Api::Shared {
        let mut lender = Lender::new(session, payload)?;
        lender.session.tell(&Ready)?;
        answer(&mut lender, count)?;
        lender.close();
        return session.tell(&Done);
    }
    let mut player = Player::new(session, api, payload);
    player.session.tell(&Ready)?;
    if Simple::suits(api, payload) {
        echo(player.session, count + UNTIMED)?;
    } else {
        answer(&mut player, count)?;
    }
    player.close()?;
    session.tell(&Done)
}

/// Replies from inside the handler, `count` times or until the [`LAST`] message. The leader's check
/// covers both directions.
#[inline(never)]
pub fn echo(session: &mut Session, mut count: u64) -> Result<()> {
    let mut failure = None;
    while count != 0 && failure.is_none() {
        session.poll_with(
            #[inline(always)]
            |sender, message| {
                if message.channel() == LAST {
                    return count = 0;
                }
                match sender.send(message.peer(), CHANNEL, message.data()) {
                    Ok(_) => count -= 1,
                    Err(SendError::Busy) => message.put_back(),
                    Err(error) => failure = Some(error),
                }
            },
        )?;
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}
