//! What both directions of a connection share: its rails, its header and its timer.

use zerocopy::{FromZeros, IntoBytes};

use super::RailChange;
use super::credit::{self, ALLOWANCE};
use super::keys::{Keys, Unopened};
use super::rail::{Rail, Rails};
use crate::base::{Counter, Flow, Flows, NEVER, Nanos, PacketId, Peer};
use crate::conduit::Io;
use crate::link::Capabilities;
use crate::wire::{
    self, CHECKSUM, ConnectionId, Form, HEADER, Header, PacketNumber, Sequence, TAG,
};

/// What is counted for the peer and its link as well as for the worker.
const TROUBLES: [(Counter, Flow); 10] = [
    (Counter::PacketsResent, Flow::PacketsResent),
    (Counter::PacketsRepaired, Flow::PacketsRepaired),
    (Counter::Probes, Flow::Probes),
    (Counter::CreditStalls, Flow::CreditStalls),
    (Counter::DroppedMalformed, Flow::DroppedMalformed),
    (Counter::DroppedChecksum, Flow::DroppedChecksum),
    (Counter::DroppedForged, Flow::DroppedForged),
    (Counter::DroppedToken, Flow::DroppedToken),
    (Counter::DroppedDuplicate, Flow::DroppedDuplicate),
    (Counter::DroppedNoRoom, Flow::DroppedNoRoom),
];

/// What ends each datagram.
#[repr(u8)] // A plain tag is the quickest to test.
pub enum Trailer {
    None,
    Checksum,
    Tag(Box<Keys>),
}

/// Why a datagram has given no payload.
pub enum Unchecked {
    Dropped,
    /// It has to be decrypted first.
    Encrypted,
}

impl Trailer {
    #[inline]
    pub fn keys(&self) -> Option<&Keys> {
        if let Self::Tag(keys) = self { Some(keys) } else { None }
    }
}

pub struct Path {
    pub peer: Peer,
    /// The template of every outgoing header. The receiving side keeps its last word current.
    pub header: Header,
    /// The last one used.
    pub packet_number: u64,
    pub mtu: usize,
    pub trailer: Trailer,
    pub rails: Rails,
    /// The rail for everything but chunks: the first that is healthy.
    pub best: usize,
    /// The rail that chunks took last.
    striped: usize,
    /// No timer is due before this. Unless it is never, the connection is in `Network::timed`.
    pub deadline: Nanos,
    /// Whether the connection is in `Network::urgent`.
    pub is_urgent: bool,
    /// Datagrams accepted.
    pub heard: u64,
    troubles: [u64; TROUBLES.len()],
}

impl Path {
    pub fn new(
        peer: Peer,
        remote: ConnectionId,
        packet_number: u64,
        (mtu, trailer): (usize, Trailer),
        rails: Rails,
    ) -> Self {
        let (connection, credit) = (remote.0.into(), (ALLOWANCE as u16).into());
        let best = rails.iter().position(Rail::is_healthy).unwrap_or(0);
        Self {
            peer,
            header: Header { connection, credit, ..Header::new_zeroed() },
            packet_number,
            mtu,
            trailer,
            best,
            striped: usize::MAX - 1,
            rails,
            deadline: NEVER,
            is_urgent: false,
            heard: 0,
            troubles: [0; TROUBLES.len()],
        }
    }

    /// Bytes of records that fit in a packet.
    pub fn room(&self) -> usize {
        (self.mtu - HEADER - self.trailer_len()) & !7
    }

    pub fn trailer_len(&self) -> usize {
        match self.trailer {
            Trailer::None => 0,
            Trailer::Checksum => CHECKSUM,
            Trailer::Tag(_) => TAG,
        }
    }

    pub fn is_encrypted(&self) -> bool {
        self.trailer.keys().is_some()
    }

    #[inline]
    pub fn is_key_due(&self, now: Nanos) -> bool {
        self.trailer.keys().is_some_and(|keys| keys.is_due(self.packet_number, now))
    }

