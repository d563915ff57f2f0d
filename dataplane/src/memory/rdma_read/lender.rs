//! The sender's end: it has each part that is asked for registered, and gives out the key.

use super::pair::{Fault, Pair};
use super::{Outbox, PART, Pin, SLOTS};
use crate::conduit::Io;
use crate::link::verbs::Pinned;
use crate::wire::{Kind, PartKey, PartRequest};

pub struct Loan {
    pub pin: Pin,
    pub request: PartRequest,
    pub is_answered: bool,
}

/// Nothing if the request is one that no reader makes.
pub fn on_request(pair: &mut Pair, request: PartRequest) -> Option<()> {
    let is_sound = (request.slot.get() as usize) < SLOTS
        && (1..=PART as u64).contains(&request.len.get())
        && pair.requests.len() < SLOTS
        && pair.connected().is_some();
    is_sound.then(|| pair.requests.push_back(request))
}

/// Gives out the keys that are ready, and takes up one request. `loans` are all of the peer's.
pub fn advance<'a>(
    pair: &mut Pair,
    loans: &mut Vec<Loan>,
    bytes_of: impl Fn(u64) -> Option<&'a [u8]>,
    outbox: &mut Outbox,
    io: &Io,
) -> Result<usize, Fault> {
    let mut pinned = 0;
    for loan in loans.iter_mut().filter(|loan| loan.request.pair == pair.id) {
        pinned += 1;
        if pair.requests.iter().any(|request| request.slot == loan.request.slot) {
            loan.pin.release(io);
        } else if !(loan.is_answered || loan.pin.is_released)
            && let Some(remote) = loan.pin.with(Pinned::remote_key)?
        {
            let (address, key) = (remote.address.into(), remote.key.into());
            let PartRequest { pair, slot, .. } = loan.request;
            outbox.push(Kind::READ_KEY, &PartKey { pair, slot, address, key });
            loan.is_answered = true;
        }
    }
    let Some(request) = pair.requests.pop_front_if(|_| pinned < SLOTS) else { return Ok(0) };
    // No breach of the protocol: a reader that gave up may have finished in chunks meanwhile.
    let (start, len) = (request.offset.get() as usize, request.len.get() as usize);
    let part = bytes_of(request.message.get()).and_then(|bytes| bytes.get(start..)?.get(..len));
    let extent =
        pair.connected().zip(part).map(|(queue, part)| queue.loan(part)).ok_or(Fault::None)?;
    loans.push(Loan { pin: Pin::new(extent, io), request, is_answered: false });
    pair.used_at = io.now;
    Ok(1)
}
