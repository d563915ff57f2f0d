//! Messages one way, as fast as they are taken.

use anyhow::Result;
use spinwire::Buffer;

use super::outbox::{COPIED_UP_TO, Outbox};
use super::{CHANNEL, envelope, selector, stock, take_buffer, window};
use crate::order::{Done, Ready};
use crate::payload::{Payload, damaged};
use crate::plan::{Api, Work, Workload};
use crate::session::Session;

pub fn outbox(session: &mut Session, api: Api, payload: Payload, batch: u32) -> Outbox {
    let lends = payload.size > COPIED_UP_TO && batch == 1;
    let window = if lends { window(payload) } else { 0 };
    stock(session, payload, window.max(1));
    Outbox::new(session, api, payload, window)
}

#[inline(never)]
pub fn send(session: &mut Session, outbox: &mut Outbox, count: u64, batch: u32) -> Result<()> {
    if batch == 1 && outbox.api == Api::Am && outbox.payload.size == size_of::<u64>() {
        return send_numbers(session, count);
    } else if batch == 1 {
        return (0..count).try_for_each(|number| outbox.send(session, 0, number));
    }
    let (mut sent, peer) = (0, session.peer);
    while sent < count {
        let end = count.min(sent + u64::from(batch));
        let outcome = session.worker.batch(|sender| {
            while sent < end {
                outbox.payload.write(&mut outbox.scratch, sent);
                match outbox.api {
                    Api::Am | Api::Shared => sender.send(peer, CHANNEL, &outbox.scratch),
                    Api::Tag => sender.send_tagged(peer, envelope(0), &outbox.scratch),
                }?;
                sent += 1;
            }
            Ok(())
        });
        outcome.or_else(|error| session.make_room(error))?;
    }
    Ok(())
}

#[inline(never)]
pub fn send_lone(session: &mut Session, outbox: &mut Outbox, count: u64) -> Result<()> {
    (0..count).try_for_each(|number| {
        outbox.send(session, 0, number)?;
        let work = session.worker.poll_with(|_, message| message.put_back());
        session.stay_awake(work)
    })
}

/// The floor knows the size of its messages when it is compiled, and so does a program that sends
/// a struct. In eight bytes the payload is just the number.
#[inline(never)]
fn send_numbers(session: &mut Session, count: u64) -> Result<()> {
    let peer = session.peer;
    for number in 0..count {
        while let Err(error) = session.worker.send(peer, CHANNEL, &number.to_le_bytes()) {
            session.make_room(error)?;
        }
    }
    Ok(())
}

pub fn receive(session: &mut Session, work: Work, payload: Payload, count: u64) -> Result<()> {
    stock(session, payload, if work.api == Api::Tag { window(payload) } else { 1 });
    session.tell(&Ready)?;
    match (work.api, work.workload) {
        (Api::Tag, _) => receive_tagged(session, payload, count),
        (Api::Am, Workload::Bandwidth) => keep_active(session, payload, count),
        _ => read_active(session, payload, count),
    }?;
    session.tell(&Done)
}

/// Checks each message where it landed.
#[inline(never)]
fn read_active(session: &mut Session, payload: Payload, count: u64) -> Result<()> {
    let (mut received, mut bad) = (0, None);
    while received < count {
        session.poll_with(|_, message| {
            if !payload.is_intact(message.data(), received) {
                bad.get_or_insert(received);
            }
            received += 1;
        })?;
    }
    bad.map_or(Ok(()), damaged)
}

/// Takes each message into the program's own buffer.
#[inline(never)]
fn keep_active(session: &mut Session, payload: Payload, count: u64) -> Result<()> {
    let (mut received, mut bad, mut buffer) = (0, None, take_buffer(session));
    while received < count {
        session.poll_with(|_, message| {
            message.move_into(&mut buffer);
            if !payload.is_intact(&buffer, received) {
                bad.get_or_insert(received);
            }
            received += 1;
        })?;
    }
    session.buffers.push(buffer);
    bad.map_or(Ok(()), damaged)
}

/// Keeps a window of receives posted. Large ones can complete out of turn, so each carries its number.
#[inline(never)]
fn receive_tagged(session: &mut Session, payload: Payload, count: u64) -> Result<()> {
    let (selector, window) = (selector(session, 0), count.min(window(payload) as u64));
    for number in 0..window {
        let buffer = Buffer::from(take_buffer(session)).user_data(number);
        session.worker.post_receive(selector, buffer)?;
    }
    for received in 0..count {
        let completion = session.finish_next()?;
        payload.check(completion.data(), completion.user_data)?;
        if received + window < count {
            let buffer = Buffer::from(completion.buffer).user_data(received + window);
            session.worker.post_receive(selector, buffer)?;
        } else {
            session.buffers.push(completion.buffer);
        }
    }
    Ok(())
}