    /// Whether the peer is known to have the key that we send under.
    pub fn is_key_followed(&self) -> bool {
        let Trailer::Tag(keys) = &self.trailer else { return true };
        keys.renewed_at
            .is_none_or(|first| self.rails.iter().any(|rail| rail.largest_acked >= first))
    }

    pub fn capabilities(&self, io: &Io) -> Capabilities {
        let link = io.network.capabilities[self.rails[self.best].port];
        // The adapter would pass the cipher by.
        Capabilities {
            reads_remote_memory: link.reads_remote_memory && !self.is_encrypted(),
            ..link
        }
    }

    pub fn last_number(&self) -> PacketNumber {
        PacketNumber(self.packet_number as u32)
    }

    /// Numbers a datagram and writes its header. `flags` name the rail.
    #[inline(always)]
    pub fn stamp(&mut self, buffer: &mut [u8], form: Form, sequence: Sequence, flags: u8) {
        self.packet_number += 1;
        let (sequence, packet_number) = (sequence.0.into(), self.last_number().0.into());
        let header = Header { form: form as u8, flags, sequence, packet_number, ..self.header };
        buffer[..HEADER].copy_from_slice(header.as_bytes());
    }

    /// Completes the datagram that was stamped last, with `payload` bytes after its header. Returns its
    /// length. Only a path that is encrypted takes a `source`, which has a chunk's bytes.
    #[inline(always)]
    pub fn seal(&self, buffer: &mut [u8], payload: usize, source: Option<&[u8]>) -> usize {
        let len = HEADER + payload;
        if matches!(self.trailer, Trailer::None) {
            return len;
        }
        if let Trailer::Tag(keys) = &self.trailer {
            // The cipher costs far more than a jump.
            std::hint::cold_path();
            keys.seal(self.packet_number, &mut buffer[..len + TAG], source);
            return len + TAG;
        }
        let (covered, trailer) = buffer.split_at_mut(len);
        trailer[..CHECKSUM].copy_from_slice(&wire::checksum(covered));
        len + CHECKSUM
    }

    /// Undoes [`Self::seal`], for a datagram that is to be stamped again.
    pub fn unseal(&self, buffer: &mut [u8], payload: usize) -> bool {
        let Trailer::Tag(keys) = &self.trailer else { return true };
        keys.unseal(self.packet_number, &mut buffer[..HEADER + payload + TAG])
    }

