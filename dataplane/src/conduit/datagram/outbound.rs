//! The sending side of a connection: packing records, and the windows that let packets leave.

use super::credit::{ALLOWANCE, Credit};
use super::flight::{Flight, MAIN, SIDE};
use super::path::Path;
use super::path_mtu::{self, PathMtu};
use super::resend::{Slot, State};
use super::round_trip::ACK_DELAY;
use crate::base::{Counter, MAX_PACKET, PacketId};
use crate::conduit::{Chunks, Io};
use crate::link::LinkKind;
use crate::wire::{
    CHUNK_HEADER, Flags, Form, HEADER, Kind, MAIN_WINDOW, Record, RecordHeader, SIDE_WINDOW,
    Sequence,
};

/// Packets that may be queued in one lane before the sender gets back-pressure.
const BACKLOG: usize = 64;
/// Bytes of chunks that go on one rail in a row: an offloaded send's worth. One call sends two.
const STRIPE: usize = 65_000;

pub struct Outbound {
    pub flight: Flight,
    pub mtu: PathMtu,
    /// Whether the credit has held data back since the last packet left.
    is_credit_blocked: bool,
    /// Whether all but chunks go on a second rail too.
    mirrors: bool,
    pub packets_sent: u64,
}

impl Outbound {
    pub fn new(first: [Sequence; 2], path: &Path, io: &mut Io) -> Self {
        let (flight, mirrors) =
            (Flight::new(first, io.read_clock()), io.limits.mirror && path.rails.len() > 1);
        Self { flight, mtu: PathMtu::new(path), is_credit_blocked: false, mirrors, packets_sent: 0 }
    }

    /// Whether a record of `size` bytes can leave at once, in a packet of its own on the first rail.
    #[inline(always)]
    pub fn is_clear(&self, size: usize, io: &Io) -> bool {
        self.flight.lanes[MAIN].len() < self.flight.send_limit
            && size <= self.mtu.room
            && !io.network.corked
            && io.network.has_plenty()
    }

    /// Sends such a record, which `fill` writes.
    #[inline(always)]
    pub fn send_alone(
        &mut self,
        size: usize,
        fill: impl FnOnce(&mut [u8]),
        path: &mut Path,
        io: &mut Io,
    ) {
        let network = &mut io.network;
        let packet = network.pool.take().expect("room was checked");
        let buffer = network.pool.bytes_mut(packet);
        fill(&mut buffer[HEADER..][..size]);
        path.stamp(buffer, Form::Main, self.flight.lanes[MAIN].launched.take(), 0);
        let (len, rail) = (path.seal(buffer, size, None), &path.rails[0]);
        network.transmitters[rail.port].send(&rail.destination, packet, len, &mut network.pool);
        // The books are kept after the packet has left, so that they cost no latency.
        let mut slot = Slot::new(packet, Form::Main, size);
        track(&mut slot, 0, &mut self.packets_sent, path, io);
        self.flight.lanes[MAIN].push_within_capacity(slot);
    }

    /// Has a record of `size` bytes follow those that wait, unless there is back-pressure.
    pub fn send(
        &mut self,
        size: usize,
        fill: impl FnOnce(&mut [u8]),
        path: &mut Path,
        io: &mut Io,
    ) -> bool {
        if size <= self.mtu.room {
            let Some(record) = self.place::<MAIN>(size, path, io) else { return false };
            fill(record);
        } else {
            let (network, holding) = (&mut io.network, || self.flight.holding(path));
            if self.flight.lanes[MAIN].queued() >= BACKLOG
                || !network.can_spare(size.div_ceil(self.mtu.room), holding)
            {
                return false;
            }
            fill(&mut network.staging[..size]);
            for piece in network.staging[..size].chunks(self.mtu.room) {
                let packet =
                    self.flight.lanes[MAIN].queue(Form::Fragment, piece.len(), &mut network.pool);
                network.pool.bytes_mut(packet)[HEADER..][..piece.len()].copy_from_slice(piece);
            }
        }
        if io.network.corked {
            self.flight.pump_soon(path, io)
        } else {
            self.pump(path, io)
        }
        true
    }

