//! The receiver's end: it asks for each part's key, registers the part's room, and reads.

use std::ops::Range;

use super::pair::{Fault, Pair};
use super::{Outbox, PART, SLOTS};
use crate::base::{MILLISECOND, Nanos};
use crate::conduit::Io;
use crate::link::verbs::{CallError, Pinned, RemoteKey};
use crate::wire::{Kind, PartKey, PartRequest};

/// The slots that one transfer may have, so that a long one leaves some for those behind it.
const AHEAD: usize = SLOTS / 2;
/// A device gives up on a READ well before this, unless it is the device that has failed.
const PATIENCE: Nanos = 10_000 * MILLISECOND;

/// How far one transfer has come.
pub struct Reading {
    pair: u32,
    transfer: u32,
    asked: usize,
    landed: usize,
}

struct Part {
    transfer: u32,
    range: Range<usize>,
    key: Option<RemoteKey>,
    room: Option<Pinned>,
    is_posted: bool,
    has_landed: bool,
}

pub struct Reader {
    parts: [Option<Part>; SLOTS],
    pub pair: Pair,
    pub has_read: bool,
    last_transfer: u32,
    /// The outcome of this poll's one registration.
    registered: Option<Result<(), CallError>>,
}

impl Reader {
    pub fn new(pair: Pair) -> Self {
        let parts = Default::default();
        Self { parts, pair, has_read: false, last_transfer: 0, registered: None }
    }

    /// Deregisters every part.
    pub fn into_pair(self) -> Pair {
        self.pair
    }

    pub fn idle_since(&self) -> Option<Nanos> {
        self.parts.iter().all(Option::is_none).then_some(self.pair.used_at)
    }

    pub fn begin(&mut self, now: Nanos) -> Option<Reading> {
        self.pair.connected()?;
        self.pair.used_at = now;
        self.last_transfer = self.last_transfer.wrapping_add(1);
        Some(Reading { pair: self.pair.id, transfer: self.last_transfer, asked: 0, landed: 0 })
    }

    pub fn carries(&self, reading: &Reading) -> bool {
        reading.pair == self.pair.id
    }

    /// Returns the bytes that have landed.
    pub fn step(
        &mut self,
        reading: &mut Reading,
        message: u64,
        to: &mut [u8],
        outbox: &mut Outbox,
    ) -> usize {
        let queue = self.pair.connected().expect("connected since the reading began");
        let mut under_way = 0;
        for slot in &mut self.parts {
            let Some(part) = slot.as_mut().filter(|part| part.transfer == reading.transfer) else {
                continue;
            };
            if part.has_landed {
                reading.landed += part.range.len();
                *slot = None;
                continue;
            }
            under_way += 1;
            // A poll after the request has left, so that both ends register at the same time.
            if part.room.is_none() && self.registered.is_none() {
                let pinned = queue.pin_room(&mut to[part.range.clone()]);
                self.registered = Some(pinned.map(|room| part.room = Some(room)));
            }
        }
        let longest = PART.min(queue.terms().longest as usize);
        let free = (0u32..).zip(&mut self.parts).filter(|(_, slot)| slot.is_none());
        for (index, slot) in free.take(AHEAD - under_way) {
            let range = reading.asked..to.len().min(reading.asked + longest);
            if range.is_empty() {
                break;
            }
            let request = PartRequest {
                pair: reading.pair.into(),
                slot: index.into(),
                message: message.into(),
                offset: (range.start as u64).into(),
                len: (range.len() as u64).into(),
            };
            outbox.push(Kind::READ_REQUEST, &request);
            reading.asked = range.end;
            *slot = Some(Part {
                transfer: reading.transfer,
                range,
                key: None,
                room: None,
                is_posted: false,
                has_landed: false,
            });
        }
        reading.landed
    }

    /// Nothing if no part waits for this key.
    pub fn on_key(&mut self, record: &PartKey) -> Option<()> {
        let slot = self.parts.get_mut(record.slot.get() as usize)?;
        let part = slot.as_mut().filter(|part| part.key.is_none())?;
        part.key = Some(RemoteKey { address: record.address.get(), key: record.key.get() });
        Some(())
    }

    /// Posts the READs that have both key and room, and takes one completion.
    pub fn advance(&mut self, outbox: &mut Outbox, io: &Io) -> Result<usize, Fault> {
        if self.pair.collect(io)? && self.pair.connected().is_none() {
            self.pair.introduce(Kind::READ_OPEN, outbox);
        }
        let mut work = usize::from(self.registered.take().transpose()?.is_some());
        let Some(queue) = self.pair.connected() else { return Ok(work) };
        let mut is_reading = false;
        for (label, slot) in self.parts.iter_mut().enumerate() {
            if let Some(Part { key: Some(key), room: Some(room), is_posted, .. }) = slot {
                is_reading = true;
                if !std::mem::replace(is_posted, true) {
                    queue.read(*key, room, label)?;
                    work += 1;
                }
            }
        }
        if let Some((label, succeeded)) = is_reading.then(|| queue.next_completion()).flatten() {
            let part = self.parts[label].as_mut().filter(|_| succeeded).ok_or(Fault::Transfer)?;
            (part.room, part.has_landed, self.has_read) = (None, true, true);
            work += 1;
        }
        if work > 0 {
            self.pair.used_at = io.now;
        } else if is_reading && io.now > self.pair.used_at + PATIENCE {
            return Err(Fault::Transfer);
        }
        Ok(work)
    }
}
