//! The receiver's end: it asks for each part's key, has the part's room registered, and reads.

use std::ops::Range;

use super::pair::{Fault, Pair};
use super::{PART, Pin, SLOTS, is_up};
use crate::base::{MILLISECOND, Nanos};
use crate::conduit::Io;
use crate::link::verbs::{RemoteKey, Role};
use crate::memory::Means;
use crate::wire::{Kind, PartKey, PartRequest};

/// The parts that one transfer may await on a rail, so that a long one leaves slots for others.
const AHEAD: usize = SLOTS / 2;
/// A device gives up on a READ well before this, unless it is the device that has failed.
const PATIENCE: Nanos = 10_000 * MILLISECOND;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Slot {
    #[default]
    Free,
    Asked,
    Keyed(RemoteKey),
    Posted,
    Landed,
}

/// How far one transfer has come.
pub struct Reading {
    parts: Vec<Part>,
    /// What is yet to be asked for.
    missing: Vec<Range<usize>>,
    /// The longest part, which gives each rail a share of a short message.
    share: usize,
}

struct Part {
    room: Pin,
    range: Range<usize>,
    pair: u32,
    slot: usize,
}

impl Reading {
    pub(super) fn new(len: usize, rails: usize) -> Self {
        let share = len.div_ceil(rails).next_multiple_of(4096).min(PART);
        Self { parts: Vec::new(), missing: std::iter::once(0..len).collect(), share }
    }

    /// Says whether all has landed, or nothing if no rail is left to read on. After anything but
    /// false, no READ can write to `to`.
    pub fn step(&mut self, message: u64, to: &mut [u8], means: &mut Means) -> Option<bool> {
        let (peer, pairs, io) = (means.peer, &mut means.reads.pairs, &*means.io);
        self.parts.retain_mut(|Part { room, range, pair: id, slot }| {
            let Some(pair) = pairs.iter_mut().find(|it| it.is(peer, Role::Reader) && it.id == *id)
            else {
                room.release(io);
                return room.is_gone().then(|| self.missing.push(range.clone())).is_none();
            };
            match (pair.slots[*slot], &mut pair.queue) {
                (Slot::Keyed(key), Some(queue)) => {
                    match room.with(|room| queue.read(key, room, *slot)).and_then(Option::transpose)
                    {
                        Ok(None) => {}
                        Ok(Some(())) => (pair.slots[*slot], pair.used_at) = (Slot::Posted, io.now),
                        Err(error) => pair.error = Some(error),
                    }
                }
                (Slot::Landed, _) if room.is_gone() => pair.slots[*slot] = Slot::Free,
                (Slot::Landed, _) => room.release(io),
                _ => {}
            }
            pair.slots[*slot] != Slot::Free
        });
        let Some(missing) = self.missing.last_mut() else { return Some(self.parts.is_empty()) };
        let is_ahead = |pair: &Pair| {
            self.parts.iter().filter(|it| it.pair == pair.id && !it.room.is_released).count()
                >= AHEAD
        };
        let least_busy = (pairs.iter_mut())
            .filter(|it| it.is(peer, Role::Reader) && it.connected().is_some())
            .filter(|it| is_up(means.conduit, it.place.rail))
            .min_by_key(|it| {
                (is_ahead(it), it.slots.iter().filter(|&&it| it != Slot::Free).count())
            });
        let Some(pair) = least_busy else { return (!self.parts.is_empty()).then_some(false) };
        if let Some(slot) = pair.slots.iter().position(|&slot| slot == Slot::Free)
            && let Some(queue) = pair.connected().filter(|_| !is_ahead(pair))
            && let Some(state) = means.reads.peers.get_mut(&peer)
        {
            let len = missing.len().min(self.share).min(queue.terms().longest.get() as usize);
            let range = missing.start..missing.start + len;
            missing.start = range.end;
            self.missing.pop_if(|missing| missing.start == missing.end);
            let request = PartRequest {
                pair: pair.id.into(),
                slot: (slot as u32).into(),
                message: message.into(),
                offset: (range.start as u64).into(),
                len: (len as u64).into(),
            };
            state.outbox.push(Kind::READ_REQUEST, &request);
            let room = Pin::new(queue.room(&mut to[range.clone()]), io);
            self.parts.push(Part { room, range, pair: pair.id, slot });
            pair.slots[slot] = Slot::Asked;
        }
        Some(false)
    }

    /// Gives up. The buffer is free when these are gone.
    pub fn cancel(mut self, io: &Io) -> Vec<Pin> {
        self.parts.iter_mut().for_each(|part| part.room.release(io));
        self.parts.into_iter().map(|part| part.room).collect()
    }
}

/// Nothing if no part waits for this key.
pub fn on_key(pair: &mut Pair, record: &PartKey) -> Option<()> {
    let slot = pair.slots.get_mut(record.slot.get() as usize).filter(|it| **it == Slot::Asked)?;
    *slot = Slot::Keyed(RemoteKey { address: record.address.get(), key: record.key.get() });
    Some(())
}

/// Takes one completion.
pub fn advance(pair: &mut Pair, is_up: bool, io: &Io) -> Result<usize, Fault> {
    pair.error.take().map_or(Ok(()), Err)?;
    let is_reading = pair.slots.contains(&Slot::Posted);
    let Some(queue) = pair.queue.as_mut().filter(|_| is_reading) else { return Ok(0) };
    match queue.next_completion() {
        Some((slot, true)) => {
            (pair.slots[slot], pair.has_read, pair.used_at) = (Slot::Landed, true, io.now);
            Ok(1)
        }
        None if is_up && io.now <= pair.used_at + PATIENCE => Ok(0),
        _ => Err(None),
    }
}