    /// Room at the end of the last packet that waits in the main lane. Its sending has been seen to.
    #[inline]
    pub fn extend<'a>(&mut self, size: usize, io: &'a mut Io) -> Option<&'a mut [u8]> {
        let lane = Some(&mut self.flight.lanes[MAIN]).filter(|lane| lane.queued() != 0)?;
        let (packet, place) = lane.extend(size, self.mtu.room)?;
        Some(&mut io.network.pool.bytes_mut(packet)[place])
    }

    /// Room at the end of a lane's last queued packet, or in a new one.
    #[inline]
    pub fn place<'a, const LANE: usize>(
        &mut self,
        size: usize,
        path: &Path,
        io: &'a mut Io,
    ) -> Option<&'a mut [u8]> {
        let (network, flight) = (&mut io.network, &mut self.flight);
        let queued = flight.lanes[LANE].queued();
        if queued != 0
            && let Some((packet, place)) = flight.lanes[LANE].extend(size, self.mtu.room)
        {
            return Some(&mut network.pool.bytes_mut(packet)[place]);
        }
        // Control records free buffers, so the data that waits does not count against them.
        if queued >= BACKLOG
            || !network.can_spare(1, || if LANE == MAIN { flight.holding(path) } else { 0 })
        {
            return None;
        }
        let packet =
            flight.lanes[LANE].queue([Form::Main, Form::Side][LANE], size, &mut network.pool);
        Some(&mut network.pool.bytes_mut(packet)[HEADER..HEADER + size])
    }

    /// Sends all that waits and that the windows allow: repairs, then control, then messages.
    #[inline(never)]
    pub fn pump(&mut self, path: &mut Path, io: &mut Io) {
        let rail = path.best;
        path.rails[rail].grow_window();
        if self.flight.lost != 0 {
            self.resend_lost(rail, path, io);
        }
        while self.flight.lanes[SIDE].queued() != 0 && self.flight.lanes[SIDE].span() < SIDE_WINDOW
        {
            self.launch_small(SIDE, path, io);
        }
        while let queued @ 1.. = self.flight.lanes[MAIN].queued() {
            // An idle lane may always send one packet, so that neither can starve the other.
            if self.flight.lanes[MAIN].span() != 0 {
                if self.lacks_credit(path) {
                    self.want_credit(path, io);
                    break;
                } else if path.rails[rail].room() == 0 {
                    break;
                }
            }
            // Past half of the credit, packets ask for more.
            self.is_credit_blocked |= self.flight.unacked(path) as usize + queued
                > self.flight.credit.granted as usize / 2;
            self.launch_small(MAIN, path, io);
        }
        io.network.flush();
        let flight = &mut self.flight;
        flight.is_waiting = flight.lost != 0 || flight.queued() != 0;
        let window = (flight.credit.granted / 2).min(path.rails[rail].window.packets()) as usize;
        let mut window = window.min(flight.lanes[MAIN].capacity());
        if window > io.network.lone_packets && path.capabilities(io).kind == LinkKind::Udp {
            window = io.network.lone_packets;
        }
        let is_plain = !(flight.is_waiting || self.mirrors) && rail == 0;
        flight.send_limit =
            if is_plain { window.saturating_sub(flight.lanes[SIDE].len()) } else { 0 };
    }

    pub fn lacks_credit(&self, path: &Path) -> bool {
        let flight = &self.flight;
        flight.unacked(path) >= flight.credit.packets
            || flight.lanes[MAIN].span()
                >= flight.credit.packets.clamp(ALLOWANCE, MAIN_WINDOW as u32) as usize
    }

    fn want_credit(&mut self, path: &mut Path, io: &mut Io) {
        if !std::mem::replace(&mut self.is_credit_blocked, true) {
            path.count_trouble(Counter::CreditStalls, io);
        }
        let round_trip = &path.rails[path.best].round_trip;
        if round_trip.shortest() >= Credit::LONG_PATH {
            let [main, side] = self.flight.lanes.each_ref().map(|lane| lane.acked.0);
            self.flight.credit.stretch(round_trip, main.wrapping_add(side));
        }
        // With nothing in flight, only a probe can bring news of a wider window.
        path.wake_by(io.now + ACK_DELAY, io);
    }

    fn launch_small(&mut self, lane: usize, path: &mut Path, io: &mut Io) {
        let (sequence, rail) = (self.flight.lanes[lane].launched, path.best);
        self.launch((lane, None), rail, path, io);
        if !self.mirrors {
            return;
        }
        // The receiver takes whichever copy comes first, and one acknowledgement covers both.
        let others =
            path.rails.iter().enumerate().filter(|(it, twin)| *it != rail && !twin.is_down);
        if let Some((twin, _)) = others.min_by_key(|(_, twin)| !twin.is_healthy())
            && let slot = self.flight.lanes[lane].slot(sequence)
            && let Some(copy) = send_copy(slot, (sequence, twin as u8), self.mtu.room, path, io)
        {
            io.network.pool.release(copy);
            io.counters.bump(Counter::PacketsMirrored);
        }
    }

    /// Queues a lane's next packet for its first trip.
    #[inline(always)]
    fn launch(
        &mut self,
        (lane, source): (usize, Option<&[u8]>),
        rail: usize,
        path: &mut Path,
        io: &mut Io,
    ) {
        let sequence = self.flight.lanes[lane].launched.take();
        let slot = self.flight.lanes[lane].slot(sequence);
        let asks = u8::from(std::mem::take(&mut self.is_credit_blocked)) * Flags::CREDIT_BLOCKED;
        let flags = rail as u8 | asks | io.network.flags;
        path.stamp(io.network.pool.bytes_mut(slot.packet), slot.form, sequence, flags);
        track(slot, rail, &mut self.packets_sent, path, io);
        path.queue(slot.packet, (slot.len.into(), source), rail, io);
    }

    /// Sends lost packets again as far as the window allows, and each lane's first in any case.
    #[cold]
    pub fn resend_lost(&mut self, rail: usize, path: &mut Path, io: &mut Io) {
        let Flight { lanes, lost, lateness, .. } = &mut self.flight;
        lateness.on_asking(io.now, path.rails[rail].round_trip.patience());
        for lane in lanes.iter_mut().rev() {
            for sequence in lane.sent() {
                if *lost == 0 || sequence != lane.acked && path.rails[rail].room() == 0 {
                    break;
                }
                let (is_first, slot) = (sequence == lane.acked, lane.slot(sequence));
                if slot.state != State::Lost {
                    continue;
                }
                let on_lost = || self.mtu.on_lost(slot.len.into(), slot.resends, path, io.now);
                let suspect = is_first.then(on_lost).flatten();
                let flags = rail as u8 | Flags::RESENT | Flags::PING;
                if let Some(copy) = send_copy(slot, (sequence, flags), self.mtu.room, path, io) {
                    // The copy is under the latest key, so a packet that is stuck holds no old one back.
                    io.network.pool.release(std::mem::replace(&mut slot.packet, copy));
                    (slot.resends, *lost) = (slot.resends.wrapping_add(1).max(1), *lost - 1);
                    put_in_flight(slot, rail, path, io);
                    path.count_trouble(Counter::PacketsResent, io);
                    suspect.into_iter().for_each(|len| path_mtu::probe_down(len, rail, path, io));
                }
            }
        }
    }

    /// Sends a burst of chunks, as far as the windows allow. Returns the packets sent.
    pub fn send_chunks(
        &mut self,
        chunks: &mut Chunks<impl Fn(usize, &mut [u8])>,
        path: &mut Path,
        io: &mut Io,
    ) -> usize {
        if self.flight.is_waiting {
            self.pump(path, io);
        }
        (0..path.rails.len()).for_each(|rail| path.rails[rail].grow_window());
        let (stripe, most) =
            (STRIPE / path.mtu, self.mtu.room - RecordHeader::size_for(CHUNK_HEADER));
        let (mut sent, mut rail, unacked) = (0, path.best, self.flight.unacked(path));
        while sent < 2 * stripe && chunks.left() > 0 && self.flight.lanes[SIDE].queued() == 0 {
            // The last place in each window is kept for a small message.
            let has_credit = unacked + (sent as u32) + 1 < self.flight.credit.packets.max(2);
            let span = self.flight.lanes[SIDE].span();
            if !has_credit {
                self.want_credit(path, io);
            } else if sent == 0 || sent == stripe || path.rails[rail].room() <= 1 {
                rail = path.emptiest_rail();
            }
            let is_open = has_credit && path.rails[rail].room() > 1 && self.flight.lost == 0;
            let may_send = span == 0 || is_open && span + 1 < SIDE_WINDOW;
            if !may_send || !io.network.can_spare(1, || self.flight.holding(path)) {
                break;
            }
            let len = CHUNK_HEADER + most.min(chunks.left());
            let size = RecordHeader::size_for(len);
            let packet = self.flight.lanes[SIDE].queue(Form::Side, size, &mut io.network.pool);
            let record = &mut io.network.pool.bytes_mut(packet)[HEADER..HEADER + size];
            // The cipher does the copying, unless there is padding to encrypt too.
            let may_leave = path.is_encrypted() && len.is_multiple_of(8);
            let source = chunks.write(Record::lay_out(record, Kind::CHUNK, 0, len), may_leave);
            // A large message always wants more than the allowance; asking early saves a round trip.
            (self.is_credit_blocked, self.flight.send_limit) = (true, 0);
            self.launch((SIDE, source), rail, path, io);
            sent += 1;
        }
        io.network.flush();
        sent
    }
}