    /// What follows the header of a datagram in the clear. One that is damaged is counted.
    #[inline(always)]
    pub fn check<'a>(&mut self, datagram: &'a [u8], io: &mut Io) -> Result<&'a [u8], Unchecked> {
        if matches!(self.trailer, Trailer::None) {
            return datagram.get(HEADER..).ok_or(Unchecked::Dropped);
        }
        if self.is_encrypted() {
            std::hint::cold_path();
            return Err(Unchecked::Encrypted);
        }
        let sound = datagram.split_last_chunk().filter(|(it, sum)| wire::checksum(it) == **sum);
        sound.and_then(|(covered, _)| covered.get(HEADER..)).ok_or_else(|| {
            self.count_damaged(datagram.len(), Counter::DroppedChecksum, io);
            Unchecked::Dropped
        })
    }

    /// Decrypts a datagram in place, and gives it without its tag. One that fails is counted.
    #[inline(always)]
    pub fn decrypt<'a>(&mut self, datagram: &'a mut [u8], io: &mut Io) -> Option<&'a [u8]> {
        let Trailer::Tag(keys) = &mut self.trailer else { return None };
        match keys.open(datagram) {
            Ok(()) => return Some(&datagram[..datagram.len() - TAG]),
            Err(Unopened::Replayed) => self.count_trouble(Counter::DroppedDuplicate, io),
            Err(Unopened::Forged) => self.count_damaged(datagram.len(), Counter::DroppedForged, io),
        }
        None
    }

    #[cold]
    fn count_damaged(&mut self, len: usize, if_whole: Counter, io: &mut Io) {
        let is_whole =
            len.checked_sub(HEADER + self.trailer_len()).is_some_and(|it| it.is_multiple_of(8));
        self.count_trouble(if is_whole { if_whole } else { Counter::DroppedMalformed }, io);
    }

    /// Seals the datagram that was stamped last, and has the next flush send it.
    pub fn queue(
        &self,
        buffer: PacketId,
        (payload, source): (usize, Option<&[u8]>),
        rail: usize,
        io: &mut Io,
    ) {
        let (network, rail) = (&mut io.network, &self.rails[rail]);
        let len = self.seal(network.pool.bytes_mut(buffer), payload, source);
        network.transmitters[rail.port].queue(&rail.destination, buffer, len, &mut network.pool);
        network.unflushed_ports |= 1 << rail.port;
        network.use_port(rail.port);
    }

    /// Makes sure that the timers are looked at by `deadline`.
    #[inline(always)]
    pub fn wake_by(&mut self, deadline: Nanos, io: &mut Io) {
        if deadline < self.deadline {
            self.set_timer(deadline, io);
        }
    }

    #[inline(never)]
    fn set_timer(&mut self, deadline: Nanos, io: &mut Io) {
        if std::mem::replace(&mut self.deadline, deadline) == NEVER {
            io.network.timed.push(self.peer);
        }
        io.network.next_deadline = io.network.next_deadline.min(deadline);
        io.network.use_port(self.rails[self.best].port);
        io.wake_at = io.wake_at.min(deadline);
    }

    /// Has the connection serviced when this poll or batch ends.
    pub fn hurry(&mut self, io: &mut Io) {
        if !std::mem::replace(&mut self.is_urgent, true) {
            io.network.urgent.push(self.peer);
            io.wake_at = 0;
        }
    }

    pub fn credit_lapse(&self) -> Nanos {
        credit::lapse(self.rails[self.best].round_trip.usual())
    }

    pub fn any_rail_works(&self) -> bool {
        self.rails.iter().any(Rail::is_healthy)
    }

    pub fn choose_best_rail(&mut self) {
        self.best = self.rails.iter().position(Rail::is_healthy).unwrap_or(self.best);
    }

    /// The healthy rail with room that has least in flight. Those that are level take turns.
    pub fn emptiest_rail(&mut self) -> usize {
        let open = self.rails.iter().enumerate().filter(|(_, it)| it.is_healthy() && it.room() > 1);
        let turn = |index: usize| index.wrapping_sub(self.striped + 1);
        let emptiest = open.min_by_key(|(index, rail)| (rail.in_flight, turn(*index)));
        self.striped = emptiest.map_or(self.best, |(index, _)| index);
        self.striped
    }

    /// Tells the program of a rail, unless it knows.
    pub fn report_rail(&mut self, rail: usize, is_up: bool, io: &mut Io) {
        let Rail { is_down, port, .. } = &mut self.rails[rail];
        if std::mem::replace(is_down, !is_up) == is_up {
            io.counters.add(Counter::RailsDown, if is_up { u64::MAX } else { 1 });
            io.network.rail_changes.push(RailChange { peer: self.peer, rail, port: *port, is_up });
        }
    }

    #[cold]
    pub fn count_trouble(&mut self, counter: Counter, io: &mut Io) {
        let place = TROUBLES.iter().position(|&(trouble, _)| trouble == counter);
        let place = place.expect("one of the troubles");
        io.counters.bump(counter);
        self.troubles[place] += 1;
        let link = self.capabilities(io).kind;
        io.totals[link as usize][TROUBLES[place].1] += 1;
    }

    pub fn describe(&self, flows: &mut Flows) {
        for (&(_, flow), count) in TROUBLES.iter().zip(self.troubles) {
            flows[flow] = count;
        }
        flows[Flow::PacketsReceived] = self.heard;
        flows[Flow::RailsDown] = self.rails.iter().filter(|rail| !rail.is_healthy()).count() as u64;
        if self.rails.iter().any(|rail| rail.is_proven) {
            flows[Flow::RoundTripNs] = self.rails[self.best].round_trip.smoothed();
        }
    }
}
