//! The receiving side of a connection: duplicates, order, credit, and when to acknowledge.

use zerocopy::IntoBytes;

use super::credit::Grant;
use super::path::Path;
use super::reorder::{Arrivals, Held, ReorderBuffer, Trip};
use super::round_trip::ACK_DELAY;
use crate::base::{Counter, NEVER, Nanos};
use crate::conduit::Io;
use crate::wire::{
    Ack, Flags, Form, HEADER, Header, MAIN_WINDOW, Packet, PacketNumber, SIDE_WINDOW, Sequence,
};

/// What the caller is to do with a packet's payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arrival {
    /// Deliver its records in order, and [hold](super::Connection::hold) those that are not taken.
    Main,
    /// The same, and [held ones](super::Connection::take_held) may follow.
    Repair,
    /// Deliver its records.
    Side,
    /// It was copied, and held records may be ready.
    Held,
    /// It was the last piece of a datagram, to be [taken](super::Connection::take_whole) as if it had come.
    Whole,
    Nothing,
    /// Nothing, and it will come again.
    Dropped,
}

pub struct Inbound {
    pub main: Arrivals<{ MAIN_WINDOW / 64 }>,
    pub side: Arrivals<{ SIDE_WINDOW / 64 }>,
    pub reorder: ReorderBuffer,
    /// Whether the reorder buffer holds anything.
    pub has_held: bool,
    pub grant: Grant,
    /// Packets since the grant was last worked out.
    ungranted: u32,
    pub last_data_at: Nanos,
    /// The count of the peer's messages that our program has been handed.
    pub handled: u64,
}

impl Inbound {
    pub fn new([main, side]: [Sequence; 2], path: &mut Path) -> Self {
        (path.header.main_ack, path.header.side_ack) = (main.0.into(), side.0.into());
        Self {
            main: Arrivals::new(main),
            side: Arrivals::new(side),
            reorder: ReorderBuffer::default(),
            has_held: false,
            grant: Grant::default(),
            ungranted: 0,
            last_data_at: 0,
            handled: 0,
        }
    }

    /// Whether a packet of the main lane can be delivered with nothing before or after it.
    #[inline(always)]
    pub fn is_next(&self, sequence: Sequence) -> bool {
        sequence == self.main.next && !self.has_held
    }

    /// Takes in a packet with records.
    #[inline(always)]
    pub fn on_packet(&mut self, packet: Packet, path: &mut Path, io: &mut Io) -> Arrival {
        if !(packet.is(Form::Main) && self.is_next(packet.sequence)) {
            return self.sort(packet.header, packet.payload, path, io);
        }
        self.main.next.take();
        path.header.main_ack = self.main.next.0.into();
        self.owe_ack(packet.flags, path, io);
        Arrival::Main
    }

    /// Any packet but the next of the main lane with none held. One after a gap, a repair and a
    /// duplicate are answered at once, as the sender has something to learn.
    #[inline(never)]
    fn sort(&mut self, header: &Header, payload: &[u8], path: &mut Path, io: &mut Io) -> Arrival {
        let packet = Packet::new(header, payload);
        let (sequence, rail, is_side) =
            (header.sequence.into(), packet.rail(), packet.is(Form::Side));
        let is_new = if is_side { self.side.is_new(sequence) } else { self.main.is_new(sequence) };
        let (arrival, is_regular) = if !is_new {
            path.count_trouble(Counter::DroppedDuplicate, io);
            // The slower of a mirrored pair is no news, but its rail is owed an answer.
            if path.rails.len() == 1 || packet.has(Flags::RESENT) {
                ack_soon(rail, path, io);
                return Arrival::Nothing;
            }
            (Arrival::Nothing, true)
        } else if is_side {
            let is_regular = sequence == self.side.next && self.side.count == 0;
            self.side.insert(sequence);
            while self.side.advance() {}
            path.header.side_ack = self.side.next.0.into();
            (Arrival::Side, is_regular)
        } else {
            let is_regular = self.is_next(sequence);
            (self.place(packet, path, io), is_regular)
        };
        if !is_regular {
            ack_soon(rail, path, io);
        }
        if arrival != Arrival::Dropped {
            self.owe_ack(packet.flags, path, io);
        }
        arrival
    }

    /// Finds a place for a new packet of the main lane.
    fn place(&mut self, packet: Packet, path: &mut Path, io: &mut Io) -> Arrival {
        let (sequence, pool) = (Sequence::from(packet.header.sequence), &mut io.network.reorder);
        let (distance, is_fragment) = (sequence.since(self.main.next), packet.is(Form::Fragment));
        let trip = Trip { was_resent: packet.has(Flags::RESENT), arrived: io.network.arrived };
        let mut arrival = Arrival::Held;
        if distance == 0 && !self.reorder.is_blocked() {
            self.reorder.skip();
            self.main.next.take();
            path.header.main_ack = self.main.next.0.into();
            match is_fragment {
                true => self.reorder.reassemble(packet.payload, trip, pool),
                false => arrival = Arrival::Repair,
            }
        } else if self.reorder.insert(distance, (packet.payload, is_fragment, trip), pool) {
            self.main.insert(sequence);
        } else {
            path.rails[packet.rail()].ack_flags |= Ack::NO_ROOM;
            path.count_trouble(Counter::DroppedNoRoom, io);
            arrival = Arrival::Dropped;
        }
        self.has_held = !self.reorder.is_empty();
        arrival
    }