/// Notes that the packet which was stamped last is on its first trip.
#[inline(always)]
fn track(slot: &mut Slot, rail: usize, packets_sent: &mut u64, path: &mut Path, io: &mut Io) {
    if path.rails[rail].in_flight == 0 {
        // The owner may have been away for any time since its last poll.
        io.read_clock();
    }
    *packets_sent += 1;
    put_in_flight(slot, rail, path, io);
}

#[inline(always)]
fn put_in_flight(slot: &mut Slot, index: usize, path: &mut Path, io: &mut Io) {
    (slot.sent_at, slot.number) = (io.now, path.last_number());
    (slot.rail, slot.state) = (index as u8, State::InFlight);
    let rail = &mut path.rails[index];
    (rail.in_flight, rail.unacked) = (rail.in_flight + 1, 0);
    path.wake_by(io.now + 2 * ACK_DELAY, io);
}

/// Sends a packet in a buffer of its own: a device may still be reading the original. One that no longer
/// fits the `room` goes in pieces.
fn send_copy(
    slot: &Slot,
    (sequence, flags): (Sequence, u8),
    room: usize,
    path: &mut Path,
    io: &mut Io,
) -> Option<PacketId> {
    let (pool, len) = (&mut io.network.pool, usize::from(slot.len));
    let copy = pool.take()?;
    pool.copy(slot.packet, copy, HEADER + len + path.trailer_len());
    // Only damaged memory fails. The peer is then found unreachable, and gets nothing wrong.
    if !path.unseal(pool.bytes_mut(copy), len) {
        pool.release(copy);
        return None;
    }
    // It is numbered after its pieces, so that it overtakes none and none overtakes it.
    let (before, rail) = (path.packet_number, (flags & Flags::RAIL).into());
    path.packet_number += if len > room { path_mtu::count_pieces(len, room, path) } else { 0 };
    path.stamp(pool.bytes_mut(copy), slot.form, sequence, flags | io.network.flags);
    if len <= room {
        path.queue(copy, (len, None), rail, io);
        return Some(copy);
    }
    let (mut datagram, len) = ([0; MAX_PACKET], path.seal(pool.bytes_mut(copy), len, None));
    datagram[..len].copy_from_slice(&pool.bytes(copy)[..len]);
    let number = std::mem::replace(&mut path.packet_number, before);
    path_mtu::send_pieces(&datagram[..len], room, rail, path, io);
    path.packet_number = number;
    Some(copy)
}
