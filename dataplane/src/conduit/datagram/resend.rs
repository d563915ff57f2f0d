//! One lane's outgoing packets, from their first record until their acknowledgement.

use std::ops::Range;

use crate::base::{Nanos, PacketId, Pool};
use crate::wire::{Form, HEADER, PacketNumber, Sequence};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum State {
    InFlight,
    Queued,
    /// It waits to be sent again.
    Lost,
    /// It has arrived ahead of an earlier one, and its buffer is free.
    Acked,
}

#[derive(Clone, Copy)]
pub struct Slot {
    pub sent_at: Nanos,
    pub number: PacketNumber,
    pub packet: PacketId,
    /// Bytes after the header.
    pub len: u16,
    pub form: Form,
    pub rail: u8,
    pub state: State,
    /// How often it has been sent again. It never comes back to zero.
    pub resends: u8,
}

impl Slot {
    #[inline(always)]
    pub fn new(packet: PacketId, form: Form, len: usize) -> Self {
        let (number, len, state) = (PacketNumber(0), len as u16, State::Queued);
        Self { sent_at: 0, number, packet, len, form, rail: 0, state, resends: 0 }
    }
}

/// Indexed by sequence. It grows with the window, so that a quiet peer holds little.
pub struct ResendRing {
    /// None, or a power of two of them.
    slots: Vec<Slot>,
    /// The first packet that is not acknowledged, the first that has not been sent, and the end.
    pub acked: Sequence,
    pub launched: Sequence,
    pub end: Sequence,
}

impl ResendRing {
    pub fn new(first: Sequence) -> Self {
        Self { slots: Vec::new(), acked: first, launched: first, end: first }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.end.since(self.acked)
    }

    /// Packets that have been sent, counted from the first that is not acknowledged.
    #[inline]
    pub fn span(&self) -> usize {
        self.launched.since(self.acked)
    }

    #[inline]
    pub fn queued(&self) -> usize {
        self.end.since(self.launched)
    }

    #[inline(always)]
    pub fn slot(&mut self, sequence: Sequence) -> &mut Slot {
        let place = usize::from(sequence.0) & self.slots.len().wrapping_sub(1);
        &mut self.slots[place]
    }

    /// The sequences that [`Self::span`] counts.
    pub fn sent(&self) -> impl Iterator<Item = Sequence> + use<> {
        let first = self.acked;
        (0..self.span()).map(move |distance| first.plus(distance))
    }

    /// The packets that have been sent and have not arrived, in order.
    pub fn outstanding(&self) -> impl Iterator<Item = &Slot> {
        let slots = self.sent().map(|it| &self.slots[usize::from(it.0) & (self.slots.len() - 1)]);
        slots.filter(|slot| slot.state != State::Acked)
    }

    pub fn capacity(&self) -> usize {
        self.slots.len()
    }

    #[inline(always)]
    pub fn push_within_capacity(&mut self, slot: Slot) {
        let sequence = self.end.take();
        *self.slot(sequence) = slot;
    }

    /// Queues a packet with `len` bytes after its header, in a buffer that the pool must have.
    pub fn queue(&mut self, form: Form, len: usize, pool: &mut Pool) -> PacketId {
        let packet = pool.take().expect("room was checked");
        if self.len() == self.capacity() {
            self.grow(packet);
        }
        self.push_within_capacity(Slot::new(packet, form, len));
        packet
    }

    /// With each slot there twice, every sequence finds its own under the wider mask.
    #[cold]
    fn grow(&mut self, packet: PacketId) {
        if self.slots.is_empty() {
            self.slots.push(Slot::new(packet, Form::Main, 0));
        }
        self.slots.extend_from_within(..);
    }

    /// Room for `size` more bytes in the last queued packet, which may take `room` in all.
    #[inline]
    pub fn extend(&mut self, size: usize, room: usize) -> Option<(PacketId, Range<usize>)> {
        let last = self.slot(self.end.plus(usize::from(u16::MAX)));
        let start = usize::from(last.len);
        (last.form != Form::Fragment && start + size <= room).then(|| {
            last.len += size as u16;
            (last.packet, HEADER + start..HEADER + start + size)
        })
    }

    /// Gives back every buffer.
    pub fn clear(&mut self, pool: &mut Pool) {
        while self.acked != self.end {
            let sequence = self.acked.take();
            let slot = self.slot(sequence);
            if slot.state != State::Acked {
                pool.release(slot.packet);
            }
        }
        self.launched = self.end;
    }
}