    #[inline(always)]
    fn owe_ack(&mut self, flags: u8, path: &mut Path, io: &mut Io) {
        (self.last_data_at, self.ungranted) = (io.now, self.ungranted.wrapping_add(1));
        if flags & (Flags::RESENT | Flags::CREDIT_BLOCKED) != 0 {
            self.on_strain(flags, path, io);
        }
        let rail = &mut path.rails[usize::from(flags & Flags::RAIL)];
        rail.unacked += 1;
        if rail.unacked >= self.grant.ack_every {
            // Unless a reply has acknowledged it by the end of this poll.
            rail.ack_deadline = 0;
            path.hurry(io);
        } else if rail.unacked == 1 {
            let deadline = io.now + ACK_DELAY;
            rail.ack_deadline = deadline;
            path.wake_by(deadline, io);
        }
    }

    /// The sender has lost a packet, or wants more credit.
    #[inline(never)]
    fn on_strain(&mut self, flags: u8, path: &mut Path, io: &mut Io) {
        if flags & Flags::RESENT != 0 {
            path.count_trouble(Counter::PacketsRepaired, io);
            io.network.credit.on_lost();
        }
        if flags & Flags::CREDIT_BLOCKED == 0 {
        } else if !self.grant.is_claimed() {
            io.network.credit.claim(&mut self.grant);
            self.ungranted = 1;
            ack_soon((flags & Flags::RAIL).into(), path, io);
        } else if self.ungranted > self.grant.ack_every {
            // Replies have carried the acknowledgements.
            self.share_credit(path, io);
        }
    }

    fn share_credit(&mut self, path: &mut Path, io: &mut Io) {
        let packets = std::mem::take(&mut self.ungranted).min(SIDE_WINDOW as u32);
        if self.grant.is_claimed() && packets > 0 {
            io.network.credit.share(&mut self.grant, packets);
            path.header.credit = (self.grant.credit as u16).into();
        }
    }

    /// Takes back a grant that the sender has given up. Returns when to look again.
    #[inline]
    pub fn review_grant(&mut self, path: &mut Path, io: &mut Io) -> Nanos {
        if !self.grant.is_claimed() {
            return NEVER;
        }
        let lapse = self.last_data_at + 2 * path.credit_lapse();
        if lapse > io.now {
            return lapse;
        }
        io.network.credit.release(&mut self.grant);
        path.header.credit = (self.grant.credit as u16).into();
        NEVER
    }

    /// Queues an [`Ack`]. Without a buffer it is as good as lost, which the protocol survives.
    pub fn send_ack(&mut self, index: usize, flags: u8, path: &mut Path, io: &mut Io) {
        self.share_credit(path, io);
        let rail = &mut path.rails[index];
        (rail.unacked, rail.owes_ack) = (0, false);
        let Some(packet) = io.network.pool.take() else { return };
        let buffer = io.network.pool.bytes_mut(packet);
        let (mut len, mut ack_flags) = (size_of::<Ack>(), std::mem::take(&mut rail.ack_flags));
        for ((flag, _), words) in Ack::BITMAPS.iter().zip([self.main.words(), self.side.words()]) {
            for word in words {
                buffer[HEADER + len..][..8].copy_from_slice(&word.to_le_bytes());
                (len, ack_flags) = (len + 8, ack_flags | flag);
            }
        }
        let PacketNumber(largest) = rail.largest_received;
        let (largest_received, handled) = (largest.into(), self.handled.into());
        let ack = Ack { largest_received, flags: ack_flags.into(), handled };
        buffer[HEADER..][..size_of::<Ack>()].copy_from_slice(ack.as_bytes());
        path.stamp(buffer, Form::Ack, Sequence(0), index as u8 | flags | io.network.flags);
        path.queue(packet, (len, None), index, io);
        io.network.pool.release(packet);
        io.counters.bump(Counter::AcksSent);
    }

    pub fn take_held(&mut self, path: &mut Path, io: &mut Io) -> Option<Held> {
        let before = self.main.next;
        let held = self.reorder.pop(|| _ = self.main.advance(), &mut io.network.reorder);
        self.has_held = !self.reorder.is_empty();
        if self.main.next != before {
            // The sender may be waiting for the room.
            path.header.main_ack = self.main.next.0.into();
            ack_soon(path.best, path, io);
        }
        held
    }
}

/// Has an [`Ack`] sent when this poll ends.
pub fn ack_soon(rail: usize, path: &mut Path, io: &mut Io) {
    path.rails[rail].owes_ack = true;
    path.hurry(io);
}
